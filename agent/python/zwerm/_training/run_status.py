"""What the agent tells a training member about its run."""

from dataclasses import dataclass, field

from zwerm._connection import Message


@dataclass(frozen=True)
class RunStatus:
    """The agent's reply to any training request. The defaults mean "no reply"."""

    relation: str | None = None
    """How the member's state compares with the run's newest: ``level`` (the same),
    ``behind``, ``differs`` (the same round, with other parameters), ``diverged`` (on a
    branch that the run has left) or ``foreign`` (from another history)."""
    leading_round: int = 0
    """The round of the run's newest state."""
    reached: tuple[int, bool] | None = None
    """The last round that any agent knows of, and whether the run ended there."""
    has_ended: bool = False
    """The run has ended, with the state that this member holds."""

    members: int = 0
    joiners: int = 0
    """The members that are catching up."""
    working: int = 0
    """The members that hold a state and are not closing."""

    round_requested: bool = False
    """An operator has asked for a round."""
    snapshot_wanted: bool = False
    """A joiner waits for a snapshot of this member's state."""
    checkpoint_wanted: bool = False
    """An operator waits for a checkpoint from this member."""
    gives_checkpoints: bool = False
    """This member is the one to write checkpoints, and its agent is ready for one."""

    download: Message = field(default_factory=dict)
    """The progress of this member's download of a snapshot, if one is under way.
    ``StateFetch`` reads it."""
    final_checkpoint: Message = field(default_factory=dict)
    """How many copies of the final checkpoint exist, once the run is ending: ``copies``
    are stored and ``copies_due`` are not yet. It also has ``is_writing``, and any
    ``trouble``."""

    @classmethod
    def from_reply(cls, reply: Message) -> "RunStatus":
        last_round, ended_there = reply["reached"]
        return cls(
            relation=reply["relation"],
            leading_round=reply["leading_round"],
            reached=(last_round, ended_there),
            has_ended=reply["has_ended"],
            members=reply["members"],
            joiners=reply["followers"],
            working=reply["working"],
            round_requested=reply["requested"],
            snapshot_wanted=reply["wanted"],
            checkpoint_wanted=reply["checkpoint_wanted"],
            gives_checkpoints=reply["gives_checkpoints"],
            download=reply["loading"] or {},
            final_checkpoint=reply["final_checkpoint"] or {},
        )

    @property
    def is_current(self) -> bool:
        """Whether the member holds the run's newest state."""
        return self.relation == "level"

    @property
    def has_unshared_rounds(self) -> bool:
        """Whether the member's state has rounds that the run's newest lacks."""
        return self.relation in ("diverged", "foreign")
