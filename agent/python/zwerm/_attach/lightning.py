"""Attaches Lightning's ``Trainer``, through a callback.

Start at ``install``. Then ``on_train_start`` joins the run, ``_step`` takes each
optimizer step, and ``on_train_batch_end`` moves the trainer to the run's step count.
"""

import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from zwerm._attach import arguments
from zwerm._attach.lightning_progress import Progress
from zwerm._attach.loaders import LoaderUsage, count_samples, shard_loader
from zwerm._attach.member import TrainerMember, UncountedProgress
from zwerm._attach.multi_optimizer import SeveralOptimizers
from zwerm._attach.optimizer_proxy import install_proxies


def install(trainer: Any, member: TrainerMember, package: str) -> None:
    """Adds the callback. ``package`` is the name that Lightning was imported by."""
    lightning = importlib.import_module(package)
    _check_supported(trainer.strategy, lightning.strategies)
    callbacks = trainer.callbacks
    for earlier in [each for each in callbacks if isinstance(each, _Hooks)]:
        if not (earlier.member.has_joined or earlier.member.is_closed):
            raise arguments.attached_twice()
        callbacks.remove(earlier)
    # Run before other callbacks, so that checkpoints see the run's steps and last
    # round.
    finders = (
        lightning.callbacks.BatchSizeFinder,
        lightning.callbacks.LearningRateFinder,
    )
    after_finders = sum(isinstance(each, finders) for each in callbacks)
    # Lightning has two packages, so the base class is known only now.
    callback_class = type("ZwermCallback", (_Hooks, lightning.Callback), {})
    callbacks.insert(after_finders, callback_class(member, lightning.LightningModule))


def _check_supported(strategy: Any, strategies: Any) -> None:
    name = type(strategy).__name__
    use_ddp = 'use strategy="ddp"'
    kinds = strategies.SingleDeviceStrategy, strategies.DDPStrategy
    is_sharded = isinstance(strategy, strategies.DeepSpeedStrategy)
    if is_sharded or "XLA" in name or not isinstance(strategy, kinds):
        raise arguments.unsupported(name, use_ddp)
    if strategy.launcher and "MultiProcessing" in type(strategy.launcher).__name__:
        raise arguments.unsupported(
            "ddp_spawn, ddp_fork or ddp_notebook, which train a copy of the trainer",
            use_ddp,
        )


class _Hooks:
    """The callback's methods. ``install`` mixes them into Lightning's ``Callback``."""

    def __init__(self, member: TrainerMember, module_base: Any) -> None:
        self.member = member
        self._module_base = module_base
        self._progress: Progress
        self._multi_optimizer: SeveralOptimizers | None = None
        self._loader: Any = None
        """The last combined loader that was sharded."""
        self._clip_value: float | None = None
        """The trainer's ``gradient_clip_val``, while ``zwerm.Optimizer`` clips."""
        self._batch_size = 0
        self._samples = 0
        """The samples of the micro-batches since the last step."""
        self._losses: list[torch.Tensor] = []
        """The losses of those micro-batches."""
        self._global_step = 0
        """The trainer's ``global_step`` when the batch began."""
        self._has_stepped = False
        """Whether an optimizer's ``step()`` was called in the current batch."""

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """Wraps the optimizers, after they are made and before they are restored."""
        member = self.member
        member.check_unused()
        trainer.optimizers = install_proxies(trainer.optimizers, member, self._step)
        self._multi_optimizer = (
            SeveralOptimizers(member) if len(member.trainer_optimizers) > 1 else None
        )

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Joins the run, and takes over the trainer's schedulers and clipping."""
        member = self.member
        self._progress = progress = Progress(trainer)
        if member.averages_gradients and self._clips_by_norm(trainer, module):
            # The mean is clipped, as under DDP, and not each member's gradients.
            self._clip_value = trainer.gradient_clip_val
            trainer.gradient_clip_val = None
        member.join(
            module,
            progress.take_schedulers(),
            self._clip_value,
            trainer.world_size,
            UncountedProgress(progress.resumed_steps),
            progress.last_step(),
        )
        self._shard_data(trainer)
        progress.set_global_step(member.run_steps)
        self._stop_if_finished(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._shard_data(trainer)
        self._progress.set_epoch(self.member.run_steps)
        fetcher = trainer.fit_loop._data_fetcher
        if fetcher.done and not trainer.current_epoch:
            # The data is used up, but the run is still in epoch 0. Lightning restarts
            # the iterator only for later epochs.
            iter(fetcher)

    def on_train_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._progress.set_epoch(self.member.run_steps)
        self._batch_size = count_samples(batch)
        self._samples += self._batch_size
        self._global_step = trainer.global_step
        self._has_stepped = False

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Reports the loss, and moves the trainer to the run's step count."""
        member = self.member
        progress = self._progress
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            self._losses.append(outputs["loss"].detach().mean())
        added_steps = trainer.global_step - self._global_step
        progress.count_batch(added_steps)
        if not added_steps:
            return
        if not self._has_stepped:
            # The gradient scaler has skipped the step.
            member.step(samples=0)
        elif self._multi_optimizer:
            self._multi_optimizer.end_batch(self._samples)
        if self._losses and not member.is_closed:
            # Lightning has divided each loss by the number of micro-batches.
            mean = torch.stack(self._losses).mean() * trainer.accumulate_grad_batches
            member.optimizer.report(mean)
        self._samples = 0
        self._losses = []
        self._stop_if_finished(trainer)
        progress.set_global_step(member.run_steps)
        progress.set_epoch(max(0, member.run_steps - 1))

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        is_allowed = trainer.current_epoch + 1 >= (trainer.min_epochs or 0)
        is_allowed &= trainer.global_step >= (trainer.min_steps or 0)
        if trainer.should_stop and is_allowed:
            self.member.close()
        elif not self.member.is_closed:
            self._progress.extend_last_epoch()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.member.close()
        self._restore_clipping(trainer)

    def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
        if self.member.has_joined:
            self.member.leave(error)
        self._restore_clipping(trainer)

    def _step(
        self, inner: torch.optim.Optimizer, closure: Callable[[], Any] | None
    ) -> Any:
        """Steps the run. Lightning's closure runs forward, backward and clipping."""
        self._has_stepped = True
        closure_parameter = inspect.signature(inner.step).parameters.get("closure")
        if closure_parameter and closure_parameter.default is closure_parameter.empty:
            if self._multi_optimizer or self.member.averages_gradients:
                raise arguments.unsupported(
                    f"{type(inner).__name__} here, since it evaluates the loss itself",
                    'use it as the only optimizer, in mode "local" or "diloco"',
                )
            return self.member.step(self._take_samples(), closure=closure)
        result = closure() if closure else None
        if self._multi_optimizer:
            self._multi_optimizer.step(inner)
        else:
            self.member.step(self._take_samples())
        return result

    def _take_samples(self) -> int:
        """Returns the samples since the last step, and resets that count.

        A second step within one batch counts the batch again.
        """
        samples, self._samples = self._samples, 0
        return samples or self._batch_size

    def _shard_data(self, trainer: Any) -> None:
        """Replaces the training loaders with this member's shards.

        No hook runs between making a loader and its first batch, so this restarts the
        loop's iterator.
        """
        loop = trainer.fit_loop
        shard_assignment = self.member.shard_assignment
        combined = loop._combined_loader
        if shard_assignment is None or combined is self._loader:
            return
        self._loader = combined
        usage = LoaderUsage(trainer.world_size)
        loop._data_fetcher.teardown()
        combined.flattened = [
            shard_loader(loader, shard_assignment, usage)
            for loader in combined.flattened
        ]
        iter(loop._data_fetcher)

    def _stop_if_finished(self, trainer: Any) -> None:
        """At the run's last step, leaves the run and makes the trainer stop."""
        member = self.member
        if member.is_closed or member.run_steps >= self._progress.last_step():
            member.close()
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = None
            trainer.fit_loop.epoch_loop.min_steps = None

    def _clips_by_norm(self, trainer: Any, module: Any) -> bool:
        """Returns whether the trainer clips by norm, with Lightning's own hook."""
        hook = type(module).configure_gradient_clipping
        return (
            bool(trainer.gradient_clip_val)
            and trainer.gradient_clip_algorithm in (None, "norm")
            and hook is self._module_base.configure_gradient_clipping
        )

    def _restore_clipping(self, trainer: Any) -> None:
        trainer.gradient_clip_val = self._clip_value or trainer.gradient_clip_val
