"""Asynchronous copies between GPUs and pinned host memory.

Call ``start_copy`` for each tensor, and then ``wait`` once. torch is optional for the
package, so it is looked up in ``sys.modules``: a caller with a GPU tensor has imported
it.
"""

import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from zwerm._shared_memory import Arena

_PORTABLE = 1
"""The flag of ``cudaHostRegister`` that pins memory for all GPUs."""

_CHUNK_ELEMENTS = 1 << 24
"""Bounds the temporary GPU memory of a copy that converts the dtype."""


def devices_of(tensors: Iterable[Any]) -> set[Any]:
    """Returns the CUDA devices that hold any of ``tensors``."""
    return {t.device for t in tensors if getattr(t, "is_cuda", False)}


def chunks(*tensors: Any) -> Iterator[tuple[Any, ...]]:
    """Splits tensors of one shape into matching chunks of bounded size."""
    first = tensors[0]
    if first.numel() <= _CHUNK_ELEMENTS:
        return iter([tensors])
    rows = max(1, _CHUNK_ELEMENTS * len(first) // first.numel())
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def start_copy(target: Any, source: Any) -> None:
    """Starts a copy. If either tensor is on a GPU, it is done only after ``wait``.

    A non-blocking copy converts dtypes on the GPU. A blocking one would do that on the
    CPU, in memory that is not pinned.
    """
    if not (target.is_cuda or source.is_cuda):
        target.copy_(source)
        return
    for target_chunk, source_chunk in chunks(target, source):
        target_chunk.copy_(source_chunk, non_blocking=True)


def wait(devices: Iterable[Any]) -> None:
    """Waits for the copies that were started on these devices."""
    for device in devices:
        sys.modules["torch"].cuda.current_stream(device).synchronize()


def pin(owner: object, arena: Arena, size: int, device: Any) -> None:
    """Pins the arena's first ``size`` bytes for as long as ``owner`` lives."""
    if not size:
        return
    cuda = sys.modules["torch"].cuda

    def register() -> int:
        # Otherwise the call would create a CUDA context on GPU 0.
        cuda.set_device(device)
        return int(cuda.cudart().cudaHostRegister(arena.address, size, _PORTABLE))

    def unregister() -> None:
        with cuda.device(device):
            cuda.cudart().cudaHostUnregister(arena.address)

    # Register on a separate thread. A CUDA error stays pending in the thread that made
    # the call, and would be raised by that thread's next kernel.
    with ThreadPoolExecutor(1) as helper_thread:
        code = helper_thread.submit(register).result()
    if code:
        text = f"cannot pin shared memory (CUDA error {code}): copies are slower"
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    else:
        # The finalizer holds the arena, which must stay mapped until it is unpinned.
        weakref.finalize(owner, unregister).atexit = False
