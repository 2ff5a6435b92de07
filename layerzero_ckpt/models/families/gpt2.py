"""GPT-2, which is what Megatron trains by default. transformers stores its linear layers transposed."""

from __future__ import annotations

from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.language import ATTENTION, LAYER, MLP, OUTPUT_LAYER_RULE, LanguageFamily
from layerzero_ckpt.models.mapping.operations import AttentionHeads, Config, InterleaveQKV, Transpose
from layerzero_ckpt.models.mapping.rules import Rule
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.names import EMBEDDING, POSITION_EMBEDDING

_HF_LAYER = "transformer.h.{layer}."
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


def _heads(config: Config) -> AttentionHeads:
    heads = config["n_head"]
    return AttentionHeads(queries=heads, groups=heads, size=config["n_embd"] // heads)


def _fill_in(config: Config) -> Config:
    return {**config, "n_inner": config.get("n_inner") or 4 * config["n_embd"]}


def _further_arguments(config: Config) -> MegatronArguments:
    activation = config["activation_function"]
    inexpressible = []
    if activation not in ("gelu", *_TANH_GELUS):
        inexpressible.append("activation_function")
    if not config.get("scale_attn_weights", True):
        inexpressible.append("scale_attn_weights")
    if config.get("scale_attn_by_inverse_layer_idx"):
        inexpressible.append("scale_attn_by_inverse_layer_idx")
    values = {
        "attention_dropout": config.get("attn_pdrop", 0.0),
        "hidden_dropout": config.get("resid_pdrop", 0.0),
        "bias_gelu_fusion": activation in _TANH_GELUS,  # the fused kernel is the tanh form
    }
    return MegatronArguments(values, tuple(inexpressible))


def _further_settings(run: Run) -> Config:
    # Both of these kernels compute the tanh form. Megatron Core does not read --openai-gelu.
    is_tanh = run.args.get("bias_gelu_fusion") or run.args.get("use_te_activation_func")
    return {
        "activation_function": "gelu_new" if is_tanh else "gelu",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }


FAMILY = LanguageFamily(
    name="gpt2",
    architecture="GPT2LMHeadModel",
    detection=Detection(has=(EMBEDDING, POSITION_EMBEDDING)),
    rules=(
        Rule("embedding.word_embeddings", "transformer.wte"),
        Rule("embedding.position_embeddings", "transformer.wpe"),
        Rule(LAYER + "input_layernorm", _HF_LAYER + "ln_1", bias=True),
        Rule(ATTENTION + "linear_qkv", _HF_LAYER + "attn.c_attn", (Transpose(), InterleaveQKV(_heads)), bias=True),
        Rule(ATTENTION + "linear_proj", _HF_LAYER + "attn.c_proj", (Transpose(),), bias=True),
        Rule(LAYER + "pre_mlp_layernorm", _HF_LAYER + "ln_2", bias=True),
        Rule(MLP + "linear_fc1", _HF_LAYER + "mlp.c_fc", (Transpose(),), bias=True),
        Rule(MLP + "linear_fc2", _HF_LAYER + "mlp.c_proj", (Transpose(),), bias=True),
        Rule("decoder.final_layernorm", "transformer.ln_f", bias=True),
        OUTPUT_LAYER_RULE,
    ),
    counts={"layer": "n_layer"},
    settings={
        "n_layer": "num_layers",
        "n_embd": "hidden_size",
        "n_inner": "ffn_hidden_size",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
        "layer_norm_epsilon": "norm_epsilon",
    },
    defaults={"layer_norm_epsilon": 1e-5, "activation_function": "gelu_new", "tie_word_embeddings": True},
    fill_in=_fill_in,
    fixed_arguments={"normalization": "LayerNorm", "swiglu": False, "position_embedding_type": "learned_absolute"},
    base_model_prefix="transformer.",
    ignored_tensors=r".*\.attn\.(masked_)?bias",
    heads_of=_heads,
    further_arguments=_further_arguments,
    further_settings=_further_settings,
    behaviour_keys=(
        "layer_norm_epsilon",
        "activation_function",
        "scale_attn_weights",
        "scale_attn_by_inverse_layer_idx",
    ),
    synonyms={"activation_function": _TANH_GELUS},
)
