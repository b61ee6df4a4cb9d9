"""The mode ``gradients``: all members take the same step, on the mean gradient."""

import math
from collections.abc import Iterator
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor

from zwerm._training import cpu_parallel, hyperparameters
from zwerm._training.accumulator import Accumulator
from zwerm._training.components import Components
from zwerm._training.modes.base import Mode, squared_norm
from zwerm._training.rounds import Round


class GradientAveraging(Mode):
    """Steps on the members' mean gradient, weighted by samples, much as DDP does."""

    can_drift = True

    def __init__(self, components: Components, accumulate_on: str) -> None:
        super().__init__(components)
        self._accumulator = Accumulator(
            components.parameters, components.ranks, accumulate_on
        )

    def shared(self) -> Iterator[Tensor]:
        return self._unsharded_parameters()

    def consume_gradients(self, samples: float, ends_round: bool) -> None:
        self._accumulator.add(self.staging, samples, ends_round)

    def stage(self) -> dict[str, Any]:
        """Stages the mean gradient. Returns its norm, and the hyperparameters."""
        self._accumulator.flush(self.staging)
        group_settings = [
            hyperparameters.read(group) for group in self._components.model.groups()
        ]
        squares = cpu_parallel.map_chunks(
            squared_norm, zip(self.staging if self._accumulator.samples else ())
        )
        return {
            "samples": self._accumulator.samples,
            "norm": math.sqrt(sum(map(sum, squares))),
            "without_gradient": f"{self._accumulator.without_gradient:x}",
            "rule": group_settings,
            "rate": max(numbers.get("lr", 0) for numbers in group_settings),
        }

    def discard(self) -> None:
        self._accumulator.reset()

    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        """Steps on the mean, unless the round is short of the target batch size."""
        if committed.missing_samples:
            return False
        self._accumulator.reset()
        if (limit := self._components.max_grad_norm) is not None:
            _clip(means, limit)
        present = committed.has_gradient(len(self._parameters))
        for parameter, has_gradient in zip(self._parameters, present, strict=True):
            if not has_gradient:
                parameter.grad = None
            elif parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter)
        gradients = [
            parameter.grad for parameter in compress(self._parameters, present)
        ]
        self._ranks.copy_from_leader(gradients, compress(means, present))
        self._step_with(committed.reference.rule)
        return True

    def save(self, with_local: bool) -> dict[str, Any]:
        return {"shared": self._parameters}

    def restore(self, saved: dict[str, Any]) -> None:
        self._write_parameters(saved["shared"])
        self._accumulator.reset()

    def rebase(self) -> None:
        """No-op: in this mode the parameters are always the shared ones."""

    def _step_with(self, group_settings: list[dict[str, Any]]) -> None:
        """Steps with the round's common hyperparameters, and then restores its own."""
        components = self._components
        groups = components.model.groups()
        own = [hyperparameters.read(group) for group in groups]
        for group, numbers in zip(groups, group_settings, strict=False):
            hyperparameters.write(group, numbers)
        common = [hyperparameters.read(group) for group in groups]
        try:
            components.inner.step()
        finally:
            for group, before, given in zip(groups, own, common, strict=True):
                # What the step itself has changed is state, as in Prodigy, and stays.
                now = hyperparameters.read(group)
                hyperparameters.write(
                    group, {k: v for k, v in before.items() if now.get(k) == given[k]}
                )
        components.schedule.count_step()


def _clip(gradients: list[Tensor], limit: float) -> None:
    """Scales the gradients in place, so that their total norm is at most ``limit``."""

    def norm(chunk: Tensor) -> float:
        return float(torch.linalg.vector_norm(chunk, dtype=torch.float64))

    norms = cpu_parallel.map_chunks(norm, zip(gradients))
    scale = limit / (math.hypot(*chain.from_iterable(norms)) + 1e-6)
    if scale < 1:
        cpu_parallel.map_chunks(lambda chunk: chunk.mul_(scale), zip(gradients))
