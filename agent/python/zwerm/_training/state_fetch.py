"""Downloads a peer's snapshot, and records the rounds that commit meanwhile.

The joiner takes part in those rounds at weight 0. Replaying them on the snapshot brings
it up to date, so the others need not stop during the download.

Start at ``StateFetch.poll``.
"""

import os
import time
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from zwerm import _host_memory
from zwerm._connection import Message
from zwerm._training import snapshot
from zwerm._training.digest import digest
from zwerm._training.exchange import conclude
from zwerm._training.outage import NO_PROGRESS_SECONDS, Outage
from zwerm._training.rounds import Round, RoundMetadata
from zwerm._training.session import TrainingSession
from zwerm.errors import AgentUnavailable, Error, Timeout

_POLL_SECONDS = 0.01
_QUICK_DOWNLOAD_SECONDS = 0.25
"""The others wait this long for a download. Then the joiner takes part at weight 0."""

_MAX_RECORDED_ROUNDS = 4096
_MAX_DAMAGED_SNAPSHOTS = 3


@dataclass
class FetchedState:
    """A downloaded snapshot, with the rounds to replay on it."""

    state: Any
    """The snapshot's tree, or ``None`` if no peer turned out to be ahead."""

    fd: int | None
    """The snapshot's memory file."""
    rounds: list[tuple[Round, list[Tensor]]]
    """The rounds that came after the snapshot, each with its mean."""


def _shared_tensors(zwerm_state: dict[str, Any]) -> list[Tensor]:
    return [*zwerm_state["shared"], *zwerm_state["buffers"].values()]


class StateFetch:
    """One download of the run's state, which the member's first rank polls.

    If ``can_replay`` is false, the member takes part in no round, and the others wait.

    Making one tells the agent that the member is catching up.
    """

    def __init__(
        self, session: TrainingSession, timeout: float | None, can_replay: bool
    ) -> None:
        self._session = session
        self._can_replay = can_replay
        self._stall_limit = NO_PROGRESS_SECONDS if timeout is None else timeout
        self._began = self._last_progress = time.monotonic()
        self._download: Message = {}
        """The agent's last report on the download: the ``bytes`` so far, their
        ``total``, the donors that it may be ``from``, and any ``trouble``."""
        self._most_bytes_downloaded = 0
        self._outage = Outage()
        self._damaged_snapshots = 0
        self._has_fresh_status = False
        self._has_download_ended = False
        self._mean_bytes = sum(mean.nbytes for mean in session.staging.means)
        self.fetched = FetchedState(None, None, [])
        session.declare(replace(session.lineage, follows=True))

    def poll(self) -> bool:
        """Advances the download briefly. Returns whether ``fetched`` is complete."""
        try:
            if not self._has_download_ended:
                self._fetch()
            if (
                self._has_download_ended
                and self._session.step is None
                and self._accept_or_restart()
            ):
                return True
            self._follow_rounds()
            self._outage.error = None
        except AgentUnavailable as error:
            self._outage.record(error)
        if time.monotonic() - self._last_progress > self._stall_limit:
            raise self._outage.error or self._timeout_error()
        return False

    def close(self) -> None:
        if self.fetched.fd is not None:
            os.close(self.fetched.fd)
        self.fetched.fd = None
        self.fetched.state = None

    def _fetch(self) -> None:
        """Asks the agent how far the download is, and reads the snapshot at its end."""
        if not self._has_fresh_status:
            # Agents announce ordinary rounds with a delay, so the local agent may not
            # know of the newest round yet.
            self._session.run_status(fresh=True)
            self._has_fresh_status = True
        received_fds: list[int] = []
        run_status = self._session.send("fetch", received_fds=received_fds)
        self._download = run_status.download
        # The report that comes with the snapshot is empty, which resets the count.
        if received_fds or self._download.get("bytes", 0) > self._most_bytes_downloaded:
            self._most_bytes_downloaded = self._download.get("bytes", 0)
            self._last_progress = time.monotonic()
        if received_fds:
            self.fetched.fd = received_fds[0]
            self.fetched.state = snapshot.read(received_fds[0])
            if "error" in self.fetched.state:
                raise Error(self.fetched.state["error"])
        # No snapshot is needed if the member is up to date before a download begins.
        is_unneeded = run_status.is_current and self._download.get("total") is None
        self._has_download_ended = bool(received_fds) or is_unneeded

    def _follow_rounds(self) -> None:
        """Takes part in the current round at weight 0, and keeps its mean."""
        session = self._session
        rounds = self.fetched.rounds
        if session.step is None:
            is_quick = time.monotonic() - self._began < _QUICK_DOWNLOAD_SECONDS
            if is_quick or not self._can_replay or not self._has_room():
                time.sleep(_POLL_SECONDS)
                return
            session.begin(0, RoundMetadata(follows=True).encode())
        step = session.wait(_POLL_SECONDS)
        if (
            self._has_download_ended
            and not step["outcome"]
            and step["stage"] == "looking_for_group"
        ):
            # The snapshot is here, so there is no need to follow a round that has not
            # begun.
            session.cancel()
        if step["outcome"] and isinstance(ending := conclude(session), Round):
            rounds.append((ending, [mean.clone() for mean in session.staging.means]))

    def _has_room(self) -> bool:
        """Returns whether one more mean fits in memory. If not, the others wait.

        Means may use a quarter of what the snapshot and its restored copy leave free.
        """
        count = len(self.fetched.rounds)
        total = self._download.get("total") or 0
        yet_to_allocate = 2 * total - self._download.get("bytes", 0)
        yet_to_allocate += self._session.staging.unallocated_bytes()
        spare = _host_memory.available() + count * self._mean_bytes - yet_to_allocate
        return (
            count < _MAX_RECORDED_ROUNDS
            and (count + 1) * self._mean_bytes <= spare // 4
        )

    def _accept_or_restart(self) -> bool:
        """Returns whether the snapshot and the rounds are intact and consecutive.

        If not, the snapshot is dropped, so that another is fetched.
        """
        fetched = self.fetched
        if fetched.state is None:
            fetched.rounds.clear()
            return True
        zwerm_state = fetched.state["zwerm"]
        fetched.rounds[:] = [
            (committed, means)
            for committed, means in fetched.rounds
            if committed.number > zwerm_state["round"]
        ]
        # A state is identified by the attempt that produced it. Each round must start
        # from the result of the one before, and the first from the snapshot.
        bases = [
            zwerm_state["attempt"],
            *(committed.attempt for committed, _ in fetched.rounds),
        ]
        pairs = zip(fetched.rounds, bases, strict=False)
        gaps = [
            i
            for i, ((committed, _), base) in enumerate(pairs)
            if committed.reference.base != base
        ]
        if gaps:
            # The rounds from the last gap on may still fit the next snapshot.
            del fetched.rounds[: gaps[-1]]
        elif digest(_shared_tensors(zwerm_state)) == zwerm_state["digest"]:
            return True
        elif (damaged := self._damaged_snapshots + 1) < _MAX_DAMAGED_SNAPSHOTS:
            self._damaged_snapshots = damaged
        else:
            raise Error("the state that the peers give does not match its digest")
        self.close()
        self._has_download_ended = False
        return False

    def _timeout_error(self) -> Timeout:
        donors = " or ".join(self._download.get("from", [])) or "any member"
        awaited = (
            "a round to end" if self._has_download_ended else f"the state from {donors}"
        )
        trouble = self._download.get("trouble")
        name = self._session.member.name
        return Timeout(
            f"{name} could not catch up: it waited {self._stall_limit:g}s "
            f"for {awaited}" + (f"; {trouble}" if trouble else ""),
            "a member gives its state only within its optimizer's step()",
        )
