"""Seeing one round through, whatever becomes of steps and agents on the way."""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

from zwerm._connection import Message
from zwerm._training.link import Link
from zwerm._training.rounds import Note, Round
from zwerm._training.trays import hint_for_mismatch
from zwerm.control import error_of
from zwerm.errors import AgentUnavailable, Timeout

PATIENCE = 600.0
"""With no timeout, this long without progress is an error."""

_LOOK_EVERY = 0.05
_GRACE = 1.0
_WARN_AFTER = 30.0

Stop = Callable[[Message, Message], bool]
"""Says from a step's status and the agent's news whether to stop waiting."""


class Ending(Enum):
    """How a step ended, if not with a round."""

    SKIPPED = auto()
    """It was cancelled, or no member had anything to add."""
    BEHIND = auto()
    DRIFTED = auto()


def conclude(link: Link) -> Round | Ending | None:
    """Deals with the step that has ended. ``None`` means that another may do better."""
    assert link.step is not None
    outcome, link.step = link.step["outcome"], None
    if outcome["kind"] == "done":
        return Round.of(outcome)
    kind = outcome.get("fault", outcome)["kind"]
    link.was_empty = kind == "zero_weights"
    if kind == "mismatch":
        hint = hint_for_mismatch(outcome["fault"]["text"]) or outcome.get("hint")
        raise error_of({**outcome, "hint": hint})
    if kind == "outcome_unknown":
        link.doubt()
    endings = {
        "cancelled": Ending.SKIPPED,
        "zero_weights": Ending.SKIPPED,
        "behind": Ending.BEHIND,
        "drifted": Ending.DRIFTED,
    }
    return endings.get(kind)


def is_stranded(step: Message) -> bool:
    """Whether it waits for members that nobody can name."""
    return step["stage"] == "looking_for_group" and not step["waiting_for"]


class Outage:
    """Outlasts an agent that is down for a while."""

    def __init__(self) -> None:
        self.error: AgentUnavailable | None = None
        self._since = 0.0
        self._warned = False

    def note(self, error: AgentUnavailable) -> None:
        if self.error is None:
            self._since = time.monotonic()
        self.error = error
        if self.seconds() > 5 and not self._warned:
            self._warned = True
            warnings.warn(
                f"waiting for an agent: {error}", RuntimeWarning, stacklevel=2
            )
        time.sleep(_LOOK_EVERY)

    def seconds(self) -> float:
        return 0.0 if self.error is None else time.monotonic() - self._since


class Exchange:
    """The tensors are in the trays, and stay as they are until it has ended."""

    def __init__(
        self, link: Link, note: Note, timeout: float | None, stop: Stop | None = None
    ) -> None:
        self._stop = stop
        self._link, self._note = link, note
        self._weight, self._gather = note.samples, note.encode()
        self._timeout = timeout
        self._began = time.monotonic()
        self._outage = Outage()
        self._has_warned = False
        self._is_awaited = False
        """The wait has a known end, however long it takes."""
        self.news: Message = {}
        """The agent's, if it is still waiting."""

    def pursue(self) -> Round | Ending | None:
        """Returns within moments, with ``None`` if it must be called again."""
        self.news = {}
        try:
            ending = self._advance()
            self._outage.error = None
        except AgentUnavailable as error:
            self._outage.note(error)
            ending = None
        if ending is None:
            self._check_time()
        return ending

    def give_up(self) -> None:
        if self._link.step:
            self._link.doubt()

    def _advance(self) -> Round | Ending | None:
        link = self._link
        if link.step is None:
            link.begin(self._weight, self._gather, self._time_left())
        elif not link.step["loaded"]:
            link.hand_over(self._weight, self._gather, self._time_left())
        step = link.wait(_LOOK_EVERY)
        if not (outcome := step["outcome"]):
            self.news = news = link.tell("look")
            # Another side of a split comes back, a joiner has a limit of its own, and
            # a member that has finished waits for as long as the others train.
            self._is_awaited = bool(
                step["wait"]["kind"] == "quorum"
                or news["followers"]
                or (self._stop and step["waiting_for"])
            )
            self._warn_if_stranded(step)
            if self._stop and self._stop(step, news) and link.cancel():
                link.abandon()
                link.was_empty = False
                return Ending.SKIPPED
            return None
        ending = conclude(link)
        fault = outcome.get("fault", {})
        if fault.get("kind") == "not_finite" and fault["member"] == link.member.name:
            self._weight = 0
            self._gather = replace(self._note, samples=0, not_finite=True).encode()
        is_patient = self._timeout is not None or self._is_awaited or not step["loaded"]
        if outcome["kind"] == "timed_out" and not is_patient:
            raise error_of(outcome)
        return ending

    def _time_left(self) -> float | None:
        if self._timeout is None:
            return None
        return max(0.0, self._began + self._timeout - time.monotonic())

    def _warn_if_stranded(self, step: Message) -> None:
        """Of a wait that may be for ever."""
        wait = step["wait"]
        is_long = is_stranded(step) or wait["kind"] == "quorum" or self._stop
        if is_long and wait["seconds"] > _WARN_AFTER and not self._has_warned:
            self._has_warned = True
            text = (
                f"{step['member']} is waiting in run {step['run']!r} for {wait['text']}"
            )
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    def _check_time(self) -> None:
        link, timeout = self._link, self._timeout
        overdue = -1.0 if timeout is None else time.monotonic() - self._began - timeout
        if self._outage.error and (
            overdue >= 0 or (timeout is None and self._outage.seconds() > PATIENCE)
        ):
            self.give_up()
            raise self._outage.error
        if overdue < 0:
            return
        wait = (link.step or {}).get("wait") or {"text": "a group"}
        try:
            in_time = link.step is None or link.cancel()
        except AgentUnavailable:
            in_time = False
        if in_time:
            link.abandon()
        elif overdue < _GRACE:
            return
        self.give_up()
        name, awaited = link.member.name, wait["text"]
        raise Timeout(f"{name} timed out after {timeout:g}s, waiting for {awaited}")
