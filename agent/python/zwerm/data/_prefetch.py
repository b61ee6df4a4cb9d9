"""An iterator that runs ahead on a thread of its own."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from zwerm.data import _ledger
from zwerm.data._order import whole

T = TypeVar("T")
_CLOSE_LIMIT = 5.0


class _Queue(Generic[T]):
    """What the thread holds. It does not refer to the prefetcher, which can thus go."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.items: deque[tuple[T, list[_ledger.Note]]] = deque()
        self.ending: tuple[BaseException, list[_ledger.Note]] | None = None
        self.is_open = True
        self.changed = threading.Condition()

    def fill(self, source: Iterator[T]) -> None:
        while self._has_room():
            notes: list[_ledger.Note] = []
            try:
                self.items.append((_ledger.read_ahead(source, notes), notes))
            except BaseException as error:  # noqa: BLE001
                with self.changed:
                    self.ending = error, notes
                    self.changed.notify_all()
                return

    def close(self) -> None:
        with self.changed:
            self.is_open, self.ending = False, None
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
        self._queue: _Queue[T] = _Queue(whole("depth", depth, 1))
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
                item, notes = queue.items.popleft()
                queue.changed.notify_all()
                _ledger.settle(*notes)
                return item
            error, notes = queue.ending or (StopIteration(), [])
        self.close()
        if isinstance(error, StopIteration):
            _ledger.settle(*notes)
        raise error

    def state_dict(self) -> Any:
        """That of its source."""
        return self._source.state_dict()  # type: ignore[attr-defined]

    def close(self) -> None:
        """A source that is stuck is given 5 s. Its thread ends when it returns."""
        self._queue.close()
        self._thread.join(_CLOSE_LIMIT)

    def __enter__(self) -> "Prefetcher[T]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
