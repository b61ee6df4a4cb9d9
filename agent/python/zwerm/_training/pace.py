"""When this member's next round is due. It needs no word from the others."""

import math
import statistics
import time
from collections import deque
from typing import Any

from zwerm._training.options import Cadence
from zwerm._training.rounds import Note, Round


class Pace:
    def __init__(self, cadence: Cadence) -> None:
        self._cadence = cadence
        self.samples = 0.0
        """Computed since the last round that counted. It is this member's weight."""
        self.batches = 0
        """The steps that those samples came from."""
        self.steps = 0
        """Since the last round, or the last that was skipped."""
        self.lifetime_steps = 0
        self.batch = 0.0
        self.hurries = False
        """It joined in mid-period, and has its round as soon as the others do."""
        self._tried = 0.0
        self._quota: float | None = None
        self._period = cadence.seconds
        self._began: float | None = None
        self._computing_since: float | None = None
        self._durations: deque[float] = deque(maxlen=5)

    @property
    def step_seconds(self) -> float | None:
        return statistics.median(self._durations) if self._durations else None

    def count(self, samples: float, usable: bool) -> None:
        now = time.monotonic()
        if self._computing_since is not None:
            self._durations.append(now - self._computing_since)
        self._began = now if self._began is None else self._began
        self.steps += 1
        self.lifetime_steps += 1
        self.batch = samples
        self._tried += samples
        self.samples += samples if usable else 0
        self.batches += usable

    def resume(self) -> None:
        """The trainer computes again from now."""
        self._computing_since = time.monotonic()

    def is_due(self, members: int, steps_ahead: int = 0) -> bool:
        """A period ends before a step that would overrun it, so none keeps the others
        waiting."""
        cadence = self._cadence
        if cadence.steps is not None:
            return self.steps + steps_ahead >= cadence.steps
        if cadence.samples is not None:
            quota = cadence.samples / members if self._quota is None else self._quota
            return self._tried + steps_ahead * self.batch >= quota
        elapsed = 0.0 if self._began is None else time.monotonic() - self._began
        ahead = (steps_ahead + 1) * (self.step_seconds or 0.0)
        return elapsed + ahead > (self._period or 0.0)

    def restart(self, keep: bool) -> None:
        """With ``keep``, what has been computed goes into the next round."""
        self.steps, self._began = 0, time.monotonic()
        if not keep:
            self.samples, self.batches = 0.0, 0
        self._tried = self.samples

    def rejoin(self, round_number: int) -> None:
        """It has loaded the state, and what it had computed is gone."""
        self.restart(keep=False)
        self.hurries, self._quota = round_number > 0, None
        self._began = self._computing_since = None

    def save(self, has_own_progress: bool) -> dict[str, Any]:
        period = [self.steps, self.samples] if has_own_progress else [0, 0.0]
        return {"steps": self.lifetime_steps, "period": period, "hurries": self.hurries}

    def restore(self, saved: dict[str, Any]) -> None:
        self.lifetime_steps = saved.get("steps", self.lifetime_steps)
        self.steps, self.samples = saved.get("period", (self.steps, self.samples))
        self.batches = self.steps if self.samples else 0
        self._tried, self._began = self.samples, None
        if "period" in saved:
            # It knows its place in the period, even if it had a peer's state first.
            self.hurries = saved.get("hurries", False)

    def plan(self, last: Round, name: str, counted: bool) -> None:
        """Starts the next period by what the last round told of the others."""
        self.restart(keep=not counted)
        self.hurries = False
        notes = last.notes
        if self._cadence.seconds is not None:
            slowest = max(note.seconds or 0.0 for note in notes.values())
            self._period = max(self._cadence.seconds, slowest)
        if self._cadence.samples is not None and name in notes:
            wanted = self._cadence.samples if counted else last.lacks
            steps = allot(wanted, list(notes.values()))[list(notes).index(name)]
            self._quota = self.samples + steps * notes[name].batch


def allot(samples: float, notes: list[Note]) -> list[int]:
    """Each member's steps, at least one, so as to reach ``samples`` soonest."""
    known = all(note.seconds for note in notes)
    seconds = [(note.seconds or 1.0) if known else 1.0 for note in notes]

    def steps(by: float) -> list[int]:
        return [max(1, math.floor(by / each)) for each in seconds]

    def total(by: float) -> float:
        return sum(n * note.batch for n, note in zip(steps(by), notes, strict=True))

    largest = max(note.batch for note in notes)
    early, late = 0.0, max(seconds) * (samples / largest + 1) if largest else 0.0
    for _ in range(60):
        middle = (early + late) / 2
        early, late = (early, middle) if total(middle) >= samples else (middle, late)
    return steps(late)
