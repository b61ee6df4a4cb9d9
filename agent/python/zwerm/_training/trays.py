"""The shared memory of a training member, which its mode reads and writes directly."""

import os
import re

import torch
from torch import Tensor

from zwerm._buffers import Buffers
from zwerm._training.combined import parts_of
from zwerm._training.model import Model


def wide(tensor: Tensor) -> torch.dtype:
    """The type in which a parameter's gradients and changes are summed."""
    return torch.promote_types(tensor.dtype, torch.float32)


def type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def labels(mode: str, inner: torch.optim.Optimizer, model: Model) -> list[str]:
    """For each trained parameter, all that members must agree on about it."""
    kinds = {
        id(group): type(optimizer).__name__
        for optimizer in parts_of(inner)
        for group in optimizer.param_groups
    }
    groups = model.groups()
    said: dict[str, str] = {}
    for number, names in enumerate(model.names_in(groups)):
        place = f" in group {number}" if number else ""
        said |= dict.fromkeys(names, f"{mode} with {kinds[id(groups[number])]}{place}")
    return [f"{name} of {said[name]}" for name in model.names]


def layout(
    model: Model, labels: list[str], buffers: dict[str, Tensor], widens: bool
) -> dict[str, Tensor]:
    """Empty tensors for the parameters and then the buffers, which cost nothing.

    The agents refuse a member whose tensors have other names, and quote the first.
    """
    entries = [
        (label, parameter, wide(parameter) if widens else parameter.dtype)
        for label, parameter in zip(labels, model.parameters, strict=True)
    ]
    entries += [(name, buffer, wide(buffer)) for name, buffer in buffers.items()]
    base = f"(frozen weights {model.fingerprint}) " if model.fingerprint else ""
    return {
        f"{index:05} {'' if index else base}{label}, {type_name(like)}": torch.empty(
            like.shape, dtype=dtype, device="cpu"
        )
        for index, (label, like, dtype) in enumerate(entries)
    }


def hint_for_mismatch(text: str) -> str | None:
    """From the agent's account of the first difference between two layouts."""
    bases = re.findall(r"tensor 00000 (?:\(frozen weights (\w+)\))?", text)
    if len(set(bases)) > 1:
        return "their frozen weights differ: load the same base model on every member"
    return None


class Trays(Buffers):
    def __init__(self, shapes: dict[str, Tensor], parameters: list[Tensor]) -> None:
        super().__init__(shapes)
        self.inputs: list[Tensor] = [copy for _, copy in self._copies]
        self.pin_for(parameters)

    def bytes_to_come(self) -> int:
        """Of the pages that are untouched, and so still count as free memory."""
        return sum(max(0, len(a) - 512 * os.fstat(a.fd).st_blocks) for a in self.arenas)

    def take_memory(self) -> None:
        """So that every later look at the free memory counts all of it."""
        if self.bytes_to_come():
            for arena in self.arenas:
                os.posix_fallocate(arena.fd, 0, len(arena))

    @property
    def means(self) -> list[Tensor]:
        return self._means
