"""Giving a data loader this member's share of its data."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from zwerm._attach.shares import Dealer, SamplerShare, StreamShare, Units


@dataclass(frozen=True)
class Reading:
    """How a trainer reads its loader."""

    ranks: int
    """Each reads a loader like this one."""
    is_dispatched: bool = False
    """The first rank reads every rank's batches."""
    batches_together: int = 0
    """If not 0, so many whole batches in a row belong together."""
    oversize: int = 1
    """A batch has this many times the samples that are trained on."""

    def of_records(self, batch_size: int, is_of_all_ranks: bool) -> Units:
        served, copies = (self.ranks, 1) if is_of_all_ranks else (1, self.ranks)
        together = self.batches_together * batch_size * served
        return Units(_Constant(copies / self.oversize), together or 1)

    def of_batches(self, count: Any, is_of_all_ranks: bool) -> Units:
        served, copies = (self.ranks, 1) if is_of_all_ranks else (1, self.ranks)
        return Units(
            lambda batch: count(batch) * copies / self.oversize,
            self.batches_together * served or 1,
        )


@dataclass(frozen=True)
class _Constant:
    """Unlike a lambda, it can be sent to a worker that is spawned."""

    samples: float

    def __call__(self, _record: Any) -> float:
        return self.samples


def share_of(loader: Any, dealer: Dealer, reading: Reading) -> Any:
    """A loader of the same length. The script's own is not changed."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        units = reading.of_batches(count_samples, reading.is_dispatched)
        return StreamShare(loader, dealer, units)
    own = copy.copy(loader)
    # A DataLoader refuses assignments, and a subclass cannot be constructed anew.
    fields = vars(own)
    if isinstance(loader.dataset, IterableDataset):
        units = reading.of_records(loader.batch_size or 1, reading.is_dispatched)
        fields["dataset"] = StreamShare(loader.dataset, dealer, units)
    elif loader.batch_sampler is None and not isinstance(loader.sampler, BatchSampler):
        units = reading.of_records(1, reading.is_dispatched)
        fields["sampler"] = SamplerShare(loader.sampler, dealer, units)
    else:
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        fields[name] = _share_of_batches(
            fields[name], dealer, reading, reading.is_dispatched
        )
    return own


def _share_of_batches(
    sampler: Any, dealer: Dealer, reading: Reading, is_of_all_ranks: bool
) -> Any:
    own = copy.copy(sampler)
    if type(sampler).__name__ == "BatchSamplerShard":
        is_shared = sampler.num_processes > 1 and not sampler.split_batches
        reading = (
            dataclasses.replace(reading, ranks=1) if sampler.split_batches else reading
        )
        own.batch_sampler = _share_of_batches(
            sampler.batch_sampler, dealer, reading, is_shared
        )
    elif type(sampler).__iter__ is BatchSampler.__iter__:
        units = reading.of_records(sampler.batch_size, is_of_all_ranks)
        own.sampler = SamplerShare(sampler.sampler, dealer, units)
    else:
        return SamplerShare(sampler, dealer, reading.of_batches(len, is_of_all_ranks))
    return own


def count_samples(batch: Any) -> int:
    """The first dimension of the batch's first tensor, or else its number of items."""
    rows = _rows(batch)
    if rows is None and isinstance(batch, Mapping) and batch:
        return count_samples(next(iter(batch.values())))
    return rows or (len(batch) if isinstance(batch, list) else 0) or 1


def _rows(batch: Any) -> int | None:
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    if dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    elif isinstance(batch, Mapping):
        batch = list(batch.values())
    parts = batch if isinstance(batch, list | tuple) else ()
    return next((rows for rows in map(_rows, parts) if rows), None)
