"""DeepSeek-V3 and Kimi-K2: latent attention, dense first layers, shared experts, and a sigmoid router with a bias."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import llama
from layerzero_ckpt.models.mapping import core_forms, experts, latent, mtp, rope, routing
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.language import ATTENTION
from layerzero_ckpt.models.mapping.operations import AttentionHeads, Config
from layerzero_ckpt.models.mapping.rules import MTP, Indices, Rule
from layerzero_ckpt.models.mapping.run import Run

ROUTER_SETTINGS = ("num_experts_per_tok", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group")
EXPERT_SETTINGS = {"n_routed_experts": "num_experts", "moe_intermediate_size": "moe_ffn_hidden_size"}

_SUMMED_IN_GROUP = 2
_OUTSIDE_ATTENTION = [rule for rule in llama.FAMILY.rules if not rule.megatron.startswith(ATTENTION)]
LATENT_RULES = (*(dataclasses.replace(rule, bias=False) for rule in _OUTSIDE_ATTENTION), *latent.RULES)


def is_sparse(config: Config, indices: Indices) -> bool:
    """Return whether a layer has experts."""
    return bool(indices["layer"] >= config["first_k_dense_replace"])


def expert_rules(dense_rules: tuple[Rule, ...], router_bias: str | None) -> tuple[Rule, ...]:
    """Return a dense model's rules, with routed and shared experts.

    `router_bias` is transformers' name for that tensor.
    """
    rules = experts.with_experts(dense_rules, llama.HF_MLP, is_sparse)
    rules += experts.gated_mlp(experts.SHARED, llama.HF_MLP + "shared_experts.", is_sparse)
    if router_bias:
        rules += (Rule(experts.ROUTER_BIAS, f"{llama.HF_MLP}gate.{router_bias}", when=is_sparse, is_tensor=True),)
    return rules


def expert_shape(run: Run) -> Config:
    """Return the settings that the experts' tensors tell."""
    sizes = experts.measure(run)
    return {
        "n_routed_experts": sizes.experts,
        "moe_intermediate_size": sizes.inner_size,
        "n_shared_experts": experts.count_shared(run, sizes),
        "first_k_dense_replace": len(sizes.dense_layers),
    }


def router_settings(router: routing.Routing) -> Config:
    """Return the values of `ROUTER_SETTINGS`."""
    values = (router.experts_per_token, router.normalises, router.scale, router.groups, router.chosen_groups)
    return dict(zip(ROUTER_SETTINGS, values))


def sigmoid_settings(run: Run) -> Config:
    """Return the settings of the router and of multi-token prediction."""
    router = routing.routing_of(run, routing.SIGMOID, may_scale=True, summed_in_group=_SUMMED_IN_GROUP)
    return {**router_settings(router), **mtp.settings(run)}


def expert_arguments(config: Config, score: str = routing.SIGMOID) -> MegatronArguments:
    """Return Megatron's and MindSpeed-LLM's arguments for the experts."""
    chosen, normalises, scale, groups, chosen_groups = (config[key] for key in ROUTER_SETTINGS)
    router = routing.Routing(chosen, score, normalises, scale, groups or 1, chosen_groups or 1)
    values = router.to_arguments()
    values |= experts.to_arguments(config, is_sparse, config["n_shared_experts"] * config["moe_intermediate_size"])
    values["first_k_dense_replace"] = config["first_k_dense_replace"]
    values["moe_router_enable_expert_bias"] = score == routing.SIGMOID
    values[mtp.ARGUMENT] = config.get(mtp.SETTING) or None
    is_expressible = score == routing.SOFTMAX or normalises or chosen == 1
    return MegatronArguments(values, () if is_expressible else ("norm_topk_prob",))


def _heads(config: Config) -> AttentionHeads:
    return AttentionHeads(config["num_attention_heads"], config["num_attention_heads"], config["v_head_dim"])


def _fill_in(stored: Config) -> Config:
    config = rope.with_rope_in_old_spelling(stored)
    config["rope_scaling"] = latent.with_both_spellings(config["rope_scaling"])
    config["num_key_value_heads"] = config["num_attention_heads"]
    config[mtp.SETTING] = config.get(mtp.SETTING) or 0
    return config


def _further_arguments(config: Config) -> MegatronArguments:
    of_attention, of_experts = latent.to_arguments(config), expert_arguments(config)
    inexpressible = of_attention.inexpressible + of_experts.inexpressible
    if not config["rope_interleave"]:
        inexpressible += ("rope_interleave",)
    return MegatronArguments(of_attention.values | of_experts.values, inexpressible)


def _further_settings(run: Run) -> Config:
    return {
        "hidden_act": llama.gate_activation(run.args),
        "rope_interleave": True,
        "scoring_func": "sigmoid",  # these two are for DeepSeek's own code, and for servers
        "topk_method": "noaux_tc",
        **latent.rotary_settings(run),
        **sigmoid_settings(run),
    }


FAMILY = dataclasses.replace(
    llama.FAMILY,
    name="deepseek_v3",
    also_named=("kimi_k2",),
    architecture="DeepseekV3ForCausalLM",
    detection=Detection(has=(latent.KV_UP, experts.ROUTER_BIAS)),
    rules=mtp.with_mtp(expert_rules(LATENT_RULES, "e_score_correction_bias")),
    counts={**llama.FAMILY.counts, "expert": "n_routed_experts", MTP: mtp.SETTING},
    settings={**{key: name for key, name in llama.FAMILY.settings.items() if key != "head_dim"}, **EXPERT_SETTINGS},
    defaults={
        **llama.FAMILY.defaults,
        "max_position_embeddings": 4096,
        "intermediate_size": 18432,
        "q_lora_rank": 1536,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "rope_interleave": True,
    },
    fill_in=_fill_in,
    fixed_arguments={**llama.FAMILY.fixed_arguments, "multi_latent_attention": True},
    heads_of=_heads,
    further_arguments=_further_arguments,
    further_shape=lambda run: {**latent.measure(run), **expert_shape(run)},
    further_settings=_further_settings,
    own_arguments=(mtp.ARGUMENT, core_forms.ROPE_TYPE),
    behaviour_keys=(*llama.FAMILY.behaviour_keys, *ROUTER_SETTINGS, "rope_interleave"),
    mtp_has_copies=True,
)
