"""``zwerm.data.DataLoader`` and ``CudaPrefetcher``, which need torch.

Both read ahead, and count a record as consumed only when its batch is delivered.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from zwerm.data import _consumption
from zwerm.data._dataset import Dataset
from zwerm.data._progress import Part, Progress
from zwerm.errors import InvalidArgument


@dataclass
class _WorkerHooks:
    """Runs in a worker: collects the dataset's reports, and sends them with batches."""

    source: Dataset
    batch_size: int
    user_init: Callable[[int], None] | None
    user_collate: Callable[[Any], Any]

    def start(self, worker: int) -> None:
        _consumption.pending.set([])
        self.source._batch_size = self.batch_size
        if self.user_init:
            self.user_init(worker)

    def collate(self, items: Any) -> tuple[Any, dict[Part, int]]:
        reports = _consumption.pending.get() or []
        files = self.source._files
        ends = {part: end for _, (owner, part, end) in reports if owner is files}
        reports.clear()
        return self.user_collate(items), ends


class DataLoader(torch.utils.data.DataLoader[Any]):
    """torch's ``DataLoader``, whose workers report which records each batch has used.

    The dataset's ``state_dict()`` then counts the batches that have been delivered. If
    ``dataset`` is an iterable of your own, ``source`` is the ``Dataset`` in it.
    """

    def __init__(
        self, dataset: Any, *args: Any, source: Dataset | None = None, **kwargs: Any
    ) -> None:
        super().__init__(dataset, *args, **kwargs)
        self.source = dataset if source is None else source
        if not isinstance(self.source, Dataset):
            raise InvalidArgument("give a zwerm.data.Dataset, or name one as source=")
        if self.num_workers:
            hooks = _WorkerHooks(
                self.source, self.batch_size or 1, self.worker_init_fn, self.collate_fn
            )
            self.worker_init_fn = hooks.start
            self.collate_fn = hooks.collate

    def state_dict(self) -> Any:
        return self.source.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.source.load_state_dict(state)

    def __iter__(self) -> Any:
        """Yields the batches, and marks each one's records as consumed."""
        if not self.num_workers:
            return super().__iter__()
        source = self.source
        progress = source._begin_iteration()
        if source._shared.fields.is_moved:
            # Workers that persist have not seen that position.
            self._iterator = None
        source._resumes = True
        try:
            batches = super().__iter__()
        finally:
            source._resumes = False
        return self._commit_on_delivery(batches, progress)

    def _commit_on_delivery(
        self, batches: Iterable[Any], progress: Progress
    ) -> Iterator[Any]:
        for batch, ends in batches:
            for part, end in ends.items():
                _consumption.commit(
                    (progress.record, (self.source._files, tuple(part), end))
                )
            yield batch


def _map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _map_tensors(item, change) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    items = [_map_tensors(item, change) for item in value]
    return getattr(value, "_make", type(value))(items)


class CudaPrefetcher(Iterator[Any]):
    """Copies the next batch to ``device`` on a side stream, while this one is in use.

    The tensors may lie in lists, tuples and maps. An error of the source is raised
    after the batches before it. With ``device="cpu"`` it only looks ahead.
    """

    def __init__(self, source: Iterable[Any], device: Any = "cuda") -> None:
        self._device = torch.device(device)
        is_gpu = self._device.type == "cuda"
        if is_gpu and not torch.cuda.is_available():
            raise InvalidArgument(f"device is {device!r}, and torch finds no GPU")
        self._stream: Any = torch.cuda.Stream(self._device) if is_gpu else None  # type: ignore[no-untyped-call]
        self._source = source
        self._batches = iter(source)
        self._ahead = self._fetch()

    def __next__(self) -> Any:
        batch, error, reports = self._ahead
        if error is None or isinstance(error, StopIteration):
            _consumption.commit(*reports)
        if error is not None:
            self.close()
            raise error
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
            _map_tensors(batch, self._record_stream)
        self._ahead = self._fetch()
        return batch

    def state_dict(self) -> Any:
        """Returns the source's ``state_dict()``."""
        return self._source.state_dict()  # type: ignore[attr-defined]

    def close(self) -> None:
        self._batches = iter(())
        self._ahead = (None, StopIteration(), [])

    def _fetch(self) -> tuple[Any, Exception | None, list[_consumption.Report]]:
        """Starts to copy the next batch. Returns it or the error, and its reports."""
        reports: list[_consumption.Report] = []
        try:
            batch = _consumption.read_ahead(self._batches, reports)
            side = self._stream
            if side is not None:
                # The source may have made tensors on the GPU already.
                side.wait_stream(torch.cuda.current_stream(self._device))
            with nullcontext() if side is None else torch.cuda.stream(side):
                return _map_tensors(batch, self._copy), None, reports
        except Exception as error:  # noqa: BLE001
            return None, error, reports

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._stream is None:
            return tensor.to(self._device)
        pinned = tensor.pin_memory() if tensor.device.type == "cpu" else tensor
        return pinned.to(self._device, non_blocking=True)

    def _record_stream(self, tensor: torch.Tensor) -> torch.Tensor:
        """Keeps the tensor's memory from reuse until the consumer's stream is done."""
        tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor
