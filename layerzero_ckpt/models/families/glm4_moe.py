"""GLM-4.5 and Air: DeepSeek-V3's experts, and ordinary attention that rotates a part of each head."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import deepseek_v3, llama
from layerzero_ckpt.models.mapping import experts, latent, mtp, rope
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.language import ATTENTION, FIRST_ATTENTION
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import MTP, Rule, if_set
from layerzero_ckpt.models.mapping.run import Run

_DENSE_RULES = (
    *llama.rules(qkv_bias="attention_bias", proj_bias=False, mlp_bias=False),
    Rule(ATTENTION + "q_layernorm", llama.HF_ATTENTION + "q_norm", when=if_set("use_qk_norm")),
    Rule(ATTENTION + "k_layernorm", llama.HF_ATTENTION + "k_norm", when=if_set("use_qk_norm")),
)


def _fill_in(stored: Config) -> Config:
    return {**llama.FAMILY.fill_in(stored), mtp.SETTING: stored.get(mtp.SETTING) or 0}


def _further_arguments(config: Config) -> MegatronArguments:
    of_dense, of_experts = llama.FAMILY.further_arguments(config), deepseek_v3.expert_arguments(config)
    values = {**of_dense.values, **of_experts.values, "rotary_percent": config["partial_rotary_factor"]}
    return MegatronArguments(values, of_dense.inexpressible + of_experts.inexpressible)


def _further_shape(run: Run) -> Config:
    return {**deepseek_v3.expert_shape(run), "use_qk_norm": FIRST_ATTENTION + "q_layernorm.weight" in run.tensors}


def _further_settings(run: Run) -> Config:
    return {
        "hidden_act": llama.gate_activation(run.args),
        **rope.partial_rope_settings(run),
        **deepseek_v3.sigmoid_settings(run),
    }


FAMILY = dataclasses.replace(
    llama.FAMILY,
    name="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    detection=Detection(has=(experts.ROUTER_BIAS,), lacks=(latent.KV_UP,)),
    rules=mtp.with_mtp(deepseek_v3.expert_rules(_DENSE_RULES, "e_score_correction_bias")),
    counts={**llama.FAMILY.counts, "expert": "n_routed_experts", MTP: mtp.SETTING},
    settings={**llama.FAMILY.settings, **deepseek_v3.EXPERT_SETTINGS},
    defaults={
        **llama.FAMILY.defaults,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "num_key_value_heads": 8,
        "intermediate_size": 10944,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    fill_in=_fill_in,
    further_arguments=_further_arguments,
    further_shape=_further_shape,
    further_settings=_further_settings,
    own_arguments=(mtp.ARGUMENT, *rope.PARTIAL_ARGUMENTS),
    behaviour_keys=(*llama.FAMILY.behaviour_keys, *deepseek_v3.ROUTER_SETTINGS),
    mtp_has_copies=True,
)
