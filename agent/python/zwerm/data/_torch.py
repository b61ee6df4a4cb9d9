"""The parts of reading that need torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from zwerm.data import _ledger
from zwerm.data._dataset import Dataset
from zwerm.data._progress import Part, Progress
from zwerm.errors import InvalidArgument


@dataclass
class _Noting:
    """In a worker: keeps what the dataset reports, and sends it with each batch."""

    source: Dataset
    batch_size: int
    own_start: Callable[[int], None] | None
    own_collate: Callable[[Any], Any]

    def start(self, worker: int) -> None:
        _ledger.kept.set([])
        self.source._batch_size = self.batch_size
        if self.own_start:
            self.own_start(worker)

    def collate(self, items: Any) -> tuple[Any, dict[Part, int]]:
        notes, files = _ledger.kept.get() or [], self.source._files
        ends = {part: end for _, (of, part, end) in notes if of is files}
        notes.clear()
        return self.own_collate(items), ends


class DataLoader(torch.utils.data.DataLoader[Any]):
    """torch's, whose workers also say which records each batch has used.

    The dataset's ``state_dict()`` then counts the batches that have been handed over.
    If ``dataset`` is an iterable of your own, ``source`` is the ``Dataset`` in it.
    """

    def __init__(
        self, dataset: Any, *given: Any, source: Dataset | None = None, **named: Any
    ) -> None:
        super().__init__(dataset, *given, **named)
        self.source = dataset if source is None else source
        if not isinstance(self.source, Dataset):
            raise InvalidArgument("give a zwerm.data.Dataset, or name one as source=")
        if self.num_workers:
            noting = _Noting(
                self.source, self.batch_size or 1, self.worker_init_fn, self.collate_fn
            )
            self.worker_init_fn, self.collate_fn = noting.start, noting.collate

    def state_dict(self) -> Any:
        return self.source.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.source.load_state_dict(state)

    def __iter__(self) -> Any:
        if not self.num_workers:
            return super().__iter__()
        source = self.source
        progress = source._begin()
        if source._shared.fields.is_moved:
            # Workers that persist have not seen that position.
            self._iterator = None
        source._resumes = True
        try:
            batches = super().__iter__()
        finally:
            source._resumes = False
        return self._settled(batches, progress)

    def _settled(self, batches: Iterable[Any], progress: Progress) -> Iterator[Any]:
        for batch, ends in batches:
            for part, end in ends.items():
                _ledger.settle((progress.note, (self.source._files, tuple(part), end)))
            yield batch


def _each_tensor(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _each_tensor(item, change) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    items = [_each_tensor(item, change) for item in value]
    return getattr(value, "_make", type(value))(items)


class CudaPrefetcher(Iterator[Any]):
    """Copies the next batch's tensors to ``device`` on a side stream, while this one
    is in use. They may lie in lists, tuples and maps.

    It ends with its source, and raises an error after the batches before it. With
    ``device="cpu"`` it only looks ahead.
    """

    def __init__(self, source: Iterable[Any], device: Any = "cuda") -> None:
        self._device = torch.device(device)
        is_gpu = self._device.type == "cuda"
        if is_gpu and not torch.cuda.is_available():
            raise InvalidArgument(f"device is {device!r}, and torch finds no GPU")
        self._stream: Any = torch.cuda.Stream(self._device) if is_gpu else None  # type: ignore[no-untyped-call]
        self._source, self._batches = source, iter(source)
        self._ahead = self._fetch()

    def __next__(self) -> Any:
        batch, error, notes = self._ahead
        if error is None or isinstance(error, StopIteration):
            _ledger.settle(*notes)
        if error is not None:
            self.close()
            raise error
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
            _each_tensor(batch, self._claim)
        self._ahead = self._fetch()
        return batch

    def state_dict(self) -> Any:
        """That of its source."""
        return self._source.state_dict()  # type: ignore[attr-defined]

    def close(self) -> None:
        self._batches, self._ahead = iter(()), (None, StopIteration(), [])

    def _fetch(self) -> tuple[Any, Exception | None, list[_ledger.Note]]:
        notes: list[_ledger.Note] = []
        try:
            batch = _ledger.read_ahead(self._batches, notes)
            side = self._stream
            if side is not None:
                # The source may have made tensors on the GPU already.
                side.wait_stream(torch.cuda.current_stream(self._device))
            with nullcontext() if side is None else torch.cuda.stream(side):
                return _each_tensor(batch, self._copy), None, notes
        except Exception as error:  # noqa: BLE001
            return None, error, notes

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._stream is None:
            return tensor.to(self._device)
        pinned = tensor.pin_memory() if tensor.device.type == "cpu" else tensor
        return pinned.to(self._device, non_blocking=True)

    def _claim(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its memory is not used again before the consumer's stream is done with it."""
        tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor
