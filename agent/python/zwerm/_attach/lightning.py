"""Attaching Lightning's ``Trainer``, by a callback."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from zwerm._attach import arguments
from zwerm._attach.lightning_progress import Progress
from zwerm._attach.loaders import Reading, count_samples, share_of
from zwerm._attach.manual import SeveralOptimizers
from zwerm._attach.member import Member, Offset
from zwerm._attach.stand_in import StandIn


def install(trainer: Any, member: Member, package: str) -> None:
    """``package`` is the name that the script has imported Lightning by."""
    lightning = importlib.import_module(package)
    _check_supported(trainer.strategy, lightning.strategies)
    callbacks = trainer.callbacks
    for earlier in [each for each in callbacks if isinstance(each, _Hooks)]:
        if not (earlier.member.has_joined or earlier.member.is_closed):
            raise arguments.attached_twice()
        callbacks.remove(earlier)
    # The others, checkpoints above all, must see the run's steps and its last round.
    finders = (
        lightning.callbacks.BatchSizeFinder,
        lightning.callbacks.LearningRateFinder,
    )
    place = sum(isinstance(each, finders) for each in callbacks)
    kind = type("ZwermCallback", (_Hooks, lightning.Callback), {})
    callbacks.insert(place, kind(member, lightning.LightningModule))


def _check_supported(strategy: Any, strategies: Any) -> None:
    name, use_ddp = type(strategy).__name__, 'use strategy="ddp"'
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
    def __init__(self, member: Member, module_base: Any) -> None:
        self.member, self._module_base = member, module_base
        self._progress: Progress
        self._several: SeveralOptimizers | None = None
        self._loader: Any = None
        """The last combined loader that was given this member's share."""
        self._clip_value: float | None = None
        self._batch_size = self._samples = 0
        self._losses: list[torch.Tensor] = []
        """With the samples, of the micro-batches since the last step."""
        self._global_step = 0
        """The trainer's, when the batch began."""
        self._has_stepped = False

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """Comes after ``configure_optimizers``, and before their state is restored."""
        member = self.member
        member.check_unused()
        member.inners.clear()
        trainer.optimizers = [
            StandIn(inner, member, self._step) for inner in trainer.optimizers
        ]
        self._several = SeveralOptimizers(member) if len(member.inners) > 1 else None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        member = self.member
        self._progress = progress = Progress(trainer)
        if member.averages_gradients and self._clips_by_norm(trainer, module):
            # The mean is clipped, as under DDP, and not each member's gradients.
            self._clip_value, trainer.gradient_clip_val = (
                trainer.gradient_clip_val,
                None,
            )
        member.join(
            module,
            progress.take_schedulers(),
            self._clip_value,
            trainer.world_size,
            Offset(progress.resumed_steps),
            progress.last_step(),
        )
        self._share_data(trainer)
        progress.show_steps(member.position)
        self._stop_if_finished(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._share_data(trainer)
        self._progress.show_epoch(self.member.position)
        fetcher = trainer.fit_loop._data_fetcher
        if fetcher.done and not trainer.current_epoch:
            # The run's first epoch goes on, and Lightning rewinds only for later ones.
            iter(fetcher)

    def on_train_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._progress.show_epoch(self.member.position)
        self._batch_size = count_samples(batch)
        self._samples += self._batch_size
        self._global_step, self._has_stepped = trainer.global_step, False

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        member, progress = self.member, self._progress
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            self._losses.append(outputs["loss"].detach().mean())
        counted = trainer.global_step - self._global_step
        progress.count_batch(counted)
        if not counted:
            return
        if not self._has_stepped:
            # The gradient scaler has skipped the step.
            member.step(samples=0)
        elif self._several:
            self._several.end_batch(self._samples)
        if self._losses and not member.is_closed:
            # Lightning has divided each by the number of micro-batches.
            mean = torch.stack(self._losses).mean() * trainer.accumulate_grad_batches
            member.optimizer.report(mean)
        self._samples, self._losses = 0, []
        self._stop_if_finished(trainer)
        progress.show_steps(member.position)
        progress.show_epoch(max(0, member.position - 1))

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        is_allowed = trainer.current_epoch + 1 >= (trainer.min_epochs or 0)
        is_allowed &= trainer.global_step >= (trainer.min_steps or 0)
        if trainer.should_stop and is_allowed:
            self.member.close()
        elif not self.member.is_closed:
            self._progress.prolong()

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
        """Lightning's closure is the forward and backward pass, and clipping."""
        self._has_stepped = True
        wanted = inspect.signature(inner.step).parameters.get("closure")
        if wanted and wanted.default is wanted.empty:
            if self._several or self.member.averages_gradients:
                raise arguments.unsupported(
                    f"{type(inner).__name__} here, since it evaluates the loss itself",
                    'use it as the only optimizer, in mode "local" or "diloco"',
                )
            return self.member.step(self._take_samples(), closure=closure)
        result = closure() if closure else None
        if self._several:
            self._several.step(inner)
        else:
            self.member.step(self._take_samples())
        return result

    def _take_samples(self) -> int:
        """A script may step more than once on a batch."""
        samples, self._samples = self._samples, 0
        return samples or self._batch_size

    def _share_data(self, trainer: Any) -> None:
        """No hook comes between a loader's making and its first batch, so the loop's
        iterator is started again."""
        loop, dealer = trainer.fit_loop, self.member.dealer
        combined = loop._combined_loader
        if dealer is None or combined is self._loader:
            return
        self._loader, reading = combined, Reading(trainer.world_size)
        loop._data_fetcher.teardown()
        combined.flattened = [
            share_of(loader, dealer, reading) for loader in combined.flattened
        ]
        iter(loop._data_fetcher)

    def _stop_if_finished(self, trainer: Any) -> None:
        member = self.member
        if member.is_closed or member.position >= self._progress.last_step():
            member.close()
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None

    def _clips_by_norm(self, trainer: Any, module: Any) -> bool:
        hook = type(module).configure_gradient_clipping
        return (
            bool(trainer.gradient_clip_val)
            and trainer.gradient_clip_algorithm in (None, "norm")
            and hook is self._module_base.configure_gradient_clipping
        )

    def _restore_clipping(self, trainer: Any) -> None:
        trainer.gradient_clip_val = self._clip_value or trainer.gradient_clip_val
