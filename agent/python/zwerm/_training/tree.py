"""Applies a function to every tensor in nested dicts, lists and tuples."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def map_tensors(tree: Any, function: Callable[[Tensor], Any]) -> Any:
    """Returns a copy of the tree, with each tensor replaced by ``function``'s value."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        copy = {key: map_tensors(value, function) for key, value in tree.items()}
        return Counter(copy) if isinstance(tree, Counter) else copy
    if isinstance(tree, (list, tuple)):
        items = [map_tensors(item, function) for item in tree]
        return tuple(items) if isinstance(tree, tuple) else items
    return tree
