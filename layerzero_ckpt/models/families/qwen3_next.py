"""Qwen3-Next: gated linear attention in most layers, gated full attention in the rest, and any experts of Qwen2-MoE."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.models.families import llama, qwen2_moe, qwen3_moe
from layerzero_ckpt.models.mapping import experts, rope
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.language import ATTENTION
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Indices, Rule
from layerzero_ckpt.models.mapping.run import Run

_LINEAR = "linear_attention"
_FULL = "full_attention"
_INTERVAL = "full_attention_interval"
_HF_LINEAR = llama.HF_LAYER + "linear_attn."
_FIRST_INPUT = ATTENTION + "in_proj_qkvz.weight"
# By the setting, the argument.
_LINEAR_SIZES = {
    "linear_conv_kernel_dim": "mamba_d_conv",
    **{name: name for name in ("linear_key_head_dim", "linear_value_head_dim")},
    **{name: name for name in ("linear_num_key_heads", "linear_num_value_heads")},
}
_EXPERT_SIZES = {"num_experts": "num_experts", "moe_intermediate_size": "moe_ffn_hidden_size"}
_FULL_MODULES = {"linear_proj": "o_proj", "q_layernorm": "q_norm", "k_layernorm": "k_norm"}


def _is_linear(config: Config, indices: Indices) -> bool:
    return bool(config["layer_types"][indices["layer"]] == _LINEAR)


def _is_full(config: Config, indices: Indices) -> bool:
    return not _is_linear(config, indices)


_ATTENTION_RULES = (
    *(Rule(ATTENTION + name, llama.HF_ATTENTION + name, when=_is_full) for name in ("q_proj", "k_proj", "v_proj")),
    *(Rule(ATTENTION + name, llama.HF_ATTENTION + hf, when=_is_full) for name, hf in _FULL_MODULES.items()),
    *(
        Rule(ATTENTION + name, _HF_LINEAR + name, when=_is_linear)
        for name in ("in_proj_qkvz", "in_proj_ba", "conv1d", "norm", "out_proj")
    ),
    *(Rule(ATTENTION + name, _HF_LINEAR + name, when=_is_linear, is_tensor=True) for name in ("A_log", "dt_bias")),
)


def _layer_types(layers: int, interval: int) -> list[str]:
    return [_LINEAR if (layer + 1) % interval else _FULL for layer in range(layers)]


def _fill_in(stored: Config) -> Config:
    config = dict(qwen3_moe.FAMILY.fill_in(stored))
    layers = config["num_hidden_layers"]
    config["layer_types"] = config.get("layer_types") or _layer_types(layers, config.get(_INTERVAL, 4))
    if not config["num_experts"]:  # two spellings of a dense model become one
        config |= {"num_experts": 1, "mlp_only_layers": list(range(layers))}
    return config


def _further_arguments(config: Config) -> MegatronArguments:
    is_dense = len(config["mlp_only_layers"]) == config["num_hidden_layers"]
    values, inexpressible = (llama if is_dense else qwen2_moe).FAMILY.further_arguments(config)
    if not is_dense:
        values |= {argument: config[key] for key, argument in _EXPERT_SIZES.items()}
    kinds = config["layer_types"]
    interval = kinds.index(_FULL) + 1 if _FULL in kinds else len(kinds) + 1
    if kinds != _layer_types(len(kinds), interval):
        inexpressible += ("layer_types",)
    values |= {_INTERVAL: interval, "partial_rotary_factor": config["partial_rotary_factor"], "qk_layernorm": True}
    values |= {argument: config[key] for key, argument in _LINEAR_SIZES.items()}
    return MegatronArguments(values, inexpressible)


def _has_experts(run: Run) -> bool:
    return any(experts.ROUTER.format(layer=layer) in run.tensors for layer in range(run.layers))


def _further_shape(run: Run) -> Config:
    is_linear = [_FIRST_INPUT.format(layer=layer) in run.tensors for layer in range(run.layers)]
    shape = {"layer_types": [_LINEAR if linear else _FULL for linear in is_linear]}
    shape |= {key: run.args[argument] for key, argument in _LINEAR_SIZES.items()}
    shape[_INTERVAL] = run.args[_INTERVAL]  # servers read this one, in place of the list
    if _has_experts(run):
        return {**shape, **qwen2_moe.FAMILY.further_shape(run)}
    return {**shape, "mlp_only_layers": list(range(run.layers)), "decoder_sparse_step": 1}


def _further_settings(run: Run) -> Config:
    return {
        "hidden_act": llama.gate_activation(run.args),
        **rope.partial_rope_settings(run),
        **(qwen3_moe.router_settings(run) if _has_experts(run) else {}),
    }


FAMILY = dataclasses.replace(
    qwen2_moe.FAMILY,
    name="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    detection=Detection(has=(_FIRST_INPUT,)),
    rules=(*(rule for rule in qwen2_moe.FAMILY.rules if not rule.megatron.startswith(ATTENTION)), *_ATTENTION_RULES),
    settings=llama.FAMILY.settings,
    defaults={
        **llama.FAMILY.defaults,
        "max_position_embeddings": 32768,
        "intermediate_size": 5632,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    fill_in=_fill_in,
    fixed_arguments={**llama.FAMILY.fixed_arguments, "add_rmsnorm_offset": True, "no_enable_linear_qkv": True},
    ignored_tensors=r"mtp\..*",  # neither transformers nor MindSpeed-LLM's recipes have that layer
    further_arguments=_further_arguments,
    further_shape=_further_shape,
    further_settings=_further_settings,
    window_settings=llama.FAMILY.window_settings,
    own_arguments=("num_experts", _INTERVAL, *rope.PARTIAL_ARGUMENTS),
    behaviour_keys=tuple(key for key in qwen2_moe.FAMILY.behaviour_keys if key != "layer_types"),
)
