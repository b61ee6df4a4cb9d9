"""The shared memory through which a member's tensors reach its agent and come back.

``AveragingBuffers.copy_in`` precedes a step, and ``copy_out`` follows it. An *arena* is
one file of shared memory.
"""

import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from zwerm import _gpu
from zwerm._connection import Message
from zwerm._shared_memory import Arena, aligned, locate
from zwerm._tensors import TensorInfo, collect, is_module, refresh_from_module
from zwerm.errors import InvalidArgument

_MAX_ARENAS = 200
"""The agent's limit. Tensors in further arenas are copied like any others."""

_STATUS_RECORD = struct.Struct("<BBd")
"""Whether the mean is complete, the step's state, and its weight."""

_UNCHANGED, _CHANGED, _TRIGGERED, _CANCELLED = range(4)
"""The states of a step in its status record."""


class StatusRecord(NamedTuple):
    """The agent's record of a step, kept in shared memory to survive its crash."""

    mean_is_complete: bool
    """Set before the other members are told. While it is unset, none has committed."""

    weight: float | None
    """The step's weight, if the agent has recorded it."""
    triggered: bool
    cancelled: bool


class UserTensors(ABC):
    """Base class: holds a user's tensors, and copies them to and from shared memory."""

    def __init__(
        self, user_tensors: Any, only: Callable[[str], object] | None = None
    ) -> None:
        self._tensors = tensors = collect(user_tensors, only)
        self._module = user_tensors if is_module(user_tensors) else None
        self._uses_torch = not all(tensor.is_numpy for tensor in tensors)
        self._is_pinned = False

    def pin_for(self, tensors: Iterable[Any]) -> None:
        """Pins the shared memory the first time that any of ``tensors`` is on a GPU.

        A model may be moved to a GPU at any time, so call this before every copy.
        """
        if not self._is_pinned and (devices := _gpu.devices_of(tensors)):
            self._is_pinned = True
            for arena, size in self._arenas_to_pin():
                _gpu.pin(self, arena, size, next(iter(devices)))

    @abstractmethod
    def _arenas_to_pin(self) -> Iterable[tuple[Arena, int]]:
        """Returns the arenas to pin, each with its number of bytes in use."""

    def _values(self) -> list[Any]:
        return [tensor.value for tensor in self._tensors]

    def _check_tensors(self) -> None:
        """Validates all tensors before any is copied, so that no copy fails halfway."""
        if self._module is not None:
            refresh_from_module(self._tensors, self._module)
        for tensor in self._tensors:
            tensor.check_unchanged()
        self.pin_for(self._values())
        # CuPy's streams are not torch's.
        for device in {t.value.device for t in self._tensors if t.is_cupy}:
            sys.modules["torch"].cuda.synchronize(device)

    def _copy(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Copies each (target, source) pair, and waits for the GPU copies to finish."""
        torch: Any = sys.modules.get("torch")
        with torch.inference_mode() if self._uses_torch else nullcontext():
            for target, source in pairs:
                if isinstance(target, np.ndarray):
                    np.copyto(target, source)
                else:
                    _gpu.start_copy(target, source)
        _gpu.wait(_gpu.devices_of(self._values()))


class AveragingBuffers(UserTensors):
    """The shared memory of an averaging member.

    ``arenas[0]`` receives the mean, followed by the ``StatusRecord``. ``arenas[1]``
    holds copies of the tensors. Further arenas hold tensors from ``zwerm.empty``, which
    the agent reads in place.
    """

    def __init__(self, user_tensors: Any) -> None:
        super().__init__(user_tensors)
        tensors = self._tensors
        self._in_place: list[tuple[TensorInfo, int]] = []
        """Tensors that the agent reads without a copy, each with its address."""
        self._copies: list[tuple[TensorInfo, Any]] = []
        """The other tensors, each with its copy in shared memory."""
        self._means: list[Any] = []
        self._record_offset = sum(tensor.nbytes for tensor in tensors)
        self.arenas = [
            Arena(self._record_offset + _STATUS_RECORD.size),
            Arena(sum(aligned(tensor.nbytes) for tensor in tensors)),
        ]
        self.placements = [self._place_tensor(tensor) for tensor in tensors]
        """Each tensor's description and place in the arenas, for the attach request."""
        self.pin_for(self._values())

    def _arenas_to_pin(self) -> Iterable[tuple[Arena, int]]:
        means, copies = self.arenas[:2]
        return [(means, len(means)), (copies, copies.used)]

    def set_mean_offsets(self, offsets: Sequence[int]) -> None:
        """Creates a view of each tensor's mean, at the offsets that the agent chose."""
        self._means = [
            self.arenas[0].array(offset, tensor.shape, tensor.shared_dtype)
            for tensor, offset in zip(self._tensors, offsets, strict=True)
        ]

    def status_record(self) -> StatusRecord:
        mean_is_complete, state, weight = _STATUS_RECORD.unpack_from(
            self.arenas[0], self._record_offset
        )
        return StatusRecord(
            mean_is_complete=bool(mean_is_complete),
            weight=None if state == _UNCHANGED else weight,
            triggered=state == _TRIGGERED,
            cancelled=state == _CANCELLED,
        )

    def clear_status_record(self) -> None:
        _STATUS_RECORD.pack_into(self.arenas[0], self._record_offset, 0, 0, 0)

    def copy_in(self) -> None:
        """Copies the user's tensors into shared memory."""
        self._check_tensors()
        for tensor, address in self._in_place:
            if tensor.address() != address:
                raise InvalidArgument(
                    f"tensor {tensor.name} has left its shared memory"
                )
        self._copy((copy, tensor.value) for tensor, copy in self._copies)

    def copy_out(self) -> None:
        """Copies the mean into the user's tensors."""
        self._check_tensors()
        self._copy(zip(self._values(), self._means, strict=True))

    def _has_room_for(self, arena: Arena) -> bool:
        """Returns whether the arena is one of the member's, or can be added to them."""
        return arena in self.arenas or len(self.arenas) < _MAX_ARENAS

    def _place_tensor(self, tensor: TensorInfo) -> Message:
        """Finds or allocates a tensor's shared memory, and describes its place."""
        address = tensor.address()
        found = locate(address, tensor.nbytes) if address else None
        if address and found and self._has_room_for(found[0]):
            arena, offset = found
            if arena not in self.arenas:
                self.arenas.append(arena)
            self._in_place.append((tensor, address))
        else:
            arena = self.arenas[1]
            offset, arena.used = arena.used, arena.used + aligned(tensor.nbytes)
            self._copies.append(
                (tensor, arena.array(offset, tensor.shape, tensor.shared_dtype))
            )
        return {
            "name": tensor.name,
            "dtype": tensor.wire_type,
            "shape": tensor.shape,
            "arena": self.arenas.index(arena),
            "offset": offset,
        }
