"""Reads and writes the numeric hyperparameters that members send each other as JSON."""

from typing import Any

from torch import Tensor


def read(group: dict[str, Any]) -> dict[str, Any]:
    """Returns a parameter group's numeric entries. Lists of numbers become tuples."""

    def is_number(value: Any) -> bool:
        return isinstance(value, (int, float)) and not isinstance(value, bool)

    def is_numeric(key: str, value: Any) -> bool:
        if isinstance(value, (tuple, list)):
            return bool(value) and all(map(is_number, value))
        return is_number(value) or (key == "lr" and isinstance(value, Tensor))

    def snapshot(value: Any) -> Any:
        if isinstance(value, Tensor):
            return float(value)
        return tuple(value) if isinstance(value, list) else value

    return {
        key: snapshot(value) for key, value in group.items() if is_numeric(key, value)
    }


def read_scheduler(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the numeric entries of a scheduler's state, without its lists.

    Those have an entry for each group, and members may order their groups differently.
    """
    return read({k: v for k, v in state.items() if not isinstance(v, list)})


def write(group: dict[str, Any], numbers: dict[str, Any]) -> None:
    """Sets the group's hyperparameters. A tensor-valued setting is filled in place."""
    for key, value in numbers.items():
        if isinstance(group.get(key), Tensor):
            group[key].fill_(value)
        elif isinstance(group.get(key), list):
            group[key] = list(value)
        else:
            # JSON has turned tuples, such as Adam's betas, into lists.
            group[key] = tuple(value) if isinstance(value, list) else value
