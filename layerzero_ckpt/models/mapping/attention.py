"""The window and the scale of attention that a run trained with. Neither leaves a trace in the tensors."""

from __future__ import annotations

from typing import NamedTuple

from layerzero_ckpt.messages import log
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.arguments import Arguments, is_from_training
from layerzero_ckpt.models.megatron.names import TE

WINDOW_SETTINGS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
WINDOW_PATTERN = "window_attn_skip_freq"  # the argument that exempts some layers
KERNEL_ARGUMENTS = ("use_flash_attn", "transformer_impl", "pre_tockens")  # they decide which flags the attention reads

_WINDOW_ARGUMENTS = ("window_size", "sliding_window", "pre_tockens")
_UNLIMITED_LOOKBACK = 65536  # MindSpeed's default for --pre-tockens; MindSpeed-LLM's is higher
BAND_MODE = 4  # the --sparse-mode in which the NPU's kernel applies --pre-tockens exactly


class Window(NamedTuple):
    """A sliding window of attention.

    Attributes:
        size: How many tokens a token attends to. It counts itself, as in transformers.
        argument: The argument that set the window.
    """

    size: int
    argument: str


def has_window(args: Arguments) -> bool:
    """Return whether a run limited how far back a token attends."""
    return _lookback(args) is not None


def window_of(run: Run) -> Window | None:
    """Return the run's sliding window, or None. Raises `Mismatch` for one that looks ahead or was applied inexactly."""
    args = run.args
    lookback = _lookback(args)
    if lookback is None:
        if args.get("sliding_window") and is_from_training(args):
            log.warning("--sliding-window acts only with --use-flash-attn and local layers, so the run had no window.")
        return None
    argument = next(name for name in _WINDOW_ARGUMENTS if args.get(name))
    looks_ahead = argument == "window_size" and args[argument][1] != 0
    is_inexact = argument == "pre_tockens" and args.get("sparse_mode") != BAND_MODE
    if looks_ahead or is_inexact:
        raise run.inexpressible(argument)
    return Window(lookback + 1, argument)


def windowed_layers(run: Run) -> list[bool]:
    """Tell, for each layer of a run with a window, whether the window applies to it."""
    pattern = run.args.get(WINDOW_PATTERN)
    if not pattern:
        return [True] * run.layers
    if isinstance(pattern, int):  # every so many layers, one attends to everything
        return [number % pattern != 0 for number in range(1, run.layers + 1)]
    return [bool(pattern[index]) for index in range(run.layers)]


def without_window(run: Run) -> Config:
    """Return the window settings of a family that has none. Raises `Mismatch` if the run had a window."""
    window = window_of(run)
    if window:
        raise run.inexpressible(window.argument)
    return {}


def require_usual_scale(run: Run, *, may_choose: bool = False) -> None:
    """Raise `Mismatch` unless the run divided the scores by the root of the head size, or of a number it may choose."""
    if not may_choose and run.args.get("query_pre_attn_scalar") not in (None, 0, run.head_size):
        raise run.inexpressible("query_pre_attn_scalar")
    # Megatron divides the scores by the layer's number and multiplies them again. That module only divides.
    if run.args.get("apply_query_key_layer_scaling") and uses_mindspeed_llm_flash(run.args):
        raise run.inexpressible("apply_query_key_layer_scaling")


def uses_mindspeed_llm_flash(args: Arguments) -> bool:
    """Return whether attention ran in MindSpeed-LLM's own module, which alone reads several flags."""
    is_local = args.get("transformer_impl") != TE
    return "sliding_window" in args and bool(args.get("use_flash_attn")) and is_local


def _lookback(args: Arguments) -> int | None:
    """Return how many earlier tokens a token attends to, or None for all."""
    if args.get("window_size"):
        left: int = args["window_size"][0]
        return left if left >= 0 else None
    if args.get("sliding_window") and uses_mindspeed_llm_flash(args):
        return int(args["sliding_window"])
    limit: int = args.get("pre_tockens") or _UNLIMITED_LOOKBACK
    is_limited = limit < min(args.get("seq_length") or 0, _UNLIMITED_LOOKBACK)
    return limit if is_limited and args.get("use_flash_attn") else None
