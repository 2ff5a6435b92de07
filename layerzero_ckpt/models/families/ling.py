"""Ling 2.0: a GLM-4.5 under other names. Only its own code loads it, so without --like a run becomes a GLM-4.5."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import deepseek_v3, glm4_moe, llama
from layerzero_ckpt.models.mapping import mtp
from layerzero_ckpt.models.mapping.language import ATTENTION
from layerzero_ckpt.models.mapping.operations import Config, InterleaveQKV
from layerzero_ckpt.models.mapping.rules import Rule, if_set
from layerzero_ckpt.models.mapping.run import Run

_HF_ATTENTION = llama.HF_LAYER + "attention."
_RENAMED = {"n_routed_experts": "num_experts", "n_shared_experts": "num_shared_experts"}  # from GLM-4.5's settings
_EMBEDDING = "embedding.word_embeddings"
_AS_IN_LLAMA = llama.rules(qkv_bias=False, proj_bias=False, mlp_bias=False)
_DENSE_RULES = (
    *(rule for rule in _AS_IN_LLAMA if not rule.megatron.startswith((ATTENTION, _EMBEDDING))),
    Rule(_EMBEDDING, "model.word_embeddings"),
    Rule(
        ATTENTION + "linear_qkv",
        _HF_ATTENTION + "query_key_value",
        (InterleaveQKV(llama.FAMILY.heads_of),),
        bias="use_qkv_bias",
    ),
    Rule(ATTENTION + "linear_proj", _HF_ATTENTION + "dense"),
    Rule(ATTENTION + "q_layernorm", _HF_ATTENTION + "query_layernorm", when=if_set("use_qk_norm")),
    Rule(ATTENTION + "k_layernorm", _HF_ATTENTION + "key_layernorm", when=if_set("use_qk_norm")),
)


def _as_glm(config: Config) -> Config:
    return {**config, **{glms: config[own] for glms, own in _RENAMED.items()}}


def _fill_in(stored: Config) -> Config:
    """Settle the rotated part of a head, which some configs give as a number of dimensions. It is whole by default."""
    config = dict(glm4_moe.FAMILY.fill_in(stored))
    rotated = config.pop("rotary_dim", None) or config["head_dim"]
    config["partial_rotary_factor"] = config["partial_rotary_factor"] or rotated / config["head_dim"]
    return config


def _further_shape(run: Run) -> Config:
    return {_RENAMED.get(key, key): value for key, value in glm4_moe.FAMILY.further_shape(run).items()}


FAMILY = dataclasses.replace(
    glm4_moe.FAMILY,
    name="bailing_moe",
    architecture="BailingMoeV2ForCausalLM",
    is_in_transformers=False,
    rules=mtp.with_mtp(deepseek_v3.expert_rules(_DENSE_RULES, "expert_bias"), last_norm="final_layernorm"),
    counts={**glm4_moe.FAMILY.counts, "expert": "num_experts"},
    settings={_RENAMED.get(key, key): argument for key, argument in glm4_moe.FAMILY.settings.items()},
    defaults={
        **{_RENAMED.get(key, key): value for key, value in glm4_moe.FAMILY.defaults.items()},
        "use_qk_norm": True,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 32768,
        "rope_theta": 600000,
        "partial_rotary_factor": None,  # `_fill_in` settles it
        "intermediate_size": 5120,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
    },
    fill_in=_fill_in,
    further_arguments=lambda config: glm4_moe.FAMILY.further_arguments(_as_glm(config)),
    further_shape=_further_shape,
    mtp_has_copies=False,
)
