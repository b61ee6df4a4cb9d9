"""Reads and writes the numeric hyperparameters that members send each other as JSON."""

from typing import Any

from torch import Tensor


def read(group: dict[str, Any]) -> dict[str, Any]:
    """Returns the numeric entries of a parameter group or of a scheduler's state."""

    def is_number(value: Any) -> bool:
        return isinstance(value, (int, float)) and not isinstance(value, bool)

    def is_numeric(key: str, value: Any) -> bool:
        is_tuple_of_numbers = isinstance(value, tuple) and all(map(is_number, value))
        is_tensor_rate = key == "lr" and isinstance(value, Tensor)
        return is_number(value) or is_tuple_of_numbers or is_tensor_rate

    return {
        key: float(value) if isinstance(value, Tensor) else value
        for key, value in group.items()
        if is_numeric(key, value)
    }


def write(group: dict[str, Any], numbers: dict[str, Any]) -> None:
    """Sets the group's hyperparameters. A tensor-valued setting is filled in place."""
    for key, value in numbers.items():
        if isinstance(group.get(key), Tensor):
            group[key].fill_(value)
        else:
            # JSON has turned tuples, such as Adam's betas, into lists.
            group[key] = tuple(value) if isinstance(value, list) else value
