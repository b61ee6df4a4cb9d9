"""What a dataset shares with its copies in a DataLoader's workers."""

import ctypes
import multiprocessing
import sys
from multiprocessing.context import get_spawning_popen
from typing import Any

MAX_WORKERS = 256


class _Fields(ctypes.Structure):
    _fields_ = (
        # Counts the times that the main process has set the position.
        ("generation", ctypes.c_uint64),
        ("epoch", ctypes.c_uint64),
        ("is_shuffled", ctypes.c_bool),
        ("seed", ctypes.c_uint64),
        # The position is not that epoch's start, so workers that persist cannot follow.
        ("is_moved", ctypes.c_bool),
        # The rest is of torch's own DataLoader, which does not say what it has handed
        # over: its number of workers, which of them have begun, and what each has read.
        ("workers", ctypes.c_uint64),
        ("has_begun", ctypes.c_bool * MAX_WORKERS),
        ("read", ctypes.c_uint64 * MAX_WORKERS),
    )


class Shared:
    def __init__(self) -> None:
        self.fields: Any = multiprocessing.RawValue(_Fields)

    def set_position(self, seed: int | None, epoch: int, is_moved: bool) -> None:
        self.fields.is_shuffled, self.fields.seed = seed is not None, seed or 0
        self.fields.generation += 1
        self.fields.epoch, self.fields.is_moved = epoch, is_moved
        self.forget_workers()

    def forget_workers(self) -> None:
        self.fields.workers = 0
        self.fields.has_begun[:] = self.fields.read[:] = [0] * MAX_WORKERS

    def __getstate__(self) -> Any:
        """Only a process that is being started can share memory."""
        return [self.fields if get_spawning_popen() else bytes(self.fields)]

    def __setstate__(self, state: Any) -> None:
        (self.fields,) = state
        if isinstance(self.fields, bytes):
            self.fields = multiprocessing.RawValue(_Fields)
            ctypes.memmove(ctypes.addressof(self.fields), state[0], len(state[0]))


def current() -> tuple[int, int] | None:
    """In a DataLoader's worker: its number, and how many there are."""
    data = sys.modules.get("torch.utils.data")
    about = data.get_worker_info() if data else None
    return (about.id, about.num_workers) if about else None
