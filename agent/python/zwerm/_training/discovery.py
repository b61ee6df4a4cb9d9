"""Finds the model and the schedulers, if the script did not pass them.

``find_model`` and ``find_schedulers`` search the garbage collector's list of objects.
"""

import gc
from collections.abc import Iterable
from itertools import chain, combinations, compress, starmap
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Module
from torch.optim.lr_scheduler import LRScheduler

from zwerm._training.model import tensors_of, unwrap
from zwerm.errors import InvalidArgument

T = TypeVar("T")

_FROZEN_AT_START = 10_000
"""Python itself may ``gc.freeze()`` this many objects. More mean the script did."""


def find_model(parameters: list[Tensor]) -> dict[str, Module]:
    """Returns the outermost modules that hold any of the parameters, by name prefix."""
    if _is_ambiguous(roots := _roots(parameters)):
        # Modules that the script no longer refers to are listed until collected.
        del roots
        gc.collect()
        roots = _roots(parameters)
    if _is_ambiguous(roots):
        classes = ", ".join(sorted(type(root).__name__ for root in roots))
        raise InvalidArgument(
            f"several modules hold the optimizer's parameters ({classes}), so their "
            "names are ambiguous",
            "add model=model to zwerm.Optimizer(...), or for a model in parts "
            'model=torch.nn.ModuleDict({"encoder": encoder, "decoder": decoder})',
        )
    if len(roots) == 1:
        return {"": roots[0]}
    roots.sort(key=_signature)
    return {f"{type(root).__name__}_{k}.": root for k, root in enumerate(roots)}


def find_schedulers(optimizers: Iterable[object]) -> list[LRScheduler]:
    """Returns the top-level schedulers of these optimizers or of their wrappers."""
    wanted = set(map(id, optimizers))

    def wraps_wanted(holder: Any) -> bool:
        inner = getattr(holder, "__dict__", {}).get("optimizer")
        if inner is None:
            return False
        return id(inner) in wanted or wraps_wanted(inner)

    found = list(filter(wraps_wanted, _instances(LRScheduler)))
    parts = {id(part) for each in found for part in getattr(each, "_schedulers", ())}
    return [
        scheduler
        for scheduler in found
        if id(scheduler) not in parts
        and vars(scheduler).keys() & {"last_epoch", "_schedulers"}
    ]


def _instances(base: type[T]) -> list[T]:
    """Returns all live instances of ``base`` and its subclasses."""
    classes = _with_subclasses(base)
    # `gc.get_objects` omits the objects that `gc.freeze` has frozen.
    if is_frozen := gc.get_freeze_count() > _FROZEN_AT_START:
        gc.unfreeze()
    found = _filter_objects_atomically(classes)
    if is_frozen:
        gc.freeze()
    return found


def _with_subclasses(base: type) -> set[type]:
    """Returns ``base`` and all classes that derive from it."""
    classes = set()
    unseen = [base]
    while unseen:
        classes.add(cls := unseen.pop())
        unseen += type.__subclasses__(cls)
    return classes


def _filter_objects_atomically(classes: set[type]) -> list[Any]:
    """Returns ``[each for each in gc.get_objects() if type(each) in classes]``.

    That plain form is unsafe: a thread that is building a tuple fails if another holds
    a reference to it. So the objects are listed, filtered and let go by three lazy
    iterators in one call of ``list``. It runs no Python code, so no other thread runs.
    """
    objects: list[Any] = []
    list_objects = map(objects.extend, starmap(gc.get_objects, [()]))
    matches = compress(objects, map(classes.__contains__, map(type, objects)))
    release_objects = starmap(objects.clear, [()])
    # The first and the last iterator each make one call, and yield its None.
    return list(chain(list_objects, matches, release_objects))[1:-1]


def _roots(parameters: list[Tensor]) -> list[Module]:
    """Returns the modules that hold the parameters, and are in no other module."""
    parents: dict[int, list[Module]] = {}
    for module in _instances(Module):
        for table in ("_parameters", "_modules"):
            # Another thread may be building the module.
            for child in list(vars(module).get(table, {}).values()):
                parents.setdefault(id(child), []).append(module)
    outermost: dict[int, Module] = {}
    seen: set[int] = set()
    unseen = [owner for p in parameters for owner in parents.get(id(p), ())]
    while unseen:
        if id(module := unseen.pop()) not in seen:
            seen.add(id(module))
            unseen += parents.get(id(module), ())
            if id(module) not in parents:
                outermost[id(unwrap(module))] = unwrap(module)
    # Drop a root whose tensors are all in a larger root, as with a sliced Sequential.
    contents = [(root, _contents(root)) for root in outermost.values()]
    return [
        root
        for root, tensor_ids in contents
        if not any(tensor_ids < other for _, other in contents)
    ]


def _contents(module: Module) -> set[int]:
    return set(map(id, chain(module.parameters(), module.buffers())))


def _signature(module: Module) -> str:
    """Describes a module by class and shapes, which are the same on every member."""
    shapes = sorted(
        (name, tuple(p.shape)) for name, p in tensors_of(module).parameters.items()
    )
    return f"{type(module).__name__} {shapes}"


def _is_ambiguous(roots: list[Module]) -> bool:
    """Returns whether two roots look the same, or share a tensor."""
    described = [(_signature(root), _contents(root)) for root in roots]
    return any(
        signature == other_signature or tensors & other_tensors
        for (signature, tensors), (other_signature, other_tensors) in combinations(
            described, 2
        )
    )
