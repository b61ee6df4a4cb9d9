"""A rank's records in a seeded order, from any point that was saved."""

import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import numpy as np

from zwerm.data import _ledger, _serializers, _state
from zwerm.data._format import HEADER, Files
from zwerm.data._order import Keys, whole
from zwerm.data._state import State
from zwerm.errors import BadDataset, Error, InvalidArgument

_MAX_WORKERS = 256
_WITNESSES = 15
_SMALLER_BLOCKS = "shuffle it with a smaller --block-size"

try:
    from torch.utils.data import IterableDataset as _Base
except ImportError:
    from collections.abc import Iterable as _Base  # type: ignore[assignment]


class Dataset(_Base[Any]):
    """The records of one rank: those of each block whose number is the rank, modulo
    the world size.

    Each iteration is one epoch, or with ``repeat`` never ends. The seed and the epoch
    fix the order of the blocks and of the records in each. With ``shuffle=False``
    they come as they were written.

    ``serializer`` is ``"pickle"``, ``"json"``, ``"raw"`` or a function of a payload's
    bytes. By default the first records decide. ``"pickle"`` loads only plain data.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        *,
        repeat: bool = False,
        shuffle: bool = True,
        serializer: str | _serializers.Decode | None = None,
    ) -> None:
        self.world_size = whole("world_size", world_size, 1)
        self.rank = whole("rank", rank, 0, self.world_size - 1)
        self.repeat = repeat
        self._files = Files(Path(path).absolute())
        self.serializer = serializer or self._guess()
        if not callable(self.serializer) and self.serializer not in _serializers.NAMED:
            raise InvalidArgument(
                f"serializer is {serializer!r}, and not pickle, json, raw or a function"
            )
        # A DataLoader's workers see this too: the epoch, and which of them have read.
        self._shared = multiprocessing.RawArray("Q", 1 + _MAX_WORKERS)
        # A loaded state, and the epoch that was set when it was loaded.
        self._resumed: tuple[State, int] | None = None
        self._state = self._fresh(whole("seed", seed) if shuffle else None)
        self._is_followed = False
        if not self._state.todo:
            text = f"rank {rank} of {world_size} gets no block of {path}"
            warnings.warn(f"{text}: {_SMALLER_BLOCKS}", stacklevel=2)

    @property
    def epoch(self) -> int:
        """That of the next iteration's start."""
        return int(self._shared[0])

    def set_epoch(self, epoch: int) -> None:
        """Gives the next iteration another order. A loaded state keeps to its own."""
        if whole("epoch", epoch) != self.epoch:
            self._restart(epoch, None)

    def state_dict(self) -> dict[str, Any]:
        """What this rank has not consumed, as plain data."""
        if any(self._shared[1:]) and not self._is_followed and not _worker():
            raise Error(
                "a DataLoader's workers have read this dataset, and not said how far",
                "use zwerm.data.DataLoader in place of torch's",
            )
        return self._state.to_dict(self._files)

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    ) -> None:
        """The next iteration goes on from there, with that state's seed.

        It takes this rank's own state, or a list of all ranks' at any world size.
        """
        states = state if isinstance(state, list | tuple) else [state]
        loaded = _state.load(states, self._files, self.rank, self.world_size)
        self._restart(max(loaded.next_epoch - 1, 0), loaded)

    def __iter__(self) -> Iterator[Any]:
        """A generator, so that an iterator which is never read changes nothing."""
        self._begin()
        yield from self._records(self._state, self._state.copy())

    def __getstate__(self) -> dict[str, Any]:
        """Only a process that is being started can share memory."""
        shared = self._shared if get_spawning_popen() else list(self._shared)
        return self.__dict__ | {"_shared": shared}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__ = fields
        if isinstance(self._shared, list):
            self._shared = multiprocessing.RawArray("Q", self._shared)

    def _fresh(self, seed: int | None) -> State:
        state = State(seed, self.rank, self.world_size, self.epoch)
        return state.deal(self._files, self.epoch + 1)

    def _restart(self, epoch: int, loaded: State | None) -> None:
        if not _worker():
            self._shared[:] = [epoch] + [0] * _MAX_WORKERS
        self._resumed = (loaded, self.epoch) if loaded else None
        self._state = loaded or self._fresh(self._state.seed)

    def _begin(self) -> None:
        """A loaded state counts for one iteration, in whichever process that is."""
        worker, resumed = _worker(), self._resumed
        self._resumed, self._is_followed = None, False
        if worker:
            mark = 1 + whole("a worker's id", worker[0], 0, _MAX_WORKERS - 1)
            was_read, self._shared[mark] = bool(self._shared[mark]), 1
        else:
            was_read, self._shared[1:] = any(self._shared[1:]), [0] * _MAX_WORKERS
        if resumed and resumed[1] == self.epoch and not was_read:
            self._state = resumed[0]
        elif self.repeat and not worker and not was_read:
            self._state = self._state.copy()
        else:
            self._state = self._fresh(self._state.seed)
        if worker:
            self._state = self._state.copy().keep_to(worker)

    def _records(self, state: State, plan: State) -> Iterator[Any]:
        """``plan`` is ahead of ``state`` by what is read and not consumed."""
        barren = 0
        while True:
            for place, taken in plan.todo.items():
                for record in self._block(state, place, taken):
                    barren = 0
                    yield record
            if not self.repeat:
                return
            # In that many epochs a worker has had each of the rank's blocks.
            if (barren := barren + 1) > plan.worker[1] + 1:
                text = f"{self._files.folder} has no record for rank {self.rank}"
                raise BadDataset(text, _SMALLER_BLOCKS)
            plan.todo.clear()
            plan.deal(self._files, plan.next_epoch + 1)

    def _block(self, state: State, place: tuple[int, int], taken: int) -> Iterator[Any]:
        files, given = self._files, self.serializer
        decode = given if callable(given) else _serializers.NAMED[given]
        data, spans = files.read(place[1])
        if state.seed is not None:
            keys = Keys(state.seed, *place).of(np.arange(len(spans), dtype=np.uint64))
            spans = [spans[index] for index in keys.argsort().tolist()]
        if taken >= len(spans):
            _ledger.settle((state.note, (files, place, None)))
        for count, (start, end) in enumerate(spans[taken:], taken + 1):
            try:
                record = decode(data[start:end])
            except Exception as error:
                where = files.place(place[1], start - HEADER.size)
                raise BadDataset(f"{where} cannot be decoded: {error}") from error
            now = count if count < len(spans) else None
            _ledger.settle((state.note, (files, place, now)))
            yield record

    def _guess(self) -> str:
        for entry in (entry for entry in self._files.unmasked if entry.nlines):
            for block in range(entry.block_begin, entry.block_end):
                data, spans = self._files.read(block)
                if spans:
                    return _serializers.guess(
                        [data[a:b] for a, b in spans[:_WITNESSES]]
                    )
        return "raw"


def _worker() -> tuple[int, int] | None:
    """In a DataLoader's worker: its number, and how many there are."""
    data = sys.modules.get("torch.utils.data")
    about = data.get_worker_info() if data else None
    return (about.id, about.num_workers) if about else None
