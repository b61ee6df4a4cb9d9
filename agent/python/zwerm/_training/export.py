"""What an agent needs to make a model's folder from a checkpoint, with no script."""

import copy
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zwerm._connection import Message
from zwerm._training.model import Model
from zwerm._training.trays import type_name

_SAFETENSORS_NAMES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_LARGE_BASE, _BASE_TO_TRAINED = 1 << 30, 8
"""Frozen weights beyond both would multiply the cost of every checkpoint."""
_NARROW = {"float16": "f16", "bfloat16": "bf16"}


def _is_a(root: Any, library: str, kind: str) -> bool:
    """A library that the script has not imported has no instances."""
    module = sys.modules.get(library)
    return module is not None and isinstance(root, getattr(module, kind))


def has_base(model: Model) -> bool:
    """Whether its frozen weights are a base model that a small part is trained on."""
    trained = sum(p.numel() * p.itemsize for p in model.parameters)
    is_large = model.frozen_bytes() > max(_LARGE_BASE, _BASE_TO_TRAINED * trained)
    return is_large or _is_a(model.root, "peft", "PeftModel")


def is_storable(tensor: Tensor) -> bool:
    """A quantized or offloaded weight is not."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
    return is_plain and type_name(tensor) in _SAFETENSORS_NAMES


def describe(
    root: Any, ours: Mapping[str, Any], offset_of: Callable[[Tensor], int]
) -> Message:
    """``ours`` is the snapshot's part ``zwerm``. ``root`` is the model, or ``None``."""
    tensors: dict[str, Tensor] = ours["model"] | (ours["frozen_weights"] or {})
    is_whole = ours["frozen_weights"] is not None
    dtypes = {
        id(tensor): ours["dtypes"].get(name, type_name(tensor))
        for name, tensor in tensors.items()
    }

    def listed(named: Mapping[str, Tensor]) -> list[Message]:
        return [
            _stored(name, tensor, dtypes[id(tensor)], offset_of(tensor))
            for name, tensor in named.items()
        ]

    tied = {a: tensors[b] for a, b in ours["tied"].items() if b in tensors}
    weights = {"model": listed(tensors | tied)}
    texts: dict[str, str] = {}
    try:
        if _is_a(root, "peft", "PeftModel"):
            adapters, texts = _adapters(root, tensors | tied)
            weights["adapter_model"] = listed(adapters)
        elif is_whole and _is_a(root, "transformers", "PreTrainedModel"):
            # from_pretrained ties weights again by the config.
            texts, weights = _configs(root), {"model": listed(tensors)}
    # Those libraries may raise anything, and the run must still be able to resume.
    except Exception as error:  # noqa: BLE001
        text = f"`zwerm train save` will give this model's weights alone: {error!r}"
        warnings.warn(text, RuntimeWarning, stacklevel=2)
        weights, texts = {"model": listed(tensors | tied)}, {}
    return {"weights": weights, "texts": texts}


def _adapters(
    model: Any, tensors: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    name = model.active_adapter
    adapters = sys.modules["peft"].get_peft_model_state_dict(
        model, tensors, name, save_embedding_layers=False
    )
    if not set(map(id, adapters.values())) <= set(map(id, tensors.values())):
        raise ValueError("this kind of adapter is computed from the parameters")
    config = copy.deepcopy(model.peft_config[name])
    config.inference_mode = True
    return adapters, _texts_of([config])


def _stored(name: str, tensor: Tensor, dtype: str, offset: int) -> Message:
    """The shared copy of a 16-bit parameter is f32."""
    narrow = _NARROW.get(dtype) if tensor.dtype == torch.float32 else None
    return {
        "name": name,
        "dtype": _SAFETENSORS_NAMES[dtype if narrow else type_name(tensor)],
        "shape": list(tensor.shape),
        "offset": offset,
        "bytes": tensor.numel() * tensor.element_size(),
        "narrow_to": narrow,
    }


def _configs(model: Any) -> dict[str, str]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = model.dtype
    generation = [model.generation_config] if model.can_generate() else []
    return _texts_of([config, *generation])


def _texts_of(configs: list[Any]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        for config in configs:
            config.save_pretrained(folder)
        return {path.name: path.read_text() for path in Path(folder).iterdir()}
