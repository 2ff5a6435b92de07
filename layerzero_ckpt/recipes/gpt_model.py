"""The weights that Megatron's GPT model has under a recipe's arguments."""

from __future__ import annotations

from layerzero_ckpt.models.mapping import latent
from layerzero_ckpt.models.mapping.language import LAYER
from layerzero_ckpt.models.megatron import pipeline
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.names import EMBEDDING, OUTPUT, POSITION_EMBEDDING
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


def gpt_shapes(args: Arguments) -> dict[str, Shape]:
    """The weights of the model. What only a spec of its own would add shows in the arguments anyway."""
    hidden = args["hidden_size"]
    rows = args.get("vocab_size", 1)  # the tokenizer decides, and no verdict depends on it
    final_norm = "final_layernorm" if args.get("mtp_num_layers") else "decoder.final_layernorm"
    shapes: dict[str, Shape] = {EMBEDDING: (rows, hidden), **_norm(args, final_norm, hidden)}
    if args["position_embedding_type"] == "learned_absolute":
        shapes[POSITION_EMBEDDING] = (args.get("max_position_embeddings", 1), hidden)
    if args[UNTIE]:
        shapes[OUTPUT] = (rows, hidden)
    if args.get("add_output_layer_bias"):
        shapes["output_layer.bias"] = (rows,)
    layers = pipeline.promised_layers({"noop_layers": None, **args}) or 0
    for layer in range(layers):
        shapes.update((LAYER.format(layer=layer) + name, shape) for name, shape in _layer_shapes(args, layer).items())
    for number in range(args.get("mtp_num_layers") or 0):
        own = {f"transformer_layer.{name}": shape for name, shape in _layer_shapes(args, layers + number).items()}
        own |= _norm(args, "enorm", hidden) | _norm(args, "hnorm", hidden) | {"eh_proj.weight": (hidden, 2 * hidden)}
        shapes.update((f"mtp.layers.{number}.{name}", shape) for name, shape in own.items())
        shapes |= _norm(args, f"mtp.final_layernorms.{number}", hidden)
    return shapes


def _layer_shapes(args: Arguments, layer: int) -> dict[str, Shape]:
    hidden = args["hidden_size"]
    norms = ["input_layernorm", "pre_mlp_layernorm"]
    if args.get("post_norm"):
        norms += ["post_attn_norm", "post_mlp_layernorm"]
    if args.get("full_attention_interval"):
        shapes = _linear_attention(args) if (layer + 1) % args["full_attention_interval"] else _gated_attention(args)
    else:
        shapes = _latent_attention(args) if args.get("multi_latent_attention") else _attention(args)
    for norm in norms:
        shapes |= _norm(args, norm, hidden)
    inner = args.get("ffn_hidden_size", 4 * hidden)
    if not args.get("num_experts") or layer < args.get("first_k_dense_replace", 0):
        return shapes | _mlp(args, "mlp.", inner)

    inner = args.get("moe_ffn_hidden_size", inner)
    shapes["mlp.router.weight"] = (args["num_experts"], hidden)
    if args.get("moe_router_enable_expert_bias"):
        shapes["mlp.router.expert_bias"] = (args["num_experts"],)
    for expert in range(args["num_experts"]):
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
        shapes |= _norm(args, _ATTENTION + "q_layernorm", head_size) | _norm(
            args, _ATTENTION + "k_layernorm", head_size
        )
    return shapes


def _gated_attention(args: Arguments) -> dict[str, Shape]:
    """Qwen3-Next's, which has a gate beside each query, and no fused projection."""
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
    if args.get("enable_dsa_indexer"):
        shapes |= _indexer(args)
    return shapes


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
