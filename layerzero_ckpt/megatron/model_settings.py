"""The check that a Megatron job's model has the settings of the checkpoint that it loads."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from layerzero_ckpt.errors import CheckpointError, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.model_config import read_config
from layerzero_ckpt.io.local import LocalPath
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.megatron import mindspeed_mm, versions
from layerzero_ckpt.megatron.request import LoadRequest
from layerzero_ckpt.megatron.resolver import rotary_embedding, unwrapped
from layerzero_ckpt.messages import without_log
from layerzero_ckpt.models import lora
from layerzero_ckpt.models.families.registry import family_of
from layerzero_ckpt.models.mapping import rope
from layerzero_ckpt.models.mapping.language import LanguageFamily
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.megatron.arguments import (
    Arguments,
    has_trained,
    is_from_mindspeed_llm_converter,
    is_multimodal,
)
from layerzero_ckpt.models.settings import converted, flags, multimodal
from layerzero_ckpt.models.settings.changes import Change, require_allowed
from layerzero_ckpt.models.settings.configs import config_changes
from layerzero_ckpt.serialization.values import plain_args
from layerzero_ckpt.state import hf_model

# What must agree for the folder that MindSpeed-LLM's converter names to be still the one that it read.
_IDENTIFYING_KEYS = ("model_type", "hidden_size", "num_hidden_layers", "rope_theta", "rms_norm_eps")


class SavedModel(NamedTuple):
    """What a checkpoint records of its model besides the tensors.

    Attributes:
        config: The config.json that its weights came from, or an empty one.
    """

    location: Location
    args: Arguments
    config: Config
    has_adapters: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> SavedModel:
        """Read an open checkpoint's arguments and config."""
        state = checkpoint.training_state("args", "hf_config")
        with treat_as_corrupt(checkpoint.location):
            config = dict(json.loads(state.hf_config or "{}"))
        return cls(checkpoint.location, vars(state.args) if state.args else {}, config, checkpoint.has_adapters)


def recorded_settings(chunks: Sequence[nn.Module]) -> dict[str, object]:
    """Return the settings that a save adds to the arguments, from the live model or MindSpeed-MM's model file."""
    recorded: dict[str, object] = {rope.RECORD: rotary_embedding(chunks[0])}
    if mindspeed_mm.is_running():
        recorded[multimodal.RECORD] = multimodal.model_sections(getattr(versions.get_args().mm, "model", None))
        recorded[multimodal.TRANSFORMERS_RECORD] = hf_model.config_text(_transformers_module(chunks) or [])
    return recorded


def require_same_settings(saved: SavedModel, request: LoadRequest, chunks: Sequence[nn.Module]) -> None:
    """Compare the job's settings with a checkpoint's. Only one rank needs to call this.

    Raises:
        Mismatch: A setting differs that changes what the model computes, and the job has not allowed that.
    """
    args = versions.get_args()
    is_same_run = request.is_resume and not request.is_fresh
    job = {**_plain(vars(args)), **recorded_settings(chunks)}
    with without_log(), treat_as_corrupt(saved.location):
        if mindspeed_mm.is_running():
            changes = _multimodal_changes(saved, job, chunks, is_same_run=is_same_run)
        elif request.is_resume or _is_built_from(job, chunks):
            changes = _language_model_changes(saved, job)
        else:
            changes = []
    changes += _run_changes(saved, job, is_same_run=is_same_run)
    allowed = getattr(args, "layerzero_allow_change", ())
    require_allowed(saved.location, changes, allowed, lambda names: " ".join(["--layerzero-allow-change", *names]))


def _plain(args: Arguments) -> dict[str, Any]:
    return vars(plain_args(args)[0])


def _is_built_from(job: Arguments, chunks: Sequence[nn.Module]) -> bool:
    """Return whether the flags describe a second model. A script may build a teacher from a config of its own."""
    config = getattr(unwrapped(chunks[0]), "config", None)
    return all(getattr(config, name, None) == job.get(name) for name in ("hidden_size", "num_layers"))


def _language_model_changes(saved: SavedModel, job: Arguments) -> list[Change]:
    args = _plain(saved.args)
    if has_trained(args) and not is_multimodal(args):
        if not args.get(rope.RECORD):  # then the flags alone must speak for both
            job = {**job, rope.RECORD: None}
        return flags.flag_changes(args, job)
    is_converted = is_from_mindspeed_llm_converter(args)
    config = _config_that_was_converted(args) if is_converted else saved.config
    family = family_of(config)
    if isinstance(family, LanguageFamily):
        with contextlib.suppress(KeyError, ValueError):  # a config that the family cannot read still has plain values
            return converted.changes_from_config(family, family.complete(config), job)
    if is_converted or config:
        return converted.changes_from_plain_values(config or args, job)
    if is_multimodal(args):
        return []
    return converted.changes_from_converter(args, job)


def _config_that_was_converted(args: Arguments) -> Config:
    """Return the config.json that MindSpeed-LLM's converter read, or an empty one if it is gone or has changed."""
    try:
        config = read_config(LocalPath(str(args["hf_path"]))).config
    except CheckpointError:
        return {}
    if all(config.get(key) == args.get(key) for key in _IDENTIFYING_KEYS):
        return config
    return {}


def _multimodal_changes(
    saved: SavedModel, job: Arguments, chunks: Sequence[nn.Module], *, is_same_run: bool
) -> list[Change]:
    module = _transformers_module(chunks)
    if module is not None:  # transformers builds it from a config.json, and does not read the sizes in model.json
        stored = json.loads(saved.args.get(multimodal.TRANSFORMERS_RECORD) or "{}") or saved.config
        configs = None
        if stored:
            configs = hf_model.comparable_configs(module, dict(stored))
        return config_changes(*configs) if configs else []
    sections = multimodal.recorded_sections(saved.args)
    if sections:
        return multimodal.section_changes(sections, job[multimodal.RECORD], is_same_run=is_same_run)
    family = family_of(saved.config)
    if family is None:
        return []
    return multimodal.changes_from_config(family, family.complete(saved.config), job[multimodal.RECORD])


def _transformers_module(chunks: Sequence[nn.Module]) -> nn.Module | None:
    """Return the transformers model that MindSpeed-MM's pretrain_transformers.py trains, or None in other jobs."""
    inner = getattr(unwrapped(chunks[0]), "model", None)
    if isinstance(inner, nn.Module):
        return hf_model.transformers_model(inner)
    return None


def _run_changes(saved: SavedModel, job: Arguments, *, is_same_run: bool) -> list[Change]:
    """Return the differences in settings that a new run may choose, but that a resume or its adapters must keep."""
    names = []
    if saved.has_adapters and saved.args.get("lora_target_modules") and job.get("lora_target_modules"):
        names.append(lora.ALPHA)
    if is_same_run and has_trained(saved.args):
        names.append("qat_scheme")
    if is_same_run and job.get("vocab_file") and saved.args.get("tokenizer_type"):  # as Megatron's own loader does
        names.append("tokenizer_type")
    differing = [name for name in names if saved.args.get(name) != job.get(name)]
    return [Change(flags.flag_name(name), saved.args.get(name), job.get(name)) for name in differing]
