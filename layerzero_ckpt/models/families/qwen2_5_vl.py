"""Qwen2.5-VL, which MindSpeed-MM builds from Megatron's layers. transformers' side has the names of the releases."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.mapping import vision
from layerzero_ckpt.models.mapping.family import Detection
from layerzero_ckpt.models.mapping.operations import Concatenate, InterleaveQKV
from layerzero_ckpt.models.mapping.rules import Rule
from layerzero_ckpt.models.mapping.vision import VisionLanguageFamily
from layerzero_ckpt.models.megatron.stages import EndModules
from layerzero_ckpt.models.megatron.tensor_parallel import BY_ROWS

LAYER = "text_decoder.decoder.layers.{layer}."
BLOCK = "image_encoder.encoder.blocks.layers.{block}."
PATCHES = "image_encoder.encoder.patch_embed.proj"
PROJECTOR = "image_encoder.projector."
EMBEDDING = "text_decoder.embedding.word_embeddings"
HEAD = "text_decoder.output_layer"
MM_TOWER = "image_encoder.vision_encoder."
MM_SETTINGS = {
    "text_config.num_attention_heads": ("text_decoder.num_attention_heads", ...),
    "text_config.rms_norm_eps": ("text_decoder.layernorm_epsilon", ...),
    "text_config.rope_theta": ("text_decoder.rope_theta", ...),
    "text_config.hidden_act": ("text_decoder.activation_func", ...),
    "vision_config.num_heads": (MM_TOWER + "num_attention_heads", ...),
}

_HF_LAYER = "model.layers.{layer}."
_HF_BLOCK = "visual.blocks.{block}."
_HF_QKV = tuple(f"{_HF_LAYER}self_attn.{kind}_proj" for kind in "qkv")
_GATE_AND_UP = ("mlp.gate_proj", "mlp.up_proj")
_FIRST_BLOCK = BLOCK.format(block=0)

_COMMON_RULES = (
    Rule(PATCHES, "visual.patch_embed.proj"),
    Rule(BLOCK + "input_layernorm", _HF_BLOCK + "norm1"),
    Rule(BLOCK + "self_attention.linear_proj", _HF_BLOCK + "attn.proj", bias=True),
    Rule(BLOCK + "pre_mlp_layernorm", _HF_BLOCK + "norm2"),
    Rule(BLOCK + "mlp.linear_fc2", _HF_BLOCK + "mlp.down_proj", bias=True),
    Rule(PROJECTOR + "layernorm", "visual.merger.ln_q"),
    Rule(PROJECTOR + "encoder.linear_fc1", "visual.merger.mlp.0", bias=True),
    Rule(PROJECTOR + "encoder.linear_fc2", "visual.merger.mlp.2", bias=True),
    Rule(EMBEDDING, "model.embed_tokens"),
    Rule(LAYER + "input_layernorm", _HF_LAYER + "input_layernorm"),
    Rule(LAYER + "self_attention.linear_proj", _HF_LAYER + "self_attn.o_proj"),
    Rule(LAYER + "pre_mlp_layernorm", _HF_LAYER + "post_attention_layernorm"),
    Rule(LAYER + "mlp.linear_fc2", _HF_LAYER + "mlp.down_proj"),
    Rule("text_decoder.decoder.final_layernorm", "model.norm"),
    Rule(HEAD, "lm_head", when=vision.is_untied),
)
_FUSED_RULES = (
    Rule(BLOCK + "self_attention.linear_qkv", _HF_BLOCK + "attn.qkv", (InterleaveQKV(vision.vision_heads),), bias=True),
    Rule(BLOCK + "mlp.linear_fc1", tuple(_HF_BLOCK + name for name in _GATE_AND_UP), (Concatenate(),), bias=True),
    Rule(LAYER + "self_attention.linear_qkv", _HF_QKV, (InterleaveQKV(vision.text_heads),), bias=True),
    Rule(LAYER + "mlp.linear_fc1", tuple(_HF_LAYER + name for name in _GATE_AND_UP), (Concatenate(),)),
)
# With `canonical_model`, which MindSpeed-MM advises for LoRA, nothing is fused or interleaved.
_CANONICAL_RULES = (
    Rule(BLOCK + "self_attention.linear_qkv", _HF_BLOCK + "attn.qkv", bias=True),
    *(Rule(BLOCK + name, _HF_BLOCK + name, bias=True, cut=BY_ROWS) for name in _GATE_AND_UP),
    *(Rule(f"{LAYER}self_attention.{kind}_proj", hf, bias=True, cut=BY_ROWS) for kind, hf in zip("qkv", _HF_QKV)),
    *(Rule(LAYER + name, _HF_LAYER + name, cut=BY_ROWS) for name in _GATE_AND_UP),
)

_FUSED = VisionLanguageFamily(
    name="qwen2_5_vl",
    architecture="Qwen2_5_VLForConditionalGeneration",
    mm_model_id="qwen2_5vl",
    mm_settings={
        **MM_SETTINGS,
        "text_config.rope_scaling.mrope_section": ("text_decoder.mrope_section", ...),
        "vision_config.window_size": (MM_TOWER + "window_attn_size", ...),
        "vision_config.fullatt_block_indexes": (MM_TOWER + "fullatt_block_indexes", ...),
    },
    detection=Detection(
        has=(f"{PATCHES}.weight", _FIRST_BLOCK + "mlp.linear_fc1.weight", LAYER + "self_attention.linear_qkv.bias"),
        lacks=(_FIRST_BLOCK + "input_layernorm.bias",),  # Qwen2-VL
    ),
    rules=(*_COMMON_RULES, *_FUSED_RULES),
    counts={"layer": "text_config.num_hidden_layers", "block": "vision_config.depth"},
    settings={},
    defaults={},
    fill_in=vision.filler(
        {
            "vocab_size": 152064,
            "hidden_size": 8192,
            "intermediate_size": 29568,
            "num_hidden_layers": 80,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "rope_theta": 1e6,
        },
        {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "num_heads": 16, "patch_size": 14},
    ),
    embedding=f"{EMBEDDING}.weight",
    head=f"{HEAD}.weight",
    sizes={
        "text_config.hidden_size": ("model.embed_tokens.weight", 1),
        "text_config.intermediate_size": ("model.layers.0.mlp.down_proj.weight", 1),
        "vision_config.hidden_size": ("visual.patch_embed.proj.weight", 0),
        "vision_config.patch_size": ("visual.patch_embed.proj.weight", -1),
        "vision_config.intermediate_size": ("visual.blocks.0.mlp.down_proj.weight", 1),
    },
    renamed={"model.visual.": "visual.", "model.language_model.": "model."},
    end_modules=EndModules(first=r"embedding\.", last=r"output_layer\.", towers=("image_encoder.",)),
    count_heads=vision.count_heads,
)
_CANONICAL = dataclasses.replace(
    _FUSED,
    detection=Detection(has=(_FIRST_BLOCK + "mlp.gate_proj.weight", LAYER + "self_attention.q_proj.bias")),
    rules=(*_COMMON_RULES, *_CANONICAL_RULES),
)
FAMILY = dataclasses.replace(_FUSED, variants=(_CANONICAL,))
