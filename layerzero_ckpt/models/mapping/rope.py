"""The rotary embedding: `rope_theta` and `rope_scaling` from a run's arguments, and the arguments from them."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.mapping.family import MegatronArguments
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.arguments import Arguments, is_from_training
from layerzero_ckpt.models.megatron.known_arguments import IGNORE_FLAG

ROPE_SETTINGS = ("rope_theta", "rope_scaling", "partial_rotary_factor")
PARTIAL_ARGUMENTS = ("rotary_percent", "partial_rotary_factor")
# The kinds of RoPE scaling that transformers works out from `max_position_embeddings`.
SCALED_BY_LENGTH = ("yarn", "dynamic", "longrope")
RECORD = "layerzero_rope"  # our saves add the live model's "frequencies" and "interpolation" to the arguments

_INTERPOLATION = "rotary_seq_len_interpolation_factor"
# Those that `rope_settings` and latent attention read beside --rope-scaling-type.
_SCALING_ARGUMENTS = f"""
    use_rope_scaling rope_scaling_factor {_INTERPOLATION} original_max_position_embeddings low_freq_factor
    high_freq_factor rope_scaling_original_max_position_embeddings beta_fast beta_slow rope_scaling_mscale
    rope_scaling_mscale_all_dim long_factor short_factor long_mscale short_mscale rotary_scaling_factor mscale
    mscale_all_dim
"""
SCALING_ARGUMENTS = tuple(_SCALING_ARGUMENTS.split())
# What Megatron's --use-rope-scaling always has.
_MEGATRON_SCALING = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_SERVERS_GAIN = "attn_factor"
_DEFAULT_BASE = 10000
_DEFAULT_FACTOR = 8.0
# Megatron's own script passes these flags on to the model only from some release. An argument that came with that
# release tells which side of it a run was on.
_PASSED_SINCE = {
    _INTERPOLATION: ("0.19", "mtp_detach_heads"),
    "rope_scaling_factor": ("0.20", "logit_dtype"),
}
MAY_BE_UNPASSED = tuple(_PASSED_SINCE)


class _Rope(NamedTuple):
    base: float
    scaling: Config | None


def with_rope_in_old_spelling(config: Config) -> dict[str, Any]:
    """Return a config with `rope_theta` and `rope_scaling` in place of `rope_parameters`.

    All versions of transformers read those.
    """
    converted = dict(config)
    newer = converted.pop("rope_parameters", None)
    parameters = dict(config.get("rope_scaling") or newer or {})  # in transformers, too, the older key wins
    converted["rope_theta"] = parameters.pop("rope_theta", config["rope_theta"])
    if "partial_rotary_factor" in parameters:
        converted["partial_rotary_factor"] = parameters.pop("partial_rotary_factor")
    oldest_spelling = parameters.pop("type", "default")
    kind = parameters.pop("rope_type", oldest_spelling)
    converted["rope_scaling"] = None if kind == "default" else {"rope_type": kind, **parameters}
    return converted


def rope_arguments(config: Config) -> MegatronArguments:
    """Return Megatron's arguments for the rotary embedding of a complete config."""
    base = config["rope_theta"]
    scaling = config["rope_scaling"] or {}
    is_megatrons_scaling = _MEGATRON_SCALING.items() <= scaling.items()
    values = {"rotary_base": int(base) if base == int(base) else base, "use_rope_scaling": is_megatrons_scaling}
    if is_megatrons_scaling:
        values["rope_scaling_factor"] = scaling["factor"]
    elif scaling.get("rope_type") == "linear":
        values[_INTERPOLATION] = scaling["factor"]
    elif scaling:
        return MegatronArguments(values, inexpressible=("rope_scaling",))
    return MegatronArguments(values)


def rope_settings(run: Run) -> Config:
    """Return the `rope_theta` and `rope_scaling` that a run trained with.

    Raises `Mismatch` if they cannot express it.
    """
    base, scaling = _base_and_scaling(run)
    interpolation = _interpolation(run.args)
    if interpolation and scaling:
        raise run.inexpressible(_INTERPOLATION)
    if interpolation:
        scaling = {"rope_type": "linear", "factor": float(interpolation)}
    return {"rope_theta": base, "rope_scaling": scaling}


def partial_rope_settings(run: Run) -> Config:
    """Return `rope_settings` for a family that may rotate only the first part of each head."""
    share = rotated_share(run.args)
    if share != 1 and run.args.get("rope_scaling_type") == "yarn":  # MindSpeed-LLM then rotates whole heads
        raise run.inexpressible("rope_scaling_type", *PARTIAL_ARGUMENTS)
    rotated = run._replace(head_size=int(run.head_size * share))
    return {**rope_settings(rotated), "partial_rotary_factor": share}


def rotated_share(args: Arguments) -> float:
    """Return the part of each head that a run rotates."""
    share: float = (args.get("partial_rotary_factor") or 1.0) * (args.get("rotary_percent") or 1.0)
    return share


def complete_scaling(config: Config) -> Config:
    """Return the `rope_scaling` of a complete config with transformers' defaults, as `rope_settings` spells it."""
    scaling = dict(config["rope_scaling"])
    if scaling.get("rope_type") != "yarn":
        return scaling
    scaling.pop(_SERVERS_GAIN, None)  # transformers does not read it
    if scaling.get("truncate"):
        del scaling["truncate"]
    factor = scaling["factor"]
    weight = scaling.pop("mscale", None)
    weight_of_all = scaling.pop("mscale_all_dim", None)
    gain = _yarn_gain(factor, 1)
    if weight and weight_of_all:
        gain = _yarn_gain(factor, weight) / _yarn_gain(factor, weight_of_all)
    defaults = {"beta_fast": 32.0, "beta_slow": 1.0, "attention_factor": gain}
    defaults["original_max_position_embeddings"] = config["max_position_embeddings"]
    return {**defaults, **{key: value for key, value in scaling.items() if value is not None}}


def with_yarn_for_servers(config: Config) -> dict[str, Any]:
    """Return a config whose YaRN vllm-ascend computes as transformers does.

    It does not read `attention_factor`, but multiplies YaRN's usual gain by a key of its own. And it does not round
    the ends of the ramp unless it is told to. Its latent attention follows DeepSeek's keys.
    """
    scaling = config.get("rope_scaling") or {}
    if scaling.get("rope_type") != "yarn" or "attention_factor" not in scaling:
        return dict(config)
    added: dict[str, object] = {"truncate": True}
    share = scaling["attention_factor"] / _yarn_gain(scaling["factor"], 1)
    if share != 1:
        added[_SERVERS_GAIN] = share
    return {**config, "rope_scaling": {**added, **scaling}}


def _base_and_scaling(run: Run) -> _Rope:
    args = run.args
    base = _base(run)
    if args.get("rope_scaling_type"):
        if args.get("use_rope_scaling"):
            raise run.inexpressible("rope_scaling_type", "use_rope_scaling")
        return _Rope(base, _mindspeed_scaling(run))
    if args.get(RECORD):
        return _as_recorded(run, base)
    if args.get("use_rope_scaling"):
        return _Rope(base, _megatron_scaling(_as_passed(args, "rope_scaling_factor", _DEFAULT_FACTOR)))
    return _Rope(base, None)


def _base(run: Run) -> float:
    """Return the base of the rotary embedding.

    MindSpeed-LLM's --dynamic-factor raises the base once, for the run's sequence length.
    """
    args = run.args
    base: float = args.get("rotary_base") or _DEFAULT_BASE
    factor = args.get("dynamic_factor") or 1
    if factor > 1 and args["seq_length"] > args["max_position_embeddings"]:
        stretch = factor * args["seq_length"] / args["max_position_embeddings"] - (factor - 1)
        exponent = run.head_size / (run.head_size - 2)
        base *= stretch**exponent
    return base


def _mindspeed_scaling(run: Run) -> Config:
    """Translate MindSpeed-LLM's --rope-scaling-type.

    MindSpeed alone has the flag too, but other rules and no `beta_fast`.
    """
    args = run.args
    kind = args["rope_scaling_type"] if "beta_fast" in args else None
    if kind == "llama3":
        return {
            "rope_type": "llama3",
            "factor": float(args["rope_scaling_factor"]),
            "low_freq_factor": float(args["low_freq_factor"]),
            "high_freq_factor": float(args["high_freq_factor"]),
            "original_max_position_embeddings": int(args["original_max_position_embeddings"]),
        }
    if kind == "yarn":
        original = args["rope_scaling_original_max_position_embeddings"]
        factor = args["max_position_embeddings"] / original  # --rope-scaling-factor serves only latent attention
        gain = _yarn_gain(factor, args["rope_scaling_mscale"]) / _yarn_gain(factor, args["rope_scaling_mscale_all_dim"])
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "beta_fast": float(args["beta_fast"]),
            "beta_slow": float(args["beta_slow"]),
            "attention_factor": gain,
        }
    raise run.inexpressible("rope_scaling_type")


def _yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _megatron_scaling(factor: float) -> Config:
    return {**_MEGATRON_SCALING, "factor": float(factor)}


def _interpolation(args: Arguments) -> float | None:
    if args.get(RECORD):
        recorded: float | None = args[RECORD]["interpolation"]
        return recorded
    return _as_passed(args, _INTERPOLATION, 0) or None


def _as_passed(args: Arguments, name: str, default: float) -> float:
    """Return the value that reached the model. Raises `Mismatch` where that depends on the run's script."""
    given: float = args.get(name) or default
    release, argument_of_release = _PASSED_SINCE[name]
    if given == default or argument_of_release in args or not is_from_training(args):
        return given
    raise Mismatch(
        f"The run had --{name.replace('_', '-')} {given}, but before Megatron {release} pretrain_gpt.py does not pass "
        "that to the model, and this checkpoint does not record whether its script did.",
        remedy=f"If the script was the stock one, pass {IGNORE_FLAG} {name}. Otherwise save the run once under the "
        "patches, which record the model's own frequencies.",
    )


def _as_recorded(run: Run, base: float) -> _Rope:
    """Choose the rotary settings that match the recorded frequencies.

    A script may or may not pass each flag to the model. The model's own frequencies tell which it did.
    """
    candidates = _candidates(run.args, base)
    recorded = run.args[RECORD]["frequencies"]
    for rope in candidates:
        if not are_close(recorded, _frequencies(rope, run.head_size)):
            continue
        if rope != candidates[0]:
            log.warning(
                "The run's script did not pass all its RoPE flags to the model. The export has what the model had: "
                "the base %s and %s.",
                rope.base,
                f"the scaling factor {rope.scaling['factor']:g}" if rope.scaling else "no scaling",
            )
        return rope
    raise Mismatch(
        "The model's RoPE frequencies are not those that the run's arguments describe, so its script must have set "
        "them.",
        remedy=f"Pass {IGNORE_FLAG} {RECORD} to export by the arguments, and then correct the RoPE settings in "
        "config.json.",
    )


def _candidates(args: Arguments, base: float) -> list[_Rope]:
    """List the rotary settings that the model may have had.

    The first is what it had if the script passed every flag.
    """
    scalings: list[Config | None] = [None]
    if args.get("use_rope_scaling"):
        given_factor = args.get("rope_scaling_factor") or _DEFAULT_FACTOR
        scalings = [_megatron_scaling(given_factor), _megatron_scaling(_DEFAULT_FACTOR), None]
    return [_Rope(*pair) for pair in itertools.product((base, _DEFAULT_BASE), scalings)]


def are_close(recorded: list[float], expected: list[float]) -> bool:
    """Tell whether two lists of frequencies are the same but for rounding."""
    if len(recorded) != len(expected):
        return False
    return all(math.isclose(one, other, rel_tol=1e-4) for one, other in zip(recorded, expected))


def _frequencies(rope: _Rope, head_size: int) -> list[float]:
    plain = [rope.base ** (-index / head_size) for index in range(0, head_size, 2)]
    if rope.scaling is None:
        return plain
    low = rope.scaling["low_freq_factor"]
    high = rope.scaling["high_freq_factor"]
    scaled = []
    for frequency in plain:
        # The scaling slows the waves that turn seldom within the original context, and keeps those that turn often.
        turns = rope.scaling["original_max_position_embeddings"] * frequency / (2 * math.pi)
        kept_share = min(max((turns - low) / (high - low), 0), 1)
        slowed_share = 1 - kept_share
        scaled.append(frequency * (kept_share + slowed_share / rope.scaling["factor"]))
    return scaled
