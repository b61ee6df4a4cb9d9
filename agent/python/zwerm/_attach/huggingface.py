"""Attaching transformers' ``Trainer``, and so TRL's trainers.

Callbacks do what they can. They see no batch, loss or exception, and cannot replace the
optimizer or the data, so for those the methods that are meant for overriding are
wrapped on the one trainer.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher  # type: ignore[import-untyped]
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from transformers import DefaultFlowCallback

from zwerm._attach import arguments
from zwerm._attach.loaders import Reading, count_samples, share_of
from zwerm._attach.member import Member, Offset
from zwerm._attach.stand_in import StandIn
from zwerm._training.options import takes_argument
from zwerm.errors import InvalidArgument


def install(trainer: Any, member: Member) -> None:
    _check_supported(trainer)
    for earlier in list(trainer.callback_handler.callbacks):
        if isinstance(earlier, _Flow):
            earlier.uninstall()
    if trainer.optimizer is not None:
        arguments.check_optimizer(_plain(trainer.optimizer))
        _check_covers_model(trainer.optimizer, trainer.model)
    _Flow(trainer, member)


def _check_supported(trainer: Any) -> None:
    args, use_ddp = trainer.args, "use DDP, which is torchrun's default"
    own_loop = f"{use_ddp}, or zwerm.Optimizer in a loop of your own with FSDP2"
    if trainer.is_deepspeed_enabled:
        raise arguments.unsupported("DeepSpeed", use_ddp)
    if trainer.is_fsdp_enabled or args.fsdp:
        raise arguments.unsupported("FSDP", own_loop)
    is_sharded = getattr(trainer, "is_distributed_loading_by_transformers", False)
    if is_sharded or getattr(trainer.accelerator, "parallelism_config", None):
        raise arguments.unsupported("tensor or context parallelism", own_loop)
    if args.device.type == "xla":
        raise arguments.unsupported("XLA", "train on a GPU or the CPU")
    if args.auto_find_batch_size:
        raise arguments.unsupported(
            "auto_find_batch_size, which starts the training again",
            "set per_device_train_batch_size, which may differ between machines",
        )


def _check_covers_model(optimizer: Any, model: Any) -> None:
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    missing = [name for name, p in trained.items() if id(p) not in held]
    # Without PEFT, a script may mean to train only some of what needs gradients.
    if missing and (hasattr(model, "peft_config") or len(missing) == len(trained)):
        raise InvalidArgument(
            f"the optimizer lacks {missing[0]}, which would never be trained: it was "
            "made before the model had that parameter, as before PEFT wrapped it",
            "in place of optimizers=, give the trainer optimizer_cls_and_kwargs="
            f'(torch.optim.{type(_plain(optimizer)).__name__}, {{"lr": ...}})',
        )


def _plain(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer | StandIn):
        is_ours = isinstance(optimizer, StandIn)
        optimizer = optimizer.inner if is_ours else optimizer.optimizer
    return optimizer


class _SteppedByTheRun:
    """A scheduler as the trainer sees it. Not each of its steps is one of the run's."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self._held: list[float] | None = None

    def hold(self) -> None:
        """The trainer logs a step's rates after it, when the run has moved them on."""
        self._held = list(self.scheduler.get_last_lr())

    def get_last_lr(self) -> list[float]:
        return self._held or self.scheduler.get_last_lr()

    def step(self) -> None:
        self._held = None

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler":
            raise AttributeError(name)
        return getattr(self.scheduler, name)


class _Flow(DefaultFlowCallback):
    """Takes the place of the callback that says when to log, evaluate, save and stop,
    and asks that one by the run's steps."""

    def __init__(self, trainer: Any, member: Member) -> None:
        self._trainer, self._member = trainer, member
        callbacks = trainer.callback_handler.callbacks
        self._flow = trainer.pop_callback(DefaultFlowCallback) or DefaultFlowCallback()
        callbacks.insert(0, self)
        self._replaced: dict[str, Any] = {}
        for wrapper in (
            self._train,
            self._create_optimizer,
            self._get_train_dataloader,
            self._set_initial_training_values,
            self._training_step,
            self._log,
        ):
            self._wrap(wrapper.__name__.lstrip("_"), wrapper)
        self._epochs = self._steps_per_epoch = 1
        self._position = 0
        """The last of the run's steps that the flow was asked about."""
        self._samples = 0
        self._loss: Any = None
        """With the samples, of the micro-batches since the last step."""
        self._own_steps = 0
        self._max_grad_norm: float | None = None
        """If the mean of the members' gradients is clipped, as under DDP."""
        self._logged: dict[str, tuple[int, int]] = {}
        """For each mean loss: the trainer's count and its own steps when it began."""

    def uninstall(self) -> None:
        if not (self._member.has_joined or self._member.is_closed):
            raise arguments.attached_twice()
        callbacks = self._trainer.callback_handler.callbacks
        callbacks[callbacks.index(self)] = self._flow
        for name, method in self._replaced.items():
            setattr(self._trainer, name, method)

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        original = self._replaced[name] = getattr(self._trainer, name)
        wrapped = functools.wraps(original)(functools.partial(wrapper, original))
        setattr(self._trainer, name, wrapped)

    def _train(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._member.check_unused()
        trainer, settings = self._trainer, self._trainer.args
        before = settings.max_grad_norm, settings.ignore_data_skip
        if self._member.dealer:
            # The member's share begins at the run's place in the data.
            settings.ignore_data_skip = True
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            # Before it has joined, a mistake such as a wrong path can be put right.
            if self._member.has_joined:
                self._member.leave(error)
            raise
        finally:
            settings.max_grad_norm, settings.ignore_data_skip = before
            if isinstance(trainer.lr_scheduler, _SteppedByTheRun):
                trainer.lr_scheduler = trainer.lr_scheduler.scheduler

    def _create_optimizer(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, member = self._trainer, self._member
        original(*args, **kwargs)
        member.inners.clear()
        trainer.optimizer = StandIn(_plain(trainer.optimizer), member, self._step)
        return trainer.optimizer

    def _get_train_dataloader(self, original: Any) -> Any:
        loader, dealer, args = original(), self._member.dealer, self._trainer.args
        if dealer is None or self._member.is_closed:
            return loader
        is_dispatched = isinstance(loader, DataLoaderDispatcher)
        generation = _generation_batches(self._trainer)
        how = Reading(args.world_size, is_dispatched, *generation)
        if not hasattr(loader, "base_dataloader"):
            return share_of(loader, dealer, how)
        loader.base_dataloader = share_of(loader.base_dataloader, dealer, how)
        return loader

    def _set_initial_training_values(
        self, original: Any, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        """The run's steps end the training, however many epochs they take here."""
        self._epochs, self._steps_per_epoch, *others = original(*args, **kwargs)
        return sys.maxsize, self._steps_per_epoch, *others

    def _training_step(
        self, original: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._samples += _samples_of(inputs, self._trainer.args)
        loss = original(model, inputs, *args, **kwargs)
        # It has been divided by the number of micro-batches.
        self._loss = loss if self._loss is None else self._loss + loss
        if self._max_grad_norm:
            # Until the step, so that the trainer does not clip its own gradients too.
            self._trainer.args.max_grad_norm = 0.0
        return loss

    def _step(self, _inner: torch.optim.Optimizer, _closure: Any) -> None:
        samples, self._samples = self._samples, 0
        self._member.step(samples, self._loss)

    def _log(self, original: Any, logs: Any, *args: Any, **kwargs: Any) -> Any:
        """The trainer has divided its summed loss by the run's steps, not its own."""
        now = self._trainer.state.global_step, self._own_steps
        for key in self._logged.keys() & logs.keys():
            counted, own = self._logged[key]
            logs[key] *= (now[0] - counted) / max(1, now[1] - own) or 1
            self._logged[key] = now
        return original(logs, *args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, member = self._trainer, self._member
        self._logged = dict.fromkeys(("loss", "train_loss"), (state.global_step, 0))
        scheduler = trainer.lr_scheduler
        # One that goes by a metric is stepped by the trainer, after an evaluation.
        schedulers = [] if takes_argument(scheduler.step) else [scheduler]
        if member.averages_gradients and args.max_grad_norm:
            self._max_grad_norm = args.max_grad_norm
        batch_size = trainer.get_total_train_batch_size(args)
        member.join(
            trainer.model,
            schedulers,
            self._max_grad_norm,
            args.world_size,
            Offset(state.global_step, state.global_step * batch_size),
            state.max_steps,
        )
        if schedulers:
            trainer.lr_scheduler = _SteppedByTheRun(scheduler)
        state.num_train_epochs = self._epochs
        self._position = member.position
        self._show_position(state)
        if member.position >= state.max_steps:
            member.close()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._own_steps:
            # Resuming has loaded the generators of whichever member saved.
            self._member.reseed()

    def on_pre_optimizer_step(
        self, args: Any, state: Any, control: Any, **_: Any
    ) -> None:
        args.max_grad_norm = self._max_grad_norm or args.max_grad_norm
        if isinstance(self._trainer.lr_scheduler, _SteppedByTheRun):
            self._trainer.lr_scheduler.hold()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._samples:
            # The gradient scaler has skipped the step.
            self._member.step(samples=0)
        self._samples, self._loss = 0, None
        self._own_steps += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        member = self._member
        if member.position >= state.max_steps:
            # The last round comes before the last evaluation and checkpoint.
            member.close()
        # A round may carry a slow member past a step at which it was to save.
        for state.global_step in range(self._position + 1, member.position + 1):
            self._flow.on_step_end(args, state, control, **given)
        self._position = member.position
        self._show_position(state)
        control.should_training_stop |= member.is_closed

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_training_stop:
            self._member.close()
            self._show_position(state)
        self._flow.on_epoch_end(args, state, control, **given)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._member.close()

    def _show_position(self, state: Any) -> None:
        state.global_step = self._member.position
        state.epoch = state.global_step / self._steps_per_epoch


def _samples_of(inputs: Any, args: Any) -> int:
    """A collator may put all samples in one row, or as DPO's does, each in two."""
    rows, most = count_samples(inputs), int(args.train_batch_size)
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        return rows
    is_flattened = rows == 1 and "position_ids" in inputs
    return most if is_flattened else min(rows, most)


def _generation_batches(trainer: Any) -> tuple[int, int]:
    """TRL's online trainers load the prompts of several steps as one batch, and repeat
    that for each step. Returns how often, and for how many steps the batch is."""
    if not hasattr(trainer, "shuffle_dataset"):
        return 0, 1
    args = trainer.args
    steps = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
    return steps * getattr(args, "num_iterations", 1), steps
