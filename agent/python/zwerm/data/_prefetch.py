"""``zwerm.data.Prefetcher``: an iterator that reads ahead on a background thread."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from zwerm.data import _consumption
from zwerm.data._order import check_int

T = TypeVar("T")
_CLOSE_SECONDS = 5.0


class _Queue(Generic[T]):
    """The items read ahead. The thread holds only this, and not the prefetcher."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.items: deque[tuple[T, list[_consumption.Report]]] = deque()
        self.ending: tuple[BaseException, list[_consumption.Report]] | None = None
        """The exception that ended the source, such as ``StopIteration``."""
        self.is_open = True
        self.changed = threading.Condition()

    def fill(self, source: Iterator[T]) -> None:
        """The thread's loop: reads ahead until the source ends or the queue closes."""
        while self._has_room():
            reports: list[_consumption.Report] = []
            try:
                self.items.append((_consumption.read_ahead(source, reports), reports))
            except BaseException as error:  # noqa: BLE001
                with self.changed:
                    self.ending = error, reports
                    self.changed.notify_all()
                return

    def close(self) -> None:
        with self.changed:
            self.is_open = False
            self.ending = None
            self.items.clear()
            self.changed.notify_all()

    def _has_room(self) -> bool:
        with self.changed:
            self.changed.notify_all()
            self.changed.wait_for(
                lambda: len(self.items) < self.depth or not self.is_open
            )
            return self.is_open


class Prefetcher(Iterator[T]):
    """Reads up to ``depth`` items of any iterable ahead, from the moment it is made.

    The order is kept, and an error is raised after the items before it. The thread
    ends with the source, at ``close()``, or when the prefetcher is dropped. A
    ``Dataset`` behind it counts only the records that have been handed over.
    """

    def __init__(self, source: Iterable[T], depth: int = 10) -> None:
        self._source = source
        self._queue: _Queue[T] = _Queue(check_int("depth", depth, 1))
        self._thread = threading.Thread(
            target=self._queue.fill, args=[iter(source)], name="prefetch", daemon=True
        )
        weakref.finalize(self, self._queue.close)
        self._thread.start()

    def __next__(self) -> T:
        queue = self._queue
        with queue.changed:
            queue.changed.wait_for(
                lambda: queue.items or queue.ending or not queue.is_open
            )
            if queue.items and queue.is_open:
                item, reports = queue.items.popleft()
                queue.changed.notify_all()
                _consumption.commit(*reports)
                return item
            error, reports = queue.ending or (StopIteration(), [])
        self.close()
        if isinstance(error, StopIteration):
            _consumption.commit(*reports)
        raise error

    def state_dict(self) -> Any:
        """Returns the source's ``state_dict()``."""
        return self._source.state_dict()  # type: ignore[attr-defined]

    def close(self) -> None:
        """Stops the thread. If the source is stuck, waits for it for 5 s at most."""
        self._queue.close()
        self._thread.join(_CLOSE_SECONDS)

    def __enter__(self) -> "Prefetcher[T]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
