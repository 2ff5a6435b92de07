"""config.json from Megatron's arguments and the tensors, and the arguments from config.json."""

from __future__ import annotations

import argparse
import math
from collections.abc import Mapping
from typing import Any

from ...errors import Mismatch, log, some
from ...layout.stages import EMBEDDING, OUTPUT, count_layers
from ...storage.stored import Stored
from ..megatron.names import LOCAL
from .families import GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, UNTIED, WAN
from .rules import Config, Family

_LAYER = "decoder.layers.0."
_POSITIONS = "embedding.position_embeddings.weight"
_LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_WAN_HEAD = 128  # in every released size
# Arguments that change what a model computes without leaving a trace in its tensors, with their neutral values.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("apply_layernorm_1p", "layernorm_zero_centered_gamma", "rotary_interleaved", "qk_l2_norm")),
    **dict.fromkeys(("squared_relu", "quick_geglu", "geglu", "apply_residual_connection_post_layernorm", "use_mup")),
    **dict.fromkeys(("no_rope_freq", "window_attn_skip_freq", "activation_func_clamp_value", "glu_linear_offset")),
    **dict.fromkeys(
        ("softmax_scale", "attn_logit_softcapping", "output_logit_softcapping", "scale_emb", "scale_depth")
    ),
    **dict.fromkeys(("add_rmsnorm_offset", "activation_func_tanh_clamp_scale", "use_glm_rope")),
    **dict.fromkeys(("rotary_percent", "embedding_multiplier_scale", "output_multiplier_scale"), 1.0),
    "softmax_type": "vanilla",
}


def complete(family: Family, stored: Config) -> Config:
    """A config.json with the library's defaults filled in, and in the spelling that all its versions read."""
    config = {**family.defaults, **stored}
    for key in (*family.settings, "vocab_size"):
        if (value := config.get(key)) is not None and not (type(value) in (int, float) and 0 < value < math.inf):
            raise ValueError(f"{key} is {value!r}, not a positive number")
    if family is GPT2:
        config["n_inner"] = config.get("n_inner") or 4 * config["n_embd"]
    elif family is not WAN:
        rope = dict(config.pop("rope_parameters", None) or config.get("rope_scaling") or {})
        config["rope_theta"] = rope.pop("rope_theta", config["rope_theta"])
        kind = rope.pop("rope_type", rope.pop("type", "default"))
        config["rope_scaling"] = None if kind == "default" else {"rope_type": kind, **rope}
        config["num_key_value_heads"] = config.get("num_key_value_heads") or config["num_attention_heads"]
        config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if type(config[family.layers]) is not int or not 0 < config[family.layers] <= 10_000:
        raise ValueError(f"{family.layers} is not a number of layers")
    return config


def with_tying(config: Config) -> Config:
    return {**config, UNTIED: not config.get("tie_word_embeddings")}


def arguments(family: Family, config: Config) -> tuple[argparse.Namespace, list[str]]:
    """Megatron's arguments for this model, and the settings that they cannot express."""
    args: dict[str, Any] = {**family.fixed, **{arg: config[key] for key, arg in family.settings.items()}}
    args.update(tensor_model_parallel_size=1, pipeline_model_parallel_size=1)
    if family is WAN:
        return argparse.Namespace(**args, hidden_size=config["num_attention_heads"] * config["attention_head_dim"]), []
    heads, groups, size = family.heads(config)
    names = {rule.ours.removeprefix(_LAYER) for rule in family.expand(config)}
    biases = ["self_attention.linear_proj.bias" in names, "mlp.linear_fc2.bias" in names]
    args.update(num_query_groups=groups, group_query_attention=groups != heads, kv_channels=size)
    args.update(add_bias_linear=all(biases), add_qkv_bias="self_attention.linear_qkv.bias" in names)
    args.update(qk_layernorm="self_attention.q_layernorm.weight" in names, layernorm_epsilon=args["norm_epsilon"])
    args.update(untie_embeddings_and_output_weights=not config.get("tie_word_embeddings"), transformer_impl=LOCAL)
    args.update(vocab_size=config["vocab_size"], layerzero_vocab_size=config["vocab_size"], padded_vocab_size=None)
    args.update(make_vocab_size_divisible_by=128, tokenizer_type=None, add_position_embedding=True)
    args.update(seq_length=args["max_position_embeddings"], rotary_percent=1.0, data_parallel_random_init=False)
    args.update(attention_dropout=config.get("attention_dropout", config.get("attn_pdrop", 0.0)))
    args.update(hidden_dropout=config.get("resid_pdrop", 0.0))
    lost = ["attention_bias"] if any(biases) != all(biases) else []
    if family is GPT2:
        args["bias_gelu_fusion"] = config["activation_function"] in _TANH_GELUS  # the fused kernel is the tanh form
        lost += ["activation_function"] * (config["activation_function"] not in ("gelu", *_TANH_GELUS))
        lost += ["scale_attn_weights"] * (not config.get("scale_attn_weights", True))
        lost += ["scale_attn_by_inverse_layer_idx"] * bool(config.get("scale_attn_by_inverse_layer_idx"))
        return argparse.Namespace(**args), lost
    if args["rotary_base"] == int(args["rotary_base"]):
        args["rotary_base"] = int(args["rotary_base"])
    if family is MISTRAL and config["sliding_window"]:
        args["window_size"] = (config["sliding_window"] - 1, 0)
    scaling = config["rope_scaling"] or {}
    args["use_rope_scaling"] = _LLAMA3.items() <= scaling.items()
    if args["use_rope_scaling"]:
        args["rope_scaling_factor"] = scaling["factor"]
    elif scaling.get("rope_type") == "linear":
        args["rotary_seq_len_interpolation_factor"] = scaling["factor"]
    elif scaling:
        lost.append("rope_scaling")
    lost += ["hidden_act"] * (config["hidden_act"] != "silu") + ["use_sliding_window"] * bool(
        config.get("use_sliding_window")
    )
    return argparse.Namespace(**args), lost


def guess_family(tensors: Mapping[str, Stored], args: Config) -> Family | None:
    if "patch_embedding.weight" in tensors and "head.modulation" in tensors:
        return WAN
    if EMBEDDING not in tensors:
        return None
    if _POSITIONS in tensors:
        return GPT2
    attention = f"{_LAYER}self_attention."
    if f"{attention}q_layernorm.weight" in tensors:
        return QWEN3
    if f"{attention}linear_qkv.bias" in tensors and f"{attention}linear_proj.bias" not in tensors:
        return QWEN2
    return MISTRAL if args.get("window_size") else LLAMA


def language_settings(family: Family, tensors: Mapping[str, Stored], args: Config) -> tuple[Config, Config]:
    """The settings that the tensors' shapes depend on, and those that only the computation does."""
    wrong = [f"{k}={args[k]!r}" for k, value in family.fixed.items() if args.get(k, value) != value]
    wrong += [f"{k}={args[k]!r}" for k, value in _NEUTRAL.items() if args.get(k) and args[k] != value]
    if args.get("window_size") and family is not MISTRAL:
        wrong.append(f"window_size={args['window_size']}")
    if wrong:
        raise Mismatch(f"The model has {some(wrong)}, which {family.architecture} cannot express.")
    heads = args["num_attention_heads"]
    hidden, inner = tensors[f"{_LAYER}self_attention.linear_proj.weight"].shape
    known = {
        "num_layers": count_layers(tensors)["decoder.layers."],
        "hidden_size": hidden,
        "ffn_hidden_size": tensors[f"{_LAYER}mlp.linear_fc2.weight"].shape[1],
        "num_attention_heads": heads,
        "num_query_groups": args["num_query_groups"] if args.get("group_query_attention") else heads,
        "kv_channels": inner // heads,
    }
    if args.get("hidden_size", hidden) != hidden or (args.get("kv_channels") or hidden // heads) * heads != inner:
        raise Mismatch("The source's arguments describe another model than its tensors, so its heads are unknown.")
    given = {**args, "norm_epsilon": args.get("layernorm_epsilon") or args.get("norm_epsilon")}
    if family is GPT2:
        known["max_position_embeddings"] = tensors[_POSITIONS].shape[0]
    shape = {key: known[arg] for key, arg in family.settings.items() if arg in known}
    behaviour = {key: given[arg] for key, arg in family.settings.items() if arg not in known and given.get(arg)}
    behaviour["tie_word_embeddings"] = OUTPUT not in tensors and not args.get("untie_embeddings_and_output_weights")
    for rule in family.rules:
        if isinstance(rule.bias, str):
            shape[rule.bias] = rule.ours.replace("#", "0") + ".bias" in tensors
    if family is GPT2:
        tanh = args.get("bias_gelu_fusion") or args.get("openai_gelu")
        behaviour["activation_function"] = "gelu_new" if tanh else "gelu"
    if family is MISTRAL:
        behaviour["sliding_window"] = args["window_size"][0] + 1 if args.get("window_size") else None
    if family is not GPT2 and args.get("use_rope_scaling"):
        behaviour["rope_scaling"] = {**_LLAMA3, "factor": float(args.get("rope_scaling_factor") or 8)}
    elif family is not GPT2 and (factor := args.get("rotary_seq_len_interpolation_factor")):
        behaviour["rope_scaling"] = {"rope_type": "linear", "factor": float(factor)}
    return shape, behaviour


def wan_settings(tensors: Mapping[str, Stored], base: Config) -> Config:
    def size(name: str, dim: int) -> int | None:
        return tensors[name].shape[dim] if name in tensors else None

    width, channels, *patch = tensors["patch_embedding.weight"].shape
    head = base.get("attention_head_dim", _WAN_HEAD)
    if width % head:
        raise Mismatch(
            f"The model's width, {width}, is no multiple of the head size, {head}. Pass its folder as --like."
        )
    if not base:
        log.warning(
            "The tensors do not tell the head size: %d is assumed, as in all Wan releases. --like sets it.", head
        )
    return {
        "patch_size": patch,
        "num_attention_heads": width // head,
        "attention_head_dim": head,
        "in_channels": channels,
        "out_channels": tensors["head.head.weight"].shape[0] // (patch[0] * patch[1] * patch[2]),
        "text_dim": size("text_embedding.linear_1.weight", 1),
        "freq_dim": size("time_embedding.0.weight", 1),
        "ffn_dim": size("blocks.0.ffn.0.weight", 0),
        "num_layers": count_layers(tensors)["blocks."],
        "cross_attn_norm": "blocks.0.norm3.weight" in tensors,
        "image_dim": size("img_emb.proj.0.weight", 0),
        "added_kv_proj_dim": size("blocks.0.cross_attn.k_img.weight", 1),
        "pos_embed_seq_len": size("img_emb.emb_pos", 1),
    }
