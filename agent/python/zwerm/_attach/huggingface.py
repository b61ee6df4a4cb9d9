"""Attaches transformers' ``Trainer``, and so also TRL's trainers.

A callback does most of the work. Callbacks see no batch, loss or exception, and cannot
replace the optimizer or the data. For those, methods that are meant for overriding are
wrapped on the trainer instance.

Start at ``install``. Then ``on_train_begin`` joins the run, ``_step`` takes each
optimizer step, and ``on_step_end`` moves the trainer to the run's step count.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderDispatcher  # type: ignore[import-untyped]
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from transformers import DefaultFlowCallback

from zwerm._attach import arguments
from zwerm._attach.loaders import LoaderUsage, count_samples, shard_loader
from zwerm._attach.member import TrainerMember, UncountedProgress
from zwerm._attach.optimizer_proxy import OptimizerProxy, install_proxies
from zwerm._training.options import takes_argument
from zwerm.errors import InvalidArgument


def install(trainer: Any, member: TrainerMember) -> None:
    """Hooks ``member`` into the trainer, in place of any earlier attachment."""
    _check_supported(trainer)
    for earlier in list(trainer.callback_handler.callbacks):
        if isinstance(earlier, _RunFlowCallback):
            earlier.uninstall()
    if trainer.optimizer is not None:
        arguments.check_optimizer(_unwrap_optimizer(trainer.optimizer))
        _check_covers_model(trainer.optimizer, trainer.model)
    callback = _RunFlowCallback(trainer, member)
    callback.replace_default_flow()
    callback.wrap_trainer_methods()


def _check_supported(trainer: Any) -> None:
    args = trainer.args
    use_ddp = "use DDP, which is torchrun's default"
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
    """Raises if the optimizer was made before the model got its trained parameters."""
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    missing = [name for name, p in trained.items() if id(p) not in held]
    # Without PEFT, a script may mean to train only some of what needs gradients.
    may_be_intended = not hasattr(model, "peft_config") and len(missing) < len(trained)
    if missing and not may_be_intended:
        class_name = type(_unwrap_optimizer(optimizer)).__name__
        raise InvalidArgument(
            f"the optimizer lacks {missing[0]}, which would never be trained: it was "
            "made before the model had that parameter, as before PEFT wrapped it",
            "in place of optimizers=, give the trainer optimizer_cls_and_kwargs="
            f'(torch.optim.{class_name}, {{"lr": ...}})',
        )


def _unwrap_optimizer(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer | OptimizerProxy):
        is_ours = isinstance(optimizer, OptimizerProxy)
        optimizer = optimizer.inner if is_ours else optimizer.optimizer
    return optimizer


class _SchedulerProxy:
    """The scheduler as the trainer sees it, whose ``step()`` does not advance it.

    ``zwerm.Optimizer`` steps the real scheduler, by the run's step count.
    """

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self._remembered_rates: list[float] | None = None

    def remember_rates(self) -> None:
        """Keeps this step's rates for the log, before the scheduler changes them."""
        self._remembered_rates = list(self.scheduler.get_last_lr())

    def get_last_lr(self) -> list[float]:
        return self._remembered_rates or self.scheduler.get_last_lr()

    def step(self) -> None:
        self._remembered_rates = None

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler":
            raise AttributeError(name)
        return getattr(self.scheduler, name)


class _StepCounts(NamedTuple):
    """The run's steps, and how many steps this member has taken itself."""

    run: int
    own: int


class _RunFlowCallback(DefaultFlowCallback):
    """Makes the trainer log, evaluate, save and stop by the run's steps.

    It replaces transformers' ``DefaultFlowCallback``, which decides those things. A
    round can advance the run by several steps, so the default flow is called once for
    each.
    """

    def __init__(self, trainer: Any, member: TrainerMember) -> None:
        self._trainer = trainer
        self._member = member
        self._default_flow: DefaultFlowCallback
        self._original_methods: dict[str, Any] = {}
        self._epochs = 1
        self._steps_per_epoch = 1
        self._handled_steps = 0
        """The last of the run's steps that the default flow was called for."""
        self._samples = 0
        """The samples of the micro-batches since the last step."""
        self._loss: Any = None
        """The sum of those micro-batches' losses."""
        self._own_steps = 0
        self._max_grad_norm: float | None = None
        """Set if the members' mean gradient is clipped, as under DDP."""
        self._loss_windows: dict[str, _StepCounts] = {}
        """For each logged loss, the step counts at its last log."""

    def replace_default_flow(self) -> None:
        """Removes the trainer's default flow, and inserts this callback first."""
        trainer = self._trainer
        self._default_flow = (
            trainer.pop_callback(DefaultFlowCallback) or DefaultFlowCallback()
        )
        trainer.callback_handler.callbacks.insert(0, self)

    def wrap_trainer_methods(self) -> None:
        """Patches the trainer. Each wrapper is given the original method first."""
        self._wrap("train", self._train)
        self._wrap("create_optimizer", self._create_optimizer)
        self._wrap("get_train_dataloader", self._get_train_dataloader)
        self._wrap("set_initial_training_values", self._set_initial_training_values)
        self._wrap("training_step", self._training_step)
        self._wrap("log", self._log)

    def uninstall(self) -> None:
        """Gives the trainer back its default flow and its own methods."""
        if not (self._member.has_joined or self._member.is_closed):
            raise arguments.attached_twice()
        callbacks = self._trainer.callback_handler.callbacks
        callbacks[callbacks.index(self)] = self._default_flow
        for name, method in self._original_methods.items():
            setattr(self._trainer, name, method)

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        original = self._original_methods[name] = getattr(self._trainer, name)
        wrapped = functools.wraps(original)(functools.partial(wrapper, original))
        setattr(self._trainer, name, wrapped)

    def _train(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs ``train()``, and leaves the run if that fails."""
        self._member.check_unused()
        trainer = self._trainer
        settings = self._trainer.args
        before = settings.max_grad_norm, settings.ignore_data_skip
        if self._member.shard_assignment:
            # The member's shard already begins where the run is in the data.
            settings.ignore_data_skip = True
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            # Before joining, stay open: the user may fix a wrong path and try again.
            if self._member.has_joined:
                self._member.leave(error)
            raise
        finally:
            settings.max_grad_norm, settings.ignore_data_skip = before
            if isinstance(trainer.lr_scheduler, _SchedulerProxy):
                trainer.lr_scheduler = trainer.lr_scheduler.scheduler

    def _create_optimizer(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Lets the trainer make its optimizer, and puts a proxy in its place."""
        trainer = self._trainer
        original(*args, **kwargs)
        inner = _unwrap_optimizer(trainer.optimizer)
        (trainer.optimizer,) = install_proxies([inner], self._member, self._step)
        return trainer.optimizer

    def _get_train_dataloader(self, original: Any) -> Any:
        """Returns the trainer's loader, limited to this member's shard of the data."""
        loader = original()
        shard_assignment = self._member.shard_assignment
        args = self._trainer.args
        if shard_assignment is None or self._member.is_closed:
            return loader
        is_dispatched = isinstance(loader, DataLoaderDispatcher)
        repeats, steps_per_batch = _generation_batches(self._trainer)
        usage = LoaderUsage(
            args.world_size,
            is_dispatched,
            batches_together=repeats,
            oversize=steps_per_batch,
        )
        if not hasattr(loader, "base_dataloader"):
            return shard_loader(loader, shard_assignment, usage)
        loader.base_dataloader = shard_loader(
            loader.base_dataloader, shard_assignment, usage
        )
        return loader

    def _set_initial_training_values(
        self, original: Any, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Lifts the limit on epochs, so that the run's step count ends the training."""
        self._epochs, self._steps_per_epoch, *others = original(*args, **kwargs)
        return sys.maxsize, self._steps_per_epoch, *others

    def _training_step(
        self, original: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs one micro-batch, and counts its samples and loss for the next step."""
        self._samples += _samples_of(inputs, self._trainer.args)
        loss = original(model, inputs, *args, **kwargs)
        # The trainer has divided the loss by the number of micro-batches, so the sum
        # is their mean.
        self._loss = loss if self._loss is None else self._loss + loss
        if self._max_grad_norm:
            # Turn the trainer's own clipping off until the step.
            self._trainer.args.max_grad_norm = 0.0
        return loss

    def _step(self, _inner: torch.optim.Optimizer, _closure: Any) -> None:
        """Steps the run, when the trainer calls ``step()`` on the optimizer's proxy."""
        samples, self._samples = self._samples, 0
        self._member.step(samples, self._loss)

    def _log(self, original: Any, logs: Any, *args: Any, **kwargs: Any) -> Any:
        """Corrects the logged mean losses, and logs them.

        The trainer divides its sum of losses by the run's steps since the last log, but
        the sum is only over the steps that this member took.
        """
        now = _StepCounts(run=self._trainer.state.global_step, own=self._own_steps)
        for key in self._loss_windows.keys() & logs.keys():
            last_log = self._loss_windows[key]
            run_steps = now.run - last_log.run
            own_steps = max(1, now.own - last_log.own)
            if run_steps:
                logs[key] *= run_steps / own_steps
            self._loss_windows[key] = now
        return original(logs, *args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Joins the run, and takes over the trainer's scheduler and clipping."""
        trainer = self._trainer
        member = self._member
        self._loss_windows = dict.fromkeys(
            ("loss", "train_loss"), _StepCounts(run=state.global_step, own=0)
        )
        scheduler = trainer.lr_scheduler
        # A scheduler that needs a metric stays with the trainer, which evaluates it.
        schedulers = [] if takes_argument(scheduler.step) else [scheduler]
        if member.averages_gradients and args.max_grad_norm:
            self._max_grad_norm = args.max_grad_norm
        batch_size = trainer.get_total_train_batch_size(args)
        member.join(
            trainer.model,
            schedulers,
            self._max_grad_norm,
            args.world_size,
            UncountedProgress(state.global_step, state.global_step * batch_size),
            state.max_steps,
        )
        if schedulers:
            trainer.lr_scheduler = _SchedulerProxy(scheduler)
        state.num_train_epochs = self._epochs
        self._handled_steps = member.run_steps
        self._sync_trainer_state(state)
        if member.run_steps >= state.max_steps:
            member.close()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._own_steps:
            # A checkpoint restores the RNG state of the member that saved it.
            self._member.reseed()

    def on_pre_optimizer_step(
        self, args: Any, state: Any, control: Any, **_: Any
    ) -> None:
        """Restores the clipping setting, and notes the learning rates for the log."""
        args.max_grad_norm = self._max_grad_norm or args.max_grad_norm
        if isinstance(self._trainer.lr_scheduler, _SchedulerProxy):
            self._trainer.lr_scheduler.remember_rates()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._samples:
            # The gradient scaler has skipped the step.
            self._member.step(samples=0)
        self._samples = 0
        self._loss = None
        self._own_steps += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Runs the default flow for each step that the run has advanced by."""
        member = self._member
        if member.run_steps >= state.max_steps:
            # The last round comes before the last evaluation and checkpoint.
            member.close()
        # A round may carry a slow member past a step at which it was to save.
        for step in range(self._handled_steps + 1, member.run_steps + 1):
            state.global_step = step
            self._default_flow.on_step_end(args, state, control, **given)
        self._handled_steps = member.run_steps
        self._sync_trainer_state(state)
        control.should_training_stop |= member.is_closed

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_training_stop:
            self._member.close()
            self._sync_trainer_state(state)
        self._default_flow.on_epoch_end(args, state, control, **given)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._member.close()

    def _sync_trainer_state(self, state: Any) -> None:
        """Sets the trainer's step and epoch to the run's."""
        state.global_step = self._member.run_steps
        state.epoch = state.global_step / self._steps_per_epoch


def _samples_of(inputs: Any, args: Any) -> int:
    """Counts the samples in a batch.

    That is not always its number of rows: a collator may pack every sample into one
    row, or make two rows of each sample, as in DPO.
    """
    rows = count_samples(inputs)
    batch_size = int(args.train_batch_size)
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        return rows
    is_flattened = rows == 1 and "position_ids" in inputs
    return batch_size if is_flattened else min(rows, batch_size)


def _generation_batches(trainer: Any) -> tuple[int, int]:
    """Returns how often a batch of prompts repeats, and how many steps it covers.

    TRL's online trainers load the prompts of several steps as one batch, and repeat
    that for each step. Other trainers get (0, 1).
    """
    if not hasattr(trainer, "shuffle_dataset"):
        return 0, 1
    args = trainer.args
    steps = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
    return steps * getattr(args, "num_iterations", 1), steps
