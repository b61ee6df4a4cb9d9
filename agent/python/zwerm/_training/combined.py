"""Presents several optimizers of one model, such as Muon and AdamW, as one."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import torch


class CombinedOptimizer(torch.optim.Optimizer):
    """An optimizer whose parameter groups are those of ``optimizers``, in order."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        # No super().__init__(): the groups and the state stay in the inner optimizers.
        self.optimizers = optimizers
        self.defaults = {
            key: value
            for key, value in optimizers[0].defaults.items()
            if all(key in inner.defaults for inner in optimizers)
        }
        # Hooks run once a step: before the first optimizer's, and after the last's.
        self._optimizer_step_pre_hooks = optimizers[0]._optimizer_step_pre_hooks
        self._optimizer_step_post_hooks = optimizers[-1]._optimizer_step_post_hooks

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for inner in self.optimizers for group in inner.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        for optimizer, own_groups in self._split_groups(groups):
            optimizer.param_groups = own_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return dict(
            chain.from_iterable(inner.state.items() for inner in self.optimizers)
        )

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
        """Merges the optimizers' states, and numbers their parameters consecutively.

        A state key that is not a parameter becomes (the optimizer's label, key).
        """
        state: dict[Any, Any] = {}
        groups: list[dict[str, Any]] = []
        for optimizer in self.optimizers:
            label = self._label(optimizer)
            saved = optimizer.state_dict()
            num_earlier_params = sum(len(group["params"]) for group in groups)
            new_ids, renumbered = _renumber(
                saved["param_groups"], first_id=num_earlier_params
            )
            groups += renumbered
            for key, value in saved["state"].items():
                state[new_ids.get(key, (label, key))] = value
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, own_groups in self._split_groups(state_dict["param_groups"]):
            new_ids, groups = _renumber(own_groups, first_id=0)
            state = {}
            for key, value in state_dict["state"].items():
                if key in new_ids:
                    state[new_ids[key]] = value
                elif isinstance(key, tuple) and key[0] == self._label(optimizer):
                    state[key[1]] = value
            optimizer.load_state_dict({"state": state, "param_groups": groups})

    def __repr__(self) -> str:
        return repr(self.optimizers)

    def _label(self, optimizer: torch.optim.Optimizer) -> str:
        """The class name, with a number if an earlier optimizer has the same class."""
        name = type(optimizer).__name__
        alike = [inner for inner in self.optimizers if type(inner).__name__ == name]
        index = alike.index(optimizer)
        return f"{name}.{index}" if index else name

    def _split_groups(
        self, groups: list[dict[str, Any]]
    ) -> Iterator[tuple[torch.optim.Optimizer, list[dict[str, Any]]]]:
        """Yields each optimizer with its part of ``groups``."""
        rest = iter(groups)
        for optimizer in self.optimizers:
            yield optimizer, list(islice(rest, len(optimizer.param_groups)))


def parts_of(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """Returns the optimizers inside a combined one, or else just ``optimizer``."""
    return (
        optimizer.optimizers
        if isinstance(optimizer, CombinedOptimizer)
        else [optimizer]
    )


def _renumber(
    groups: list[dict[str, Any]], first_id: int
) -> tuple[dict[int, int], list[dict[str, Any]]]:
    """Gives the parameters of a state dict's groups consecutive ids from ``first_id``.

    Returns the map from old ids to new ones, and copies of the groups with the new ids.
    """
    old_ids = chain.from_iterable(group["params"] for group in groups)
    new_ids = {old_id: new_id for new_id, old_id in enumerate(old_ids, first_id)}
    renumbered = [
        {**group, "params": [new_ids[old_id] for old_id in group["params"]]}
        for group in groups
    ]
    return new_ids, renumbered
