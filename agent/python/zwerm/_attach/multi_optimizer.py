"""Makes one step of the run from a batch in which a script steps several optimizers.

The Lightning callback calls ``SeveralOptimizers.step`` in place of each optimizer's
``step()``, and ``end_batch`` after the batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from zwerm._attach.member import TrainerMember


class SeveralOptimizers:
    """Handles the optimizers of a Lightning module with manual optimization.

    In modes with local steps, each optimizer steps when the script says, as a GAN
    needs. Otherwise its gradients are kept, and all step together at the end of the
    batch.
    """

    def __init__(self, member: TrainerMember) -> None:
        self._member = member
        self._gradients: dict[Tensor, Tensor] = {}
        # Weights that change before the run's first step would count as newly loaded.
        self._defers = True

    def step(self, inner: torch.optim.Optimizer) -> None:
        """Steps ``inner`` now, or keeps its gradients until the end of the batch."""
        if not self._defers:
            inner.step()
            return
        for group in inner.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    earlier = self._gradients.get(parameter, 0)
                    self._gradients[parameter] = parameter.grad + earlier

    def end_batch(self, samples: int) -> None:
        """Takes the run's step, with any gradients that were kept."""
        member = self._member
        script_gradients = {
            parameter: parameter.grad for parameter in member.parameters()
        }
        for parameter in script_gradients:
            parameter.grad = self._gradients.pop(parameter, None)
        with _without_stepping([] if self._defers else member.trainer_optimizers):
            member.step(samples)
        for parameter, gradient in script_gradients.items():
            parameter.grad = gradient
        self._defers = member.averages_gradients


@contextmanager
def _without_stepping(optimizers: list[torch.optim.Optimizer]) -> Iterator[None]:
    """Disables ``step()``, since some optimizers move parameters without gradients."""
    steps = [optimizer.step for optimizer in optimizers]
    for optimizer in optimizers:
        vars(optimizer)["step"] = lambda: None
    try:
        yield
    finally:
        for optimizer, step in zip(optimizers, steps, strict=True):
            vars(optimizer)["step"] = step
