"""Mixed precision: undoing a gradient scaler's scale, and finding overflows."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from zwerm._training.ranks import local
from zwerm._training.trays import wide


def unscale(parameters: list[Tensor], scale: Tensor | None) -> bool:
    """Says whether this rank's gradients are finite."""
    sums = defaultdict(list)
    factor = 1.0 if scale is None else 1 / float(scale)
    for parameter in parameters:
        if parameter.grad is not None:
            gradient = local(parameter.grad)
            if factor != 1:
                gradient.mul_(factor)
            sums[gradient.device].append(gradient.sum(dtype=wide(gradient)))
    return all(math.isfinite(torch.stack(each).sum()) for each in sums.values())
