"""The checkpoints that a member gives its agent to keep. The first rank alone has this.

Training stops only to copy the state into a memory file. The agent writes that to disk,
and other agents fetch it from there.
"""

import os
import threading
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from zwerm._connection import Message
from zwerm._training import export, snapshot
from zwerm._training.link import Link
from zwerm._training.options import Checkpointing
from zwerm._training.replica import Replica
from zwerm.errors import AgentUnavailable, Error


class Kind(Enum):
    PERIODIC = auto()
    FINAL = auto()
    SET_ASIDE = auto()
    """Of a state that the run has gone on without."""


class Checkpoints:
    def __init__(self, link: Link, every: Checkpointing, replica: Replica) -> None:
        self.every = every
        self._link, self._replica = link, replica
        self._last_time, self._last_round = time.monotonic(), 0
        self._reserve: Future[int | None] | None = None
        self._size = 0
        """Of the last snapshot."""

    def restart(self) -> None:
        """The member has loaded a state, or saved one."""
        self._last_time = time.monotonic()
        self._last_round = self._link.lineage.round

    def is_due(self, news: Message) -> bool:
        number, every = self._link.lineage.round, self.every
        if news.get("checkpoint_wanted") and number:
            return True
        # It may have caught up with a run that has gone back.
        self._last_round = min(self._last_round, number)
        if not news.get("gives_checkpoints") or number <= self._last_round:
            return False
        if every.rounds is not None:
            return number // every.rounds > self._last_round // every.rounds
        if every.seconds is None or time.monotonic() - self._last_time < every.seconds:
            return False
        return self._has_reserve()

    def give(self, state: Any, kind: Kind) -> None:
        """A checkpoint that fails is a finding, and does not end the training."""
        link = self._link
        state["zwerm"]["declared"] = link.lineage.digest
        reserve, self._reserve = self._reserve, None
        self.restart()
        try:
            reserved = reserve.result() if reserve else None
            fd, offset_of = snapshot.write_placed(state, reserved)
        except (Error, OSError, MemoryError) as error:
            return self._fail(error)
        try:
            self._size = os.fstat(fd).st_size
            link.tell(
                "checkpoint",
                fds=[fd],
                position=link.lineage.position,
                ended=kind is Kind.FINAL,
                set_aside=kind is Kind.SET_ASIDE,
                model=export.describe(self._replica.root, state["zwerm"], offset_of),
            )
        except (Error, OSError) as error:
            self._fail(error)
        finally:
            os.close(fd)

    def close(self) -> None:
        reserve, self._reserve = self._reserve, None
        if reserve and not reserve.exception() and (fd := reserve.result()):
            os.close(fd)

    def _has_reserve(self) -> bool:
        """Most of a large copy's time is the kernel's, finding pages. So a thread has
        it find them first, while training goes on."""
        if self._reserve is None and threading.main_thread().is_alive():
            pool = ThreadPoolExecutor(1, thread_name_prefix="zwerm")
            self._reserve = pool.submit(
                snapshot.reserve, self._size or self._replica.size()
            )
            pool.shutdown(wait=False)
        return self._reserve is None or self._reserve.done()

    def _fail(self, error: Exception) -> None:
        text = f"{self._link.member.name} cannot give a checkpoint: {error}"
        warnings.warn(text, RuntimeWarning, stacklevel=2)
        with suppress(AgentUnavailable):
            self._link.tell("checkpoint_failed", text=str(error))
