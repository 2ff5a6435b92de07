"""An adapter that peft saved, put on its base: the model as a plain job's save of it would have it."""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict

from layerzero_ckpt.convert.adapters import holds_only_adapters
from layerzero_ckpt.errors import Mismatch, Unsupported, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import HF, PEFT, TRAINER, VERL, format_of
from layerzero_ckpt.formats.foreign import ForeignCheckpoint
from layerzero_ckpt.formats.hf.adapter_writer import recorded_adapters
from layerzero_ckpt.formats.hf.by_class import empty_model, vocabulary_of
from layerzero_ckpt.formats.hf.reader import open_under_own_names
from layerzero_ckpt.formats.model_config import read_config
from layerzero_ckpt.formats.model_files import ModelFiles, local_folder, read_files
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.models import lora, lora_merge, lora_start
from layerzero_ckpt.models.mapping.family import Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.quantisation import without_quantisation
from layerzero_ckpt.models.transformers_names import as_loaded
from layerzero_ckpt.models.wrapper_names import is_adapter
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor

_PEFT = "base_model.model."
_HEAD = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")


def is_without_base(checkpoint: Checkpoint) -> bool:
    """Tell whether a checkpoint is peft's folder, or another trainer's save of no more than that holds."""
    if checkpoint.format not in (VERL, TRAINER):
        return checkpoint.format == PEFT
    return holds_only_adapters(checkpoint) and bool(recorded_adapters(checkpoint))


def base_of(checkpoint: Checkpoint, given: Location | None) -> Location:
    """Find the folder of an adapter's base. Raises `Mismatch` if it is not at hand."""
    (config,) = recorded_adapters(checkpoint).values()
    base = given or local_folder(config.get(lora.BASE), config.get("revision"))
    if base is None or not base.stat() or format_of(base) != HF:
        raise Mismatch(
            f"{checkpoint.location} is an adapter, and {given or config.get(lora.BASE) or 'its base'} is no Hugging "
            "Face folder with weights on this machine.",
            remedy="Name the folder of the model that it was trained on with --base.",
        )
    return base


def on_base(checkpoint: Checkpoint, base: Location, like: Location | None) -> Checkpoint:
    """Return the adapter's tensors with those of its base, the model's config, and the tokenizer.

    Args:
        checkpoint: The adapter's folder.
        base: The folder of its base.
        like: A folder with the config of the adapted model, if that has another head than the base.

    Raises:
        Unsupported: The adapter belongs on other weights than the base has.
    """
    assert isinstance(checkpoint, ForeignCheckpoint)
    (settings,) = recorded_adapters(checkpoint).values()
    start = lora.start_of(settings)
    if not lora.keeps_base(settings) and start not in (lora_start.PISSA, lora_start.OLORA):
        raise Unsupported(
            f"{checkpoint.location} began with {start}, which changed the base's weights, and does not hold them.",
            remedy=lora_start.REMEDY,
        )
    folder = open_under_own_names(base)
    folder.require_plain_weights()
    log.info("The base is %s. An adapter's folder has no digests that could prove it to be the right one.", base)
    own = {}
    for name, tensor in checkpoint.tensors[MODEL].items():
        if lora.FROZEN_COPY not in name:
            own[name.removeprefix(_PEFT).replace(lora.TRAINED_COPY, ".")] = tensor
    with treat_as_corrupt(checkpoint.location):
        config: Config = without_quantisation(read_config(like or base).config)
        weights = _as_adapted(config, folder.tensors[MODEL], own)
        if not lora.keeps_base(settings):
            weights = _after_start(weights, own, settings)
        for name, tensor in own.items():
            plain = lora.without_peft(name)
            config = _with_vocabulary(config, weights.get(plain), tensor)
            weights[name if is_adapter(name) else plain] = tensor

    beside = read_files(checkpoint.model_folder or checkpoint.location)
    files = ModelFiles(read_files(base), str(base)).overlaid(beside)
    files = dataclasses.replace(files, has_own_tokenizer=ModelFiles(beside).has_tokenizer)
    state = checkpoint.common_state.with_fields(hf_config=json.dumps(config), model_files=files.pack())
    return dataclasses.replace(checkpoint.with_weights(weights), common_state=state)


def _as_adapted(config: Config, stored: Tensors, own: Tensors) -> dict[str, LazyTensor]:
    """Name the base's tensors as the adapter does, and give a tied weight each of its names."""
    model = empty_model(config)
    weights = dict(stored)
    if model is None or not hasattr(model, "base_model_prefix"):
        embedding = next((name for name in stored if name.endswith(_EMBEDDINGS)), None)
        if embedding and config.get("tie_word_embeddings"):
            weights.setdefault(_HEAD, stored[embedding])
        return weights
    expected = model.state_dict(keep_vars=True)
    modules = {name.rpartition(".")[0] for name in expected}
    adapted = {lora.without_peft(name).partition(".lora_")[0] for name in own if ".lora_A" in name}
    if adapted <= modules:  # else it is from an older transformers
        weights = {name: each for name, each in as_loaded(model, expected, stored).tensors.items() if name in expected}
    names_by_weight = defaultdict(list)
    for name, weight in expected.items():
        names_by_weight[id(weight)].append(name)
    for names in names_by_weight.values():
        present = next((name for name in names if name in weights), None)
        for name in names if present else ():
            weights.setdefault(name, weights[str(present)])
    return weights


def _after_start(weights: Tensors, own: Tensors, settings: Config) -> dict[str, LazyTensor]:
    """Take the adapters' first values out of the base's weights. A weight that is tied to one changes with it."""
    strength = lora.Strength.of(settings)
    if strength is None:
        return dict(weights)  # the merge says why it is refused
    residuals = {}
    for adapter in lora.split({name: each for name, each in own.items() if ".lora_" in name})[1]:
        if adapter.is_of_embedding:  # peft starts those from zero
            continue
        name = f"{adapter.module}.weight"
        weight = weights.get(name)
        if weight is None or len(weight.shape) != 2:
            raise Unsupported(f"The adapter of {adapter.module} is on no matrix of the base.", remedy=lora_start.REMEDY)
        rank = adapter.a.shape[0]
        residuals[weight] = lora_start.residual(
            name,
            weight,
            lora.start_of(settings),
            rank,
            strength.scale_of(adapter.module, rank),
            is_transposed=lora_merge.is_stored_transposed(adapter, weight, strength),
        )
    return {name: residuals.get(weight, weight) for name, weight in weights.items()}


def _with_vocabulary(config: Config, replaced: LazyTensor | None, tensor: LazyTensor) -> Config:
    """Follow an embedding that peft has saved because the run added tokens."""
    if replaced is None or replaced.shape == tensor.shape or replaced.shape[:1] != (vocabulary_of(config),):
        return config
    if config.get("text_config"):
        return {**config, "text_config": {**config["text_config"], "vocab_size": tensor.shape[0]}}
    return {**config, "vocab_size": tensor.shape[0]}
