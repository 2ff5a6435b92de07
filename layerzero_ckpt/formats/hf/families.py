"""The model families, as tables that serve both directions. Ours are the names of Megatron's local layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .rules import Config, Family, Join, Rule

UNTIED = "untied"  # a setting of ours: the opposite of tie_word_embeddings
_ATTENTION, _MLP = "decoder.layers.#.self_attention.", "decoder.layers.#.mlp."


def _same(ours: str, theirs: str, **options: Any) -> Rule:
    return Rule(ours, (theirs,), **options)


def _llama_rules(*, qkv_bias: bool | str, proj_bias: bool | str, mlp_bias: bool | str) -> tuple[Rule, ...]:
    layer = "model.layers.#."
    return (
        _same("embedding.word_embeddings", "model.embed_tokens"),
        _same("decoder.layers.#.input_layernorm", f"{layer}input_layernorm"),
        Rule(f"{_ATTENTION}linear_qkv", tuple(f"{layer}self_attn.{x}_proj" for x in "qkv"), Join.BY_GROUP, qkv_bias),
        _same(f"{_ATTENTION}linear_proj", f"{layer}self_attn.o_proj", bias=proj_bias),
        _same("decoder.layers.#.pre_mlp_layernorm", f"{layer}post_attention_layernorm"),
        Rule(f"{_MLP}linear_fc1", (f"{layer}mlp.gate_proj", f"{layer}mlp.up_proj"), Join.STACKED, mlp_bias),
        _same(f"{_MLP}linear_fc2", f"{layer}mlp.down_proj", bias=mlp_bias),
        _same("decoder.final_layernorm", "model.norm"),
        _same("output_layer", "lm_head", when=UNTIED),
    )


LLAMA = Family(
    name="llama",
    architecture="LlamaForCausalLM",
    rules=_llama_rules(qkv_bias="attention_bias", proj_bias="attention_bias", mlp_bias="mlp_bias"),
    layers="num_hidden_layers",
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
    fixed={"normalization": "RMSNorm", "swiglu": True, "position_embedding_type": "rope"},
    base="model.",
    derived=r".*rotary_emb\.inv_freq",
    heads=lambda config: (config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]),
)
MISTRAL = replace(
    LLAMA,
    name="mistral",
    architecture="MistralForCausalLM",
    rules=_llama_rules(qkv_bias=False, proj_bias=False, mlp_bias=False),
    defaults={**LLAMA.defaults, "sliding_window": 4096, "num_key_value_heads": 8},
)
QWEN2 = replace(
    LLAMA,
    name="qwen2",
    architecture="Qwen2ForCausalLM",
    rules=_llama_rules(qkv_bias=True, proj_bias=False, mlp_bias=False),
)
QWEN3 = replace(
    LLAMA,
    name="qwen3",
    architecture="Qwen3ForCausalLM",
    rules=(
        *_llama_rules(qkv_bias="attention_bias", proj_bias="attention_bias", mlp_bias=False),
        *(_same(f"{_ATTENTION}{x}_layernorm", f"model.layers.#.self_attn.{x}_norm") for x in "qk"),
    ),
    defaults={**LLAMA.defaults, "head_dim": 128},
)
GPT2 = Family(
    name="gpt2",
    architecture="GPT2LMHeadModel",
    rules=(
        _same("embedding.word_embeddings", "transformer.wte"),
        _same("embedding.position_embeddings", "transformer.wpe"),
        _same("decoder.layers.#.input_layernorm", "transformer.h.#.ln_1", bias=True),
        _same(f"{_ATTENTION}linear_qkv", "transformer.h.#.attn.c_attn", join=Join.BY_GROUP, bias=True, transposed=True),
        _same(f"{_ATTENTION}linear_proj", "transformer.h.#.attn.c_proj", bias=True, transposed=True),
        _same("decoder.layers.#.pre_mlp_layernorm", "transformer.h.#.ln_2", bias=True),
        _same(f"{_MLP}linear_fc1", "transformer.h.#.mlp.c_fc", bias=True, transposed=True),
        _same(f"{_MLP}linear_fc2", "transformer.h.#.mlp.c_proj", bias=True, transposed=True),
        _same("decoder.final_layernorm", "transformer.ln_f", bias=True),
        _same("output_layer", "lm_head", when=UNTIED),
    ),
    layers="n_layer",
    settings={
        "n_layer": "num_layers",
        "n_embd": "hidden_size",
        "n_inner": "ffn_hidden_size",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
        "layer_norm_epsilon": "norm_epsilon",
    },
    defaults={"layer_norm_epsilon": 1e-5, "activation_function": "gelu_new", "tie_word_embeddings": True},
    fixed={"normalization": "LayerNorm", "swiglu": False, "position_embedding_type": "learned_absolute"},
    base="transformer.",
    derived=r".*\.attn\.(masked_)?bias",
    heads=lambda config: (config["n_head"], config["n_head"], config["n_embd"] // config["n_head"]),
)

_WAN_LINEARS = {
    "patch_embedding": "patch_embedding",
    "text_embedding.linear_1": "condition_embedder.text_embedder.linear_1",
    "text_embedding.linear_2": "condition_embedder.text_embedder.linear_2",
    "time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "time_embedding.2": "condition_embedder.time_embedder.linear_2",
    "time_projection.1": "condition_embedder.time_proj",
    "blocks.#.ffn.0": "blocks.#.ffn.net.0.proj",
    "blocks.#.ffn.2": "blocks.#.ffn.net.2",
    "head.head": "proj_out",
}
_WAN_ATTENTIONS = {"blocks.#.self_attn": "blocks.#.attn1", "blocks.#.cross_attn": "blocks.#.attn2"}
_WAN_PROJECTIONS = {"proj_q": "to_q", "proj_k": "to_k", "proj_v": "to_v", "proj_out": "to_out.0"}
_WAN_IMAGE = {"0": "norm1", "1": "ff.net.0.proj", "3": "ff.net.2", "4": "norm2"}
WAN = Family(
    name="wan",
    architecture="WanTransformer3DModel",
    rules=(
        *(_same(ours, theirs, bias=True) for ours, theirs in _WAN_LINEARS.items()),
        *(
            _same(f"{ours}.{inner}", f"{theirs}.{their_inner}", bias=True)
            for ours, theirs in _WAN_ATTENTIONS.items()
            for inner, their_inner in _WAN_PROJECTIONS.items()
        ),
        *(_same(f"{ours}.{x}_norm", f"{theirs}.norm_{x}") for ours, theirs in _WAN_ATTENTIONS.items() for x in "qk"),
        _same("blocks.#.norm3", "blocks.#.norm2", bias=True, when="cross_attn_norm"),
        _same("blocks.#.modulation", "blocks.#.scale_shift_table", leaves=("",)),
        _same("head.modulation", "scale_shift_table", leaves=("",)),
        *(
            _same(f"img_emb.proj.{ours}", f"condition_embedder.image_embedder.{theirs}", bias=True, when="image_dim")
            for ours, theirs in _WAN_IMAGE.items()
        ),
        _same("img_emb.emb_pos", "condition_embedder.image_embedder.pos_embed", leaves=("",), when="pos_embed_seq_len"),
        _same("blocks.#.cross_attn.k_img", "blocks.#.attn2.add_k_proj", bias=True, when="added_kv_proj_dim"),
        _same("blocks.#.cross_attn.v_img", "blocks.#.attn2.add_v_proj", bias=True, when="added_kv_proj_dim"),
        _same("blocks.#.cross_attn.k_norm_img", "blocks.#.attn2.norm_added_k", when="added_kv_proj_dim"),
    ),
    layers="num_layers",
    settings={"num_layers": "num_layers", "num_attention_heads": "num_attention_heads", "ffn_dim": "ffn_hidden_size"},
    defaults={"cross_attn_norm": True, "eps": 1e-6, "qk_norm": "rms_norm_across_heads", "rope_max_seq_len": 1024},
    derived=r".*\.attn2\.norm_added_q\.weight",
)

FAMILIES = (LLAMA, MISTRAL, QWEN2, QWEN3, GPT2, WAN)


def family_of(config: Config) -> Family | None:
    return next(
        (f for f in FAMILIES if config.get("model_type") == f.name or config.get("_class_name") == f.architecture), None
    )
