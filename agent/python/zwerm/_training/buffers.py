"""The model's persistent buffers, such as batch norm's statistics, as the run's.

What a round exchanges is fixed before any buffer has changed. So small buffers are
exchanged, and large ones, such as masks, are taken to be constant and are checked.

All ranks call every method, and the first rank's buffers are the member's.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from zwerm._training import cores
from zwerm._training.digest import digest
from zwerm._training.model import Model
from zwerm._training.ranks import Ranks, whole
from zwerm._training.trays import wide
from zwerm.errors import InvalidArgument

_SMALL = 1 << 15
"""Values."""


class ModelBuffers(ABC):
    """``changing`` names the large buffers that are exchanged too."""

    def __init__(self, model: Model, ranks: Ranks, changing: Collection[str]) -> None:
        self._slots, self._ranks = model.buffers, ranks
        if unknown := sorted(set(changing) - self._slots.keys()):
            raise InvalidArgument(
                f"changing_buffers has {unknown[0]!r}, and the model has no such "
                "persistent buffer"
            )
        self.shapes = {name: slot.get().shape for name, slot in self._slots.items()}
        self._exchanged = [
            name
            for name, shape in self.shapes.items()
            if (shape.numel() <= _SMALL or name in changing)
            and shape.numel()
            and self._can_exchange(self._slots[name].get())
        ]
        self.trays: list[Tensor] = []

    def exchanged(self) -> dict[str, Tensor]:
        return self._own(self._exchanged)

    @abstractmethod
    def shared(self) -> dict[str, Tensor]:
        """The values that all members hold alike."""

    @abstractmethod
    def fill(self) -> None: ...

    @abstractmethod
    def apply(self, means: list[Tensor]) -> None: ...

    @abstractmethod
    def discard(self) -> None:
        """Goes back to the shared values."""

    @abstractmethod
    def rebase(self) -> None:
        """Takes the constant buffers as they are now."""

    def save(self, own: bool) -> dict[str, Any]:
        return {"buffers": self.shared()}

    def restore(self, saved: dict[str, Any]) -> None:
        self._write(self.shapes, [saved["buffers"][name] for name in self.shapes])

    def _can_exchange(self, buffer: Tensor) -> bool:
        return not buffer.is_complex()

    def _own(self, names: Collection[str]) -> dict[str, Tensor]:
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

    def _read(self) -> list[Tensor]:
        """Copies of the exchanged buffers, in main memory, on the first rank."""
        values = [whole(buffer) for buffer in self.exchanged().values()]
        if not self._ranks.speaks:
            return []
        copies = [torch.empty(v.shape, dtype=v.dtype, device="cpu") for v in values]
        cores.copy_all(zip(copies, values, strict=True))
        return copies

    def _write(self, names: Collection[str], values: list[Tensor]) -> None:
        self._ranks.write(list(self._own(names).values()), values)

    def _keep_valid(self, name: str, value: Tensor) -> Tensor:
        """A codec's rounding could make a small variance negative."""
        return value.clamp_(min=0) if self._slots[name].key == "running_var" else value


class AveragedBuffers(ModelBuffers):
    """A round adds the mean change to the last shared values, which are the anchors.

    For integers it is rounded. A value that no member has changed keeps its bits.
    """

    def __init__(self, model: Model, ranks: Ranks, changing: Collection[str]) -> None:
        super().__init__(model, ranks, changing)
        exchanged = set(self._exchanged)
        self._constant = [name for name in self.shapes if name not in exchanged]
        self._anchors = [
            value.to(wide(value)) if value.is_floating_point() else value
            for value in self._read()
        ]
        self.rebase()

    def shared(self) -> dict[str, Tensor]:
        anchors = zip(self._exchanged, self._anchors, strict=False)
        return dict(anchors) | self._own(self._constant)

    def rebase(self) -> None:
        self._digests = list(self._digest_constants())

    def fill(self) -> None:
        self._check_constants()
        columns = zip(self.trays, self._read(), self._anchors, strict=True)
        for tray, own, anchor in columns:
            base = anchor.to(own.dtype)
            if own.is_floating_point():
                torch.sub(own.to(tray), _finite(base.to(tray)), out=tray)
                # A value that is not finite is left out, and replaced after the round.
                tray.nan_to_num_(0, 0, 0)
            else:
                tray.copy_(own.long() - base.long())

    def apply(self, means: list[Tensor]) -> None:
        columns = zip(self._exchanged, self._anchors, means, strict=False)
        for name, anchor, mean in columns:
            if anchor.is_floating_point():
                new = self._keep_valid(name, _finite(anchor).add_(mean))
                anchor.copy_(torch.where(mean == 0, anchor, new))
            else:
                anchor.copy_(anchor.long() + mean.round().long())
        self.discard()

    def discard(self) -> None:
        self._write(self._exchanged, self._anchors)

    def save(self, own: bool) -> dict[str, Any]:
        saved = super().save(own)
        return {**saved, "own_buffers": self.exchanged()} if own else saved

    def restore(self, saved: dict[str, Any]) -> None:
        for name, anchor in zip(self._exchanged, self._anchors, strict=False):
            anchor.copy_(saved["buffers"][name])
        super().restore({"buffers": saved["buffers"] | saved.get("own_buffers", {})})
        self.rebase()

    def _digest_constants(self) -> Iterator[int]:
        return (digest([whole(b)]) for b in self._own(self._constant).values())

    def _check_constants(self) -> None:
        if not self._constant:
            return
        columns = zip(
            self._constant, self._digests, self._digest_constants(), strict=True
        )
        changed = [name for name, before, now in columns if before != now]
        if names := self._ranks.ask(lambda: changed):
            raise InvalidArgument(
                f"the buffer {names[0]} has changed, and one so large is exchanged "
                "only on request",
                f"add changing_buffers={names} to zwerm.Optimizer(...)",
            )


class MixedBuffers(ModelBuffers):
    """Gossip mixes floating-point buffers as it does the parameters."""

    def shared(self) -> dict[str, Tensor]:
        return self._own(self.shapes)

    def fill(self) -> None:
        for tray, own in zip(self.trays, self._read(), strict=True):
            tray.copy_(own).nan_to_num_(0, 0, 0)

    def apply(self, means: list[Tensor]) -> None:
        if not self._exchanged:
            return
        if self._ranks.ask(lambda: bool(means)):
            columns = zip(self._exchanged, self._read(), means, strict=False)
            values = [self._keep_valid(name, own + flow) for name, own, flow in columns]
            self._write(self._exchanged, values)

    def discard(self) -> None:
        """No-op: in gossip there are no shared values."""

    def rebase(self) -> None:
        """No-op: in gossip no buffer is checked."""

    def _can_exchange(self, buffer: Tensor) -> bool:
        return super()._can_exchange(buffer) and buffer.is_floating_point()


def _finite(values: Tensor) -> Tensor:
    """A mask may hold infinities, and a running minimum may start as one."""
    return values.nan_to_num(0, 0, 0)
