"""DeepSeek-V2: a DeepSeek-V3 with a softmax router, and without its bias or multi-token prediction."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.messages import log
from layerzero_ckpt.models.families import deepseek_v3, llama
from layerzero_ckpt.models.mapping import core_forms, experts, latent, routing
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.run import Run

_IN_GROUPS = "group_limited_greedy"


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = latent.to_arguments(config)
    values |= deepseek_v3.expert_arguments({**config, "norm_topk_prob": False}, routing.SOFTMAX).values
    if config["topk_method"] == _IN_GROUPS and config["topk_group"] < config["n_group"]:
        values["moe_router_load_balancing_type"] = _IN_GROUPS
    else:
        values |= {"moe_router_num_groups": None, "moe_router_group_topk": None}
    return MegatronArguments(values, inexpressible)


def _further_settings(run: Run) -> Config:
    router = routing.routing_of(run, routing.SOFTMAX, may_scale=True, summed_in_group=1)
    routing.require_normalising(run, router, normalises=False)  # transformers never does, whatever the config says
    rotary = latent.rotary_settings(run)
    if (rotary["rope_scaling"] or {}).get("mscale_all_dim"):
        log.warning(
            "Load the export with transformers 5.27 or later. 4.57 and 5.2 do not scale the attention of any "
            "DeepSeek-V2 under YaRN, the published ones included."
        )
    return {
        "hidden_act": llama.gate_activation(run.args),
        "scoring_func": "softmax",
        "topk_method": _IN_GROUPS if router.groups > 1 else "greedy",
        **rotary,
        **deepseek_v3.router_settings(router),
    }


FAMILY = dataclasses.replace(
    deepseek_v3.FAMILY,
    name="deepseek_v2",
    also_named=(),
    architecture="DeepseekV2ForCausalLM",
    detection=Detection(has=(latent.KV_UP, experts.ROUTER)),
    rules=deepseek_v3.expert_rules(deepseek_v3.LATENT_RULES, router_bias=None),
    counts={**llama.FAMILY.counts, "expert": "n_routed_experts"},
    defaults={
        **llama.FAMILY.defaults,
        "intermediate_size": 11008,
        "q_lora_rank": 1536,
        "first_k_dense_replace": 0,
        "n_shared_experts": 2,
        "n_group": None,
        "topk_group": None,
        "topk_method": "greedy",
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
    },
    further_arguments=_further_arguments,
    further_settings=_further_settings,
    own_arguments=(core_forms.ROPE_TYPE,),
    behaviour_keys=(*llama.FAMILY.behaviour_keys, *deepseek_v3.ROUTER_SETTINGS, "topk_method"),
    mtp_has_copies=False,
)
