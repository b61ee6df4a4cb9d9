"""Work on tensors in main memory, spread over the machine's cores.

torchrun sets ``OMP_NUM_THREADS=1``, and torch then uses one core. Changing that would
change the script's own threads, so chunks go to threads of ours, as many as there are
cores that torch leaves idle. A chunk also stays in the cache from one operation to the
next.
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

CHUNK = 1 << 18
"""Values, for each of torch's threads."""
_MAX_THREADS = 32


def map_chunks(
    work: Callable[..., T], groups: Iterable[Sequence[Tensor]]
) -> list[list[T]]:
    """Calls ``work`` with matching flat chunks of each group's contiguous tensors.

    Returns each group's results, in order. There is at least one.
    """
    size = CHUNK * torch.get_num_threads()
    flats = [[tensor.detach().view(-1) for tensor in group] for group in groups]
    starts = [range(0, max(1, len(flat[0])), size) for flat in flats]
    results: list[list[Any]] = [[None] * len(own) for own in starts]
    jobs = iter([(g, k) for g, own in enumerate(starts) for k in range(len(own))])

    def drain(_: int) -> None:
        with torch.inference_mode():
            for group, index in jobs:
                chunk = slice(index * size, (index + 1) * size)
                results[group][index] = work(*(flat[chunk] for flat in flats[group]))

    idle = len(os.sched_getaffinity(0)) // torch.get_num_threads()
    threads = min(idle, _MAX_THREADS, sum(len(flat[0]) for flat in flats) // size)
    # No thread can be started once the process is ending.
    if threads < 2 or not threading.main_thread().is_alive():
        drain(0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(drain, range(threads)))
    return results


def is_plain(tensor: Tensor) -> bool:
    """Whether ``map_chunks`` can take it."""
    return tensor.is_cpu and tensor.is_contiguous()


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Each pair is a target and a source, on any devices. All are done at the end.

    A GPU's source may be freed as soon as the next pair is asked for.
    """
    plain, devices = [], set()
    for pair in pairs:
        if all(map(is_plain, pair)) and pair[1].numel() > CHUNK:
            plain.append(pair)
        else:
            _gpu.start_copy(*pair)
            devices |= _gpu.devices_of(pair)
    map_chunks(Tensor.copy_, plain)
    _gpu.wait(devices)
