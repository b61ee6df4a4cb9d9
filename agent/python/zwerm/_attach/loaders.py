"""Wraps a data loader so that it yields only this member's shard of the data.

Start at ``shard_loader``, which picks the part of the loader to wrap: its dataset, its
sampler, or the loader itself.
"""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from zwerm._attach.sharding import (
    ItemUnits,
    ShardAssignment,
    ShardedSampler,
    ShardedStream,
)


@dataclass(frozen=True)
class LoaderUsage:
    """How a trainer reads its loader."""

    ranks: int
    """The number of ranks, each of which reads a loader like this one."""
    is_dispatched: bool = False
    """Whether the first rank reads the batches of all ranks."""
    batches_together: int = 0
    """If not 0, this many consecutive batches must go to the same member."""
    oversize: int = 1
    """A batch holds this many times the samples that one step trains on."""

    def record_units(self, batch_size: int, is_of_all_ranks: bool) -> ItemUnits:
        """Returns the ``ItemUnits`` of a source that yields single records.

        With ``is_of_all_ranks`` the source yields the records of all ranks, and
        otherwise those of one rank.
        """
        ranks_served, copies = (self.ranks, 1) if is_of_all_ranks else (1, self.ranks)
        together = self.batches_together * batch_size * ranks_served
        return ItemUnits(_SamplesPerRecord(copies / self.oversize), together or 1)

    def batch_units(self, count: Any, is_of_all_ranks: bool) -> ItemUnits:
        """Like ``record_units``, for batches. ``count`` gives a batch's samples."""
        ranks_served, copies = (self.ranks, 1) if is_of_all_ranks else (1, self.ranks)
        return ItemUnits(
            lambda batch: count(batch) * copies / self.oversize,
            self.batches_together * ranks_served or 1,
        )


@dataclass(frozen=True)
class _SamplesPerRecord:
    """A constant function. Unlike a lambda, it can be sent to a spawned worker."""

    samples: float

    def __call__(self, _record: Any) -> float:
        return self.samples


def shard_loader(loader: Any, assignment: ShardAssignment, usage: LoaderUsage) -> Any:
    """Returns a sharded loader of the same length. ``loader`` is not changed."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        units = usage.batch_units(count_samples, usage.is_dispatched)
        return ShardedStream(loader, assignment, units)
    sharded = copy.copy(loader)
    # A DataLoader refuses assignments, and a subclass cannot be constructed anew.
    fields = vars(sharded)
    if isinstance(loader.dataset, IterableDataset):
        units = usage.record_units(loader.batch_size or 1, usage.is_dispatched)
        fields["dataset"] = ShardedStream(loader.dataset, assignment, units)
    elif loader.batch_sampler is None and not isinstance(loader.sampler, BatchSampler):
        units = usage.record_units(1, usage.is_dispatched)
        fields["sampler"] = ShardedSampler(loader.sampler, assignment, units)
    else:
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        fields[name] = _shard_batch_sampler(
            fields[name], assignment, usage, usage.is_dispatched
        )
    return sharded


def _shard_batch_sampler(
    sampler: Any, assignment: ShardAssignment, usage: LoaderUsage, is_of_all_ranks: bool
) -> Any:
    """Shards a batch sampler, inside accelerate's sharding by rank if it has that."""
    sharded = copy.copy(sampler)
    if type(sampler).__name__ == "BatchSamplerShard":
        is_shared = sampler.num_processes > 1 and not sampler.split_batches
        usage = dataclasses.replace(usage, ranks=1) if sampler.split_batches else usage
        sharded.batch_sampler = _shard_batch_sampler(
            sampler.batch_sampler, assignment, usage, is_shared
        )
    elif type(sampler).__iter__ is BatchSampler.__iter__:
        units = usage.record_units(sampler.batch_size, is_of_all_ranks)
        sharded.sampler = ShardedSampler(sampler.sampler, assignment, units)
    else:
        return ShardedSampler(
            sampler, assignment, usage.batch_units(len, is_of_all_ranks)
        )
    return sharded


def count_samples(batch: Any) -> int:
    """Returns the first dimension of the batch's first tensor, or else its length."""
    rows = _first_dimension(batch)
    if rows is None and isinstance(batch, Mapping) and batch:
        return count_samples(next(iter(batch.values())))
    return rows or (len(batch) if isinstance(batch, list) else 0) or 1


def _first_dimension(batch: Any) -> int | None:
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    if dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    elif isinstance(batch, Mapping):
        batch = list(batch.values())
    parts = batch if isinstance(batch, list | tuple) else ()
    return next((rows for rows in map(_first_dimension, parts) if rows), None)
