"""The rank that speaks for a member: it decides what each step leads to."""

import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from zwerm._connection import AgentGone, Message
from zwerm._member import RESTART_LIMIT
from zwerm._training import snapshot
from zwerm._training.checkpoints import Checkpoints
from zwerm._training.exchange import Ending, Outage, conclude
from zwerm._training.link import Link
from zwerm._training.pace import Pace
from zwerm.errors import AgentUnavailable, Error

_REST = 10.0
"""Between rounds, an agent that did not answer is left alone for this long."""


@dataclass(frozen=True)
class Turn:
    is_due: bool = False
    is_forced: bool = False
    wanted: bool = False
    """A joiner waits for a snapshot."""
    ending: Ending | None = None
    """The member must catch up first."""
    checkpoint: bool = False
    """One is due."""


class Reporter:
    """Tells the agent of each step, for the console's curves."""

    def __init__(self) -> None:
        self._reported = time.monotonic()
        self._rest_until = 0.0

    def is_resting(self) -> bool:
        return time.monotonic() < self._rest_until

    def report(
        self,
        send: Callable[..., Message],
        samples: float,
        loss: float | None,
    ) -> Message:
        """The news is empty without an agent, which local steps do not need."""
        if self.is_resting():
            return {}
        now = time.monotonic()
        seconds = now - self._reported
        self._reported = now if samples else self._reported
        try:
            return send(samples=samples, seconds=seconds, loss=loss)
        except AgentGone:
            return {}
        except AgentUnavailable:
            self._rest_until = now + _REST
            return {}


class Speaker:
    def __init__(
        self, link: Link, pace: Pace, checkpoints: Checkpoints, min_members: int
    ) -> None:
        self.checkpoints = checkpoints
        self.link = link
        self.pace = pace
        self._members = self._min_members = min_members
        self._reporter = Reporter()
        self.former_run = (0, False)
        """Before its first round: how far the run had come, and whether it ended."""
        self.start: Any = None
        """The snapshot of the state that its first step must start from."""

    def is_level(self) -> bool:
        """Whether it holds the leading state, by what all agents know now."""
        return bool(self.link.tell("look", fresh=True)["footing"] == "level")

    def look(self, deed: str = "look", fresh: bool = False) -> Message:
        """The agent's news. It outlasts the agent's restart."""
        outage = Outage()
        while True:
            try:
                return self.link.tell(deed, fresh=fresh)
            except AgentUnavailable as error:
                if outage.seconds() > RESTART_LIMIT:
                    raise
                outage.note(error)

    def turn(self, samples: float, loss: float | None, usable: bool) -> Turn:
        link, pace = self.link, self.pace
        pace.count(samples, usable)
        news = self.report(samples, loss)
        if not link.lineage.round and "reached" in news:
            self.former_run = news["reached"]
        self._members = max(self._min_members, news.get("members", 0))
        step = link.step or {}
        ending = conclude(link) if step.get("outcome") else None
        if ending is Ending.SKIPPED:
            pace.restart(keep=True)
            return Turn(wanted=news.get("wanted", False))
        if ending is Ending.BEHIND:
            return Turn(ending=ending)
        if link.step is None and news.get("footing") == "behind":
            return Turn(ending=Ending.BEHIND)
        is_forced = news.get("requested", False)
        is_awaited = pace.hurries and step.get("stage") == "awaiting_trigger"
        is_due = is_forced or is_awaited or pace.is_due(self._members)
        drift = Ending.DRIFTED if ending is Ending.DRIFTED else None
        checkpoint = not drift and self.checkpoints.is_due(news)
        return Turn(is_due, is_forced, news.get("wanted", False), drift, checkpoint)

    def report(self, samples: float, loss: float | None) -> Message:
        link = self.link

        def send(**fields: Any) -> Message:
            if link.step:
                link.ask_step("status")
            return link.tell("report", **fields)

        return self._reporter.report(send, samples, loss)

    def resume(self) -> None:
        """If the next step ends the period, its group is found while it is computed."""
        link, pace = self.link, self.pace
        is_near = pace.hurries or pace.is_due(self._members, steps_ahead=1)
        is_free = link.step is None and not link.member.closed
        if is_near and is_free and not self._reporter.is_resting():
            with suppress(AgentUnavailable):
                link.begin()
        pace.resume()

    def offer(self, state: Any, is_start: bool) -> None:
        """If no snapshot can be made, that is the joiner's error alone."""
        state["zwerm"]["declared"] = self.link.lineage.digest
        try:
            fd = snapshot.write(state)
        except (Error, OSError, MemoryError) as error:
            text = f"{self.link.member.name} cannot give its state: {error}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
            fd = snapshot.write({"error": text})
        try:
            self.offer_file(fd, is_start)
        finally:
            os.close(fd)

    def offer_file(self, fd: int, is_start: bool) -> None:
        if is_start:
            self.start = snapshot.read(fd)
        with suppress(AgentUnavailable):
            self.link.tell("offer", fds=[fd])
