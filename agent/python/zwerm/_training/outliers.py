"""Detects contributions that would spoil a round, from the round's metadata.

A contribution is an outlier if its norm is far above both the other members' and those
of the last rounds. Comparing only with the others would blame a member whose peer had
an easy batch. Comparing only with the last rounds would blame all members when the
learning rate rises.

All members step with the hyperparameters of the round's *reference member*, the one
that has taken the most steps (see ``Round.reference``). So its learning rate is checked
too.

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

_GROWTH_EXPONENT = 1
"""A change to the parameters may grow in proportion to its number of steps."""

_FIRST_ROUND_GROWTH_EXPONENT = 2
"""At the start, warm-up and momentum make each step longer than the last."""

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

    With ``averages_gradients``, a contribution is the mean of its steps' gradients.
    Otherwise it is the sum of their changes to the parameters.
    """

    def __init__(self, averages_gradients: bool) -> None:
        self._averages_gradients = averages_gradients
        self._history: list[_Contribution] = []
        """The largest contribution of each of the last rounds that counted."""
        self._last_rate = 0.0
        """The learning rate of the last common step."""

    def outliers(self, committed: Round) -> dict[str, str]:
        """Returns the members whose contributions are outliers, with reasons."""
        contributions = _contributions(committed)
        found = {}
        for name, contribution in contributions.items():
            others = [other for peer, other in contributions.items() if peer != name]
            if others and (excess := self._excess_ratio(contribution, others)):
                what = "gradient" if self._averages_gradients else "change"
                found[name] = f"its {what} is {excess:.0f} times the expected size"
        return self._learning_rate_outlier(committed) | found

    def record(self, committed: Round) -> None:
        """Adds a round that counted to the history."""
        self._last_rate = committed.reference.rate
        if contributions := _contributions(committed):
            largest = max(contributions.values())
            self._history.append(largest._replace(samples=committed.samples))
        self._trim_history()

    def save(self) -> dict[str, Any]:
        return {
            "history": [list(contribution) for contribution in self._history],
            "rate": self._last_rate,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._history = [
            _Contribution(*contribution) for contribution in saved.get("history", ())
        ]
        self._last_rate = saved.get("rate", 0.0)

    def _trim_history(self) -> None:
        """Drops the oldest rounds that the history can do without."""
        history = self._history
        samples_without_oldest = sum(each.samples for each in history[1:])
        while len(history) > _MIN_HISTORY_ROUNDS:
            is_oldest_spare = samples_without_oldest >= _HISTORY_SAMPLES
            is_too_long = len(history) > _MAX_HISTORY_ROUNDS
            if not (is_oldest_spare or is_too_long):
                break
            del history[0]
            samples_without_oldest -= history[0].samples

    def _excess_ratio(
        self, contribution: _Contribution, others: list[_Contribution]
    ) -> float | None:
        """Returns the ratio of the norm to the expected norm, if that is too high.

        The expected norm is the larger of the other members' median and the history's
        maximum.
        """
        by_others = statistics.median_high(
            self._expected_norm(contribution, basis) for basis in others
        )
        if contribution.norm <= _OUTLIER_FACTOR * by_others:
            return None
        by_history = [
            self._expected_norm(contribution, basis) for basis in self._history
        ]
        expected = max([by_others, *by_history])
        compared_samples = sum(each.samples for each in (*others, *self._history))
        noise_allowance = math.sqrt(max(1.0, _ENOUGH_SAMPLES / compared_samples))
        limit = _OUTLIER_FACTOR * noise_allowance * expected
        return contribution.norm / expected if contribution.norm > limit else None

    def _expected_norm(
        self, contribution: _Contribution, basis: _Contribution
    ) -> float:
        """Scales the norm of ``basis`` to the steps and batches of ``contribution``.

        It scales only up, which gives ``contribution`` the benefit of the doubt.
        """
        # Small batches are noisier, and a loss that is a sum grows with large ones.
        batch_factor = math.sqrt(
            max(contribution.batch / basis.batch, basis.batch / contribution.batch)
        )
        steps_ratio = contribution.steps / basis.steps
        if self._averages_gradients:
            # The noise in a mean of n gradients is proportional to 1 / sqrt(n).
            steps_factor = math.sqrt(max(1.0, 1 / steps_ratio))
        else:
            exponent = (
                _GROWTH_EXPONENT if self._history else _FIRST_ROUND_GROWTH_EXPONENT
            )
            steps_factor = math.pow(max(1.0, steps_ratio), exponent)
        return basis.norm * batch_factor * steps_factor

    def _learning_rate_outlier(self, committed: Round) -> dict[str, str]:
        """Checks the reference member's learning rate, which all would step with."""
        reference = committed.reference
        metadata = committed.metadata
        others = [
            meta
            for meta in metadata.values()
            if meta is not reference and meta.rate and meta.samples
        ]
        if not self._last_rate:
            # Without an earlier rate to go by, only equal schedules can be compared.
            others = [meta for meta in others if meta.steps == reference.steps]
        if reference.left_out or not others:
            return {}
        usual = max(
            self._last_rate, statistics.median_high(meta.rate for meta in others)
        )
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
