"""The optimizer object that an attached trainer holds in place of its own.

``install_proxies`` makes one for each of the trainer's optimizers.
"""

from collections.abc import Callable
from typing import Any

import torch

from zwerm._attach import arguments
from zwerm._attach.member import TrainerMember

Step = Callable[[torch.optim.Optimizer, Callable[[], Any] | None], Any]


class OptimizerProxy(torch.optim.Optimizer):
    """Forwards to ``inner`` until the member joins, and then steps with the run.

    A trainer builds schedulers on its optimizer, and loads checkpoints into it, before
    the member can join. If it has several optimizers, the first proxy saves and loads
    the run's state, which includes them all.
    """

    # False makes a gradient scaler unscale, and skip overflows, itself. If this were
    # true, Lightning would refuse to clip the gradients.
    _step_supports_amp_scaling = False

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        member: TrainerMember,
        step: Step,
        is_first: bool,
    ) -> None:
        self.inner = inner
        self._member = member
        self._step = step
        self._is_first = is_first

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._step(self.inner, closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        member = self._member
        optimizer = member.optimizer if member.has_joined else self.inner
        optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        if not self._member.has_joined:
            return self.inner.state_dict()
        return self._member.optimizer.state_dict() if self._is_first else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "zwerm" in state_dict:
            self._member.resume_from(state_dict)
        elif state_dict:
            self.inner.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self.inner, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return repr(self.inner)


def install_proxies(
    optimizers: list[torch.optim.Optimizer], member: TrainerMember, step: Step
) -> list[OptimizerProxy]:
    """Hands ``optimizers`` to the member, and returns a proxy for each.

    A proxy's ``step()`` calls ``step`` with its optimizer and the closure.
    """
    member.trainer_optimizers.clear()
    proxies = []
    for index, inner in enumerate(optimizers):
        arguments.check_optimizer(inner)
        member.trainer_optimizers.append(inner)
        proxies.append(OptimizerProxy(inner, member, step, is_first=index == 0))
    return proxies
