"""A member's copy of the run's state, as it is saved, given to joiners and restored.

All ranks call every method.
"""

from collections import OrderedDict, UserDict
from typing import Any

import torch
from torch import Tensor

from zwerm import _room
from zwerm._training.digest import digest
from zwerm._training.modes import Mode, Parts
from zwerm._training.ranks import is_sharded, whole
from zwerm._training.rounds import Round
from zwerm._training.snapshot import map_tensors
from zwerm._training.trays import Trays
from zwerm.errors import InvalidArgument

VERSION = 1
_OF_THIS_MACHINE = {
    "params",
    "param_names",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
}


class HostState(UserDict[Any, Any]):
    """A part of a ``state_dict()`` that is to stay in main memory.

    accelerate moves every tensor that it finds in dicts and lists to the GPU. This is
    neither, until it is saved or copied.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.data.items())


class Replica:
    def __init__(self, parts: Parts, name: str, mode: Mode) -> None:
        self.mode = mode
        self.round = 0
        self.attempt: str | None = None
        self.samples = 0.0
        self.voters: tuple[str, ...] = ()
        """The members of that round."""
        self.was_forced = False
        self._parts = parts
        self._name = name

    def digest(self) -> int:
        """Only the first rank's means anything."""
        return digest(self.mode.shared())

    def apply(self, committed: Round, means: list[Tensor]) -> bool:
        counted = self.mode.apply(committed, means)
        self.round, self.attempt = committed.number, committed.attempt
        self.samples += committed.samples if counted else 0
        self.voters = tuple(committed.notes)
        self.was_forced = committed.is_forced
        return counted

    def save(self, own: bool) -> dict[str, Any]:
        """Unsharded. With ``own`` it is a checkpoint: a copy, in main memory."""
        parts = self._parts
        ours = {
            "version": VERSION,
            "mode": self._name,
            "round": self.round,
            "attempt": self.attempt,
            "samples": self.samples,
            **self.mode.save(own),
            "scheduler": parts.scheduler and parts.scheduler.state_dict(),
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
        if parts.ranks.speaks:
            return saved
        return {"zwerm": {"version": VERSION}, "state": {}, "param_groups": []}

    def restore(self, saved: Any) -> None:
        """From the first rank's ``saved``. Nothing changes if that does not fit."""
        parts = self._parts
        outline = parts.ranks.ask(lambda: self._outline(saved))
        saved = saved if parts.ranks.speaks else outline
        self._restore_inner(saved)
        if (ours := saved.get("zwerm")) is None:
            return
        self.mode.restore(ours)
        if parts.scheduler is not None and ours["scheduler"] is not None:
            parts.scheduler.load_state_dict(ours["scheduler"])
        is_same = ours["attempt"] == self.attempt
        self.voters = tuple(ours.get("voters", self.voters if is_same else ()))
        self.round, self.attempt = ours["round"], ours["attempt"]
        self.samples, self.was_forced = ours["samples"], ours.get("forced", False)

    def check_room(self, saved: Any, trays: Trays) -> None:
        """To take on a peer's state and train, while its snapshot is held."""
        self._check(saved)
        sizes = [self.mode.bytes_to_come(), trays.bytes_to_come()]
        # State that is here already is overwritten in place.
        if not self._parts.inner.state and self._parts.parameters[0].is_cpu:
            map_tensors(saved["state"], lambda tensor: sizes.append(tensor.nbytes))
        _room.check("taking on the run's state", sum(sizes))

    def round_of(self, saved: Any) -> int | None:
        """Of the first rank's ``saved``, unless that is a plain optimizer's."""

        def read() -> int | None:
            self._check(saved)
            number: int | None = saved.get("zwerm", {}).get("round")
            return number

        return self._parts.ranks.ask(read)

    def _outline(self, saved: Any) -> Any:
        """The tree with its tensors' shapes and types, and none of their values."""
        self._check(saved)
        return map_tensors(
            saved, lambda tensor: torch.empty_like(tensor, device="meta")
        )

    def _check(self, saved: Any) -> None:
        parts = self._parts
        if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
            raise InvalidArgument("that is not the state_dict() of an optimizer")
        if (ours := saved.get("zwerm")) is not None:
            if ours["version"] > VERSION:
                raise InvalidArgument(
                    "that state is of a later zwerm", "upgrade this one"
                )
            if "mode" not in ours:
                raise InvalidArgument(
                    "that state was saved by another rank than the first, and is empty"
                )
            if ours["mode"] != self._name:
                raise InvalidArgument(
                    f"that state is of mode {ours['mode']!r}, not {self._name!r}"
                )
            _check_alike(
                "the shapes of its parameters",
                [list(tensor.shape) for tensor in ours["shared"]],
                [list(parameter.shape) for parameter in parts.parameters],
            )
        _check_alike(
            "the sizes of its parameter groups",
            [len(group["params"]) for group in saved["param_groups"]],
            [len(group["params"]) for group in parts.inner.param_groups],
        )

    def _restore_inner(self, saved: dict[str, Any]) -> None:
        inner, ranks = self._parts.inner, self._parts.ranks
        everyone = [p for group in inner.param_groups for p in group["params"]]
        numbers = [n for group in saved["param_groups"] for n in group["params"]]
        owners = dict(zip(numbers, everyone, strict=True))

        def copy(value: Tensor, owner: Tensor | None, old: Any) -> Tensor:
            if owner is None or not value.dim() or value.shape != owner.shape:
                target = torch.empty(value.shape, dtype=value.dtype, device="cpu")
            elif isinstance(old, Tensor) and _can_hold(old, value, owner):
                target = old
            else:
                target = torch.empty_like(owner, dtype=value.dtype)
            ranks.write([target], [value])
            return target

        def copy_all(tree: Any, owner: Tensor | None = None, old: Any = None) -> Any:
            if isinstance(tree, Tensor):
                return copy(tree, owner, old)
            return map_tensors(tree, lambda value: copy(value, owner, None))

        def copy_state(own: Any, owner: Tensor | None) -> Any:
            if owner is None or not isinstance(own, dict):
                return copy_all(own, owner)
            old = inner.state.get(owner, {})
            return {k: copy_all(v, owner, old.get(k)) for k, v in own.items()}

        state = {n: copy_state(own, owners.get(n)) for n, own in saved["state"].items()}
        groups = [
            {
                **ours,
                **copy_all(
                    {k: v for k, v in theirs.items() if k not in _OF_THIS_MACHINE}
                ),
                "params": theirs["params"],
            }
            for ours, theirs in zip(
                inner.param_groups, saved["param_groups"], strict=True
            )
        ]
        inner.load_state_dict({"state": state, "param_groups": groups})


def _can_hold(old: Tensor, value: Tensor, owner: Tensor) -> bool:
    """Whether a parameter's state can be overwritten, and need not be held twice."""
    wanted = (value.dtype, owner.shape, owner.device, owner.layout, is_sharded(owner))
    return (old.dtype, old.shape, old.device, old.layout, is_sharded(old)) == wanted


def _check_alike(what: str, theirs: list[Any], ours: list[Any]) -> None:
    if theirs == ours:
        return
    pairs = enumerate(zip(theirs, ours, strict=False))
    first = next((f"number {i} is {a}, not {b}" for i, (a, b) in pairs if a != b), None)
    raise InvalidArgument(
        f"that state does not fit this optimizer, in {what}: "
        + (first or f"it has {len(theirs)}, not {len(ours)}")
    )
