"""Whether the model of a recipe will export to Hugging Face."""

from __future__ import annotations

import argparse
from typing import NamedTuple

from layerzero_ckpt.errors import CheckpointError
from layerzero_ckpt.formats.hf.forecast import export_obstacle
from layerzero_ckpt.megatron.flags import flag_of
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.families.registry import family_names, family_of_mm_model
from layerzero_ckpt.models.mapping import latent, rope
from layerzero_ckpt.models.megatron import known_arguments
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.recipes.arguments import MINDSPEED_LLM_DEFAULTS
from layerzero_ckpt.recipes.gpt_model import LINEAR_ATTENTION_SIZES, compress_ratios, gpt_shapes
from layerzero_ckpt.recipes.launches import Launch, find, read_settings

_GPT_PROGRAMS = ("pretrain_gpt.py", "posttrain_gpt.py", "pretrain_deepseek4.py")
_SIZES = ("num_layers", "hidden_size", "num_attention_heads")
_OPTIONAL_SIZES = (
    "ffn_hidden_size",
    "kv_channels",
    "num_query_groups",
    "max_position_embeddings",
    "vocab_size",
    "num_experts",
    "moe_ffn_hidden_size",
    "moe_router_topk",
    "moe_shared_expert_intermediate_size",
    "n_shared_experts",
    "mtp_num_layers",
    *latent.SIZES.values(),
    *LINEAR_ATTENTION_SIZES,
    "full_attention_interval",
    "index_n_heads",
    "index_head_dim",
    "index_topk_freq",
    "num_zero_experts",
    "o_groups",
    "o_lora_rank",
    "hc_mult",
)
_MAY_BE_ZERO = ("first_k_dense_replace", "n_hash_layers", "index_skip_topk_offset")
_MOST_LAYERS = 10_000
_MOST_EXPERTS = 100_000  # in all layers together


class Verdict(NamedTuple):
    """An answer about a recipe: True, False, or None if it cannot be told. All but True must have a reason."""

    answer: bool | None
    reason: str = ""


def language_model_exports(launch: Launch, args: Arguments) -> Verdict:
    """Tell whether the export takes the tensors that Megatron's GPT model has under these arguments."""
    given = [*_SIZES, *(name for name in _OPTIONAL_SIZES if name in args)]
    unclear = [flag_of(name) for name in given if type(args.get(name)) is not int or args[name] < 1]
    unclear += [flag_of(name) for name in _MAY_BE_ZERO if type(args.get(name, 0)) is not int]
    if any(type(ratio) is not int for ratio in compress_ratios(args)):
        unclear.append("--compress-ratios")
    if unclear or _is_too_large(args):
        return Verdict(None, f"The script gives no usable number for {format_list(unclear or ['--num-layers'])}.")

    known = {name: value for name, value in args.items() if known_arguments.is_known(name)}
    verdict = _try_export({**MINDSPEED_LLM_DEFAULTS, **known})
    if not find(launch.script, "mindspeed_llm") and _try_export(known).answer != verdict.answer:
        return Verdict(None, "That depends on whether the program is MindSpeed-LLM's, whose checkout is not here.")
    if not verdict.answer:
        return verdict
    if known != args:
        unknown_flags = format_list(flag_of(name) for name in args if name not in known)
        return Verdict(None, f"It is not known what {unknown_flags} does to the model. Set-up will tell.")
    if launch.program not in _GPT_PROGRAMS:
        return Verdict(None, f"It is not known which model {launch.program} builds. Set-up will tell.")
    return verdict


def multimodal_model_exports(launch: Launch, args: Arguments, model_id: str) -> Verdict:
    """Tell whether a family has this model of MindSpeed-MM's. Its tensors follow from code, so they are not tried."""
    family = family_of_mm_model(model_id)
    if family is None and launch.program == "pretrain_transformers.py":
        return Verdict(None, "It exports with --like if its tensors have the names and shapes of those in that folder.")
    if family and read_settings(launch, str(args["mm_model"])).get("audio_encoder"):
        return Verdict(False, f"The model has an audio tower, which the nearest family lacks: {family.name}.")
    if family is None:
        return Verdict(False, f"{model_id} is no model of a known family ({family_names()}).")
    try:
        known_arguments.require_neutral(family.architecture, args, known_arguments.REACH_MULTIMODAL)
    except CheckpointError as error:
        return Verdict(False, error.summary)
    return Verdict(True)


def _is_too_large(args: Arguments) -> bool:
    layers = args["num_layers"] + args.get("mtp_num_layers", 0)
    return bool(layers > _MOST_LAYERS or layers * args.get("num_experts", 0) > _MOST_EXPERTS)


def _try_export(args: Arguments) -> Verdict:
    is_scaled_by_type = bool(args.get("rope_scaling_type"))
    # The job's saves record whether these reached the model, and export either way.
    args = {name: value for name, value in args.items() if name not in rope.MAY_BE_UNPASSED or is_scaled_by_type}
    obstacle = export_obstacle(gpt_shapes(args), argparse.Namespace(**args))
    return Verdict(False, obstacle.summary) if obstacle else Verdict(True)
