"""The modes ``local`` and ``diloco``: local steps, and then an outer step."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import compress, zip_longest
from typing import Any

import torch
from torch import Tensor

from zwerm._training import cpu_parallel
from zwerm._training.combined import parts_of
from zwerm._training.components import Components
from zwerm._training.dtypes import accumulation_dtype
from zwerm._training.modes.base import Mode, squared_norm
from zwerm._training.rounds import Round
from zwerm._training.tree import map_tensors


class OuterStep(Mode):
    """Local SGD and DiLoCo: members step alone, and rounds average their changes.

    An outer SGD with Nesterov momentum applies the mean change to the anchor, which is
    a host copy of the last shared parameters.
    """

    def __init__(
        self, components: Components, hyperparameters: tuple[float, float]
    ) -> None:
        super().__init__(components)
        self._hyperparameters = hyperparameters
        """The outer learning rate and momentum."""
        self._momentum: list[Tensor] = []
        self._anchor = [
            value.to("cpu", accumulation_dtype(value), copy=True).contiguous()
            for value in self._unsharded_parameters()
            if self._ranks.is_leader
        ]

    def shared(self) -> Iterator[Tensor]:
        return iter(self._anchor)

    def unallocated_bytes(self) -> int:
        _, outer_momentum = self._hyperparameters
        lacks_momentum = outer_momentum and not self._momentum
        momentum = sum(a.nbytes for a in self._anchor) if lacks_momentum else 0
        return super().unallocated_bytes() + momentum

    def consume_gradients(self, samples: float, ends_round: bool) -> None:
        self._local_step()

    def stage(self) -> dict[str, Any]:
        """Stages the pseudo-gradient: the anchor minus the parameters."""

        def subtract(anchor: Tensor, own: Tensor, staged: Tensor, dtype: Any) -> float:
            # Round the anchor to the parameter's dtype first, or rounding would count
            # as change.
            return squared_norm(torch.sub(anchor.to(dtype), own.to(staged), out=staged))

        sources = self._host_parameters()
        if sources is None:
            self._stage_parameters()
        groups = list(
            zip(self._anchor, sources or self.staging, self.staging, strict=True)
        )
        total = 0.0
        for dtype in {parameter.dtype for parameter in self._parameters}:
            alike = compress(groups, (p.dtype == dtype for p in self._parameters))
            sums = cpu_parallel.map_chunks(partial(subtract, dtype=dtype), alike)
            total += sum(map(sum, sums))
        return {"rule": self._hyperparameters, "norm": math.sqrt(total)}

    def discard(self) -> None:
        """Returns to the anchor, and clears the moments that the dropped steps made."""
        self._write_parameters(self._anchor)
        for optimizer in parts_of(self._components.inner):
            if isinstance(optimizer, torch.optim.Adagrad):
                # Adagrad creates its state in its constructor, not at its first step.
                map_tensors(optimizer.state, Tensor.zero_)
            else:
                optimizer.state.clear()

    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        """Takes the outer step. No operation is fused, so all CPUs round alike."""
        rate, momentum = committed.reference.rule
        if momentum and not self._momentum:
            self._momentum = [torch.empty_like(anchor) for anchor in self._anchor]
            cpu_parallel.map_chunks(Tensor.zero_, zip(self._momentum))

        def step(anchor: Tensor, mean: Tensor, new: Tensor, *velocity: Tensor) -> None:
            if velocity:
                lookahead = velocity[0].mul_(momentum).add_(mean) * momentum
                anchor.sub_(lookahead.add_(mean).mul_(rate))
            else:
                anchor.sub_(mean * rate)
            new.copy_(anchor)

        # The means are pinned and the anchor is not, so a GPU gets the result through
        # them.
        targets = self._host_parameters() or means
        velocities = [self._momentum] if momentum else []
        columns = zip(self._anchor, means, targets, *velocities, strict=True)
        cpu_parallel.map_chunks(step, columns)
        if targets is means:
            self._write_parameters(means)
        return True

    def _host_parameters(self) -> list[Tensor] | None:
        """Returns the parameters, if they are unsharded, contiguous and on the CPU."""
        is_direct = self._ranks.is_alone and all(
            map(cpu_parallel.is_contiguous_on_cpu, self._parameters)
        )
        return self._parameters if is_direct else None

    def save(self, with_local: bool) -> dict[str, Any]:
        saved = {"shared": self._anchor, "momentum": self._momentum}
        return {**saved, "own": self._parameters} if with_local else saved

    def restore(self, saved: dict[str, Any]) -> None:
        if self._ranks.is_leader:
            for anchor, value in zip(self._anchor, saved["shared"], strict=True):
                anchor.copy_(value)
            # The old is freed before the new is made.
            self._momentum.clear()
            self._momentum = [
                torch.empty_like(anchor).copy_(value)
                for anchor, value in zip(self._anchor, saved["momentum"], strict=False)
            ]
        self._write_parameters(saved.get("own", self._anchor))

    def rebase(self) -> None:
        for value, anchor in zip_longest(self._unsharded_parameters(), self._anchor):
            if anchor is not None and not torch.equal(
                anchor.to(value.dtype), value.cpu()
            ):
                anchor.copy_(value)
