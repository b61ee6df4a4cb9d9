"""Dividing one sequence of training data among members who come and go.

All members walk the same sequence, pass after pass. Each of the N members of the last
round takes every Nth item, by its place among them. A member that has no place yet, as
before its first round, takes a sparse random sample instead.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from zwerm._attach.seeds import mix

_SEED, _POSITION, _SLOT, _MEMBERS = range(4)


class Dealer:
    """Which items are this member's. A DataLoader's workers see its changes."""

    def __init__(self, common_seed: int) -> None:
        self.common_seed = common_seed
        self.fields = torch.zeros(4, dtype=torch.int64, device="cpu")
        self.fields.share_memory_()  # type: ignore[no-untyped-call]

    def begin(self, seed: int, total_samples: float) -> None:
        self.fields[_SEED], self.fields[_POSITION] = seed, int(total_samples)

    def seat(self, name: str, members: list[str], total_samples: float) -> None:
        self.fields[_POSITION] = int(total_samples)
        if name in members:
            self.fields[_SLOT] = sorted(members).index(name)
        self.fields[_MEMBERS] = len(members) if name in members else 0

    def count(self, samples: int) -> None:
        """Between rounds the others are taken to be as fast as this member."""
        self.fields[_POSITION] += samples * max(1, int(self.fields[_MEMBERS]))


@dataclass(frozen=True)
class Units:
    """What the items of a sequence are."""

    samples: Callable[[Any], float]
    """How many of the run's samples an item stands for."""
    together: int = 1
    """So many items in a row go to one member."""


class _Share:
    """An epoch has as many items as the source, whatever the number of members.

    So the trainer's schedule holds, and all of a member's ranks end an epoch at once.
    """

    _sparseness: int
    """A member without a place takes one item in this many."""

    def __init__(self, source: Any, dealer: Dealer, units: Units) -> None:
        self._source, self._dealer, self._units = source, dealer, units
        self._groups_in_pass: int | None = None

    def __len__(self) -> int:
        return len(self._source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def _open(self, number: int) -> Iterator[Any]:
        """Begins the pass of that number."""
        items: Iterator[Any] = iter(self._source)
        return items

    def _walk(self, skip: float) -> Iterator[tuple[int, list[Any]]]:
        """Endless, from that many samples in. Each group of items comes with a number
        that decides its owner, who is another in the next pass."""
        number = 0
        while True:
            count, skipped = 0, 0.0
            for group in _groups(self._open(number), self._units.together):
                count += 1
                if skipped < skip:
                    skipped += sum(map(self._units.samples, group))
                else:
                    yield number + count, group
            if not count or (skip and not skipped):
                return
            self._groups_in_pass = count
            passes, skip = divmod(skip - skipped, skipped) if skip > skipped else (0, 0)
            number += 1 + int(passes)

    def _own(self, parts: int, salt: int, rewinds: bool) -> Iterator[list[Any]]:
        """The source is one of ``parts`` that the member reads side by side."""
        fields = self._dealer.fields.numpy()
        rng = random.Random(mix(int(fields[_SEED]), salt))
        walk = self._walk(int(fields[_POSITION]) / parts)
        had_place = bool(fields[_MEMBERS])
        while found := next(walk, None):
            _, position, slot, members = fields.tolist()
            if members and rewinds and not had_place:
                walk, had_place = self._walk(position / parts), True
            elif members:
                if found[0] % members == slot:
                    yield found[1]
            elif rng.random() * self._sparseness < 1:
                yield found[1]


class SamplerShare(_Share):
    """Of a sampler or a batch sampler. Indices cost little to pass over, so once the
    member has a place it goes back to what its sparse sample has skipped."""

    _sparseness = 64
    _cursor: Iterator[list[Any]] | None = None

    def set_epoch(self, epoch: int) -> None:
        """No-op: the source is told its pass, of which an epoch takes several."""

    def __iter__(self) -> Iterator[Any]:
        if self._cursor is None:
            self._cursor = self._own(parts=1, salt=0, rewinds=True)
        items = chain.from_iterable(self._cursor)
        yield from islice(
            items, len(self) if hasattr(self._source, "__len__") else None
        )

    def _open(self, number: int) -> Iterator[Any]:
        for sampler in (self._source, getattr(self._source, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)  # type: ignore[union-attr]
        # A sampler may shuffle with the global generator, which differs by member.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(mix(self._dealer.common_seed, number))
            items = iter(self._source)
            return chain(list(islice(items, 1)), items)


class StreamShare(_Share, IterableDataset[Any]):
    """Of an iterable dataset, or of a loader's batches. What is passed over is read."""

    _sparseness = 8

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        # Drawn, so that a member that never has a place samples anew in each epoch.
        salt = int(torch.randint(2**31, (), device="cpu"))
        self._groups_in_pass = None
        parts = worker.num_workers if worker else 1
        for taken, group in enumerate(self._own(parts, salt, rewinds=False)):
            # The length is known once a pass has ended, which is in time.
            if self._groups_in_pass is not None and taken >= self._groups_in_pass:
                return
            yield from group

    def __setattr__(self, name: str, value: Any) -> None:
        """A ``worker_init_fn`` may give each worker's dataset its range."""
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._source, name, value)


def _groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """A last group that is not whole is left out."""
    return map(list, zip(*[iter(items)] * size, strict=False))
