"""Quantised models: how to recognise one, and its plain weights where scales alone give them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.tensors.dequantised import FP8, from_fp8, from_mxfp4, from_mxfp4_matrix, is_mxfp4_matrix
from layerzero_ckpt.tensors.lazy import LazyTensor

_SETTING = "quantization_config"
_SETTINGS = (_SETTING, "compression_config", "quantization", "quantize")  # the last two are MLX's and MindIE's
_SCALED_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "mxfp4")
_PACKED = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32)
_ASCEND_DESCRIPTION = re.compile(r"quant_model_description.*\.json")
_OTHER_DESCRIPTION = re.compile(r"(quantize|quant|hf_quant)_config\.json")
# They serve kernels that quantise activations or the cache, and say nothing of the weights.
_ACTIVATION_SCALES = re.compile(r".*[._](input_scale(_ub)?|scale_input|activation_scale|(q|k|v|kv|prob)_scale)")
_WEIGHT_PARAMETERS = re.compile(
    r".*(\.(qweight|qzeros|scales|scale_weight|SCB|deq_scale|pre_quant_scale|weight_packed)|_proj_(scales?|blocks)"
    r"|_scale_inv|weight_(global_scale|scale|scale_2|offset|zero_point)|weight\.absmax)"
)


class Quantisation(NamedTuple):
    """How a checkpoint's weights are quantised.

    Attributes:
        stored: The tensors as the files have them.
        plain: The tensors of the model without quantisation. None if they cannot be worked out.
        obstacle: Why they cannot.
    """

    stored: Mapping[str, LazyTensor]
    plain: dict[str, LazyTensor] | None
    obstacle: str = ""

    def require_plain(self, source: object) -> dict[str, LazyTensor]:
        """Return the plain tensors. Raises `Unsupported`, naming `source`, if there are none."""
        if self.plain is None:
            raise Unsupported(
                f"{source} is quantised, and its weights cannot be worked out: {self.obstacle}.",
                remedy="Use the model that it was made from, or a whole release in FP8 or MXFP4 with its config.json.",
            )
        return self.plain


def quantisation_of(
    config: Mapping[str, Any], tensors: Mapping[str, LazyTensor], file_names: Collection[str] = ()
) -> Quantisation | None:
    """Find how a model is quantised. The result is None if its tensors are plain, whatever its config says.

    Args:
        config: Its config.json, or an empty one.
        tensors: Its tensors. Nothing is read.
        file_names: The names in its folder.
    """
    if not any(map(_is_narrow, tensors.values())):
        return None
    method = _method(config, file_names)
    has_scales = any(_WEIGHT_PARAMETERS.fullmatch(name) or _scales_of(name, tensors) for name in tensors)
    if method is None and not has_scales:
        return None
    if method not in (None, *_SCALED_METHODS) or _settings(config).get("transform_config"):
        return Quantisation(tensors, None, f"its method is {method}")

    is_half = "float16" in (config.get("dtype"), config.get("torch_dtype"))
    plain = _multiplied_out(tensors, _block_sizes(config), torch.float16 if is_half else torch.bfloat16)
    for name, tensor in plain.items():
        if tensor.dtype in FP8:
            return Quantisation(tensors, None, f"{name} is in FP8, without scales that fit it or the config's blocks")
    for name, tensor in plain.items():
        if _is_narrow(tensor) or _WEIGHT_PARAMETERS.fullmatch(name):
            return Quantisation(tensors, None, f"{name} is neither in FP8 nor in MXFP4")
    return Quantisation(tensors, plain)


def without_quantisation(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config for plain weights. A multimodal model may have the settings in each tower's section too."""
    plain = {}
    for key, value in config.items():
        if key not in _SETTINGS:
            plain[key] = without_quantisation(value) if isinstance(value, dict) else value
    return plain


def parameters_among(tensors: Mapping[str, LazyTensor]) -> set[str]:
    """Return the names of the scales and offsets of those tensors that are quantised."""
    if not any(map(_is_narrow, tensors.values())):
        return set()
    scales = (_scales_of(name, tensors) for name in tensors)
    return {*filter(None, scales), *filter(is_parameter, tensors), *filter(_ACTIVATION_SCALES.fullmatch, tensors)}


def is_parameter(name: str) -> bool:
    """Tell whether only a quantised layer has a tensor of this name."""
    return _WEIGHT_PARAMETERS.fullmatch(name) is not None


def _is_narrow(tensor: LazyTensor) -> bool:
    return tensor.dtype in FP8 or (tensor.dtype in _PACKED and len(tensor.shape) > 1)


def _settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    for section in (config, config.get("text_config") or {}):
        for key in _SETTINGS:
            if section.get(key):
                return section[key] if isinstance(section[key], dict) else {"quant_method": section[key]}
    return {}


def _method(config: Mapping[str, Any], file_names: Collection[str]) -> str | None:
    for name in filter(_ASCEND_DESCRIPTION.fullmatch, file_names):
        return f"that of {name}"
    settings = _settings(config)
    if settings:
        return str(settings.get("quant_method") or ("fp8" if "weight_block_size" in settings else "not named"))
    for name in filter(_OTHER_DESCRIPTION.fullmatch, file_names):
        return "modelopt" if name.startswith("hf_") else f"that of {name}"
    return None


def _block_sizes(config: Mapping[str, Any]) -> list[list[int]]:
    settings = _settings(config)
    named = [settings.get("weight_block_size")]
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        named += [weights.get("block_structure"), [1, weights.get("group_size")]]
    sizes = []
    for block in named:
        if isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block):
            sizes.append(block)
    return sizes


def _scales_of(name: str, tensors: Mapping[str, LazyTensor]) -> str | None:
    weight = tensors[name]
    if weight.dtype not in (*FP8, torch.int8):
        return None
    module = name.removesuffix(".weight")
    spellings = (f"{name}_scale_inv", f"{name}_scale", f"{module}.scale", f"{module}.scale_weight")
    for spelling in spellings:
        if spelling in tensors and (weight.dtype in FP8 or is_mxfp4_matrix(weight, tensors[spelling])):
            return spelling
    return None


def _multiplied_out(
    tensors: Mapping[str, LazyTensor], blocks: list[list[int]], dtype: torch.dtype
) -> dict[str, LazyTensor]:
    """Replace each weight that has fitting scales by the product, and drop the scales."""
    plain = {name: tensor for name, tensor in tensors.items() if not _ACTIVATION_SCALES.fullmatch(name)}
    for name, tensor in tensors.items():
        stem = name.removesuffix("_blocks")
        scales = _scales_of(name, tensors)
        weight: LazyTensor | None
        if scales and tensor.dtype not in FP8:
            weight = from_mxfp4_matrix(name, tensor, tensors[scales], dtype)
        elif scales:
            weight = from_fp8(name, tensor, tensors[scales], blocks, dtype)
        elif stem != name and f"{stem}_scales" in tensors:
            scales = f"{stem}_scales"
            weight = from_mxfp4(stem, tensor, tensors[scales], dtype)
        else:
            continue
        if weight is not None:
            del plain[name]
            plain.pop(scales, None)
            plain[stem] = weight
    return plain
