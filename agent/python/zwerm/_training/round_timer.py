"""Decides when this member's next round is due, without asking the other members.

Each step calls ``RoundTimer.count_step`` and ``is_due``. Each round ends with
``plan_next_period``.
"""

import math
import statistics
import time
from collections import deque
from typing import Any

from zwerm._training.options import Cadence
from zwerm._training.rounds import Round, RoundMetadata


class RoundTimer:
    """Counts the steps, samples and time of a period, from one round to the next."""

    def __init__(self, cadence: Cadence) -> None:
        self._cadence = cadence
        self.samples = 0.0
        """The samples since the last round that counted: the member's weight."""
        self.batches = 0
        """The steps that those samples came from."""
        self.steps = 0
        """The steps since the last round, whether it counted or was skipped."""
        self.lifetime_steps = 0
        """All the steps that the member has ever taken."""
        self.batch = 0.0
        """The samples of the latest step."""
        self.joined_mid_period = False
        """If true, the member has its next round as soon as the others do."""
        self._samples_seen = 0.0
        """Like ``samples``, but including steps whose gradients were unusable."""
        self._sample_quota: float | None = None
        """This member's part of the target batch size."""
        self._period_seconds = cadence.seconds
        """A timed period's seconds: at least one step of the slowest member."""
        self._period_began: float | None = None
        """When the current period began."""
        self._computing_since: float | None = None
        self._step_durations: deque[float] = deque(maxlen=5)

    @property
    def step_seconds(self) -> float | None:
        """The median compute time of the last few steps."""
        return statistics.median(self._step_durations) if self._step_durations else None

    def count_step(self, samples: float, usable: bool) -> None:
        now = time.monotonic()
        if self._computing_since is not None:
            self._step_durations.append(now - self._computing_since)
        self._period_began = now if self._period_began is None else self._period_began
        self.steps += 1
        self.lifetime_steps += 1
        self.batch = samples
        self._samples_seen += samples
        self.samples += samples if usable else 0
        self.batches += usable

    def mark_compute_start(self) -> None:
        """Records that the script starts computing its next step now."""
        self._computing_since = time.monotonic()

    def is_due(self, members: int, steps_ahead: int = 0) -> bool:
        """Returns whether a round is due now, or after ``steps_ahead`` more steps.

        A timed period ends before a step that would overrun it, so that no member keeps
        the others waiting.
        """
        cadence = self._cadence
        if cadence.steps is not None:
            return self.steps + steps_ahead >= cadence.steps
        if cadence.samples is not None:
            quota = (
                cadence.samples / members
                if self._sample_quota is None
                else self._sample_quota
            )
            return self._samples_seen + steps_ahead * self.batch >= quota
        elapsed = (
            0.0 if self._period_began is None else time.monotonic() - self._period_began
        )
        ahead = (steps_ahead + 1) * (self.step_seconds or 0.0)
        return elapsed + ahead > (self._period_seconds or 0.0)

    def restart(self, keep: bool) -> None:
        """Starts a new period. With ``keep``, the work so far counts for its round."""
        self.steps = 0
        self._period_began = time.monotonic()
        if not keep:
            self.samples = 0.0
            self.batches = 0
        self._samples_seen = self.samples

    def reset_after_catch_up(self, round_number: int) -> None:
        """Starts over after the member has loaded a state, which drops its work."""
        self.restart(keep=False)
        self.joined_mid_period = round_number > 0
        self._sample_quota = None
        self._period_began = None
        self._computing_since = None

    def save(self, with_local: bool) -> dict[str, Any]:
        period = [self.steps, self.samples] if with_local else [0, 0.0]
        return {
            "steps": self.lifetime_steps,
            "period": period,
            "hurries": self.joined_mid_period,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.lifetime_steps = saved.get("steps", self.lifetime_steps)
        self.steps, self.samples = saved.get("period", (self.steps, self.samples))
        self.batches = self.steps if self.samples else 0
        self._samples_seen = self.samples
        self._period_began = None
        if "period" in saved:
            # A checkpoint gives the place in the period, even after a catch-up.
            self.joined_mid_period = saved.get("hurries", False)

    def plan_next_period(self, last: Round, name: str, counted: bool) -> None:
        """Starts the next period, fitted to the members' speeds in the last round."""
        self.restart(keep=not counted)
        self.joined_mid_period = False
        metadata = last.metadata
        if self._cadence.seconds is not None:
            slowest = max(meta.seconds or 0.0 for meta in metadata.values())
            self._period_seconds = max(self._cadence.seconds, slowest)
        if self._cadence.samples is not None and name in metadata:
            wanted = self._cadence.samples if counted else last.missing_samples
            allotted = allot_steps(wanted, list(metadata.values()))
            steps = allotted[list(metadata).index(name)]
            self._sample_quota = self.samples + steps * metadata[name].batch


def allot_steps(samples: float, metadata: list[RoundMetadata]) -> list[int]:
    """Returns each member's steps, at least one, that reach ``samples`` soonest.

    It bisects on the duration, in which each member takes as many steps as it can.
    """
    are_all_timed = all(meta.seconds for meta in metadata)
    seconds = [(meta.seconds or 1.0) if are_all_timed else 1.0 for meta in metadata]

    def steps(duration: float) -> list[int]:
        return [max(1, math.floor(duration / each)) for each in seconds]

    def total(duration: float) -> float:
        return sum(
            n * meta.batch for n, meta in zip(steps(duration), metadata, strict=True)
        )

    largest = max(meta.batch for meta in metadata)
    too_short = 0.0
    long_enough = max(seconds) * (samples / largest + 1) if largest else 0.0
    for _ in range(60):
        middle = (too_short + long_enough) / 2
        if total(middle) >= samples:
            long_enough = middle
        else:
            too_short = middle
    return steps(long_enough)
