"""Multi-head latent attention, as MindSpeed-LLM has it: its rules, its sizes and its rotary embedding."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from layerzero_ckpt.messages import log
from layerzero_ckpt.models.mapping import core_forms
from layerzero_ckpt.models.mapping.family import MegatronArguments
from layerzero_ckpt.models.mapping.language import ATTENTION, FIRST_ATTENTION
from layerzero_ckpt.models.mapping.operations import ConcatenateUnequal, Config
from layerzero_ckpt.models.mapping.rope import RECORD, rope_settings
from layerzero_ckpt.models.mapping.rules import Rule, if_set, unless_set
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron import known_arguments
from layerzero_ckpt.models.megatron.arguments import is_from_training
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate

KV_UP = FIRST_ATTENTION + "linear_kv_up_proj.weight"
# By the setting, the argument.
SIZES = {
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "v_head_dim": "v_head_dim",
}

_HF_ATTENTION = "model.layers.{layer}.self_attn."
_IN_ATTENTION = re.compile(r"(?P<attention>.*self_attention(?:_[01])?\.)(?P<leaf>.*)")  # a layer of LongCat has two
_NORM_EPSILON = 1e-6  # of the two norms inside, in transformers, whatever the config says
# Under --mla-mm-split, each projection up is two layers. The whole one has, head by head, the rows of both.
_HALVES = {
    "linear_qk_nope.weight": ("linear_qk_rope.weight", "linear_q_up_proj.weight"),
    "linear_kv_nope.weight": ("linear_v.weight", "linear_kv_up_proj.weight"),
}
_YARN_ARGUMENTS = {
    "factor": "rope_scaling_factor",
    "original_max_position_embeddings": "rope_scaling_original_max_position_embeddings",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "mscale": "rope_scaling_mscale",
    "mscale_all_dim": "rope_scaling_mscale_all_dim",
}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 0.0}


def _rows_down(config: Config) -> tuple[int, int]:
    all_queries = config["num_attention_heads"] * (config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
    return config["q_lora_rank"] or all_queries, config["kv_lora_rank"] + config["qk_rope_head_dim"]


def _down(queries: str) -> tuple[str, tuple[str, str], tuple[ConcatenateUnequal]]:
    hf = (_HF_ATTENTION + queries, _HF_ATTENTION + "kv_a_proj_with_mqa")
    return ATTENTION + "linear_qkv", hf, (ConcatenateUnequal(_rows_down),)


RULES = (
    Rule(*_down("q_proj"), when=unless_set("q_lora_rank")),
    Rule(*_down("q_a_proj"), when=if_set("q_lora_rank")),
    Rule(ATTENTION + "q_layernorm", _HF_ATTENTION + "q_a_layernorm", when=if_set("q_lora_rank")),
    Rule(ATTENTION + "linear_q_up_proj", _HF_ATTENTION + "q_b_proj", when=if_set("q_lora_rank")),
    Rule(ATTENTION + "kv_layernorm", _HF_ATTENTION + "kv_a_layernorm"),
    Rule(ATTENTION + "linear_kv_up_proj", _HF_ATTENTION + "kv_b_proj"),
    Rule(ATTENTION + "linear_proj", _HF_ATTENTION + "o_proj"),
)


def with_whole_projections(tensors: Mapping[str, LazyTensor], heads: int) -> dict[str, LazyTensor]:
    """Return the tensors as MindSpeed-LLM has them without --mla-mm-split."""
    joined = core_forms.from_core(tensors)
    for name in tensors:
        others = whole_projection_of(name)
        if others is None:
            continue
        second_name, whole_name = others
        if second_name in tensors:
            halves = (joined.pop(name), joined.pop(second_name))
            rows = [half.shape[0] // heads for half in halves]
            pieces = [half.narrow(0, head * n, n) for head in range(heads) for half, n in zip(halves, rows)]
            joined[whole_name] = concatenate(pieces)
    return joined


def whole_projection_of(name: str) -> tuple[str, str] | None:
    """Name the second half and the whole projection, if this tensor is a first half under --mla-mm-split."""
    match = _IN_ATTENTION.fullmatch(name)
    if match is None or match["leaf"] not in _HALVES:
        return None
    second, whole = _HALVES[match["leaf"]]
    return match["attention"] + second, match["attention"] + whole


def measure(run: Run, *, published_epsilon: float = _NORM_EPSILON) -> Config:
    """Return the settings in `SIZES`.

    Args:
        run: The run.
        published_epsilon: The norms' epsilon in the family's published models. transformers does not apply it inside
            the attention either, so a run with it gets a warning, and one with any other is refused.

    Raises:
        Mismatch: The attention computes something else than transformers'.
    """
    args = run.args
    known_arguments.require_off(run.architecture, args, known_arguments.LATENT_SWITCHES)
    epsilon = args.get("layernorm_epsilon") or args.get("norm_epsilon")
    if epsilon not in (_NORM_EPSILON, published_epsilon):
        raise run.inexpressible("norm_epsilon")
    if epsilon != _NORM_EPSILON and is_from_training(args):
        log.warning(
            "config.json has the run's epsilon, %g, and vLLM follows it. But transformers takes %g in the two norms "
            "inside latent attention, as for the published model, so its logits differ slightly from the training's.",
            epsilon,
            _NORM_EPSILON,
        )
    rows_up, kv_rank = run.tensors[KV_UP].shape
    queries_up = run.tensors.get(FIRST_ATTENTION + "linear_q_up_proj.weight")
    return {
        "q_lora_rank": queries_up.shape[1] if queries_up else None,
        "kv_lora_rank": kv_rank,
        "qk_nope_head_dim": rows_up // args["num_attention_heads"] - run.head_size,
        "qk_rope_head_dim": args["qk_pos_emb_head_dim"],
        "v_head_dim": run.head_size,
    }


def rotary_settings(run: Run) -> Config:
    """Return the settings of the rotary embedding. Under YaRN, DeepSeek's attention scales its scores too."""
    if core_forms.is_from_core(run.args):  # which does not read the flags for ordinary attention's embedding
        unread = {RECORD: None, "use_rope_scaling": False, "rotary_seq_len_interpolation_factor": None}
        run = run._replace(args={**run.args, **unread, **core_forms.rotary_arguments(run)})
    args = run.args
    kind = args.get("rope_scaling_type")
    if kind is None:
        # Without YaRN, MindSpeed-LLM takes the size of the embedding from --kv-channels, and rotates no more than that.
        size = args.get("kv_channels") or args["qk_pos_emb_head_dim"]
        if is_from_training(args) and "beta_fast" in args and size < args["qk_pos_emb_head_dim"]:
            raise run.inexpressible("kv_channels")
        return rope_settings(run._replace(head_size=args["qk_pos_emb_head_dim"]))
    if kind != "yarn":
        raise run.inexpressible("rope_scaling_type")
    base = rope_settings(run._replace(args={**args, "rope_scaling_type": None, RECORD: None}))
    yarn = {key: args[argument] for key, argument in _YARN_ARGUMENTS.items()}
    if base["rope_scaling"] or (not yarn["mscale_all_dim"] and yarn["mscale"] != 1):  # transformers then ignores it
        raise run.inexpressible("rope_scaling_type", "rope_scaling_mscale", "rope_scaling_mscale_all_dim")
    return {
        **base,
        "rope_scaling": with_both_spellings({"rope_type": "yarn", **yarn}),
        "max_position_embeddings": round(yarn["factor"] * yarn["original_max_position_embeddings"]),
    }


def with_both_spellings(scaling: Config | None) -> Config | None:
    """Return the rotary scaling with its type under both keys.

    DeepSeek's own code reads `type`, and transformers wants numbers as floats.
    """
    if not scaling:
        return None
    floats = {key: float(scaling[key]) for key in ("factor", *_YARN_DEFAULTS) if scaling.get(key) is not None}
    return {**scaling, **floats, "type": scaling["rope_type"]}


def to_arguments(config: Config) -> MegatronArguments:
    """Return MindSpeed-LLM's arguments for the attention of a complete config."""
    values: dict[str, Any] = {"rotary_base": config["rope_theta"], "qk_layernorm": True}
    values |= {argument: config[key] for key, argument in SIZES.items()}
    scaling = config["rope_scaling"]
    if not scaling:
        return MegatronArguments(values)
    if scaling["rope_type"] != "yarn":
        return MegatronArguments(values, inexpressible=("rope_scaling",))
    yarn = {**_YARN_DEFAULTS, "original_max_position_embeddings": config["max_position_embeddings"], **scaling}
    values |= {argument: yarn[key] for key, argument in _YARN_ARGUMENTS.items()}
    return MegatronArguments({**values, "rope_scaling_type": "yarn"})
