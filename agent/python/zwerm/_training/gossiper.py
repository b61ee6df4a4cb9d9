"""One member's way through the rounds of gossip. All ranks call every method."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from zwerm._connection import Message
from zwerm._interrupts import interrupts_deferred
from zwerm._sharing.link import Link
from zwerm._sharing.shelf import Shelf
from zwerm._terms import Terms
from zwerm._training.buffers import MixedBuffers
from zwerm._training.exchange import PATIENCE, Outage
from zwerm._training.modes import Neighbourly, Parts, Take
from zwerm._training.options import Cadence
from zwerm._training.pace import Pace
from zwerm._training.replica import Replica
from zwerm._training.rounds import Note, Round
from zwerm._training.speaker import Reporter
from zwerm._training.trays import layout
from zwerm.errors import AgentUnavailable, Cancelled


class Gossiper:
    """It has the methods that the optimizer uses of a ``Trainee``."""

    def __init__(
        self,
        parts: Parts,
        buffers: MixedBuffers,
        path: str,
        request: Message,
        cadence: Cadence,
        timeout: float | None,
    ) -> None:
        self.replica = Replica(parts, "gossip", Neighbourly(parts), buffers)
        self.callbacks: list[Callable[[int], object]] = []
        self._ranks, self._parameters = parts.ranks, parts.parameters
        self._pace, self._reporter = Pace(cadence), Reporter()
        self._timeout = timeout
        self._members: int = request["min_members"] or 1

        def attach() -> str:
            model = parts.model
            shelf = Shelf(layout(model, model.names, buffers.exchanged(), widens=False))
            shelf.pin_for(parts.parameters)
            self._link = Link(path, {**request, "trains": True}, shelf)
            return self._link.name

        self.name = self._ranks.ask(attach)

    def check_start(self) -> bool:
        """Any weights will do: a joiner takes on a neighbour's in its first round."""
        return True

    def restore(self, saved: Any) -> None:
        with interrupts_deferred():
            self.replica.restore(saved)
        if self._ranks.speaks:
            self._pace.restore(saved.get("zwerm", {}))
            self._link.rounds = max(self._link.rounds, self.replica.round)

    def save_pace(self, into: dict[str, Any], has_own_progress: bool) -> None:
        if self._ranks.speaks:
            into.update(self._pace.save(has_own_progress))

    def note_not_finite(self) -> None:
        """No-op: gossip has no notes in which to tell the others."""

    def report(self, loss: float | None) -> None:
        if self._ranks.speaks:
            self._report(0, loss)

    def close(self) -> None:
        if self._ranks.speaks:
            self._link.close()

    def step(self, samples: float, loss: float | None, take: Take | None) -> None:
        def count() -> bool:
            self._pace.count(samples, take is not None)
            news = self._report(samples, loss)
            self._members = max(1, news.get("members", self._members))
            return news.get("requested") or self._pace.is_due(self._members)

        is_due = self._ranks.ask(count)
        if take:
            with interrupts_deferred():
                take(samples, is_due)
        if is_due:
            self.sync()
        self._pace.resume()

    def sync(self) -> None:
        """A round that an operator cancels is tried again when the next is due."""
        try:
            with ExitStack() as stack:
                if self._ranks.speaks:
                    stack.enter_context(self._link.step())
                self._mix(Terms.within(self._timeout))
        except Cancelled:
            self._pace.restart(keep=True)
            return
        self._pace.restart(keep=False)
        for callback in self.callbacks:
            callback(self.replica.round)

    def _mix(self, terms: Terms) -> None:
        speaks, outage = self._ranks.speaks, Outage()
        next_cue = partial(self._cue, terms, outage)
        while (cue := self._ranks.ask(next_cue))["cue"] != "take":
            if cue["cue"] == "load":
                if speaks:
                    self._link.shelf.pin_for(self._parameters)
                    self.replica.use(self._link.shelf.slot(cue["slot"], cue["held"]))
                self.replica.fill()
                if speaks:
                    self._link.loaded(cue, None)
        used = (edge["member"] for edge in cue["edges"] if edge["state"] == "used")
        notes = dict.fromkeys(sorted([self.name, *used]), Note())
        notes[self.name] = Note(samples=cue["samples"])
        sums = self._link.shelf.sums if speaks and cue["has_sum"] else []
        with interrupts_deferred():
            number = max(self.replica.round + 1, cue["round"])
            self.replica.mix(Round(number, str(number), notes), sums)
            if speaks:
                self._link.taken(cue)

    def _cue(self, terms: Terms, outage: Outage) -> Message:
        """Outlasts an agent that is down or frozen for a while."""
        try:
            cue = self._link.next_cue(terms)
        except AgentUnavailable as error:
            outage.note(error)
            is_over = terms.ends is not None and time.monotonic() >= terms.ends
            if is_over or (terms.ends is None and outage.seconds() > PATIENCE):
                raise
            return {"cue": "wait"}
        outage.error = None
        return {**cue, "memo": None, "samples": self._pace.samples}

    def _report(self, samples: float, loss: float | None) -> Message:
        return self._reporter.report(self._link.report, samples, loss)
