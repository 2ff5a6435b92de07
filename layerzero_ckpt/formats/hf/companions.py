"""The files that an export has beside its weights, and the special tokens in its config.

The folder of --like wins over the files that the run kept. What the run has changed wins over both.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from layerzero_ckpt.errors import treat_as_corrupt
from layerzero_ckpt.formats.hf.by_class import default_config, vocabulary_of
from layerzero_ckpt.formats.model_files import GENERATION, SOURCE_CONFIG, ModelFiles, read_files, without_tokenizer
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.mapping.operations import Config

TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")

_END = "eos_token_id"
_NO_SETTINGS = ("transformers_version", "_from_model_config")


class Companions(NamedTuple):
    """An export's config with its special tokens, and the contents of the small files beside it."""

    config: Config
    files: dict[str, bytes]


def companions(config: Config, kept: ModelFiles, like: Location | None, recorded: Config) -> Companions:
    """Settle an export's small files, and warn if they do not make a folder that can be served.

    Args:
        config: The export's config.
        kept: The files that the source has.
        like: The folder of --like.
        recorded: The config that a plain job's model had at the save, or an empty one.
    """
    given = ModelFiles(read_files(like) if like else {})
    cause = "the source holds none and names no folder that is still there"
    sizes = {vocabulary_of(recorded), vocabulary_of(kept.settings_in(SOURCE_CONFIG))}
    if None not in sizes and len(sizes) > 1 and not kept.has_own_tokenizer:  # a plain job does not show its tokenizer
        cause = "the run changed the size of its base's vocabulary"
        kept = dataclasses.replace(kept, files=without_tokenizer(kept.files))
    merged = kept.overlaid(given.files)
    files = {name: content for name, content in merged.files.items() if name != SOURCE_CONFIG}
    if "_class_name" in config:  # Diffusers keeps them in a pipeline's other folders
        return Companions(config, files)

    changed = _changed_tokens(kept, given, recorded)
    generation = _generation_settings(kept, given, changed)
    if recorded:
        known = [changed, given.settings_in(SOURCE_CONFIG), recorded]
    else:
        known = [changed, config, merged.settings_in(SOURCE_CONFIG), kept.tokens, generation, _end_token_in(merged)]
    config = _with_tokens(config, known)
    if generation != merged.settings_in(GENERATION):
        of_config = {key: config[key] for key in TOKENS if config.get(key) is not None}
        is_whole = GENERATION in files or kept.generation is not None
        files[GENERATION] = json.dumps(generation if is_whole else of_config | generation, indent=2).encode() + b"\n"

    if vocabulary_of(config) and not merged.has_tokenizer:
        has_end = any(each.get(_END) is not None for each in (config, config.get("text_config") or {}, generation))
        log.warning(
            "The folder has no tokenizer%s, since %s. To serve it, convert again with --like and a folder or a hub "
            "name that has the run's tokenizer.",
            "" if has_end else " and no end token",
            cause,
        )
    return Companions(config, files)


def _changed_tokens(kept: ModelFiles, given: ModelFiles, recorded: Config) -> dict[str, Any]:
    """Find the special tokens that the run set itself, and did not just inherit."""
    if kept.has_own_tokenizer:
        return dict(kept.tokens)
    inherited = kept.settings_in(SOURCE_CONFIG)
    of_like = given.settings_in(SOURCE_CONFIG)
    changed = {}
    for key in TOKENS:
        value = recorded.get(key)
        if value is None or value == inherited.get(key):
            continue
        is_disputed = of_like.get(key) not in (None, value)
        if key in inherited or (is_disputed and value != default_config(recorded).get(key)):
            changed[key] = value
    return changed


def _generation_settings(kept: ModelFiles, given: ModelFiles, changed: Mapping[str, Any]) -> dict[str, Any]:
    inherited = kept.settings_in(GENERATION)
    settings = given.settings_in(GENERATION) or dict(inherited)
    if kept.generation is not None:
        return _with_changes(settings, inherited, kept.generation, given, changed)
    ends = _as_list(settings.get(_END, kept.overlaid(given.files).settings_in(SOURCE_CONFIG).get(_END)))
    lacking = [token for token in _as_list(changed.get(_END, kept.tokens.get(_END))) if token not in ends]
    settings |= {key: value for key, value in changed.items() if key != _END}
    if lacking:  # the model has learnt to end with these
        settings[_END] = lacking + ends
    return settings


def _with_changes(
    settings: Config, inherited: Config, live: Config, given: ModelFiles, changed: Mapping[str, Any]
) -> dict[str, Any]:
    """Apply what a plain job did to its model's generation settings."""
    merged = {
        key: value for key, value in settings.items() if key in live or key not in inherited or key in _NO_SETTINGS
    }
    of_like = given.settings_in(SOURCE_CONFIG) | given.settings_in(GENERATION)
    for key, value in live.items():
        is_from_config = key in TOKENS and not inherited and key not in changed and not isinstance(value, list)
        if is_from_config and of_like.get(key) is not None:
            merged[key] = of_like[key]
        elif value != inherited.get(key) or key not in merged:
            merged[key] = value
    lacking = [token for token in _as_list(changed.get(_END)) if token not in _as_list(merged.get(_END))]
    if lacking:  # the job has set it in the model's config alone, which `generate` does not read
        merged[_END] = lacking + _as_list(merged.get(_END))
    return merged


def _with_tokens(config: Config, known: list[Config]) -> dict[str, Any]:
    """Give a config the first value that is known of each token, and that its vocabulary has."""
    settled = dict(config)
    size = vocabulary_of(config) or 0
    for key in TOKENS:
        for source in known:
            tokens = _as_list(source.get(key))
            if key in config and tokens and all(type(token) is int and token < size for token in tokens):
                settled[key] = source[key]
                break
    return settled


def _end_token_in(files: ModelFiles) -> dict[str, int]:
    """Look up the end token of a tokenizer that has no model's config beside it."""
    if SOURCE_CONFIG in files.files:
        return {}
    settings = files.settings_in("tokenizer_config.json")
    with treat_as_corrupt("tokenizer_config.json"):
        token = settings.get("eos_token")
        text = token["content"] if isinstance(token, dict) else token
        added = {each["content"]: int(number) for number, each in settings.get("added_tokens_decoder", {}).items()}
        if text and text not in added:
            added = {
                each["content"]: each["id"] for each in files.settings_in("tokenizer.json").get("added_tokens", ())
            }
    return {_END: added[text]} if text in added else {}


def _as_list(tokens: Any) -> list[Any]:
    if tokens is None:
        return []
    return list(tokens) if isinstance(tokens, list) else [tokens]
