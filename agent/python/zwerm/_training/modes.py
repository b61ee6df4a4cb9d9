"""The rules of training: what a step does, what is averaged, and what is done with it.

All ranks call every method. Trays, means and whatever is kept on the CPU are the first
rank's alone, and are empty lists on the others.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, zip_longest
from typing import Any

import torch
from torch import Tensor

from zwerm._training import cores, hyperparameters
from zwerm._training.accumulator import Accumulator
from zwerm._training.combined import parts_of
from zwerm._training.model import Model
from zwerm._training.ranks import Ranks, local, whole
from zwerm._training.rounds import Round
from zwerm._training.schedule import Schedule
from zwerm._training.snapshot import map_tensors
from zwerm._training.trays import wide

Take = Callable[[float, bool], None]
"""``Mode.take``."""


@dataclass
class Parts:
    """What every mode works with."""

    inner: torch.optim.Optimizer
    model: Model
    ranks: Ranks
    schedule: Schedule
    extra_state: Mapping[str, Any]
    max_grad_norm: float | None

    @property
    def parameters(self) -> list[Tensor]:
        """Those that need gradients, in the order that all members use."""
        return self.model.parameters

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        result = self.inner.step(closure) if closure else self.inner.step()
        self.schedule.count()
        return result


class Mode(ABC):
    can_drift = False
    """Whether the shared parameters are computed with each device's own rounding."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._parameters = parts.parameters
        self._ranks = parts.ranks
        self.trays: list[Tensor] = []

    @abstractmethod
    def shared(self) -> Iterator[Tensor]:
        """The parameters that all members hold alike."""

    @abstractmethod
    def take(self, samples: float, ends_round: bool) -> None:
        """Makes use of the gradients of one batch."""

    @abstractmethod
    def fill(self) -> dict[str, Any]:
        """Puts what is averaged into the trays, and returns fields for the note."""

    @abstractmethod
    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        """Says whether the round counted. If not, the trays keep what they hold."""

    @abstractmethod
    def discard(self) -> None:
        """Drops a bad contribution, and whatever it may have spoiled."""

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

    def bytes_to_come(self) -> int:
        """Of main memory, that it has yet to take for its first step and round."""
        here = [p for p in self._parameters if p.is_cpu]
        gradients = sum(local(p).nbytes for p in here if p.grad is None)
        # Adam's step has two temporary tensors.
        return gradients + 2 * max((local(p).nbytes for p in here), default=0)

    def _wholes(self) -> Iterator[Tensor]:
        return map(whole, self._parameters)

    def _write(self, values: list[Tensor]) -> None:
        self._ranks.write(self._parameters, values)

    def _read(self) -> None:
        """Puts the parameters into the trays."""
        pairs = zip_longest(self.trays, self._wholes())
        cores.copy_all(pair for pair in pairs if pair[0] is not None)


class Gradients(Mode):
    """The trays take the mean of the batches' gradients, by their samples."""

    can_drift = True

    def __init__(self, parts: Parts, accumulate_on: str) -> None:
        super().__init__(parts)
        self._mean = Accumulator(parts.parameters, parts.ranks, accumulate_on)

    def shared(self) -> Iterator[Tensor]:
        return self._wholes()

    def take(self, samples: float, ends_round: bool) -> None:
        self._mean.add(self.trays, samples, ends_round)

    def fill(self) -> dict[str, Any]:
        self._mean.flush(self.trays)
        rule = [hyperparameters.read(group) for group in self._parts.model.groups()]
        squares = cores.map_chunks(
            _square, zip(self.trays if self._mean.samples else ())
        )
        return {
            "samples": self._mean.samples,
            "norm": math.sqrt(sum(map(sum, squares))),
            "without_gradient": f"{self._mean.without:x}",
            "rule": rule,
            "rate": max(numbers.get("lr", 0) for numbers in rule),
        }

    def discard(self) -> None:
        self._mean.reset()

    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        if committed.lacks:
            return False
        self._mean.reset()
        if (limit := self._parts.max_grad_norm) is not None:
            _clip(means, limit)
        present = committed.has_gradient(len(self._parameters))
        for parameter, is_there in zip(self._parameters, present, strict=True):
            if not is_there:
                parameter.grad = None
            elif parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter)
        gradients = [
            parameter.grad for parameter in compress(self._parameters, present)
        ]
        self._ranks.write(gradients, compress(means, present))
        self._step_by(committed.lead.rule)
        return True

    def save(self, own: bool) -> dict[str, Any]:
        return {"shared": self._parameters}

    def restore(self, saved: dict[str, Any]) -> None:
        self._write(saved["shared"])
        self._mean.reset()

    def rebase(self) -> None:
        """No-op: in this mode the parameters are always the shared ones."""

    def _step_by(self, rule: list[dict[str, Any]]) -> None:
        """All take the same step, wherever their own schedules are."""
        parts = self._parts
        groups = parts.model.groups()
        own = [hyperparameters.read(group) for group in groups]
        for group, numbers in zip(groups, rule, strict=False):
            hyperparameters.write(group, numbers)
        common = [hyperparameters.read(group) for group in groups]
        try:
            parts.inner.step()
        finally:
            for group, before, given in zip(groups, own, common, strict=True):
                # What the step itself has changed is state, as in Prodigy, and stays.
                now = hyperparameters.read(group)
                hyperparameters.write(
                    group, {k: v for k, v in before.items() if now.get(k) == given[k]}
                )
        parts.schedule.count()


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

    def bytes_to_come(self) -> int:
        lacks_momentum = self._rule[1] and not self._momentum
        momentum = sum(a.nbytes for a in self._anchor) if lacks_momentum else 0
        return super().bytes_to_come() + momentum

    def take(self, samples: float, ends_round: bool) -> None:
        self._step_alone()

    def fill(self) -> dict[str, Any]:
        def subtract(anchor: Tensor, own: Tensor, tray: Tensor, dtype: Any) -> float:
            # What a narrow parameter cannot hold of the anchor is no change.
            return _square(torch.sub(anchor.to(dtype), own.to(tray), out=tray))

        sources = self._within_reach()
        if sources is None:
            self._read()
        groups = list(zip(self._anchor, sources or self.trays, self.trays, strict=True))
        total = 0.0
        for dtype in {parameter.dtype for parameter in self._parameters}:
            alike = compress(groups, (p.dtype == dtype for p in self._parameters))
            sums = cores.map_chunks(partial(subtract, dtype=dtype), alike)
            total += sum(map(sum, sums))
        return {"rule": self._rule, "norm": math.sqrt(total)}

    def discard(self) -> None:
        """The optimizer starts afresh, since its moments are of the dropped steps."""
        self._write(self._anchor)
        for optimizer in parts_of(self._parts.inner):
            if isinstance(optimizer, torch.optim.Adagrad):
                # It makes its state when it is made, and not at its first step.
                map_tensors(optimizer.state, Tensor.zero_)
            else:
                optimizer.state.clear()

    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        """Each operation rounds once, so that all processors give the same bits."""
        rate, momentum = committed.lead.rule
        if momentum and not self._momentum:
            self._momentum = [torch.empty_like(anchor) for anchor in self._anchor]
            cores.map_chunks(Tensor.zero_, zip(self._momentum))

        def step(anchor: Tensor, mean: Tensor, new: Tensor, *velocity: Tensor) -> None:
            if velocity:
                ahead = velocity[0].mul_(momentum).add_(mean) * momentum
                anchor.sub_(ahead.add_(mean).mul_(rate))
            else:
                anchor.sub_(mean * rate)
            new.copy_(anchor)

        # The means are pinned and the anchor is not, so a GPU reads it from there.
        targets = self._within_reach() or means
        velocities = [self._momentum] if momentum else []
        columns = zip(self._anchor, means, targets, *velocities, strict=True)
        cores.map_chunks(step, columns)
        if targets is means:
            self._write(means)
        return True

    def _within_reach(self) -> list[Tensor] | None:
        """The parameters, if chunks can be read from and written to them directly."""
        is_plain = self._ranks.is_alone and all(map(cores.is_plain, self._parameters))
        return self._parameters if is_plain else None

    def save(self, own: bool) -> dict[str, Any]:
        saved = {"shared": self._anchor, "momentum": self._momentum}
        return {**saved, "own": self._parameters} if own else saved

    def restore(self, saved: dict[str, Any]) -> None:
        if self._ranks.speaks:
            for anchor, value in zip(self._anchor, saved["shared"], strict=True):
                anchor.copy_(value)
            # The old is freed before the new is made.
            self._momentum.clear()
            self._momentum = [
                torch.empty_like(anchor).copy_(value)
                for anchor, value in zip(self._anchor, saved["momentum"], strict=False)
            ]
        self._write(saved.get("own", self._anchor))

    def rebase(self) -> None:
        for value, anchor in zip_longest(self._wholes(), self._anchor):
            if anchor is not None and not torch.equal(
                anchor.to(value.dtype), value.cpu()
            ):
                anchor.copy_(value)


class Neighbourly(Mode):
    """Gossip. The trays take the parameters, and what comes back is added to them."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._remainders = [
            None
            if parameter.dtype == wide(parameter)
            else torch.zeros(local(parameter).shape, dtype=torch.bfloat16, device="cpu")
            for parameter in self._parameters
        ]
        """What rounding has cut off a 16-bit parameter. A neighbour's share of a small
        change is less than its last place, and would otherwise always be lost."""

    def shared(self) -> Iterator[Tensor]:
        return iter(())

    def take(self, samples: float, ends_round: bool) -> None:
        self._step_alone()

    def fill(self) -> dict[str, Any]:
        self._read()
        return {}

    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        if self._ranks.ask(lambda: bool(means)):
            self._ranks.add(self._parameters, means, self._remainders)
        return True

    def discard(self) -> None:
        """No-op: there are no shared parameters to go back to."""

    def save(self, own: bool) -> dict[str, Any]:
        return {"shared": self._parameters}

    def restore(self, saved: dict[str, Any]) -> None:
        self._write(saved["shared"])
        for remainder in self._remainders:
            if remainder is not None:
                remainder.zero_()

    def rebase(self) -> None:
        """No-op: there are no parameters that all hold alike."""


def _square(chunk: Tensor) -> float:
    """Of its norm."""
    return float(torch.dot(chunk, chunk))


def _clip(gradients: list[Tensor], limit: float) -> None:
    def norm(chunk: Tensor) -> float:
        return float(torch.linalg.vector_norm(chunk, dtype=torch.float64))

    norms = cores.map_chunks(norm, zip(gradients))
    scale = limit / (math.hypot(*chain.from_iterable(norms)) + 1e-6)
    if scale < 1:
        cores.map_chunks(lambda chunk: chunk.mul_(scale), zip(gradients))
