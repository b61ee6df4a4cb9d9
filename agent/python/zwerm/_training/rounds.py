"""The data that members exchange with a round, and what all conclude from it.

Each member sends a ``RoundMetadata`` with its tensors, and gets back a ``Round`` that
has everyone's.
"""

import json
import zlib
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from zwerm._connection import Message
from zwerm.errors import Mismatch


@dataclass(frozen=True)
class Lineage:
    """Identifies a member's state. Only members with the same state average."""

    position: Message
    """The state's ``round`` and ``attempt``, and its place in the run's history."""

    digest: int | None
    """The checksum of the shared parameters and buffers."""
    fixed_fields: Message
    """The fields that stay the same for as long as the member lives."""

    follows: bool = False
    """The member is catching up, and takes part at weight 0."""
    unsure: bool = False
    """The others may have committed a round that this member lacks."""
    closing: bool = False
    """The member has finished training."""

    @property
    def round(self) -> int:
        return int(self.position["round"])

    def message(self) -> Message:
        flags = {key: getattr(self, key) for key in ("follows", "unsure", "closing")}
        return {**self.position, **self.fixed_fields, **flags, "digest": self.digest}


@dataclass(frozen=True)
class RoundMetadata:
    """What one member tells the others with its tensors.

    The field names are the keys of the encoded JSON.
    """

    base: str | None = None
    """The id of the state that the member's tensors were computed from."""

    follows: bool = False
    """The member is catching up, and is not part of the mean."""
    samples: float = 0
    """The member's weight in the mean."""
    batch: float = 0
    """The samples of the member's latest step."""

    seconds: float | None = None
    """The time that one step takes."""

    steps: int = 0
    """All the steps that the member has ever taken."""

    forced: bool = False
    """The round was requested, so it counts however few its samples are."""

    target: int | None = None
    """The target batch size."""
    without_gradient: str = "0"
    """A hexadecimal bit mask of the parameters that had no gradient."""

    rule: Any = field(default_factory=list)
    """The hyperparameters that the member proposes for the common step."""

    position: int = 0
    """The run's step count at the last round, plus the member's steps since then."""

    schedulers: dict[str, Any] = field(default_factory=dict)
    """The step count of each scheduler that the script steps."""

    norm: float = 0
    """The norm of the member's gradient, or of its change to the parameters."""

    batches: int = 0
    """The steps that ``samples`` came from."""

    rate: float = 0
    """The highest learning rate in ``rule``."""

    not_finite: bool = False
    """The member has dropped work that was not finite."""

    left_out: bool = False
    """The member was an outlier, and the round is being repeated without it."""

    closing: bool = False
    """The member has finished, so its hyperparameters and speed are out of date."""

    def encode(self) -> bytes:
        return zlib.compress(json.dumps({"version": 1, **asdict(self)}).encode())

    @classmethod
    def decode(cls, name: str, data: bytes) -> "RoundMetadata":
        try:
            payload = json.loads(zlib.decompress(data))
        except (zlib.error, ValueError):
            raise Mismatch(
                f"{name} is in this run, and is no zwerm.Optimizer"
            ) from None
        return cls(
            **{f.name: payload[f.name] for f in fields(cls) if f.name in payload}
        )


@dataclass(frozen=True)
class Round:
    """A committed round, which is the same for its members and all who replay it."""

    number: int
    attempt: str
    """The id of the round's result. The next round's metadata has it as ``base``."""
    metadata: dict[str, RoundMetadata]
    """By name, for the members that are in the mean."""

    history: Message = field(default_factory=dict)
    """The run's identity, the branches that lead here, and who counts for a quorum."""

    @classmethod
    def from_outcome(cls, outcome: Message) -> "Round":
        payload = zip(outcome["members"], outcome["gathered"], strict=True)
        metadata = {
            name: RoundMetadata.decode(name, bytes(data)) for name, data in payload
        }
        metadata = {name: meta for name, meta in metadata.items() if not meta.follows}
        if len({meta.base for meta in metadata.values()}) != 1:
            raise Mismatch(
                f"the members of round {outcome['number']} came from different states"
            )
        history = dict(outcome["position"])
        return cls(history.pop("round"), history.pop("attempt"), metadata, history)

    @property
    def reference(self) -> RoundMetadata:
        """The member with the most steps, whose hyperparameters all members use.

        A member that is left out or closing is chosen only if there is no other.
        """
        metadata = self.metadata.values()
        return max(
            metadata, key=lambda each: (not each.left_out, not each.closing, each.steps)
        )

    @property
    def furthest(self) -> RoundMetadata:
        """The member that is furthest in the schedule, which the others advance to."""
        return max(
            self.metadata.values(),
            key=lambda each: (each.position, not each.closing, each.steps),
        )

    @property
    def samples(self) -> float:
        return sum(meta.samples for meta in self.metadata.values())

    @property
    def is_forced(self) -> bool:
        return any(meta.forced for meta in self.metadata.values())

    @property
    def missing_samples(self) -> float:
        """The samples by which the round falls short of the target batch size."""
        return (
            0 if self.is_forced else max(0, (self.reference.target or 0) - self.samples)
        )

    def has_gradient(self, count: int) -> list[bool]:
        """Returns for each parameter whether any member in the mean had a gradient."""
        missing_everywhere = -1  # All bits are set.
        for meta in self.metadata.values():
            if meta.samples:
                missing_everywhere &= int(meta.without_gradient, 16)
        return [not (missing_everywhere & (1 << index)) for index in range(count)]
