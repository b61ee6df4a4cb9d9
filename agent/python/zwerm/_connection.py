"""The agent's Unix socket: one length-prefixed JSON reply to each request."""

import asyncio
import json
import os
import select
import socket
import struct
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from zwerm import _failure
from zwerm.errors import AgentUnavailable, Error, InvalidArgument

Message = dict[str, Any]

PROTOCOL = 1
ANSWER_LIMIT = 15.0
"""An agent answers every request within a second or two, unless it is frozen."""

_LENGTH = struct.Struct(">I")
_MAX_PATH = 107
_MAX_IDLE = 4
_END_LIMIT = 2.0
_sockets: set[socket.socket] = set()
"""Not a weak set, whose callbacks would swallow a Ctrl-C that fell in them."""


class AgentGone(AgentUnavailable):
    """It has stopped or died, as opposed to being silent. Another may take over."""


def _close(connected: socket.socket) -> None:
    _sockets.discard(connected)
    connected.close()


def _take_leave(connected: socket.socket) -> None:
    """Tells the agent that the member was not lost, unless an error ends the script."""
    if not (_failure.is_script_failing() or _failure.is_block_failing()):
        with suppress(OSError):
            connected.setblocking(False)
            connected.send(_frame({"type": "detach"}), socket.MSG_NOSIGNAL)
    _close(connected)


def _close_inherited() -> None:
    """A forked child that kept them open would keep a dead trainer attached."""
    for inherited in list(_sockets):
        _close(inherited)


os.register_at_fork(after_in_child=_close_inherited)


def find_socket(agent: "str | os.PathLike[str] | None") -> str:
    """The socket's path: as given, or from ZWERM_AGENT, or the default place."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    default = Path(state, "zwerm", os.uname().nodename)
    path = Path(agent or os.environ.get("ZWERM_AGENT") or default / "agent.sock")
    path = path.expanduser().absolute()
    return str(path / "agent.sock" if os.path.isdir(path) else path)


class Connection:
    """One connection, for one request at a time."""

    def __init__(self, path: str, limit: float = ANSWER_LIMIT) -> None:
        self._path = path
        self._socket = socket.socket(socket.AF_UNIX)
        self._received = bytearray()
        self.close = weakref.finalize(self, _close, self._socket)
        _sockets.add(self._socket)
        try:
            self._socket.settimeout(limit)
            self._connect()
        except OSError as error:
            self.close()
            raise AgentGone(
                f"there is no agent at {path}: {error.strerror or error}",
                "start zwermd on this machine, or give its socket in ZWERM_AGENT",
            ) from None
        self.ask({"type": "hello", "protocol": PROTOCOL}, limit)

    @property
    def is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def hold_member(self) -> None:
        """From now on, the end of this object or of the script closes its member."""
        _failure.watch_exit_status()
        self.close.detach()
        self.close = weakref.finalize(self, _take_leave, self._socket)

    def has_hung_up(self) -> bool:
        """Whether either side has closed it, as an agent does by ending."""
        poll = select.poll()
        try:
            poll.register(self._socket, select.POLLHUP)
        except ValueError:
            return True
        return bool(poll.poll(0))

    def ask(
        self,
        request: Message,
        limit: float = ANSWER_LIMIT,
        fds: Sequence[int] = (),
        passed: list[int] | None = None,
    ) -> Message:
        """A descriptor that comes with the reply is added to ``passed``."""
        frame = _frame(request)
        with self._closed_if_interrupted(limit):
            self._socket.settimeout(limit)
            sent = socket.send_fds(self._socket, [frame], fds) if fds else 0
            if sent < len(frame):
                self._socket.sendall(frame[sent:])
            while (reply := self._take(self._receive(passed))) is None:
                pass
        return _checked(reply)

    def post(self, request: Message) -> None:
        """Leaves a request that even a frozen agent will find. Replies are thrown away.

        After this, the connection is good only for more of these and for ``end``.
        """
        with suppress(OSError):
            self._socket.setblocking(False)
            with suppress(BlockingIOError):
                while self._socket.recv(65536):
                    pass
            self._socket.sendall(_frame(request))

    def detach(self) -> None:
        """Takes its member out of the run, and closes."""
        if not _failure.is_block_failing():
            self.post({"type": "detach"})
        self.end()

    def end(self) -> None:
        """Closes once the agent has dealt with what was sent, or has been silent."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(_END_LIMIT)
            while self._socket.recv(65536):
                pass
        self.close()

    async def ask_async(self, request: Message, limit: float) -> Message:
        loop = asyncio.get_running_loop()
        with self._closed_if_interrupted(limit):
            self._socket.setblocking(False)
            await loop.sock_sendall(self._socket, _frame(request))
            reply = None
            while reply is None:
                receiving = loop.sock_recv(self._socket, 65536)
                reply = self._take(await asyncio.wait_for(receiving, limit))
        return _checked(reply)

    def _connect(self) -> None:
        if len(os.fsencode(self._path)) <= _MAX_PATH:
            return self._socket.connect(self._path)
        # The kernel takes no longer path, but this one leads to the same place.
        folder, name = os.path.split(self._path)
        fd = os.open(folder, os.O_PATH)
        try:
            self._socket.connect(f"/proc/self/fd/{fd}/{name}")
        finally:
            os.close(fd)

    def _receive(self, passed: list[int] | None) -> bytes:
        if passed is None:
            return self._socket.recv(65536)
        piece, fds, _, _ = socket.recv_fds(self._socket, 65536, 1)
        for fd in fds:
            os.set_inheritable(fd, False)
        passed += fds
        return piece

    def _take(self, piece: bytes) -> Message | None:
        """Adds bytes that were received, and returns the reply once it is whole."""
        if not piece:
            raise ConnectionError("it closed the connection")
        self._received += piece
        body = len(self._received) - _LENGTH.size
        if body < 0 or body < _LENGTH.unpack_from(self._received)[0]:
            return None
        reply: Message = json.loads(self._received[_LENGTH.size :])
        self._received.clear()
        return reply

    @contextmanager
    def _closed_if_interrupted(self, limit: float) -> Iterator[None]:
        """A reply that was not read would be taken for the next request's."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, (TimeoutError, asyncio.TimeoutError)):
                text = f"the agent at {self._path} has not answered for {limit:.1f}s"
                raise AgentUnavailable(text) from None
            if isinstance(error, OSError):
                text = f"lost the agent at {self._path}: {error.strerror or error}"
                raise AgentGone(text, "see whether zwermd is running") from None
            raise


class Agent:
    """Connections as needed, so that one thread can cancel while another waits."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._idle: list[Connection] = []

    def ask(
        self,
        request: Message,
        limit: float = ANSWER_LIMIT,
        fds: Sequence[int] = (),
        passed: list[int] | None = None,
    ) -> Message:
        with self._borrowed(limit) as connection:
            return connection.ask(request, limit, fds, passed)

    async def ask_async(self, request: Message, limit: float) -> Message:
        with self._borrowed(limit) as connection:
            return await connection.ask_async(request, limit)

    def close(self) -> None:
        self._idle.clear()

    @contextmanager
    def _borrowed(self, limit: float) -> Iterator[Connection]:
        connection = None
        with suppress(IndexError):
            while not (candidate := self._idle.pop()).is_open:
                pass
            connection = candidate
        connection = connection or Connection(self.path, limit)
        try:
            yield connection
        finally:
            if connection.is_open and len(self._idle) < _MAX_IDLE:
                self._idle.append(connection)


def _frame(request: Message) -> bytes:
    body = json.dumps(request, allow_nan=False).encode()
    return _LENGTH.pack(len(body)) + body


def _checked(reply: Message) -> Message:
    if reply["type"] == "error":
        kinds = {"usage": InvalidArgument, "unreachable": AgentGone}
        raise kinds.get(reply["kind"], Error)(reply["message"], reply.get("hint"))
    return reply
