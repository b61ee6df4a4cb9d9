"""Read datasets in the CPM block format for training. No agent is needed.

for record in zwerm.data.Dataset(path, rank=0, world_size=1, seed=0):
    ...

``_dataset`` has the main class. ``_index`` and ``_files`` read the format,
``_sharding`` divides an epoch among ranks, and ``_reader`` yields a share's records.
``_state``, ``_progress`` and ``_consumption`` track the reading position.
"""

import importlib
from typing import TYPE_CHECKING, Any

from zwerm.data._dataset import Dataset
from zwerm.data._order import Range, random_range
from zwerm.data._prefetch import Prefetcher

if TYPE_CHECKING:
    from zwerm.data._torch import CudaPrefetcher as CudaPrefetcher
    from zwerm.data._torch import DataLoader as DataLoader

__all__ = ["Dataset", "Prefetcher", "Range", "random_range"]


def __getattr__(name: str) -> Any:
    """Imports these attributes on first use, since they need torch."""
    if name not in ("CudaPrefetcher", "DataLoader"):
        raise AttributeError(f"module 'zwerm.data' has no attribute {name!r}")
    return getattr(importlib.import_module("zwerm.data._torch"), name)
