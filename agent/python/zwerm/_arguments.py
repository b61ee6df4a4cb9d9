"""Validates the arguments that users pass, before anything is copied or sent.

Each converter returns the value to use, or raises ``InvalidArgument``. Its ``name`` is
the argument's name, for the error message.
"""

import math
import operator
import os
import re
from datetime import timedelta
from typing import Any

from zwerm.errors import InvalidArgument

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MAX_VERTICES = 1024
_TIME = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(ms|s|min|m|h|d)\s*")


def run_name(run: str | None) -> str:
    """Returns ``run``, or else the name of the task that launched this process."""
    if run is None and (run := os.environ.get("ZWERM_RUN")) is None:
        raise InvalidArgument(
            "the run has no name", 'give run="NAME", or start it with `zwerm launch`'
        )
    return run


def check_names(run: Any, codec: Any, bandwidth: Any) -> None:
    """Checks only the types. The agent validates the values."""
    if not isinstance(run, str) or not isinstance(codec, str):
        raise InvalidArgument(f"run ({run!r}) and codec ({codec!r}) must be strings")
    if not isinstance(bandwidth, str | None):
        raise InvalidArgument(
            f'bandwidth is {bandwidth!r}, and must have a unit, as "200Mbit" has'
        )


def sharing_request(
    run: Any, rank: Any, codec: Any, min_members: Any
) -> dict[str, Any]:
    """Validates a sharing member's arguments, and returns them as request fields."""
    check_names(run, codec, None)
    if rank is not None:
        is_integer = hasattr(rank, "__index__") and not isinstance(rank, bool)
        if not is_integer or not 0 <= operator.index(rank) < _MAX_VERTICES:
            raise InvalidArgument(
                f"rank is {rank!r}, and must be a whole number "
                f"from 0 to {_MAX_VERTICES - 1}"
            )
        rank = operator.index(rank)
    if min_members is not None:
        min_members = positive_int("min_members", min_members)
    return {"run": run, "rank": rank, "codec": codec, "min_members": min_members}


def timeout(value: Any) -> float | None:
    """Converts a timeout to seconds. ``None`` and infinity mean no limit."""
    return None if value is None or value == math.inf else seconds("timeout", value)


def seconds(name: str, value: Any) -> float:
    """Converts a number, a ``timedelta`` or a time such as ``"1h30m"`` to seconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not isinstance(value, str):
        return not_negative(name, value)
    if not value or _TIME.sub("", value):
        raise InvalidArgument(
            f'{name} is {value!r}, and a time is written like "500ms", "30s" or "5m"'
        )
    return sum(float(number) * _UNITS[unit] for number, unit in _TIME.findall(value))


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


def positive_int(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = 0
    if number < 1:
        raise InvalidArgument(
            f"{name} is {value!r}, and must be a whole number from 1 up"
        )
    return number
