"""The layers of multi-token prediction in a base: transformers does not load them, and servers use them."""

from __future__ import annotations

import re
from typing import Any

import torch

from layerzero_ckpt.formats.discovery import HF, format_of
from layerzero_ckpt.formats.export_plan import cast
from layerzero_ckpt.formats.hf.reader import open_under_own_names
from layerzero_ckpt.formats.model_config import read_config
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.mapping import mtp
from layerzero_ckpt.models.mapping.family import Model, Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor

_COUNTS = (mtp.SETTING, "num_mtp_layers", "mtp_num_hidden_layers", "mtp_num_layers")
_TEXT = "text_config"
_OWN_MODULE = re.compile(r"(model\.)?mtp(_[a-z_]+)?\..*")
_LAYER = re.compile(r"(model\.)?(language_model\.)?(model\.)?layers\.(?P<number>[0-9]+)\..*")


def mtp_tensors(config: Config, tensors: Tensors) -> dict[str, LazyTensor]:
    """Select the tensors of multi-token prediction: in a module of their own, or numbered on from the last layer."""
    layers = _text_of(config).get("num_hidden_layers")
    has_further_layers = isinstance(layers, int) and any(_counts(config).values())
    selected = {}
    for name, tensor in tensors.items():
        layer = _LAYER.fullmatch(name) if has_further_layers else None
        if _OWN_MODULE.fullmatch(name) or (layer and int(layer["number"]) >= _text_of(config)["num_hidden_layers"]):
            selected[name] = tensor
    return selected


def with_mtp_settled(model: Model, base: Location | None, dtype: torch.dtype | None) -> Model:
    """Add the base's layers of multi-token prediction to a model without them, or else count none in its config."""
    config, tensors = model
    if mtp_tensors(config, tensors):
        return model
    carried = _of_base(config, base) if base else None
    if carried:
        log.info("The %d tensors of multi-token prediction are those of %s, as they are.", len(carried.tensors), base)
        added = cast(carried.tensors, dtype) | mtp.current_copies(carried.tensors, tensors)
        count = max(_counts(carried.config).values(), default=0)
        counts = dict.fromkeys(_counts(config) | _counts(carried.config), count)
        return Model(_with_counts(config, counts), tensors | added)
    if any(_counts(config).values()):
        log.warning("The source has no MTP layers, so config.json counts none. --like carries over those of a base.")
    return Model(_with_counts(config, dict.fromkeys(_counts(config), 0)), tensors)


def _of_base(config: Config, base: Location) -> Model | None:
    if format_of(base) != HF:
        return None
    base_config = read_config(base).config
    if not _counts(base_config) and base_config.get("model_type") != "qwen3_next":  # its config does not count them
        return None
    if any(_text_of(config).get(key) != _text_of(base_config).get(key) for key in ("num_hidden_layers", "hidden_size")):
        return None
    folder = open_under_own_names(base)
    tensors = mtp_tensors(base_config, folder.tensors[MODEL])
    is_packed = folder.quantisation is not None and folder.quantisation.plain is None
    return Model(base_config, tensors) if tensors and not is_packed else None


def _text_of(config: Config) -> Config:
    return config.get(_TEXT) or config


def _counts(config: Config) -> dict[str, int]:
    text = _text_of(config)
    return {key: text[key] for key in _COUNTS if isinstance(text.get(key), int)}


def _with_counts(config: Config, counts: Config) -> dict[str, Any]:
    if config.get(_TEXT):
        return {**config, _TEXT: {**config[_TEXT], **counts}}
    return {**config, **counts}
