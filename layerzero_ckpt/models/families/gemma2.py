"""Gemma 2: norms on both sides of each block, scaled embeddings, capped logits, and a window in every second layer."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.messages import log
from layerzero_ckpt.models.families import llama
from layerzero_ckpt.models.mapping import attention
from layerzero_ckpt.models.mapping.family import Detection, MegatronArguments
from layerzero_ckpt.models.mapping.language import LAYER, TIED
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Rule
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.arguments import Arguments, is_from_training

_PRE_MLP_NORM = LAYER + "pre_mlp_layernorm"
_AS_IN_LLAMA = llama.rules(qkv_bias="attention_bias", proj_bias="attention_bias", mlp_bias=False)
_WINDOW = "interleave_sliding_window"
# By the setting, the argument.
_NUMBERS = {
    "query_pre_attn_scalar": "query_pre_attn_scalar",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "output_logit_softcapping",
    "sliding_window": _WINDOW,
}


def _further_arguments(config: Config) -> MegatronArguments:
    values, inexpressible = llama.FAMILY.further_arguments({**config, "hidden_act": "silu"})
    values |= {argument: config[key] for key, argument in _NUMBERS.items()}
    if config["hidden_activation"] not in (None, "gelu_pytorch_tanh"):
        inexpressible += ("hidden_activation",)
    return MegatronArguments({**values, "swiglu": False, "gelu_tanh": True}, inexpressible)


def _was_masked(args: Arguments) -> bool:
    """Return whether the layers were given a mask, into which they put their window.

    Otherwise the kernel makes its own.
    """
    is_tuning = args.get("stage") and not args.get("reset_attention_mask")
    return bool(is_tuning or args.get("create_attention_mask_in_dataloader") or not is_from_training(args))


def _window_settings(run: Run) -> Config:
    attention.without_window(run)  # of the usual kinds
    size = run.args.get(_WINDOW)
    if size and not _was_masked(run.args) and run.args["seq_length"] > size:
        log.warning("--interleave-sliding-window acts only on a mask that the data brings, so the run had no window.")
        size = None
    kinds = ("sliding_attention" if size else "full_attention", "full_attention")
    return {"sliding_window": size or 4096, "layer_types": [kinds[layer % 2] for layer in range(run.layers)]}


def _further_settings(run: Run) -> Config:
    args = run.args
    settings = dict(llama.FAMILY.further_settings(run))
    # In training, MindSpeed-LLM caps no scores, and only its own attention reads the scalar.
    was_trained = is_from_training(args)
    has_scalar = attention.uses_mindspeed_llm_flash(args) or not was_trained
    return {
        **settings,
        "hidden_activation": settings["hidden_act"],
        "query_pre_attn_scalar": (has_scalar and args.get("query_pre_attn_scalar")) or run.head_size,
        "attn_logit_softcapping": None if was_trained else args.get("attn_logit_softcapping"),
        "final_logit_softcapping": args.get("output_logit_softcapping"),
    }


FAMILY = dataclasses.replace(
    llama.FAMILY,
    name="gemma2",
    architecture="Gemma2ForCausalLM",
    detection=Detection(has=(LAYER + "post_mlp_layernorm.weight",)),
    rules=(
        *(rule for rule in _AS_IN_LLAMA if rule.megatron != _PRE_MLP_NORM),
        Rule(LAYER + "post_attn_norm", llama.HF_LAYER + "post_attention_layernorm"),
        Rule(_PRE_MLP_NORM, llama.HF_LAYER + "pre_feedforward_layernorm"),
        Rule(LAYER + "post_mlp_layernorm", llama.HF_LAYER + "post_feedforward_layernorm"),
    ),
    defaults={
        **{key: value for key, value in llama.FAMILY.defaults.items() if key != "hidden_act"},
        TIED: True,
        "max_position_embeddings": 8192,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "sliding_window": 4096,
    },
    fixed_arguments={
        **llama.FAMILY.fixed_arguments,
        "add_rmsnorm_offset": True,
        "post_norm": True,
        "input_embeds_norm": True,
    },
    further_arguments=_further_arguments,
    further_settings=_further_settings,
    window_settings=_window_settings,
    own_arguments=tuple(_NUMBERS.values()),
    behaviour_keys=(*llama.FAMILY.behaviour_keys, *_NUMBERS, "hidden_activation"),
)
