"""Copies between GPUs and main memory: pinned, and queued without waiting for each.

torch is imported by whoever has a tensor, so this module only looks it up.
"""

import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from zwerm._memory import Arena

_PORTABLE = 1
"""The flag of ``cudaHostRegister`` that pins memory for all GPUs."""

_SLICE = 1 << 24
"""Values. A copy that changes their type needs room for this many on the GPU."""


def devices_of(tensors: Iterable[Any]) -> set[Any]:
    return {t.device for t in tensors if getattr(t, "is_cuda", False)}


def slices(*tensors: Any) -> Iterator[tuple[Any, ...]]:
    """Matching parts of tensors of one shape."""
    first = tensors[0]
    if first.numel() <= _SLICE:
        return iter([tensors])
    rows = max(1, _SLICE * len(first) // first.numel())
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def start_copy(target: Any, source: Any) -> None:
    """If one of them is on a GPU, the copy is done only after ``wait``.

    Such a copy converts types on the GPU. A blocking one would do that on the CPU, in
    memory that is not pinned.
    """
    if not (target.is_cuda or source.is_cuda):
        target.copy_(source)
        return
    for to, of in slices(target, source):
        to.copy_(of, non_blocking=True)


def wait(devices: Iterable[Any]) -> None:
    for device in devices:
        sys.modules["torch"].cuda.current_stream(device).synchronize()


def pin(owner: object, arena: Arena, size: int, device: Any) -> None:
    """Lets GPUs copy straight to and from the arena, for as long as ``owner`` lives."""
    if not size:
        return
    cuda = sys.modules["torch"].cuda

    def register() -> int:
        # Otherwise this would make a context on GPU 0.
        cuda.set_device(device)
        return int(cuda.cudart().cudaHostRegister(arena.address, size, _PORTABLE))

    def unregister() -> None:
        with cuda.device(device):
            cuda.cudart().cudaHostUnregister(arena.address)

    # An error stays pending in the thread that made the call, and would be raised by
    # that thread's next kernel.
    with ThreadPoolExecutor(1) as aside:
        code = aside.submit(register).result()
    if code:
        text = f"cannot pin shared memory (CUDA error {code}): copies are slower"
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    else:
        # It holds the arena, which must stay mapped until it is unpinned.
        weakref.finalize(owner, unregister).atexit = False
