"""Connects a trainer of any library to a run, through a ``zwerm.Optimizer``.

A library's hooks call ``TrainerMember.join`` when training begins, ``step`` for each
optimizer step, and ``close`` at the end.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from zwerm._attach import seeds
from zwerm._attach.sharding import ShardAssignment
from zwerm.errors import Error
from zwerm.optimizer import Optimizer

_UNCHECKED_STEPS = 100
_STALLED_STEPS = 200
"""A step without finite gradients does not count, so a trainer that has only such steps
would never end. After ``_UNCHECKED_STEPS`` without progress the gradients are
inspected, and after ``_STALLED_STEPS`` the training fails."""


@dataclass
class UncountedProgress:
    """Steps and samples to add to the optimizer's counts, to get the trainer's.

    They were taken before the run began, by a checkpoint that the trainer resumes from,
    or in the rounds that a gossip joiner missed.
    """

    steps: int = 0
    samples: int = 0

    def state_dict(self) -> dict[str, int]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.steps = state["steps"]
        self.samples = state["samples"]


class TrainerMember:
    """A trainer's membership of a run. The optimizer is made at ``join``."""

    def __init__(self, options: dict[str, Any], distinct_data: bool) -> None:
        self.options = options
        self.trainer_optimizers: list[torch.optim.Optimizer] = []
        """The plain optimizers that the trainer made, which ``join`` wraps."""
        self.shard_assignment = (
            ShardAssignment(torch.initial_seed()) if distinct_data else None
        )
        """Which part of the data is this member's. ``None`` if it reads all of it."""
        self.is_closed = False
        self._optimizer: Optimizer | None = None
        self._callbacks: list[Callable[..., object]] = []
        """The ``on_round`` functions that were registered before ``join``."""
        self._checkpoint: dict[str, Any] | None = None
        """An optimizer state that was loaded before ``join``."""
        self._uncounted = UncountedProgress()
        self._schedulers: list[Any] = []
        self._seed = 0
        self._world_size = 1
        self._last_round = 0
        self._steps_at_last_round = 0
        self._last_step = 0.0
        """The run's step at which the training ends."""
        self._stalled_steps = 0
        """Consecutive calls of ``step`` that did not advance the run's step count."""

    @property
    def has_joined(self) -> bool:
        return self._optimizer is not None

    @property
    def optimizer(self) -> Optimizer:
        assert self._optimizer is not None
        return self._optimizer

    @property
    def run_steps(self) -> int:
        """The run's step count, which becomes the trainer's. It is 0 until ``join``."""
        return self._uncounted.steps + self.optimizer.steps if self.has_joined else 0

    @property
    def averages_gradients(self) -> bool:
        return bool(self.options["mode"] == "gradients")

    def check_unused(self) -> None:
        if self.has_joined or self.is_closed:
            raise Error(
                f"this trainer has left run {self.options['run']!r}",
                "call zwerm.attach again before training again",
            )

    def on_round(self, callback: Callable[..., object]) -> None:
        if self.has_joined:
            self.optimizer.on_round(callback)
        else:
            self._callbacks.append(callback)

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        """Loads an optimizer checkpoint now, or when the member joins."""
        if self.has_joined:
            self.optimizer.load_state_dict(checkpoint)
        else:
            self._checkpoint = checkpoint

    def join(
        self,
        model: torch.nn.Module,
        schedulers: list[Any],
        max_grad_norm: float | None,
        world_size: int,
        resumed: UncountedProgress,
        last_step: float,
    ) -> None:
        """Makes the ``zwerm.Optimizer``, and so joins the run.

        ``resumed`` has the counts of the checkpoint that the trainer has loaded, if
        any. From now on ``schedulers`` are stepped with the run's steps, up to
        ``last_step``.
        """
        checkpoint, self._checkpoint = self._checkpoint, None
        self._uncounted = resumed if checkpoint is None else UncountedProgress()
        self._last_step = last_step
        self._schedulers = schedulers
        self._world_size = world_size
        extra_state = dict(self.options.get("extra_state") or {})
        extra_state["zwerm.attach"] = self._uncounted
        trainer_options: dict[str, Any] = {
            "model": model,
            "scheduler": schedulers or None,
            "max_grad_norm": max_grad_norm,
            "process_group": torch.distributed.group.WORLD if world_size > 1 else None,
            "extra_state": extra_state,
        }
        optimizer = Optimizer(
            self.trainer_optimizers, **(self.options | trainer_options)
        )
        self._optimizer = optimizer
        if checkpoint is not None:
            optimizer.load_state_dict(checkpoint)
        self._last_round = optimizer.round
        self._steps_at_last_round = optimizer.steps
        self._seed = seeds.of_member(optimizer, world_size)
        self.reseed()
        if self.shard_assignment:
            self.shard_assignment.begin(self._seed, self._total_samples())
        for callback in (self._after_round, *self._callbacks):
            optimizer.on_round(callback)

    def reseed(self) -> None:
        """Makes dropout, augmentation and sampling differ from the other members'."""
        seeds.mix_into_generators(self._seed)

    def step(
        self, samples: int, loss: Any = None, closure: Callable[[], Any] | None = None
    ) -> Any:
        """Steps the optimizer. After an overflow, ``samples`` is 0."""
        if self.is_closed:
            return None
        before = self.run_steps
        if not samples:
            self.optimizer.zero_grad()
        self._check_progress(samples)
        if self.shard_assignment:
            self.shard_assignment.advance(samples * self._world_size)
        result = self.optimizer.step(closure, samples=samples, loss=loss)
        self._stalled_steps = self._stalled_steps + 1 if self.run_steps == before else 0
        return result

    def close(self, **options: Any) -> None:
        """Leaves the run as ``Optimizer.close`` does. Later calls do nothing."""
        was_open = not self.is_closed
        self.is_closed = True
        if was_open and self.has_joined:
            self.optimizer.close(**options)

    def leave(self, error: BaseException | None) -> None:
        """Leaves the run, as the end of a ``with optimizer:`` block does."""
        self.is_closed = True
        if self.has_joined:
            kind = None if error is None else type(error)
            self.optimizer.__exit__(kind, error, error and error.__traceback__)

    def parameters(self) -> list[torch.Tensor]:
        groups = (
            group for inner in self.trainer_optimizers for group in inner.param_groups
        )
        return [parameter for group in groups for parameter in group["params"]]

    def _total_samples(self) -> float:
        return self._uncounted.samples + self.optimizer.total_samples

    def _after_round(self) -> None:
        """Updates the member's shard of the data, or in gossip its step count."""
        optimizer = self.optimizer
        if optimizer.mode == "gossip":
            self._skip_missed_rounds()
        elif self.shard_assignment:
            self.shard_assignment.assign_slot(
                optimizer.name, optimizer.members, self._total_samples()
            )

    def _skip_missed_rounds(self) -> None:
        """Advances a gossip joiner's schedule by the rounds that it missed."""
        optimizer = self.optimizer
        period = optimizer.steps - self._steps_at_last_round
        estimate = period * (optimizer.round - self._last_round - 1)
        missed = int(max(0, min(estimate, self._last_step - self.run_steps)))
        self._last_round = optimizer.round
        self._steps_at_last_round = optimizer.steps
        self._uncounted.steps += missed
        for scheduler in self._schedulers:
            for _ in range(missed):
                scheduler.step()

    def _check_progress(self, samples: int) -> None:
        """Raises if the gradients have not been finite for too many steps."""
        if self._stalled_steps < _UNCHECKED_STEPS:
            return
        gradients = (p.grad for p in self.parameters() if p.grad is not None)
        if samples and all(gradient.sum().isfinite() for gradient in gradients):
            self._stalled_steps = 0
        elif self._stalled_steps >= _STALLED_STEPS:
            raise Error(
                f"{self.optimizer.name} has had no finite gradients for "
                f"{_STALLED_STEPS - _UNCHECKED_STEPS} steps in a row",
                "check its data, and lower the learning rate or use bf16 for fp16",
            )
