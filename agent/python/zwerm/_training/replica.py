"""A member's copy of the run's state: updates it by rounds, saves and restores it.

All ranks call every method.

A round calls ``Replica.stage`` and then ``apply``. Checkpoints and joiners use ``save``
and ``restore``.
"""

from collections import OrderedDict, UserDict
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zwerm import _host_memory
from zwerm._training import export, state_format
from zwerm._training.buffers import ModelBuffers
from zwerm._training.components import Components
from zwerm._training.digest import digest
from zwerm._training.dtypes import accumulation_dtype, dtype_name
from zwerm._training.loading import load_extra_state, load_optimizer
from zwerm._training.modes.base import Mode
from zwerm._training.outliers import OutlierDetector
from zwerm._training.ranks import is_sharded, unsharded
from zwerm._training.rounds import Round
from zwerm._training.staging import StagingBuffers
from zwerm._training.tree import map_tensors


class HostState(UserDict[Any, Any]):
    """A part of a ``state_dict()`` that must stay in host memory.

    accelerate moves every tensor that it finds in a dict or list to the GPU. This is
    neither, and becomes an ``OrderedDict`` when it is pickled or copied.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.data.items())


class RoundOutcome(NamedTuple):
    """What applying a committed round did."""

    counted: bool
    outliers: dict[str, str]
    """Members, with reasons. If there are any, only the round's number has changed."""


class Replica:
    """The parameters, buffers, optimizer state and schedule, as of ``round``."""

    def __init__(
        self, components: Components, mode_name: str, mode: Mode, buffers: ModelBuffers
    ) -> None:
        self.mode = mode
        self.buffers = buffers
        self.round = 0
        self.attempt: str | None = None
        """The id of that round's result."""
        self.history: dict[str, Any] = {}
        """The rest of that round's position, which only the agents read."""
        self.samples = 0.0
        self.voters: tuple[str, ...] = ()
        """The members of that round."""
        self.was_forced = False
        """Whether that round was requested, by ``sync()`` or an operator."""
        self._components = components
        self._mode_name = mode_name
        self._outlier_detector = OutlierDetector(
            averages_gradients=mode_name == "gradients"
        )

    def digest(self) -> int:
        """Returns a checksum of the shared tensors. Only the leader's is valid."""
        buffers = map(unsharded, self.buffers.shared().values())
        return digest(chain(self.mode.shared(), buffers))

    @property
    def position(self) -> dict[str, Any]:
        """The state's place in the run's history, in the form that agents compare."""
        state = {"history": self.history, "round": self.round, "attempt": self.attempt}
        return _position(state)

    @property
    def root(self) -> torch.nn.Module | None:
        return self._components.model.root

    def estimate_bytes(self) -> int:
        """Estimates a snapshot's size. Unlike other methods, this is no collective."""
        shared = sum(
            p.numel() * accumulation_dtype(p).itemsize
            for p in self._components.parameters
        )
        sizes = [shared * (2 if self._mode_name == "diloco" else 1)]
        states = list(self._components.inner.state.values())
        map_tensors(states, lambda t: sizes.append(t.numel() * t.itemsize))
        return sum(sizes)

    def save_with_frozen(self) -> dict[str, Any]:
        """Returns a snapshot with the frozen weights, from which to export a model.

        ``frozen_weights`` is ``None`` if those are a base model, which the user has.
        """
        saved = self.save(with_local=False)
        model = self._components.model
        ranks = self._components.ranks
        if export.has_frozen_base(model):
            saved["zwerm"]["frozen_weights"] = None
            return saved
        saved["zwerm"]["frozen_weights"] = {
            # Sharded weights would not fit on one GPU together.
            name: value if ranks.is_alone else value.cpu()
            for name, value in model.frozen()
            if ranks.is_leader and export.is_storable(value)
        }
        return saved

    def set_staging(self, staging: list[Tensor]) -> None:
        self.mode.staging, self.buffers.staging = self._split(staging)

    def stage(self) -> dict[str, Any]:
        """Writes the contribution to the staging buffers. Returns metadata fields."""
        self.buffers.stage()
        return self.mode.stage() | self._components.schedule.metadata_fields()

    def discard(self) -> None:
        """Drops what this member has computed since the last round that counted."""
        self.mode.discard()
        self.buffers.discard()

    def apply(self, committed: Round, means: list[Tensor]) -> RoundOutcome:
        """Applies a committed round, unless it has outliers, and syncs the schedule."""
        outliers = self._outlier_detector.outliers(committed)
        counted = not outliers and self.apply_means(committed, means)
        self._advance_to(committed)
        self.was_forced = committed.is_forced and not outliers
        if counted:
            self._outlier_detector.record(committed)
        if not outliers:
            self._components.schedule.sync_to_round(committed)
        return RoundOutcome(counted, outliers)

    def apply_means(self, committed: Round, means: list[Tensor]) -> bool:
        """Updates the parameters and buffers. Returns whether the round counted."""
        of_parameters, of_buffers = self._split(means)
        if counted := self.mode.apply(committed, of_parameters):
            self.buffers.apply(of_buffers)
            self.samples += committed.samples
        self._advance_to(committed)
        return counted

    def save(self, with_local: bool) -> dict[str, Any]:
        """Returns the unsharded state on the leader, and an empty one elsewhere.

        With ``with_local`` it is the user's checkpoint: a copy in host memory,
        including the work since the last round. Without, it is a snapshot of the shared
        state.
        """
        components = self._components
        model = self._components.model
        groups = model.names_in(components.inner.param_groups)
        zwerm_state = {
            "version": state_format.VERSION,
            "mode": self._mode_name,
            "round": self.round,
            "attempt": self.attempt,
            "history": self.history,
            "samples": self.samples,
            "names": model.names,
            "groups": groups,
            "frozen": model.fingerprint,
            **self.mode.save(with_local),
            **self.buffers.save(with_local),
            **components.schedule.save(with_local),
            "screen": self._outlier_detector.save(),
            "extra_state": {
                key: holder.state_dict()
                for key, holder in sorted(components.extra_state.items())
            },
        }
        if not with_local:
            zwerm_state.update(
                voters=self.voters, forced=self.was_forced, digest=self.digest()
            )

        def unshard(tensor: Tensor) -> Tensor | None:
            value = unsharded(tensor)
            if not components.ranks.is_leader:
                return None
            return (
                value.to("cpu", copy=with_local)
                if with_local or is_sharded(tensor)
                else value
            )

        saved: dict[str, Any] = map_tensors(
            {"zwerm": zwerm_state, **components.inner.state_dict()}, unshard
        )
        if not components.ranks.is_leader:
            empty = {"version": state_format.VERSION}
            return {"zwerm": empty, "state": {}, "param_groups": []}
        if with_local:
            # Use the order of the optimizer's state, so that the two line up.
            order = model.trained_among(list(chain(*groups)))
            saved["zwerm"] = state_format.in_order(saved["zwerm"], order)
        else:
            saved["zwerm"] |= self._exported_model(saved["zwerm"])
        return saved

    def restore(self, saved: Any) -> None:
        """Loads the leader's ``saved``. Nothing changes if that does not fit."""
        components = self._components
        outline = components.ranks.from_leader(lambda: self._outline(saved))
        saved = self._matched(saved) if components.ranks.is_leader else outline
        load_optimizer(components, saved)
        if (zwerm_state := saved.get("zwerm")) is None:
            return
        if zwerm_state["version"] > 1:
            # Extra state may include the model, so it is loaded before the parameters.
            load_extra_state(components, zwerm_state["extra_state"])
            self.buffers.restore(zwerm_state)
        self.mode.restore(zwerm_state)
        self._outlier_detector.restore(zwerm_state.get("screen", {}))
        is_same = zwerm_state["attempt"] == self.attempt
        self.voters = tuple(zwerm_state.get("voters", self.voters if is_same else ()))
        self.round = zwerm_state["round"]
        self.attempt = zwerm_state["attempt"]
        self.history = dict(zwerm_state.get("history", {}))
        self.samples = zwerm_state["samples"]
        self.was_forced = zwerm_state.get("forced", False)
        components.schedule.restore(zwerm_state)

    def repair(self, saved: Any) -> bool:
        """Loads only the parameters of the leader's ``saved``, if the rest is equal.

        Returns whether they were loaded.
        """
        ranks = self._components.ranks
        buffers = digest(map(unsharded, self.buffers.shared().values()))

        def fits() -> bool:
            zwerm_state = self._matched(saved)["zwerm"]
            is_same_round = (zwerm_state["round"], zwerm_state["attempt"]) == (
                self.round,
                self.attempt,
            )
            return is_same_round and digest(zwerm_state["buffers"].values()) == buffers

        if does_fit := ranks.from_leader(fits):
            values = saved["zwerm"]["shared"] if ranks.is_leader else []
            ranks.copy_from_leader(self._components.parameters, values)
        return does_fit

    def check_memory(self, saved: Any, staging: StagingBuffers) -> None:
        """Raises if the host lacks memory to load a snapshot and then train."""
        self._matched(saved)
        sizes = [self.mode.unallocated_bytes(), staging.unallocated_bytes()]
        if self._components.parameters[0].is_cpu:
            # The optimizer's state that is here already is overwritten in place.
            state = {} if self._components.inner.state else saved["state"]
            copied = [state, saved["zwerm"]["extra_state"]]
            map_tensors(copied, lambda tensor: sizes.append(tensor.nbytes))
        _host_memory.require("taking on the run's state", sum(sizes))

    def position_of(self, saved: Any) -> dict[str, Any] | None:
        """Returns the position of the leader's ``saved``, if it has one."""

        def read() -> dict[str, Any] | None:
            zwerm_state = self._matched(saved).get("zwerm")
            return zwerm_state and _position(zwerm_state)

        return self._components.ranks.from_leader(read)

    def _advance_to(self, committed: Round) -> None:
        self.round = committed.number
        self.attempt = committed.attempt
        self.history = committed.history
        self.voters = tuple(committed.metadata)

    def _split(self, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Splits tensors into those for the parameters, and those for the buffers."""
        count = len(self._components.parameters)
        return tensors[:count], tensors[count:]

    def _exported_model(self, zwerm_state: dict[str, Any]) -> dict[str, Any]:
        """Returns the shared model by tensor name, for export without a script.

        ``model`` refers to the tensors of ``shared`` and ``buffers``, and so takes no
        space. Some are stored wider than the model holds them, so ``dtypes`` has its
        own.
        """
        model = self._components.model
        listed = model.listed_names()
        names = [listed[name] for name in model.names]
        held = dict(zip(names, model.parameters, strict=True))
        held |= {name: slot.get() for name, slot in model.buffers.items()}
        return {
            "model": dict(zip(names, zwerm_state["shared"], strict=True))
            | zwerm_state["buffers"],
            "dtypes": {name: dtype_name(tensor) for name, tensor in held.items()},
            "tied": model.tied(),
        }

    def _outline(self, saved: Any) -> Any:
        """Returns ``saved`` with meta tensors, to broadcast to the other ranks."""
        saved = self._matched(saved)
        outline = map_tensors(saved, lambda t: torch.empty_like(t, device="meta"))
        # A learning rate may be a tensor, and every rank's scheduler needs its value.
        for key in ("scheduler", "schedule"):
            if key in saved.get("zwerm", ()):
                outline["zwerm"][key] = map_tensors(saved["zwerm"][key], Tensor.clone)
        return outline

    def _matched(self, saved: Any) -> dict[str, Any]:
        """Returns ``saved`` in this model's order, or raises if it does not fit."""
        components = self._components
        found = state_format.matched(
            saved, components.model, components.inner.param_groups, self._mode_name
        )
        zwerm_state = found.get("zwerm")
        if zwerm_state is not None and zwerm_state["version"] > 1:
            state_format.check_buffers(zwerm_state["buffers"], self.buffers.shapes)
            state_format.check_same(
                "extra_state", zwerm_state["extra_state"], components.extra_state
            )
        return found


def _position(state: Mapping[str, Any]) -> dict[str, Any]:
    """Extracts a state's position. Version 1 has no ``history``."""
    return {
        **state.get("history", {}),
        "round": state["round"],
        "attempt": state["attempt"],
    }
