"""Loads saved state into the wrapped optimizer and ``extra_state``, on every rank.

The leader has the values. The other ranks have tensors of the same shapes and dtypes.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from zwerm._training.components import Components
from zwerm._training.ranks import Ranks, is_sharded
from zwerm._training.tree import map_tensors

_LOCAL_GROUP_KEYS = {
    "params",
    "param_names",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
}
"""Settings of a parameter group that belong to this machine, and are not loaded."""


def load_optimizer(components: Components, saved: dict[str, Any]) -> None:
    """Loads the optimizer's state, matching parameters and groups by name.

    ``saved`` is a result of ``state_format.matched``. Each parameter's state is copied
    from the leader, and renumbered to this optimizer's order. Then each group takes the
    settings of the saved group with the same parameters.
    """
    inner = components.inner
    ranks = components.ranks
    model = components.model
    own_names = model.names_in(inner.param_groups)
    parameters = [p for group in inner.param_groups for p in group["params"]]
    number_of = {name: number for number, name in enumerate(chain(*own_names))}
    saved_numbers = chain(*(group["params"] for group in saved["param_groups"]))
    name_of = dict(zip(saved_numbers, chain(*saved["groups"]), strict=True))

    def copy(value: Tensor, owner: Tensor | None, old: Any) -> Tensor:
        if owner is None or not value.dim() or value.shape != owner.shape:
            target = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        elif isinstance(old, Tensor) and _can_overwrite(old, value, owner):
            target = old
        else:
            target = torch.empty_like(owner, dtype=value.dtype)
        ranks.copy_from_leader([target], [value])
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
            state[number] = copy_state(own, parameters[number])

    orders = map(model.group_order, (own_names, saved["groups"]))
    sources = dict(zip(*orders, strict=False))
    groups: list[dict[str, Any]] = []
    for index, group in enumerate(inner.param_groups):
        saved_group = saved["param_groups"][sources[index]] if index in sources else {}
        settings = {k: v for k, v in saved_group.items() if k not in _LOCAL_GROUP_KEYS}
        first = sum(len(earlier["params"]) for earlier in groups)
        numbers = list(range(first, first + len(group["params"])))
        groups.append({**group, **copy_all(settings), "params": numbers})
    inner.load_state_dict({"state": state, "param_groups": groups})


def load_extra_state(components: Components, saved: Mapping[str, Any]) -> None:
    """Loads each object of the user's ``extra_state`` from its entry in ``saved``."""
    for key, holder in sorted(components.extra_state.items()):
        holder.load_state_dict(
            _copy_like(holder.state_dict(), saved[key], components.ranks)
        )


def _copy_like(own: Any, saved: Any, ranks: Ranks) -> Any:
    """Returns a copy of ``saved``, with tensors placed and sharded as in ``own``."""
    if isinstance(saved, Tensor):
        if isinstance(own, Tensor) and own.shape == saved.shape:
            target = torch.empty_like(own, dtype=saved.dtype)
        else:
            target = torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
        ranks.copy_from_leader([target], [saved])
        return target
    if isinstance(saved, dict) and isinstance(own, Mapping):
        copy = saved.copy()
        for key, value in saved.items():
            copy[key] = _copy_like(own.get(key), value, ranks)
        return copy
    is_sequence = type(saved) in (list, tuple) and type(own) is type(saved)
    if is_sequence and len(own) == len(saved):
        pairs = zip(own, saved, strict=True)
        return type(saved)(_copy_like(*pair, ranks) for pair in pairs)
    return map_tensors(saved, lambda tensor: _copy_like(None, tensor, ranks))


def _can_overwrite(old: Tensor, value: Tensor, owner: Tensor) -> bool:
    """Returns whether ``old`` can take the value in place, which saves memory."""
    wanted = (value.dtype, owner.shape, owner.device, owner.layout, is_sharded(owner))
    return (old.dtype, old.shape, old.device, old.layout, is_sharded(old)) == wanted
