"""Delays counting a record as consumed until it reaches the consumer.

A dataset reports each record as it yields it. A prefetcher or loader that reads ahead
collects those reports, and commits them when it delivers the item. So it need not know
what lies between it and the datasets.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Report = tuple[Callable[..., None], tuple[Any, ...]]
"""A function that marks records as consumed, with its arguments."""

pending: ContextVar[list[Report] | None] = ContextVar("kept", default=None)
"""Where reports are collected while something is reading ahead."""


def commit(*reports: Report) -> None:
    """Applies the reports, or passes them on to an outer prefetcher."""
    if (waiting := pending.get()) is not None:
        waiting += reports
        return
    for function, arguments in reports:
        function(*arguments)


def read_ahead(source: Iterator[T], reports: list[Report]) -> T:
    """Returns the next item, and appends the reports that it caused to ``reports``."""
    token = pending.set(reports)
    try:
        return next(source)
    finally:
        pending.reset(token)
