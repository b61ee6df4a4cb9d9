"""Delays counting a record as consumed until it reaches the consumer.

A dataset calls ``commit`` with a report for each record that it yields. A prefetcher or
loader fetches through ``read_ahead``, which holds those reports back, and commits them
when it delivers the item. The reports travel in a context variable, so any iterators
may lie between the prefetcher and the datasets.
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
