"""The device that these tests run on: the first GPU, or else the CPU.

``CUDA_VISIBLE_DEVICES`` chooses the GPU, for the tests and the agents alike.
"""

import pytest
import torch

IS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if IS_GPU else "cpu"
SERVER = ["--devices", "0" if IS_GPU else "cpu"]
"""The option of ``serve start``."""

needs_gpu = pytest.mark.skipif(not IS_GPU, reason="it needs a GPU")


def synchronize():
    if IS_GPU:
        torch.cuda.synchronize()


def allocated():
    """The bytes that this process's tensors take of the GPU."""
    return torch.cuda.memory_allocated() if IS_GPU else 0
