"""Collects and validates the numpy, torch or CuPy tensors that a user passes.

Start at ``collect``.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from zwerm.errors import InvalidArgument

_WIRE_TYPES = {"float64": "f64", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_LOCAL_TYPES = ("int", "uint", "bool")
"""Prefixes of the dtypes that are not averaged."""


@dataclass
class TensorInfo:
    """A user's array or tensor, with the dtype and shape it had at attach time."""

    name: str
    value: Any
    dtype: Any
    shape: tuple[int, ...]
    wire_type: str
    """The agent's name for the dtype, such as ``f32``."""
    is_cupy: bool = False
    """If true, ``value`` is a torch view of the user's CuPy array."""

    @property
    def is_numpy(self) -> bool:
        return isinstance(self.value, np.ndarray)

    @property
    def nbytes(self) -> int:
        return int(self.value.nbytes)

    @property
    def shared_dtype(self) -> Any:
        """The dtype of the tensor's copy in shared memory."""
        return self.dtype.newbyteorder("<") if self.is_numpy else self.dtype

    def address(self) -> int | None:
        """Returns the data pointer, if the agent could read the values in place.

        That needs contiguous host memory in the native byte order.
        """
        value = self.value
        if self.is_numpy:
            plain = value.flags.c_contiguous and value.dtype.isnative
            return int(value.ctypes.data) if plain else None
        return int(value.data_ptr()) if value.is_cpu and value.is_contiguous() else None

    def bounds(self) -> tuple[str, int, int]:
        """Returns the device, and the address range that the values occupy."""
        value = self.value
        if self.is_numpy:
            device = "cpu"
            start = value.ctypes.data
            strides = value.strides
        else:
            device = str(value.device)
            start = value.data_ptr()
            strides = [stride * value.itemsize for stride in value.stride()]
        spans = [(n - 1) * step for n, step in zip(self.shape, strides, strict=True)]
        lowest = start + sum(span for span in spans if span < 0)
        return device, lowest, lowest + sum(map(abs, spans)) + value.itemsize

    def check_unchanged(self) -> None:
        """Raises if the dtype or shape has changed, or the array is read-only."""
        value = self.value
        if value.dtype != self.dtype or value.shape != self.shape:
            raise InvalidArgument(
                f"tensor {self.name} was {self.dtype}{list(self.shape)} at first, "
                f"and is now {value.dtype}{list(value.shape)}",
                "make the averager after converting the model",
            )
        if self.is_numpy and not value.flags.writeable:
            raise InvalidArgument(
                f"tensor {self.name} is read-only, so it cannot take the mean"
            )


def is_module(tensors: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(tensors, torch.nn.Module))


def refresh_from_module(tensors: list[TensorInfo], module: Any) -> None:
    """Looks the tensors up again, since a module may have replaced a buffer."""
    state = module.state_dict(keep_vars=True)
    for tensor in tensors:
        if tensor.name not in state:
            raise InvalidArgument(f"the module no longer has its tensor {tensor.name}")
        tensor.value = state[tensor.name]


def collect(
    tensors: Any, only: Callable[[str], object] | None = None
) -> list[TensorInfo]:
    """Returns the floating-point tensors, in the same order on every member.

    ``only`` selects tensors by name.
    """
    torch = sys.modules.get("torch")
    named: Iterable[tuple[Any, Any]]
    if torch and is_module(tensors):
        state = tensors.state_dict(keep_vars=True).items()
        # Tied weights are one tensor under several names.
        unique = {
            id(v): (k, v) for k, v in reversed(state) if isinstance(v, torch.Tensor)
        }
        named = sorted(unique.values(), key=lambda item: str(item[0]))
    elif isinstance(tensors, Mapping):
        named = sorted(tensors.items(), key=lambda item: str(item[0]))
    elif (
        isinstance(tensors, np.ndarray)
        or _is_cupy(tensors)
        or (torch and isinstance(tensors, torch.Tensor))
    ):
        named = enumerate([tensors])
    elif isinstance(tensors, Iterable):
        named = enumerate(tensors)
    else:
        kind = type(tensors).__name__
        raise InvalidArgument(
            f"tensors must be a list, a dict or a torch module, not a {kind}"
        )
    chosen = (item for item in named if only is None or only(str(item[0])))
    described = (_describe(str(name), value) for name, value in chosen)
    return [tensor for tensor in described if tensor]


def _is_cupy(value: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return bool(cupy and isinstance(value, cupy.ndarray))


def _view_of_cupy(name: str, array: Any) -> Any:
    if min(array.strides, default=0) < 0:
        raise InvalidArgument(f"tensor {name} is a reversed view of a CuPy array")
    try:
        from torch.utils.dlpack import from_dlpack
    except ImportError:
        raise InvalidArgument(
            f"tensor {name} is a CuPy array, which is copied through torch",
            "install torch, or pass array.get()",
        ) from None
    return from_dlpack(array)


def _describe(name: str, value: Any) -> TensorInfo | None:
    """Validates one tensor. Returns ``None`` for integers, which are not averaged."""
    if is_cupy := _is_cupy(value):
        value = _view_of_cupy(name, value)
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray):
        type_name = value.dtype.name
        strides = value.strides
    elif torch and isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_meta or hasattr(value, "to_local"):
            raise InvalidArgument(
                f"tensor {name} is sparse, sharded or on the meta device"
            )
        type_name = str(value.dtype).removeprefix("torch.")
        strides = value.stride()
    else:
        kind = type(value).__name__
        raise InvalidArgument(
            f"tensor {name} is a {kind}, not a numpy array or torch tensor"
        )
    if type_name.startswith(_LOCAL_TYPES):
        return None
    if type_name not in _WIRE_TYPES:
        known = ", ".join(_WIRE_TYPES)
        raise InvalidArgument(
            f"tensor {name} is {type_name}; only {known} can be averaged"
        )
    shape = tuple(value.shape)
    repeats = any(
        size > 1 and not stride for size, stride in zip(shape, strides, strict=True)
    )
    if repeats and 0 not in shape:
        raise InvalidArgument(
            f"tensor {name} is a broadcast view, so it cannot take the mean"
        )
    tensor = TensorInfo(
        name, value, value.dtype, shape, _WIRE_TYPES[type_name], is_cupy
    )
    tensor.check_unchanged()
    return tensor
