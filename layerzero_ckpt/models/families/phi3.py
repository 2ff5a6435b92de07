"""Phi-3 and Phi-3.5: a Mistral whose files have fused projections, and whose rotary embedding may be LongRoPE."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import llama, mistral
from layerzero_ckpt.models.mapping import rope
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.language import ATTENTION, MLP
from layerzero_ckpt.models.mapping.operations import Config, InterleaveQKV
from layerzero_ckpt.models.mapping.rules import Rule
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.names import EMBEDDING

_LONG_ROPE = "longrope"
_ORIGINAL = "original_max_position_embeddings"
_FACTORS = ("long_factor", "short_factor")
_FUSED = (
    Rule(ATTENTION + "linear_qkv", llama.HF_ATTENTION + "qkv_proj", (InterleaveQKV(llama.FAMILY.heads_of),)),
    Rule(MLP + "linear_fc1", llama.HF_MLP + "gate_up_proj"),
)
_FUSED_MODULES = [rule.megatron for rule in _FUSED]
_AS_IN_MISTRAL = [rule for rule in mistral.FAMILY.rules if rule.megatron not in _FUSED_MODULES]


def _fill_in(stored: Config) -> Config:
    """Fill in the config's derived settings. transformers 4 takes the scaling only with exactly these three keys."""
    config = dict(llama.FAMILY.fill_in(stored))
    scaling = config["rope_scaling"]
    if scaling:
        config[_ORIGINAL] = scaling.get(_ORIGINAL, config[_ORIGINAL])
        config["rope_scaling"] = {"type": _LONG_ROPE, **{key: scaling[key] for key in _FACTORS}}
    return config


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = mistral.FAMILY.further_arguments({**config, "rope_scaling": None})
    values["rotary_percent"] = config["partial_rotary_factor"]
    if config["rope_scaling"]:
        values |= {key: config["rope_scaling"][key] for key in _FACTORS}
        values |= {"rope_scaling_type": _LONG_ROPE, f"rope_scaling_{_ORIGINAL}": config[_ORIGINAL]}
    return MegatronArguments(values, inexpressible)


def _further_settings(run: Run) -> Config:
    args = run.args
    is_long = args.get("rope_scaling_type") == _LONG_ROPE
    unscaled = run._replace(args={**args, "rope_scaling_type": None, rope.RECORD: None}) if is_long else run
    settings = {"hidden_act": llama.gate_activation(args), **rope.partial_rope_settings(unscaled)}
    if settings["rope_scaling"] or args.get("long_mscale"):
        raise run.inexpressible("rope_scaling_type", "use_rope_scaling", "long_mscale")
    if is_long:
        if not all(args.get(key) for key in _FACTORS):
            raise run.inexpressible("rope_scaling_type", *_FACTORS)
        settings["rope_scaling"] = {"type": _LONG_ROPE, **{key: args[key] for key in _FACTORS}}
        settings[_ORIGINAL] = args[f"rope_scaling_{_ORIGINAL}"]
    return settings


FAMILY = dataclasses.replace(
    mistral.FAMILY,
    name="phi3",
    architecture="Phi3ForCausalLM",
    detection=Detection(has=(EMBEDDING,), arguments=lambda args: args.get("rope_scaling_type") == _LONG_ROPE),
    rules=(*_AS_IN_MISTRAL, *_FUSED),
    defaults={
        **llama.FAMILY.defaults,
        "max_position_embeddings": 4096,
        _ORIGINAL: 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "partial_rotary_factor": 1.0,
    },
    fill_in=_fill_in,
    further_arguments=_further_arguments,
    further_settings=_further_settings,
    own_arguments=rope.PARTIAL_ARGUMENTS,
    behaviour_keys=(*llama.FAMILY.behaviour_keys, _ORIGINAL),
)
