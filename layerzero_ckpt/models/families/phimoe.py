"""Phi-3.5-MoE: a Mixtral with LayerNorm, biases in its attention and its head, LongRoPE, and the SparseMixer router."""

from __future__ import annotations

import dataclasses
import math

from layerzero_ckpt.messages import log
from layerzero_ckpt.models.families import llama, mistral, mixtral
from layerzero_ckpt.models.mapping import experts, rope, routing
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.language import ATTENTION, OUTPUT_LAYER_RULE
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Rule, always
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron import known_arguments
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.names import OUTPUT_BIAS

_SPARSE_MIXER = "sparsemixer_topk"
_CHOSEN = 2  # by that router, in MindSpeed-LLM and in transformers
_MARGIN = "router_jitter_noise"  # how near the best logit another must be to share its weight, also outside training
_MINDSPEEDS_MARGIN = 0.01
_LONG_ROPE = "longrope"
_ORIGINAL = "original_max_position_embeddings"
_FACTORS = ("long_factor", "short_factor")
_GAINS = ("long_mscale", "short_mscale")


def _with_bias(rule: Rule) -> Rule:
    if rule.megatron.endswith("layernorm"):
        return dataclasses.replace(rule, bias=True)
    if rule.megatron.startswith(ATTENTION):
        return dataclasses.replace(rule, bias="attention_bias")
    if rule is OUTPUT_LAYER_RULE:
        return dataclasses.replace(rule, bias="lm_head_bias")
    return rule


def _has_sparse_mixer(args: Arguments) -> bool:
    return args.get(routing.BALANCING) == _SPARSE_MIXER


def _usual_gain(length: int, original_length: int) -> float:
    """Return the factor on LongRoPE's sines and cosines in a run that names none."""
    if length <= original_length:
        return 1.0
    return math.sqrt(1 + math.log(length / original_length) / math.log(original_length))


def _fill_in(stored: Config) -> Config:
    """Spell LongRoPE with exactly the six keys that transformers 4 takes."""
    config = dict(llama.FAMILY.fill_in(stored))
    scaling = config["rope_scaling"]
    if scaling and scaling["rope_type"] == _LONG_ROPE:
        config["rope_scaling"] = {"type": _LONG_ROPE, **{key: scaling[key] for key in (*_FACTORS, *_GAINS, _ORIGINAL)}}
    return config


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = mistral.FAMILY.further_arguments({**config, "rope_scaling": None})
    values |= experts.to_arguments(config, always)
    values |= {
        "moe_ffn_hidden_size": config["intermediate_size"],
        "moe_router_topk": _CHOSEN,
        routing.BALANCING: _SPARSE_MIXER,
        "add_dense_bias": bool(config.get("attention_bias")),
        "add_output_layer_bias": bool(config.get("lm_head_bias")),
    }
    if config[_MARGIN] != _MINDSPEEDS_MARGIN:
        inexpressible += (_MARGIN,)
    scaling = config["rope_scaling"]
    if not scaling:
        return MegatronArguments(values, inexpressible)
    if scaling.get("type") != _LONG_ROPE:
        return MegatronArguments(values, (*inexpressible, "rope_scaling"))
    values |= {"rope_scaling_type": _LONG_ROPE, f"rope_scaling_{_ORIGINAL}": scaling[_ORIGINAL]}
    values |= {key: scaling[key] for key in (*_FACTORS, *_GAINS)}
    usual = _usual_gain(config["max_position_embeddings"], scaling[_ORIGINAL])
    if all(scaling[key] == usual for key in _GAINS):
        values |= dict.fromkeys(_GAINS)
    return MegatronArguments(values, inexpressible)


def _further_shape(run: Run) -> Config:
    return {**mixtral.FAMILY.further_shape(run), "lm_head_bias": OUTPUT_BIAS in run.tensors}


def _rope_settings(run: Run) -> Config:
    args = run.args
    is_long = args.get("rope_scaling_type") == _LONG_ROPE
    if is_long:
        run = run._replace(args={**args, "rope_scaling_type": None, rope.RECORD: None})
    settings = rope.rope_settings(run)
    if settings["rope_scaling"]:
        raise run._replace(args=args).inexpressible("rope_scaling_type", "use_rope_scaling")
    if not is_long:
        return settings
    original_length = args[f"rope_scaling_{_ORIGINAL}"]
    usual = _usual_gain(args["max_position_embeddings"], original_length)
    scaling = {"type": _LONG_ROPE, _ORIGINAL: original_length}
    scaling |= {key: args[key] for key in _FACTORS}
    scaling |= {key: args.get(key) or usual for key in _GAINS}
    if args["seq_length"] > original_length:
        log.warning(
            "Beyond %d tokens, transformers 5.27 keeps the short factors of Phi-3.5-MoE's LongRoPE, and so gives other "
            "logits than the training. 5.2 takes the long ones.",
            original_length,
        )
    return {**settings, "rope_scaling": scaling}


def _further_settings(run: Run) -> Config:
    known_arguments.require_off(run.architecture, run.args, known_arguments.ROUTER_SWITCHES)
    if routing.BALANCING in run.args and not _has_sparse_mixer(run.args):
        raise run.inexpressible(routing.BALANCING)
    return {
        "hidden_act": llama.gate_activation(run.args),
        "num_experts_per_tok": _CHOSEN,
        _MARGIN: _MINDSPEEDS_MARGIN,
        **_rope_settings(run),
    }


FAMILY = dataclasses.replace(
    mixtral.FAMILY,
    name="phimoe",
    architecture="PhimoeForCausalLM",
    detection=Detection(has=(experts.ROUTER,), arguments=_has_sparse_mixer),
    rules=tuple(map(_with_bias, mixtral.FAMILY.rules)),
    defaults={**mixtral.FAMILY.defaults, "num_local_experts": 16, _MARGIN: _MINDSPEEDS_MARGIN},
    fill_in=_fill_in,
    fixed_arguments={**llama.FAMILY.fixed_arguments, "normalization": "LayerNorm"},
    spec="phi35_moe",
    further_arguments=_further_arguments,
    further_shape=_further_shape,
    further_settings=_further_settings,
    behaviour_keys=(*mixtral.FAMILY.behaviour_keys, _MARGIN),
)
