"""Describes a checkpoint's model, so that an agent can export it without Python.

``zwerm train save`` writes safetensors and config files from this description.

Start at ``describe``.
"""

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
from zwerm._training.dtypes import dtype_name
from zwerm._training.model import Model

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
_LARGE_BASE_BYTES = 1 << 30
_BASE_TO_TRAINED = 8
"""Frozen weights are left out of checkpoints if they exceed both ``_LARGE_BASE_BYTES``
and this multiple of the trained weights."""
_NARROW = {"float16": "f16", "bfloat16": "bf16"}


def _is_instance(root: Any, library: str, kind: str) -> bool:
    """``isinstance`` for a library's class, without importing that library."""
    module = sys.modules.get(library)
    return module is not None and isinstance(root, getattr(module, kind))


def has_frozen_base(model: Model) -> bool:
    """Returns whether the frozen weights are a base model, as under LoRA."""
    trained = sum(p.numel() * p.itemsize for p in model.parameters)
    is_large = model.frozen_bytes() > max(_LARGE_BASE_BYTES, _BASE_TO_TRAINED * trained)
    return is_large or _is_instance(model.root, "peft", "PeftModel")


def is_storable(tensor: Tensor) -> bool:
    """Returns whether safetensors can hold the tensor: not quantized or meta."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
    return is_plain and dtype_name(tensor) in _SAFETENSORS_NAMES


def describe(
    root: Any, zwerm_state: Mapping[str, Any], offset_of: Callable[[Tensor], int]
) -> Message:
    """Returns the files to export: where each tensor lies, and each config's text.

    ``zwerm_state`` is the snapshot's ``zwerm`` entry. ``root`` is the model, or
    ``None``.
    """
    tensors: dict[str, Tensor] = zwerm_state["model"] | (
        zwerm_state["frozen_weights"] or {}
    )
    has_all_weights = zwerm_state["frozen_weights"] is not None
    dtypes = {
        id(tensor): zwerm_state["dtypes"].get(name, dtype_name(tensor))
        for name, tensor in tensors.items()
    }

    def describe_all(named: Mapping[str, Tensor]) -> list[Message]:
        return [
            _describe_tensor(name, tensor, dtypes[id(tensor)], offset_of(tensor))
            for name, tensor in named.items()
        ]

    tied = {a: tensors[b] for a, b in zwerm_state["tied"].items() if b in tensors}
    weights = {"model": describe_all(tensors | tied)}
    texts: dict[str, str] = {}
    try:
        if _is_instance(root, "peft", "PeftModel"):
            adapters, texts = _adapters(root, tensors | tied)
            weights["adapter_model"] = describe_all(adapters)
        elif has_all_weights and _is_instance(root, "transformers", "PreTrainedModel"):
            # from_pretrained ties weights again by the config.
            texts = _configs(root)
            weights = {"model": describe_all(tensors)}
    # Those libraries may raise anything, and the run must still be able to resume.
    except Exception as error:  # noqa: BLE001
        text = f"`zwerm train save` will give this model's weights alone: {error!r}"
        warnings.warn(text, RuntimeWarning, stacklevel=2)
        weights = {"model": describe_all(tensors | tied)}
        texts = {}
    return {"weights": weights, "texts": texts}


def _adapters(
    model: Any, tensors: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns a PEFT model's adapter weights, and its config files."""
    name = model.active_adapter
    adapters = sys.modules["peft"].get_peft_model_state_dict(
        model, tensors, name, save_embedding_layers=False
    )
    if not set(map(id, adapters.values())) <= set(map(id, tensors.values())):
        raise ValueError("this kind of adapter is computed from the parameters")
    config = copy.deepcopy(model.peft_config[name])
    config.inference_mode = True
    return adapters, _config_files([config])


def _describe_tensor(name: str, tensor: Tensor, dtype: str, offset: int) -> Message:
    """Describes one tensor. A 16-bit parameter is stored as f32, and narrowed later."""
    narrow = _NARROW.get(dtype) if tensor.dtype == torch.float32 else None
    return {
        "name": name,
        "dtype": _SAFETENSORS_NAMES[dtype if narrow else dtype_name(tensor)],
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
    return _config_files([config, *generation])


def _config_files(configs: list[Any]) -> dict[str, str]:
    """Returns the files that ``save_pretrained`` writes for these configs, by name."""
    with tempfile.TemporaryDirectory() as folder:
        for config in configs:
            config.save_pretrained(folder)
        return {path.name: path.read_text() for path in Path(folder).iterdir()}
