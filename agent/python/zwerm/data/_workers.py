"""The reading position that a dataset shares with its copies in DataLoader workers.

The main process publishes its position in ``Shared``, and workers count their reads
there.
"""

import ctypes
import multiprocessing
import sys
from multiprocessing.context import get_spawning_popen
from typing import Any

MAX_WORKERS = 256


class _SharedFields(ctypes.Structure):
    """The layout of the shared memory."""

    _fields_ = (
        # Counts the times that the main process has set the position.
        ("generation", ctypes.c_uint64),
        ("epoch", ctypes.c_uint64),
        ("is_shuffled", ctypes.c_bool),
        ("seed", ctypes.c_uint64),
        # The position is not the epoch's start, so persistent workers cannot adopt it.
        ("is_moved", ctypes.c_bool),
        # The rest is for torch's own DataLoader, which does not say what it has
        # delivered: its number of workers, which have begun, and what each has read.
        ("workers", ctypes.c_uint64),
        ("has_begun", ctypes.c_bool * MAX_WORKERS),
        ("read", ctypes.c_uint64 * MAX_WORKERS),
    )


class Shared:
    """Fields in shared memory, which survive both fork and spawn."""

    def __init__(self) -> None:
        self.fields: Any = multiprocessing.RawValue(_SharedFields)

    def set_position(self, seed: int | None, epoch: int, is_moved: bool) -> None:
        self.fields.is_shuffled = seed is not None
        self.fields.seed = seed or 0
        self.fields.generation += 1
        self.fields.epoch = epoch
        self.fields.is_moved = is_moved
        self.forget_workers()

    def forget_workers(self) -> None:
        self.fields.workers = 0
        self.fields.has_begun[:] = self.fields.read[:] = [0] * MAX_WORKERS

    def __getstate__(self) -> Any:
        """Shares the memory with a process being spawned, and otherwise copies it."""
        return [self.fields if get_spawning_popen() else bytes(self.fields)]

    def __setstate__(self, state: Any) -> None:
        (self.fields,) = state
        if isinstance(self.fields, bytes):
            self.fields = multiprocessing.RawValue(_SharedFields)
            ctypes.memmove(ctypes.addressof(self.fields), state[0], len(state[0]))


def current() -> tuple[int, int] | None:
    """Returns a DataLoader worker's number and the number of workers, if in one."""
    data = sys.modules.get("torch.utils.data")
    worker_info = data.get_worker_info() if data else None
    return (worker_info.id, worker_info.num_workers) if worker_info else None
