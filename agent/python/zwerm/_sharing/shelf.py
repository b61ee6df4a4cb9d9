"""A sharing member's shared memory: slots for its tensors, and the sum of its flows."""

import mmap
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from zwerm._buffers import Tensors
from zwerm._memory import Arena
from zwerm._tensors import Tensor

_SLOTS = 4
"""Large tensors touch only the first, until an edge has to be evened out."""
_WORTH_FREEING = 8 << 20


class Shelf(Tensors):
    def __init__(self, given: Any, only: Callable[[str], object] | None = None) -> None:
        super().__init__(given, only)
        tensors = self._tensors
        size = sum(tensor.size for tensor in tensors)
        wide = sum(t.size * (1 + (t.value.itemsize < 4)) for t in tensors)
        self.arenas = [Arena(wide), *(Arena(size) for _ in range(_SLOTS))]
        self.specs = [
            {"name": t.name, "dtype": t.wire_type, "shape": t.shape} for t in tensors
        ]
        self.sums: list[Any] = []
        self._offsets: Sequence[int] = ()
        self._slots: dict[int, list[Any]] = {}
        self._overlapping = _overlapping(tensors)
        self.pin_for(self._values())

    def _worth_pinning(self) -> Iterable[tuple[Arena, int]]:
        return [(arena, len(arena)) for arena in self.arenas[:2]]

    def find(self, offsets: Sequence[int], sum_offsets: Sequence[int]) -> None:
        self._offsets = offsets
        self.sums = [
            self.arenas[0].array(offset, tensor.shape, _wide(tensor))
            for tensor, offset in zip(self._tensors, sum_offsets, strict=True)
        ]

    def slot(self, number: int, held: Sequence[int]) -> list[Any]:
        """An array for each tensor. The memory of spare slots is given back."""
        for spare in self._slots.keys() - {0, number, *held}:
            if len(arena := self.arenas[1 + spare]) > _WORTH_FREEING:
                del self._slots[spare]
                arena.madvise(mmap.MADV_REMOVE)
        if number not in self._slots:
            self._slots[number] = [
                self.arenas[1 + number].array(offset, t.shape, t.shared_dtype)
                for t, offset in zip(self._tensors, self._offsets, strict=True)
            ]
        return self._slots[number]

    def copy_in(self, slot: list[Any]) -> None:
        self._check()
        self._copy(zip(slot, self._values(), strict=True))

    def add_sums(self) -> None:
        """Tensors that share memory are all read before any is written."""
        self._check()
        torch: Any = sys.modules.get("torch")
        later = []
        with torch.inference_mode() if self._uses_torch else nullcontext():
            for index, tensor in enumerate(self._tensors):
                value, flows = tensor.value, self.sums[index]
                target = value
                if index in self._overlapping:
                    target = value.copy() if tensor.is_numpy else value.clone()
                    later.append((value, target))
                if tensor.is_numpy:
                    np.add(target, flows, out=target, casting="unsafe")
                else:
                    target.add_(flows.to(value.device, non_blocking=value.is_cuda))
        self._copy(later)


def _wide(tensor: Tensor) -> Any:
    name = "float64" if tensor.wire_type == "f64" else "float32"
    return np.dtype(name) if tensor.is_numpy else getattr(sys.modules["torch"], name)


def _overlapping(tensors: list[Tensor]) -> set[int]:
    """The indices of those whose memory may be another's too, as tied weights' is."""
    found: set[int] = set()
    furthest, reach = -1, ("", 0)
    places = ((t.bounds(), index) for index, t in enumerate(tensors) if t.size)
    for (device, low, high), index in sorted(places):
        if (device, low) < reach:
            found |= {index, furthest}
        if (device, high) > reach:
            furthest, reach = index, (device, high)
    return found
