"""The mode ``gossip``: local steps, and mixing with the neighbours in a graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from zwerm._training.components import Components
from zwerm._training.dtypes import accumulation_dtype
from zwerm._training.modes.base import Mode
from zwerm._training.ranks import local_shard
from zwerm._training.rounds import Round


class Gossip(Mode):
    """Members step alone, and rounds add the neighbours' weighted differences."""

    def __init__(self, components: Components) -> None:
        super().__init__(components)
        self._remainders = [
            None
            if parameter.dtype == accumulation_dtype(parameter)
            else torch.zeros(
                local_shard(parameter).shape, dtype=torch.bfloat16, device="cpu"
            )
            for parameter in self._parameters
        ]
        """The rounding error of each 16-bit parameter, carried to the next round. A
        neighbour's share of a small change is below its precision, and would be
        lost."""

    def shared(self) -> Iterator[Tensor]:
        return iter(())

    def consume_gradients(self, samples: float, ends_round: bool) -> None:
        self._local_step()

    def stage(self) -> dict[str, Any]:
        self._stage_parameters()
        return {}

    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        """Adds the neighbours' weighted differences, ``means``, to the parameters."""
        if self._ranks.from_leader(lambda: bool(means)):
            self._ranks.add_from_leader(self._parameters, means, self._remainders)
        return True

    def discard(self) -> None:
        """No-op: there are no shared parameters to go back to."""

    def save(self, with_local: bool) -> dict[str, Any]:
        return {"shared": self._parameters}

    def restore(self, saved: dict[str, Any]) -> None:
        self._write_parameters(saved["shared"])
        for remainder in self._remainders:
            if remainder is not None:
                remainder.zero_()

    def rebase(self) -> None:
        """No-op: there are no parameters that all hold alike."""
