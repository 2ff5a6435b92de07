"""Qwen2-MoE: Qwen2's attention, Qwen3-MoE's routed experts, and a shared expert with a gate of its own."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import llama, qwen3_moe
from layerzero_ckpt.models.mapping import experts
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Rule
from layerzero_ckpt.models.mapping.run import Run

_DENSE_RULES = llama.rules(qkv_bias="qkv_bias", proj_bias=False, mlp_bias=False)


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = qwen3_moe.FAMILY.further_arguments(config)
    return MegatronArguments({**values, "moe_shared_expert_gate": True, "shared_expert_gate": True}, inexpressible)


def _further_shape(run: Run) -> Config:
    return {**qwen3_moe.FAMILY.further_shape(run), "shared_expert_intermediate_size": experts.measure(run).shared_size}


FAMILY = dataclasses.replace(
    qwen3_moe.FAMILY,
    name="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    detection=Detection(has=(experts.SHARED_GATE,)),
    rules=(
        *experts.with_experts(_DENSE_RULES, llama.HF_MLP, qwen3_moe.is_sparse),
        *experts.gated_mlp(experts.SHARED, llama.HF_MLP + "shared_expert.", qwen3_moe.is_sparse),
        Rule(experts.SHARED_GATE, llama.HF_MLP + "shared_expert_gate.weight", when=qwen3_moe.is_sparse, is_tensor=True),
    ),
    defaults={
        **qwen3_moe.FAMILY.defaults,
        "num_key_value_heads": 16,
        "intermediate_size": 5632,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "qkv_bias": True,
    },
    further_arguments=_further_arguments,
    further_shape=_further_shape,
)
