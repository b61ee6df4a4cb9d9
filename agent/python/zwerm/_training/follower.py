"""Catching up: loading a snapshot, and keeping the rounds that pass meanwhile.

The joiner takes part in those rounds at weight 0. Replayed on the snapshot, they bring
it level, so the others need not stop while it loads.
"""

import os
import time
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from zwerm import _room
from zwerm._connection import Message
from zwerm._training import snapshot
from zwerm._training.digest import digest
from zwerm._training.exchange import PATIENCE, Outage, conclude
from zwerm._training.link import Link
from zwerm._training.rounds import Note, Round
from zwerm.errors import AgentUnavailable, Error, Timeout

_LOOK_EVERY = 0.01
_QUICK_LOAD = 0.25
"""The others wait this long for a joiner before it follows their rounds."""

_MAX_ROUNDS = 4096
_MAX_DAMAGED = 3


@dataclass
class Load:
    state: Any
    """``None`` if nobody turned out to be ahead."""

    fd: int | None
    rounds: list[tuple[Round, list[Tensor]]]
    """Those that came after it, each with its mean."""


def _shared(said: dict[str, Any]) -> list[Tensor]:
    return [*said["shared"], *said.get("buffers", {}).values()]


class Follower:
    """Without ``replays``, it takes part in no round, and the others wait for it."""

    def __init__(self, link: Link, timeout: float | None, replays: bool) -> None:
        self._link, self._replays = link, replays
        self._limit = PATIENCE if timeout is None else timeout
        self._began = self._progressed = time.monotonic()
        self._loading: Message = {}
        self._furthest = 0
        self._outage = Outage()
        self._damaged = 0
        self._is_informed = self._is_over = False
        self._mean_bytes = sum(mean.nbytes for mean in link.trays.means)
        self.load = Load(None, None, [])
        link.declare(replace(link.lineage, follows=True))

    def pursue(self) -> bool:
        """Returns within moments, and says whether ``load`` is complete."""
        try:
            if not self._is_over:
                self._fetch()
            if self._is_over and self._link.step is None and self._is_sound():
                return True
            self._follow()
            self._outage.error = None
        except AgentUnavailable as error:
            self._outage.note(error)
        if time.monotonic() - self._progressed > self._limit:
            raise self._outage.error or self._timeout()
        return False

    def close(self) -> None:
        if self.load.fd is not None:
            os.close(self.load.fd)
        self.load.fd = self.load.state = None

    def _fetch(self) -> None:
        if not self._is_informed:
            # Agents are slow to announce ordinary rounds, so this one may not know yet
            # that the others have had the latest.
            self._link.tell("look", fresh=True)
            self._is_informed = True
        passed: list[int] = []
        news = self._link.tell("fetch", passed=passed)
        self._loading = news["loading"] or {}
        if passed or self._loading.get("bytes", 0) > self._furthest:
            self._furthest = self._loading.get("bytes", 0)
            self._progressed = time.monotonic()
        if passed:
            self.load.fd = passed[0]
            self.load.state = snapshot.read(passed[0])
            if "error" in self.load.state:
                raise Error(self.load.state["error"])
        in_vain = news["footing"] == "level" and self._loading.get("total") is None
        self._is_over = bool(passed) or in_vain

    def _follow(self) -> None:
        link, rounds = self._link, self.load.rounds
        if link.step is None:
            is_quick = time.monotonic() - self._began < _QUICK_LOAD
            if is_quick or not self._replays or not self._has_room():
                time.sleep(_LOOK_EVERY)
                return
            link.begin(0, Note(follows=True).encode())
        step = link.wait(_LOOK_EVERY)
        if (
            self._is_over
            and not step["outcome"]
            and step["stage"] == "looking_for_group"
        ):
            link.cancel()
        if step["outcome"] and isinstance(ending := conclude(link), Round):
            rounds.append((ending, [mean.clone() for mean in link.trays.means]))

    def _has_room(self) -> bool:
        """For one more mean. Otherwise the others wait.

        Means take a quarter of what the snapshot and its restored copy will leave.
        """
        count, total = len(self.load.rounds), self._loading.get("total") or 0
        awaited = 2 * total - self._loading.get("bytes", 0)
        awaited += self._link.trays.bytes_to_come()
        spare = _room.free() + count * self._mean_bytes - awaited
        return count < _MAX_ROUNDS and (count + 1) * self._mean_bytes <= spare // 4

    def _is_sound(self) -> bool:
        """If the snapshot is of no use, another is fetched."""
        load = self.load
        if load.state is None:
            load.rounds.clear()
            return True
        said = load.state["zwerm"]
        load.rounds[:] = [
            kept for kept in load.rounds if kept[0].number > said["round"]
        ]
        bases = [said["attempt"], *(kept.attempt for kept, _ in load.rounds)]
        pairs = zip(load.rounds, bases, strict=False)
        gaps = [
            i for i, ((kept, _), base) in enumerate(pairs) if kept.lead.base != base
        ]
        if gaps:
            del load.rounds[: gaps[-1]]
        elif digest(_shared(said)) == said["digest"]:
            return True
        elif (damaged := self._damaged + 1) < _MAX_DAMAGED:
            self._damaged = damaged
        else:
            raise Error("the state that the peers give does not match its digest")
        self.close()
        self._is_over = False
        return False

    def _timeout(self) -> Timeout:
        donors = " or ".join(self._loading.get("from", [])) or "any member"
        awaited = "a round to end" if self._is_over else f"the state from {donors}"
        trouble = self._loading.get("trouble")
        return Timeout(
            f"{self._link.member.name} could not catch up: it waited {self._limit:g}s "
            f"for {awaited}" + (f"; {trouble}" if trouble else ""),
            "a member gives its state only within its optimizer's step()",
        )
