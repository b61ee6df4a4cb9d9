"""``zwerm.Optimizer``: wraps a torch optimizer so that it trains across machines.

Start at ``Optimizer.step``. It checks the gradients, and hands them to the mode's loop
in ``zwerm._training``, which runs the rounds.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from zwerm import _arguments, _failure, _host_memory
from zwerm._connection import find_socket
from zwerm._inspection import offer_stacks
from zwerm._training import options
from zwerm._training.allreduce_loop import AllReduceLoop
from zwerm._training.buffers import AveragedBuffers, MixedBuffers
from zwerm._training.checkpoints import Checkpoints
from zwerm._training.components import Components
from zwerm._training.discovery import find_model
from zwerm._training.dtypes import accumulation_dtype
from zwerm._training.gossip_loop import GossipLoop
from zwerm._training.layout import labels, layout
from zwerm._training.leader import Leader
from zwerm._training.lifetime import Lifetime, check_unwrapped
from zwerm._training.model import Model, trainable
from zwerm._training.modes.base import GradientConsumer
from zwerm._training.modes.gradients import GradientAveraging
from zwerm._training.modes.outer import OuterStep
from zwerm._training.overflow import unscale
from zwerm._training.ranks import Ranks
from zwerm._training.replica import HostState, Replica
from zwerm._training.round_timer import RoundTimer
from zwerm._training.rounds import Lineage
from zwerm._training.schedule import Schedule
from zwerm._training.session import TrainingSession
from zwerm._training.staging import StagingBuffers
from zwerm.errors import Error, InvalidArgument

if TYPE_CHECKING:
    from typing import Self

Callback = TypeVar("Callback", bound=Callable[..., object])

_HOST_COPIES = {"gradients": 2, "gossip": 2, "local": 3, "diloco": 4}
"""How many host copies of the parameters each mode keeps. In order, they are for
sending, receiving, the last shared values, and the outer momentum."""


@dataclass(frozen=True)
class _LoopSettings:
    """The arguments of ``Optimizer`` from which the mode's loop is made."""

    cadence: options.Cadence
    outer_hyperparameters: tuple[float, float]
    accumulate_on: str
    min_group_size: int
    """``min_members``, or its default."""
    timeout: float | None
    checkpointing: options.Checkpointing
    quorum: str
    min_members: int | None
    changing_buffers: Collection[str]
    codec: str
    agent: "str | os.PathLike[str] | None"
    client: bool
    bandwidth: str | None
    rank: int | None


class Optimizer(torch.optim.Optimizer):
    """Makes ``optimizer`` train together with the other members of ``run``.

    Under ``zwerm launch``, ``run`` is the task's name by default.

    In ``mode`` ``gradients`` all take the same step, on the mean of their gradients. In
    ``local`` each steps alone, and the parameters are averaged now and then. ``diloco``
    applies the mean change by an outer SGD, with ``outer_lr`` and Nesterov's
    ``outer_momentum``. In ``gossip`` each steps alone, and mixes its parameters with
    its neighbours' as ``Sharing`` does, with that class's ``rank`` and ``codec``.

    ``optimizer`` may be a list, such as ``[muon, adamw]``. ``model`` gives the tensors
    their names, and has the buffers and frozen weights; by default it is the outermost
    module that holds the parameters. ``changing_buffers`` names large buffers that are
    not constant. Each value of ``extra_state`` has ``state_dict()`` and
    ``load_state_dict()``, and is saved and given to joiners.

    A round comes after ``sync_every`` steps, or after a time such as ``"5m"``, or when
    the run has ``target_batch_size`` samples. It needs ``min_members``, by default two
    for a run's start. Unless ``quorum="any"``, it also needs a majority of the last
    round's members, less those that are known to be gone. ``timeout`` bounds a round.

    The agents keep a checkpoint every ``checkpoint_every``, in rounds or as a time, and
    at the end. By default that is every 30 minutes, and a run that has ended is not
    resumed. With ``False`` they keep none.

    The ranks of ``process_group`` are one member. ``scheduler``, or a list of them, is
    stepped with the wrapped optimizer. ``max_grad_norm`` clips what that optimizer
    steps on. ``batch_size_per_step`` stands in for the ``samples`` of ``step()``.
    ``accumulate_on`` says where a round of several steps adds up its gradients: on the
    parameters' ``device``, on the ``host``, or with ``auto`` on a GPU that has room.
    The other arguments are those of ``Averager``.

    If the run is under way or has a checkpoint, making it loads the run's state into
    the parameters. In ``gossip``, its first round does that.
    """

    # This makes a gradient scaler call step() after an overflow too, so that the other
    # members need not wait for this one.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        run: str | None = None,
        mode: str = "gradients",
        sync_every: int | str | timedelta | None = None,
        *,
        model: torch.nn.Module | None = None,
        extra_state: Mapping[str, Any] | None = None,
        changing_buffers: Collection[str] = (),
        codec: str = "none",
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        target_batch_size: int | None = None,
        min_members: int | None = None,
        timeout: float | str | timedelta | None = None,
        quorum: str | None = None,
        checkpoint_every: int | str | timedelta | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        scheduler: Any = None,
        max_grad_norm: float | None = None,
        batch_size_per_step: int | None = None,
        accumulate_on: str = "auto",
        agent: "str | os.PathLike[str] | None" = None,
        client: bool = False,
        bandwidth: str | None = None,
        rank: int | None = None,
    ) -> None:
        # Validate all arguments first. `attach` relies on this to check its own.
        inner = options.optimizer(optimizer)
        options.check_model(model)
        extra_state = options.extra_state(extra_state)
        run = _arguments.run_name(run)
        _arguments.check_names(run, codec, bandwidth)
        settings = _LoopSettings(
            cadence=options.cadence(mode, sync_every, target_batch_size),
            outer_hyperparameters=options.outer_rule(mode, outer_lr, outer_momentum),
            accumulate_on=options.accumulate_on(mode, accumulate_on),
            min_group_size=_arguments.positive_int(
                "min_members",
                _default_members() if min_members is None else min_members,
            ),
            timeout=_arguments.timeout(timeout),
            checkpointing=options.checkpointing(checkpoint_every),
            quorum=options.quorum(quorum),
            min_members=min_members,
            changing_buffers=changing_buffers,
            codec=codec,
            agent=agent,
            client=client,
            bandwidth=bandwidth,
            rank=rank,
        )
        options.check_fits_mode(
            mode,
            rank,
            quorum=quorum == "majority",
            checkpoint_every=checkpoint_every,
            client=client,
            bandwidth=bandwidth,
        )
        max_grad_norm = options.max_grad_norm(max_grad_norm)
        if batch_size_per_step is not None:
            _arguments.positive_int("batch_size_per_step", batch_size_per_step)
        schedulers = options.schedulers(scheduler)

        self.optimizer = inner
        """The wrapped optimizer. For a list, ``optimizer.optimizers`` has them."""
        self.run = run
        self.mode = mode
        self._batch_size = batch_size_per_step
        self._needs_samples = target_batch_size is not None
        self._is_model_checked = False

        # Name the model's tensors, and find its schedulers.
        parameters = trainable(inner)
        ranks = Ranks(process_group, parameters)
        roots = find_model(parameters) if model is None else {"": model}
        named_model = Model(roots, inner, extra_state)
        check_unwrapped(named_model)
        ranks.from_leader(lambda: _check_memory(mode, parameters))
        schedule = Schedule(inner, named_model, schedulers)
        self._components = Components(
            inner, named_model, ranks, schedule, extra_state, max_grad_norm
        )

        # Making the mode's loop attaches to the agent, and so joins the run.
        self._loop: AllReduceLoop | GossipLoop
        if mode == "gossip":
            self._join_gossip_run(settings)
        else:
            self._join_allreduce_run(settings, parameters)
        leader = ranks.from_leader(os.getpid)
        if not ranks.is_leader:
            offer_stacks(find_socket(agent), self._lifetime, leader)

    def _join_gossip_run(self, settings: _LoopSettings) -> None:
        """Makes the loop of mode ``gossip``."""
        components = self._components
        request = _arguments.sharing_request(
            self.run, settings.rank, settings.codec, settings.min_members
        )
        path = find_socket(settings.agent)
        buffers = MixedBuffers(
            components.model, components.ranks, settings.changing_buffers
        )
        self._loop = GossipLoop(
            components, buffers, path, request, settings.cadence, settings.timeout
        )
        self._lifetime = Lifetime(self.run, components, self._loop)

    def _join_allreduce_run(
        self, settings: _LoopSettings, parameters: list[torch.Tensor]
    ) -> None:
        """Makes the loop of any other mode, and loads the run's state if it has one."""
        # `make_leader` must not refer to `self`, so that a dropped optimizer is freed.
        run = self.run
        mode = self.mode
        components = self._components
        model = components.model
        buffers = AveragedBuffers(model, components.ranks, settings.changing_buffers)
        request = _attach_request(run, settings)

        def make_leader(lineage: Lineage) -> Leader:
            parameter_labels = labels(mode, components.inner, model)
            shapes = layout(model, parameter_labels, buffers.exchanged(), widens=True)
            staging = StagingBuffers(shapes, parameters)
            session = TrainingSession(
                find_socket(settings.agent), request, staging, lineage, settings.timeout
            )
            checkpoints = Checkpoints(session, settings.checkpointing, replica)
            timer = RoundTimer(settings.cadence)
            return Leader(session, timer, checkpoints, settings.min_group_size)

        averages_gradients = mode == "gradients"
        target_samples = settings.cadence.samples if averages_gradients else None
        policy = options.Policy(settings.timeout, target_samples, settings.quorum)
        with torch.no_grad():
            mode_rules = (
                GradientAveraging(components, settings.accumulate_on)
                if averages_gradients
                else OuterStep(components, settings.outer_hyperparameters)
            )
            replica = Replica(components, mode, mode_rules, buffers)
            self._loop = loop = AllReduceLoop(
                components, replica, make_leader, policy, settings.checkpointing, run
            )
            self._lifetime = Lifetime(run, components, loop)
            try:
                loop.synchronize_state()
            except BaseException:
                self.close(wait=False)
                raise

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        samples: float | None = None,
        loss: Any = None,
    ) -> Any:
        """Uses the gradients, and has a round if one is due.

        ``samples`` is this rank's batch size, which is its weight in the mean. ``loss``
        is for the console's plot. Gradients that are not finite are left out. A member
        that finds itself behind loads the run's state instead.
        """
        try:
            batch_size = self._count_samples(samples)
            loss_value = options.loss(loss)
            loop = self._open_loop()
            self._components.model.check_trained()
            with torch.no_grad():
                self._check_model()
                is_usable = loop.check_start() or closure is not None
            with self._lifetime.stepping(), self._components.schedule.step():
                return self._step(closure, batch_size, loss_value, is_usable)
        except BaseException:
            # A gradient scaler removes these only if the step returns.
            for name in ("grad_scale", "found_inf"):
                vars(self).pop(name, None)
            raise

    def _step(
        self,
        closure: Callable[[], Any] | None,
        samples: float,
        loss: float | None,
        is_usable: bool,
    ) -> Any:
        """Runs the closure, unscales the gradients, and hands them to the loop."""
        loop = self._loop
        components = self._components
        consume_gradients: GradientConsumer = loop.replica.mode.consume_gradients
        if closure and self.mode != "gradients":
            # The wrapped optimizer may call it many times, as L-BFGS does.
            result = components.step(closure)
            consume_gradients = lambda *_: None
            is_finite = True
        else:
            with torch.enable_grad():
                result = closure() if closure else None
            with torch.no_grad():
                is_finite = unscale(components.parameters, vars(self).get("grad_scale"))
        overflowed = not is_finite or bool(vars(self).get("found_inf", False))
        total, overflows, losses, reporters = components.ranks.sum_over_ranks(
            [samples, overflowed, loss or 0.0, loss is not None]
        )
        # Under a gradient scaler overflows are normal, and are not reported.
        if overflows and "found_inf" not in vars(self):
            loop.record_not_finite()
        loss = losses / reporters if reporters else None
        with torch.no_grad():
            loop.step(
                total,
                loss,
                consume_gradients if total and is_usable and not overflows else None,
            )
        return result

    def sync(self) -> None:
        """Has a round now, as at the end of training. All members must call it."""
        loop = self._open_loop()
        with self._lifetime.stepping(), torch.no_grad():
            self._check_model()
            self._components.schedule.prepare()
            loop.sync()

    def report(self, loss: Any) -> None:
        """Reports a loss to the console, for when other code calls ``step()``."""
        # An ``on_round`` function may call this in the rounds of ``close()``.
        loop = self._loop if self._lifetime.is_stepping else self._open_loop()
        loop.report(options.loss(loss))

    def on_round(self, callback: Callback) -> Callback:
        """Registers a function to call after each round and each catch-up.

        All members then hold the same state. The function is given the round's number
        if it takes an argument.
        """
        if not callable(callback):
            raise InvalidArgument(f"on_round takes a function, not {callback!r}")
        takes_number = options.takes_argument(callback)

        def call(number: int) -> None:
            with torch.enable_grad():
                if takes_number:
                    callback(number)
                else:
                    callback()

        self._loop.callbacks.append(call)
        return callback

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of all that resuming needs, the trained parameters included.

        The state is unsharded, and is empty on all ranks but the first. If the
        parameters are sharded, all ranks must call this.
        """
        with torch.no_grad():
            saved = self._loop.replica.save(with_local=True)
        self._loop.save_timer(saved["zwerm"], self.mode != "gradients")
        return saved | {key: HostState(saved[key]) for key in ("zwerm", "state")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from ``state_dict``, or from the run's state if that is newer.

        A state from another history is refused. All ranks must call this, and the first
        rank's ``state_dict`` is used.
        """
        with torch.no_grad():
            self._open_loop().restore(state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise InvalidArgument("a run's parameters are fixed when its optimizer is made")

    def close(self, *, wait: bool | None = None) -> None:
        """Shares the remaining work, and waits until all members have finished.

        The parameters then hold the run's final model. All ranks must call this.

        With ``wait=False`` the member leaves at once, and its work since the last round
        is not shared. That is the default on any thread but the one that steps, and
        while an exception is propagating.
        """
        self._lifetime.close(wait)

    @property
    def name(self) -> str:
        """This member's name, as the console shows it."""
        return self._loop.name

    @property
    def round(self) -> int:
        """The last round that the parameters include. It is the same on all members."""
        return self._loop.replica.round

    @property
    def steps(self) -> int:
        """The run's count of optimizer steps, which the schedule follows.

        After a round, all members have the count of the one that got furthest. In
        ``gradients`` mode it counts the common steps, and in ``gossip`` this member's.
        """
        return self._components.schedule.steps

    @property
    def total_samples(self) -> float:
        """The samples of all members in all rounds; in ``gossip``, this member's."""
        return self._loop.replica.samples

    @property
    def members(self) -> list[str]:
        """The members of the last round."""
        return list(self._loop.replica.voters)

    def __getattr__(self, name: str) -> Any:
        """Forwards ``param_groups``, ``state`` and the rest to the wrapped one."""
        if name == "optimizer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise Error("an optimizer cannot be pickled", "save its state_dict()")

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        with _failure.leaving_block(error):
            self.close()

    def __repr__(self) -> str:
        return f"<Optimizer {self.name} of run {self.run!r}, {self.mode}>"

    def _open_loop(self) -> AllReduceLoop | GossipLoop:
        self._lifetime.check_open()
        return self._loop

    def _count_samples(self, samples: float | None) -> float:
        if samples is not None:
            return _arguments.not_negative("samples", samples)
        if self._batch_size is None and self._needs_samples:
            raise InvalidArgument(
                "target_batch_size needs to know each step's samples",
                "call step(samples=N), or give batch_size_per_step",
            )
        return self._batch_size or 1

    def _check_model(self) -> None:
        if not self._is_model_checked:
            self._components.model.check_unchanged()
            self._is_model_checked = True


def _default_members() -> int:
    """A run waits for two members to start, unless its task has only one node."""
    return 1 if os.environ.get("ZWERM_NUM_NODES") == "1" else 2


def _attach_request(run: str, settings: _LoopSettings) -> dict[str, Any]:
    """Returns the fields with which a member of an all-reduce mode attaches."""
    return {
        "run": run,
        "target_group_size": None,
        "min_group_size": settings.min_group_size,
        "may_go_below_min": settings.min_members is None,
        "codec": settings.codec,
        "role": "client" if settings.client else "full",
        "bandwidth": settings.bandwidth,
    }


def _check_memory(mode: str, parameters: list[torch.Tensor]) -> None:
    """Raises if the host lacks memory for this mode's copies of the parameters."""
    size = sum(p.numel() * accumulation_dtype(p).itemsize for p in parameters)
    _host_memory.require(
        f"mode {mode!r} with these parameters", _HOST_COPIES[mode] * size
    )
