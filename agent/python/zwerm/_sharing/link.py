"""A sharing member's tie to its agent, and the cues of its steps.

A step counts once its sum is in the tensors, which only the trainer knows. So it keeps
the agent's latest memo, from which the next agent can even out any edge.
"""

import os
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from zwerm._connection import ANSWER_LIMIT, Agent, AgentGone, Connection, Message
from zwerm._keeper import keep_attached
from zwerm._sharing.shelf import Shelf
from zwerm._terms import Terms
from zwerm.control import error_of
from zwerm.errors import AgentUnavailable, Error

_RETRY_PAUSE = 0.05
_HINTS = {
    "not_finite": "its neighbours have gone on without it; restore the tensors",
    "mismatch": "give it the others' model and codec and a rank of its own, "
    "or another run name",
}


class Link:
    def __init__(self, path: str, request: Message, shelf: Shelf) -> None:
        self.shelf = shelf
        self.pid = os.getpid()
        self.closed = False
        self.round = 0
        """The last round that the tensors have had, by the run's count."""
        self.rounds = 0
        """The same, but it also counts rounds in which it had nobody to mix with."""
        self._agent = Agent(path)
        self._request = {
            **request,
            "type": "join",
            "token": secrets.randbits(63),
            "tensors": shelf.specs,
        }
        self._memo: Message | None = None
        self._number = self._taken = 0
        self._act: Message | None = None
        """What to tell the agent next, in a step that it knows of."""
        self._sent: Counter[int] = Counter()
        self._sent_earlier: Counter[int] = Counter()
        self._busy = threading.Lock()
        self._attach()
        keep_attached(self)

    @property
    def sent(self) -> dict[int, int]:
        return dict(sorted((self._sent_earlier + self._sent).items()))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Whatever happens inside, the agent is told whether the sum was taken."""
        with self._busy:
            self._act = None
            try:
                yield
            finally:
                self._end()

    def next_cue(self, terms: Terms) -> Message:
        """Within seconds: ``wait``, ``load`` or ``take``. A step that ended raises."""
        until = terms.restart_deadline()
        with terms.silence_is_timeout():
            while (cue := self._try_for_cue(terms, until)) is None:
                time.sleep(_RETRY_PAUSE)
        self._act, self._memo = {"type": "wait"}, cue.get("memo", self._memo)
        if cue["cue"] == "ended":
            raise self._error(cue["ending"])
        self.rank: int = cue.get("vertex", self.rank)
        return cue

    def loaded(self, cue: Message, chosen: Sequence[int] | None) -> None:
        self._act = {"type": "load", "turn": cue["turn"], "chosen": chosen}

    def taken(self, cue: Message) -> None:
        self._taken, self._sent = cue["turn"], Counter(dict(cue["sent"]))
        self._had(cue["round"])

    def report(self, **fields: Any) -> Message:
        return self._ask({"type": "report", **fields}, ANSWER_LIMIT)

    def has_lost_agent(self) -> bool:
        return self._attachment.has_hung_up()

    def try_to_reattach(self) -> None:
        """A step that is under way sees to that itself."""
        if self.has_lost_agent() and self._busy.acquire(blocking=False):
            try:
                self._reattach()
            finally:
                self._busy.release()

    def close(self) -> None:
        self.closed = True
        self._attachment.detach()
        self._agent.close()

    def _try_for_cue(self, terms: Terms, until: float) -> Message | None:
        try:
            self._reattach()
            if self._act is None:
                self._number += 1
                left = terms.ends and terms.ends - time.monotonic()
                known = {"taken": self._taken, "round": self.rounds}
                self._act = {"type": "begin", "timeout": left, **known}
            return self._ask(self._act, terms.answer_limit())
        except AgentGone:
            if time.monotonic() >= until:
                raise
            return None

    def _ask(self, act: Message, limit: float) -> Message:
        request = self._about_step(act)
        try:
            return self._agent.ask(request, limit)
        except AgentUnavailable:
            raise
        except Error:
            # Between steps, the keeper may have attached anew meanwhile.
            if self.has_lost_agent() or request["member"] != self._id:
                raise AgentGone(f"lost the agent at {self._agent.path}") from None
            raise

    def _about_step(self, act: Message) -> Message:
        return {"type": "share", "member": self._id, "number": self._number, "act": act}

    def _end(self) -> None:
        """It is left where even a frozen agent will find it."""
        if self._act is not None:
            self._act = None
            ending = {"type": "end", "taken": self._taken}
            self._attachment.post(self._about_step(ending))

    def _had(self, number: int) -> None:
        self.round, self.rounds = number, max(self.rounds + 1, number)

    def _error(self, ending: Message) -> Error:
        if ending["kind"] == "not_finite":
            self._had(ending["round"])
        if ending["kind"] not in _HINTS:
            return error_of(ending)
        fault = {**ending, "member": self.name}
        return error_of(
            {"kind": "failed", "fault": fault, "hint": _HINTS[fault["kind"]]}
        )

    def _reattach(self) -> None:
        if self.closed:
            raise Error("this member has been closed")
        if self.has_lost_agent():
            self._agent.close()
            self._act = None
            self._attach()

    def _attach(self) -> None:
        attachment = Connection(self._agent.path)
        known = {"memo": self._memo, "taken": self._taken, "round": self.round}
        request = {**self._request, "resume": self._memo and known}
        reply = attachment.ask(request, fds=[arena.fd for arena in self.shelf.arenas])
        attachment.hold_member()
        self.shelf.find(reply["offsets"], reply["sum_offsets"])
        self.name: str = reply["name"]
        self._id, self.rank = reply["member"], reply["vertex"]
        self._sent_earlier, self._sent = self._sent_earlier + self._sent, Counter()
        self._attachment = attachment
        if self.closed:
            attachment.close()
