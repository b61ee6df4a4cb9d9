"""A rank's records in a seeded order, from any point that was saved."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from zwerm.data import _ledger, _serializers, _state, _workers
from zwerm.data._files import Files
from zwerm.data._index import HEADER
from zwerm.data._order import whole
from zwerm.data._progress import Part, Progress, Worker, assignments
from zwerm.data._reader import Reader
from zwerm.data._state import State
from zwerm.errors import BadDataset, Error, InvalidArgument

_WITNESSES = 15
_OWN_LOADER = "use zwerm.data.DataLoader in place of torch's"

try:
    from torch.utils.data import IterableDataset as _Base
except ImportError:
    from collections.abc import Iterable as _Base  # type: ignore[assignment]


class Dataset(_Base[Any]):
    """One rank's share of the records. In an epoch each record comes once, and the
    ranks' shares differ by one record at most.

    Each iteration is one epoch, or with ``repeat`` never ends. The seed and the epoch
    fix the shares and their order, which mixes blocks. With ``shuffle=False`` a rank
    has one run of the records, as they were written.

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
        self._seed = whole("seed", seed) if shuffle else None
        self._shared = _workers.Shared()
        # The shared generation that this copy has followed.
        self._generation = 0
        self._epoch = 0
        self._progress = Progress(self._fresh(), self._files)
        # The next iteration starts from the progress, even without `repeat`.
        self._resumes = False
        # In a worker of our DataLoader, which hears what each batch has used.
        self._batch_size: int | None = None
        # In a worker that has loaded its own state: the records that it had read.
        self._skip: int | None = None

    @property
    def epoch(self) -> int:
        """That of the next iteration's start."""
        self._follow()
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Gives the next iteration another order. A loaded state keeps to its own."""
        if whole("epoch", epoch) != self.epoch:
            self._epoch = whole("epoch", epoch)
            self._move_to(self._fresh(), is_loaded=False)

    def state_dict(self) -> dict[str, Any]:
        """What this rank has not consumed, as plain data."""
        worker, shared = _workers.current(), self._shared.fields
        if worker is None and shared.workers:
            text = "a DataLoader's workers have read this dataset, and not said how far"
            raise Error(text, _OWN_LOADER)
        if self._batch_size is not None:
            raise Error("ask for the state in the main process, not in a worker")
        self._follow()
        state = self._progress.state().to_dict(self._files)
        if worker:
            read = shared.read[worker[0]] if self._skip is None else self._skip
            state["worker"] = [*worker, read]
        return state

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    ) -> None:
        """The next iteration goes on from there, with that state's seed.

        It takes this rank's own state, or a list of all ranks' at any world size.
        """
        states: Sequence[Any] = state if isinstance(state, list | tuple) else [state]
        loaded = _state.load(states, self._files, self.rank, self.world_size)
        worker, saved_by = _workers.current(), states[0].get("worker")
        if saved_by and (len(states) > 1 or tuple(saved_by[:2]) != worker):
            raise InvalidArgument("a worker's state can be loaded only in that worker")
        if worker and states[0]["version"] != _state.VERSION:
            raise InvalidArgument("load a state of version 1 in the main process")
        self._seed, self._epoch = loaded.seed, max(loaded.next_epoch - 1, 0)
        self._move_to(loaded, is_loaded=True)
        self._skip = whole("a count", saved_by[2]) if saved_by else None

    def __iter__(self) -> Iterator[Any]:
        """A generator, so that an iterator which is never read changes nothing."""
        files, given, place = self._files, self.serializer, _workers.current()
        if self.repeat and not any(entry.nlines for entry in files.unmasked):
            raise BadDataset(f"{files.folder} has no records to repeat")
        if place and self._batch_size is None:
            worker = Worker(*place)
            skip, report = self._begin_unobserved(worker)
        else:
            worker = Worker(*place, self._batch_size or 1) if place else Worker()
            skip, note = 0, self._begin().note

            def report(part: Part, end: int, /) -> None:
                _ledger.settle((note, (files, part, end)))

        state = self._progress.start
        decode = given if callable(given) else _serializers.NAMED[given]
        reader = Reader(files, state.seed, decode, report)
        yield from reader.read(assignments(state, files, self.repeat, worker), skip)

    def _fresh(self) -> State:
        return _state.fresh(
            self._files, self._seed, self.rank, self.world_size, self._epoch
        )

    def _move_to(self, state: State, is_loaded: bool) -> None:
        self._progress = Progress(state, self._files)
        self._resumes, self._skip = is_loaded, None
        if worker := _workers.current():
            self._shared.fields.has_begun[worker[0]] = False
            self._shared.fields.read[worker[0]] = 0
        else:
            self._shared.set_position(self._seed, self._epoch, is_moved=is_loaded)
        self._generation = self._shared.fields.generation

    def _follow(self) -> None:
        """In a worker that persists: takes over the main process's ``set_epoch``."""
        shared = self._shared.fields
        if self._generation == shared.generation or not _workers.current():
            return
        if shared.is_moved:
            text = (
                "the dataset's position was changed after its persistent workers began"
            )
            raise Error(text, _OWN_LOADER)
        self._seed = shared.seed if shared.is_shuffled else None
        self._epoch = shared.epoch
        self._move_to(self._fresh(), is_loaded=False)

    def _begin(self) -> Progress:
        """For an iteration whose consumed records are noted. A loaded state counts for
        one iteration, in whichever process that is."""
        self._follow()
        shared, is_main = self._shared.fields, not _workers.current()
        unobserved = shared.workers if is_main else 0
        if self.repeat:
            self._progress = Progress(self._progress.state(), self._files)
            for number in range(unobserved):
                self._progress.skip(Worker(number, unobserved), shared.read[number])
        goes_on = self.repeat or (self._resumes and not unobserved)
        state = self._progress.state() if goes_on else self._fresh()
        self._progress, self._resumes = Progress(state, self._files), False
        if is_main and self.repeat:
            self._shared.set_position(self._seed, self._epoch, is_moved=True)
            self._generation = shared.generation
        elif is_main:
            self._shared.forget_workers()
        return self._progress

    def _begin_unobserved(
        self, worker: Worker
    ) -> tuple[int, Callable[[Part, int], None]]:
        """In a worker of torch's DataLoader, where only what is read can be counted.
        Returns how many records to pass over, and what counts the others."""
        self._follow()
        shared, number = self._shared.fields, worker.number
        whole("num_workers", worker.workers, 1, _workers.MAX_WORKERS)
        shared.workers = shared.workers or worker.workers
        is_same_loader = shared.workers == worker.workers
        if self.repeat and not is_same_loader:
            text = f"{worker.workers} workers cannot go on where {shared.workers} began"
            raise Error(text, _OWN_LOADER)
        resumes = self._resumes and is_same_loader and not shared.has_begun[number]
        state = self._progress.state() if self.repeat or resumes else self._fresh()
        read = shared.read
        if self._skip is not None or not self.repeat:
            read[number] = self._skip or 0
        self._progress = Progress(state, self._files)
        self._resumes, self._skip, shared.has_begun[number] = False, None, True

        def count(*_: object) -> None:
            read[number] += 1

        return read[number], count

    def _guess(self) -> str:
        for block, each in self._files.blocks():
            if each.records:
                data, bounds = self._files.read(block)
                spans = islice(pairwise(bounds), _WITNESSES)
                return _serializers.guess([data[a + HEADER.size : b] for a, b in spans])
        return "raw"
