"""Giving saved state to the wrapped optimizer and to ``extra_state``, on every rank.

The first rank has the values. The others have tensors of the same shapes and types.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from zwerm._training.modes import Parts
from zwerm._training.ranks import Ranks, is_sharded
from zwerm._training.snapshot import map_tensors

_OF_THIS_MACHINE = {
    "params",
    "param_names",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
}


def load_optimizer(parts: Parts, saved: dict[str, Any]) -> None:
    """``saved`` is as ``formats.matched`` returns it."""
    inner, ranks, model = parts.inner, parts.ranks, parts.model
    own_names = model.names_in(inner.param_groups)
    everyone = [p for group in inner.param_groups for p in group["params"]]
    number_of = {name: number for number, name in enumerate(chain(*own_names))}
    saved_numbers = chain(*(group["params"] for group in saved["param_groups"]))
    name_of = dict(zip(saved_numbers, chain(*saved["groups"]), strict=True))

    def copy(value: Tensor, owner: Tensor | None, old: Any) -> Tensor:
        if owner is None or not value.dim() or value.shape != owner.shape:
            target = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        elif isinstance(old, Tensor) and _can_hold(old, value, owner):
            target = old
        else:
            target = torch.empty_like(owner, dtype=value.dtype)
        ranks.write([target], [value])
        return target

    def copy_all(tree: Any, owner: Tensor | None = None, old: Any = None) -> Any:
        if isinstance(tree, Tensor):
            return copy(tree, owner, old)
        return map_tensors(tree, lambda value: copy(value, owner, None))

    def copy_state(own: Any, owner: Tensor) -> Any:
        if not isinstance(own, dict):
            return copy_all(own, owner)
        old = inner.state.get(owner, {})
        return {k: copy_all(v, owner, old.get(k)) for k, v in own.items()}

    state = {}
    for key, own in saved["state"].items():
        if key not in name_of:
            state[key] = copy_all(own)
        elif (number := number_of.get(name_of[key])) is not None:
            state[number] = copy_state(own, everyone[number])

    orders = map(model.group_order, (own_names, saved["groups"]))
    sources = dict(zip(*orders, strict=False))
    groups: list[dict[str, Any]] = []
    for index, group in enumerate(inner.param_groups):
        theirs = saved["param_groups"][sources[index]] if index in sources else {}
        settings = {k: v for k, v in theirs.items() if k not in _OF_THIS_MACHINE}
        first = sum(len(earlier["params"]) for earlier in groups)
        numbers = list(range(first, first + len(group["params"])))
        groups.append({**group, **copy_all(settings), "params": numbers})
    inner.load_state_dict({"state": state, "param_groups": groups})


def load_extra_state(parts: Parts, saved: Mapping[str, Any]) -> None:
    for key, holder in sorted(parts.extra_state.items()):
        holder.load_state_dict(_like(holder.state_dict(), saved[key], parts.ranks))


def _like(own: Any, saved: Any, ranks: Ranks) -> Any:
    """A copy of ``saved``, with its tensors placed and sharded as in ``own``."""
    if isinstance(saved, Tensor):
        if isinstance(own, Tensor) and own.shape == saved.shape:
            target = torch.empty_like(own, dtype=saved.dtype)
        else:
            target = torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
        ranks.write([target], [saved])
        return target
    if isinstance(saved, dict) and isinstance(own, Mapping):
        copy = saved.copy()
        for key, value in saved.items():
            copy[key] = _like(own.get(key), value, ranks)
        return copy
    is_sequence = type(saved) in (list, tuple) and type(own) is type(saved)
    if is_sequence and len(own) == len(saved):
        pairs = zip(own, saved, strict=True)
        return type(saved)(_like(*pair, ranks) for pair in pairs)
    return map_tensors(saved, lambda tensor: _like(None, tensor, ranks))


def _can_hold(old: Tensor, value: Tensor, owner: Tensor) -> bool:
    """Whether a parameter's state can be overwritten, and need not be held twice."""
    wanted = (value.dtype, owner.shape, owner.device, owner.layout, is_sharded(owner))
    return (old.dtype, old.shape, old.device, old.layout, is_sharded(old)) == wanted
