"""Compares the flags of a Megatron job with a base that no Megatron run has written."""

from __future__ import annotations

from typing import Any

from layerzero_ckpt.models.mapping import attention, rope
from layerzero_ckpt.models.mapping.language import LanguageFamily
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.settings import flags
from layerzero_ckpt.models.settings.changes import Change

_GATES = {"gelu": "geglu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_SHOWN_BY_TENSORS = ("attention_bias", "layer_types")
# What Megatron's converters leave in the arguments that they do not set.
_PARSER_DEFAULTS = {"norm_epsilon": 1e-5, "layernorm_epsilon": 1e-5, "rotary_base": 10000}
# By the argument, the key of config.json under which MindSpeed-LLM's converter records it.
_PLAIN_KEYS = {
    "num_attention_heads": "num_attention_heads",
    "norm_epsilon": "rms_norm_eps",
    "rotary_base": "rope_theta",
}


def changes_from_config(family: LanguageFamily, config: Config, job: Arguments) -> list[Change]:
    """List the flags by which a job would compute something else than the model with this complete config.json."""
    values, inexpressible = family.to_arguments(config)
    saved = dict(values)
    known: dict[flags.Aspect, object] = {}
    beyond_flags = []
    for key in inexpressible:
        if key == "rope_scaling":
            known[flags.ROPE_SCALING] = rope.complete_scaling(config)
        elif key == "use_sliding_window":
            saved |= _window_arguments(config)
        elif key == "hidden_act" and config[key] in _GATES:
            saved |= {"swiglu": False, "geglu": False, "gelu_tanh": False, _GATES[config[key]]: True}
        elif key not in _SHOWN_BY_TENSORS:
            beyond_flags.append(Change(key, config.get(key), "what no flag can set"))
    window = saved.get("window_size")
    if window and job.get("sliding_window") == window[0] + 1:
        saved["window_size"] = (window[0] + 1, 0)  # the recipes pass the config's number, which means one token more
    return [*flags.flag_changes(saved, job, known), *beyond_flags]


def changes_from_plain_values(saved: Arguments, job: Arguments) -> list[Change]:
    """Compare what MindSpeed-LLM's converter records of any model: the values of its config that are not nested."""
    return _changes_in({name: saved[key] for name, key in _PLAIN_KEYS.items() if saved.get(key)}, job)


def changes_from_converter(saved: Arguments, job: Arguments) -> list[Change]:
    """Compare the arguments that another converter has set. One that has its default value may never have been."""
    names = ("num_attention_heads", *_PARSER_DEFAULTS)
    recorded = {name: saved[name] for name in names if saved.get(name) and saved[name] != _PARSER_DEFAULTS.get(name)}
    return _changes_in(recorded, job)


def _changes_in(recorded: Arguments, job: Arguments) -> list[Change]:
    changes = []
    for aspect in (flags.HEADS, flags.EPSILON, flags.ROPE_BASE):
        name = next((name for name in aspect.arguments if name in recorded), None)
        if name:
            changes += flags.aspect_changes(aspect, recorded, job, known=recorded[name])
    return changes


def _window_arguments(config: Config) -> dict[str, Any]:
    """Return the arguments for a window that Qwen's configs set layer by layer."""
    layers = range(config["num_hidden_layers"])
    if config.get("layer_types"):
        pattern = [kind == "sliding_attention" for kind in config["layer_types"]]
    else:
        pattern = [layer >= config.get("max_window_layers", 0) for layer in layers]
    if not config.get("sliding_window") or not any(pattern):
        return {}
    return {"window_size": (config["sliding_window"] - 1, 0), attention.WINDOW_PATTERN: pattern}
