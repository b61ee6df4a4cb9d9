"""What members tell one another with a round, and what all then conclude from it."""

import json
import zlib
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from zwerm._connection import Message
from zwerm.errors import Mismatch


@dataclass(frozen=True)
class Lineage:
    """Names a member's state. The agents let only members with one state average."""

    position: Message
    """Its ``round`` and ``attempt``, and what else the agents say of that round."""

    digest: int | None
    terms: Message
    """What stays the same for the member's whole life."""

    follows: bool = False
    unsure: bool = False
    closing: bool = False

    @property
    def round(self) -> int:
        return int(self.position["round"])

    def message(self) -> Message:
        flags = {key: getattr(self, key) for key in ("follows", "unsure", "closing")}
        return {**self.position, **self.terms, **flags, "digest": self.digest}


@dataclass(frozen=True)
class Note:
    """It is gathered with the tensors."""

    base: str | None = None
    """The attempt of the state that its tensors were computed from."""

    follows: bool = False
    samples: float = 0
    batch: float = 0
    """The samples of its latest step."""

    seconds: float | None = None
    """What a step takes it."""

    steps: int = 0
    """Those of its whole life."""

    forced: bool = False
    """The round was asked for, so it counts however few its samples are."""

    target: int | None = None
    without_gradient: str = "0"
    """A hexadecimal number, with a bit for each parameter."""

    rule: Any = field(default_factory=list)
    """The hyperparameters of the step that all will take."""

    position: int = 0
    """The run's count of steps, with its own since the last round."""

    schedulers: dict[str, Any] = field(default_factory=dict)
    """Where each scheduler is that its script steps."""

    norm: float = 0
    """Of its gradient, or of its change to the parameters."""

    batches: int = 0
    """The steps that its samples came from."""

    rate: float = 0
    """The highest learning rate in the rule of a common step."""

    not_finite: bool = False
    """It has dropped work that was not finite."""

    left_out: bool = False
    """The round is repeated without it."""

    closing: bool = False
    """Its script has finished, so its hyperparameters and its pace are out of date."""

    def encode(self) -> bytes:
        return zlib.compress(json.dumps({"version": 1, **asdict(self)}).encode())

    @classmethod
    def decode(cls, name: str, data: bytes) -> "Note":
        try:
            said = json.loads(zlib.decompress(data))
        except (zlib.error, ValueError):
            raise Mismatch(
                f"{name} is in this run, and is no zwerm.Optimizer"
            ) from None
        return cls(**{f.name: said[f.name] for f in fields(cls) if f.name in said})


@dataclass(frozen=True)
class Round:
    """A committed round. All its members, and all who replay it, read it alike."""

    number: int
    attempt: str
    notes: dict[str, Note]
    """Of the members that are in the mean."""

    history: Message = field(default_factory=dict)
    """The run's identity, the branches that lead here, and the round's voters."""

    @classmethod
    def of(cls, outcome: Message) -> "Round":
        said = zip(outcome["members"], outcome["gathered"], strict=True)
        notes = {name: Note.decode(name, bytes(data)) for name, data in said}
        notes = {name: note for name, note in notes.items() if not note.follows}
        if len({note.base for note in notes.values()}) != 1:
            raise Mismatch(
                f"the members of round {outcome['number']} came from different states",
                "one of the run's agents is too old to train: upgrade it",
            )
        history = dict(outcome["position"])
        return cls(history.pop("round"), history.pop("attempt"), notes, history)

    @property
    def lead(self) -> Note:
        """The member that has taken the most steps sets the hyperparameters."""
        notes = self.notes.values()
        return max(notes, key=lambda n: (not n.left_out, not n.closing, n.steps))

    @property
    def furthest(self) -> Note:
        """All schedules go on from where this member's is."""
        return max(
            self.notes.values(), key=lambda n: (n.position, not n.closing, n.steps)
        )

    @property
    def samples(self) -> float:
        return sum(note.samples for note in self.notes.values())

    @property
    def is_forced(self) -> bool:
        return any(note.forced for note in self.notes.values())

    @property
    def lacks(self) -> float:
        """The samples by which it falls short of the target batch size."""
        return 0 if self.is_forced else max(0, (self.lead.target or 0) - self.samples)

    def has_gradient(self, count: int) -> list[bool]:
        """For each parameter, whether any member in the mean had one."""
        nowhere = -1
        for note in self.notes.values():
            nowhere &= int(note.without_gradient, 16) if note.samples else -1
        return [not nowhere >> index & 1 for index in range(count)]
