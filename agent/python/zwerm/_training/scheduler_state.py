"""A scheduler's state, as a member with another order of groups can load it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from zwerm._training.snapshot import map_tensors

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


def position(scheduler: Any) -> int:
    """How often it has been stepped. A ``ChainedScheduler``'s parts know that."""
    if hasattr(scheduler, "last_epoch"):
        return int(scheduler.last_epoch)
    return position(scheduler._schedulers[0])


def copy(state: Any) -> Any:
    return map_tensors(state, lambda tensor: tensor.detach().clone())


def without_code(state: dict[str, Any]) -> dict[str, Any]:
    """Functions and other objects are the script's, so every member has them."""
    plain = {key: value for key, value in state.items() if _is_plain(value)}
    if "_schedulers" in state:
        plain["_schedulers"] = list(map(without_code, state["_schedulers"]))
    return plain


def merge(own: Any, saved: Any, sources: Mapping[int, int]) -> Any:
    """``saved`` over ``own``. ``sources`` has the saved index of each own group."""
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
