"""A model of a known family as Hugging Face's config and tensors.

Three things may describe it. The run's arguments say what was trained, and win. A checkpoint that was converted from a
Hugging Face folder carries that folder's config, which then says so. The folder of --like gives the rest.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from layerzero_ckpt.errors import Mismatch, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.export_plan import ExportOptions, top_modules
from layerzero_ckpt.formats.hf.by_class import has_model_code
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models.families.registry import describe_nearest, detect_family, family_names, family_of
from layerzero_ckpt.models.mapping import latent, vision
from layerzero_ckpt.models.mapping.diffusion import DiffusionFamily
from layerzero_ckpt.models.mapping.family import Family, Model, Tensors
from layerzero_ckpt.models.mapping.language import LanguageFamily
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rope import SCALED_BY_LENGTH, with_yarn_for_servers
from layerzero_ckpt.models.mapping.vision import VisionLanguageFamily
from layerzero_ckpt.models.megatron import known_arguments, pipeline, ties
from layerzero_ckpt.models.megatron.arguments import (
    Arguments,
    is_from_mindspeed_llm_converter,
    is_from_training,
    is_multimodal,
)
from layerzero_ckpt.models.megatron.names import EMBEDDING, plain_name
from layerzero_ckpt.models.megatron.vocabulary import is_vocabulary, tokenizer_size
from layerzero_ckpt.models.settings import multimodal
from layerzero_ckpt.models.settings.changes import is_same_value
from layerzero_ckpt.models.wrapper_names import is_adapter

_STALE_SETTINGS = ("_name_or_path", "transformers_version")
# By a part of its tensors' names, a feature that is refused in plain words if the family has no rule for it.
_FEATURES = {
    ".mlp.experts.": "a mixture of experts",
    ".linear_kv_up_proj.": "latent attention",
}


class _Source(NamedTuple):
    """A model that is to be exported.

    Attributes:
        tensors: Its tensors, as Megatron's local layers have them.
        args: The checkpoint's arguments, without those that the user passes over.
        base: The complete config to start from. Empty if there is none.
    """

    checkpoint: Checkpoint
    tensors: Tensors
    args: Arguments
    base: Config


def carried_config(checkpoint: Checkpoint) -> Config:
    """Return the config.json of the folder that the source was converted from, or an empty one."""
    text = checkpoint.training_state("hf_config").hf_config
    with treat_as_corrupt(checkpoint.location):
        return dict(json.loads(text)) if text else {}


def translate(
    checkpoint: Checkpoint, options: ExportOptions, tensors: Tensors, base: Config, *, has_folder: bool
) -> Model:
    """Turn a model into its Hugging Face form.

    Args:
        checkpoint: The source.
        options: The conversion's options.
        tensors: The source's tensors that are to be exported.
        base: The config to start from, as stored. May be empty.
        has_folder: Whether the files beside `base` go along.

    Returns:
        The content of config.json, and the tensors under their Hugging Face names.

    Raises:
        Mismatch: The model is of no family, or has something that its family cannot express.
    """
    adapters = [name for name in tensors if is_adapter(name)]
    if adapters:
        raise Mismatch(
            f"{checkpoint.location} has LoRA adapters that are not merged ({format_list(adapters, 1)}). That takes "
            "their base, and the --lora-alpha of a run of MindSpeed-LLM or MindSpeed-MM.",
            remedy="Name the base with --base, and leave out --allow-partial.",
        )
    args = _checked_arguments(checkpoint, options)
    tensors = _in_plain_form(tensors, args.get("num_attention_heads") or base.get("num_attention_heads") or 1)
    named_family = family_of(base)
    detected_family = detect_family(tensors, args)
    family = named_family.or_variant(detected_family) if named_family else detected_family
    if family is None:
        nearest = describe_nearest(tensors) or f"It is like none of them: {family_names()}."
        raise Mismatch(
            f"{checkpoint.location} is no model of a known family. {nearest}",
            remedy=f"Its names start with {format_list(top_modules(tensors))}: remove a wrapper's prefix with "
            "--prefix, or name the model's folder with --like.",
        )
    if named_family:
        base = {key: value for key, value in family.complete(base).items() if key not in _STALE_SETTINGS}
    uncovered = [name for name in tensors if family.rule_for(name) is None]
    if detected_family is None and len(uncovered) > len(tensors) / 2:  # trained under its Hugging Face names
        base, tensors = family.to_megatron(base, tensors)
        args = {}

    source = _Source(checkpoint, tensors, args, base)
    try:
        model = _describe(family, source, options)
    except KeyError as error:
        raise Mismatch(f"{checkpoint.location} is no {family.name} model: it lacks {error}.") from None
    config = _with_code_settled(family, model.config, source, has_folder=has_folder)
    return Model(config, family.to_hf(config, model.tensors))


def _in_plain_form(tensors: Tensors, heads: int) -> Tensors:
    """Return the tensors as the rules name them: as Megatron's local layers and sequential experts do."""
    renamed = {plain_name(name): tensor for name, tensor in tensors.items()}
    return latent.with_whole_projections(renamed, heads)


def _checked_arguments(checkpoint: Checkpoint, options: ExportOptions) -> Arguments:
    ignored = options.ignore_argument
    args = known_arguments.without_ignored(vars(checkpoint.args) if checkpoint.args else {}, ignored)
    if is_from_training(args):
        unrecorded = checkpoint.training_state("dropped_args").dropped_args or ()
        known_arguments.require_known(args, [name for name in unrecorded if name not in ignored])
    return args


def _describe(family: Family, source: _Source, options: ExportOptions) -> Model:
    """Return the export's config, and the tensors that it describes, still under Megatron's names."""
    if isinstance(family, LanguageFamily):
        return _describe_language_model(family, source, options)
    known_arguments.require_neutral(family.architecture, source.args, known_arguments.REACH_MULTIMODAL)
    if isinstance(family, VisionLanguageFamily):
        return _describe_vision_language_model(family, source, options)
    assert isinstance(family, DiffusionFamily)
    return _describe_diffusion_model(family, source)


def _describe_diffusion_model(family: DiffusionFamily, source: _Source) -> Model:
    tensors = source.tensors
    built_in = family.built_in if is_from_training(source.args) or not source.base else {}
    recorded = multimodal.config_from(family, multimodal.recorded_sections(source.args))
    shape = family.measure(tensors, {**source.base, **recorded})
    behaviour = {key: value for key, value in recorded.items() if key not in shape and not key.startswith("_")}
    config = _merge(family, source.base, shape, {**built_in, **behaviour})
    config["_class_name"] = family.architecture
    return Model(config, {**tensors, **family.unused_tensors(tensors, config)})


def _describe_vision_language_model(family: VisionLanguageFamily, source: _Source, options: ExportOptions) -> Model:
    if not source.base:
        raise _without_settings(source)
    base = source.base
    if family.count_heads:  # on Megatron's layers; transformers' own modules do not read model.json
        base = _with_recorded(base, multimodal.config_from(family, multimodal.recorded_sections(source.args)))
    config, tensors = family.with_settled_tie(base, source.tensors)
    rows = tensors[family.embedding].shape[0]
    vocab_size = _vocab_size(source.args, options, rows, vision.text_of(config)["vocab_size"])
    for name in (family.embedding, family.head):
        if name in tensors:
            tensors[name] = tensors[name].with_rows(vocab_size)
    config = vision.with_text(config, {"vocab_size": vocab_size})
    return Model({**config, "architectures": [family.architecture]}, tensors)


def _with_recorded(config: Config, recorded: Config) -> Config:
    """Return a vision-language model's config with the settings of the run, which win over those of --like."""
    for key, value in recorded.items():
        given = multimodal.setting_in(config, key)
        if not is_same_value(given, value):
            config = vision.with_setting(config, key, value)
            if given is not ...:
                log.warning("%s is %s, as in the checkpoint, and not %s.", key, value, given)
    return config


def _describe_language_model(family: LanguageFamily, source: _Source, options: ExportOptions) -> Model:
    _require_all_layers(source)
    _require_known_features(family, source)
    if is_multimodal(source.args):
        known_arguments.require_neutral(family.architecture, source.args, known_arguments.REACH_MULTIMODAL)
    args = _describing_arguments(family, source)
    family.require_expressible(args)
    tensors, has_drifted = ties.drop_tied_copies(source.tensors, args)
    if has_drifted:
        args = {**args, ties.UNTIE: True}
    shape, behaviour = family.to_settings(tensors, args)
    tensors = family.as_trained(tensors, args)

    base = source.base
    origin = _origin(family, source)
    if origin and not is_from_training(args):  # arguments that were made from a config say less than it does
        behaviour = _without(behaviour, *family.behaviour_keys)
        behaviour.update((key, origin[key]) for key in family.behaviour_keys if key in origin)
        base = _without(base, *(key for key in family.behaviour_keys if key not in origin))
    else:
        base = _without(base, "partial_rotary_factor")
    config = _merge(family, base, shape, _without_idle_changes(family, behaviour, base))
    config = with_yarn_for_servers(config)

    vocab_size = _vocab_size(source.args, options, tensors[EMBEDDING].shape[0], base.get("vocab_size"))
    for name in filter(is_vocabulary, list(tensors)):
        tensors[name] = tensors[name].with_rows(vocab_size)
    config.update(vocab_size=vocab_size, model_type=family.name, architectures=[family.architecture])
    if not base:  # transformers' defaults name tokens of another vocabulary
        config.update(bos_token_id=None, eos_token_id=None, pad_token_id=None)
    return Model(config, tensors)


def _require_all_layers(source: _Source) -> None:
    lacking = pipeline.missing_layers(source.tensors, source.args)
    if lacking:
        raise Mismatch(
            f"{source.checkpoint.location}: {lacking}.",
            remedy=f"To export the layers that it has, pass {known_arguments.IGNORE_FLAG} num_layers.",
        )


def _require_known_features(family: Family, source: _Source) -> None:
    for name_part, feature in _FEATURES.items():
        example = next((name for name in source.tensors if name_part in name), None)
        has_rule = any(name_part in f"{rule.megatron}." for rule in family.rules)
        if example and not has_rule:
            raise Mismatch(
                f"{source.checkpoint.location} has {feature} ({example}), which the nearest family lacks: "
                f"{family.name}.",
                remedy="Choose another target, such as --to megatron.",
            )


def _describing_arguments(family: LanguageFamily, source: _Source) -> Arguments:
    """Return the source's own arguments if they describe the model, and else those of the config to start from."""
    args = source.args
    is_converted = is_from_mindspeed_llm_converter(args)
    if "num_attention_heads" in args and not is_multimodal(args) and not is_converted:
        return args
    if source.base:
        return family.to_arguments(source.base).values
    raise _without_settings(source)


def _without_settings(source: _Source) -> Mismatch:
    return Mismatch(
        f"{source.checkpoint.location} does not record the model's settings.", remedy="Name its folder with --like."
    )


def _origin(family: Family, source: _Source) -> Config:
    """Return the config that the source came from. If it carries none, the config to start from stands in."""
    carried = carried_config(source.checkpoint)
    return family.complete(carried) if family_of(carried) is family else source.base


def _without(config: Config, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}


def _without_idle_changes(family: LanguageFamily, behaviour: Config, base: Config) -> Config:
    """Return the run's settings, without those in which `base` may differ and still compute the same."""
    idle = []
    # With RoPE this is no more than a training length, unless transformers works out the scaling from it.
    scaling = behaviour.get("rope_scaling") or {}
    if "max_position_embeddings" in base and scaling.get("rope_type", scaling.get("type")) not in SCALED_BY_LENGTH:
        idle.append("max_position_embeddings")
    for key, synonyms in family.synonyms.items():
        if behaviour.get(key) in synonyms and base.get(key) in synonyms:
            idle.append(key)
    return _without(behaviour, *idle)


def _merge(family: Family, base: Config, shape: Config, behaviour: Mapping[str, object]) -> dict[str, Any]:
    """Merge the run's settings into a config.

    What the checkpoint knows wins over `base`, since that is what was trained. Their shapes must agree.
    """
    differences = []
    for key, value in shape.items():
        if base.get(key) not in (None, value):
            differences.append(f"{key} is {base[key]}, not {value}")
    if differences:
        raise Mismatch(f"--like describes another model than the source: its {format_list(differences)}.")
    for key, value in behaviour.items():
        if base.get(key, value) != value:
            log.warning("%s is %s, as in the checkpoint, and not %s.", key, value, base[key])
    return {**family.defaults, **base, **shape, **behaviour}


def _vocab_size(args: Arguments, options: ExportOptions, rows: int, like: int | None) -> int:
    """Choose the export's number of rows. Only known padding is dropped, and no row is made up."""
    tokens = tokenizer_size(args, rows, options.vocab_size, like)
    if options.vocab_size:
        return options.vocab_size
    if tokens is None:
        log.warning(
            "The source does not record its tokenizer's size, so all %d rows are kept, with any padding. "
            "--vocab-size trims it.",
            rows,
        )
        return rows
    return max(tokens, min(like or 0, rows))


def _with_code_settled(family: Family, config: Config, source: _Source, *, has_folder: bool) -> Config:
    """Settle whether a config keeps its folder's own code.

    It does, unless the code is not at hand or Megatron's layers are what was trained.
    """
    if not family.is_in_transformers and not has_folder:
        raise Mismatch(f"Only a model's own code loads {family.architecture}.", remedy="Name its folder with --like.")
    if not family.is_in_transformers:
        return config
    if not has_model_code(source.base):
        return config if has_folder else _without(config, "auto_map")
    if is_from_training(source.args):
        log.warning("The config's auto_map is left out, since the run did not train with that code.")
        return _without(config, "auto_map")
    if not has_folder:
        raise Mismatch(
            f"The model of {source.checkpoint.location} has code of its own, and the source does not hold that.",
            remedy="Name its folder with --like.",
        )
    return {**config, "architectures": source.base.get("architectures") or config.get("architectures")}
