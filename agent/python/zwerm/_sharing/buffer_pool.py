"""A sharing member's shared memory: copies of its tensors, and the update to apply.

A round calls ``BufferPool.copy_in``, and then ``add_sums``. An edge's *flow* is what
one neighbour adds to this member's tensors.
"""

import mmap
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from zwerm._buffers import UserTensors
from zwerm._shared_memory import Arena
from zwerm._tensors import TensorInfo

_SLOTS = 4
"""The most rounds whose tensors are kept at once. Large tensors use only the first
slot, until an edge has to be repaired."""
_MIN_BYTES_TO_FREE = 8 << 20


class BufferPool(UserTensors):
    """Slots for copies of the tensors, and a buffer for the sum of the edges' flows.

    Neighbours read a slot, which holds the tensors of one round. The agent writes the
    sum of ``weight * (theirs - ours)`` over all edges to ``sums``.
    """

    def __init__(
        self, user_tensors: Any, only: Callable[[str], object] | None = None
    ) -> None:
        super().__init__(user_tensors, only)
        tensors = self._tensors
        size = sum(tensor.size for tensor in tensors)
        # 16-bit tensors are summed in 32 bits.
        sum_size = sum(2 * t.size if t.value.itemsize < 4 else t.size for t in tensors)
        self.arenas = [Arena(sum_size), *(Arena(size) for _ in range(_SLOTS))]
        self.specs = [
            {"name": t.name, "dtype": t.wire_type, "shape": t.shape} for t in tensors
        ]
        self.sums: list[Any] = []
        self._offsets: Sequence[int] = ()
        self._slots: dict[int, list[Any]] = {}
        self._overlapping = _overlapping(tensors)
        self.pin_for(self._values())

    def _arenas_to_pin(self) -> Iterable[tuple[Arena, int]]:
        return [(arena, len(arena)) for arena in self.arenas[:2]]

    def set_offsets(self, offsets: Sequence[int], sum_offsets: Sequence[int]) -> None:
        """Records where the agent expects each tensor in a slot, and in the sum."""
        self._offsets = offsets
        self.sums = [
            self.arenas[0].array(offset, tensor.shape, _sum_dtype(tensor))
            for tensor, offset in zip(self._tensors, sum_offsets, strict=True)
        ]

    def slot(self, number: int, held: Sequence[int]) -> list[Any]:
        """Returns a slot's arrays. Frees large slots that are not in ``held``."""
        for spare in self._slots.keys() - {0, number, *held}:
            if len(arena := self.arenas[1 + spare]) > _MIN_BYTES_TO_FREE:
                del self._slots[spare]
                arena.madvise(mmap.MADV_REMOVE)
        if number not in self._slots:
            self._slots[number] = [
                self.arenas[1 + number].array(offset, t.shape, t.shared_dtype)
                for t, offset in zip(self._tensors, self._offsets, strict=True)
            ]
        return self._slots[number]

    def copy_in(self, slot: list[Any]) -> None:
        """Copies the user's tensors into ``slot``."""
        self._check_tensors()
        self._copy(zip(slot, self._values(), strict=True))

    def add_sums(self) -> None:
        """Adds the sums to the tensors. Aliased tensors are read before any write."""
        self._check_tensors()
        torch: Any = sys.modules.get("torch")
        write_backs = []
        with torch.inference_mode() if self._uses_torch else nullcontext():
            for index, tensor in enumerate(self._tensors):
                value = tensor.value
                flows = self.sums[index]
                target = value
                if index in self._overlapping:
                    target = value.copy() if tensor.is_numpy else value.clone()
                    write_backs.append((value, target))
                if tensor.is_numpy:
                    np.add(target, flows, out=target, casting="unsafe")
                else:
                    target.add_(flows.to(value.device, non_blocking=value.is_cuda))
        self._copy(write_backs)


def _sum_dtype(tensor: TensorInfo) -> Any:
    name = "float64" if tensor.wire_type == "f64" else "float32"
    return np.dtype(name) if tensor.is_numpy else getattr(sys.modules["torch"], name)


def _overlapping(tensors: list[TensorInfo]) -> set[int]:
    """Returns the indices of tensors whose memory may overlap, as tied weights do.

    It sweeps the tensors in order of address. ``reach`` is the highest end so far, and
    ``furthest`` is the tensor that ends there.
    """
    found: set[int] = set()
    furthest = -1
    reach = ("", 0)
    places = ((t.bounds(), index) for index, t in enumerate(tensors) if t.size)
    for (device, low, high), index in sorted(places):
        if (device, low) < reach:
            found |= {index, furthest}
        if (device, high) > reach:
            furthest = index
            reach = (device, high)
    return found
