"""Latent attention and multi-token prediction as Megatron Core has them. The rules have MindSpeed-LLM's form."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate

ROPE_TYPE = "rope_type"

_FACTOR = "rotary_scaling_factor"
_SINCE_0_18 = "mla_down_proj_fusion"  # an argument that came with that release
_ORIGINAL = "original_max_position_embeddings"
_DEFAULT_ORIGINAL = 4096
_KV_DOWN = "linear_kv_down_proj.weight"
_FINAL_NORM = "final_layernorm.weight"
_CORE_MTP_NORM = re.compile(r"^mtp\.layers\.([0-9]+)\.final_layernorm\.")
_MTP_NORM = re.compile(r"^mtp\.final_layernorms\.([0-9]+)\.")


def from_core(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Return the tensors in the form that the rules have. Those that are in it already stay."""
    converted = {}
    for name, tensor in tensors.items():
        renamed = _CORE_MTP_NORM.sub(r"mtp.final_layernorms.\1.", name)
        converted[renamed.replace(".mtp_model_layer.", ".transformer_layer.")] = tensor
    if any(map(_CORE_MTP_NORM.match, tensors)) and f"decoder.{_FINAL_NORM}" in converted:
        converted[_FINAL_NORM] = converted.pop(f"decoder.{_FINAL_NORM}")
    for attention in [name.removesuffix(_KV_DOWN) for name in converted if name.endswith(_KV_DOWN)]:
        queries = _queries_down(attention, converted)
        if queries in converted:
            both = [converted.pop(queries), converted.pop(attention + _KV_DOWN)]
            converted[attention + "linear_qkv.weight"] = concatenate(both)
    return converted


def to_core(tensors: Mapping[str, LazyTensor], rotated_size: int) -> dict[str, LazyTensor]:
    """Undo `from_core`, for a model whose heads have a rotated part of this size.

    Raises:
        Mismatch: The model has latent attention, and that size is 0.
    """
    converted = {_MTP_NORM.sub(r"mtp.layers.\1.final_layernorm.", name): tensor for name, tensor in tensors.items()}
    if _FINAL_NORM in converted:
        converted[f"decoder.{_FINAL_NORM}"] = converted.pop(_FINAL_NORM)
    for name, up in tensors.items():
        attention = name.removesuffix("linear_kv_up_proj.weight")
        if attention == name or attention + "linear_qkv.weight" not in converted:
            continue
        if not rotated_size:
            raise Mismatch("The source does not record --qk-pos-emb-head-dim.", remedy="Convert it with --to hf first.")
        both = converted.pop(attention + "linear_qkv.weight")
        kv_rows = up.shape[1] + rotated_size
        query_rows = both.shape[0] - kv_rows
        converted[_queries_down(attention, converted)] = both.narrow(0, 0, query_rows)
        converted[attention + _KV_DOWN] = both.narrow(0, query_rows, kv_rows)
    return converted


def is_from_core(args: Arguments) -> bool:
    """Return whether the run's latent attention took its rotary embedding from Megatron Core's own arguments."""
    return _FACTOR in args and "beta_fast" not in args and not args.get("rope_scaling_type")


def rotary_arguments(run: Run) -> dict[str, Any]:
    """Return what MindSpeed-LLM's arguments would be for the YaRN of Megatron Core's latent attention.

    Empty without YaRN.

    Raises:
        Mismatch: The arguments do not tell what the run computed.
    """
    args = run.args
    if args[_FACTOR] == 1:
        return {}
    if args.get(ROPE_TYPE) == "rope":  # the scores are scaled all the same
        raise run.inexpressible(ROPE_TYPE, _FACTOR)
    # Earlier releases scale the scores by --mscale, and take the original length from --max-position-embeddings.
    is_alike_in_all = args["mscale"] == args["mscale_all_dim"] and args["max_position_embeddings"] == _DEFAULT_ORIGINAL
    if _SINCE_0_18 not in args and not is_alike_in_all:
        raise run.inexpressible(_FACTOR, "mscale", "mscale_all_dim", "max_position_embeddings")
    return {
        "rope_scaling_type": "yarn",
        "rope_scaling_factor": args[_FACTOR],
        f"rope_scaling_{_ORIGINAL}": args.get(_ORIGINAL) or _DEFAULT_ORIGINAL,
        "rope_scaling_mscale": args["mscale"],
        "rope_scaling_mscale_all_dim": args["mscale_all_dim"],
        "beta_fast": 32,
        "beta_slow": 1,
    }


def _queries_down(attention: str, tensors: Mapping[str, LazyTensor]) -> str:
    has_rank = attention + "linear_q_up_proj.weight" in tensors
    return attention + ("linear_q_down_proj.weight" if has_rank else "linear_q_proj.weight")
