"""Decides when a checkpoint is due, and hands it to the agent. Only the leader does.

Training stops only to copy the state into a memory file. The agent writes that to disk,
and other agents fetch it from there.

The loop asks ``Checkpoints.is_due`` at each step, and then calls ``write``.
"""

import os
import threading
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from zwerm._training import export, snapshot
from zwerm._training.options import Checkpointing
from zwerm._training.replica import Replica
from zwerm._training.run_status import RunStatus
from zwerm._training.session import TrainingSession
from zwerm.errors import AgentUnavailable, Error


class CheckpointKind(Enum):
    """Why a checkpoint is written."""

    PERIODIC = auto()
    FINAL = auto()
    SET_ASIDE = auto()
    """A state that the run has continued without."""


class Checkpoints:
    """Tracks the checkpoint interval, and writes the checkpoints' memory files."""

    def __init__(
        self, session: TrainingSession, every: Checkpointing, replica: Replica
    ) -> None:
        self.every = every
        """The script's checkpoint options: how often to write, and when to resume."""
        self._session = session
        self._replica = replica
        self._last_time = time.monotonic()
        self._last_round = 0
        self._preallocation: Future[int | None] | None = None
        self._last_bytes = 0
        """The bytes of the last checkpoint."""

    def restart_interval(self) -> None:
        """Starts a new interval, after the member has loaded a state or saved one."""
        self._last_time = time.monotonic()
        self._last_round = self._session.lineage.round

    def is_due(self, run_status: RunStatus) -> bool:
        """Returns whether to write a checkpoint now.

        When a timed interval ends, this first starts to preallocate the file, and
        returns true only once that has finished.
        """
        round_number = self._session.lineage.round
        every = self.every
        if run_status.checkpoint_wanted and round_number:
            return True
        # The member may have caught up with a run that was rolled back.
        self._last_round = min(self._last_round, round_number)
        if not run_status.gives_checkpoints or round_number <= self._last_round:
            return False
        if every.rounds is not None:
            return round_number // every.rounds > self._last_round // every.rounds
        if every.seconds is None or time.monotonic() - self._last_time < every.seconds:
            return False
        return self._is_file_ready()

    def write(self, state: Any, kind: CheckpointKind) -> None:
        """Hands ``state`` to the agent. A failure is reported, and never raised."""
        session = self._session
        state["zwerm"]["declared"] = session.lineage.digest
        pending, self._preallocation = self._preallocation, None
        self.restart_interval()
        try:
            reserved = pending.result() if pending else None
            fd, offset_of = snapshot.write_with_offsets(state, reserved)
        except (Error, OSError, MemoryError) as error:
            return self._report_failure(error)
        try:
            self._last_bytes = os.fstat(fd).st_size
            session.send(
                "checkpoint",
                fds=[fd],
                position=session.lineage.position,
                ended=kind is CheckpointKind.FINAL,
                set_aside=kind is CheckpointKind.SET_ASIDE,
                model=export.describe(self._replica.root, state["zwerm"], offset_of),
            )
        except (Error, OSError) as error:
            self._report_failure(error)
        finally:
            os.close(fd)

    def close(self) -> None:
        pending, self._preallocation = self._preallocation, None
        if pending and not pending.exception() and (fd := pending.result()):
            os.close(fd)

    def _is_file_ready(self) -> bool:
        """Returns whether the memory file is preallocated, and starts that if needed.

        Page faults take most of a large copy's time. So a thread allocates the pages
        first, while training continues.
        """
        if self._preallocation is None and threading.main_thread().is_alive():
            pool = ThreadPoolExecutor(1, thread_name_prefix="zwerm")
            self._preallocation = pool.submit(
                snapshot.reserve, self._last_bytes or self._replica.estimate_bytes()
            )
            pool.shutdown(wait=False)
        return self._preallocation is None or self._preallocation.done()

    def _report_failure(self, error: Exception) -> None:
        text = f"{self._session.member.name} cannot give a checkpoint: {error}"
        warnings.warn(text, RuntimeWarning, stacklevel=2)
        with suppress(AgentUnavailable):
            self._session.send("checkpoint_failed", text=str(error))
