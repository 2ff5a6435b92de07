"""LongCat-Flash: each layer has two latent attentions and two MLPs, and experts of which some return their input."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import deepseek_v3, llama
from layerzero_ckpt.models.mapping import experts, latent, rope, routing
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments, Tensors
from layerzero_ckpt.models.mapping.language import LAYER, MLP
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Rule, always
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.stages import DECODER
from layerzero_ckpt.tensors.lazy import LazyTensor

_ZERO_EXPERTS = "num_zero_experts"
_BIASED_SOFTMAX = "softmax_topk"  # the only kind of balancing that adds the bias to a softmax
# By the argument, the key for LongCat's own code. transformers always scales both.
_SCALES = {"enable_mla_scale_q_lora": "mla_scale_q_lora", "enable_mla_scale_kv_lora": "mla_scale_kv_lora"}


def _in_half(rule: Rule, half: int) -> Rule:
    """Turn the rule for a module of an ordinary layer into that for one half of LongCat's."""

    def numbered(name: str, layer: str, separator: str) -> str:
        module, dot, rest = name.removeprefix(layer).partition(".")
        if module == "mlp":
            module = "mlps"
        return f"{layer}{module}{separator}{half}{dot}{rest}"

    hf_names = (rule.hf,) if isinstance(rule.hf, str) else rule.hf
    hf = tuple(numbered(name, llama.HF_LAYER, ".") for name in hf_names)
    return dataclasses.replace(rule, megatron=numbered(rule.megatron, LAYER, "_"), hf=hf)


def _rules() -> tuple[Rule, ...]:
    rules = []
    for rule in deepseek_v3.LATENT_RULES:
        if rule.megatron.startswith(DECODER):
            rules += [_in_half(rule, 0), _in_half(rule, 1)]
        else:
            rules.append(rule)
    return (
        *rules,
        Rule(MLP + "router", llama.HF_MLP + "router.classifier"),
        Rule(experts.ROUTER_BIAS, llama.HF_MLP + "router.e_score_correction_bias", is_tensor=True),
        *experts.gated_mlp(experts.EXPERT, llama.HF_MLP + "experts.{expert}.", always),
    )


def _as_ordinary(tensors: Tensors) -> dict[str, LazyTensor]:
    renamed = {}
    for name, tensor in tensors.items():
        renamed[name.replace(".self_attention_0.", ".self_attention.").replace(".mlps_0.", ".mlp.")] = tensor
    return renamed


def _fill_in(stored: Config) -> Config:
    config = rope.with_rope_in_old_spelling(stored)
    config["rope_scaling"] = latent.with_both_spellings(config["rope_scaling"])
    config["num_key_value_heads"] = config["num_attention_heads"]
    config["zero_expert_num"] = config["zero_expert_num"] or 0
    return config


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = latent.to_arguments(config)
    router = routing.Routing(config["moe_topk"], normalises=False, scale=config["routed_scaling_factor"])
    values |= router.to_arguments()
    values |= experts.to_arguments({"num_hidden_layers": config["num_layers"]}, always)
    values |= {routing.BALANCING: _BIASED_SOFTMAX, "moe_router_enable_expert_bias": True}
    values[_ZERO_EXPERTS] = config["zero_expert_num"] or None
    values |= dict.fromkeys(_SCALES, True)
    return MegatronArguments(values, inexpressible)


def _without(run: Run, *arguments: str) -> Run:
    return run._replace(args={**run.args, **dict.fromkeys(arguments)})


def _further_shape(run: Run) -> Config:
    sizes = experts.measure(run)
    zero_experts = run.args.get(_ZERO_EXPERTS) or 0
    attention = latent.measure(_without(run, *_SCALES), published_epsilon=FAMILY.defaults["rms_norm_eps"])
    if not attention["q_lora_rank"]:
        raise run.inexpressible("q_lora_rank")
    return {
        **attention,
        "head_dim": attention["qk_rope_head_dim"],  # transformers takes the size of the rotary embedding from this
        "n_routed_experts": sizes.experts - zero_experts,
        "zero_expert_num": zero_experts,
        "expert_ffn_hidden_size": sizes.inner_size,
    }


def _further_settings(run: Run) -> Config:
    args = run.args
    unscaled = [name for name in _SCALES if args.get(name) is False]
    if unscaled:
        raise run.inexpressible(*unscaled)
    if args.get("enable_mla_absorb"):  # that form of attention leaves both scales out
        raise run.inexpressible("enable_mla_absorb")
    if args.get(routing.BALANCING, _BIASED_SOFTMAX) != _BIASED_SOFTMAX:
        raise run.inexpressible(routing.BALANCING)
    run = run._replace(args={**args, routing.BALANCING: _BIASED_SOFTMAX})
    router = routing.routing_of(_without(run, _ZERO_EXPERTS), routing.SOFTMAX, may_scale=True)
    if router.normalises:
        raise run.inexpressible("norm_topk_prob")
    return {
        "hidden_act": llama.gate_activation(args),
        "moe_topk": router.experts_per_token,
        "routed_scaling_factor": router.scale,
        "zero_expert_type": "identity",  # this and the scales are for LongCat's own code, and for servers
        **dict.fromkeys(_SCALES.values(), True),
        **latent.rotary_settings(run),
    }


FAMILY = dataclasses.replace(
    deepseek_v3.FAMILY,
    name="longcat_flash",
    also_named=(),
    architecture="LongcatFlashForCausalLM",
    detection=Detection(has=(LAYER + "mlps_0.linear_fc2.weight",)),
    rules=_rules(),
    counts={"layer": "num_layers", "expert": "n_routed_experts"},
    settings={
        "num_layers": "num_layers",
        "hidden_size": "hidden_size",
        "ffn_hidden_size": "ffn_hidden_size",
        "num_attention_heads": "num_attention_heads",
        "num_key_value_heads": "num_query_groups",
        "max_position_embeddings": "max_position_embeddings",
        "rms_norm_eps": "norm_epsilon",
        "rope_theta": "rotary_base",
        "n_routed_experts": "num_experts",
        "expert_ffn_hidden_size": "moe_ffn_hidden_size",
    },
    defaults={
        **llama.FAMILY.defaults,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000000,
        "q_lora_rank": 1536,
        "moe_topk": 12,
        "zero_expert_num": 256,
        "routed_scaling_factor": 6.0,
    },
    fill_in=_fill_in,
    ignored_tensors=r"model\.mtp\..*",  # neither transformers nor MindSpeed-LLM has that layer
    spec="longcat",
    as_ordinary=_as_ordinary,
    further_arguments=_further_arguments,
    further_shape=_further_shape,
    further_settings=_further_settings,
    own_arguments=(),
    behaviour_keys=(*llama.FAMILY.behaviour_keys, "moe_topk", "routed_scaling_factor"),
    mtp_has_copies=False,
)
