"""Average tensors with trainers on other machines, through the zwerm agent on this one.

averager = zwerm.Averager(model, run="gpt")
averager.step()

sharing = zwerm.Sharing(model, run="g", rank=3)
sharing.step()

optimizer = zwerm.Optimizer(torch.optim.AdamW(model.parameters()), run="gpt")
"""

from typing import TYPE_CHECKING, Any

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
from zwerm.sharing import Mixed, Sharing

if TYPE_CHECKING:
    from zwerm.optimizer import Optimizer as Optimizer

__all__ = [
    "AgentUnavailable",
    "Averager",
    "Cancelled",
    "Error",
    "InvalidArgument",
    "Mismatch",
    "Mixed",
    "NotFinite",
    "Result",
    "Sharing",
    "Stage",
    "StepControl",
    "StepFailed",
    "Timeout",
    "empty",
]


def __getattr__(name: str) -> Any:
    """``Optimizer`` needs torch, which is imported only for those who ask for it."""
    if name != "Optimizer":
        raise AttributeError(f"module 'zwerm' has no attribute {name!r}")
    from zwerm.optimizer import Optimizer

    return Optimizer
