"""Runs operations on host tensors in chunks, on all of the machine's cores.

torchrun sets ``OMP_NUM_THREADS=1``, and torch then uses one core. Changing that would
affect the script, so the chunks run on our own threads, one for each core that torch
leaves idle. A chunk also stays in the cache from one operation to the next.

Start at ``map_chunks``.
"""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from zwerm import _gpu

T = TypeVar("T")

CHUNK_ELEMENTS = 1 << 18
"""The elements in a chunk, for each of torch's threads."""
_MAX_THREADS = 32


def map_chunks(
    work: Callable[..., T], groups: Iterable[Sequence[Tensor]]
) -> list[list[T]]:
    """Calls ``work`` with matching flat chunks of each group's contiguous tensors.

    Returns a list of results for each group, in order. None of the lists is empty.
    """
    size = CHUNK_ELEMENTS * torch.get_num_threads()
    flats = [[tensor.detach().view(-1) for tensor in group] for group in groups]
    starts = [range(0, max(1, len(flat[0])), size) for flat in flats]
    results: list[list[Any]] = [[None] * len(offsets) for offsets in starts]
    jobs = iter(
        [(g, k) for g, offsets in enumerate(starts) for k in range(len(offsets))]
    )

    def run_jobs(_: int) -> None:
        with torch.inference_mode():
            for group, index in jobs:
                chunk = slice(index * size, (index + 1) * size)
                results[group][index] = work(*(flat[chunk] for flat in flats[group]))

    idle = len(os.sched_getaffinity(0)) // torch.get_num_threads()
    threads = min(idle, _MAX_THREADS, sum(len(flat[0]) for flat in flats) // size)
    # No thread can be started once the process is ending.
    if threads < 2 or not threading.main_thread().is_alive():
        run_jobs(0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run_jobs, range(threads)))
    return results


def is_contiguous_on_cpu(tensor: Tensor) -> bool:
    """Returns whether ``map_chunks`` accepts the tensor."""
    return tensor.is_cpu and tensor.is_contiguous()


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies each (target, source) pair, on any devices, and waits for the copies.

    A source on a GPU may be freed as soon as the next pair is requested.
    """
    host_pairs = []
    devices = set()
    for pair in pairs:
        if all(map(is_contiguous_on_cpu, pair)) and pair[1].numel() > CHUNK_ELEMENTS:
            host_pairs.append(pair)
        else:
            _gpu.start_copy(*pair)
            devices |= _gpu.devices_of(pair)
    map_chunks(Tensor.copy_, host_pairs)
    _gpu.wait(devices)
