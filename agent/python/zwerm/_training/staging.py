"""The shared memory in which a training member stages a round for its agent."""

import os

from torch import Tensor

from zwerm._buffers import AveragingBuffers


class StagingBuffers(AveragingBuffers):
    """Shared memory for a round: the mode fills ``inputs``, and reads ``means``."""

    def __init__(self, shapes: dict[str, Tensor], parameters: list[Tensor]) -> None:
        super().__init__(shapes)
        self.inputs: list[Tensor] = [copy for _, copy in self._copies]
        self.pin_for(parameters)

    def unallocated_bytes(self) -> int:
        """Returns the size of the untouched pages, which still count as free memory."""
        # `st_blocks` counts units of 512 bytes.
        return sum(max(0, len(a) - 512 * os.fstat(a.fd).st_blocks) for a in self.arenas)

    def preallocate(self) -> None:
        """Allocates all pages, so that later checks of free memory account for them."""
        if self.unallocated_bytes():
            for arena in self.arenas:
                os.posix_fallocate(arena.fd, 0, len(arena))

    @property
    def means(self) -> list[Tensor]:
        return self._means
