"""The client of the agent's Unix socket: length-prefixed JSON requests and replies.

Start at ``Connection.ask``. ``Agent.ask`` does the same on a pooled connection.
"""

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

PROTOCOL = 2
ANSWER_LIMIT_SECONDS = 15.0
"""An agent answers every request within a second or two, unless it is frozen."""

_LENGTH = struct.Struct(">I")
_MAX_PATH_BYTES = 107
_MAX_IDLE_CONNECTIONS = 4
_SHUTDOWN_SECONDS = 2.0
_sockets: set[socket.socket] = set()
"""All open sockets. A weak set's callbacks would swallow a Ctrl-C raised in them."""


class AgentGone(AgentUnavailable):
    """The agent has exited, as opposed to being silent. A new agent may replace it."""


def _close(connected: socket.socket) -> None:
    _sockets.discard(connected)
    connected.close()


def _detach_and_close(connected: socket.socket) -> None:
    """Closes a member's socket, and detaches cleanly unless the script is failing."""
    is_failing = _failure.is_script_failing() or _failure.is_block_failing()
    if request := _last_request(is_failing):
        with suppress(OSError):
            connected.setblocking(False)
            connected.send(_frame(request), socket.MSG_NOSIGNAL)
    _close(connected)


def _last_request(is_failing: bool) -> Message | None:
    """Returns what a member says as it leaves. One that fails does not detach."""
    if not is_failing:
        return {"type": "detach"}
    exception = _failure.describe()
    return {"type": "raised", "exception": exception} if exception else None


def _close_inherited() -> None:
    """Closes a forked child's sockets, which would keep a dead parent attached."""
    for inherited in list(_sockets):
        _close(inherited)


os.register_at_fork(after_in_child=_close_inherited)


def find_socket(agent: "str | os.PathLike[str] | None") -> str:
    """Returns the socket's path: ``agent``, or ``ZWERM_AGENT``, or the default."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    default = Path(state, "zwerm", os.uname().nodename)
    path = Path(agent or os.environ.get("ZWERM_AGENT") or default / "agent.sock")
    path = path.expanduser().absolute()
    return str(path / "agent.sock" if os.path.isdir(path) else path)


class Connection:
    """A connection to the agent, which carries one request at a time.

    A ``limit`` is the number of seconds to wait for the agent.
    """

    def __init__(self, path: str, limit: float = ANSWER_LIMIT_SECONDS) -> None:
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

    def detach_on_close(self) -> None:
        """Makes this connection detach its member when dropped, or at exit."""
        _failure.watch_exit_status()
        self.close.detach()
        self.close = weakref.finalize(self, _detach_and_close, self._socket)

    def has_hung_up(self) -> bool:
        """Returns whether either side has closed the socket."""
        poll = select.poll()
        try:
            poll.register(self._socket, select.POLLHUP)
        except ValueError:
            return True
        return bool(poll.poll(0))

    def ask(
        self,
        request: Message,
        limit: float = ANSWER_LIMIT_SECONDS,
        fds: Sequence[int] = (),
        received_fds: list[int] | None = None,
    ) -> Message:
        """Sends a request with the descriptors ``fds``, and returns the reply.

        A descriptor that comes with the reply is appended to ``received_fds``.
        """
        frame = _frame(request)
        with self._closed_if_interrupted(limit):
            self._socket.settimeout(limit)
            sent = socket.send_fds(self._socket, [frame], fds) if fds else 0
            if sent < len(frame):
                self._socket.sendall(frame[sent:])
            reply = None
            while reply is None:
                reply = self._parse_reply(self._receive(received_fds))
        return _raise_if_error(reply)

    def post(self, request: Message) -> None:
        """Sends a request without waiting, so that a frozen agent cannot block it.

        Replies are discarded. After this, only ``post`` and ``shut_down`` may be used.
        """
        with suppress(OSError):
            self._socket.setblocking(False)
            with suppress(BlockingIOError):
                while self._socket.recv(65536):
                    pass
            self._socket.sendall(_frame(request))

    def detach(self) -> None:
        """Takes this connection's member out of its run, and closes the connection."""
        if request := _last_request(_failure.is_block_failing()):
            self.post(request)
        self.shut_down()

    def shut_down(self) -> None:
        """Closes the connection after the agent has handled all requests, or in 2 s."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.settimeout(_SHUTDOWN_SECONDS)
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
                reply = self._parse_reply(await asyncio.wait_for(receiving, limit))
        return _raise_if_error(reply)

    def _connect(self) -> None:
        if len(os.fsencode(self._path)) <= _MAX_PATH_BYTES:
            return self._socket.connect(self._path)
        # The path is too long for a socket address, so reach it through /proc.
        folder, name = os.path.split(self._path)
        fd = os.open(folder, os.O_PATH)
        try:
            self._socket.connect(f"/proc/self/fd/{fd}/{name}")
        finally:
            os.close(fd)

    def _receive(self, received_fds: list[int] | None) -> bytes:
        if received_fds is None:
            return self._socket.recv(65536)
        chunk, fds, _, _ = socket.recv_fds(self._socket, 65536, 1)
        for fd in fds:
            os.set_inheritable(fd, False)
        received_fds += fds
        return chunk

    def _parse_reply(self, chunk: bytes) -> Message | None:
        """Buffers received bytes, and returns the reply once it is complete."""
        if not chunk:
            raise ConnectionError("it closed the connection")
        self._received += chunk
        body = len(self._received) - _LENGTH.size
        if body < 0 or body < _LENGTH.unpack_from(self._received)[0]:
            return None
        reply: Message = json.loads(self._received[_LENGTH.size :])
        self._received.clear()
        return reply

    @contextmanager
    def _closed_if_interrupted(self, limit: float) -> Iterator[None]:
        """Closes the connection on any exception, and translates socket errors.

        An unread reply would otherwise be mistaken for the reply to the next request.
        """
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
    """A pool of connections to the agent at ``path``.

    Each request borrows a connection, so one thread can cancel a step while another
    waits for it.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._idle: list[Connection] = []

    def ask(
        self,
        request: Message,
        limit: float = ANSWER_LIMIT_SECONDS,
        fds: Sequence[int] = (),
        received_fds: list[int] | None = None,
    ) -> Message:
        with self._borrow_connection(limit) as connection:
            return connection.ask(request, limit, fds, received_fds)

    async def ask_async(self, request: Message, limit: float) -> Message:
        with self._borrow_connection(limit) as connection:
            return await connection.ask_async(request, limit)

    def close(self) -> None:
        self._idle.clear()

    @contextmanager
    def _borrow_connection(self, limit: float) -> Iterator[Connection]:
        connection = self._pop_idle() or Connection(self.path, limit)
        try:
            yield connection
        finally:
            if connection.is_open and len(self._idle) < _MAX_IDLE_CONNECTIONS:
                self._idle.append(connection)

    def _pop_idle(self) -> Connection | None:
        with suppress(IndexError):
            while True:
                if (connection := self._idle.pop()).is_open:
                    return connection
        return None


def _frame(request: Message) -> bytes:
    body = json.dumps(request, allow_nan=False).encode()
    return _LENGTH.pack(len(body)) + body


def _raise_if_error(reply: Message) -> Message:
    if reply["type"] == "error":
        kinds = {"usage": InvalidArgument, "unreachable": AgentGone}
        raise kinds.get(reply["kind"], Error)(reply["message"], reply.get("hint"))
    return reply
