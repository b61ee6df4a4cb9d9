"""The dtype in which updates are summed, and the names of dtypes."""

import torch
from torch import Tensor


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the dtype in which a tensor's updates are summed: at least float32."""
    return torch.promote_types(tensor.dtype, torch.float32)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
