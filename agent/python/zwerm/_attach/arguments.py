"""Validates the arguments of ``attach``, and the optimizer that the trainer made.

Start at ``check``. To reuse the checks of ``Optimizer()``, it calls that constructor
with a fake optimizer, which raises as soon as the other arguments have passed.
"""

import inspect
from contextlib import suppress
from typing import Any

import torch

from zwerm import _arguments
from zwerm.errors import InvalidArgument
from zwerm.optimizer import Optimizer

_FROM_THE_TRAINER = {
    "optimizer": "optimizer",
    "model": "model",
    "scheduler": "scheduler",
    "max_grad_norm": "max_grad_norm or gradient_clip_val",
    "batch_size_per_step": "batches",
}
"""Arguments of ``Optimizer`` that ``attach`` refuses, with the setting that it uses."""


class _Checked(Exception):
    """Raised by the probe once ``Optimizer()`` has validated its other arguments."""


class _Probe(torch.optim.Optimizer):
    """A fake optimizer, which stops ``Optimizer()`` before it contacts an agent."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise _Checked if name == "param_groups" else AttributeError(name)


def check(options: dict[str, Any], distinct_data: Any) -> None:
    """Raises for bad options now, although ``Optimizer`` is only made later."""
    known = inspect.signature(Optimizer).parameters
    for name in options:
        if name in _FROM_THE_TRAINER:
            raise InvalidArgument(
                f"attach takes no {name}",
                f"leave it out: it uses the trainer's {_FROM_THE_TRAINER[name]}",
            )
        if name not in known:
            raise InvalidArgument(f"attach has no argument {name!r}")
    if not isinstance(distinct_data, bool):
        raise InvalidArgument(f"distinct_data is {distinct_data!r}, not True or False")
    with suppress(_Checked):
        Optimizer(_Probe(), **options)
    if options["mode"] == "gossip":
        codec = options.get("codec", "none")
        _arguments.sharing_request(options["run"], options.get("rank"), codec, None)
    group = options.get("process_group")
    if group is not None and group is not torch.distributed.group.WORLD:
        raise InvalidArgument(
            "all of a trainer's ranks are one member", "leave process_group out"
        )


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Raises if ``zwerm.Optimizer`` cannot wrap the trainer's optimizer."""
    if isinstance(optimizer, Optimizer):
        raise InvalidArgument(
            "the trainer's optimizer is a zwerm.Optimizer already",
            "give the trainer the plain optimizer: attach wraps it",
        )
    name = type(optimizer).__name__
    if name in ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer"):
        raise unsupported(f"{name}, which steps during the backward pass", "use AdamW")
    if name == "ZeroRedundancyOptimizer":
        raise unsupported(name, "use the optimizer that it wraps")


def unsupported(what: str, remedy: str) -> InvalidArgument:
    return InvalidArgument(f"attach does not support {what}", remedy)


def attached_twice() -> InvalidArgument:
    return InvalidArgument("this trainer is attached already", "call attach once")
