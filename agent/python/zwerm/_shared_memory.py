"""Shared memory: sealed memory files (memfd) that this process and its agent map.

An ``Arena`` is one such file. ``empty`` gives the user an array in one.
"""

import ctypes
import math
import mmap
import operator
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from fcntl import fcntl
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from zwerm.errors import Error, InvalidArgument

if TYPE_CHECKING:
    from typing import Self

    import torch

ALIGNMENT = 64
_POOL_BYTES = 64 << 20
"""Small arrays share an arena of this size. Pages cost nothing until touched."""

# Linux's own numbers, since some builds of Python leave these names out.
_MFD_CLOEXEC_AND_SEALING = 0x3
_F_ADD_SEALS = 1033
_SEAL_SHRINK_GROW_AND_SEAL = 0x7


def unsealed_memory_file() -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    fd: int = libc.memfd_create(b"zwerm", _MFD_CLOEXEC_AND_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def memory_file(size: int, unsealed: int | None = None) -> int:
    """Seals a new memory file, or ``unsealed``, at ``size``. Returns its descriptor."""
    fd = unsealed_memory_file() if unsealed is None else unsealed
    try:
        os.ftruncate(fd, size)
        fcntl(fd, _F_ADD_SEALS, _SEAL_SHRINK_GROW_AND_SEAL)
    except BaseException:
        os.close(fd)
        raise
    return fd


class Arena(mmap.mmap):
    """A mapped memory file, which stays alive as long as any array in it does."""

    fd: int
    address: int
    used: int
    """The bytes that have been allocated, from the start of the file."""

    def __new__(cls, size: int) -> "Self":
        size = max(size, 1)
        fd = memory_file(size)
        try:
            arena = super().__new__(cls, fd, size)
        except BaseException:
            os.close(fd)
            raise
        weakref.finalize(arena, os.close, fd)
        arena.fd = fd
        arena.used = 0
        arena.address = np.frombuffer(arena, np.uint8).ctypes.data
        return arena

    def array(self, offset: int, shape: Sequence[int], dtype: Any) -> Any:
        """Returns a view at ``offset``: numpy's or torch's, according to ``dtype``."""
        count = math.prod(shape)
        if isinstance(dtype, np.dtype):
            return np.frombuffer(self, dtype, count, offset).reshape(shape)
        torch = sys.modules["torch"]
        if count == 0:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(self, dtype=dtype, count=count, offset=offset).view(
            shape
        )


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _Pool:
    """The bump allocator behind ``zwerm.empty``."""

    def __init__(self) -> None:
        self.arenas: weakref.WeakValueDictionary[int, Arena] = (
            weakref.WeakValueDictionary()
        )
        self.reset()

    def reset(self) -> None:
        """Starts a new arena, so that a fork does not allocate its parent's bytes."""
        self.lock = threading.Lock()
        self.current = 0
        """The address of the arena that small arrays are allocated from, or 0."""

    def allocate(self, size: int) -> tuple[Arena, int]:
        with self.lock:
            arena = self.arenas.get(self.current)
            if arena is None or arena.used + size > len(arena):
                arena = Arena(max(size, _POOL_BYTES))
                self.arenas[arena.address] = arena
                if size < _POOL_BYTES:
                    self.current = arena.address
            offset, arena.used = arena.used, arena.used + aligned(size)
            return arena, offset


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)


def locate(address: int, size: int) -> tuple[Arena, int] | None:
    """Returns the arena and offset of an address range from ``zwerm.empty``."""
    with _pool.lock:
        for arena in _pool.arenas.values():
            if 0 <= address - arena.address <= len(arena) - size:
                return arena, address - arena.address
    return None


@overload
def empty(shape: int | Sequence[int], dtype: "torch.dtype") -> "torch.Tensor": ...
@overload
def empty(shape: int | Sequence[int], dtype: DTypeLike = ...) -> NDArray[Any]: ...
def empty(shape: Any, dtype: Any = np.float32) -> Any:
    """An array in shared memory, which the agent reads without a copy.

    It is a torch tensor if ``dtype`` is torch's. Do not write to it between a step's
    trigger and its end. It needs no agent, and starts as zeros.
    """
    torch = sys.modules.get("torch")
    try:
        dims = [operator.index(dim) for dim in (shape if np.ndim(shape) else [shape])]
        if not (torch and isinstance(dtype, torch.dtype)):
            dtype = np.dtype(dtype)
    except TypeError as error:
        raise InvalidArgument(f"zwerm.empty({shape!r}, {dtype!r}): {error}") from None
    if min(dims, default=0) < 0:
        raise InvalidArgument(f"the shape {shape!r} has a negative side")
    if getattr(dtype, "hasobject", False):
        raise InvalidArgument("Python objects cannot be kept in shared memory")
    try:
        arena, offset = _pool.allocate(math.prod(dims) * dtype.itemsize)
    except (OSError, OverflowError) as error:
        raise Error(f"cannot make shared memory of shape {shape!r}: {error}") from None
    return arena.array(offset, dims, dtype)
