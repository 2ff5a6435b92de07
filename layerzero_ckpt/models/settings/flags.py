"""Compares the flags of a Megatron job with those that describe a checkpoint.

Several spellings make one model, and MindSpeed has flags that act only beside others. So the flags are compared
by what an export makes of them, and one by one only where it can make nothing of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.mapping import attention, latent, rope, routing
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron import known_arguments
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.settings.changes import Change, is_same_value

SCALING = "rope_scaling_type"
_ORIGINAL = "rope_scaling_original_max_position_embeddings"
_LENGTH = "max_position_embeddings"
_WITHOUT_ROPE = ("learned_absolute", "alibi", "relative", "none")
_UNDECIDED = object()


class Aspect(NamedTuple):
    """One property of a model, and the arguments that decide it.

    Attributes:
        arguments: The first names a change that no single one of them explains.
        derive: Gives the property. Raises `Mismatch` or `KeyError` if an export could not tell it.
        indirect: Further arguments that it may depend on, and that are no change by themselves.
    """

    arguments: tuple[str, ...]
    derive: Callable[[Arguments], object]
    indirect: tuple[str, ...] = ()


def _run(args: Arguments) -> Run:
    head_size = args.get("kv_channels") or args["hidden_size"] // args["num_attention_heads"]
    return Run(args, args["num_layers"], head_size, "The checkpoint", {})


def _rope(args: Arguments) -> Config:
    if args.get("position_embedding_type") == "deepseek4":  # it reads none of the usual flags but these two
        ramp = {name: args[name] for name in ("beta_fast", "beta_slow")} if args["original_seq_len"] else None
        return {"rope_theta": None, "rope_scaling": ramp}
    if args.get("position_embedding_type") in _WITHOUT_ROPE and not args.get("multi_latent_attention"):
        return {"rope_theta": None, "rope_scaling": None}
    settings = latent.rotary_settings if args.get("multi_latent_attention") else rope.partial_rope_settings
    try:
        return settings(_run(args))
    except Mismatch:  # the script has frequencies of its own, which `_frequency_changes` compares
        return settings(_run({**args, rope.RECORD: None}))


def _rope_base(args: Arguments) -> object:
    if args.get(SCALING):  # under these, the export takes the flags' word too
        args = {**args, SCALING: None, rope.RECORD: None, "use_rope_scaling": False}
    return _rope(args)["rope_theta"]


def _rope_scaling(args: Arguments) -> object:
    scaling = _rope(args)["rope_scaling"]
    return scaling and {key: value for key, value in scaling.items() if key != "type"}


def _window(args: Arguments) -> object:
    if args.get("position_embedding_type") == "alibi":  # MindSpeed-LLM then writes each batch's length there
        args = {**args, "pre_tockens": None}
    run = _run({**args, "sparse_mode": attention.BAND_MODE})  # MindSpeed changes that one as it runs
    window = attention.window_of(run)
    if window is None or window.size >= (args.get("seq_length") or window.size + 1):
        return None
    full_layers = [layer for layer, is_windowed in enumerate(attention.windowed_layers(run)) if not is_windowed]
    return {"tokens": window.size, "layers without it": full_layers}


def _routing(args: Arguments) -> object:
    return routing.as_trained(_run(args))._asdict() if args.get("num_experts") else None


def _activation(args: Arguments) -> object:
    return next((name for name in ("gelu_tanh", "geglu", "swiglu") if args.get(name)), "gelu")


def _own_scale(args: Arguments) -> object:
    scalar = args.get("query_pre_attn_scalar")
    return scalar if scalar and scalar != _run(args).head_size else None


def _divides_by_layer(args: Arguments) -> object:
    return bool(args.get("apply_query_key_layer_scaling")) and attention.uses_mindspeed_llm_flash(args)


def _any_of(*names: str) -> Aspect:
    """Return the aspect of one setting that releases or trainers store under several names, the newest last."""

    def newest_value(args: Arguments) -> object:
        for name in reversed(names):
            if args.get(name):
                return args[name]
        return None

    return Aspect(names, newest_value)


HEADS = _any_of("num_attention_heads")
EPSILON = _any_of("norm_epsilon", "layernorm_epsilon")
ROPE_BASE = Aspect(("rotary_base", "dynamic_factor"), _rope_base, ("seq_length", _LENGTH))
ROPE_SCALING = Aspect((SCALING, *rope.SCALING_ARGUMENTS), _rope_scaling, (_LENGTH,))
WINDOW = Aspect(("window_size", "sliding_window", attention.WINDOW_PATTERN), _window, attention.KERNEL_ARGUMENTS)
_ASPECTS = (
    HEADS,
    EPSILON,
    _any_of("normalization"),
    _any_of("position_embedding_type"),
    _any_of("apply_layernorm_1p", "layernorm_zero_centered_gamma"),
    Aspect(("swiglu", "geglu", "gelu_tanh"), _activation),
    Aspect(("query_pre_attn_scalar",), _own_scale),
    Aspect(("apply_query_key_layer_scaling",), _divides_by_layer, attention.KERNEL_ARGUMENTS),
    Aspect(rope.PARTIAL_ARGUMENTS, rope.rotated_share),
    ROPE_BASE,
    ROPE_SCALING,
    WINDOW,
    Aspect(routing.ARGUMENTS, _routing),
)
_IN_ASPECTS = frozenset(name for aspect in _ASPECTS for name in aspect.arguments)


def flag_changes(saved: Arguments, job: Arguments, known: Mapping[Aspect, object] | None = None) -> list[Change]:
    """List the flags by which a job would compute something else than a checkpoint.

    Args:
        saved: Arguments that describe the checkpoint's model in full. A switch that they lack is off.
        job: The job's arguments.
        known: The checkpoint's value of those aspects that `saved` cannot express.
    """
    saved = {SCALING: None, **saved}
    changes = []
    for aspect in _ASPECTS:
        changes += aspect_changes(aspect, saved, job, (known or {}).get(aspect, _UNDECIDED))
    if not changes:
        changes += _frequency_changes(saved, job)
    return [*changes, *_switch_changes(saved, job), *_feature_changes(saved, job)]


def aspect_changes(aspect: Aspect, saved: Arguments, job: Arguments, known: object = _UNDECIDED) -> list[Change]:
    """List the flags by which a job differs from a checkpoint in one aspect."""
    if aspect is WINDOW:  # a window counts only if this job's sequences exceed it
        saved = {**saved, "seq_length": job.get("seq_length"), "num_layers": job.get("num_layers")}
    then = _derived(aspect, saved) if known is _UNDECIDED else known
    now = _derived(aspect, job)
    if then is _UNDECIDED or now is _UNDECIDED:
        return [_change(name, saved, job) for name in _differing(aspect.arguments, saved, job)]
    if not _distance(then, now):
        return []
    by_flags = {**job, rope.RECORD: None}
    distance = _distance(then, _derived(aspect, by_flags))
    changes = []
    for name in _differing((*aspect.arguments, *aspect.indirect), saved, job):
        corrected = _derived(aspect, {**by_flags, name: saved[name]})
        if corrected is not _UNDECIDED and _distance(then, corrected) < distance:
            changes.append(_change(name, saved, job))
    name = next((name for name in aspect.arguments if name in job), aspect.arguments[0])
    note = "" if distance else "The job's script does not pass its flags for that on to the model"
    return changes or [Change(flag_name(name), then, now, note)]


def flag_name(argument: str) -> str:
    """Return the flag that sets an argument."""
    renamed = {"layernorm_epsilon": "norm_epsilon", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}
    return "--" + renamed.get(argument, argument).replace("_", "-")


def _derived(aspect: Aspect, args: Arguments) -> object:
    try:
        return aspect.derive(args)
    except (Mismatch, LookupError, TypeError, ArithmeticError):  # an argument may be missing, or None
        return _UNDECIDED


def _distance(one: object, other: object) -> int:
    """Count the parts in which two values of an aspect differ."""
    if isinstance(one, Mapping) or isinstance(other, Mapping):
        first = one if isinstance(one, Mapping) else {}
        second = other if isinstance(other, Mapping) else {}
        return sum(not is_same_value(first.get(key), second.get(key)) for key in {*first, *second})
    return int(not is_same_value(one, other))


def _differing(names: tuple[str, ...], saved: Arguments, job: Arguments) -> list[str]:
    """List those of these arguments that the checkpoint records, and that have another value in the job."""
    differing = [name for name in names if name in saved and not is_same_value(saved[name], job.get(name))]
    if saved.get(SCALING) == "longrope" and saved.get(_ORIGINAL) == saved.get(_LENGTH):
        differing = [name for name in differing if name != _ORIGINAL]  # MindSpeed-LLM overwrites it in an evaluation
    return [name for name in differing if name in job or name == SCALING]


def _change(name: str, saved: Arguments, job: Arguments) -> Change:
    return Change(flag_name(name), saved.get(name), job.get(name))


def _frequency_changes(saved: Arguments, job: Arguments) -> Iterator[Change]:
    """Compare the two models' own RoPE frequencies, which a script may have set without any flag."""
    if saved.get(SCALING) == "longrope":  # MindSpeed-LLM overwrites them in its first forward pass
        return
    then = saved.get(rope.RECORD)
    now = job.get(rope.RECORD)
    if not then or not now or len(then["frequencies"]) != len(now["frequencies"]):
        return
    for one, other in zip(then["frequencies"], now["frequencies"]):
        if not rope.are_close([one], [other]):
            yield Change("rope-frequencies", one, other)
            return


def _switch_changes(saved: Arguments, job: Arguments) -> Iterator[Change]:
    for name in known_arguments.NEUTRAL:
        if name in _IN_ASPECTS or name in known_arguments.NOT_COMPARED:
            continue
        values = (saved.get(name), job.get(name))
        if not all(known_arguments.is_neutral(name, value) for value in values) and not is_same_value(*values):
            yield _change(name, saved, job)


def _feature_changes(saved: Arguments, job: Arguments) -> Iterator[Change]:
    for feature, names in known_arguments.FEATURE_SETTINGS.items():
        if all(args.get(feature) or args.get("position_embedding_type") == feature for args in (saved, job)):
            for name in _differing(names, saved, job):
                yield _change(name, saved, job)
    for feature, switches in known_arguments.FEATURE_SWITCHES.items():
        for name in switches if saved.get(feature) and job.get(feature) else ():
            if (saved.get(name) or None) != (job.get(name) or None):
                yield _change(name, saved, job)
