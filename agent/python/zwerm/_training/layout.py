"""Labels the tensors of a round, so that agents refuse members with another model.

Start at ``layout``, which also gives the shapes of the staging buffers.
"""

import re

import torch
from torch import Tensor

from zwerm._training.combined import parts_of
from zwerm._training.dtypes import accumulation_dtype, dtype_name
from zwerm._training.model import Model


def labels(mode: str, inner: torch.optim.Optimizer, model: Model) -> list[str]:
    """Returns a label for each trained parameter: name, mode, optimizer and group."""
    kinds = {
        id(group): type(optimizer).__name__
        for optimizer in parts_of(inner)
        for group in optimizer.param_groups
    }
    groups = model.groups()
    descriptions: dict[str, str] = {}
    for number, names in enumerate(model.names_in(groups)):
        place = f" in group {number}" if number else ""
        descriptions |= dict.fromkeys(
            names, f"{mode} with {kinds[id(groups[number])]}{place}"
        )
    return [f"{name} of {descriptions[name]}" for name in model.names]


def layout(
    model: Model, labels: list[str], buffers: dict[str, Tensor], widens: bool
) -> dict[str, Tensor]:
    """Returns uninitialized tensors for the parameters and then the buffers, by label.

    Only their shapes and dtypes are used. The agents refuse a member whose labels
    differ, and quote the first difference. With ``widens``, the parameters get their
    accumulation dtype.
    """
    entries = [
        (label, parameter, accumulation_dtype(parameter) if widens else parameter.dtype)
        for label, parameter in zip(labels, model.parameters, strict=True)
    ]
    entries += [
        (name, buffer, accumulation_dtype(buffer)) for name, buffer in buffers.items()
    ]
    prefix = f"(frozen weights {model.fingerprint}) " if model.fingerprint else ""
    tensors = {}
    for index, (label, tensor, dtype) in enumerate(entries):
        name = f"{index:05} {'' if index else prefix}{label}, {dtype_name(tensor)}"
        tensors[name] = torch.empty(tensor.shape, dtype=dtype, device="cpu")
    return tensors


def hint_for_mismatch(text: str) -> str | None:
    """Returns a hint for the agent's message about two layouts that differ."""
    bases = re.findall(r"tensor 00000 (?:\(frozen weights (\w+)\))?", text)
    if len(set(bases)) > 1:
        return "their frozen weights differ: load the same base model on every member"
    return None
