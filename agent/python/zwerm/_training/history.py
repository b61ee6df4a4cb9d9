"""States that are not in the run's history. None is dropped in silence."""

import warnings

from zwerm._connection import Message
from zwerm.errors import InvalidArgument


def check_belongs(run: str, position: Message, news: Message) -> None:
    """Refuses a checkpoint of a script's own, given the agent's news of its position.

    One that the run has left behind and since overtaken is no error. It is set aside.
    """
    number, leading = position["round"], news["leading_round"]
    if news["footing"] == "foreign":
        origin = f" of run {position['run']!r}" if position.get("run") else ""
        raise InvalidArgument(
            f"that state, round {number}{origin}, is of another history than run "
            f"{run!r}, which is at round {leading}",
            "to join this run, do not load it; to go on from it, use a new run name",
        )
    if news["footing"] == "diverged" and number > leading:
        raise InvalidArgument(
            f"that state is of round {number}, but run {run!r} has gone on without it, "
            f"from an earlier round to round {leading}",
            "to go back to it, resume all members from it under a new run name; "
            "to join the run, move its file away",
        )


def would_be_lost(news: Message) -> bool:
    """Whether the member's state has rounds that the leading one lacks."""
    return news["footing"] in ("diverged", "foreign")


def warn_set_aside(run: str, member: str, number: int) -> None:
    warnings.warn(
        f"run {run!r} has gone on without round {number} of {member}: that state is "
        "set aside, and `zwerm train save --set-aside` gives its model",
        RuntimeWarning,
        stacklevel=2,
    )


def warn_resumed(run: str, number: int) -> None:
    warnings.warn(
        f"run {run!r} was interrupted, and resumes from the agents' checkpoint of "
        f"round {number}, hyperparameters included; to start afresh, use another name "
        "or `zwerm train forget`",
        RuntimeWarning,
        stacklevel=2,
    )


def warn_started_anew(run: str, reached: int, has_ended: bool) -> None:
    cause = (
        "ended; only a script that gives checkpoint_every goes on from there"
        if has_ended
        else "was interrupted, and no checkpoint of it is within reach"
    )
    text = f"run {run!r} has started anew: it had reached round {reached} and {cause}"
    warnings.warn(text, RuntimeWarning, stacklevel=2)
