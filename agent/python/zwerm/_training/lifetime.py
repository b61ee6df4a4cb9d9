"""Tracks whether an optimizer is open, and closes it on request or at exit.

Start at ``Lifetime.close``. If the script never calls it, ``finish_unclosed`` runs when
the optimizer is garbage-collected or the process exits.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch

from zwerm import _failure
from zwerm._training.allreduce_loop import AllReduceLoop
from zwerm._training.closing import Closing
from zwerm._training.components import Components
from zwerm._training.gossip_loop import GossipLoop
from zwerm._training.model import Model
from zwerm.errors import Error, InvalidArgument

_THREAD_GRACE_SECONDS = 1.0
"""How long to wait for another thread to step a member whose thread has ended."""

_lifetimes: "WeakSet[Lifetime]" = WeakSet()
_lifetimes_lock = threading.RLock()


class Lifetime:
    """The open or closed state of one optimizer, and the thread that steps it."""

    def __init__(
        self, run: str, components: Components, loop: AllReduceLoop | GossipLoop
    ) -> None:
        self.run = run
        self.model = components.model
        self.thread = threading.current_thread()
        """The thread that last stepped the optimizer."""
        self.is_stepping = False
        self._components = components
        self._loop = loop
        self._pid = os.getpid()
        self.closed = False
        self._versions: list[int] | None = None
        """The parameters' version counters after the last step."""
        self._is_edited = False
        """True if the script changes the parameters between steps, as a clamp does."""
        with _lifetimes_lock:
            _lifetimes.add(self)
        # The exit handler registered last runs first. This one needs the sockets, which
        # earlier handlers close.
        atexit.unregister(_finish_all_unclosed)
        atexit.register(_finish_all_unclosed)

    @property
    def is_open(self) -> bool:
        return not self.closed and os.getpid() == self._pid

    def check_open(self) -> None:
        """Raises if the optimizer is closed, or was inherited by a fork."""
        if self.closed:
            raise Error("this optimizer is closed")
        if not self.is_open:
            raise Error("this optimizer belongs to another process", "make one in each")

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Surrounds a step, and records its thread and the parameters' versions."""
        self.thread = threading.current_thread()
        was_stepping = self.is_stepping
        self.is_stepping = True
        self._is_edited |= self._versions not in (None, self._read_versions())
        try:
            yield
        finally:
            self.is_stepping = was_stepping
            self._versions = self._read_versions()

    def close(self, wait: bool | None) -> None:
        """Leaves the run. ``Optimizer.close`` describes ``wait``."""
        if wait is None:
            is_other_thread = self.thread is not threading.current_thread()
            is_interrupting = is_other_thread and self.thread.is_alive()
            wait = not is_interrupting and not _failure.is_block_cut_short()
        self._leave(finishes=wait, waits=wait)

    def finish_unclosed(self) -> None:
        """Shares the last work of an optimizer that was dropped, or is open at exit.

        Nobody needs the final model then, so this does not wait for the other members.
        """
        loop = self._loop
        if not self.is_open or isinstance(loop, GossipLoop):
            return
        is_stepping_thread = self.thread is threading.current_thread()
        if (
            not is_stepping_thread
            or not loop.has_stepped
            or _failure.is_script_cut_short()
        ):
            return
        if not self._components.ranks.is_alone:
            # The other ranks may have gone already.
            loop.warn("has left with no last round: call close() on all ranks")
        elif self._versions != self._read_versions() and not self._is_edited:
            loop.warn("has left with no last round, as its weights were replaced")
        elif not loop.from_leader(
            lambda leader: leader.session.member.has_lost_agent()
        ):
            self._leave(finishes=True, waits=False)

    def __del__(self) -> None:
        # An object that was collected in a cycle has left the set, and has no sockets.
        if self in _lifetimes:
            self.finish_unclosed()

    def _leave(self, finishes: bool, waits: bool) -> None:
        """Detaches from the agent. With ``finishes``, the last rounds come first."""
        if os.getpid() != self._pid:
            return
        loop = self._loop
        components = self._components
        can_finish = not (
            self.closed or self.is_stepping or components.ranks.is_dissolved
        )
        self.closed = True
        try:
            if finishes and can_finish and isinstance(loop, AllReduceLoop):
                with self.stepping(), torch.no_grad():
                    components.schedule.prepare()
                    Closing(loop, waits, self._blocked_by_sibling()).run()
        finally:
            loop.close()

    def _read_versions(self) -> list[int]:
        """Returns torch's count of in-place changes for each parameter."""
        return [parameter._version for parameter in self._components.parameters]

    def _blocked_by_sibling(self) -> Callable[[], bool]:
        """Returns a function that says whether waiting for the run would deadlock.

        It would if this process has another open member of the run that cannot step:
        its thread is the one that is closing, or has ended.
        """
        began = time.monotonic()

        def is_blocked() -> bool:
            threads = [
                other.thread for other in _open_lifetimes() if other.run == self.run
            ]
            is_late = time.monotonic() - began > _THREAD_GRACE_SECONDS
            has_ended = is_late and not all(thread.is_alive() for thread in threads)
            return has_ended or self.thread in threads

        return is_blocked


def check_unwrapped(model: Model) -> None:
    """Raises if another open ``zwerm.Optimizer`` holds the model's parameters.

    Two members in one thread would each wait in a round that the other blocks.
    """
    for other in _open_lifetimes():
        if model.overlaps(other.model) or other.model.overlaps(model):
            raise InvalidArgument(
                f"this model already has a zwerm.Optimizer, in run {other.run!r}, and "
                "two would wait for each other",
                "wrap all its optimizers at once: zwerm.Optimizer([muon, adamw], ...); "
                "to replace the first, close() it",
            )


def _open_lifetimes() -> list[Lifetime]:
    with _lifetimes_lock:
        return [each for each in _lifetimes if each.is_open]


def _finish_all_unclosed() -> None:
    for each in _open_lifetimes():
        each.finish_unclosed()
