"""Validates and normalizes the arguments of ``zwerm.Optimizer``.

Most functions are named after an argument. They return the value to use for it, or
raise ``InvalidArgument``.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from zwerm import _arguments
from zwerm._training.combined import CombinedOptimizer
from zwerm.errors import InvalidArgument

MODES = ("gradients", "local", "diloco", "gossip")
_LOCAL_STEPS = 50
_CHECKPOINT_SECONDS = 30 * 60.0


@dataclass(frozen=True)
class Cadence:
    """When a round is due. Exactly one field is set."""

    steps: int | None = None
    seconds: float | None = None
    samples: int | None = None
    """The samples of all members together."""


@dataclass(frozen=True)
class Policy:
    """What a round needs, and how long it may take."""

    timeout: float | None
    samples: int | None
    """The target batch size. A round with fewer samples does not count."""
    quorum: str
    """``majority`` (of the last round's members) or ``any``."""


@dataclass(frozen=True)
class Checkpointing:
    """How often a checkpoint is due, and whether the member resumes from one."""

    resumes: str
    """``always``, ``never``, or ``unfinished`` for only a run that has not ended."""
    rounds: int | None = None
    seconds: float | None = None


def checkpointing(every: Any) -> Checkpointing:
    """Interprets ``checkpoint_every``."""
    if every is None:
        return Checkpointing("unfinished", seconds=_CHECKPOINT_SECONDS)
    if every is False:
        return Checkpointing("never")
    if isinstance(every, (str, timedelta)):
        seconds = _arguments.seconds("checkpoint_every", every)
        return Checkpointing("always", seconds=seconds)
    try:
        rounds = _arguments.positive_int(
            "checkpoint_every", every if every is not True else ""
        )
    except InvalidArgument:
        raise InvalidArgument(
            f"checkpoint_every is {every!r}, and must be a number of rounds, "
            'a time such as "30m", or False'
        ) from None
    return Checkpointing("always", rounds=rounds)


def cadence(mode: str, sync_every: Any, target_batch_size: Any) -> Cadence:
    """Interprets ``sync_every`` and ``target_batch_size``, or the mode's default."""
    if mode not in MODES:
        raise InvalidArgument(
            f"mode is {mode!r}, and must be one of {', '.join(MODES)}"
        )
    if target_batch_size is not None:
        if sync_every is not None:
            raise InvalidArgument(
                "sync_every and target_batch_size both say when to average: give one"
            )
        return Cadence(
            samples=_arguments.positive_int("target_batch_size", target_batch_size)
        )
    if sync_every is None:
        return Cadence(steps=1 if mode in ("gradients", "gossip") else _LOCAL_STEPS)
    if isinstance(sync_every, (str, timedelta)):
        return Cadence(seconds=_arguments.seconds("sync_every", sync_every))
    try:
        return Cadence(steps=_arguments.positive_int("sync_every", sync_every))
    except InvalidArgument as error:
        raise InvalidArgument(f'{error}, or a time such as "5m"') from None


def outer_rule(mode: str, rate: Any, momentum: Any) -> tuple[float, float]:
    """Returns the outer learning rate and momentum. Local SGD has 1 and 0."""
    if mode != "diloco":
        if (rate, momentum) != (None, None):
            raise InvalidArgument(
                f"outer_lr and outer_momentum are for mode 'diloco', not {mode!r}"
            )
        return 1.0, 0.0
    rate = _arguments.not_negative("outer_lr", 0.7 if rate is None else rate)
    momentum = _arguments.not_negative(
        "outer_momentum", 0.9 if momentum is None else momentum
    )
    if momentum >= 1:
        raise InvalidArgument(f"outer_momentum is {momentum}, and must be below 1")
    return rate, momentum


def accumulate_on(mode: str, place: Any) -> str:
    if place not in ("auto", "device", "host"):
        raise InvalidArgument(
            f"accumulate_on is {place!r}, and must be 'auto', 'device' or 'host'"
        )
    if place != "auto" and mode != "gradients":
        raise InvalidArgument(f"accumulate_on is for mode 'gradients', not {mode!r}")
    return str(place)


def quorum(given: Any) -> str:
    if given not in (None, "any", "majority"):
        raise InvalidArgument(f"quorum is {given!r}, and must be 'any' or 'majority'")
    return str(given or "majority")


def max_grad_norm(value: Any) -> float | None:
    if value is not None and not _arguments.not_negative("max_grad_norm", value):
        raise InvalidArgument("max_grad_norm is 0: for no clipping, leave it out")
    return None if value is None else float(value)


def optimizer(given: Any) -> torch.optim.Optimizer:
    """Returns the optimizer to wrap. Several are combined into one."""
    optimizers = list(given) if isinstance(given, (list, tuple)) else [given]
    for each in optimizers or [given]:
        kind = type(each).__name__
        if not isinstance(each, torch.optim.Optimizer):
            raise InvalidArgument(
                f"optimizer must be a torch optimizer or a list of them, not a {kind}"
            )
        if any(base.__name__ == "AcceleratedOptimizer" for base in type(each).__mro__):
            raise InvalidArgument(
                "this optimizer has been through accelerator.prepare(), so every "
                "micro-batch would count as a step, and save_state() would lose rounds",
                "wrap it first: optimizer = "
                "accelerator.prepare(zwerm.Optimizer(optimizer, ...))",
            )
    if len(optimizers) == 1:
        only: torch.optim.Optimizer = optimizers[0]
        return only
    parameter_ids = [
        {id(p) for group in each.param_groups for p in group["params"]}
        for each in optimizers
    ]
    if len(set().union(*parameter_ids)) < sum(map(len, parameter_ids)):
        raise InvalidArgument("a parameter is in more than one of the optimizers")
    return CombinedOptimizer(optimizers)


def check_model(model: Any) -> None:
    if model is not None and not isinstance(model, torch.nn.Module):
        raise InvalidArgument(
            f"model must be a torch module, not a {type(model).__name__}",
            "put a model's parts in a torch.nn.ModuleDict",
        )


def extra_state(given: Any) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise InvalidArgument('extra_state must be a dict, such as {"ema": ema}')
    for key, holder in (given or {}).items():
        if not isinstance(key, str):
            raise InvalidArgument(f"extra_state has the key {key!r}, which is not text")
        if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
            raise InvalidArgument(
                f"extra_state[{key!r}] lacks state_dict() or load_state_dict()"
            )
    return dict(given or {})


def schedulers(given: Any) -> list[Any]:
    if given is None:
        return []
    listed = list(given) if isinstance(given, (list, tuple)) else [given]
    for scheduler in listed:
        if not hasattr(scheduler, "state_dict"):
            raise InvalidArgument(f"scheduler is {scheduler!r}, not a torch scheduler")
        if takes_argument(scheduler.step):
            kind = type(scheduler).__name__
            raise InvalidArgument(f"a {kind} needs a value to step: step it yourself")
    return listed


def takes_argument(function: Callable[..., object]) -> bool:
    """Returns whether the function cannot be called without arguments."""
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:
        return False
    return False


def check_fits_mode(mode: str, rank: Any, **averaging: Any) -> None:
    """Raises if an argument is given that ``mode`` does not use.

    ``averaging`` has the arguments that gossip does not use.
    """
    if mode != "gossip" and rank is not None:
        raise InvalidArgument(f"rank is a vertex for mode 'gossip', not for {mode!r}")
    for name, value in averaging.items():
        if value and mode == "gossip":
            raise InvalidArgument(f"mode 'gossip' has no use for {name}")


def loss(value: Any) -> float | None:
    """Converts a loss to a float, or to ``None`` if it is not finite."""
    if value is None:
        return None
    try:
        number = float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidArgument(f"loss is {value!r}, and must be one number") from None
    return number if math.isfinite(number) else None
