"""Contributions that would spoil a round: finding them from the notes, and naming them.

A contribution is an outlier if its norm is far above both the other members' and those
of the last rounds. The others' alone would blame a member whose peer had an easy batch,
and the last rounds' alone would blame all members when the learning rate rises.
"""

import math
import statistics
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from zwerm._training.link import Link
from zwerm._training.rounds import Note, Round
from zwerm.errors import AgentUnavailable

_FACTOR = 10.0
"""How many times the expected norm, or learning rate, is too much."""

_ENOUGH_SAMPLES = 32
"""The norms of fewer samples say little, so the factor is raised."""

_HISTORY_SAMPLES = 512
_HISTORY_ROUNDS = range(2, 257)
"""The history covers that many samples, within these numbers of rounds."""

NOT_FINITE = "it is not finite"


def report_left_out(
    link: Link, run: str, round_number: int, member: str, reason: str
) -> None:
    """Every member's script is warned, and the one at fault tells the console."""
    what = f"the contribution of {member} to round {round_number}"
    text = f"{what} of run {run!r} was left out: {reason}"
    warnings.warn(text, RuntimeWarning, stacklevel=2)
    if member == link.member.name:
        with suppress(AgentUnavailable):
            link.tell("left_out", text=f"{what} was left out: {reason}")


class _Size(NamedTuple):
    norm: float
    steps: int
    batch: float
    """The mean samples of a step."""

    samples: float
    """How many this is evidence of. In the history, those of its whole round."""

    @classmethod
    def of(cls, note: Note) -> "_Size":
        steps = max(1, note.batches)
        return cls(note.norm, steps, note.samples / steps, note.samples)


class Screen:
    """Its state is the run's, so all members and all who replay a round judge alike.

    With ``averages``, a contribution is the mean of its steps' gradients. Otherwise it
    is the sum of their changes.
    """

    def __init__(self, averages: bool) -> None:
        self._averages = averages
        self._history: list[_Size] = []
        """The largest contribution of each of the last rounds that counted."""
        self._rate = 0.0
        """The learning rate of the last common step."""

    def outliers(self, committed: Round) -> dict[str, str]:
        """Their names, each with the reason."""
        sizes = _sizes(committed)
        found = {}
        for name, size in sizes.items():
            others = [other for peer, other in sizes.items() if peer != name]
            if others and (excess := self._excess(size, others)):
                what = "gradient" if self._averages else "change"
                found[name] = f"its {what} is {excess:.0f} times the expected size"
        return self._runaway_rate(committed) | found

    def learn(self, committed: Round) -> None:
        """From a round that counted."""
        self._rate = committed.lead.rate
        history = self._history
        if sizes := _sizes(committed):
            history.append(max(sizes.values())._replace(samples=committed.samples))
        covered = sum(size.samples for size in history[1:])
        while len(history) > _HISTORY_ROUNDS[0] and (
            covered >= _HISTORY_SAMPLES or len(history) > _HISTORY_ROUNDS[-1]
        ):
            del history[0]
            covered -= history[0].samples

    def save(self) -> dict[str, Any]:
        return {"history": [list(size) for size in self._history], "rate": self._rate}

    def restore(self, saved: dict[str, Any]) -> None:
        self._history = [_Size(*size) for size in saved.get("history", ())]
        self._rate = saved.get("rate", 0.0)

    def _excess(self, size: _Size, others: list[_Size]) -> float | None:
        """How many times the expected norm it has, if that is too many."""
        expected = statistics.median_high(self._expect(size, by) for by in others)
        if size.norm <= _FACTOR * expected:
            return None
        expected = max([expected, *(self._expect(size, by) for by in self._history)])
        evidence = sum(each.samples for each in (*others, *self._history))
        factor = _FACTOR * math.sqrt(max(1.0, _ENOUGH_SAMPLES / evidence))
        return size.norm / expected if size.norm > factor * expected else None

    def _expect(self, size: _Size, by: _Size) -> float:
        """The most that ``by`` would be with the steps and the batches of ``size``."""
        # Small batches are noisier, and a loss that is a sum grows with large ones.
        for_batch = math.sqrt(max(size.batch / by.batch, by.batch / size.batch))
        more_steps = size.steps / by.steps
        if self._averages:
            return by.norm * for_batch * math.sqrt(max(1.0, 1 / more_steps))
        # At the start, warm-up and momentum make each step longer than the last.
        return (
            by.norm
            * for_batch
            * math.pow(max(1.0, more_steps), 1 if self._history else 2)
        )

    def _runaway_rate(self, committed: Round) -> dict[str, str]:
        """A common step has the lead's learning rate, so only that one can do harm."""
        lead, notes = committed.lead, committed.notes
        others = [
            note
            for note in notes.values()
            if note is not lead
            and note.rate
            and note.samples
            # Without an earlier rate to go by, only equal schedules can be compared.
            and (self._rate or note.steps == lead.steps)
        ]
        if lead.left_out or not others:
            return {}
        usual = max(self._rate, statistics.median_high(note.rate for note in others))
        if lead.rate <= _FACTOR * usual:
            return {}
        name = next(name for name, note in notes.items() if note is lead)
        return {name: f"its learning rate is {lead.rate / usual:.0f} times the others'"}


def _sizes(committed: Round) -> dict[str, _Size]:
    notes = committed.notes.items()
    return {name: _Size.of(note) for name, note in notes if note.samples and note.norm}
