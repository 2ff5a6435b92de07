"""The weights that Megatron's GPT model has under a recipe's arguments."""

from __future__ import annotations

from layerzero_ckpt.models.mapping.language import ATTENTION, LAYER, MLP
from layerzero_ckpt.models.megatron import pipeline
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.names import EMBEDDING, OUTPUT, POSITION_EMBEDDING
from layerzero_ckpt.models.megatron.ties import UNTIE
from layerzero_ckpt.sharding.boxes import Shape


def gpt_shapes(args: Arguments) -> dict[str, Shape]:
    """The weights of a dense GPT model. Experts, latent attention and the like show in the arguments anyway."""
    hidden = args["hidden_size"]
    rows = args.get("vocab_size", 1)  # the tokenizer decides, and no verdict depends on it
    shapes: dict[str, Shape] = {EMBEDDING: (rows, hidden), **_norm(args, "decoder.final_layernorm", hidden)}
    if args["position_embedding_type"] == "learned_absolute":
        shapes[POSITION_EMBEDDING] = (args.get("max_position_embeddings", 1), hidden)
    if args[UNTIE]:
        shapes[OUTPUT] = (rows, hidden)
    if args.get("add_output_layer_bias"):
        shapes["output_layer.bias"] = (rows,)
    layer_shapes = _layer_shapes(args)
    for layer in range(pipeline.promised_layers({"noop_layers": None, **args}) or 0):
        shapes.update((name.format(layer=layer), shape) for name, shape in layer_shapes.items())
    return shapes


def _layer_shapes(args: Arguments) -> dict[str, Shape]:
    hidden = args["hidden_size"]
    heads = args["num_attention_heads"]
    head_size = args.get("kv_channels", hidden // heads)
    groups = args.get("num_query_groups", 1) if args.get("group_query_attention") else heads
    inner = args.get("ffn_hidden_size", 4 * hidden)
    is_gated = any(args.get(name) for name in ("swiglu", "geglu", "gelu_tanh"))
    has_biases = args["add_bias_linear"]

    shapes = _norm(args, LAYER + "input_layernorm", hidden) | _norm(args, LAYER + "pre_mlp_layernorm", hidden)
    if args.get("qk_layernorm"):
        shapes |= _norm(args, ATTENTION + "q_layernorm", head_size) | _norm(args, ATTENTION + "k_layernorm", head_size)
    linear_layers = (  # the module, its outputs, its inputs, and whether it has a bias
        (ATTENTION + "linear_qkv", (heads + 2 * groups) * head_size, hidden, has_biases or args.get("add_qkv_bias")),
        (ATTENTION + "linear_proj", hidden, heads * head_size, has_biases or args.get("add_dense_bias")),
        (MLP + "linear_fc1", 2 * inner if is_gated else inner, hidden, has_biases),
        (MLP + "linear_fc2", hidden, inner, has_biases),
    )
    for module, outputs, inputs, has_bias in linear_layers:
        shapes[f"{module}.weight"] = (outputs, inputs)
        if has_bias:
            shapes[f"{module}.bias"] = (outputs,)
        if module.rpartition(".")[2] in str(args.get("lora_target_modules")):
            shapes[f"{module}.lora_A.default.weight"] = (1, inputs)
    return shapes


def _norm(args: Arguments, module: str, size: int) -> dict[str, Shape]:
    leaves = ("weight", "bias") if args["normalization"] == "LayerNorm" else ("weight",)
    return {f"{module}.{leaf}": (size,) for leaf in leaves}
