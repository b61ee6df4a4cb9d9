"""Models of real shapes, and timing. On a CPU the shapes are small."""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from gpu.device import DEVICE, IS_GPU, synchronize

_SIZES = [
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
]
_REAL = {
    "1b": (2048, 8192, 16, 32, 8, 128_256, True),
    "8b": (4096, 14_336, 32, 32, 8, 128_256, False),
}
"""Those of Llama 3.2 1B and Llama 3.1 8B."""
_SMALL = {
    "1b": (128, 512, 2, 4, 2, 2000, True),
    "8b": (256, 896, 3, 4, 2, 2000, False),
}
TURNS = 3


def llama(size):
    """Returns a Llama with generated weights, in bf16, on the device."""
    sizes = dict(zip(_SIZES, (_REAL if IS_GPU else _SMALL)[size], strict=True))
    config = LlamaConfig(
        **sizes, max_position_embeddings=8192, bos_token_id=None, eos_token_id=None
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def median(measure):
    """The first call warms up, and is not counted."""
    return statistics.median([measure() for _ in range(1 + TURNS)][1:])


def seconds(work):
    def once():
        synchronize()
        began = time.perf_counter()
        work()
        synchronize()
        return time.perf_counter() - began

    return median(once)
