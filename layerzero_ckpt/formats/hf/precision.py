"""The dtypes of an export: what a model's class keeps in fp32, and what config.json says of the rest."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import torch

from layerzero_ckpt.formats.hf.by_class import empty_model
from layerzero_ckpt.models.families.registry import family_of
from layerzero_ckpt.models.mapping.diffusion import DiffusionFamily
from layerzero_ckpt.models.mapping.family import Model, Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.transformers_names import as_loaded, modules_kept_in_fp32
from layerzero_ckpt.tensors.dtypes import dtype_name

_DTYPE_KEYS = ("dtype", "torch_dtype")


def kept_in_fp32(model: Model, dtype: torch.dtype | None) -> list[str]:
    """List the tensors that `from_pretrained` leaves in fp32 when it is asked for this dtype."""
    family = family_of(model.config)
    has_router = any(name.endswith(".gate.weight") for name in model.tensors)
    is_known_to_keep_none = family and not isinstance(family, DiffusionFamily) and not has_router
    if dtype is None or is_known_to_keep_none or dtype not in (torch.float16, torch.bfloat16):
        return []  # without importing transformers
    empty = empty_model(model.config)
    modules = modules_kept_in_fp32(empty, dtype) if empty else []
    if not modules:
        return []
    if not hasattr(empty, "base_model_prefix"):  # Diffusers compares whole pieces, and renames nothing
        return [name for name in model.tensors if set(name.split(".")) & set(modules)]
    assert empty
    is_kept = re.compile("|".join(module.replace("*", ".*") for module in modules)).search
    in_memory = as_loaded(empty, empty.state_dict().keys(), model.tensors).tensors
    renamed = {id(tensor) for name, tensor in in_memory.items() if is_kept(name)}
    return [name for name, tensor in model.tensors.items() if id(tensor) in renamed or is_kept(name)]


def with_stated_dtype(config: Config, tensors: Tensors) -> dict[str, Any]:
    """Return a config that names the weights' dtype, also in each tower's section that names one."""
    dtype = _main_dtype(tensors)
    return {**_restated(config, dtype), **dict.fromkeys(_DTYPE_KEYS, dtype)}


def _restated(config: Config, dtype: str) -> dict[str, Any]:
    restated = dict(config)
    for key, value in config.items():
        if key in _DTYPE_KEYS and value:
            restated[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            restated[key] = _restated(value, dtype)
    return restated


def _main_dtype(tensors: Tensors) -> str:
    """Name the dtype that most elements have, of those that a model can compute in."""
    elements: Counter[str] = Counter()
    for tensor in tensors.values():
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            elements[dtype_name(tensor.dtype)] += tensor.numel
    return max(elements, key=elements.__getitem__, default="bfloat16")
