"""Which config and tensors an export gets: by a family's rules, by its Hugging Face class, or as a folder has them."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Collection
from typing import NamedTuple

from layerzero_ckpt.errors import Mismatch, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import HF, OF_PLAIN_JOBS
from layerzero_ckpt.formats.export_plan import ExportOptions, require_megatron_names, select, warn_of_extra_state
from layerzero_ckpt.formats.hf.by_class import (
    as_save_pretrained_writes,
    empty_model,
    has_come_untied,
    has_model_code,
    untie_head,
)
from layerzero_ckpt.formats.hf.companions import TOKENS, companions
from layerzero_ckpt.formats.hf.precision import kept_in_fp32
from layerzero_ckpt.formats.hf.reader import open_hf, open_under_own_names
from layerzero_ckpt.formats.hf.translation import carried_config, translate
from layerzero_ckpt.formats.hf.unloaded import mtp_tensors, with_mtp_settled
from layerzero_ckpt.formats.model_config import CONFIG, read_config
from layerzero_ckpt.formats.model_files import SOURCE_CONFIG, ModelFiles, files_of, local_folder
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log, without_log
from layerzero_ckpt.models.families.registry import detect_family, family_names, family_of
from layerzero_ckpt.models.mapping import mtp
from layerzero_ckpt.models.mapping.family import Model, Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.vision import VisionLanguageFamily
from layerzero_ckpt.models.megatron.arguments import is_from_training, is_multimodal
from layerzero_ckpt.models.quantisation import quantisation_of, without_quantisation
from layerzero_ckpt.models.settings.multimodal import TRANSFORMERS_RECORD
from layerzero_ckpt.models.wrapper_names import is_adapter
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor

_FUSED_EXPERTS = "experts.gate_up_proj"
_BOOKKEEPING = {"architectures", "dtype", "torch_dtype", "transformers_version", "_name_or_path", *TOKENS}
# The modules that transformers' models tie to one another.
_TIEABLE = re.compile(r"embed|head|decoder|shared|wte|output|proj_out|pred")


class ExportedModel(NamedTuple):
    """A model in Hugging Face form, and the contents of the small files that go beside it."""

    model: Model
    files: dict[str, bytes]


def exported_model(checkpoint: Checkpoint, options: ExportOptions) -> ExportedModel:
    """Give a checkpoint's model its Hugging Face form.

    Raises:
        Mismatch: It fits no family, no class of transformers or Diffusers, and not the folder of --like.
    """
    kept = files_of(checkpoint)
    args = vars(checkpoint.args) if checkpoint.args else {}
    like: Location | None = None
    if options.like or (checkpoint.format == HF and (checkpoint.location / CONFIG).stat()):
        like, base = read_config(options.like or checkpoint.location)
    else:
        base = carried_config(checkpoint) or _config_of_multimodal_run(checkpoint, kept)
    with treat_as_corrupt(like / CONFIG if like else checkpoint.location):
        checkpoint = checkpoint.with_quantisation(quantisation_of(base, checkpoint.tensors[MODEL]))
        checkpoint.require_plain_weights()
        base = without_quantisation(base)
        config, tensors = _in_hf_form(checkpoint, options, like, base)
        model = Model(without_quantisation(config), tensors)

        has_left_mtp_out = mtp.SETTING in config and is_from_training(args)
        model = with_mtp_settled(model, None if has_left_mtp_out else like or local_folder(kept.base), options.dtype)
        spared = kept_in_fp32(model, options.dtype)
        if spared:
            with without_log():
                uncast = _in_hf_form(checkpoint, dataclasses.replace(options, dtype=None), like, base).tensors
            model.tensors.update({name: uncast[name] for name in spared if name in uncast})
        recorded = carried_config(checkpoint) if checkpoint.format in OF_PLAIN_JOBS and not args else {}
        config, files = companions(model.config, kept, like, recorded)
    return ExportedModel(Model(config, model.tensors), files)


def _config_of_multimodal_run(checkpoint: Checkpoint, kept: ModelFiles) -> Config:
    """Return the config of a vision-language run of MindSpeed-MM: its model's, or that beside its processor."""
    args = vars(checkpoint.args) if checkpoint.args else {}
    if not is_multimodal(args):
        return {}
    with treat_as_corrupt(checkpoint.location):
        config = dict(json.loads(args.get(TRANSFORMERS_RECORD) or "{}")) or kept.settings_in(SOURCE_CONFIG)
    return config if isinstance(family_of(config), VisionLanguageFamily) else {}


def _in_hf_form(checkpoint: Checkpoint, options: ExportOptions, like: Location | None, base: Config) -> Model:
    if checkpoint.under_own_names and not options.like and not _has_rules(base):
        checkpoint = checkpoint.under_own_names  # a model without a head keeps its class
    tensors = select(checkpoint, options, inside_only=True)
    warn_of_extra_state(checkpoint, options)

    if detect_family(tensors, {}) is None:
        return _under_hf_names(checkpoint, options, tensors, like, base)
    if like and not _has_rules(_without_class(base) if _lacks_head(base) else base):
        return Model(base, _as_in_folder(tensors, like))
    return _by_rules(checkpoint, options, tensors, like, base)


def _under_hf_names(
    checkpoint: Checkpoint, options: ExportOptions, tensors: Tensors, like: Location | None, base: Config
) -> Model:
    """Export a model that was trained under transformers' or Diffusers' own names.

    The config that its save recorded wins over that of --like.
    """
    recorded = without_quantisation(carried_config(checkpoint)) if checkpoint.format in OF_PLAIN_JOBS else {}
    if like and has_model_code(base):
        return Model(base, _as_in_folder(tensors, like))
    errors = []
    model = None
    is_by_rules = _has_rules(recorded) or ("_class_name" in recorded and like is not None)
    try:
        model = None if is_by_rules else _by_class(recorded, options, tensors)
        if model:
            _warn_of_differences(model.config, base if like else {})
            return model
    except Mismatch as error:  # the job has changed its model since that was built
        errors.append(error)
    try:
        if like and (not _has_rules(base) or _is_beyond_rules(like, base)):
            return Model(base, _as_in_folder(tensors, like))
        return _by_rules(checkpoint, options, tensors, like, base)
    except Mismatch as error:  # the names in memory may differ from those in the files
        errors.append(error)
    if checkpoint.format != HF or options.like:
        for config in (recorded if is_by_rules else {}, base if like else {}):
            try:
                model = _by_class(config, options, tensors)
            except Mismatch as error:
                errors.insert(0, error)
            if model:
                return model
    raise errors[0]


def _by_class(config: Config, options: ExportOptions, tensors: Tensors) -> Model | None:
    """Export a model by its config's class, or return None unless transformers or Diffusers has that class."""
    model = empty_model(config)
    if model is None:
        return None
    if set(filter(is_adapter, tensors)) - model.state_dict().keys():  # some classes have such layers of their own
        return None  # the rules say why adapters are refused
    if options.vocab_size:
        raise Mismatch(f"--vocab-size cannot change a {type(model).__name__}.", remedy="Leave it out.")
    if has_come_untied(model, tensors):
        log.warning("The head differs from the embedding, so tie_word_embeddings is set to false.")
        config = _untied(config)
        model = empty_model(config)
        untie_head(model)
    return Model(config, as_save_pretrained_writes(model, tensors))


def _untied(config: Config) -> Config:
    inner = {"text_config": _untied(config["text_config"])} if config.get("text_config") else {}
    return {**config, **inner, "tie_word_embeddings": False}


def _warn_of_differences(config: Config, like: Config) -> None:
    differing = [key for key in config.keys() & like.keys() - _BOOKKEEPING if config[key] != like[key]]
    if differing:
        log.warning(
            "These settings are as in the checkpoint, and not as in --like: %s.", format_list(sorted(differing))
        )


def _by_rules(
    checkpoint: Checkpoint, options: ExportOptions, tensors: Tensors, like: Location | None, base: Config
) -> Model:
    require_megatron_names(checkpoint)
    has_folder = like is not None
    if not has_folder and has_model_code(base):
        files = files_of(checkpoint).files
        has_folder = _defines_classes(files, base)
        if not has_folder and SOURCE_CONFIG in files:
            log.info("The config's auto_map is left out, since the model's folder did not have that code.")
            base = {key: value for key, value in base.items() if key != "auto_map"}
    return translate(checkpoint, options, tensors, base, has_folder=has_folder)


def _defines_classes(files: Collection[str], config: Config) -> bool:
    """Tell whether a folder's files define the classes in a config's auto_map."""
    for class_path in config["auto_map"].values():
        is_local = isinstance(class_path, str) and "--" not in class_path  # "repository--module.Class" is the hub's
        if is_local and f"{class_path.rpartition('.')[0]}.py" not in files:
            return False
    return True


def _has_rules(config: Config) -> bool:
    """Return whether a family's rules cover a config's model. They do not cover another head, or the lack of one."""
    family = family_of(config)
    if family is None:
        return False
    classes = config.get("architectures") or ()
    return not classes or family.architecture in classes


def _lacks_head(config: Config) -> bool:
    return not any("For" in str(name) for name in config.get("architectures") or ())


def _without_class(config: Config) -> Config:
    return {**config, "architectures": None}


def _is_beyond_rules(folder: Location, config: Config) -> bool:
    """Return whether a model has code of its own, tensors that no rule has, or experts fused as by transformers 5."""
    if has_model_code(config):
        return True
    has_weights = any(name.endswith(".safetensors") for name in folder.entries())
    if has_weights and open_hf(folder).metadata.unmapped_reason:
        return True
    return has_weights and any(name.endswith(_FUSED_EXPERTS) for name in open_under_own_names(folder).tensors[MODEL])


def _as_in_folder(tensors: Tensors, like: Location) -> dict[str, LazyTensor]:
    """Return the tensors that the folder has too.

    This serves a model of any family that was trained under its Hugging Face names.
    """
    expected = open_under_own_names(like).tensors[MODEL]
    kept = {}
    for name, tensor in tensors.items():
        if name in expected and expected[name].shape == tensor.shape:
            kept[name] = tensor
    unloaded = mtp_tensors(read_config(like).config, expected)
    differing = [name for name in expected if name not in kept and name not in unloaded]
    differing += [name for name in tensors if name not in expected and not _is_tied(name, tensors[name], kept)]
    if differing:
        raise Mismatch(
            f"{like} has its own code or is no model that has rules ({family_names()}), so the source must have the "
            f"same names and shapes. They differ in {format_list(differing)}."
        )
    return kept


def _is_tied(name: str, tensor: LazyTensor, kept: Tensors) -> bool:
    """Return whether a tensor is tied to one that is kept. transformers stores such a tensor under one name only."""
    if any(tensor is other for other in kept.values()):
        return True
    if not _TIEABLE.search(name):
        return False
    for other_name, other in kept.items():
        if _TIEABLE.search(other_name) and reader.equal(name, tensor, other):
            log.warning(
                "%s is left out: it equals %s, and --like lacks it, so the two count as tied.", name, other_name
            )
            return True
    return False
