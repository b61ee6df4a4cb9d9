"""The objects that make up one rank of a training member."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zwerm._training.model import Model
from zwerm._training.ranks import Ranks
from zwerm._training.schedule import Schedule


@dataclass
class Components:
    """The objects that every mode works with."""

    inner: torch.optim.Optimizer
    """The torch optimizer that the user wrapped."""
    model: Model
    ranks: Ranks
    schedule: Schedule
    extra_state: Mapping[str, Any]
    """The user's objects that are saved and given to joiners, such as an EMA."""
    max_grad_norm: float | None

    @property
    def parameters(self) -> list[Tensor]:
        """The trained parameters, in the order that all members use."""
        return self.model.parameters

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps the wrapped optimizer, and counts that step in the schedule."""
        result = self.inner.step(closure) if closure else self.inner.step()
        self.schedule.count_step()
        return result
