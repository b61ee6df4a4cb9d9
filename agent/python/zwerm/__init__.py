"""Average tensors with trainers on other machines, through the zwerm agent on this one.

averager = zwerm.Averager(model, run="gpt")
averager.step()

sharing = zwerm.Sharing(model, run="g", rank=3)
sharing.step()

optimizer = zwerm.Optimizer(torch.optim.AdamW(model.parameters()), run="gpt")

optimizer = zwerm.attach(trainer, run="gpt")

hidden_states = zwerm.RemoteBlocks("Qwen/Qwen3-8B")(hidden_states)

for record in zwerm.data.Dataset("corpus", rank=3, world_size=8): ...
"""

import importlib
from typing import TYPE_CHECKING, Any

from zwerm._shared_memory import empty
from zwerm.averager import Averager
from zwerm.control import Result, Stage, StepControl
from zwerm.errors import (
    AgentUnavailable,
    BadDataset,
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
    from zwerm import data as data
    from zwerm._attach import attach as attach
    from zwerm.optimizer import Optimizer as Optimizer
    from zwerm.remote import RemoteBlocks as RemoteBlocks

__all__ = [
    "AgentUnavailable",
    "Averager",
    "BadDataset",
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
    """Imports these attributes on first use, since some of them need torch."""
    if name == "data":
        return importlib.import_module("zwerm.data")
    modules = {
        "Optimizer": "zwerm.optimizer",
        "RemoteBlocks": "zwerm.remote",
        "attach": "zwerm._attach",
    }
    if name not in modules:
        raise AttributeError(f"module 'zwerm' has no attribute {name!r}")
    return getattr(importlib.import_module(modules[name]), name)
