"""What each of Megatron's arguments means for an export to transformers.

An argument is mapped to a setting, must have a neutral value, or is harmless. Any other stops the export. The harmless
ones are listed in harmless_arguments.txt. A load compares a job with a checkpoint by the same lists.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from importlib import resources
from typing import Any

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models.megatron.arguments import Arguments

IGNORE_FLAG = "--ignore-argument"

# The modules of models/mapping turn these into settings, or refuse the values that they cannot.
_MAPPED = """
    num_layers noop_layers hidden_size ffn_hidden_size num_attention_heads group_query_attention num_query_groups
    kv_channels max_position_embeddings seq_length normalization norm_epsilon layernorm_epsilon position_embedding_type
    untie_embeddings_and_output_weights swiglu geglu gelu_tanh bias_gelu_fusion use_te_activation_func
    window_size window_attn_skip_freq sliding_window pre_tockens sparse_mode use_flash_attn
    query_pre_attn_scalar apply_query_key_layer_scaling
    rotary_base rotary_seq_len_interpolation_factor use_rope_scaling rope_scaling_factor rope_scaling_type
    original_max_position_embeddings low_freq_factor high_freq_factor rope_scaling_original_max_position_embeddings
    beta_fast beta_slow rope_scaling_mscale rope_scaling_mscale_all_dim dynamic_factor
"""
MAPPED = frozenset(_MAPPED.split())

# These change what the model computes, in a way that most families lack. For those, they must be off.
_SWITCHES = """
    apply_layernorm_1p layernorm_zero_centered_gamma add_rmsnorm_offset apply_residual_connection_post_layernorm
    post_norm no_post_layer_norm embed_layernorm qk_l2_norm input_embeds_norm
    squared_relu quick_geglu activation_func_clamp_value activation_func_tanh_clamp_scale glu_linear_offset
    activation_func_tanh_clamp_scale_linear swiglu_limit fc_type moe_mlp_glu_interleave_size
    rotary_interleaved use_glm_rope no_rope_freq mrope_section alibi_fusion_attn_type
    softmax_scale attn_logit_softcapping output_logit_softcapping attention_output_gate next_tockens
    interleave_sliding_window share_kvstates no_enable_linear_qkv use_moba_attn use_sparse_flash_attn enable_dsa_indexer
    kv_compress experimental_attention_variant full_attention_interval
    multi_latent_attention multi_head_latent_attention num_experts mtp_num_layers
    scale_emb scale_depth dim_model_base use_mup enable_mhc enable_mhc_connections wide_residual_num_streams
    is_hybrid_model hybrid_override_pattern hybrid_layer_pattern retro_add_retriever
    heterogeneous_layers_config_path heterogeneous_layers_config_encoded_json yaml_cfg
    tp_2d use_nd_matmul qat_scheme
"""


def layer_spec(model: str) -> list[str]:
    """Return the value of --spec for one of MindSpeed-LLM's own layers, such as that of `qwen3`."""
    return [f"mindspeed_llm.tasks.models.spec.{model}_spec", "layer_spec"]


def has_spec(args: Arguments, model: str) -> bool:
    """Tell whether a run has that --spec."""
    spec = layer_spec(model)
    return args.get("spec") in (spec, tuple(spec))


# These build Megatron's ordinary layer, but for what shows in its tensors.
_ORDINARY_SPECS = [layer_spec(model) for model in ("qwen3", "qwen3_next", "bailing", "deepseek", "gemma2")]
# The values at which each leaves the model as it is, besides being off.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(_SWITCHES.split(), ()),
    "rotary_percent": (1,),
    "partial_rotary_factor": (1, 0),  # MindSpeed-LLM's default is 0.0, which it takes for off
    "embedding_multiplier_scale": (1,),
    "output_multiplier_scale": (1,),
    "mup_embedding_mult": (1,),
    "mup_output_mult": (1,),
    "cla_share_factor": (1,),
    "softmax_type": ("vanilla",),
    "rope_type": ("rope",),
    "spec": (*_ORDINARY_SPECS, *map(tuple, _ORDINARY_SPECS), ["local"]),
}
# These are harmless without experts, or without latent attention. With them, they must be off.
ROUTER_SWITCHES = (
    "fix_router",
    "moe_apply_probs_on_input",
    "moe_latent_size",
    "moe_num_hash_layers",
    "moe_router_force_biased",
    "moe_router_force_load_balancing",
    "moe_shared_expert_glu_interleave_size",
    "moe_shortcut_connection",
    "moe_use_norm_before_up_proj",
    "moe_use_sinkhorn",
    "n_hash_layers",
    "num_zero_experts",
)
LATENT_SWITCHES = ("attention_latent_norm_epsilon", "enable_mla_scale_kv_lora", "enable_mla_scale_q_lora")
# The settings of a feature, by the argument that switches it on or by the kind of positions. No shape shows them.
_FEATURE_SETTINGS = {
    "enable_dsa_indexer": """
        index_topk index_topk_freq index_topk_pattern index_skip_topk_offset apply_rope_no_in_complex
    """,
    "experimental_attention_variant": """
        dsa_indexer_topk dsa_indexer_topk_freq dsa_indexer_skip_topk_offset dsa_indexer_k_norm_epsilon
        dsa_indexer_rope_interleaved dsa_indexer_rotate_activation dsa_indexer_scoring_relu
        csa_compress_ratios csa_compress_rotary_base csa_window_size csa_dense_mode linear_num_key_heads
    """,
    "full_attention_interval": "linear_num_key_heads",
    "kv_compress": "compress_ratios rope_theta compress_rope_theta original_seq_len rope_factor sliding_window_size",
    "enable_mhc": "hc_eps hc_sinkhorn_iters",
    "enable_mhc_connections": "mhc_norm_eps_inside_sqrt mhc_sinkhorn_iterations",
    "use_moba_attn": "moba_chunk_size moba_topk",
    "use_mup": "mup_attn_scale_power mup_base_head_dim mup_base_hidden_size",
    "alibi": "alibi_diagonal_opposite fill_neg_inf square_alibi_mask",
    "relative": "relative_attention_max_distance",
    "yarn": """
        yarn_beta_fast yarn_beta_slow yarn_correction_range_round_to_int yarn_original_max_position_embeddings
        yarn_scaling_factor
    """,
}
FEATURE_SETTINGS = {feature: tuple(names.split()) for feature, names in _FEATURE_SETTINGS.items()}
FEATURE_SWITCHES = {"num_experts": ROUTER_SWITCHES, "multi_latent_attention": LATENT_SWITCHES}
# The keys of `NEUTRAL` in which a job may differ from the checkpoint that it loads.
_NOT_COMPARED = {
    "the tensors show it": """
        num_experts mtp_num_layers multi_latent_attention multi_head_latent_attention no_enable_linear_qkv fc_type
        full_attention_interval is_hybrid_model hybrid_override_pattern hybrid_layer_pattern spec
    """,
    "it is a layout, a kernel or a file": """
        tp_2d use_nd_matmul use_sparse_flash_attn alibi_fusion_attn_type yaml_cfg heterogeneous_layers_config_path
    """,
    "a new run may begin to quantise its base": "qat_scheme",
    "MindSpeed-LLM does not apply it in training": "attn_logit_softcapping",
}
NOT_COMPARED = frozenset(" ".join(_NOT_COMPARED.values()).split())
# MindSpeed-MM takes a model's settings from its own file. Of the arguments above, only this one reaches the model.
REACH_MULTIMODAL = ("qat_scheme",)


def _read_harmless() -> frozenset[str]:
    text = resources.files(__package__).joinpath("harmless_arguments.txt").read_text()
    lines = [line for line in text.splitlines() if not line.startswith("#")]
    of_features = [name for names in FEATURE_SETTINGS.values() for name in names]
    return frozenset([*" ".join(lines).split(), *of_features])


HARMLESS = _read_harmless()


def is_known(name: str) -> bool:
    """Return whether an argument is on one of the three lists, or is one that our own saves add."""
    return name in MAPPED or name in NEUTRAL or name in HARMLESS or name.startswith("layerzero_")


def without_ignored(args: Arguments, ignored: Collection[str]) -> dict[str, Any]:
    """Return the arguments as if those that the user passes over had been left off. Warns of each."""
    passed_over = [f"{name}={args[name]!r}" for name in ignored if name in args]
    if passed_over:
        log.warning("The export passes over %s, so it may not compute what was trained.", format_list(passed_over, 64))
    return {name: value for name, value in args.items() if name not in ignored}


def require_known(args: Arguments, unrecorded: Iterable[str]) -> None:
    """Check that no argument with an unknown effect was given.

    Args:
        args: A training run's arguments.
        unrecorded: The arguments whose values were objects, which a save leaves out.

    Raises:
        Mismatch: There is such an argument.
    """
    unknown = {}
    for name, value in args.items():
        if _is_on(value) and not is_known(name):
            unknown[name] = f"{name}={value!r}"
    for name in unrecorded:
        if name in NEUTRAL or not is_known(name):
            unknown[name] = name
    if unknown:
        raise Mismatch(
            f"The run had {format_list(unknown.values(), 64)}, "
            "and layerzero-ckpt does not know what that does to the model.",
            remedy=f"If it changes nothing that the model computes, pass {IGNORE_FLAG} {','.join(unknown)}.",
        )


def require_neutral(architecture: str, args: Arguments, names: Iterable[str]) -> None:
    """Check that some arguments leave the model as it is.

    Args:
        architecture: The class that the export is for.
        args: The run's arguments.
        names: The keys of `NEUTRAL` to check.

    Raises:
        Mismatch: One of them has another value.
    """
    active = [name for name in names if not is_neutral(name, args.get(name))]
    if active:
        raise inexpressible(architecture, args, *active)


def require_off(architecture: str, args: Arguments, names: Iterable[str]) -> None:
    """Raise `Mismatch` if one of these switches is on."""
    active = [name for name in names if _is_on(args.get(name))]
    if active:
        raise inexpressible(architecture, args, *active)


def inexpressible(architecture: str, args: Arguments, *names: str) -> Mismatch:
    """Return the error for arguments whose values the class `architecture` has no setting for."""
    values = format_list((f"{name}={args.get(name)!r}" for name in names), 64)
    return Mismatch(
        f"The model has {values}, which {architecture} cannot express.",
        remedy=f"Choose another target, such as --to megatron, or pass {IGNORE_FLAG} {','.join(names)} to export a "
        "model that computes something else.",
    )


def is_neutral(name: str, value: object) -> bool:
    """Tell whether a key of `NEUTRAL` leaves the model as it is. For a factor, zero is a setting like any other."""
    neutral = NEUTRAL[name]
    if value in neutral:
        return True
    is_zero_factor = type(value) is float and value == 0 and 1 in neutral
    return not _is_on(value) and not is_zero_factor


def _is_on(value: object) -> bool:
    """Return whether a flag was given. None, False, zero and empty values are how parsers say that it was not."""
    if value is None or isinstance(value, bool | int | float | str | list | tuple | set | dict):
        return bool(value)
    return True
