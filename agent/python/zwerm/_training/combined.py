"""Several optimizers of one model, such as Muon and AdamW, behind the face of one."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import torch


class Combined(torch.optim.Optimizer):
    """Its groups are theirs, in order."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self.defaults = {
            key: value
            for key, value in optimizers[0].defaults.items()
            if all(key in each.defaults for each in optimizers)
        }
        self._optimizer_step_pre_hooks = optimizers[0]._optimizer_step_pre_hooks
        self._optimizer_step_post_hooks = optimizers[-1]._optimizer_step_post_hooks

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        for optimizer, own in self._deal(groups):
            optimizer.param_groups = own

    @property
    def state(self) -> Any:  # type: ignore[override]
        return dict(chain.from_iterable(each.state.items() for each in self.optimizers))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            result = closure() if closure else None
        for optimizer in self.optimizers:
            optimizer.step()
        return result

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """State that belongs to no parameter is kept under its optimizer's class."""
        state: dict[Any, Any] = {}
        groups: list[dict[str, Any]] = []
        for optimizer in self.optimizers:
            saved = optimizer.state_dict()
            first = sum(len(group["params"]) for group in groups)
            numbers, renumbered = _renumber(saved["param_groups"], first)
            groups += renumbered
            for key, value in saved["state"].items():
                state[numbers.get(key, (type(optimizer).__name__, key))] = value
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, own in self._deal(state_dict["param_groups"]):
            numbers, groups = _renumber(own, 0)
            state = {}
            for key, value in state_dict["state"].items():
                if key in numbers:
                    state[numbers[key]] = value
                elif isinstance(key, tuple) and key[0] == type(optimizer).__name__:
                    state[key[1]] = value
            optimizer.load_state_dict({"state": state, "param_groups": groups})

    def __repr__(self) -> str:
        return repr(self.optimizers)

    def _deal(
        self, groups: list[dict[str, Any]]
    ) -> Iterator[tuple[torch.optim.Optimizer, list[dict[str, Any]]]]:
        rest = iter(groups)
        for optimizer in self.optimizers:
            yield optimizer, list(islice(rest, len(optimizer.param_groups)))


def parts_of(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    return optimizer.optimizers if isinstance(optimizer, Combined) else [optimizer]


def _renumber(
    groups: list[dict[str, Any]], first: int
) -> tuple[dict[int, int], list[dict[str, Any]]]:
    old = chain.from_iterable(group["params"] for group in groups)
    new = {number: index for index, number in enumerate(old, first)}
    return new, [{**g, "params": [new[n] for n in g["params"]]} for g in groups]
