"""Checks of the numbers that users pass, before anything is copied or sent."""

import math
import operator
from typing import Any

from zwerm.errors import InvalidArgument


def finite(name: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InvalidArgument(f"{name} is {value!r}, and must be a finite number")
    return number


def not_negative(name: str, value: Any) -> float:
    number = finite(name, value)
    if number < 0:
        raise InvalidArgument(f"{name} is {value!r}, and must not be negative")
    return number


def size(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = 0
    if number < 1:
        raise InvalidArgument(
            f"{name} is {value!r}, and must be a whole number from 1 up"
        )
    return number
