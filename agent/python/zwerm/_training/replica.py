"""A member's copy of the run's state, as it is saved, given to joiners and restored.

All ranks call every method.
"""

from collections import OrderedDict, UserDict
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zwerm import _room
from zwerm._training import export, formats
from zwerm._training.buffers import ModelBuffers
from zwerm._training.digest import digest
from zwerm._training.loading import load_extra_state, load_optimizer
from zwerm._training.modes import Mode, Parts
from zwerm._training.outliers import Screen
from zwerm._training.ranks import is_sharded, whole
from zwerm._training.rounds import Round
from zwerm._training.snapshot import map_tensors
from zwerm._training.trays import Trays, type_name, wide


class HostState(UserDict[Any, Any]):
    """A part of a ``state_dict()`` that is to stay in main memory.

    accelerate moves every tensor that it finds in dicts and lists to the GPU. This is
    neither, until it is saved or copied.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.data.items())


class Verdict(NamedTuple):
    """What became of a committed round."""

    counted: bool
    outliers: dict[str, str]
    """Members, with reasons. If there are any, only the round's number has changed."""


class Replica:
    def __init__(
        self, parts: Parts, name: str, mode: Mode, buffers: ModelBuffers
    ) -> None:
        self.mode, self.buffers = mode, buffers
        self.round = 0
        self.attempt: str | None = None
        self.history: dict[str, Any] = {}
        """The rest of that round's position, which only the agents read."""
        self.samples = 0.0
        self.voters: tuple[str, ...] = ()
        """The members of that round."""
        self.was_forced = False
        self._parts = parts
        self._name = name
        self._screen = Screen(averages=name == "gradients")

    def digest(self) -> int:
        """Only the first rank's means anything."""
        buffers = map(whole, self.buffers.shared().values())
        return digest(chain(self.mode.shared(), buffers))

    @property
    def position(self) -> dict[str, Any]:
        return _position(vars(self))

    @property
    def root(self) -> torch.nn.Module | None:
        return self._parts.model.root

    def size(self) -> int:
        """Roughly that of a snapshot. Unlike the other methods, it is no collective."""
        shared = sum(p.numel() * wide(p).itemsize for p in self._parts.parameters)
        sizes = [shared * (2 if self._name == "diloco" else 1)]
        states = list(self._parts.inner.state.values())
        map_tensors(states, lambda t: sizes.append(t.numel() * t.itemsize))
        return sum(sizes)

    def save_with_frozen(self) -> dict[str, Any]:
        """A snapshot from which the model can be saved. It has ``frozen_weights`` of
        ``None`` if those are a base model, which the user has anyway."""
        saved, model, ranks = self.save(own=False), self._parts.model, self._parts.ranks
        if export.has_base(model):
            saved["zwerm"]["frozen_weights"] = None
            return saved
        saved["zwerm"]["frozen_weights"] = {
            # Sharded weights would not fit on one GPU together.
            name: value if ranks.is_alone else value.cpu()
            for name, value in model.frozen()
            if ranks.speaks and export.is_storable(value)
        }
        return saved

    def use(self, trays: list[Tensor]) -> None:
        self.mode.trays, self.buffers.trays = self._split(trays)

    def fill(self) -> dict[str, Any]:
        """Puts what is averaged into the trays, and returns fields for the note."""
        self.buffers.fill()
        return self.mode.fill() | self._parts.schedule.describe()

    def discard(self) -> None:
        """Drops what this member has computed since the last round that counted."""
        self.mode.discard()
        self.buffers.discard()

    def apply(self, committed: Round, means: list[Tensor]) -> Verdict:
        outliers = self._screen.outliers(committed)
        counted = not outliers and self.mix(committed, means)
        self._enter(committed)
        self.was_forced = committed.is_forced and not outliers
        if counted:
            self._screen.learn(committed)
        if not outliers:
            self._parts.schedule.follow(committed)
        return Verdict(counted, outliers)

    def mix(self, committed: Round, means: list[Tensor]) -> bool:
        """The part of ``apply`` that gossip has too. Says whether the round counted."""
        of_parameters, of_buffers = self._split(means)
        if counted := self.mode.apply(committed, of_parameters):
            self.buffers.apply(of_buffers)
            self.samples += committed.samples
        self._enter(committed)
        return counted

    def save(self, own: bool) -> dict[str, Any]:
        """Unsharded. With ``own`` it is a checkpoint: a copy, in main memory."""
        parts, model = self._parts, self._parts.model
        groups = model.names_in(parts.inner.param_groups)
        ours = {
            "version": formats.VERSION,
            "mode": self._name,
            "round": self.round,
            "attempt": self.attempt,
            "history": self.history,
            "samples": self.samples,
            "names": model.names,
            "groups": groups,
            "frozen": model.fingerprint,
            **self.mode.save(own),
            **self.buffers.save(own),
            **parts.schedule.save(own),
            "screen": self._screen.save(),
            "extra_state": {
                key: holder.state_dict()
                for key, holder in sorted(parts.extra_state.items())
            },
        }
        if not own:
            ours.update(
                voters=self.voters, forced=self.was_forced, digest=self.digest()
            )

        def unshard(tensor: Tensor) -> Tensor | None:
            value = whole(tensor)
            if not parts.ranks.speaks:
                return None
            return value.to("cpu", copy=own) if own or is_sharded(tensor) else value

        saved: dict[str, Any] = map_tensors(
            {"zwerm": ours, **parts.inner.state_dict()}, unshard
        )
        if not parts.ranks.speaks:
            empty = {"version": formats.VERSION}
            return {"zwerm": empty, "state": {}, "param_groups": []}
        if own:
            # As the optimizer's state is, so that a reader finds the two side by side.
            order = model.trained_among(list(chain(*groups)))
            saved["zwerm"] = formats.in_order(saved["zwerm"], order)
        else:
            saved["zwerm"] |= self._by_name(saved["zwerm"])
        return saved

    def restore(self, saved: Any) -> None:
        """From the first rank's ``saved``. Nothing changes if that does not fit."""
        parts = self._parts
        outline = parts.ranks.ask(lambda: self._outline(saved))
        saved = self._matched(saved) if parts.ranks.speaks else outline
        load_optimizer(parts, saved)
        if (ours := saved.get("zwerm")) is None:
            return
        if ours["version"] > 1:
            # It may hold the model itself, as its donor had it between rounds.
            load_extra_state(parts, ours["extra_state"])
            self.buffers.restore(ours)
        self.mode.restore(ours)
        self._screen.restore(ours.get("screen", {}))
        is_same = ours["attempt"] == self.attempt
        self.voters = tuple(ours.get("voters", self.voters if is_same else ()))
        self.round, self.attempt = ours["round"], ours["attempt"]
        self.history = dict(ours.get("history", {}))
        self.samples, self.was_forced = ours["samples"], ours.get("forced", False)
        parts.schedule.restore(ours)

    def repair(self, saved: Any) -> bool:
        """Takes only the parameters of the first rank's ``saved``, if it differs from
        this replica in nothing else that is shared. Says whether it does."""
        ranks = self._parts.ranks
        buffers = digest(map(whole, self.buffers.shared().values()))

        def fits() -> bool:
            ours = self._matched(saved)["zwerm"]
            is_same_round = (ours["round"], ours["attempt"]) == (
                self.round,
                self.attempt,
            )
            return is_same_round and digest(ours["buffers"].values()) == buffers

        if does_fit := ranks.ask(fits):
            values = saved["zwerm"]["shared"] if ranks.speaks else []
            ranks.write(self._parts.parameters, values)
        return does_fit

    def check_room(self, saved: Any, trays: Trays) -> None:
        """To take on a peer's state and train, while its snapshot is held."""
        self._matched(saved)
        sizes = [self.mode.bytes_to_come(), trays.bytes_to_come()]
        if self._parts.parameters[0].is_cpu:
            # The optimizer's state that is here already is overwritten in place.
            state = {} if self._parts.inner.state else saved["state"]
            copied = [state, saved["zwerm"].get("extra_state")]
            map_tensors(copied, lambda tensor: sizes.append(tensor.nbytes))
        _room.check("taking on the run's state", sum(sizes))

    def position_of(self, saved: Any) -> dict[str, Any] | None:
        """Of the first rank's ``saved``, unless that is a plain optimizer's."""

        def read() -> dict[str, Any] | None:
            ours = self._matched(saved).get("zwerm")
            return ours and _position(ours)

        return self._parts.ranks.ask(read)

    def _enter(self, committed: Round) -> None:
        self.round, self.attempt = committed.number, committed.attempt
        self.history, self.voters = committed.history, tuple(committed.notes)

    def _split(self, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Into those for the parameters, and those for the buffers."""
        count = len(self._parts.parameters)
        return tensors[:count], tensors[count:]

    def _by_name(self, ours: dict[str, Any]) -> dict[str, Any]:
        """The shared model, for a reader of the snapshot that has no script.

        ``model`` has the tensors of ``shared`` and ``buffers`` again, and so takes no
        room. Some are kept wider than the model holds them, which ``dtypes`` says.
        """
        model = self._parts.model
        listed = model.listed_names()
        names = [listed[name] for name in model.names]
        held = dict(zip(names, model.parameters, strict=True))
        held |= {name: slot.get() for name, slot in model.buffers.items()}
        return {
            "model": dict(zip(names, ours["shared"], strict=True)) | ours["buffers"],
            "dtypes": {name: type_name(tensor) for name, tensor in held.items()},
            "tied": model.tied(),
        }

    def _outline(self, saved: Any) -> Any:
        """The tree with its tensors' shapes and types, and none of their values."""
        saved = self._matched(saved)
        outline = map_tensors(saved, lambda t: torch.empty_like(t, device="meta"))
        # A learning rate may be a tensor, and every rank's scheduler needs its value.
        for key in ("scheduler", "schedule"):
            if key in saved.get("zwerm", ()):
                outline["zwerm"][key] = map_tensors(saved["zwerm"][key], Tensor.clone)
        return outline

    def _matched(self, saved: Any) -> dict[str, Any]:
        parts = self._parts
        found = formats.matched(
            saved, parts.model, parts.inner.param_groups, self._name
        )
        if (ours := found.get("zwerm")) is not None and ours["version"] > 1:
            formats.check_buffers(ours["buffers"], self.buffers.shapes)
            formats.check_same("extra_state", ours["extra_state"], parts.extra_state)
        return found


def _position(of: Mapping[str, Any]) -> dict[str, Any]:
    """A state of the first format has no history."""
    return {**of.get("history", {}), "round": of["round"], "attempt": of["attempt"]}
