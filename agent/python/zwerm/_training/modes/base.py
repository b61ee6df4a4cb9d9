"""The interface of a training mode, and what the modes have in common.

Each step calls ``Mode.consume_gradients``. A round calls ``stage``, exchanges what was
staged, and calls ``apply`` with the result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from zwerm._training import cpu_parallel
from zwerm._training.components import Components
from zwerm._training.ranks import local_shard, unsharded
from zwerm._training.rounds import Round

GradientConsumer = Callable[[float, bool], None]
"""``Mode.consume_gradients``: takes the samples, and whether a round follows."""


class Mode(ABC):
    """What a training mode does at each step, and with the result of each round.

    All ranks call every method. Only the leader has staging buffers, means and host
    copies. On the other ranks those are empty lists.
    """

    can_drift = False
    """Whether each member computes the shared parameters with its own rounding."""

    def __init__(self, components: Components) -> None:
        self._components = components
        self._parameters = components.parameters
        self._ranks = components.ranks
        self.staging: list[Tensor] = []

    @abstractmethod
    def shared(self) -> Iterator[Tensor]:
        """Yields the parameters that are the same on all members."""

    @abstractmethod
    def consume_gradients(self, samples: float, ends_round: bool) -> None:
        """Uses the gradients of one batch."""

    @abstractmethod
    def stage(self) -> dict[str, Any]:
        """Writes the contribution to the staging buffers. Returns metadata fields."""

    @abstractmethod
    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        """Applies a round's means, and returns whether the round counted.

        If it did not, the contribution is kept for the next round.
        """

    @abstractmethod
    def discard(self) -> None:
        """Drops a bad contribution, and any state that it may have spoiled."""

    @abstractmethod
    def save(self, with_local: bool) -> dict[str, Any]:
        """Returns the shared state; ``with_local``, also the work since the round."""

    @abstractmethod
    def restore(self, saved: dict[str, Any]) -> None: ...

    @abstractmethod
    def rebase(self) -> None:
        """Accepts the parameters' current values as the shared ones."""

    def _local_step(self) -> None:
        """Clips the gradients, and steps on them without the other members."""
        if (limit := self._components.max_grad_norm) is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters, limit)
        self._components.step()

    def unallocated_bytes(self) -> int:
        """Estimates the host memory that the first step and round will still take."""
        on_host = [p for p in self._parameters if p.is_cpu]
        gradients = sum(local_shard(p).nbytes for p in on_host if p.grad is None)
        # Adam's step has two temporary tensors.
        return gradients + 2 * max((local_shard(p).nbytes for p in on_host), default=0)

    def _unsharded_parameters(self) -> Iterator[Tensor]:
        return map(unsharded, self._parameters)

    def _write_parameters(self, values: list[Tensor]) -> None:
        self._ranks.copy_from_leader(self._parameters, values)

    def _stage_parameters(self) -> None:
        """Copies the parameters into the staging buffers."""
        pairs = zip_longest(self.staging, self._unsharded_parameters())
        cpu_parallel.copy_all(
            (staged, value) for staged, value in pairs if staged is not None
        )


def squared_norm(chunk: Tensor) -> float:
    return float(torch.dot(chunk, chunk))
