"""Seed-OSS: a Llama with a setting for each bias. Without --like, a run of it becomes a Qwen2, which computes alike."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import llama, qwen2

FAMILY = dataclasses.replace(
    llama.FAMILY,
    name="seed_oss",
    architecture="SeedOssForCausalLM",
    detection=qwen2.FAMILY.detection,
    rules=llama.rules(qkv_bias="attention_bias", proj_bias="attention_out_bias", mlp_bias="mlp_bias"),
    defaults={
        **llama.FAMILY.defaults,
        "max_position_embeddings": 524288,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "attention_bias": True,
    },
)
