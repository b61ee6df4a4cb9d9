"""Random numbers that differ between members who run the same command."""

import hashlib
import random
import secrets

import numpy as np
import torch

from zwerm.optimizer import Optimizer


def mix(*parts: object) -> int:
    """A seed of 32 bits, which is what numpy and torch's CPU generator use."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big")


def of_member(optimizer: Optimizer, ranks: int) -> int:
    """The same on all ranks. After a restart in a later round it is another."""
    if optimizer.mode != "gossip":
        return mix(optimizer.name, optimizer.round)
    # Here a joiner does not know the run's round until it has had one.
    box = [secrets.randbits(32)]
    if ranks > 1:
        torch.distributed.broadcast_object_list(box)
    return box[0]


def mix_into_generators(seed: int) -> None:
    """The script's own seed still counts, and ranks that it seeded alike stay alike."""
    own = mix(seed, torch.initial_seed())
    random.seed(own)
    np.random.seed(own)
    torch.manual_seed(own)
