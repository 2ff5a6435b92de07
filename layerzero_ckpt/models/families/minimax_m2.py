"""MiniMax-M2: a Mixtral with a sigmoid router and its bias, and one norm over all query heads, one over all keys."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.families import llama, mixtral
from layerzero_ckpt.models.mapping import attention, experts, rope, routing
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.language import ATTENTION, FIRST_ATTENTION
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Rule, always
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.known_arguments import IGNORE_FLAG, has_spec

_SPEC = "minimax"
_QUERY_NORM = FIRST_ATTENTION + "q_layernorm.weight"
_ROTATED = "rotary_dim"  # the published configs have this in place of the share


def _has_own_spec(args: Arguments) -> bool:
    return has_spec(args, _SPEC)


def _fill_in(stored: Config) -> Config:
    config = dict(llama.FAMILY.fill_in(stored))
    rotated = config.get(_ROTATED) or config["head_dim"]
    config["partial_rotary_factor"] = config.get("partial_rotary_factor") or rotated / config["head_dim"]
    config[_ROTATED] = int(config["head_dim"] * config["partial_rotary_factor"])
    return config


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = llama.FAMILY.further_arguments(config)
    chosen = config["num_experts_per_tok"]
    values |= routing.Routing(chosen, routing.SIGMOID).to_arguments()
    values |= experts.to_arguments(config, always)
    values |= {
        "moe_ffn_hidden_size": config["intermediate_size"],
        "moe_router_enable_expert_bias": True,
        "rotary_percent": config["partial_rotary_factor"],
    }
    if chosen == 1:  # transformers gives a single expert the weight 1, and Megatron its score
        values |= {routing.BALANCING: "aux_loss", "norm_topk_prob": True}
    return MegatronArguments(values, inexpressible)


def _further_shape(run: Run) -> Config:
    if run.tensors[_QUERY_NORM].shape != (run.args["num_attention_heads"] * run.head_size,):
        raise Mismatch(f"{run.architecture} has one norm over all query heads, and the model has one for each.")
    return mixtral.FAMILY.further_shape(run)


def _further_settings(run: Run) -> Config:
    if run.args.get(routing.SCORE) == routing.SOFTMAX:
        raise Mismatch(
            "The run chose its experts by a softmax and without their bias, as MindSpeed-LLM's recipe for MiniMax "
            f"does. {run.architecture} takes sigmoids and the bias, and so would give other logits.",
            remedy="Train with --moe-router-score-function sigmoid. To export these weights all the same, pass "
            f"{IGNORE_FLAG} {routing.SCORE}.",
        )
    run = run._replace(args={routing.SCORE: routing.SIGMOID, **run.args})
    router = routing.routing_of(run, routing.SIGMOID)
    routing.require_normalising(run, router, normalises=True)
    rotary = rope.partial_rope_settings(run)
    return {
        "hidden_act": llama.gate_activation(run.args),
        "num_experts_per_tok": router.experts_per_token,
        "scoring_func": "sigmoid",  # these two are for MiniMax's own code, and for servers
        "use_routing_bias": True,
        _ROTATED: int(run.head_size * rotary["partial_rotary_factor"]),
        **rotary,
    }


FAMILY = dataclasses.replace(
    mixtral.FAMILY,
    name="minimax_m2",
    architecture="MiniMaxM2ForCausalLM",
    detection=Detection(has=(experts.ROUTER, _QUERY_NORM), arguments=_has_own_spec),
    rules=(
        *mixtral.FAMILY.rules,
        Rule(ATTENTION + "q_layernorm", llama.HF_ATTENTION + "q_norm"),
        Rule(ATTENTION + "k_layernorm", llama.HF_ATTENTION + "k_norm"),
        Rule(experts.ROUTER_BIAS, mixtral.HF_MOE + "e_score_correction_bias", is_tensor=True),
    ),
    defaults={
        **llama.FAMILY.defaults,
        "max_position_embeddings": 196608,
        "rope_theta": 5000000,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
    fill_in=_fill_in,
    spec=_SPEC,
    further_arguments=_further_arguments,
    further_shape=_further_shape,
    further_settings=_further_settings,
    window_settings=attention.without_window,
    own_arguments=rope.PARTIAL_ARGUMENTS,
    behaviour_keys=(*mixtral.FAMILY.behaviour_keys, _ROTATED),
)
