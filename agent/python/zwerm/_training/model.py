"""A model's tensors by name: the trained parameters, frozen weights and buffers."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from zwerm._training.digest import digest
from zwerm._training.ranks import whole
from zwerm.errors import InvalidArgument

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
"""Where torch.compile and activation checkpointing keep the module that they wrap."""

Group = dict[str, Any]


class BufferSlot(NamedTuple):
    """A module replaces its buffers when it is moved, so each use looks one up."""

    module: Module
    key: str

    def get(self) -> Tensor:
        value: Tensor = getattr(self.module, self.key)
        return value


def unwrap(module: Module) -> Module:
    if isinstance(module, (DataParallel, DistributedDataParallel)):
        return unwrap(module.module)
    children = dict(module.named_children())
    return next((unwrap(children[key]) for key in _WRAPPED if key in children), module)


def tensors_of(
    module: Module, prefix: str = ""
) -> tuple[dict[str, Tensor], dict[str, BufferSlot]]:
    """Parameters and persistent buffers, as the bare ``state_dict()`` names them."""
    module = unwrap(module)
    parameters: dict[str, Tensor] = {
        prefix + key: value
        for key, value in module._parameters.items()
        if value is not None
    }
    buffers = {
        prefix + key: BufferSlot(module, key)
        for key, value in module._buffers.items()
        if _is_writable(value) and key not in module._non_persistent_buffers_set
    }
    for key, child in module._modules.items():
        if child is not None:
            more_parameters, more_buffers = tensors_of(child, f"{prefix}{key}.")
            parameters |= more_parameters
            buffers |= more_buffers
    return parameters, buffers


def trainable(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    groups = optimizer.param_groups
    parameters = [p for group in groups for p in group["params"] if p.requires_grad]
    if not parameters:
        raise InvalidArgument("none of the optimizer's parameters needs gradients")
    for index, parameter in enumerate(parameters):
        if parameter.is_meta or not parameter.is_floating_point():
            raise InvalidArgument(
                f"parameter {index} is complex, or on the meta device"
            )
    return parameters


class Model:
    """``roots`` are its modules, by their names' prefix. Bare parameters have none.

    All ranks make it, and call the methods that read frozen weights.
    """

    def __init__(
        self,
        roots: dict[str, Module],
        optimizer: torch.optim.Optimizer,
        extra_state: Mapping[str, Any],
    ) -> None:
        self._roots, self._optimizer = roots, optimizer
        self._named, self.buffers = self._walk()
        self._name_of: dict[int, str] = {}
        """A tied weight goes by the least of its names, which no order changes."""
        for name in sorted(self._named):
            self._name_of.setdefault(id(self._named[name]), name)
        held = trainable(optimizer)
        if roots and not any(id(parameter) in self._name_of for parameter in held):
            raise InvalidArgument(
                "none of the optimizer's parameters is in model",
                "make the optimizer from model.parameters(), after wrapping or "
                "sharding the model",
            )
        self._name_the_rest()
        trained = {self.name_of(parameter): parameter for parameter in held}
        self.names = sorted(trained)
        """Of the trained parameters, in the order that all members use."""
        self.parameters = [trained[name] for name in self.names]
        self._trained = trained
        holders = (each for each in extra_state.values() if isinstance(each, Module))
        self._extra = {id(p) for holder in holders for p in holder.parameters()}
        """Weights that ``extra_state`` carries, so that they may differ and change."""
        self.fingerprint = self._fingerprint()
        """Of the frozen weights, if there are any."""

    @property
    def root(self) -> Module | None:
        """Without its wrappers, if there is just one."""
        return unwrap(self._roots[""]) if "" in self._roots else None

    def name_of(self, parameter: Tensor) -> str:
        return self._name_of[id(parameter)]

    def resolve(self, given: str) -> str | None:
        """Our name for one from ``named_parameters()``, with wrappers or without."""
        bare = _without_wrappers(given)
        found = self._named.get(bare, self._named.get(bare.removeprefix("module.")))
        return None if found is None else self.name_of(found)

    def names_in(self, groups: Sequence[Group]) -> list[list[str]]:
        """A frozen parameter that was added to a group later has an empty name."""
        return [
            [self._name_of.get(id(p), "") for p in group["params"]] for group in groups
        ]

    def trained_among(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._trained]

    def group_order(self, names: Sequence[Sequence[str]]) -> list[int]:
        """The groups' indices, in the order that all members use.

        Groups that train nothing come last.
        """
        firsts = [min(self.trained_among(group), default=None) for group in names]
        return sorted(range(len(names)), key=lambda k: (firsts[k] is None, firsts[k]))

    def groups(self) -> list[Group]:
        """The optimizer's, in the order that all members use."""
        groups = self._optimizer.param_groups
        if len(groups) == 1:
            return groups
        return [groups[index] for index in self.group_order(self.names_in(groups))]

    def listed_names(self) -> dict[str, str]:
        """By our name for a parameter, the first that ``state_dict()`` has for it."""
        return {self.name_of(p): name for name, p in reversed(self._named.items())}

    def tied(self) -> dict[str, str]:
        """Each further name of a parameter, with its first."""
        listed = self.listed_names()
        firsts = {name: listed[self.name_of(p)] for name, p in self._named.items()}
        return {name: first for name, first in firsts.items() if name != first}

    def frozen(self) -> Iterator[tuple[str, Tensor]]:
        """The parameters that are not trained, unsharded, one at a time."""
        for name, listed in sorted(self.listed_names().items()):
            if name not in self._trained:
                yield listed, whole(self._named[listed])

    def frozen_bytes(self) -> int:
        frozen = set(self._name_of.values()) - self._trained.keys()
        return sum(self._named[n].numel() * self._named[n].itemsize for n in frozen)

    def overlaps(self, other: "Model") -> bool:
        return not self._name_of.keys().isdisjoint(map(id, other.parameters))

    def check_trained(self) -> None:
        """Refuses a step that would train other parameters than the run's."""
        groups = self._optimizer.param_groups
        known = set(map(id, self.parameters))
        if any(
            p.requires_grad and id(p) not in known for g in groups for p in g["params"]
        ):
            raise InvalidArgument(
                "a parameter needs gradients now that did not when the optimizer was "
                "made, so the members would not share it",
                "make a new optimizer, under another run name",
            )
        if any(parameter.grad is not None for parameter in self.parameters):
            return
        is_frozen = not any(parameter.requires_grad for parameter in self.parameters)
        if is_frozen or any(
            p.grad is not None and id(p) not in self._name_of
            for p in self._walk()[0].values()
        ):
            raise _wrapped_too_late("the optimizer's parameters get no gradients")

    def check_unchanged(self) -> None:
        """Scripts and trainers go on setting up a model until its first step."""
        for name, parameter in self._walk()[0].items():
            is_new = name not in self._named and id(parameter) not in self._name_of
            if is_new and parameter.requires_grad:
                raise _wrapped_too_late(f"the optimizer lacks the parameter {name}")
        if self._fingerprint() != self.fingerprint:
            raise InvalidArgument(
                "weights that this optimizer does not train have changed since it was "
                "made, so the members may not hold the same ones",
                "load frozen weights before zwerm.Optimizer(...), and give it all the "
                "model's optimizers as a list",
            )

    def _walk(self) -> tuple[dict[str, Tensor], dict[str, BufferSlot]]:
        found = [tensors_of(root, prefix) for prefix, root in self._roots.items()]
        parameters = {name: p for own, _ in found for name, p in own.items()}
        buffers = {name: slot for _, own in found for name, slot in own.items()}
        return parameters, dict(sorted(buffers.items()))

    def _name_the_rest(self) -> None:
        """Parameters outside any module go by ``param_names``, or by their place."""
        count = 0
        for group in self._optimizer.param_groups:
            given = group.get("param_names") or [""] * len(group["params"])
            for parameter, own in zip(group["params"], given, strict=True):
                if id(parameter) in self._name_of:
                    continue
                name = _without_wrappers(own)
                if not name or name in self._named:
                    name = f"unnamed.{count:05}"
                    count += 1
                self._named[name] = parameter
                self._name_of[id(parameter)] = name

    def _fingerprint(self) -> str | None:
        lines = [
            f"{self.resolve(name)} {list(value.shape)} {digest(_storage_of(value))}"
            for name, value in self.frozen()
            if id(self._named[name]) not in self._extra
        ]
        hashed = hashlib.blake2b("\n".join(lines).encode(), digest_size=6)
        return hashed.hexdigest() if lines else None


def _is_writable(buffer: Tensor | None) -> bool:
    """Sparse, offloaded and broadcast buffers stay each member's own."""
    if buffer is None or buffer.layout != torch.strided or buffer.is_meta:
        return False
    sides = zip(buffer.shape, buffer.stride(), strict=True)
    return all(stride or size <= 1 for size, stride in sides)


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def _storage_of(tensor: Any) -> list[Tensor]:
    """A quantized weight is made of plain tensors. An offloaded one has no values."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = (getattr(tensor, key) for key in tensor.__tensor_flatten__()[0])
        return [plain for part in parts for plain in _storage_of(part)]
    return [] if tensor.is_meta else [tensor.to_dense()]


def _wrapped_too_late(symptom: str) -> InvalidArgument:
    return InvalidArgument(
        f"{symptom}: the model was changed after the optimizer was made, as PEFT does",
        "call model = peft.get_peft_model(model, config) before making the optimizer, "
        "and give the trainer no peft_config",
    )
