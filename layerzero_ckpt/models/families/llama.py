"""Llama. Other families start from this one, and say how they differ."""

from __future__ import annotations

from layerzero_ckpt.models.mapping import attention, rope
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.language import ATTENTION, LAYER, MLP, OUTPUT_LAYER_RULE, LanguageFamily
from layerzero_ckpt.models.mapping.operations import AttentionHeads, Concatenate, Config, InterleaveQKV
from layerzero_ckpt.models.mapping.rules import Rule
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.names import EMBEDDING

HF_LAYER = "model.layers.{layer}."
HF_ATTENTION = HF_LAYER + "self_attn."
HF_MLP = HF_LAYER + "mlp."


def rules(*, qkv_bias: bool | str, proj_bias: bool | str, mlp_bias: bool | str) -> tuple[Rule, ...]:
    """Return the rules for a model with Llama's modules. Each argument is the `Rule.bias` of some linear layers."""
    qkv = (HF_ATTENTION + "q_proj", HF_ATTENTION + "k_proj", HF_ATTENTION + "v_proj")
    gate_and_up = (HF_MLP + "gate_proj", HF_MLP + "up_proj")
    return (
        Rule("embedding.word_embeddings", "model.embed_tokens"),
        Rule(LAYER + "input_layernorm", HF_LAYER + "input_layernorm"),
        Rule(ATTENTION + "linear_qkv", qkv, (InterleaveQKV(_heads),), bias=qkv_bias),
        Rule(ATTENTION + "linear_proj", HF_ATTENTION + "o_proj", bias=proj_bias),
        Rule(LAYER + "pre_mlp_layernorm", HF_LAYER + "post_attention_layernorm"),
        Rule(MLP + "linear_fc1", gate_and_up, (Concatenate(),), bias=mlp_bias),
        Rule(MLP + "linear_fc2", HF_MLP + "down_proj", bias=mlp_bias),
        Rule("decoder.final_layernorm", "model.norm"),
        OUTPUT_LAYER_RULE,
    )


def _heads(config: Config) -> AttentionHeads:
    return AttentionHeads(config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"])


def _fill_in(stored: Config) -> Config:
    config = rope.with_rope_in_old_spelling(stored)
    config["num_key_value_heads"] = config.get("num_key_value_heads") or config["num_attention_heads"]
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return config


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = rope.rope_arguments(config)
    if config["hidden_act"] != "silu":
        inexpressible += ("hidden_act",)
    if config.get("use_sliding_window"):
        inexpressible += ("use_sliding_window",)
    return MegatronArguments(values, inexpressible)


def _further_settings(run: Run) -> Config:
    return {"hidden_act": gate_activation(run.args), **rope.rope_settings(run)}


def gate_activation(args: Arguments) -> str:
    """Return transformers' name for the activation of a run's gates."""
    if args.get("gelu_tanh"):
        return "gelu_pytorch_tanh"
    if args.get("geglu"):
        return "gelu"
    return "silu"


FAMILY = LanguageFamily(
    name="llama",
    architecture="LlamaForCausalLM",
    detection=Detection(has=(EMBEDDING,)),
    rules=rules(qkv_bias="attention_bias", proj_bias="attention_bias", mlp_bias="mlp_bias"),
    counts={"layer": "num_hidden_layers"},
    settings={
        "num_hidden_layers": "num_layers",
        "hidden_size": "hidden_size",
        "intermediate_size": "ffn_hidden_size",
        "num_attention_heads": "num_attention_heads",
        "num_key_value_heads": "num_query_groups",
        "head_dim": "kv_channels",
        "max_position_embeddings": "max_position_embeddings",
        "rms_norm_eps": "norm_epsilon",
        "rope_theta": "rotary_base",
    },
    defaults={"rms_norm_eps": 1e-6, "rope_theta": 10000, "max_position_embeddings": 2048, "hidden_act": "silu"},
    fill_in=_fill_in,
    fixed_arguments={"normalization": "RMSNorm", "swiglu": True, "position_embedding_type": "rope"},
    base_model_prefix="model.",
    ignored_tensors=r".*rotary_emb\.inv_freq",
    heads_of=_heads,
    further_arguments=_further_arguments,
    further_settings=_further_settings,
    behaviour_keys=("rms_norm_eps", "hidden_act", *rope.ROPE_SETTINGS, *attention.WINDOW_SETTINGS),
)
