"""A checksum of tensors, by which members check that their parameters are equal.

It is computed on the tensors' device, and is the same on any device.
"""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from zwerm._training import cpu_parallel

_COLUMNS = 256
_AS_INTEGERS = {1: torch.uint8, 2: torch.int16}


def digest(tensors: Iterable[Tensor]) -> int:
    """Views each tensor's bits as rows of integers, and hashes the columns' sums.

    This detects accidental differences. It is no defence against forgery.
    """
    tensor_sums = []
    large = {}
    for index, tensor in enumerate(tensors):
        integer_dtype = _AS_INTEGERS.get(tensor.element_size(), torch.int32)
        bits = tensor.detach().contiguous().reshape(-1).view(integer_dtype)
        even = len(bits) // _COLUMNS * _COLUMNS
        if bits.is_cpu and even > cpu_parallel.CHUNK_ELEMENTS:
            large[index] = [bits[:even]]
            even_sums = bits.new_zeros(_COLUMNS)
        else:
            even_sums = _column_sums(bits[:even])
        tensor_sums.append(torch.cat([even_sums, bits[even:]]))
    for index, sums in zip(
        large, cpu_parallel.map_chunks(_column_sums, large.values()), strict=True
    ):
        tensor_sums[index][:_COLUMNS] = _column_sums(torch.cat(sums))
    hasher = hashlib.blake2b(digest_size=7)
    for column_sums in tensor_sums:
        hasher.update(column_sums.cpu().numpy().tobytes())
    return int.from_bytes(hasher.digest(), "little")


def _column_sums(bits: Tensor) -> Tensor:
    return bits.view(-1, _COLUMNS).sum(0, dtype=bits.dtype)
