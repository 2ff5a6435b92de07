"""The weights that Megatron's GPT model has under a recipe's arguments."""

from __future__ import annotations

from typing import Any

from layerzero_ckpt.models.mapping import latent
from layerzero_ckpt.models.mapping.language import LAYER
from layerzero_ckpt.models.megatron import pipeline
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.known_arguments import has_spec
from layerzero_ckpt.models.megatron.names import EMBEDDING, HASH_TABLE, OUTPUT, OUTPUT_BIAS, POSITION_EMBEDDING
from layerzero_ckpt.models.megatron.ties import UNTIE
from layerzero_ckpt.sharding.boxes import Shape

LINEAR_ATTENTION_SIZES = (
    "linear_num_value_heads",
    "linear_value_head_dim",
    "linear_num_key_heads",
    "linear_key_head_dim",
    "mamba_d_conv",
)

_ATTENTION = "self_attention."
_INDEXED_RATIO = 4


def gpt_shapes(args: Arguments) -> dict[str, Shape]:
    """Return the weights of the model. What only a spec of its own would add shows in the arguments anyway."""
    hidden = args["hidden_size"]
    rows = args.get("vocab_size", 1)  # the tokenizer decides, and no verdict depends on it
    is_outside_decoder = args.get("mtp_num_layers") or args.get("enable_mhc")
    final_norm = "final_layernorm" if is_outside_decoder else "decoder.final_layernorm"
    shapes: dict[str, Shape] = {EMBEDDING: (rows, hidden), **_norm(args, final_norm, hidden)}
    if args["position_embedding_type"] == "learned_absolute":
        shapes[POSITION_EMBEDDING] = (args.get("max_position_embeddings", 1), hidden)
    if args[UNTIE]:
        shapes[OUTPUT] = (rows, hidden)
    if args.get("add_output_layer_bias"):
        shapes[OUTPUT_BIAS] = (rows,)
    shapes |= _stream_mixer(args, "hc_head")
    layers = pipeline.promised_layers({"noop_layers": None, **args}) or 0
    for layer in range(layers):
        shapes |= _under(LAYER.format(layer=layer), _layer_shapes(args, layer))
    for number in range(args.get("mtp_num_layers") or 0):
        own = _under("transformer_layer.", _layer_shapes(args, layers + number, is_of_mtp=True))
        own |= _stream_mixer(args, "hc_head")
        own |= _norm(args, "enorm", hidden) | _norm(args, "hnorm", hidden) | {"eh_proj.weight": (hidden, 2 * hidden)}
        shapes |= _under(f"mtp.layers.{number}.", own)
        shapes |= _norm(args, f"mtp.final_layernorms.{number}", hidden)
    return shapes


def compress_ratios(args: Arguments) -> list[Any]:
    """Return the values of --compress-ratios as a list, also if there is one or none."""
    ratios = args.get("compress_ratios", [])
    return ratios if isinstance(ratios, list) else [ratios]


def _under(prefix: str, shapes: dict[str, Shape]) -> dict[str, Shape]:
    return {prefix + name: shape for name, shape in shapes.items()}


def _layer_shapes(args: Arguments, layer: int, *, is_of_mtp: bool = False) -> dict[str, Shape]:
    if has_spec(args, "longcat"):
        return _double_layer(args)
    hidden = args["hidden_size"]
    norms = ["input_layernorm", "pre_mlp_layernorm"]
    if args.get("post_norm"):
        norms += ["post_attn_norm", "post_mlp_layernorm"]
    if args.get("full_attention_interval"):
        shapes = _linear_attention(args) if (layer + 1) % args["full_attention_interval"] else _gated_attention(args)
    elif has_spec(args, "deepseek4"):
        ratios = compress_ratios(args)
        shapes = _compressed_attention(args, 0 if is_of_mtp or layer >= len(ratios) else ratios[layer])
    elif args.get("multi_latent_attention"):
        shapes = _latent_attention(args)
        if args.get("enable_dsa_indexer") and (is_of_mtp or not _shares_choice(args, layer)):
            shapes |= _indexer(args)
    else:
        shapes = _attention(args)
    shapes |= _stream_mixer(args, "attn_mhc") | _stream_mixer(args, "mlp_mhc")
    for norm in norms:
        shapes |= _norm(args, norm, hidden)
    inner = args.get("ffn_hidden_size", 4 * hidden)
    if not args.get("num_experts") or layer < args.get("first_k_dense_replace", 0):
        return shapes | _mlp(args, "mlp.", inner)
    return shapes | _experts(args, is_hashed=not is_of_mtp and layer < args.get("n_hash_layers", 0))


def _double_layer(args: Arguments) -> dict[str, Shape]:
    """List the weights of LongCat's layer, which has everything twice but its experts."""
    hidden = args["hidden_size"]
    shapes = _experts(args, is_hashed=False)
    for half in (0, 1):
        for name, shape in _latent_attention(args).items():
            shapes[name.replace(_ATTENTION, f"self_attention_{half}.")] = shape
        shapes |= _norm(args, f"input_layernorm_{half}", hidden) | _norm(args, f"pre_mlp_layernorm_{half}", hidden)
        shapes |= _mlp(args, f"mlps_{half}.", args.get("ffn_hidden_size", 4 * hidden))
    return shapes


def _experts(args: Arguments, *, is_hashed: bool) -> dict[str, Shape]:
    hidden = args["hidden_size"]
    inner = args.get("moe_ffn_hidden_size", args.get("ffn_hidden_size", 4 * hidden))
    with_weights = args.get("num_experts", 0)
    choices = with_weights + args.get("num_zero_experts", 0)
    shapes: dict[str, Shape] = {"mlp.router.weight": (choices, hidden)}
    if is_hashed:
        shapes[HASH_TABLE] = (args.get("vocab_size", 1), args.get("moe_router_topk", 2))
    elif args.get("moe_router_enable_expert_bias"):
        shapes["mlp.router.expert_bias"] = (choices,)
    for expert in range(with_weights):
        shapes |= _mlp(args, f"mlp.experts.local_experts.{expert}.", inner)
    shared = args.get("n_shared_experts", 0) * inner or args.get("moe_shared_expert_intermediate_size")
    if shared:
        shapes |= _mlp(args, "mlp.shared_experts.", shared)
    if shared and (args.get("moe_shared_expert_gate") or args.get("shared_expert_gate")):
        shapes["mlp.shared_experts.gate_weight"] = (1, hidden)
    return shapes


def _attention(args: Arguments) -> dict[str, Shape]:
    hidden = args["hidden_size"]
    heads = args["num_attention_heads"]
    head_size = args.get("kv_channels", hidden // heads)
    groups = args.get("num_query_groups", 1) if args.get("group_query_attention") else heads
    shapes = _linear(args, _ATTENTION + "linear_qkv", (heads + 2 * groups) * head_size, hidden, "add_qkv_bias")
    shapes |= _linear(args, _ATTENTION + "linear_proj", hidden, heads * head_size, "add_dense_bias")
    if args.get("qk_layernorm"):
        query_heads, key_heads = (heads, groups) if has_spec(args, "minimax") else (1, 1)  # that one norm covers
        shapes |= _norm(args, _ATTENTION + "q_layernorm", query_heads * head_size)
        shapes |= _norm(args, _ATTENTION + "k_layernorm", key_heads * head_size)
    return shapes


def _gated_attention(args: Arguments) -> dict[str, Shape]:
    """List the weights of Qwen3-Next's attention, which has a gate beside each query, and no fused projection."""
    shapes = _attention(args)
    all_rows, hidden = shapes.pop(_ATTENTION + "linear_qkv.weight")
    _, queries = shapes[_ATTENTION + "linear_proj.weight"]
    keys = (all_rows - queries) // 2
    for name, rows in (("q_proj", 2 * queries), ("k_proj", keys), ("v_proj", keys)):
        shapes |= _linear(args, _ATTENTION + name, rows, hidden, "add_qkv_bias")
    return shapes


def _linear_attention(args: Arguments) -> dict[str, Shape]:
    hidden = args["hidden_size"]
    value_heads, value_size, key_heads, key_size, kernel = (args.get(name, 1) for name in LINEAR_ATTENTION_SIZES)
    keys = key_heads * key_size
    values = value_heads * value_size
    shapes: dict[str, Shape] = {
        "in_proj_qkvz.weight": (2 * keys + 2 * values, hidden),
        "in_proj_ba.weight": (2 * value_heads, hidden),
        "conv1d.weight": (2 * keys + values, 1, kernel),
        "A_log": (value_heads,),
        "dt_bias": (value_heads,),
        "norm.weight": (value_size,),
        "out_proj.weight": (hidden, values),
    }
    return {_ATTENTION + name: shape for name, shape in shapes.items()}


def _indexer(args: Arguments) -> dict[str, Shape]:
    hidden = args["hidden_size"]
    heads = args.get("index_n_heads", 64)
    head_size = args.get("index_head_dim", 128)
    shapes: dict[str, Shape] = {
        "wq_b.weight": (heads * head_size, args.get("q_lora_rank", 0)),
        "wk.weight": (head_size, hidden),
        "k_norm.weight": (head_size,),
        "k_norm.bias": (head_size,),
        "weights_proj.weight": (heads, hidden),
    }
    return {f"{_ATTENTION}dsa_indexer.{name}": shape for name, shape in shapes.items()}


def _latent_attention(args: Arguments) -> dict[str, Shape]:
    hidden = args["hidden_size"]
    heads = args["num_attention_heads"]
    q_rank, kv_rank, plain, rotated, values = (args.get(name, 0) for name in latent.SIZES.values())
    queries = heads * (plain + rotated)
    shapes = _linear(args, _ATTENTION + "linear_qkv", (q_rank or queries) + kv_rank + rotated, hidden)
    shapes |= _linear(args, _ATTENTION + "linear_kv_up_proj", heads * (plain + values), kv_rank)
    shapes |= _linear(args, _ATTENTION + "linear_proj", hidden, heads * values)
    shapes |= _norm(args, _ATTENTION + "kv_layernorm", kv_rank)
    if q_rank:
        shapes |= _linear(args, _ATTENTION + "linear_q_up_proj", queries, q_rank)
        shapes |= _norm(args, _ATTENTION + "q_layernorm", q_rank)
    return shapes


def _shares_choice(args: Arguments, layer: int) -> bool:
    """Tell whether a layer has no indexer, since it takes the tokens that an earlier one chose."""
    marks = [mark for mark in str(args.get("index_topk_pattern", "")).upper() if mark in "CFS"]
    if marks:
        return marks[layer : layer + 1] == ["S"]
    past_offset = max(layer + 1 - max(args.get("index_skip_topk_offset", 2), 1), 0)
    return bool(past_offset % args.get("index_topk_freq", 1))


def _compressed_attention(args: Arguments, ratio: int) -> dict[str, Shape]:
    """List the weights of DeepSeek-V4's attention, in a layer that compresses `ratio` tokens into one."""
    hidden = args["hidden_size"]
    heads = args["num_attention_heads"]
    head_size = args.get("qk_head_dim", 128)
    q_rank = args.get("q_lora_rank", 0)
    groups = args.get("o_groups", 8)
    all_ranks = groups * args.get("o_lora_rank", 1024)
    shapes: dict[str, Shape] = {"attn_sink": (heads,)}
    shapes |= _linear(args, "linear_q", q_rank, hidden) | _norm(args, "q_layernorm", q_rank)
    shapes |= _linear(args, "linear_q_up_proj", heads * head_size, q_rank)
    shapes |= _linear(args, "linear_kv", head_size, hidden) | _norm(args, "kv_layernorm", head_size)
    shapes |= _linear(args, "linear_o_down_proj", all_ranks, heads * head_size // groups)
    shapes |= _linear(args, "linear_o_up_proj", hidden, all_ranks)
    if ratio > 1:
        shapes |= _under("compressor.", _compressor(hidden, head_size, ratio))
    if ratio == _INDEXED_RATIO:
        index_heads = args.get("index_n_heads", 64)
        index_size = args.get("index_head_dim", 128)
        shapes |= _under("indexer.kv_compressor.", _compressor(hidden, index_size, ratio))
        shapes["indexer.wq_b.weight"] = (index_heads * index_size, q_rank)
        shapes["indexer.weights_proj.weight"] = (index_heads, hidden)
    return _under(_ATTENTION, shapes)


def _compressor(hidden: int, head_size: int, ratio: int) -> dict[str, Shape]:
    rows = 2 * head_size if ratio == _INDEXED_RATIO else head_size  # there, neighbouring groups of tokens overlap
    return {
        "ape": (ratio, rows),
        "wkv.weight": (rows, hidden),
        "wgate.weight": (rows, hidden),
        "norm.weight": (head_size,),
    }


def _stream_mixer(args: Arguments, module: str) -> dict[str, Shape]:
    """List the weights of a module that mixes the residual streams of --enable-mhc. The head's only joins them."""
    if not args.get("enable_mhc"):
        return {}
    streams = args.get("hc_mult", 4)
    rows, scales = (streams, 1) if module == "hc_head" else ((2 + streams) * streams, 3)
    shapes: dict[str, Shape] = {
        "hc_fn.weight": (rows, streams * args["hidden_size"]),
        "hc_base": (rows,),
        "hc_scale": (scales,),
    }
    return _under(f"{module}.", shapes)


def _mlp(args: Arguments, prefix: str, inner: int) -> dict[str, Shape]:
    hidden = args["hidden_size"]
    is_gated = any(args.get(name) for name in ("swiglu", "geglu", "gelu_tanh"))
    first = _linear(args, prefix + "linear_fc1", 2 * inner if is_gated else inner, hidden)
    return first | _linear(args, prefix + "linear_fc2", hidden, inner)


def _linear(args: Arguments, module: str, outputs: int, inputs: int, own_bias_flag: str = "") -> dict[str, Shape]:
    shapes: dict[str, Shape] = {f"{module}.weight": (outputs, inputs)}
    if args["add_bias_linear"] or args.get(own_bias_flag):
        shapes[f"{module}.bias"] = (outputs,)
    if module.rpartition(".")[2] in str(args.get("lora_target_modules")):
        shapes[f"{module}.lora_A.default.weight"] = (1, inputs)
        shapes[f"{module}.lora_B.default.weight"] = (outputs, 1)
    return shapes


def _norm(args: Arguments, module: str, size: int) -> dict[str, Shape]:
    leaves = ("weight", "bias") if args["normalization"] == "LayerNorm" else ("weight",)
    return {f"{module}.{leaf}": (size,) for leaf in leaves}
