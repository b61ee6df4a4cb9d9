"""The optimizer: training across machines by wrapping the one that a script has."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from zwerm import _arguments, _failure, _room
from zwerm._connection import find_socket
from zwerm._training import options
from zwerm._training.buffers import AveragedBuffers, MixedBuffers
from zwerm._training.checkpoints import Checkpoints
from zwerm._training.discovery import find_model
from zwerm._training.gossiper import Gossiper
from zwerm._training.lifetime import Lifetime, check_unwrapped
from zwerm._training.link import Link
from zwerm._training.model import Model, trainable
from zwerm._training.modes import Gradients, Outer, Parts, Take
from zwerm._training.overflow import unscale
from zwerm._training.pace import Pace
from zwerm._training.ranks import Ranks
from zwerm._training.replica import HostState, Replica
from zwerm._training.rounds import Lineage
from zwerm._training.schedule import Schedule
from zwerm._training.speaker import Speaker
from zwerm._training.trainee import Trainee
from zwerm._training.trays import Trays, labels, layout, wide
from zwerm.errors import Error, InvalidArgument

if TYPE_CHECKING:
    from typing import Self

Callback = TypeVar("Callback", bound=Callable[..., object])

_HOST_COPIES = {"gradients": 2, "gossip": 2, "local": 3, "diloco": 4}
"""Of the parameters: what is sent, what comes back, the anchor and its momentum."""


class Optimizer(torch.optim.Optimizer):
    """Makes ``optimizer`` train together with the other members of ``run``.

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

    # A gradient scaler then calls step() after an overflow too, so that the others need
    # not wait for this member.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        run: str,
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
        inner = options.optimizer(optimizer)
        options.check_model(model)
        extra_state = options.extra_state(extra_state)
        _arguments.check_names(run, codec, bandwidth)
        cadence = options.cadence(mode, sync_every, target_batch_size)
        rule = options.outer_rule(mode, outer_lr, outer_momentum)
        accumulate_on = options.accumulate_on(mode, accumulate_on)
        least = _arguments.size(
            "min_members", 2 if min_members is None else min_members
        )
        limit = _arguments.timeout(timeout)
        checkpointing = options.checkpointing(checkpoint_every)
        rule_of_quorum = options.quorum(quorum)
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
            _arguments.size("batch_size_per_step", batch_size_per_step)
        schedulers = options.schedulers(scheduler)
        self.optimizer = inner
        """The one that is wrapped. For a list, its ``optimizers`` are those."""
        self.run, self.mode = run, mode
        self._batch_size = batch_size_per_step
        self._needs_samples = target_batch_size is not None
        self._is_model_checked = False
        parameters = trainable(inner)
        ranks = Ranks(process_group, parameters)
        roots = find_model(parameters) if model is None else {"": model}
        named = Model(roots, inner, extra_state)
        check_unwrapped(named)
        ranks.ask(lambda: _check_room(mode, parameters))
        schedule = Schedule(inner, named, schedulers)
        self._parts = Parts(inner, named, ranks, schedule, extra_state, max_grad_norm)
        self._trainee: Trainee | Gossiper
        if mode == "gossip":
            terms = _arguments.to_share(run, rank, codec, min_members)
            path = find_socket(agent)
            mixed = MixedBuffers(named, ranks, changing_buffers)
            self._trainee = Gossiper(self._parts, mixed, path, terms, cadence, limit)
            self._lifetime = Lifetime(run, self._parts, self._trainee)
            return
        buffers = AveragedBuffers(named, ranks, changing_buffers)
        request = {
            "run": run,
            "target_group_size": None,
            "min_group_size": least,
            "may_remain": min_members is None,
            "codec": codec,
            "role": "client" if client else "full",
            "bandwidth": bandwidth,
        }

        def attach(lineage: Lineage) -> Speaker:
            said = labels(mode, inner, named)
            shapes = layout(named, said, buffers.exchanged(), widens=True)
            trays = Trays(shapes, parameters)
            link = Link(find_socket(agent), request, trays, lineage, limit)
            checkpoints = Checkpoints(link, checkpointing, replica)
            return Speaker(link, Pace(cadence), checkpoints, least)

        accumulates = mode == "gradients"
        target = cadence.samples if accumulates else None
        policy = options.Policy(limit, target, rule_of_quorum)
        with torch.no_grad():
            rules = (
                Gradients(self._parts, accumulate_on)
                if accumulates
                else Outer(self._parts, rule)
            )
            replica = Replica(self._parts, mode, rules, buffers)
            self._trainee = trainee = Trainee(
                self._parts, replica, attach, policy, checkpointing, run
            )
            self._lifetime = Lifetime(run, self._parts, trainee)
            try:
                trainee.level()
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
        """Makes use of the gradients, and has a round if one is due.

        ``samples`` is this rank's batch size, and weighs it. ``loss`` is for the
        console's plot. Gradients that are not finite are left out. A member that finds
        itself behind loads the run's state instead.
        """
        try:
            count, value = self._samples(samples), options.loss(loss)
            trainee = self._open_trainee()
            self._parts.model.check_trained()
            with torch.no_grad():
                self._check_model()
                is_usable = trainee.check_start() or closure is not None
            with self._lifetime.stepping(), self._parts.schedule.step():
                return self._step(closure, count, value, is_usable)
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
        trainee, parts = self._trainee, self._parts
        take: Take = trainee.replica.mode.take
        if closure and self.mode != "gradients":
            # The wrapped optimizer may call it many times, as L-BFGS does.
            result, take, is_finite = parts.step(closure), lambda *_: None, True
        else:
            with torch.enable_grad():
                result = closure() if closure else None
            with torch.no_grad():
                is_finite = unscale(parts.parameters, vars(self).get("grad_scale"))
        overflowed = not is_finite or bool(vars(self).get("found_inf", False))
        total, overflows, losses, reporters = parts.ranks.add_up(
            [samples, overflowed, loss or 0.0, loss is not None]
        )
        # A gradient scaler finds its scale by overflowing now and then.
        if overflows and "found_inf" not in vars(self):
            trainee.note_not_finite()
        loss = losses / reporters if reporters else None
        with torch.no_grad():
            trainee.step(
                total, loss, take if total and is_usable and not overflows else None
            )
        return result

    def sync(self) -> None:
        """Has a round now, as at the end of training. All members must come to it."""
        trainee = self._open_trainee()
        with self._lifetime.stepping(), torch.no_grad():
            self._check_model()
            self._parts.schedule.prepare()
            trainee.sync()

    def report(self, loss: Any) -> None:
        """Gives the console a loss, where something else calls ``step()``."""
        # An ``on_round`` function may call this in the rounds of ``close()``.
        trainee = self._trainee if self._lifetime.is_stepping else self._open_trainee()
        trainee.report(options.loss(loss))

    def on_round(self, callback: Callback) -> Callback:
        """Calls it after each round and each catching up, when all hold the same state.

        It is given the round's number if it takes an argument.
        """
        if not callable(callback):
            raise InvalidArgument(f"on_round takes a function, not {callback!r}")
        takes_number = options.takes_argument(callback)

        def call(number: int) -> None:
            with torch.enable_grad():
                callback(number) if takes_number else callback()

        self._trainee.callbacks.append(call)
        return callback

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that resuming needs, the trained parameters included.

        It is unsharded, and only the first rank's holds anything. If the parameters are
        sharded, all ranks must call this.
        """
        with torch.no_grad():
            saved = self._trainee.replica.save(own=True)
        self._trainee.save_pace(saved["zwerm"], self.mode != "gradients")
        return saved | {key: HostState(saved[key]) for key in ("zwerm", "state")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from it, or from the run's state if that is of a later round. One of
        another history is refused.

        All ranks must call this, and the first rank's is the one that counts.
        """
        with torch.no_grad():
            self._open_trainee().restore(state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise InvalidArgument("a run's parameters are fixed when its optimizer is made")

    def close(self, *, wait: bool | None = None) -> None:
        """Shares what is left, and returns when all members have finished, with the
        run's final model in the parameters. All ranks must call it.

        With ``wait=False`` it leaves at once, and what has been computed since the last
        round is not shared. That is the default in another thread than the one that
        steps, and while an exception is on its way out.
        """
        self._lifetime.close(wait)

    @property
    def name(self) -> str:
        """This member's, as the console shows it."""
        return self._trainee.name

    @property
    def round(self) -> int:
        """The last round that the parameters include. It is the same on all members."""
        return self._trainee.replica.round

    @property
    def steps(self) -> int:
        """The run's count of optimizer steps, which is the schedule's position.

        A round makes it the same on all members: that of the one that got furthest. In
        ``gradients`` mode it counts the common steps, and in ``gossip`` this member's.
        """
        return self._parts.schedule.steps

    @property
    def total_samples(self) -> float:
        """Of all members, in all those rounds. In ``gossip``, of this member."""
        return self._trainee.replica.samples

    @property
    def members(self) -> list[str]:
        """Those of the last round."""
        return list(self._trainee.replica.voters)

    def __getattr__(self, name: str) -> Any:
        """``param_groups``, ``state`` and all else are the wrapped optimizer's."""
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

    def _open_trainee(self) -> Trainee | Gossiper:
        self._lifetime.check_open()
        return self._trainee

    def _samples(self, samples: float | None) -> float:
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
            self._parts.model.check_unchanged()
            self._is_model_checked = True


def _check_room(mode: str, parameters: list[torch.Tensor]) -> None:
    size = sum(p.numel() * wide(p).itemsize for p in parameters)
    _room.check(f"mode {mode!r} with these parameters", _HOST_COPIES[mode] * size)
