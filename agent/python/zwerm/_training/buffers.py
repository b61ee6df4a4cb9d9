"""Synchronizes the model's persistent buffers, such as batch norm's statistics.

The tensors of a round are fixed when the member joins, before it is known which buffers
change. So small buffers are always exchanged. Large buffers, such as masks, are assumed
to be constant, and each round checks that they are.

A round calls ``stage`` and then ``apply``: on ``MixedBuffers`` in gossip, and on
``AveragedBuffers`` in the other modes. All ranks call every method. The leader's
buffers count as the member's.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from zwerm._training import cpu_parallel
from zwerm._training.digest import digest
from zwerm._training.dtypes import accumulation_dtype
from zwerm._training.model import Model
from zwerm._training.ranks import Ranks, unsharded
from zwerm.errors import InvalidArgument

_MAX_SMALL_ELEMENTS = 1 << 15


class ModelBuffers(ABC):
    """Base class. ``changing`` names large buffers that must be exchanged too."""

    def __init__(self, model: Model, ranks: Ranks, changing: Collection[str]) -> None:
        self._slots = model.buffers
        self._ranks = ranks
        if unknown := sorted(set(changing) - self._slots.keys()):
            raise InvalidArgument(
                f"changing_buffers has {unknown[0]!r}, and the model has no such "
                "persistent buffer"
            )
        self.shapes = {name: slot.get().shape for name, slot in self._slots.items()}
        small_or_changing = [
            name
            for name, shape in self.shapes.items()
            if shape.numel() <= _MAX_SMALL_ELEMENTS or name in changing
        ]
        self._exchanged = [
            name
            for name in small_or_changing
            if self.shapes[name].numel() and self._can_exchange(self._slots[name].get())
        ]
        self.staging: list[Tensor] = []

    def exchanged(self) -> dict[str, Tensor]:
        """Returns the buffers that each round exchanges, by name."""
        return self._current(self._exchanged)

    @abstractmethod
    def shared(self) -> dict[str, Tensor]:
        """Returns the values that are the same on all members."""

    @abstractmethod
    def stage(self) -> None:
        """Writes this member's contribution to the staging buffers."""

    @abstractmethod
    def apply(self, means: list[Tensor]) -> None:
        """Updates the model's buffers from the result of a round."""

    @abstractmethod
    def discard(self) -> None:
        """Resets the model's buffers to the shared values."""

    @abstractmethod
    def rebase(self) -> None:
        """Accepts the current values of the constant buffers as the expected ones."""

    def save(self, with_local: bool) -> dict[str, Any]:
        return {"buffers": self.shared()}

    def restore(self, saved: dict[str, Any]) -> None:
        self._write(self.shapes, [saved["buffers"][name] for name in self.shapes])

    def _can_exchange(self, buffer: Tensor) -> bool:
        return not buffer.is_complex()

    def _current(self, names: Collection[str]) -> dict[str, Tensor]:
        """Looks up the model's buffers, and raises if one has changed its shape."""
        buffers = {name: self._slots[name].get() for name in names}
        for name, buffer in buffers.items():
            if buffer is None or buffer.shape != self.shapes[name]:
                raise InvalidArgument(
                    f"the buffer {name} no longer has the shape "
                    f"{list(self.shapes[name])}",
                    "run a batch through the model before making the optimizer, or "
                    "register the buffer with persistent=False",
                )
        return buffers

    def _host_copies(self) -> list[Tensor]:
        """Returns host copies of the exchanged buffers, or none on other ranks."""
        values = [unsharded(buffer) for buffer in self.exchanged().values()]
        if not self._ranks.is_leader:
            return []
        copies = [torch.empty(v.shape, dtype=v.dtype, device="cpu") for v in values]
        cpu_parallel.copy_all(zip(copies, values, strict=True))
        return copies

    def _write(self, names: Collection[str], values: list[Tensor]) -> None:
        self._ranks.copy_from_leader(list(self._current(names).values()), values)

    def _clamp_variance(self, name: str, value: Tensor) -> Tensor:
        """Keeps a variance from going negative through a codec's rounding."""
        return value.clamp_(min=0) if self._slots[name].key == "running_var" else value


class AveragedBuffers(ModelBuffers):
    """Averages each buffer's change since its last shared value, the anchor.

    Integer buffers get the rounded mean. A value that no member changed keeps its bits.
    """

    def __init__(self, model: Model, ranks: Ranks, changing: Collection[str]) -> None:
        super().__init__(model, ranks, changing)
        exchanged = set(self._exchanged)
        self._constant = [name for name in self.shapes if name not in exchanged]
        self._anchors = [
            value.to(accumulation_dtype(value)) if value.is_floating_point() else value
            for value in self._host_copies()
        ]
        self.rebase()

    def shared(self) -> dict[str, Tensor]:
        anchors = zip(self._exchanged, self._anchors, strict=False)
        return dict(anchors) | self._current(self._constant)

    def rebase(self) -> None:
        self._digests = list(self._digest_constants())

    def stage(self) -> None:
        self._check_constants()
        columns = zip(self.staging, self._host_copies(), self._anchors, strict=True)
        for staged, current, anchor in columns:
            base = anchor.to(current.dtype)
            if current.is_floating_point():
                torch.sub(
                    current.to(staged), _zero_non_finite(base.to(staged)), out=staged
                )
                # A value that is not finite is left out, and replaced after the round.
                staged.nan_to_num_(0, 0, 0)
            else:
                staged.copy_(current.long() - base.long())

    def apply(self, means: list[Tensor]) -> None:
        columns = zip(self._exchanged, self._anchors, means, strict=False)
        for name, anchor, mean in columns:
            if anchor.is_floating_point():
                new = self._clamp_variance(name, _zero_non_finite(anchor).add_(mean))
                anchor.copy_(torch.where(mean == 0, anchor, new))
            else:
                anchor.copy_(anchor.long() + mean.round().long())
        self.discard()

    def discard(self) -> None:
        self._write(self._exchanged, self._anchors)

    def save(self, with_local: bool) -> dict[str, Any]:
        saved = super().save(with_local)
        return {**saved, "own_buffers": self.exchanged()} if with_local else saved

    def restore(self, saved: dict[str, Any]) -> None:
        for name, anchor in zip(self._exchanged, self._anchors, strict=False):
            anchor.copy_(saved["buffers"][name])
        super().restore({"buffers": saved["buffers"] | saved.get("own_buffers", {})})
        self.rebase()

    def _digest_constants(self) -> Iterator[int]:
        return (digest([unsharded(b)]) for b in self._current(self._constant).values())

    def _check_constants(self) -> None:
        """Raises if a buffer that is not exchanged has changed."""
        if not self._constant:
            return
        columns = zip(
            self._constant, self._digests, self._digest_constants(), strict=True
        )
        changed = [name for name, before, now in columns if before != now]
        if names := self._ranks.from_leader(lambda: changed):
            raise InvalidArgument(
                f"the buffer {names[0]} has changed, and one so large is exchanged "
                "only on request",
                f"add changing_buffers={names} to zwerm.Optimizer(...)",
            )


class MixedBuffers(ModelBuffers):
    """Mixes floating-point buffers with the neighbours', as gossip does parameters."""

    def shared(self) -> dict[str, Tensor]:
        return self._current(self.shapes)

    def stage(self) -> None:
        for staged, current in zip(self.staging, self._host_copies(), strict=True):
            staged.copy_(current).nan_to_num_(0, 0, 0)

    def apply(self, means: list[Tensor]) -> None:
        if not self._exchanged:
            return
        if self._ranks.from_leader(lambda: bool(means)):
            columns = zip(self._exchanged, self._host_copies(), means, strict=False)
            values = [
                self._clamp_variance(name, current + flow)
                for name, current, flow in columns
            ]
            self._write(self._exchanged, values)

    def discard(self) -> None:
        """No-op: in gossip there are no shared values."""

    def rebase(self) -> None:
        """No-op: in gossip no buffer is checked."""

    def _can_exchange(self, buffer: Tensor) -> bool:
        return super()._can_exchange(buffer) and buffer.is_floating_point()


def _zero_non_finite(values: Tensor) -> Tensor:
    """Zeroes infinities, which a mask or a running minimum may hold, and NaN."""
    return values.nan_to_num(0, 0, 0)
