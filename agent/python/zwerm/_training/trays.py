"""The shared memory of a training member, which its mode reads and writes directly."""

import os

import torch
from torch import Tensor

from zwerm._buffers import Buffers


def wide(tensor: Tensor) -> torch.dtype:
    """The type in which a parameter's gradients and changes are summed."""
    return torch.promote_types(tensor.dtype, torch.float32)


class Trays(Buffers):
    def __init__(self, kind: str, parameters: list[Tensor]) -> None:
        # The names make members with another mode, optimizer or precision a mismatch.
        # Pages that are never touched cost nothing.
        shapes = {
            f"{index:05} of {kind}, {str(p.dtype).removeprefix('torch.')}": torch.empty(
                p.shape, dtype=wide(p), device="cpu"
            )
            for index, p in enumerate(parameters)
        }
        super().__init__(shapes)
        self.inputs: list[Tensor] = [copy for _, copy in self._copies]
        self.pin_for(parameters)

    def bytes_to_come(self) -> int:
        """Of the pages that are untouched, and so still count as free memory."""
        return sum(max(0, len(a) - 512 * os.fstat(a.fd).st_blocks) for a in self.arenas)

    def take_memory(self) -> None:
        """So that every later look at the free memory counts all of it."""
        if self.bytes_to_come():
            for arena in self.arenas:
                os.posix_fallocate(arena.fd, 0, len(arena))

    @property
    def means(self) -> list[Tensor]:
        return self._means
