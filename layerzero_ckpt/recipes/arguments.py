"""From a launch's flags to the `args` that its program would make of them, as far as our checks read those."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.known_arguments import is_known
from layerzero_ckpt.recipes.limits import Unreadable, unknown_line

# The defaults that differ from "off".
MEGATRON_DEFAULTS = {
    "add_bias_linear": True,
    "moe_router_score_function": "softmax",
    "norm_epsilon": 1e-5,
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
    "swiglu": False,
    "transformer_impl": "transformer_engine",
    "untie_embeddings_and_output_weights": False,
}
MINDSPEED_LLM_DEFAULTS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "enable_mla_absorb": False,
    "lora_alpha": 32,
    "rope_scaling_factor": 8.0,
    "rope_scaling_mscale": 1.0,
    "rope_scaling_mscale_all_dim": 0.0,
    "sliding_window": None,
}
# Flags whose argument has another name. Most that switch something off are `--no-<argument>`, and are not listed.
SWITCHES_OFF = {
    "--disable-bias-linear": "add_bias_linear",
    "--no-initialization": "perform_initialization",
    "--no-overlap-p2p-communication": "overlap_p2p_comm",
    "--no-position-embedding": "add_position_embedding",
    "--no-rope-fusion": "apply_rope_fusion",
}
RENAMED = {
    "--cp-attention-mask-type": "deprecated_cp_attention_mask_type",
    "--fp8-format": "fp8",
    "--moe-intermediate-size": "deprecated_moe_intermediate_size",
    "--use-mcore-models": "deprecated_use_mcore_models",
}
# These always take a value, and no verdict depends on which.
ANY_VALUE = re.compile(
    r"--(save|load|lr|seed|mm-data|mm-tool|pretrained-checkpoint|wandb-.+"
    r"|.+-(dir|iters|interval|batch-size|parallel-size)|(data|data-cache|tokenizer-name-or)-path)"
)

_PATHS = ("save", "load", "pretrained_checkpoint", "mm_model")
_FLAG = re.compile(r"--[A-Za-z0-9][\w-]*")


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    """Return the arguments that these words give, with Megatron's defaults. Of a repeated flag, the last counts.

    Raises:
        Unreadable: A word that only a run can tell may be a flag, or a value that matters.
    """
    args: dict[str, Any] = dict(MEGATRON_DEFAULTS)
    for flag, values in _values_by_flag(words):
        name = RENAMED.get(flag) or flag.removeprefix("--").replace("-", "_")
        positive = name.removeprefix("no_")
        if flag in SWITCHES_OFF:
            args[SWITCHES_OFF[flag]] = False
        elif not values and not is_known(name) and is_known(positive):
            args[positive] = False
        elif name in _PATHS:  # the shipped recipes have several words there, to be replaced
            args[name] = " ".join(values) or "unset"
        elif len(values) > 1:
            args[name] = [_typed(value) for value in values]
        else:
            args[name] = _typed(values[0]) if values else True
    if args.get("use_rotary_position_embeddings"):
        args["position_embedding_type"] = "rope"
    return args


def is_on_mindspore(args: Arguments) -> bool:
    """Return whether the program runs with MindSpore in the place of torch."""
    return args.get("ai_framework") == "mindspore"


def _values_by_flag(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    flags: list[tuple[str, list[str]]] = [("", [])]  # the first collects the words before any flag
    for word in words:
        name, equals, value = word.partition("=")
        if _FLAG.fullmatch(name):
            flags.append((name, []))
            if not equals:
                continue
            word = value
        flag, values = flags[-1]
        line = unknown_line(word)
        if line and (values or not ANY_VALUE.fullmatch(flag)):
            raise Unreadable(f"what follows {flag or 'the program'} depends on what line {line} gives when it is run")
        if word.startswith("--"):
            raise Unreadable(f"{word!r} is not the name of a flag")
        values.append(word)
    return flags[1:]


def _typed(text: str) -> object:
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text
