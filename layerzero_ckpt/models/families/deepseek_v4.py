"""DeepSeek-V4: attention over a window and over compressed keys, several residual streams, and hashed first routers.

The rules have the names of DeepSeek's published files, which transformers and servers both load.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.families import deepseek_v3, llama
from layerzero_ckpt.models.mapping import experts, mtp, rope, routing
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments, Model, Tensors
from layerzero_ckpt.models.mapping.language import ATTENTION, FIRST_ATTENTION, LAYER, MLP, TIED, LanguageFamily
from layerzero_ckpt.models.mapping.operations import AttentionHeads, Concatenate, Config, SideBySide
from layerzero_ckpt.models.mapping.rules import MTP, Condition, Indices, Rule, always, unless_set
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.arguments import Arguments, is_from_training
from layerzero_ckpt.models.megatron.known_arguments import IGNORE_FLAG
from layerzero_ckpt.models.megatron.names import HASH_TABLE
from layerzero_ckpt.models.megatron.stages import DECODER, count_layers
from layerzero_ckpt.tensors.lazy import LazyTensor

_HF_LAYER = "layers.{layer}."
_HF_ATTENTION = _HF_LAYER + "attn."
_HF_MLP = _HF_LAYER + "ffn."
_MTP_LAYER = "mtp.layers.{mtp}."
_HF_MTP_LAYER = "mtp.{mtp}."
_HASH_TABLE = LAYER + HASH_TABLE
_POSITION_BIAS = ATTENTION + "compressor.ape"  # a row for each of the tokens that are compressed into one
_INDEXER = ATTENTION + "indexer."

# The values of `layer_types` and `mlp_layer_types`.
_WINDOWED = "sliding_attention"
_INDEXED = "compressed_sparse_attention"
_COMPRESSED = "heavily_compressed_attention"
_HASHED = "hash_moe"
_ROUTED = "moe"

_RATES = {_INDEXED: 4, _COMPRESSED: 128}  # MindSpeed-LLM gives an indexer to the layers with the first, and no others
_SCORE = "sqrtsoftplus"
_KERNELS_WINDOW = 128
_NO_LIMIT = 65504.0  # transformers always clamps the gates. This is the largest number that every dtype can hold.
# By the setting, the argument. `_DEFAULTS` has the values that transformers and MindSpeed-LLM both assume.
_BEHAVIOUR = {
    "rope_theta": "rope_theta",
    "compress_rope_theta": "compress_rope_theta",
    "sliding_window": "sliding_window_size",
    "hc_eps": "hc_eps",
    "hc_sinkhorn_iters": "hc_sinkhorn_iters",
}
_DEFAULTS = {"rope_theta": 10000.0, "sliding_window": 128, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20}
_SIZES = {
    "head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    **{name: name for name in ("q_lora_rank", "o_lora_rank", "o_groups", "hc_mult", "index_n_heads", "index_head_dim")},
}
_YARN = {
    "factor": "rope_factor",
    "original_max_position_embeddings": "original_seq_len",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
}
# MindSpeed-LLM's converter looks for these in each layer of multi-token prediction.
_MTP_COPIES = {"emb.tok_emb.weight": "embed.weight", "head.weight": "head.weight"}
# From the names that transformers saves to the published ones.
_RESPELLED = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^lm_head\.": "head.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}


def _is_of_kind(setting: str, *kinds: str) -> Condition:
    """Return the condition that a layer has one of these kinds. Those of multi-token prediction are the plainest."""

    def condition(config: Config, indices: Indices) -> bool:
        if MTP in indices:
            return _ROUTED in kinds
        return config[setting][indices["layer"]] in kinds

    return condition


def _mixer_rules(megatron: str, hf: str) -> list[Rule]:
    """List the rules for a module that mixes the residual streams."""
    return [
        Rule(megatron + "hc_fn.weight", hf + "fn", is_tensor=True),
        Rule(megatron + "hc_base", hf + "base", is_tensor=True),
        Rule(megatron + "hc_scale", hf + "scale", is_tensor=True),
    ]


def _compressor_rules(megatron: str, hf: str, when: Condition) -> list[Rule]:
    rules = [Rule(megatron + name, hf + name, when=when) for name in ("wkv", "wgate", "norm")]
    return [*rules, Rule(megatron + "ape", hf + "ape", when=when, is_tensor=True)]


def _expert_rules(megatron: str, hf: str) -> list[Rule]:
    return [
        Rule(megatron + "linear_fc1", (hf + "w1", hf + "w3"), (Concatenate(),)),
        Rule(megatron + "linear_fc2", hf + "w2"),
    ]


def _layer_rules() -> list[Rule]:
    is_compressed = _is_of_kind("layer_types", _INDEXED, _COMPRESSED)
    is_indexed = _is_of_kind("layer_types", _INDEXED)
    return [
        Rule(LAYER + "input_layernorm", _HF_LAYER + "attn_norm"),
        Rule(LAYER + "pre_mlp_layernorm", _HF_LAYER + "ffn_norm"),
        *_mixer_rules(LAYER + "attn_mhc.", _HF_LAYER + "hc_attn_"),
        *_mixer_rules(LAYER + "mlp_mhc.", _HF_LAYER + "hc_ffn_"),
        Rule(ATTENTION + "linear_q", _HF_ATTENTION + "wq_a"),
        Rule(ATTENTION + "q_layernorm", _HF_ATTENTION + "q_norm"),
        Rule(ATTENTION + "linear_q_up_proj", _HF_ATTENTION + "wq_b"),
        Rule(ATTENTION + "linear_kv", _HF_ATTENTION + "wkv"),
        Rule(ATTENTION + "kv_layernorm", _HF_ATTENTION + "kv_norm"),
        Rule(ATTENTION + "linear_o_down_proj", _HF_ATTENTION + "wo_a"),
        Rule(ATTENTION + "linear_o_up_proj", _HF_ATTENTION + "wo_b"),
        Rule(ATTENTION + "attn_sink", _HF_ATTENTION + "attn_sink", is_tensor=True),
        *_compressor_rules(ATTENTION + "compressor.", _HF_ATTENTION + "compressor.", is_compressed),
        *_compressor_rules(_INDEXER + "kv_compressor.", _HF_ATTENTION + "indexer.compressor.", is_indexed),
        Rule(_INDEXER + "wq_b", _HF_ATTENTION + "indexer.wq_b", when=is_indexed),
        Rule(_INDEXER + "weights_proj", _HF_ATTENTION + "indexer.weights_proj", when=is_indexed),
        Rule(MLP + "router", _HF_MLP + "gate"),
        Rule(experts.ROUTER_BIAS, _HF_MLP + "gate.bias", when=_is_of_kind("mlp_layer_types", _ROUTED), is_tensor=True),
        Rule(_HASH_TABLE, _HF_MLP + "gate.tid2eid", when=_is_of_kind("mlp_layer_types", _HASHED), is_tensor=True),
        *_expert_rules(experts.EXPERT, _HF_MLP + "experts.{expert}."),
        *_expert_rules(experts.SHARED, _HF_MLP + "shared_experts."),
    ]


def _in_mtp_layer(rule: Rule) -> Rule:
    hf_names = (rule.hf,) if isinstance(rule.hf, str) else rule.hf
    hf = tuple(name.replace(_HF_LAYER, _HF_MTP_LAYER) for name in hf_names)
    return dataclasses.replace(rule, megatron=rule.megatron.replace(LAYER, _MTP_LAYER + "transformer_layer."), hf=hf)


_RULES = (
    Rule("embedding.word_embeddings", "embed"),
    *_layer_rules(),
    *_mixer_rules("hc_head.", "hc_head_"),
    Rule("final_layernorm", "norm"),
    Rule("output_layer", "head", when=unless_set(TIED)),
    *map(_in_mtp_layer, _layer_rules()),
    Rule(_MTP_LAYER + "enorm", _HF_MTP_LAYER + "enorm"),
    Rule(_MTP_LAYER + "hnorm", _HF_MTP_LAYER + "hnorm"),
    Rule(_MTP_LAYER + "eh_proj", (_HF_MTP_LAYER + "e_proj", _HF_MTP_LAYER + "h_proj"), (SideBySide(),)),
    *_mixer_rules(_MTP_LAYER + "hc_head.", _HF_MTP_LAYER + "hc_head_"),
    Rule("mtp.final_layernorms.{mtp}", _HF_MTP_LAYER + "norm"),
)


def _with_one_rope(stored: Config) -> dict[str, Any]:
    """Return a config in which `rope_scaling` is that of the compressed layers, as in the published ones."""
    parameters = stored.get("rope_parameters") or {}
    if "compress" not in parameters:
        return rope.with_rope_in_old_spelling(stored)
    if parameters["main"].get("rope_type", "default") != "default":
        raise ValueError("rope_parameters scales the layers that do not compress")
    config = rope.with_rope_in_old_spelling({**stored, "rope_parameters": parameters["compress"]})
    return {**config, "compress_rope_theta": config["rope_theta"], "rope_theta": parameters["main"]["rope_theta"]}


def _attention_kinds(config: Config) -> list[str]:
    layers = config["num_hidden_layers"]
    if config.get("layer_types"):
        return list(config["layer_types"][:layers])
    kind_of = {0: _WINDOWED, _RATES[_INDEXED]: _INDEXED}
    return [kind_of.get(ratio, _COMPRESSED) for ratio in config["compress_ratios"][:layers]]


def _fill_in(stored: Config) -> Config:
    """Give a config both spellings of its layers: transformers' lists, and the numbers of DeepSeek's own."""
    config = _with_one_rope(stored)
    if config["rope_scaling"]:
        config["rope_scaling"] = {**config["rope_scaling"], "type": config["rope_scaling"]["rope_type"]}
    share = config.pop("partial_rotary_factor", None)
    if share:
        config["qk_rope_head_dim"] = int(config["head_dim"] * share)
    layers = config["num_hidden_layers"]
    config["layer_types"] = _attention_kinds(config)
    config["compress_rates"] = config.get("compress_rates") or dict(_RATES)
    by_number = [_HASHED if layer < config.get("num_hash_layers", 3) else _ROUTED for layer in range(layers)]
    config["mlp_layer_types"] = (config.get("mlp_layer_types") or by_number)[:layers]
    if len(config["layer_types"]) < layers or len(config["mlp_layer_types"]) < layers:
        raise ValueError("the lists of its layers have fewer entries than it has layers")
    config["num_hash_layers"] = config["mlp_layer_types"].count(_HASHED)
    config[mtp.SETTING] = config.get(mtp.SETTING) or 0
    return config


def _heads(config: Config) -> AttentionHeads:
    return AttentionHeads(config["num_attention_heads"], config["num_attention_heads"], config["head_dim"])


def _rope_arguments(config: Config) -> MegatronArguments:
    scaling = config["rope_scaling"]
    if not scaling:
        return MegatronArguments({"original_seq_len": 0})
    if scaling["rope_type"] != "yarn" or scaling.get("attention_factor", 1) != 1:
        return MegatronArguments({}, ("rope_scaling",))
    yarn = {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": config["max_position_embeddings"]}
    yarn |= scaling
    return MegatronArguments({argument: yarn[key] for key, argument in _YARN.items()})


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = _rope_arguments(config)
    values |= {argument: config[key] for key, argument in (_SIZES | _BEHAVIOUR).items()}
    router = routing.Routing(
        config["num_experts_per_tok"], config["scoring_func"], True, config["routed_scaling_factor"]
    )
    values |= router.to_arguments()
    values |= experts.to_arguments(config, always, config["moe_intermediate_size"])
    values |= {
        "moe_router_enable_expert_bias": True,
        "n_hash_layers": config["num_hash_layers"],
        "index_topk": config["index_topk"],
        "swiglu_limit": 0 if config["swiglu_limit"] == _NO_LIMIT else config["swiglu_limit"],
        mtp.ARGUMENT: config[mtp.SETTING] or None,
    }
    if config["scoring_func"] != _SCORE:
        inexpressible += ("scoring_func",)
    if config["hidden_act"] != "silu":
        inexpressible += ("hidden_act",)
    return MegatronArguments(values, inexpressible)


def _rates(run: Run) -> list[int]:
    """List for each layer how many tokens it compresses into one, or 0."""
    rates = []
    for layer in range(run.layers):
        position_bias = run.tensors.get(_POSITION_BIAS.format(layer=layer))
        rates.append(position_bias.shape[0] if position_bias else 0)
    return rates


def _layers_shape(run: Run) -> Config:
    rates = _rates(run)
    other_rates = set(rates) - {0, _RATES[_INDEXED]}
    if len(other_rates) > 1:
        raise run.inexpressible("compress_ratios")
    compress_rates = {**_RATES, _COMPRESSED: max(other_rates, default=_RATES[_COMPRESSED])}
    kind_of = {0: _WINDOWED, **{rate: kind for kind, rate in compress_rates.items()}}
    routers = [_HASHED if _HASH_TABLE.format(layer=layer) in run.tensors else _ROUTED for layer in range(run.layers)]
    shape = {
        "layer_types": [kind_of[rate] for rate in rates],
        "mlp_layer_types": routers,
        "num_hash_layers": routers.count(_HASHED),
    }
    if other_rates:
        shape["compress_rates"] = compress_rates
    if _RATES[_INDEXED] in rates:
        indexer = _INDEXER.format(layer=rates.index(_RATES[_INDEXED]))
        shape["index_n_heads"] = run.tensors[indexer + "weights_proj.weight"].shape[0]
        shape["index_head_dim"] = run.tensors[indexer + "kv_compressor.norm.weight"].shape[0]
    return shape


def _further_shape(run: Run) -> Config:
    sizes = experts.measure(run)
    if experts.count_shared(run, sizes) != 1:
        raise run.inexpressible("moe_shared_expert_intermediate_size")
    all_ranks, group_size = run.tensors[FIRST_ATTENTION + "linear_o_down_proj.weight"].shape
    groups = run.args["num_attention_heads"] * run.head_size // group_size
    return {
        **_layers_shape(run),
        "num_key_value_heads": 1,
        "head_dim": run.head_size,
        "qk_rope_head_dim": run.args["qk_pos_emb_head_dim"],
        "q_lora_rank": run.tensors[FIRST_ATTENTION + "linear_q.weight"].shape[0],
        "o_groups": groups,
        "o_lora_rank": all_ranks // groups,
        "hc_mult": run.tensors["hc_head.hc_base"].shape[0],
        "n_routed_experts": sizes.experts,
        "moe_intermediate_size": sizes.inner_size,
        "n_shared_experts": 1,
    }


def _router_settings(run: Run) -> Config:
    args = run.args
    if args.get("n_hash_layers") and is_from_training(args) and (args.get("micro_batch_size") or 1) > 1:
        raise Mismatch(
            "With a --micro-batch-size above 1, MindSpeed-LLM's hashed routers give each token the experts of another "
            f"token of the batch. {run.architecture} gives it its own, and so would compute something else.",
            remedy=f"To export the weights all the same, pass {IGNORE_FLAG} micro_batch_size.",
        )
    if args.get(routing.BALANCING, "none") != "none":  # only that kind looks at the hash tables
        raise run.inexpressible(routing.BALANCING)
    router = routing.routing_of(run._replace(args={**args, "n_hash_layers": 0}), _SCORE, may_scale=True)
    if not router.normalises:
        raise run.inexpressible("moe_router_topk")
    return {
        "num_experts_per_tok": router.experts_per_token,
        "routed_scaling_factor": router.scale,
        "scoring_func": _SCORE,
        "norm_topk_prob": True,
        "topk_method": "noaux_tc",  # for servers
    }


def _yarn(args: Arguments) -> Config | None:
    if not args["original_seq_len"]:
        return None
    yarn = {key: float(args[argument]) for key, argument in _YARN.items()}
    return {"rope_type": "yarn", "type": "yarn", **yarn, "original_max_position_embeddings": args["original_seq_len"]}


def _further_settings(run: Run) -> Config:
    args = {**{_BEHAVIOUR[key]: value for key, value in _DEFAULTS.items()}, **run.args}
    if args.get("use_sparse_flash_attn") and args["sliding_window_size"] != _KERNELS_WINDOW:  # it has its own window
        raise run.inexpressible("sliding_window_size")
    # MindSpeed-LLM clamps the routed experts only in their grouped form, and the shared one only in the fused kernel.
    clamps_all = args.get("moe_grouped_gemm") and args.get("bias_swiglu_fusion") is not False
    if args.get("swiglu_limit") and is_from_training(args) and not clamps_all:
        raise Mismatch(
            "Without --moe-grouped-gemm, or with --no-bias-swiglu-fusion, MindSpeed-LLM applies --swiglu-limit to only "
            f"some of the experts. {run.architecture} applies it to all or none.",
            remedy=f"To export a model without the limit, pass {IGNORE_FLAG} swiglu_limit.",
        )
    further_layers = mtp.settings(run)
    return {
        **{key: args[argument] for key, argument in _BEHAVIOUR.items()},
        **_router_settings(run),
        **further_layers,
        "compress_ratios": _rates(run) + [0] * further_layers[mtp.SETTING],  # servers read this one
        "hidden_act": llama.gate_activation(args),
        "swiglu_limit": float(args.get("swiglu_limit") or _NO_LIMIT),
        "index_topk": args.get("index_topk", 2048),
        "rope_scaling": _yarn(args),
    }


class _DeepSeekV4(LanguageFamily):
    """Its attention has other projections than Megatron's, and its files have other names than transformers' usual."""

    def to_hf(self, config: Config, tensors: Tensors) -> dict[str, LazyTensor]:
        converted = super().to_hf(config, tensors)
        for number in range(config[mtp.SETTING]):
            for name, original in _MTP_COPIES.items():
                tensor = converted.get(original, converted["embed.weight"])  # a tied head is not stored
                converted[_HF_MTP_LAYER.format(mtp=number) + name] = tensor.narrow(0, 0, tensor.shape[0])
        return converted

    def _measure(self, tensors: Tensors, args: Arguments) -> dict[str, int]:
        heads = args["num_attention_heads"]
        head_size, hidden_size = tensors[FIRST_ATTENTION + "linear_kv.weight"].shape
        queries, _ = tensors[FIRST_ATTENTION + "linear_q_up_proj.weight"].shape
        if queries != heads * head_size or tensors[FIRST_ATTENTION + "attn_sink"].shape != (heads,):
            raise Mismatch("The source's arguments describe another model than its tensors, so its heads are unknown.")
        layers = count_layers(tensors)[DECODER]
        return {
            "num_layers": layers,
            "hidden_size": hidden_size,
            "num_attention_heads": heads,
            "kv_channels": head_size,
        }

    def _as_from_pretrained_loads(self, config: Config, tensors: Tensors) -> Model:
        published = {}
        for name, tensor in tensors.items():
            for pattern, replacement in _RESPELLED.items():
                name = re.sub(pattern, replacement, name)
            if not (name.startswith("mtp.") and name.split(".", 2)[-1] in _MTP_COPIES):
                published[name] = tensor
        if not any(name.startswith("mtp.") for name in published):
            config = {**config, mtp.SETTING: 0}
        return Model(config, published)


FAMILY = _DeepSeekV4(
    name="deepseek_v4",
    architecture="DeepseekV4ForCausalLM",
    detection=Detection(has=(ATTENTION + "linear_o_up_proj.weight",)),
    rules=_RULES,
    counts=deepseek_v3.FAMILY.counts,
    settings={
        "num_hidden_layers": "num_layers",
        "hidden_size": "hidden_size",
        "num_attention_heads": "num_attention_heads",
        "max_position_embeddings": "max_position_embeddings",
        "rms_norm_eps": "norm_epsilon",
        **deepseek_v3.EXPERT_SETTINGS,
    },
    defaults={
        **llama.FAMILY.defaults,
        **_DEFAULTS,
        "max_position_embeddings": 1048576,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1024,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "hc_mult": 4,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "compress_rope_theta": 160000.0,
        "num_experts_per_tok": 6,
        "scoring_func": _SCORE,
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
    },
    fill_in=_fill_in,
    fixed_arguments={
        **deepseek_v3.FAMILY.fixed_arguments,
        "position_embedding_type": "deepseek4",
        **dict.fromkeys(("enable_mhc", "enable_dsa_indexer", "kv_compress"), True),
    },
    spec="deepseek4",
    base_model_prefix="model.",
    heads_of=_heads,
    further_arguments=_further_arguments,
    further_shape=_further_shape,
    further_settings=_further_settings,
    own_arguments=(mtp.ARGUMENT, "swiglu_limit", "use_sparse_flash_attn"),
    behaviour_keys=(
        *_BEHAVIOUR,
        *("rms_norm_eps", "hidden_act", "rope_scaling", "swiglu_limit", "index_topk"),
        *("num_experts_per_tok", "routed_scaling_factor", "scoring_func"),
    ),
)
