"""A digest of tensors that is the same on every device, and is computed on theirs."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from zwerm._training import cores

_LANES = 256
_AS_INTEGERS = {1: torch.uint8, 2: torch.int16}


def digest(tensors: Iterable[Tensor]) -> int:
    """It finds accidents, not forgeries: bits are added up as integers, in lanes."""
    lanes, large = [], {}
    for index, tensor in enumerate(tensors):
        kind = _AS_INTEGERS.get(tensor.element_size(), torch.int32)
        bits = tensor.detach().contiguous().reshape(-1).view(kind)
        even = len(bits) // _LANES * _LANES
        if bits.is_cpu and even > cores.CHUNK:
            large[index] = [bits[:even]]
            even_sums = bits.new_zeros(_LANES)
        else:
            even_sums = _sums(bits[:even])
        lanes.append(torch.cat([even_sums, bits[even:]]))
    for index, sums in zip(large, cores.map_chunks(_sums, large.values()), strict=True):
        lanes[index][:_LANES] = _sums(torch.cat(sums))
    hasher = hashlib.blake2b(digest_size=7)
    for own in lanes:
        hasher.update(own.cpu().numpy().tobytes())
    return int.from_bytes(hasher.digest(), "little")


def _sums(bits: Tensor) -> Tensor:
    return bits.view(-1, _LANES).sum(0, dtype=bits.dtype)
