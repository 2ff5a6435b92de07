"""Mixtral: a Mistral with routed experts in every layer."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import llama, mistral
from layerzero_ckpt.models.mapping import experts, routing
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.language import FIRST_ATTENTION, MLP
from layerzero_ckpt.models.mapping.operations import Concatenate, Config
from layerzero_ckpt.models.mapping.rules import Rule, always
from layerzero_ckpt.models.mapping.run import Run

HF_MOE = llama.HF_LAYER + "block_sparse_moe."
_HF_EXPERT = HF_MOE + "experts.{expert}."


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = mistral.FAMILY.further_arguments(config)
    values |= routing.Routing(config["num_experts_per_tok"]).to_arguments()
    values |= experts.to_arguments(config, always)
    return MegatronArguments({**values, "moe_ffn_hidden_size": config["intermediate_size"]}, inexpressible)


def _further_shape(run: Run) -> Config:
    sizes = experts.measure(run)
    return {"num_local_experts": sizes.experts, "intermediate_size": sizes.inner_size}


def _further_settings(run: Run) -> Config:
    router = routing.routing_of(run, routing.SOFTMAX)
    routing.require_normalising(run, router, normalises=True)
    return {**llama.FAMILY.further_settings(run), "num_experts_per_tok": router.experts_per_token}


FAMILY = dataclasses.replace(
    mistral.FAMILY,
    name="mixtral",
    architecture="MixtralForCausalLM",
    detection=Detection(has=(experts.ROUTER,), lacks=(FIRST_ATTENTION + "q_layernorm.weight",)),
    rules=(
        *(rule for rule in mistral.FAMILY.rules if not rule.megatron.startswith(MLP)),
        Rule(MLP + "router", HF_MOE + "gate"),
        Rule(experts.EXPERT + "linear_fc1", (_HF_EXPERT + "w1", _HF_EXPERT + "w3"), (Concatenate(),)),
        Rule(experts.EXPERT + "linear_fc2", _HF_EXPERT + "w2"),
    ),
    counts={**llama.FAMILY.counts, "expert": "num_local_experts"},
    settings={**llama.FAMILY.settings, "num_local_experts": "num_experts"},
    defaults={
        **mistral.FAMILY.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000000,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    further_arguments=_further_arguments,
    further_shape=_further_shape,
    further_settings=_further_settings,
    behaviour_keys=(*llama.FAMILY.behaviour_keys, "num_experts_per_tok"),
)
