"""Shards one sequence of training data among members who come and go.

All members walk the same sequence, pass after pass. Each of the N members of the last
round takes every Nth item, by its slot: its index among them. A member that has no slot
yet, as before its first round, takes a sparse random sample instead.

``ShardedSampler`` and ``ShardedStream`` wrap a source of data. Both choose their items
in ``_Shard._own_groups``.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from zwerm._attach.seeds import mix

_SEED, _SAMPLE_OFFSET, _SLOT, _MEMBERS = range(4)


class ShardAssignment:
    """Says which items are this member's, in memory shared with DataLoader workers.

    ``fields`` holds the member's seed, the *offset* (how many samples of the sequence
    the run has read), the member's slot, and the number of members, which is 0 while it
    has no slot. ``common_seed`` is the script's seed, which shuffles each pass alike on
    all members.
    """

    def __init__(self, common_seed: int) -> None:
        self.common_seed = common_seed
        self.fields = torch.zeros(4, dtype=torch.int64, device="cpu")
        self.fields.share_memory_()  # type: ignore[no-untyped-call]

    def begin(self, seed: int, total_samples: float) -> None:
        """Sets the member's seed, and the offset at which it starts to read."""
        self.fields[_SEED] = seed
        self.fields[_SAMPLE_OFFSET] = int(total_samples)

    def assign_slot(self, name: str, members: list[str], total_samples: float) -> None:
        """Sets the member's slot and the offset, after a round of ``members``."""
        self.fields[_SAMPLE_OFFSET] = int(total_samples)
        if name in members:
            self.fields[_SLOT] = sorted(members).index(name)
        self.fields[_MEMBERS] = len(members) if name in members else 0

    def advance(self, samples: int) -> None:
        """Advances the offset, assuming that all members are equally fast."""
        self.fields[_SAMPLE_OFFSET] += samples * max(1, int(self.fields[_MEMBERS]))


@dataclass(frozen=True)
class ItemUnits:
    """How the items of a sequence map to samples and to members."""

    samples: Callable[[Any], float]
    """Returns how many of the run's samples an item stands for."""
    together: int = 1
    """This many consecutive items go to the same member."""


class _Shard:
    """Base class: this member's items of ``source``.

    An epoch has as many items as the source, whatever the number of members. So the
    trainer's schedule holds, and all of a member's ranks end an epoch at once.
    """

    _sample_one_in: int
    """A member without a slot takes one item in this many."""

    def __init__(
        self, source: Any, assignment: ShardAssignment, units: ItemUnits
    ) -> None:
        self._source = source
        self._assignment = assignment
        self._units = units
        self._groups_in_pass: int | None = None

    def __len__(self) -> int:
        return len(self._source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def _start_pass(self, number: int) -> Iterator[Any]:
        """Returns an iterator over the source, for the pass of that number."""
        items: Iterator[Any] = iter(self._source)
        return items

    def _walk(self, skip: float) -> Iterator[tuple[int, list[Any]]]:
        """Yields groups of items endlessly, starting ``skip`` samples in.

        Each group comes with a number, which modulo the members is its owner's slot.
        The number shifts by one in each pass, so that a member does not always get the
        same groups.
        """
        number = 0
        while True:
            groups = 0
            skipped = 0.0
            for group in _groups(self._start_pass(number), self._units.together):
                groups += 1
                if skipped < skip:
                    skipped += sum(map(self._units.samples, group))
                else:
                    yield number + groups, group
            would_skip_forever = skip and not skipped
            if not groups or would_skip_forever:
                return
            self._groups_in_pass = groups
            number += 1
            if skip > skipped:
                # The whole pass was skipped. Further whole passes need not be read.
                whole_passes, skip = divmod(skip - skipped, skipped)
                number += int(whole_passes)
            else:
                skip = 0

    def _own_groups(self, parts: int, salt: int, rewinds: bool) -> Iterator[list[Any]]:
        """Yields this member's groups of items.

        The source is one of ``parts`` that the member reads side by side. With
        ``rewinds``, a member that gets a slot goes back to the run's offset.
        """
        fields = self._assignment.fields.numpy()
        rng = random.Random(mix(int(fields[_SEED]), salt))
        walk = self._walk(int(fields[_SAMPLE_OFFSET]) / parts)
        had_slot = bool(fields[_MEMBERS])
        # Not a `for` loop, since a rewind replaces the walk.
        while found := next(walk, None):
            number, group = found
            _, sample_offset, slot, members = fields.tolist()
            if members and rewinds and not had_slot:
                walk = self._walk(sample_offset / parts)
                had_slot = True
            elif members:
                if number % members == slot:
                    yield group
            elif rng.random() * self._sample_one_in < 1:
                yield group


class ShardedSampler(_Shard):
    """A shard of a sampler or a batch sampler.

    Skipping indices is cheap. So when the member first gets a slot, it rewinds to the
    run's offset, and reads the items that its sparse sample passed over.
    """

    _sample_one_in = 64
    _cursor: Iterator[list[Any]] | None = None

    def set_epoch(self, epoch: int) -> None:
        """No-op: ``_start_pass`` sets the source's epoch to the number of the pass."""

    def __iter__(self) -> Iterator[Any]:
        if self._cursor is None:
            self._cursor = self._own_groups(parts=1, salt=0, rewinds=True)
        items = chain.from_iterable(self._cursor)
        yield from islice(
            items, len(self) if hasattr(self._source, "__len__") else None
        )

    def _start_pass(self, number: int) -> Iterator[Any]:
        for sampler in (self._source, getattr(self._source, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)  # type: ignore[union-attr]
        # A sampler may shuffle with the global generator, which differs by member.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(
                mix(self._assignment.common_seed, number)
            )
            items = iter(self._source)
            # A lazy sampler shuffles at its first item, so take that under this seed.
            return chain(list(islice(items, 1)), items)


class ShardedStream(_Shard, IterableDataset[Any]):
    """A shard of an iterable dataset or of batches. Skipped items are still read."""

    _sample_one_in = 8

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        # A random salt makes a member without a slot sample anew in each epoch.
        salt = int(torch.randint(2**31, (), device="cpu"))
        self._groups_in_pass = None
        parts = worker.num_workers if worker else 1
        for taken, group in enumerate(self._own_groups(parts, salt, rewinds=False)):
            # An epoch has as many groups as one pass. That count is known by the time
            # the member has taken so many.
            if self._groups_in_pass is not None and taken >= self._groups_in_pass:
                return
            yield from group

    def __setattr__(self, name: str, value: Any) -> None:
        """Forwards to the source, on which a ``worker_init_fn`` may set a range."""
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._source, name, value)


def _groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Yields lists of ``size`` items, and drops an incomplete last one."""
    same_iterator = [iter(items)] * size
    return map(list, zip(*same_iterator, strict=False))
