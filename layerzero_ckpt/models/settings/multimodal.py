"""MindSpeed-MM's model.json: its record in a checkpoint's arguments, and how it differs from a job's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from layerzero_ckpt.models.mapping.diffusion import DiffusionFamily
from layerzero_ckpt.models.mapping.family import Family
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.settings.changes import Change, is_same_value
from layerzero_ckpt.models.settings.configs import is_setting
from layerzero_ckpt.serialization.builders import OpaqueObject

RECORD = "layerzero_mm_model"  # our saves add the sections of model.json that describe the model to the arguments
TRANSFORMERS_RECORD = "layerzero_library_config"  # and the config.json of a model that is made of transformers' modules

_SECTIONS = ("predictor", "text_decoder", "image_encoder", "audio_encoder", "mllm")
_MOST_DEPTH = 8
# Beyond what `is_setting` passes over: layouts, kernels, precision, what is frozen, files, and limits of length.
_NO_SETTING = re.compile(
    r"""
    [tpce]p | .*parallel.* | pipeline_.* | .*_dp | .*recompute.* | .*offload.* | FPDT.* | .*fus(ed|ion).* | use_te
    | attn_(mode|layout) | fa_layout | use_remove_padding | moe_grouped_gemm | moe_token_dispatcher_type | .*overlap.*
    | .*(bf16|fp16|fp32).* | freeze.* | .*pretrained | .*(_path|_dir) | device | (pre|post)_process | global_layer_idx
    | seq_length | max_seq_len | max_position_embeddings | input_size | .*_depth | untie_.* | model_id
    """,
    re.VERBOSE,
)


def model_sections(settings: object) -> dict[str, Any]:
    """Return the sections that describe the model as plain data, from MindSpeed-MM's object or from a stored one."""
    plain = _plain(settings, 0)
    if not isinstance(plain, dict):
        return {}
    return {name: plain[name] for name in _SECTIONS if isinstance(plain.get(name), dict)}


def recorded_sections(args: Arguments) -> Config:
    """Return the model's sections of the model.json that a run had. MindSpeed-MM's own saves hold that file too."""
    if isinstance(args.get(RECORD), Mapping):
        return dict(args[RECORD])
    stored = args.get("mm")
    if isinstance(stored, OpaqueObject) and isinstance(stored.state, Mapping):
        return model_sections(stored.state.get("model"))
    return {}


def section_changes(saved: Config, current: Config, *, is_same_run: bool, path: str = "") -> list[Change]:
    """List the settings that differ. In one run, so does a key that has come or gone, since its default is unknown."""
    changes = []
    for key in {**saved, **current}:
        then = saved.get(key)
        now = current.get(key)
        if not is_setting(key) or _NO_SETTING.fullmatch(key):
            continue
        if isinstance(then, Mapping) and isinstance(now, Mapping):
            changes += section_changes(then, now, is_same_run=is_same_run, path=f"{path}{key}.")
        elif (is_same_run or (key in saved and key in current)) and not is_same_value(then, now):
            changes.append(Change(path + key, then, now))
    return changes


def config_from(family: Family, sections: Config) -> dict[str, Any]:
    """Return the settings of a family's config.json that these sections of model.json tell."""
    told = {}
    for key, (path, default) in family.mm_settings.items():
        section_path, _, name = path.rpartition(".")
        section = _look_up(sections, section_path)
        if isinstance(section, Mapping) and (name in section or default is not ...):
            told[key] = section.get(name, default)
    return told


def changes_from_config(family: Family, config: Config, current: Config) -> list[Change]:
    """List the settings of a job's model.json that differ from a base's complete config.json."""
    changes = []
    for key, now in config_from(family, current).items():
        then = setting_in(config, key)
        if then is not ... and not is_same_value(then, now):
            changes.append(Change(family.mm_settings[key][0], then, now))
    if isinstance(family, DiffusionFamily):
        for key in family.to_arguments(config).inexpressible:
            changes.append(Change(key, config.get(key), family.built_in[key]))
    return changes


def setting_in(config: Config, key: str) -> object:
    """Return a config's value for a key of `mm_settings`, or `...`. Older configs have the text's at the top."""
    return _look_up(config, key if config.get("text_config") else key.removeprefix("text_config."))


def _look_up(config: object, path: str) -> object:
    """Return the value at a dotted path, or `...` if there is none."""
    for key in path.split("."):
        if not isinstance(config, Mapping) or key not in config:
            return ...
        config = config[key]
    return config


def _plain(value: object, depth: int) -> object:
    """Turn MindSpeed-MM's `ConfigReader` into dicts. What JSON could not have held becomes `...`, and is left out."""
    if isinstance(value, OpaqueObject) and value.name.endswith("ConfigReader"):
        value = value.state
    elif type(value).__name__ == "ConfigReader":
        value = vars(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if depth < _MOST_DEPTH and isinstance(value, Mapping):
        items = {str(key): _plain(item, depth + 1) for key, item in value.items()}
        return {key: item for key, item in items.items() if item is not ...}
    if depth < _MOST_DEPTH and isinstance(value, list | tuple):
        elements = [_plain(item, depth + 1) for item in value]
        return ... if ... in elements else elements
    return ...
