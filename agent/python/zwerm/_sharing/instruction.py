"""What the agent tells a sharing member to do next in its step."""

from dataclasses import dataclass, field

from zwerm._connection import Message


@dataclass(frozen=True)
class Instruction:
    """One instruction. The fields that its ``kind`` does not use keep their defaults.

    - ``wait``: ask again.
    - ``load``: copy the tensors into ``slot``, from where the neighbours read them.
    - ``take``: add the sum of the flows to the tensors, if ``has_sum``.
    - ``ended``: the step has failed.
    """

    kind: str
    sequence_number: int = 0
    """The member quotes this when it confirms the instruction."""
    round: int = 0

    neighbours: list[int] = field(default_factory=list)
    slot: int = 0
    held_slots: list[int] = field(default_factory=list)
    """The slots that neighbours may still read. The others may be freed."""

    has_sum: bool = False
    edges: list[Message] = field(default_factory=list)
    """Each edge's ``vertex``, ``member``, ``weight`` and ``state``."""
    compensated: list[str] = field(default_factory=list)
    """The neighbours with whom an edge of an earlier round is repaired."""
    sent: dict[int, int] = field(default_factory=dict)
    """The bytes sent to each vertex since the member attached to this agent."""

    @classmethod
    def from_reply(cls, reply: Message) -> "Instruction":
        kind = reply["instruction"]
        if kind == "load":
            return cls(
                kind,
                reply["attempt"],
                reply["round"],
                neighbours=reply["neighbours"],
                slot=reply["slot"],
                held_slots=reply["held"],
            )
        if kind == "take":
            return cls(
                kind,
                reply["attempt"],
                reply["round"],
                has_sum=reply["has_sum"],
                edges=reply["edges"],
                compensated=reply["compensated"],
                sent=dict(reply["sent"]),
            )
        return cls(kind)
