"""Copies a scheduler's state between members, whose groups may be in another order."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from zwerm._training.tree import map_tensors

_BY_GROUP = {
    "base_lrs",
    "_last_lr",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
    "lr_lambdas",
}
"""The lists in torch's schedulers that have an item for each parameter group."""


def step_count(scheduler: Any) -> int:
    """Returns how often the scheduler, or a chained one's first part, has stepped."""
    if hasattr(scheduler, "last_epoch"):
        return int(scheduler.last_epoch)
    return step_count(scheduler._schedulers[0])


def copy(state: Any) -> Any:
    return map_tensors(state, lambda tensor: tensor.detach().clone())


def without_code(state: dict[str, Any]) -> dict[str, Any]:
    """Drops functions and other objects, which every member's script has anyway."""
    plain = {key: value for key, value in state.items() if _is_plain(value)}
    if "_schedulers" in state:
        plain["_schedulers"] = list(map(without_code, state["_schedulers"]))
    return plain


def merge(own: Any, saved: Any, sources: Mapping[int, int]) -> Any:
    """Returns ``own`` updated from ``saved``, with per-group lists reordered.

    ``sources`` maps the index of each own group to its index in ``saved``.
    """
    if not isinstance(saved, dict):
        return copy(saved)
    merged = {**own, **copy(saved)}
    for key in _BY_GROUP & saved.keys():
        if isinstance(saved[key], list) and isinstance(own.get(key), list):
            theirs = merged[key]
            merged[key] = [
                theirs[sources[index]] if index in sources else item
                for index, item in enumerate(own[key])
            ]
    if "_schedulers" in saved:
        parts = zip(own["_schedulers"], saved["_schedulers"], strict=True)
        merged["_schedulers"] = [merge(*pair, sources) for pair in parts]
    return merged


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (int, float, str, Tensor))
