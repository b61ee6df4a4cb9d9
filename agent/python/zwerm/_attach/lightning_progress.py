"""Keeps a Lightning trainer's steps, epochs and schedulers at the run's step count.

Start at ``Progress``, which the callback in ``lightning`` uses.
"""

import math
import sys
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from zwerm.errors import InvalidArgument


class PeriodicScheduler(LRScheduler):
    """Steps a scheduler once in every ``period`` of the run's steps.

    It holds the scheduler as torch's ``ChainedScheduler`` holds its parts, so that the
    optimizer does not mistake it for one that the script steps.
    """

    def __init__(
        self, scheduler: Any, step: Callable[[], None], period: int, run_steps: int
    ) -> None:
        self.optimizer = scheduler.optimizer
        self._schedulers = [scheduler]
        self.last_epoch = run_steps
        self._step = step
        self._period = period

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1
        if self.last_epoch % self._period == 0:
            self._step()

    def state_dict(self) -> dict[str, Any]:
        states = [self._schedulers[0].state_dict()]
        return {"last_epoch": self.last_epoch, "_schedulers": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self._schedulers[0].load_state_dict(state_dict["_schedulers"][0])


class Progress:
    """Converts between the run's steps and the trainer's batches, steps and epochs.

    Under manual optimization the script decides how many batches and optimizer steps
    make one of the run's steps, so those ratios are measured.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_automatic = trainer.lightning_module.automatic_optimization
        self._batches = trainer.num_training_batches
        self._steps_per_epoch: Fraction | None = None
        if math.isfinite(self._batches):
            steps = math.ceil(self._batches / trainer.accumulate_grad_batches)
            self._steps_per_epoch = Fraction(steps)
        elif trainer.max_epochs != -1 and trainer.max_steps == -1:
            raise InvalidArgument(
                "the training data has no length, so a joiner could not tell how many "
                "of max_epochs the run has left",
                "give the Trainer max_steps= or limit_train_batches=",
            )
        self._global_steps_per_step = Fraction(len(trainer.optimizers))
        """What one of the run's steps adds to ``global_step``."""
        self._own_batches = 0
        self._own_steps = 0
        self._own_global_steps = 0
        self.resumed_steps = int(trainer.global_step / self._global_steps_per_step)

    def take_schedulers(self) -> list[PeriodicScheduler]:
        """Returns the step and epoch schedulers, which the trainer stops stepping."""
        module = self._trainer.lightning_module
        taken = []
        for config in self._trainer.lr_scheduler_configs if self._is_automatic else ():
            unit = 1 if config.interval == "step" else self._steps_per_epoch
            if unit and not config.reduce_on_plateau:
                step = partial(module.lr_scheduler_step, config.scheduler, None)
                period = int(unit) * config.frequency
                taken.append(
                    PeriodicScheduler(
                        config.scheduler, step, period, self.resumed_steps
                    )
                )
                config.frequency = sys.maxsize
        return taken

    def count_batch(self, counted: int) -> None:
        """Counts a batch, which has added ``counted`` to ``global_step``."""
        self._own_batches += 1
        if counted and not self._is_automatic:
            self._own_steps += 1 if len(self._trainer.optimizers) > 1 else counted
            self._own_global_steps += counted
            self._global_steps_per_step = Fraction(
                self._own_global_steps, self._own_steps
            )
            if self._steps_per_epoch:
                steps_per_batch = Fraction(self._own_steps, self._own_batches)
                self._steps_per_epoch = steps_per_batch * self._batches

    def last_step(self) -> float:
        """Returns the run's step at which the training ends."""
        trainer = self._trainer
        limits = [math.inf]
        if trainer.max_steps >= 0:
            limits.append(math.ceil(trainer.max_steps / self._global_steps_per_step))
        if trainer.max_epochs >= 0 and self._steps_per_epoch:
            limits.append(math.ceil(trainer.max_epochs * self._steps_per_epoch))
        return min(limits)

    def set_global_step(self, run_steps: int) -> None:
        """Sets the trainer's ``global_step`` to match ``run_steps``."""
        loop = self._trainer.fit_loop.epoch_loop
        steps = (
            loop.automatic_optimization.optim_progress.optimizer.step
            if self._is_automatic
            else loop.manual_optimization.optim_step_progress
        )
        steps.total.ready = steps.total.completed = int(
            run_steps * self._global_steps_per_step
        )

    def set_epoch(self, run_steps: int) -> None:
        """Sets the trainer's epoch to that of the step after ``run_steps``."""
        trainer = self._trainer
        if self._steps_per_epoch:
            epoch = run_steps // self._steps_per_epoch
            if trainer.max_epochs > 0:
                epoch = min(epoch, trainer.max_epochs - 1)
            trainer.fit_loop.epoch_progress.increment_by(epoch - trainer.current_epoch)

    def extend_last_epoch(self) -> None:
        """Keeps the trainer from stopping at its last epoch while the run has steps."""
        trainer = self._trainer
        if self._steps_per_epoch and trainer.current_epoch + 1 == trainer.max_epochs:
            trainer.fit_loop.epoch_progress.increment_by(-1)
