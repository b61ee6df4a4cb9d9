"""Checks that a saved state fits this optimizer, and matches its tensors by name.

Start at ``matched``. A saved state is a torch optimizer's ``state_dict()`` with one
more entry, ``zwerm``, which ``Replica.save`` writes. Version 1 of that entry has no
names, and its tensors are in the optimizer's order.
"""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

from zwerm._training.model import Model
from zwerm.errors import InvalidArgument

VERSION = 2
_BY_PARAMETER = ("shared", "momentum", "own")
"""The lists that have a tensor for each of ``names``, or are empty."""


def in_order(ours: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Returns a ``zwerm`` entry with its per-parameter lists ordered by ``names``."""
    index = {name: k for k, name in enumerate(ours["names"])}
    lists = {key: ours[key] for key in _BY_PARAMETER if ours.get(key)}
    ordered = {key: [own[index[name]] for name in names] for key, own in lists.items()}
    return {**ours, **ordered, "names": names}


def matched(
    saved: Any, model: Model, groups: list[dict[str, Any]], mode: str
) -> dict[str, Any]:
    """Returns ``saved`` with its tensors in this model's order, or raises.

    The result also has ``groups``: the parameter names of each saved group. ``saved``
    may be a plain optimizer's state, without a ``zwerm`` entry.
    """
    if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
        raise InvalidArgument("that is not the state_dict() of an optimizer")
    own_names = model.names_in(groups)
    if (ours := saved.get("zwerm")) is None:
        names = _names_from_torch(saved, model) or _names_by_order(saved, own_names)
        _check_groups(names, own_names, model)
        return {**saved, "groups": names}
    _check_version_and_mode(ours, mode)
    if ours["version"] == 1:
        ours = _upgrade_version_1(ours, model.trained_among(list(chain(*own_names))))
    else:
        check_same("trained parameters", ours["names"], model.names)
        _check_frozen_weights(ours["frozen"], model.fingerprint)
    shapes = {
        n: list(p.shape) for n, p in zip(model.names, model.parameters, strict=True)
    }
    _check_equal(
        "the shapes of its parameters",
        [list(tensor.shape) for tensor in ours["shared"]],
        [shapes[name] for name in ours["names"]],
    )
    names = ours.get("groups") or _names_by_order(saved, own_names)
    _check_groups(names, own_names, model)
    return {**saved, "zwerm": in_order(ours, model.names), "groups": names}


def check_same(what: str, theirs: Collection[str], ours: Collection[str]) -> None:
    """Raises unless the saved names, ``theirs``, are the same set as ``ours``."""
    if lacking := sorted(set(ours) - set(theirs)):
        raise _mismatch(f"its {what}", f"it lacks {lacking[0]}")
    if surplus := sorted(set(theirs) - set(ours)):
        raise _mismatch(f"its {what}", f"it has {surplus[0]}, which is not here")


def check_buffers(theirs: Mapping[str, Any], shapes: Mapping[str, Any]) -> None:
    check_same("buffers", theirs, shapes)
    for name, shape in shapes.items():
        if theirs[name].shape != shape:
            difference = f"{name} is {list(theirs[name].shape)}, not {list(shape)}"
            raise _mismatch("its buffers", difference)


def _check_version_and_mode(ours: Mapping[str, Any], mode: str) -> None:
    if ours["version"] > VERSION:
        raise InvalidArgument("that state is of a later zwerm", "upgrade this one")
    if "mode" not in ours:
        raise InvalidArgument(
            "that state was saved by another rank than the first, and is empty"
        )
    if ours["mode"] != mode:
        raise InvalidArgument(f"that state is of mode {ours['mode']!r}, not {mode!r}")


def _check_frozen_weights(theirs: str | None, ours: str | None) -> None:
    if theirs != ours:
        raise InvalidArgument(
            "that state was trained on other frozen weights than this model has: "
            f"their fingerprint is {theirs}, not {ours}",
            "load the same base model, in the same precision",
        )


def _upgrade_version_1(ours: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Adds the names, and estimates the run's step count, which version 1 lacks."""
    count = ours["round"] if ours["mode"] == "gradients" else ours.get("steps", 0)
    scheduler = ours["scheduler"] if isinstance(ours["scheduler"], dict) else {}
    return {**ours, "names": names, "position": scheduler.get("last_epoch", count)}


def _names_from_torch(saved: dict[str, Any], model: Model) -> list[list[str]] | None:
    """Returns the groups' names by torch's ``param_names``, if the model has all."""
    names = []
    for group in saved["param_groups"]:
        known = list(filter(None, map(model.resolve, group.get("param_names", ()))))
        if len(known) != len(group["params"]):
            return None
        names.append(known)
    return names


def _names_by_order(saved: dict[str, Any], own: list[list[str]]) -> list[list[str]]:
    """Assumes that the saved groups list the same parameters as ours, in order."""
    _check_equal(
        "the sizes of its parameter groups",
        [len(group["params"]) for group in saved["param_groups"]],
        [len(group) for group in own],
    )
    return own


def _check_groups(theirs: list[list[str]], ours: list[list[str]], model: Model) -> None:
    """Raises unless both sides group the trained parameters alike."""

    def partition(groups: list[list[str]]) -> set[tuple[str, ...]]:
        return {tuple(sorted(model.trained_among(group))) for group in groups} - {()}

    if different := sorted(partition(ours) - partition(theirs)):
        difference = f"{different[0][0]} is grouped with other parameters"
        raise _mismatch("its parameter groups", difference)


def _check_equal(what: str, theirs: list[Any], ours: list[Any]) -> None:
    if theirs == ours:
        return
    pairs = enumerate(zip(theirs, ours, strict=False))
    first = next((f"number {i} is {a}, not {b}" for i, (a, b) in pairs if a != b), None)
    raise _mismatch(what, first or f"it has {len(theirs)}, not {len(ours)}")


def _mismatch(what: str, difference: str) -> InvalidArgument:
    return InvalidArgument(
        f"that state does not fit this optimizer, in {what}: {difference}"
    )
