"""The agent's status of one step, which is a member's part in one try at a round."""

from typing import Any, TypedDict


class StepStatus(TypedDict):
    """The keys that training reads, of the agent's ``averaging::StepStatus``."""

    id: str
    run: str
    member: str
    """The name of the member whose step this is."""
    stage: str
    """How far the step is, such as ``looking_for_group`` or ``awaiting_trigger``."""
    weight: float
    """The member's weight in the mean, which an operator may have changed."""
    loaded: bool
    """The member has handed over its tensors. A step that was begun early, to find a
    group while the member computes, is not loaded until it is triggered."""
    waiting_for: list[str]
    """The members that hold the step up. It can name only those that have joined."""
    wait: Any
    """What the step waits for, as a ``kind`` and a ``text``, and for how many
    ``seconds`` it has waited. ``None`` once the step has ended."""
    outcome: Any
    """``None`` until the step ends. Then its ``kind`` is ``done``, ``cancelled``,
    ``timed_out`` or ``failed``. A failure has a ``fault``, with its own ``kind``."""
