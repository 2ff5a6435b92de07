"""Qwen3-VL. Under FSDP2, MindSpeed-MM trains transformers' own modules. The variant is built from Megatron's layers."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import qwen2_5_vl
from layerzero_ckpt.models.families.qwen2_5_vl import BLOCK, EMBEDDING, HEAD, LAYER, PATCHES, PROJECTOR
from layerzero_ckpt.models.mapping import vision
from layerzero_ckpt.models.mapping.family import Detection
from layerzero_ckpt.models.mapping.operations import Concatenate, Config, InterleaveQKV
from layerzero_ckpt.models.mapping.rules import Indices, Rule, always
from layerzero_ckpt.models.mapping.vision import VISION, VisionLanguageFamily

WRAPPER = "model."  # the attribute in which pretrain_transformers.py keeps transformers' model
HF_LAYER = "model.language_model.layers.{layer}."
_HF_BLOCK = "model.visual.blocks.{block}."
_HF_EMBEDDING = "model.language_model.embed_tokens"
_HF_PATCHES = "model.visual.patch_embed.proj"
_HF_DEEPSTACK = "model.visual.deepstack_merger_list.{deepstack}."
_HF_QKV = tuple(f"{HF_LAYER}self_attn.{kind}_proj" for kind in "qkv")
TEXT_DEFAULTS = {"vocab_size": 151936, "rope_theta": 5e6}
VISION_DEFAULTS = {"depth": 27, "hidden_size": 1152, "num_heads": 16, "deepstack_visual_indexes": [8, 16, 24]}


def _merger_rules(merger: str, hf_merger: str) -> list[Rule]:
    return [
        Rule(merger + "layernorm", hf_merger + "norm", bias=True),
        Rule(merger + "encoder.linear_fc1", hf_merger + "linear_fc1", bias=True),
        Rule(merger + "encoder.linear_fc2", hf_merger + "linear_fc2", bias=True),
    ]


def _is_after_block(config: Config, indices: Indices) -> bool:
    """Return whether this merger follows this block.

    transformers lists these mergers by themselves, and Megatron has each in the block whose output it takes.
    """
    return bool(config[VISION]["deepstack_visual_indexes"][indices["deepstack"]] == indices["block"])


LAYER_RULES = (  # those of the variant
    Rule(PATCHES, _HF_PATCHES, bias=True),
    Rule("image_encoder.encoder.pos_embed", "model.visual.pos_embed"),
    Rule(BLOCK + "input_layernorm", _HF_BLOCK + "norm1", bias=True),
    Rule(BLOCK + "self_attention.linear_qkv", _HF_BLOCK + "attn.qkv", (InterleaveQKV(vision.vision_heads),), bias=True),
    Rule(BLOCK + "self_attention.linear_proj", _HF_BLOCK + "attn.proj", bias=True),
    Rule(BLOCK + "pre_mlp_layernorm", _HF_BLOCK + "norm2", bias=True),
    Rule(BLOCK + "mlp.linear_fc1", _HF_BLOCK + "mlp.linear_fc1", bias=True),
    Rule(BLOCK + "mlp.linear_fc2", _HF_BLOCK + "mlp.linear_fc2", bias=True),
    *(
        dataclasses.replace(rule, when=_is_after_block)
        for rule in _merger_rules(BLOCK + "deepstack_layer.", _HF_DEEPSTACK)
    ),
    *_merger_rules(PROJECTOR, "model.visual.merger."),
    Rule(EMBEDDING, _HF_EMBEDDING),
    Rule(LAYER + "input_layernorm", HF_LAYER + "input_layernorm"),
    Rule(LAYER + "self_attention.linear_qkv", _HF_QKV, (InterleaveQKV(vision.text_heads),)),
    Rule(LAYER + "self_attention.q_layernorm", HF_LAYER + "self_attn.q_norm"),
    Rule(LAYER + "self_attention.k_layernorm", HF_LAYER + "self_attn.k_norm"),
    Rule(LAYER + "self_attention.linear_proj", HF_LAYER + "self_attn.o_proj"),
    Rule(LAYER + "pre_mlp_layernorm", HF_LAYER + "post_attention_layernorm"),
    Rule("text_decoder.decoder.final_layernorm", "model.language_model.norm"),
    Rule(HEAD, "lm_head", when=vision.is_untied),
)
MLP_RULES = (
    Rule(LAYER + "mlp.linear_fc1", (HF_LAYER + "mlp.gate_proj", HF_LAYER + "mlp.up_proj"), (Concatenate(),)),
    Rule(LAYER + "mlp.linear_fc2", HF_LAYER + "mlp.down_proj"),
)


def under_wrapper(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
    """Return the rules of a model that has the Hugging Face modules of these rules under `WRAPPER`."""
    wrapped = []
    for rule in rules:
        when = always if rule.when is _is_after_block else rule.when
        for hf in (rule.hf,) if isinstance(rule.hf, str) else rule.hf:
            wrapped.append(dataclasses.replace(rule, megatron=WRAPPER + hf, hf=hf, operations=(), when=when))
    return tuple(wrapped)


ON_MEGATRON_LAYERS = VisionLanguageFamily(
    name="qwen3_vl",
    architecture="Qwen3VLForConditionalGeneration",
    mm_model_id="qwen3_vl",
    mm_settings={
        **qwen2_5_vl.MM_SETTINGS,
        "text_config.rope_scaling.mrope_section": ("text_decoder.rope_scaling.mrope_section", ...),
        "text_config.num_experts_per_tok": ("text_decoder.moe_router_topk", ...),
    },
    detection=Detection(has=("image_encoder.encoder.pos_embed.weight", LAYER + "self_attention.q_layernorm.weight")),
    rules=(*LAYER_RULES, *MLP_RULES),
    counts={**qwen2_5_vl.FAMILY.counts, "deepstack": "vision_config.deepstack_visual_indexes"},
    settings={},
    defaults={},
    fill_in=vision.filler({**TEXT_DEFAULTS, "head_dim": 128}, VISION_DEFAULTS),
    embedding=f"{EMBEDDING}.weight",
    head=f"{HEAD}.weight",
    sizes={
        "text_config.hidden_size": (f"{_HF_EMBEDDING}.weight", 1),
        "text_config.head_dim": (HF_LAYER.format(layer=0) + "self_attn.q_norm.weight", 0),
        "vision_config.hidden_size": (f"{_HF_PATCHES}.weight", 0),
    },
    end_modules=qwen2_5_vl.FAMILY.end_modules,
    count_heads=vision.count_heads,
)
FAMILY = dataclasses.replace(
    ON_MEGATRON_LAYERS,
    detection=Detection(
        has=(f"{WRAPPER}model.visual.pos_embed.weight", WRAPPER + HF_LAYER + "self_attn.q_norm.weight"),
        lacks=(WRAPPER + HF_LAYER + "linear_attn.norm.weight",),  # Qwen3.5
    ),
    rules=under_wrapper(ON_MEGATRON_LAYERS.rules),
    embedding=f"{WRAPPER}{_HF_EMBEDDING}.weight",
    head=f"{WRAPPER}lm_head.weight",
    stores_tied_head=True,
    end_modules=None,
    count_heads=None,
    variants=(ON_MEGATRON_LAYERS,),
)
