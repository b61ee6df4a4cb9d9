"""Derives random seeds that differ between members who run the same command."""

import hashlib
import random
import secrets

import numpy as np
import torch

from zwerm.optimizer import Optimizer


def mix(*parts: object) -> int:
    """Hashes ``parts`` to a 32-bit seed, the size that numpy and torch's CPU use."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big")


def of_member(optimizer: Optimizer, world_size: int) -> int:
    """Returns the member's seed: the same on its ranks, and new after a restart."""
    if optimizer.mode != "gossip":
        return mix(optimizer.name, optimizer.round)
    # A gossip joiner does not know the run's round number yet, so it draws a seed.
    box = [secrets.randbits(32)]
    if world_size > 1:
        torch.distributed.broadcast_object_list(box)
    return box[0]


def mix_into_generators(seed: int) -> None:
    """Reseeds Python, numpy and torch from ``seed`` and the script's own seed.

    Ranks that the script has seeded alike stay alike.
    """
    mixed_seed = mix(seed, torch.initial_seed())
    random.seed(mixed_seed)
    np.random.seed(mixed_seed)
    torch.manual_seed(mixed_seed)
