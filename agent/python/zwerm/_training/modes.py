"""The rules of training: what a step does, what is averaged, and what is done with it.

All ranks call every method. Trays, means and whatever is kept on the CPU are the first
rank's alone, and are empty lists on the others.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from zwerm._training.ranks import Ranks, whole
from zwerm._training.rounds import Round
from zwerm._training.trays import wide


@dataclass
class Parts:
    """What every mode works with."""

    inner: torch.optim.Optimizer
    parameters: list[Tensor]
    """Those that need gradients."""
    ranks: Ranks
    scheduler: Any
    max_grad_norm: float | None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        result = self.inner.step(closure) if closure else self.inner.step()
        if self.scheduler is not None:
            self.scheduler.step()
        return result


class Mode(ABC):
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._parameters = parts.parameters
        self._ranks = parts.ranks
        self.trays: list[Tensor] = []

    @abstractmethod
    def shared(self) -> Iterator[Tensor]:
        """The parameters that all members hold alike."""

    @abstractmethod
    def take(self, samples: float) -> None:
        """Makes use of the gradients of one batch."""

    @abstractmethod
    def fill(self) -> dict[str, Any]:
        """Puts what is averaged into the trays, and returns fields for the note."""

    @abstractmethod
    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        """Says whether the round counted. If not, the trays keep what they hold."""

    @abstractmethod
    def save(self, own: bool) -> dict[str, Any]:
        """With ``own``, also what this member has done since the last round."""

    @abstractmethod
    def restore(self, saved: dict[str, Any]) -> None: ...

    @abstractmethod
    def rebase(self) -> None:
        """Takes the parameters as they are now for the shared ones."""

    def _step_alone(self) -> None:
        if (limit := self._parts.max_grad_norm) is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters, limit)
        self._parts.step()

    def _wholes(self) -> Iterator[Tensor]:
        return map(whole, self._parameters)

    def _write(self, values: list[Tensor]) -> None:
        for parameter, value in zip_longest(self._parameters, values):
            self._ranks.write(parameter, value)


class Gradients(Mode):
    """The trays hold the mean of the batches' gradients so far, by their samples."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._samples = 0.0
        self._without = 0

    def shared(self) -> Iterator[Tensor]:
        return self._wholes()

    def take(self, samples: float) -> None:
        is_first = not self._samples
        self._samples += samples
        share = samples / self._samples if samples else 0.0
        without = 0
        for index, (parameter, tray) in enumerate(
            zip_longest(self._parameters, self.trays)
        ):
            without |= (parameter.grad is None) << index
            gradient = None if parameter.grad is None else whole(parameter.grad)
            if tray is None:
                continue
            if gradient is None:
                tray.zero_() if is_first else tray.mul_(1 - share)
            elif is_first:
                tray.copy_(gradient.to_dense())
            else:
                tray.lerp_(gradient.to_dense().to(tray), share)
        self._without = without if is_first else self._without & without

    def fill(self) -> dict[str, Any]:
        rule = [_numbers(group) for group in self._parts.inner.param_groups]
        without = f"{self._without:x}"
        return {"samples": self._samples, "without_gradient": without, "rule": rule}

    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        if committed.lacks:
            return False
        if (limit := self._parts.max_grad_norm) is not None:
            norms = (torch.linalg.vector_norm(m, dtype=torch.float64) for m in means)
            scale = limit / (math.hypot(*map(float, norms)) + 1e-6)
            for mean in means if scale < 1 else ():
                mean.mul_(scale)
        present = committed.has_gradient(len(self._parameters))
        for parameter, mean, is_there in zip_longest(self._parameters, means, present):
            if not is_there:
                parameter.grad = None
                continue
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter)
            self._ranks.write(parameter.grad, mean)
        self._step_by(committed.lead.rule)
        self._samples = 0.0
        return True

    def save(self, own: bool) -> dict[str, Any]:
        return {"shared": self._parameters}

    def restore(self, saved: dict[str, Any]) -> None:
        self._write(saved["shared"])
        self._samples = 0.0

    def rebase(self) -> None:
        """They always are."""

    def _step_by(self, rule: list[dict[str, Any]]) -> None:
        """All take the same step, wherever their own schedules are."""
        parts = self._parts
        groups = parts.inner.param_groups
        own = [_numbers(group) for group in groups]
        for group, numbers in zip(groups, rule, strict=False):
            _set_numbers(group, numbers)
        common = [_numbers(group) for group in groups]
        try:
            parts.inner.step()
        finally:
            for group, before, given in zip(groups, own, common, strict=True):
                # What the step itself has changed is state, as in Prodigy, and stays.
                now = _numbers(group)
                _set_numbers(
                    group, {k: v for k, v in before.items() if now.get(k) == given[k]}
                )
        if parts.scheduler is not None:
            parts.scheduler.step()


class Outer(Mode):
    """Local SGD and DiLoCo. The anchor is the last shared parameters."""

    def __init__(self, parts: Parts, rule: tuple[float, float]) -> None:
        super().__init__(parts)
        self._rule = rule
        self._momentum: list[Tensor] = []
        self._anchor = [
            value.to("cpu", wide(value), copy=True).contiguous()
            for value in self._wholes()
            if self._ranks.speaks
        ]

    def shared(self) -> Iterator[Tensor]:
        return iter(self._anchor)

    def take(self, samples: float) -> None:
        self._step_alone()

    def fill(self) -> dict[str, Any]:
        total = 0.0
        for value, anchor, tray in zip_longest(
            self._wholes(), self._anchor, self.trays
        ):
            if tray is not None:
                # What a narrow parameter cannot hold of the anchor is no change.
                is_alike = value.is_cpu and value.dtype == tray.dtype
                ours = value if is_alike else tray.copy_(value)
                torch.sub(anchor.to(value.dtype), ours, out=tray)
                total += float(tray.sum())
        if self._ranks.ask(lambda: math.isfinite(total)):
            return {"rule": self._rule}
        text = "the parameters are not finite: going back to the last shared ones"
        warnings.warn(text, RuntimeWarning, stacklevel=2)
        self._write(self._anchor)
        return {"rule": self._rule, "samples": 0}

    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        """Each operation rounds once, so that all processors give the same bits."""
        rate, momentum = committed.lead.rule
        if momentum and not self._momentum:
            self._momentum = [torch.zeros_like(anchor) for anchor in self._anchor]
        for anchor, mean, velocity in zip_longest(self._anchor, means, self._momentum):
            if momentum:
                velocity.mul_(momentum).add_(mean)
                mean.add_(velocity * momentum)
            anchor.sub_(mean.mul_(rate))
        self._write(self._anchor)
        return True

    def save(self, own: bool) -> dict[str, Any]:
        saved = {"shared": self._anchor, "momentum": self._momentum}
        return {**saved, "own": self._parameters} if own else saved

    def restore(self, saved: dict[str, Any]) -> None:
        if self._ranks.speaks:
            for anchor, value in zip(self._anchor, saved["shared"], strict=True):
                anchor.copy_(value)
            self._momentum = [v.to("cpu", copy=True) for v in saved["momentum"]]
        self._write(saved.get("own", self._anchor))

    def rebase(self) -> None:
        for value, anchor in zip_longest(self._wholes(), self._anchor):
            if anchor is not None and not torch.equal(
                anchor.to(value.dtype), value.cpu()
            ):
                anchor.copy_(value)


class Neighbourly(Mode):
    """Gossip. The trays take the parameters, and what comes back is added to them."""

    def shared(self) -> Iterator[Tensor]:
        return iter(())

    def take(self, samples: float) -> None:
        self._step_alone()

    def fill(self) -> dict[str, Any]:
        for value, tray in zip_longest(self._wholes(), self.trays):
            if tray is not None:
                tray.copy_(value)
        return {}

    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        if self._ranks.ask(lambda: bool(means)):
            for parameter, flows in zip_longest(self._parameters, means):
                self._ranks.add(parameter, flows)
        return True

    def save(self, own: bool) -> dict[str, Any]:
        return {"shared": self._parameters}

    def restore(self, saved: dict[str, Any]) -> None:
        self._write(saved["shared"])

    def rebase(self) -> None:
        """There are none that all hold alike."""


def _numbers(group: dict[str, Any]) -> dict[str, Any]:
    """The hyperparameters that a schedule may change."""

    def is_number(value: Any) -> bool:
        return isinstance(value, (int, float)) and not isinstance(value, bool)

    return {
        key: float(value) if isinstance(value, Tensor) else value
        for key, value in group.items()
        if is_number(value)
        or (isinstance(value, tuple) and all(map(is_number, value)))
        or (key == "lr" and isinstance(value, Tensor))
    }


def _set_numbers(group: dict[str, Any], numbers: dict[str, Any]) -> None:
    for key, value in numbers.items():
        if isinstance(group.get(key), Tensor):
            group[key].fill_(value)
        else:
            group[key] = tuple(value) if isinstance(value, list) else value
