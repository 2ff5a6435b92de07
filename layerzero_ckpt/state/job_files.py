"""The tokenizer and the other small files of a running job's model, in the form that its saves hold. For rank 0."""

from __future__ import annotations

import copy
import dataclasses
import json
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from layerzero_ckpt.errors import CheckpointError
from layerzero_ckpt.formats import model_files
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.model_files import ModelFiles
from layerzero_ckpt.io.local import LocalPath
from layerzero_ckpt.messages import log, warn_once
from layerzero_ckpt.state.hf_model import transformers_model
from layerzero_ckpt.state.plain import Models

Packed = dict[str, torch.Tensor]

_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_NO_GENERATION_SETTINGS = ("transformers_version", "_from_model_config", "_commit_hash")


@dataclass
class _Kept:
    """What is known of one model. Its folders are read, and its files compressed, once for all saves.

    Attributes:
        loaded: The files of the checkpoint that it was loaded from.
        found: Those, with the files of the folders that the job names.
        packed: The stored form of the files of `found`.
        unset_generation: The generation settings that it had at that load, if they only followed from its config.
    """

    loaded: ModelFiles = field(default_factory=ModelFiles)
    found: ModelFiles | None = None
    packed: Packed = field(default_factory=dict)
    unset_generation: dict[str, Any] | None = None


_KEPT: weakref.WeakKeyDictionary[nn.Module, _Kept] = weakref.WeakKeyDictionary()


def note_plain_load(model: Models, checkpoint: Checkpoint) -> None:
    """Call `note_loaded` if a plain job's model is one of transformers'."""
    module: Any = transformers_model(model)
    if module is None:
        return
    note_loaded(module, checkpoint)
    with suppress(Exception):  # the save will tell of settings that cannot be recorded
        live = _settings_of(module.generation_config)
        if module in _KEPT and live == _settings_of(type(module.generation_config).from_model_config(module.config)):
            _KEPT[module].unset_generation = live


def note_loaded(module: nn.Module, checkpoint: Checkpoint) -> None:
    """Remember a checkpoint's small files for the model's later saves, which may run where the folders are gone."""
    try:
        loaded = model_files.stored_files(checkpoint)
    except CheckpointError as error:  # the weights are whole without them
        log.warning("The tokenizer's files in %s cannot be read. %s", checkpoint.location, error)
        return
    if loaded is not None:
        _KEPT[module] = _Kept(loaded)


def of_plain_job(model: Models) -> Packed | None:
    """Pack the files of the folder that a model of transformers came from, and its present generation settings."""
    module: Any = transformers_model(model)
    if module is None:
        return None

    def find(loaded: ModelFiles) -> ModelFiles:
        folder = model_files.local_folder(module.name_or_path, getattr(module.config, "_commit_hash", None))
        if folder is None or loaded.has_tokenizer:
            return loaded
        return ModelFiles({**model_files.read_files(folder), **loaded.files}, loaded.base or str(folder))

    return _packed(module, find, lambda: _generation_settings(module))


def of_megatron_job(module: nn.Module, args: Mapping[str, Any], tokenizer: object) -> Packed | None:
    """Pack the files of a job's base and tokenizer.

    Args:
        module: The job's model, without wrappers.
        args: Its arguments, of which those that name folders are used.
        tokenizer: Its tokenizer of transformers, or None if it has another kind.
    """

    def find(loaded: ModelFiles) -> ModelFiles:
        named = model_files.files_named_by(args)
        found = ModelFiles(loaded.files, named.base or loaded.base).overlaid(named.files)
        folder = model_files.tokenizer_folder(args)
        if tokenizer is None or not folder:
            return found
        return _with_live_tokenizer(found, tokenizer, str(folder))

    return _packed(module, find, lambda: None)


def _packed(
    module: nn.Module, find: Callable[[ModelFiles], ModelFiles], generation: Callable[[], dict[str, Any] | None]
) -> Packed | None:
    kept = _KEPT.setdefault(module, _Kept())
    try:
        if kept.found is None:
            kept.found = _found(find, kept.loaded)
            kept.packed = ModelFiles(kept.found.files).pack() or {}
        run = dataclasses.replace(kept.found, files={}, generation=generation()).pack() or {}
    except Exception as error:  # settings may hold anything
        _warn_of(error)
        return kept.packed or None
    return {**kept.packed, **run} or None


def _found(find: Callable[[ModelFiles], ModelFiles], loaded: ModelFiles) -> ModelFiles:
    try:
        return find(loaded)
    except Exception as error:  # a tokenizer may be any code, and only an export needs it
        _warn_of(error)
        return loaded


def _warn_of(error: Exception) -> None:
    consequence = "The tokenizer and the generation settings cannot be saved, so an export will need --like."
    warn_once(f"{consequence} {type(error).__name__}: {error}")


def _generation_settings(module: Any) -> dict[str, Any] | None:
    config = getattr(module, "generation_config", None)
    if config is None:
        return None
    live = _settings_of(config)
    kept = _KEPT[module]
    if live != kept.unset_generation:
        return live
    if kept.loaded.generation is None:
        return None
    return dict(kept.loaded.generation)  # a load does not set them


def _settings_of(config: Any) -> dict[str, Any]:
    settings = json.loads(config.to_json_string())
    return {key: value for key, value in settings.items() if key not in _NO_GENERATION_SETTINGS}


def _with_live_tokenizer(found: ModelFiles, tokenizer: Any, folder: str) -> ModelFiles:
    """Take the tokenizer from memory if the job has changed it, as MindSpeed-LLM's --prompt-type does."""
    tokens = {key: getattr(tokenizer, key) for key in _TOKENS if getattr(tokenizer, key) is not None}
    stored = type(tokenizer).from_pretrained(folder, local_files_only=True)
    if _behaviour(stored) == _behaviour(tokenizer):
        return dataclasses.replace(found, tokens=tokens)
    changed = copy.copy(tokenizer)
    changed.model_max_length = stored.model_max_length  # the job's is its sequence length
    with tempfile.TemporaryDirectory() as scratch:
        changed.save_pretrained(scratch)
        found = found.overlaid(model_files.read_files(LocalPath(scratch)))
    return dataclasses.replace(found, tokens=tokens, has_own_tokenizer=True)


def _behaviour(tokenizer: Any) -> tuple[object, ...]:
    return len(tokenizer), tokenizer.bos_token, tokenizer.eos_token, tokenizer.chat_template
