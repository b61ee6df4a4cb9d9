"""A member's last rounds, after its script has finished. All ranks make every call.

It shares what it has computed, and then takes part at weight 0 until a whole group has
nothing left to add. That is the end of the run, and the agents keep its model.
"""

import time
from collections.abc import Callable
from enum import Enum, auto

from zwerm._connection import Message
from zwerm._training.checkpoints import Kind
from zwerm._training.exchange import PATIENCE, is_stranded
from zwerm._training.speaker import Speaker
from zwerm._training.trainee import Trainee
from zwerm.errors import Error, Timeout

_LOOK_EVERY = 0.05
_STRANDED_LIMIT = 15.0
"""After this long, it has its last round without the members that never came."""


class _Next(Enum):
    SHARE = auto()
    FOLLOW = auto()
    END = auto()
    LEAVE = auto()


class Closing:
    """With ``waits``, it stays until all have finished. ``is_blocked`` says whether the
    run has a member that cannot step while this one waits."""

    def __init__(
        self, trainee: Trainee, waits: bool, is_blocked: Callable[[], bool]
    ) -> None:
        self._trainee, self._waits, self._is_blocked = trainee, waits, is_blocked
        self._is_stranded = self._has_followed = self._has_given = False

    def run(self) -> None:
        """Whatever goes wrong, the member has a model, so that is no error."""
        trainee = self._trainee
        try:
            while (move := trainee.ask(self._choose)) in (_Next.SHARE, _Next.FOLLOW):
                trainee.last_round(move is _Next.SHARE, self._stop)
            if move is _Next.END:
                self._end()
        except Error as error:
            self._trainee.warn(
                f"left before the run's end, with a model of its own: {error}"
            )

    def _choose(self, speaker: Speaker) -> _Next:
        has_work, link = bool(speaker.pace.samples), speaker.link
        if not has_work and not (self._trainee.has_stepped and link.lineage.round):
            return _Next.LEAVE
        if self._is_blocked():
            if has_work:
                self._trainee.warn(
                    "left with unshared work, as its thread has another member"
                )
            return _Next.LEAVE
        if not has_work or self._is_stranded:
            self._trainee.declare_closing(speaker)
        news = speaker.look(fresh=True)
        if has_work:
            return _Next.SHARE
        if news["working"] and not self._waits:
            return _Next.LEAVE
        # A group shows that the others have finished, and are not just out of reach.
        has_met = self._has_followed and link.was_empty and not news["working"]
        if (has_met or news["has_ended"]) and news["footing"] == "level":
            return _Next.END
        self._has_followed, link.was_empty = True, False
        return _Next.FOLLOW

    def _stop(self, step: Message, news: Message) -> bool:
        if not self._is_stranded and is_stranded(step):
            self._is_stranded = step["wait"]["seconds"] > _STRANDED_LIMIT
            if self._is_stranded:
                return True
        is_late = step["wait"]["seconds"] > _STRANDED_LIMIT
        if is_late and step["wait"]["kind"] == "quorum" and not self._waits:
            raise Timeout(f"it was waiting for {step['wait']['text']}")
        is_over = news["has_ended"] or (news["working"] and not self._waits)
        return self._is_blocked() or (self._has_followed and bool(is_over))

    def _end(self) -> None:
        """Returns when the final checkpoint has all its copies, since the machines may
        be switched off as soon as their scripts end."""
        trainee = self._trainee
        until = time.monotonic() + (trainee.timeout or PATIENCE)
        try:
            while (gives := trainee.ask(lambda s: self._keep(s, until))) is not None:
                if gives:
                    self._has_given = True
                    trainee.checkpoint(Kind.FINAL)
        except Error as error:
            self._trainee.warn(
                f"left before the run's final checkpoint was kept: {error}"
            )

    def _keep(self, speaker: Speaker, until: float) -> bool | None:
        """Whether to give the checkpoint now. ``None`` when the wait is over."""
        news = speaker.look("end")
        keeping = news["keeping"]
        is_kept = keeping["copies"] and not keeping["copies_due"]
        if is_kept or speaker.checkpoints.every.resumes == "never":
            return None
        if not keeping["copies"] and not keeping["is_writing"]:
            if self._has_given:
                raise Error(keeping["trouble"] or "its agent has lost it")
            if news["gives_checkpoints"]:
                return True
        if time.monotonic() > until:
            raise Timeout("the agents go on writing it", "see `zwerm train list --all`")
        time.sleep(_LOOK_EVERY)
        return False
