"""Undoes a gradient scaler's loss scale, and detects overflows."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from zwerm._training.dtypes import accumulation_dtype
from zwerm._training.ranks import local_shard


def unscale(parameters: list[Tensor], scale: Tensor | None) -> bool:
    """Divides this rank's gradients by ``scale``. Returns whether they are finite.

    A sum is finite only if all its terms are, so one sum for each device is checked.
    """
    sums = defaultdict(list)
    factor = 1.0 if scale is None else 1 / float(scale)
    for parameter in parameters:
        if parameter.grad is not None:
            gradient = local_shard(parameter.grad)
            if factor != 1:
                gradient.mul_(factor)
            sums[gradient.device].append(
                gradient.sum(dtype=accumulation_dtype(gradient))
            )
    return all(math.isfinite(torch.stack(each).sum()) for each in sums.values())
