"""A digest of tensors that is the same on every device, and is computed on theirs."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

_LANES = 256


def digest(tensors: Iterable[Tensor]) -> int:
    """It finds accidents, not forgeries: bits are added up as integers, in lanes."""
    hasher = hashlib.blake2b(digest_size=7)
    for sums in [_lanes(tensor) for tensor in tensors]:
        hasher.update(sums.cpu().numpy().tobytes())
    return int.from_bytes(hasher.digest(), "little")


def _lanes(tensor: Tensor) -> Tensor:
    kind = torch.int16 if tensor.element_size() == 2 else torch.int32
    bits = tensor.detach().contiguous().reshape(-1).view(kind)
    rows = len(bits) // _LANES
    sums = bits[: rows * _LANES].view(rows, _LANES).sum(0, dtype=kind)
    return torch.cat([sums, bits[rows * _LANES :]])
