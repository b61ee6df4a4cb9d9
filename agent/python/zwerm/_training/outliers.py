"""Detects contributions that would spoil a round, from the round's metadata.

A contribution is an outlier if its norm is far above both the other members' and those
of the last rounds. Comparing only with the others would blame a member whose peer had
an easy batch. Comparing only with the last rounds would blame all members when the
learning rate rises.

Start at ``OutlierDetector.outliers``.
"""

import math
import statistics
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from zwerm._training.rounds import Round, RoundMetadata
from zwerm._training.session import TrainingSession
from zwerm.errors import AgentUnavailable

_OUTLIER_FACTOR = 10.0
"""A norm or learning rate above this multiple of the expected one is an outlier."""

_ENOUGH_SAMPLES = 32
"""Norms from fewer samples are noisy, so the factor is raised for them."""

_HISTORY_SAMPLES = 512
_MIN_HISTORY_ROUNDS = 2
_MAX_HISTORY_ROUNDS = 256
"""The history covers ``_HISTORY_SAMPLES``, within this range of rounds."""

NOT_FINITE = "it is not finite"


def report_left_out(
    session: TrainingSession, run: str, round_number: int, member: str, reason: str
) -> None:
    """Warns of a dropped contribution. If it is this member's, tells the agent too."""
    what = f"the contribution of {member} to round {round_number}"
    text = f"{what} of run {run!r} was left out: {reason}"
    warnings.warn(text, RuntimeWarning, stacklevel=2)
    if member == session.member.name:
        with suppress(AgentUnavailable):
            session.send("left_out", text=f"{what} was left out: {reason}")


class _Contribution(NamedTuple):
    """The size of one member's contribution to a round."""

    norm: float
    steps: int
    batch: float
    """The mean samples of a step."""

    samples: float
    """The samples behind the norm. In the history, those of the whole round."""

    @classmethod
    def of(cls, meta: RoundMetadata) -> "_Contribution":
        steps = max(1, meta.batches)
        return cls(meta.norm, steps, meta.samples / steps, meta.samples)


class OutlierDetector:
    """Judges each round. Its state is shared, so all members reach the same verdict.

    With ``averages``, a contribution is the mean of its steps' gradients. Otherwise it
    is the sum of their changes to the parameters.
    """

    def __init__(self, averages: bool) -> None:
        self._averages = averages
        self._history: list[_Contribution] = []
        """The largest contribution of each of the last rounds that counted."""
        self._rate = 0.0
        """The learning rate of the last common step."""

    def outliers(self, committed: Round) -> dict[str, str]:
        """Returns the members whose contributions are outliers, with reasons."""
        contributions = _contributions(committed)
        found = {}
        for name, contribution in contributions.items():
            others = [other for peer, other in contributions.items() if peer != name]
            if others and (excess := self._excess(contribution, others)):
                what = "gradient" if self._averages else "change"
                found[name] = f"its {what} is {excess:.0f} times the expected size"
        return self._learning_rate_outlier(committed) | found

    def record(self, committed: Round) -> None:
        """Adds a round that counted to the history."""
        self._rate = committed.reference.rate
        history = self._history
        if contributions := _contributions(committed):
            history.append(
                max(contributions.values())._replace(samples=committed.samples)
            )
        covered = sum(contribution.samples for contribution in history[1:])
        while len(history) > _MIN_HISTORY_ROUNDS and (
            covered >= _HISTORY_SAMPLES or len(history) > _MAX_HISTORY_ROUNDS
        ):
            del history[0]
            covered -= history[0].samples

    def save(self) -> dict[str, Any]:
        return {
            "history": [list(contribution) for contribution in self._history],
            "rate": self._rate,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._history = [
            _Contribution(*contribution) for contribution in saved.get("history", ())
        ]
        self._rate = saved.get("rate", 0.0)

    def _excess(
        self, contribution: _Contribution, others: list[_Contribution]
    ) -> float | None:
        """Returns the ratio of the norm to the expected norm, if that is too high.

        The expected norm is the larger of the other members' median and the history's
        maximum.
        """
        expected = statistics.median_high(
            self._expected_norm(contribution, basis) for basis in others
        )
        if contribution.norm <= _OUTLIER_FACTOR * expected:
            return None
        expected = max(
            [
                expected,
                *(self._expected_norm(contribution, basis) for basis in self._history),
            ]
        )
        evidence = sum(each.samples for each in (*others, *self._history))
        factor = _OUTLIER_FACTOR * math.sqrt(max(1.0, _ENOUGH_SAMPLES / evidence))
        return (
            contribution.norm / expected
            if contribution.norm > factor * expected
            else None
        )

    def _expected_norm(
        self, contribution: _Contribution, basis: _Contribution
    ) -> float:
        """Scales the norm of ``basis`` to the steps and batches of ``contribution``."""
        # Small batches are noisier, and a loss that is a sum grows with large ones.
        for_batch = math.sqrt(
            max(contribution.batch / basis.batch, basis.batch / contribution.batch)
        )
        more_steps = contribution.steps / basis.steps
        if self._averages:
            return basis.norm * for_batch * math.sqrt(max(1.0, 1 / more_steps))
        # At the start, warm-up and momentum make each step longer than the last.
        return (
            basis.norm
            * for_batch
            * math.pow(max(1.0, more_steps), 1 if self._history else 2)
        )

    def _learning_rate_outlier(self, committed: Round) -> dict[str, str]:
        """Checks the reference member's learning rate, which all would step with."""
        reference = committed.reference
        metadata = committed.metadata
        others = [
            meta
            for meta in metadata.values()
            if meta is not reference
            and meta.rate
            and meta.samples
            # Without an earlier rate to go by, only equal schedules can be compared.
            and (self._rate or meta.steps == reference.steps)
        ]
        if reference.left_out or not others:
            return {}
        usual = max(self._rate, statistics.median_high(meta.rate for meta in others))
        if reference.rate <= _OUTLIER_FACTOR * usual:
            return {}
        name = next(name for name, meta in metadata.items() if meta is reference)
        return {
            name: f"its learning rate is {reference.rate / usual:.0f} times the others'"
        }


def _contributions(committed: Round) -> dict[str, _Contribution]:
    metadata = committed.metadata.items()
    return {
        name: _Contribution.of(meta)
        for name, meta in metadata
        if meta.samples and meta.norm
    }
