"""Qwen3-MoE: a Qwen3 with routed experts, in all layers or in some."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import llama, qwen3
from layerzero_ckpt.models.mapping import attention, experts, routing
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Indices
from layerzero_ckpt.models.mapping.run import Run


def is_sparse(config: Config, indices: Indices) -> bool:
    """Return whether a layer has experts."""
    return indices["layer"] not in config["mlp_only_layers"]


def _fill_in(stored: Config) -> Config:
    """Fill in the config's derived settings.

    transformers 5 writes another name for the number of experts. The two ways to make a layer dense become one.
    """
    config = dict(llama.FAMILY.fill_in(stored))
    config["num_experts"] = config.pop("num_local_experts", config["num_experts"])
    listed = config.get("mlp_only_layers") or []
    step = config.get("decoder_sparse_step") or 1
    layers = range(config["num_hidden_layers"]) if step > 1 else listed
    config["mlp_only_layers"] = sorted(layer for layer in layers if layer in listed or (layer + 1) % step)
    config["decoder_sparse_step"] = 1
    return config


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = llama.FAMILY.further_arguments(config)
    values |= routing.Routing(config["num_experts_per_tok"], normalises=config["norm_topk_prob"]).to_arguments()
    values |= experts.to_arguments(config, is_sparse, config.get("shared_expert_intermediate_size", 0))
    return MegatronArguments(values, inexpressible)


def _further_shape(run: Run) -> Config:
    sizes = experts.measure(run)
    return {
        "num_experts": sizes.experts,
        "moe_intermediate_size": sizes.inner_size,
        "mlp_only_layers": sizes.dense_layers,
        "decoder_sparse_step": 1,
    }


def router_settings(run: Run) -> Config:
    """Return the settings that say how the run's router chose and weighted its experts."""
    router = routing.routing_of(run, routing.SOFTMAX)
    return {"num_experts_per_tok": router.experts_per_token, "norm_topk_prob": router.normalises}


def _further_settings(run: Run) -> Config:
    return {**llama.FAMILY.further_settings(run), **router_settings(run)}


def _window_settings(run: Run) -> Config:
    return {**attention.without_window(run), "use_sliding_window": False}


FAMILY = dataclasses.replace(
    qwen3.FAMILY,
    name="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    detection=Detection(has=(experts.ROUTER,)),
    rules=experts.with_experts(qwen3.FAMILY.rules, llama.HF_MLP, is_sparse),
    counts={**llama.FAMILY.counts, "expert": "num_experts"},
    settings={**llama.FAMILY.settings, "num_experts": "num_experts", "moe_intermediate_size": "moe_ffn_hidden_size"},
    defaults={
        **llama.FAMILY.defaults,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    fill_in=_fill_in,
    further_arguments=_further_arguments,
    further_shape=_further_shape,
    further_settings=_further_settings,
    window_settings=_window_settings,
    behaviour_keys=(*llama.FAMILY.behaviour_keys, "num_experts_per_tok", "norm_topk_prob"),
)
