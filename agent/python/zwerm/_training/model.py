"""Gives a model's tensors names that are the same on all members.

Start at ``Model``, whose ``names`` and ``parameters`` are what a round exchanges.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from zwerm._training.digest import digest
from zwerm._training.ranks import unsharded
from zwerm.errors import InvalidArgument

_WRAPPER_KEYS = ("_orig_mod", "_checkpoint_wrapped_module")
"""Where torch.compile and activation checkpointing keep the module that they wrap."""

Group = dict[str, Any]


class BufferSlot(NamedTuple):
    """A buffer's module and key. Moving a module replaces its buffer tensors."""

    module: Module
    key: str

    def get(self) -> Tensor:
        value: Tensor = getattr(self.module, self.key)
        return value


def unwrap(module: Module) -> Module:
    """Strips DDP, ``torch.compile`` and activation checkpointing from a module."""
    if isinstance(module, (DataParallel, DistributedDataParallel)):
        return unwrap(module.module)
    children = dict(module.named_children())
    return next(
        (unwrap(children[key]) for key in _WRAPPER_KEYS if key in children), module
    )


class ModuleTensors(NamedTuple):
    """A module's parameters and persistent buffers, by name."""

    parameters: dict[str, Tensor]
    buffers: dict[str, BufferSlot]


def tensors_of(module: Module, prefix: str = "") -> ModuleTensors:
    """Returns parameters and persistent buffers, named as without wrappers."""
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
    return ModuleTensors(parameters, buffers)


def trainable(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Returns the optimizer's parameters that require gradients."""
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
    """A model's tensors, by names that are the same on every member.

    ``roots`` maps a name prefix to each outermost module, and is empty for bare
    parameters. All ranks construct this, and call the methods that read frozen weights.
    """

    def __init__(
        self,
        roots: dict[str, Module],
        optimizer: torch.optim.Optimizer,
        extra_state: Mapping[str, Any],
    ) -> None:
        self._roots = roots
        self._optimizer = optimizer
        self._named, self.buffers = self._collect_tensors()
        self._name_of: dict[int, str] = {}
        """By parameter id. A tied weight has the alphabetically first of its names."""
        for name in sorted(self._named):
            self._name_of.setdefault(id(self._named[name]), name)
        optimized = trainable(optimizer)
        if roots and not any(id(parameter) in self._name_of for parameter in optimized):
            raise InvalidArgument(
                "none of the optimizer's parameters is in model",
                "make the optimizer from model.parameters(), after wrapping or "
                "sharding the model",
            )
        self._name_loose_parameters()
        trained = {self.name_of(parameter): parameter for parameter in optimized}
        self.names = sorted(trained)
        """The trained parameters' names, in the order that all members use."""
        self.parameters = [trained[name] for name in self.names]
        self._trained = trained
        holders = (each for each in extra_state.values() if isinstance(each, Module))
        self._extra = {id(p) for holder in holders for p in holder.parameters()}
        """The ids of weights in ``extra_state``, which may differ and change."""
        self.fingerprint = self._fingerprint()
        """A hash of the frozen weights, or ``None`` if there are none."""

    @property
    def root(self) -> Module | None:
        """The model without its wrappers, unless it has several outermost modules."""
        return unwrap(self._roots[""]) if "" in self._roots else None

    def name_of(self, parameter: Tensor) -> str:
        return self._name_of[id(parameter)]

    def resolve(self, given: str) -> str | None:
        """Converts a name from ``named_parameters()``, wrapped or not, to ours."""
        bare = _without_wrappers(given)
        found = self._named.get(bare, self._named.get(bare.removeprefix("module.")))
        return None if found is None else self.name_of(found)

    def names_in(self, groups: Sequence[Group]) -> list[list[str]]:
        """Returns each group's names. A frozen parameter added later gets ``""``."""
        return [
            [self._name_of.get(id(p), "") for p in group["params"]] for group in groups
        ]

    def trained_among(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._trained]

    def group_order(self, names: Sequence[Sequence[str]]) -> list[int]:
        """Returns the groups' indices, in the order that all members use.

        ``names`` has each group's parameter names. Groups are sorted by their first
        trained name, and those that train nothing come last.
        """
        first_names = [min(self.trained_among(group), default=None) for group in names]
        return sorted(
            range(len(names)), key=lambda k: (first_names[k] is None, first_names[k])
        )

    def groups(self) -> list[Group]:
        """Returns the optimizer's groups, in the order that all members use."""
        groups = self._optimizer.param_groups
        if len(groups) == 1:
            return groups
        return [groups[index] for index in self.group_order(self.names_in(groups))]

    def listed_names(self) -> dict[str, str]:
        """Maps our name for each parameter to its first name in ``state_dict()``."""
        return {self.name_of(p): name for name, p in reversed(self._named.items())}

    def tied(self) -> dict[str, str]:
        """Maps each further name of a tied parameter to its first name."""
        listed = self.listed_names()
        first_names = {name: listed[self.name_of(p)] for name, p in self._named.items()}
        return {name: first for name, first in first_names.items() if name != first}

    def frozen(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the parameters that are not trained, unsharded, one at a time."""
        for name, listed in sorted(self.listed_names().items()):
            if name not in self._trained:
                yield listed, unsharded(self._named[listed])

    def frozen_bytes(self) -> int:
        frozen = set(self._name_of.values()) - self._trained.keys()
        return sum(self._named[n].numel() * self._named[n].itemsize for n in frozen)

    def overlaps(self, other: "Model") -> bool:
        """Returns whether this model holds any parameter that ``other`` trains."""
        return not self._name_of.keys().isdisjoint(map(id, other.parameters))

    def check_trained(self) -> None:
        """Raises if a step would train other parameters than the run's."""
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
            for p in self._collect_tensors().parameters.values()
        ):
            raise _wrapped_too_late("the optimizer's parameters get no gradients")

    def check_unchanged(self) -> None:
        """Raises if the model has gained parameters, or its frozen weights changed.

        Scripts and trainers keep setting up a model until its first step.
        """
        for name, parameter in self._collect_tensors().parameters.items():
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

    def _collect_tensors(self) -> ModuleTensors:
        found = [tensors_of(root, prefix) for prefix, root in self._roots.items()]
        parameters = {name: p for own, _ in found for name, p in own.items()}
        buffers = {name: slot for _, own in found for name, slot in own.items()}
        return ModuleTensors(parameters, dict(sorted(buffers.items())))

    def _name_loose_parameters(self) -> None:
        """Names parameters outside any module by ``param_names``, or by number."""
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
    """Returns false for sparse, offloaded and broadcast buffers, which stay local."""
    if buffer is None or buffer.layout != torch.strided or buffer.is_meta:
        return False
    sides = zip(buffer.shape, buffer.stride(), strict=True)
    return all(stride or size <= 1 for size, stride in sides)


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_KEYS)


def _storage_of(tensor: Any) -> list[Tensor]:
    """Returns the plain tensors inside a quantized one, or none if it is offloaded."""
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
