"""Lets the agent take this process's stacks, to tell where a trainer hangs.

A thread writes them when the agent asks. If a native call holds the interpreter's lock,
the agent sends that thread a signal instead, on which ``faulthandler`` writes them.

Start at ``offer_stacks``.
"""

import atexit
import faulthandler
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from typing import Protocol
from weakref import WeakSet

from zwerm import _failure
from zwerm._connection import Connection
from zwerm.errors import AgentUnavailable, Error

_SIGNAL = signal.SIGURG
"""Its default is to be ignored, so a late one cannot end the process."""
_POLL_SECONDS = 0.5
_REPORT_SECONDS = 1.0


class Owner(Protocol):
    """A member, or one rank of it. The stacks are offered while it is open."""

    @property
    def closed(self) -> bool: ...


_offers: "dict[str, _Offer]" = {}
"""By the path of the agent's socket."""
_lock = threading.Lock()


def offer_stacks(path: str, owner: Owner, leader: int | None = None) -> None:
    """Offers the stacks to the agent at ``path``, and to any that replaces it.

    ``leader`` is the pid of the member's first rank, if this process is another rank.
    """
    with _lock:
        if path not in _offers:
            _offers[path] = _Offer(path, leader)
        _offers[path].owners.add(owner)


class _Offer:
    """The thread that serves one agent, with the descriptors that it has open."""

    signalled: "_Offer | None" = None
    """The offer that the signal writes to. A process has one handler for all."""

    def __init__(self, path: str, leader: int | None) -> None:
        self.owners: WeakSet[Owner] = WeakSet()
        self._path = path
        self._leader = leader
        self._training_thread = threading.get_ident()
        self._socket: socket.socket | None = None
        self._pipe: int | None = None
        threading.Thread(target=self._run, name="zwerm", daemon=True).start()
        if leader is not None:
            atexit.register(_report_exception, path, os.getpid())

    def close(self) -> None:
        if _Offer.signalled is self:
            faulthandler.unregister(_SIGNAL)
            _Offer.signalled = None
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            os.close(pipe)
        if self._socket:
            self._socket.close()

    def _run(self) -> None:
        while self._is_wanted():
            try:
                self._serve()
            except (AgentUnavailable, OSError):
                pass
            except Error:
                # This agent cannot see the process, as from outside its container.
                return
            finally:
                self.close()
            time.sleep(_POLL_SECONDS)

    def _is_wanted(self) -> bool:
        """Returns whether an owner is open. If none is, the offer is withdrawn."""
        with _lock:
            if any(not owner.closed for owner in self.owners):
                return True
            if _offers.get(self._path) is self:
                del _offers[self._path]
            return False

    def _serve(self) -> None:
        """Answers one agent until it exits, or until no owner is left."""
        self._socket, far_end = socket.socketpair()
        dumps, self._pipe = os.pipe()
        try:
            # A full pipe must not block the dump, which holds the interpreter's lock.
            os.set_blocking(self._pipe, False)
            request = {
                "type": "inspectable",
                "leader": self._leader,
                "training_thread": self._training_thread,
                "signal_thread": self._claim_signal(self._pipe),
            }
            connection = Connection(self._path)
            connection.ask(request, fds=[far_end.fileno(), dumps])
            connection.close()
        finally:
            far_end.close()
            os.close(dumps)
        self._socket.settimeout(_POLL_SECONDS)
        while self._is_wanted():
            with suppress(TimeoutError):
                if not self._socket.recv(1):
                    return
                faulthandler.dump_traceback(self._pipe, all_threads=True)
                self._socket.send(b"\0", socket.MSG_NOSIGNAL)

    def _claim_signal(self, pipe: int) -> int | None:
        """Returns the thread to signal, or ``None`` if the signal has another use."""
        with _lock:
            if _Offer.signalled or signal.getsignal(_SIGNAL) != signal.SIG_DFL:
                return None
            _Offer.signalled = self
            faulthandler.register(_SIGNAL, pipe, all_threads=True)
        return threading.get_native_id()


def _report_exception(path: str, pid: int) -> None:
    """Tells the agent what ends a rank that has no connection of its own."""
    if os.getpid() == pid and (exception := _failure.describe()):
        with suppress(Error):
            request = {"type": "raised", "exception": exception}
            Connection(path, _REPORT_SECONDS).ask(request, _REPORT_SECONDS)


def _close_inherited() -> None:
    """A forked child has none of the threads, and must not hold their descriptors."""
    global _lock
    _lock = threading.Lock()
    while _offers:
        _offers.popitem()[1].close()


os.register_at_fork(after_in_child=_close_inherited)
