"""Qwen3: a Qwen2 with a norm on queries and keys, whose attention biases are a setting."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import llama, qwen2
from layerzero_ckpt.models.mapping.family import Detection
from layerzero_ckpt.models.mapping.language import ATTENTION, FIRST_ATTENTION
from layerzero_ckpt.models.mapping.rules import Rule
from layerzero_ckpt.models.megatron.names import EMBEDDING

FAMILY = dataclasses.replace(
    qwen2.FAMILY,
    name="qwen3",
    architecture="Qwen3ForCausalLM",
    detection=Detection(has=(EMBEDDING, FIRST_ATTENTION + "q_layernorm.weight")),
    rules=(
        *llama.rules(qkv_bias="attention_bias", proj_bias="attention_bias", mlp_bias=False),
        Rule(ATTENTION + "q_layernorm", llama.HF_ATTENTION + "q_norm"),
        Rule(ATTENTION + "k_layernorm", llama.HF_ATTENTION + "k_norm"),
    ),
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
)
