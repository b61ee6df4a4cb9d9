"""Whether a member is open, which thread steps it, and how it leaves its run."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch

from zwerm import _failure
from zwerm._training.closing import Closing
from zwerm._training.gossiper import Gossiper
from zwerm._training.model import Model
from zwerm._training.modes import Parts
from zwerm._training.trainee import Trainee
from zwerm.errors import Error, InvalidArgument

_THREAD_GRACE = 1.0
"""For a member whose thread has ended to be taken up by another."""

_all: "WeakSet[Lifetime]" = WeakSet()
_all_lock = threading.RLock()


class Lifetime:
    def __init__(self, run: str, parts: Parts, trainee: Trainee | Gossiper) -> None:
        self.run, self.model = run, parts.model
        self.thread = threading.current_thread()
        """The one that steps it."""
        self.is_stepping = False
        self._parts, self._trainee = parts, trainee
        self._pid, self._closed = os.getpid(), False
        self._versions: list[int] | None = None
        """Of the parameters, after the last step."""
        self._is_edited = False
        """The script changes them between steps, as a clamp does."""
        with _all_lock:
            _all.add(self)
        # The last to be registered runs first, and so before the sockets are closed.
        atexit.unregister(_hand_over_all)
        atexit.register(_hand_over_all)

    @property
    def is_open(self) -> bool:
        return not self._closed and os.getpid() == self._pid

    def check_open(self) -> None:
        if self._closed:
            raise Error("this optimizer is closed")
        if not self.is_open:
            raise Error("this optimizer belongs to another process", "make one in each")

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.thread, before = threading.current_thread(), self.is_stepping
        self.is_stepping = True
        self._is_edited |= self._versions not in (None, self._read_versions())
        try:
            yield
        finally:
            self.is_stepping, self._versions = before, self._read_versions()

    def close(self, wait: bool | None) -> None:
        if wait is None:
            is_others = self.thread is not threading.current_thread()
            is_interrupting = is_others and self.thread.is_alive()
            wait = not is_interrupting and not _failure.is_block_cut_short()
        self._leave(finishes=wait, waits=wait)

    def hand_over(self) -> None:
        """The script has ended, or dropped its optimizer, and needs no final model."""
        trainee = self._trainee
        if not self.is_open or isinstance(trainee, Gossiper):
            return
        is_own = self.thread is threading.current_thread()
        if not is_own or not trainee.has_stepped or _failure.is_script_cut_short():
            return
        if not self._parts.ranks.is_alone:
            # The other ranks may have gone already.
            trainee.warn("has left with no last round: call close() on all ranks")
        elif self._versions != self._read_versions() and not self._is_edited:
            trainee.warn("has left with no last round, as its weights were replaced")
        elif not trainee.ask(lambda speaker: speaker.link.member.has_lost_agent()):
            self._leave(finishes=True, waits=False)

    def __del__(self) -> None:
        # If it was part of a cycle, it has left the set, and its sockets are closed.
        if self in _all:
            self.hand_over()

    def _leave(self, finishes: bool, waits: bool) -> None:
        if os.getpid() != self._pid:
            return
        trainee, parts = self._trainee, self._parts
        can_finish = not (self._closed or self.is_stepping or parts.ranks.is_dissolved)
        self._closed = True
        try:
            if finishes and can_finish and isinstance(trainee, Trainee):
                with self.stepping(), torch.no_grad():
                    parts.schedule.prepare()
                    Closing(trainee, waits, self._blocked_by_sibling()).run()
        finally:
            trainee.close()

    def _read_versions(self) -> list[int]:
        """torch counts each tensor's changes in place."""
        return [parameter._version for parameter in self._parts.parameters]

    def _blocked_by_sibling(self) -> Callable[[], bool]:
        """Whether this process has another member of the run that no thread steps."""
        began = time.monotonic()

        def is_blocked() -> bool:
            threads = [other.thread for other in _open_ones() if other.run == self.run]
            is_late = time.monotonic() - began > _THREAD_GRACE
            has_ended = is_late and not all(thread.is_alive() for thread in threads)
            return has_ended or self.thread in threads

        return is_blocked


def check_unwrapped(model: Model) -> None:
    """Two members in one thread would each wait in a round that the other blocks."""
    for other in _open_ones():
        if model.overlaps(other.model) or other.model.overlaps(model):
            raise InvalidArgument(
                f"this model already has a zwerm.Optimizer, in run {other.run!r}, and "
                "two would wait for each other",
                "wrap all its optimizers at once: zwerm.Optimizer([muon, adamw], ...); "
                "to replace the first, close() it",
            )


def _open_ones() -> list[Lifetime]:
    with _all_lock:
        return [each for each in _all if each.is_open]


def _hand_over_all() -> None:
    for each in _open_ones():
        each.hand_over()
