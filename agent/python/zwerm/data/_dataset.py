"""``zwerm.data.Dataset``: a rank's records in a seeded order that can be resumed.

Start at ``Dataset.__iter__``. A *worker* here is a process of a ``DataLoader``, and a
*position* is how far the reading has come.

An iteration runs in one of three places:

- The main process, which tracks the records that have been consumed.
- A worker of ``zwerm.data.DataLoader``, which does the same for its batches.
- A worker of torch's own ``DataLoader``, which can only count the records it reads.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from zwerm.data import _consumption, _serializers, _state, _workers
from zwerm.data._files import Files
from zwerm.data._index import HEADER
from zwerm.data._order import check_int
from zwerm.data._progress import Part, Progress, Worker, worker_shares
from zwerm.data._reader import Reader
from zwerm.data._state import State
from zwerm.errors import BadDataset, Error, InvalidArgument

_RECORDS_TO_GUESS_FROM = 15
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
    has one contiguous range of the records, in the order they were written.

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
        self.world_size = check_int("world_size", world_size, 1)
        self.rank = check_int("rank", rank, 0, self.world_size - 1)
        self.repeat = repeat
        self._files = Files(Path(path).absolute())
        self.serializer = serializer or self._guess_serializer()
        if not callable(self.serializer) and self.serializer not in _serializers.NAMED:
            raise InvalidArgument(
                f"serializer is {serializer!r}, and not pickle, json, raw or a function"
            )
        self._seed = check_int("seed", seed) if shuffle else None
        self._shared = _workers.Shared()
        # The last generation of the shared position that this copy has seen.
        self._generation = 0
        self._epoch = 0
        self._progress = Progress(self._epoch_start(), self._files)
        # If true, the next iteration resumes from the progress, even without `repeat`.
        self._resumes = False
        # Set only in a worker of `zwerm.data.DataLoader`.
        self._batch_size: int | None = None
        # Set in a worker that has loaded its own state: the records that it had read.
        self._skip: int | None = None

    @property
    def epoch(self) -> int:
        """The epoch in which the next iteration starts."""
        self._sync_from_main()
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Gives the next iteration another order. A loaded state keeps its epoch."""
        if check_int("epoch", epoch) != self.epoch:
            self._epoch = check_int("epoch", epoch)
            self._move_to(self._epoch_start(), is_loaded=False)

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's reading position, as plain data."""
        worker = _workers.current()
        shared = self._shared.fields
        if worker is None and shared.workers:
            text = "a DataLoader's workers have read this dataset, and not said how far"
            raise Error(text, _OWN_LOADER)
        if self._batch_size is not None:
            raise Error("ask for the state in the main process, not in a worker")
        self._sync_from_main()
        state = self._progress.state().to_dict(self._files)
        if worker:
            number, _ = worker
            read = shared.read[number] if self._skip is None else self._skip
            state["worker"] = [*worker, read]
        return state

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    ) -> None:
        """Makes the next iteration resume from ``state``, with that state's seed.

        ``state`` is this rank's own, or a list of all ranks' states at any world size.
        """
        states: Sequence[Any] = state if isinstance(state, list | tuple) else [state]
        loaded = _state.load(states, self._files, self.rank, self.world_size)
        worker = _workers.current()
        # A worker's number, the number of workers, and the records that it had read.
        saved_by = states[0].get("worker")
        if saved_by:
            is_own_state = len(states) == 1 and tuple(saved_by[:2]) == worker
            if not is_own_state:
                raise InvalidArgument(
                    "a worker's state can be loaded only in that worker"
                )
        if worker and states[0]["version"] != _state.VERSION:
            raise InvalidArgument("load a state of version 1 in the main process")
        self._seed = loaded.seed
        self._epoch = max(loaded.next_epoch - 1, 0)
        self._move_to(loaded, is_loaded=True)
        self._skip = check_int("a count", saved_by[2]) if saved_by else None

    def __iter__(self) -> Iterator[Any]:
        """Yields the records. An iterator that is never read changes no state."""
        files = self._files
        serializer = self.serializer
        worker_place = _workers.current()
        if self.repeat and not any(entry.nlines for entry in files.unmasked):
            raise BadDataset(f"{files.folder} has no records to repeat")
        skip = 0
        if worker_place is None:
            worker = Worker()
            report = self._begin_tracking()
        elif self._batch_size is not None:
            # A worker of `zwerm.data.DataLoader`.
            worker = Worker(*worker_place, self._batch_size or 1)
            report = self._begin_tracking()
        else:
            worker = Worker(*worker_place)
            skip, report = self._begin_in_torch_worker(worker)
        state = self._progress.start
        decode = serializer if callable(serializer) else _serializers.NAMED[serializer]
        reader = Reader(files, state.seed, decode, report)
        yield from reader.read(worker_shares(state, files, self.repeat, worker), skip)

    def _epoch_start(self) -> State:
        return _state.fresh(
            self._files, self._seed, self.rank, self.world_size, self._epoch
        )

    def _move_to(self, state: State, is_loaded: bool) -> None:
        """Sets the reading position, and tells the other processes."""
        self._progress = Progress(state, self._files)
        self._resumes = is_loaded
        self._skip = None
        if worker := _workers.current():
            number, _ = worker
            self._shared.fields.has_begun[number] = False
            self._shared.fields.read[number] = 0
        else:
            self._shared.set_position(self._seed, self._epoch, is_moved=is_loaded)
        self._generation = self._shared.fields.generation

    def _sync_from_main(self) -> None:
        """In a persistent worker, adopts the main process's latest ``set_epoch``."""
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
        self._move_to(self._epoch_start(), is_loaded=False)

    def _begin_iteration(self) -> Progress:
        """Starts an iteration that tracks consumed records, and returns its progress.

        A loaded state applies to one iteration, in whichever process that runs.
        """
        self._sync_from_main()
        shared = self._shared.fields
        is_main = not _workers.current()
        torch_workers = shared.workers if is_main else 0
        if self.repeat:
            self._progress = Progress(self._progress.state(), self._files)
            for number in range(torch_workers):
                self._progress.skip(Worker(number, torch_workers), shared.read[number])
        # If torch's workers have run since a state was loaded, they have used it up.
        has_unused_state = self._resumes and not torch_workers
        continues = self.repeat or has_unused_state
        state = self._progress.state() if continues else self._epoch_start()
        self._progress = Progress(state, self._files)
        self._resumes = False
        if is_main and self.repeat:
            self._shared.set_position(self._seed, self._epoch, is_moved=True)
            self._generation = shared.generation
        elif is_main:
            self._shared.forget_workers()
        return self._progress

    def _begin_tracking(self) -> Callable[[Part, int], None]:
        """Starts an iteration, and returns a function to call for each record read."""
        files = self._files
        record = self._begin_iteration().record

        def report(part: Part, end: int, /) -> None:
            _consumption.commit((record, (files, part, end)))

        return report

    def _begin_in_torch_worker(
        self, worker: Worker
    ) -> tuple[int, Callable[[Part, int], None]]:
        """Starts an iteration in a worker of torch's own ``DataLoader``.

        That loader does not say what it has delivered, so only reads can be counted.
        Returns how many records to skip, and a function to call for each record read.
        """
        self._sync_from_main()
        shared = self._shared.fields
        number = worker.number
        check_int("num_workers", worker.workers, 1, _workers.MAX_WORKERS)
        shared.workers = shared.workers or worker.workers
        is_same_loader = shared.workers == worker.workers
        if self.repeat and not is_same_loader:
            text = f"{worker.workers} workers cannot go on where {shared.workers} began"
            raise Error(text, _OWN_LOADER)
        resumes = self._resumes and is_same_loader and not shared.has_begun[number]
        state = (
            self._progress.state() if self.repeat or resumes else self._epoch_start()
        )
        read = shared.read
        if self._skip is not None or not self.repeat:
            read[number] = self._skip or 0
        self._progress = Progress(state, self._files)
        self._resumes = False
        self._skip = None
        shared.has_begun[number] = True

        def count(*_: object) -> None:
            read[number] += 1

        return read[number], count

    def _guess_serializer(self) -> str:
        for block, each in self._files.blocks():
            if each.records:
                data, bounds = self._files.read(block)
                spans = islice(pairwise(bounds), _RECORDS_TO_GUESS_FROM)
                return _serializers.guess([data[a + HEADER.size : b] for a, b in spans])
        return "raw"
