"""Qwen3-VL with experts. transformers' files have a layer's experts in one tensor, as [experts, inputs, outputs]."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import qwen3_vl as dense
from layerzero_ckpt.models.families.qwen2_5_vl import LAYER
from layerzero_ckpt.models.mapping import vision
from layerzero_ckpt.models.mapping.operations import Config, Transpose
from layerzero_ckpt.models.mapping.rules import Indices, Rule
from layerzero_ckpt.models.mapping.stacked_experts import EXPERT_PIECE, JoinExperts, StackedExperts

_HF_MLP = dense.HF_LAYER + "mlp."
_EXPERT = LAYER + "mlp.experts.local_experts.{expert}."
_ROUTER = LAYER + "mlp.router"


def _is_sparse(config: Config, indices: Indices) -> bool:
    text = vision.text_of(config)
    layer = indices["layer"]
    return layer not in (text["mlp_only_layers"] or ()) and (layer + 1) % text["decoder_sparse_step"] == 0


def _shapes(config: Config) -> dict[str, tuple[int, int, int]]:
    text = vision.text_of(config)
    experts, width, inner = text["num_experts"], text["hidden_size"], text["moe_intermediate_size"]
    return {"experts.gate_up_proj": (experts, width, 2 * inner), "experts.down_proj": (experts, inner, width)}


_EXPERTS = StackedExperts(_shapes)
_SHARED_RULES = (
    *dense.LAYER_RULES,
    *(dataclasses.replace(rule, when=lambda *where: not _is_sparse(*where)) for rule in dense.MLP_RULES),
    Rule(_ROUTER, _HF_MLP + "gate", when=_is_sparse),
)
_STACKS = {"linear_fc1": _HF_MLP + "experts.gate_up_proj", "linear_fc2": _HF_MLP + "experts.down_proj"}
_SEPARATE_RULES = tuple(
    Rule(f"{_EXPERT}{layer}.weight", stack + EXPERT_PIECE, (Transpose(),), when=_is_sparse, is_tensor=True)
    for layer, stack in _STACKS.items()
)
_JOINED_RULES = tuple(  # FSDP2 cuts by rows, so MindSpeed-MM has the experts one below the other
    Rule(dense.WRAPPER + stack, stack, (JoinExperts(_EXPERTS),), when=_is_sparse, is_tensor=True)
    for stack in _STACKS.values()
)


def _with_experts(family: vision.VisionLanguageFamily, router: str) -> vision.VisionLanguageFamily:
    text_defaults = {**dense.TEXT_DEFAULTS, "num_experts": 60, "decoder_sparse_step": 1, "mlp_only_layers": []}
    return dataclasses.replace(
        family,
        name="qwen3_vl_moe",
        architecture="Qwen3VLMoeForConditionalGeneration",
        mm_model_id="qwen3_vl_moe",
        detection=dataclasses.replace(family.detection, has=(*family.detection.has, f"{router}.weight")),
        counts={**family.counts, "expert": "text_config.num_experts"},
        fill_in=vision.filler(text_defaults, dense.VISION_DEFAULTS),
        stacked_experts=_EXPERTS,
    )


_ON_MEGATRON_LAYERS = dataclasses.replace(
    _with_experts(dense.ON_MEGATRON_LAYERS, _ROUTER), rules=(*_SHARED_RULES, *_SEPARATE_RULES)
)
FAMILY = dataclasses.replace(
    _with_experts(dense.FAMILY, dense.WRAPPER + _HF_MLP + "gate"),
    rules=(*dense.under_wrapper(_SHARED_RULES), *_JOINED_RULES),
    variants=(_ON_MEGATRON_LAYERS,),
)
