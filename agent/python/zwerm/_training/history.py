"""Refuses, or warns about, a state that is not part of the run's history."""

import warnings

from zwerm._connection import Message
from zwerm._training.run_status import RunStatus
from zwerm.errors import InvalidArgument


def check_belongs(run: str, position: Message, run_status: RunStatus) -> None:
    """Raises if a checkpoint that the script loads conflicts with the run.

    ``run_status`` is the agent's comparison of the checkpoint's ``position`` with the
    run. A checkpoint on an abandoned branch is accepted if the run has reached at least
    its round. The caller then sets it aside.
    """
    number = position["round"]
    leading = run_status.leading_round
    if run_status.relation == "foreign":
        origin = f" of run {position['run']!r}" if position.get("run") else ""
        raise InvalidArgument(
            f"that state, round {number}{origin}, is of another history than run "
            f"{run!r}, which is at round {leading}",
            "to join this run, do not load it; to go on from it, use a new run name",
        )
    if run_status.relation == "diverged" and number > leading:
        raise InvalidArgument(
            f"that state is of round {number}, but run {run!r} has gone on without it, "
            f"from an earlier round to round {leading}",
            "to go back to it, resume all members from it under a new run name; "
            "to join the run, move its file away",
        )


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
