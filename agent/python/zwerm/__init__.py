"""Average tensors with trainers on other machines, through the zwerm agent on this one.

averager = zwerm.Averager(model, run="gpt")
averager.step()
"""

from zwerm._memory import empty
from zwerm.averager import Averager
from zwerm.control import Result, Stage, StepControl
from zwerm.errors import (
    AgentUnavailable,
    Cancelled,
    Error,
    InvalidArgument,
    Mismatch,
    NotFinite,
    StepFailed,
    Timeout,
)

__all__ = [
    "AgentUnavailable",
    "Averager",
    "Cancelled",
    "Error",
    "InvalidArgument",
    "Mismatch",
    "NotFinite",
    "Result",
    "Stage",
    "StepControl",
    "StepFailed",
    "Timeout",
    "empty",
]
