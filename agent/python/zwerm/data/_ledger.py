"""A record counts as consumed when its consumer has it, not when it is read ahead.

Whatever reads ahead keeps what datasets report meanwhile, and settles that when it
hands the item over. So it need not know what lies between it and the datasets.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Note = tuple[Callable[..., None], tuple[Any, ...]]

kept: ContextVar[list[Note] | None] = ContextVar("kept", default=None)


def settle(*notes: Note) -> None:
    if (waiting := kept.get()) is not None:
        waiting += notes
        return
    for take, arguments in notes:
        take(*arguments)


def read_ahead(source: Iterator[T], notes: list[Note]) -> T:
    """The next item. What is reported on the way is added to ``notes``."""
    token = kept.set(notes)
    try:
        return next(source)
    finally:
        kept.reset(token)
