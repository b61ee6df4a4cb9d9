"""A member's shared memory, and copying its tensors in and the mean out."""

import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from zwerm import _gpu
from zwerm._connection import Message
from zwerm._memory import Arena, aligned, locate
from zwerm._tensors import Tensor, collect, follow, is_module
from zwerm.errors import InvalidArgument

_MAX_ARENAS = 200
"""The agent's limit. Tensors in further arenas are copied like any others."""

_SLATE = struct.Struct("<BBd")


class Slate(NamedTuple):
    """What the agent has noted about the step, in memory that outlasts it."""

    mean_is_whole: bool
    """It is noted before the others are told, so without it nobody has committed."""

    weight: float | None
    triggered: bool
    cancelled: bool


class Tensors(ABC):
    """A user's tensors, and copying them from and to shared memory."""

    def __init__(self, given: Any, only: Callable[[str], object] | None = None) -> None:
        self._tensors = tensors = collect(given, only)
        self._module = given if is_module(given) else None
        self._uses_torch = not all(tensor.is_numpy for tensor in tensors)
        self._is_pinned = False

    def pin_for(self, tensors: Iterable[Any]) -> None:
        """Pins the shared memory, once one of these is on a GPU.

        A model may be moved there at any time, so this comes before every copy.
        """
        if not self._is_pinned and (devices := _gpu.devices_of(tensors)):
            self._is_pinned = True
            for arena, size in self._worth_pinning():
                _gpu.pin(self, arena, size, next(iter(devices)))

    @abstractmethod
    def _worth_pinning(self) -> Iterable[tuple[Arena, int]]:
        """Arenas, each with the bytes of it that are used."""

    def _values(self) -> list[Any]:
        return [tensor.value for tensor in self._tensors]

    def _check(self) -> None:
        """All is checked before anything is copied, so that nothing fails halfway."""
        if self._module is not None:
            follow(self._tensors, self._module)
        for tensor in self._tensors:
            tensor.check_unchanged()
        self.pin_for(self._values())
        # CuPy's streams are not torch's.
        for device in {t.value.device for t in self._tensors if t.is_cupy}:
            sys.modules["torch"].cuda.synchronize(device)

    def _copy(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        torch: Any = sys.modules.get("torch")
        with torch.inference_mode() if self._uses_torch else nullcontext():
            for target, source in pairs:
                if isinstance(target, np.ndarray):
                    np.copyto(target, source)
                else:
                    _gpu.start_copy(target, source)
        _gpu.wait(_gpu.devices_of(self._values()))


class Buffers(Tensors):
    """The first arena takes the mean, and the second the copies of the tensors."""

    def __init__(self, given: Any) -> None:
        super().__init__(given)
        tensors = self._tensors
        self._in_place: list[tuple[Tensor, int]] = []
        self._copies: list[tuple[Tensor, Any]] = []
        self._means: list[Any] = []
        self._slate_at = sum(tensor.size for tensor in tensors)
        self.arenas = [
            Arena(self._slate_at + _SLATE.size),
            Arena(sum(aligned(tensor.size) for tensor in tensors)),
        ]
        self.placements = [self._place(tensor) for tensor in tensors]
        self.pin_for(self._values())

    def _worth_pinning(self) -> Iterable[tuple[Arena, int]]:
        means, copies = self.arenas[:2]
        return [(means, len(means)), (copies, copies.used)]

    def find_means(self, offsets: Sequence[int]) -> None:
        self._means = [
            self.arenas[0].array(offset, tensor.shape, tensor.shared_dtype)
            for tensor, offset in zip(self._tensors, offsets, strict=True)
        ]

    def slate(self) -> Slate:
        whole, state, weight = _SLATE.unpack_from(self.arenas[0], self._slate_at)
        return Slate(bool(whole), weight if state else None, state == 2, state == 3)

    def wipe_slate(self) -> None:
        _SLATE.pack_into(self.arenas[0], self._slate_at, 0, 0, 0)

    def copy_in(self) -> None:
        self._check()
        for tensor, address in self._in_place:
            if tensor.address() != address:
                raise InvalidArgument(
                    f"tensor {tensor.name} has left its shared memory"
                )
        self._copy((copy, tensor.value) for tensor, copy in self._copies)

    def copy_out(self) -> None:
        self._check()
        self._copy(zip(self._values(), self._means, strict=True))

    def _place(self, tensor: Tensor) -> Message:
        address = tensor.address()
        found = locate(address, tensor.size) if address else None
        if (
            address
            and found
            and (found[0] in self.arenas or len(self.arenas) < _MAX_ARENAS)
        ):
            arena, offset = found
            if arena not in self.arenas:
                self.arenas.append(arena)
            self._in_place.append((tensor, address))
        else:
            arena = self.arenas[1]
            offset, arena.used = arena.used, arena.used + aligned(tensor.size)
            self._copies.append(
                (tensor, arena.array(offset, tensor.shape, tensor.shared_dtype))
            )
        return {
            "name": tensor.name,
            "dtype": tensor.wire_type,
            "shape": tensor.shape,
            "arena": self.arenas.index(arena),
            "offset": offset,
        }
