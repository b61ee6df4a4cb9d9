"""A sharing member's shared memory: copies of its tensors, and the update to apply.

After the member attaches, ``set_offsets`` is called once. Then each round:

1. takes the slot that the agent names (``take_slot``);
2. copies the tensors into it (``copy_in``), where the neighbours read them;
3. adds the sum of the edges' flows to the tensors (``add_sums``). An edge's *flow* is
   what one neighbour adds to this member's tensors.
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
"""The most rounds whose tensors are kept at once. Large tensors use only slot 0, unless
the agent must keep an earlier round's copy for a neighbour that missed it."""
_MIN_BYTES_TO_FREE = 8 << 20


class BufferPool(UserTensors):
    """Slots for copies of the tensors, and a buffer for the sum of the edges' flows.

    Neighbours read a slot, which holds the tensors of one round. The agent writes the
    sum of ``weight * (theirs - ours)`` over all edges to ``sums``.

    ``only`` selects the tensors by name.
    """

    def __init__(
        self, user_tensors: Any, only: Callable[[str], object] | None = None
    ) -> None:
        super().__init__(user_tensors, only)
        tensors = self._tensors
        size = sum(tensor.nbytes for tensor in tensors)
        # 16-bit tensors are summed in 32 bits.
        sum_size = sum(
            2 * t.nbytes if t.value.itemsize < 4 else t.nbytes for t in tensors
        )
        self._sum_arena = Arena(sum_size)
        self._slot_arenas = [Arena(size) for _ in range(_SLOTS)]
        self.arenas = [self._sum_arena, *self._slot_arenas]
        self.specs = [
            {"name": t.name, "dtype": t.wire_type, "shape": t.shape} for t in tensors
        ]
        self.sums: list[Any] = []
        self._offsets: Sequence[int] = ()
        self._slots: dict[int, list[Any]] = {}
        self._overlapping = _overlapping(tensors)
        self.pin_for(self._values())

    def _arenas_to_pin(self) -> Iterable[tuple[Arena, int]]:
        always_used = (self._sum_arena, self._slot_arenas[0])
        return [(arena, len(arena)) for arena in always_used]

    def set_offsets(self, offsets: Sequence[int], sum_offsets: Sequence[int]) -> None:
        """Records where the agent expects each tensor in a slot, and in the sum."""
        self._offsets = offsets
        self.sums = [
            self._sum_arena.array(offset, tensor.shape, _sum_dtype(tensor))
            for tensor, offset in zip(self._tensors, sum_offsets, strict=True)
        ]

    def take_slot(self, number: int, held: Sequence[int]) -> list[Any]:
        """Returns a slot's arrays. ``held`` are other slots that the agent needs."""
        # Slot 0 is never freed: it is pinned, and most rounds use it.
        self._free_slots_except({0, number, *held})
        if number not in self._slots:
            self._slots[number] = [
                self._slot_arenas[number].array(offset, t.shape, t.shared_dtype)
                for t, offset in zip(self._tensors, self._offsets, strict=True)
            ]
        return self._slots[number]

    def copy_in(self, slot: list[Any]) -> None:
        """Copies the user's tensors into ``slot``."""
        self._check_tensors()
        self._copy(zip(slot, self._values(), strict=True))

    def add_sums(self) -> None:
        """Adds the sums to the tensors.

        Tensors that overlap, as tied weights do, are updated in copies and then written
        back, so that their common memory gets the update once.
        """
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
        # This also waits for the GPU to finish reading the sums.
        self._copy(write_backs)

    def _free_slots_except(self, kept: set[int]) -> None:
        for unused in self._slots.keys() - kept:
            arena = self._slot_arenas[unused]
            if len(arena) > _MIN_BYTES_TO_FREE:
                del self._slots[unused]
                arena.madvise(mmap.MADV_REMOVE)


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
    places = ((t.bounds(), index) for index, t in enumerate(tensors) if t.nbytes)
    for (device, low, high), index in sorted(places):
        if (device, low) < reach:
            found |= {index, furthest}
        if (device, high) > reach:
            furthest = index
            reach = (device, high)
    return found
