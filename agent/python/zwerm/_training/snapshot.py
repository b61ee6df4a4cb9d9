"""Serializes a tree of tensors and plain values to a memory file, without pickle.

Start at ``write`` and ``read``. The file holds:

1. The tensors, in order, each at a multiple of 64 bytes. So two snapshots that begin
   with the same tensors begin with the same bytes.
2. A JSON manifest: the tree, with each tensor's dtype, shape and offset.
3. The manifest's length, as a little-endian u64.
"""

import json
import math
import mmap
import os
import struct
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zwerm import _host_memory
from zwerm._shared_memory import aligned, memory_file, unsealed_memory_file
from zwerm.errors import Error, InvalidArgument

VERSION = 1
_LENGTH = struct.Struct("<Q")


def write(tree: Any) -> int:
    """Writes the tree to a sealed memory file, and returns the file's descriptor.

    A tensor that occurs several times is stored once.
    """
    fd, _ = write_with_offsets(tree)
    return fd


def reserve(size: int) -> int | None:
    """Returns a preallocated memory file, or ``None`` if memory is short."""
    if size > _host_memory.available() // 2:
        return None
    fd = unsealed_memory_file()
    with suppress(OSError):
        os.posix_fallocate(fd, 0, size)
    return fd


def write_with_offsets(
    tree: Any, reserved: int | None = None
) -> tuple[int, Callable[[Tensor], int]]:
    """Like ``write``, but also returns a function that gives each tensor's offset.

    It writes to the ``reserved`` file, if one is given, and takes ownership of it.
    """
    placed: list[tuple[Tensor, int]] = []
    offsets: dict[int, int] = {}
    size = 0

    def place(tensor: Tensor) -> list[Any]:
        nonlocal size
        if id(tensor) not in offsets:
            offsets[id(tensor)] = size
            placed.append((tensor, size))
            size += aligned(tensor.numel() * tensor.element_size())
        offset = offsets[id(tensor)]
        return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), offset]

    try:
        encoded = _encode(tree, place)
        held = 0 if reserved is None else os.fstat(reserved).st_size
        _host_memory.require("a snapshot of it", size - held)
    except BaseException:
        if reserved is not None:
            os.close(reserved)
        raise
    manifest = json.dumps({"version": VERSION, "tree": encoded}).encode()
    fd = memory_file(size + len(manifest) + _LENGTH.size, reserved)
    try:
        for tensor, offset in placed:
            flat = tensor.detach().to_dense().cpu().contiguous().reshape(-1)
            _write_all(fd, flat.view(torch.uint8).numpy().data, offset)
        _write_all(fd, memoryview(manifest + _LENGTH.pack(len(manifest))), size)
    except BaseException:
        os.close(fd)
        raise
    return fd, lambda tensor: offsets[id(tensor)]


def read(fd: int) -> Any:
    """Returns the tree. Its tensors are views of the file, and must not be changed."""

    def view_tensor(dtype: str, shape: list[int], offset: int) -> Tensor:
        kind = getattr(torch, dtype)
        count = math.prod(shape)
        if not count:
            return torch.empty(shape, dtype=kind, device="cpu")
        flat = torch.frombuffer(memory, dtype=kind, count=count, offset=offset)
        return flat.view(shape)

    try:
        memory = mmap.mmap(fd, 0)
        end = len(memory) - _LENGTH.size
        manifest = json.loads(memory[end - _LENGTH.unpack_from(memory, end)[0] : end])
        if manifest["version"] > VERSION:
            raise Error("a peer's state is of a later zwerm", "upgrade this one")
        return _decode(manifest["tree"], view_tensor)
    except (AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise Error(f"a peer's state cannot be read: {error!r}") from None


def _write_all(fd: int, data: memoryview, offset: int) -> None:
    while len(data):
        written = os.pwrite(fd, data, offset)
        data = data[written:]
        offset = offset + written


def _encode(tree: Any, place: Callable[[Tensor], list[Any]]) -> Any:
    """Converts the tree to JSON values, with ``place(tensor)`` for each tensor."""
    if isinstance(tree, Tensor):
        return {"tensor": place(tree)}
    if isinstance(tree, dict):
        pairs = [[_encode(k, place), _encode(v, place)] for k, v in tree.items()]
        return {"counter" if isinstance(tree, Counter) else "dict": pairs}
    if isinstance(tree, (list, tuple)):
        items = [_encode(item, place) for item in tree]
        return {"tuple": items} if isinstance(tree, tuple) else items
    if isinstance(tree, np.generic):
        return tree.item()
    if tree is None or isinstance(tree, (int, float, str)):
        return tree
    raise InvalidArgument(
        "the state of the optimizer, its scheduler or extra_state holds a "
        f"{type(tree).__name__}, and a joiner can be given only "
        "tensors, numbers and text"
    )


def _decode(tree: Any, view_tensor: Callable[..., Tensor]) -> Any:
    if isinstance(tree, list):
        return [_decode(item, view_tensor) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, body),) = tree.items()
    if kind == "tensor":
        return view_tensor(*body)
    items = _decode(body, view_tensor)
    if kind == "tuple":
        return tuple(items)
    return Counter(dict(items)) if kind == "counter" else dict(items)
