"""Writing LoRA's adapters alone: a folder for peft's `from_pretrained`, or for Diffusers' `load_lora_weights`."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection

import torch

from layerzero_ckpt.errors import Mismatch, Unsupported, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import WEIGHT_PARTS, Checkpoint
from layerzero_ckpt.formats.discovery import PEFT
from layerzero_ckpt.formats.export_plan import Export, ExportOptions, Writer, select, size_of, unprefixed
from layerzero_ckpt.formats.hf.adapter_translation import HfAdapter, translate_adapter
from layerzero_ckpt.formats.hf.by_class import installed_config, vocabulary_of
from layerzero_ckpt.formats.hf.hub import portable_name
from layerzero_ckpt.formats.hf.translation import carried_config
from layerzero_ckpt.formats.hf.writer import json_file, write_weights
from layerzero_ckpt.formats.model_files import SOURCE_CONFIG, files_of
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models import lora
from layerzero_ckpt.models.mapping.family import Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.wrapper_names import is_adapter
from layerzero_ckpt.serialization.safetensors_file import check_storable
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.computed import computed
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate, zeros

# In a file, peft leaves out the adapter's name, and the `weight` of DoRA's magnitudes.
_ADAPTER_NAME = re.compile(
    r"(\.lora_(?:(?:embedding_)?[AB]|diag|velora\w*|monteclora\w*))\.[^.]+|(\.lora_magnitude_vector)\.[^.]+\.weight"
)
_REPEATED_STARTS = ("pissa", "olora", "loftq", "kasa")  # peft changes the base in the same way when it loads these


def recorded_adapters(checkpoint: Checkpoint) -> dict[str, Config]:
    """Return the adapter_config.json of each adapter of a plain PyTorch job, by its name."""
    text = checkpoint.training_state("adapter_configs").adapter_configs
    with treat_as_corrupt(checkpoint.location):
        return dict(json.loads(text)) if text else {}


def export_adapter(checkpoint: Checkpoint, options: ExportOptions) -> Export:
    """Plan an adapter's folder.

    Raises:
        Mismatch: The source has no adapters, does not say how they act, or has trained more than they hold.
        Unsupported: They are of a kind that the loader of peft or Diffusers does not take.
    """
    if checkpoint.format == PEFT:
        raise Mismatch(f"{checkpoint.location} is in peft's format already.", remedy="--to hf merges it into its base.")
    if not checkpoint.has_adapters:
        raise Mismatch(f"{checkpoint.location} has no LoRA adapters.", remedy="--to hf writes the whole model.")
    tensors = select(checkpoint, options, inside_only=True)
    if getattr(checkpoint.args, lora.ALPHA, None):
        _require_frozen_base(checkpoint, options)
        adapter = translate_adapter(checkpoint, options, tensors)
    else:
        adapter = _of_plain_job(checkpoint, options, tensors)

    files: dict[str, Writer] = {}
    if "_class_name" in adapter.model_config:
        tensors = _for_diffusers(adapter)
        files["pytorch_lora_weights.safetensors"] = functools.partial(write_weights, tensors)
    else:
        tensors = {f"base_model.model.{name}": tensor for name, tensor in adapter.tensors.items()}
        files["adapter_model.safetensors"] = functools.partial(write_weights, tensors)
        config = {**adapter.config, lora.TRANSPOSED: bool(adapter.config[lora.TRANSPOSED]), "inference_mode": True}
        files["adapter_config.json"] = json_file(config, sort_keys=False)  # of two patterns, the first counts
    check_storable(tensors)
    return Export(files, len(tensors), size_of(tensors), supersedes=r"adapter_model\.bin")


def _of_plain_job(checkpoint: Checkpoint, options: ExportOptions, tensors: Tensors) -> HfAdapter:
    configs = recorded_adapters(checkpoint)
    if not configs:
        raise Mismatch(
            f"{checkpoint.location} does not record how its adapters act. A save does if peft's model is the outermost "
            "one, and its adapters are neither merged, switched off nor scaled unevenly.",
            remedy="Load it into the model, and use peft's save_pretrained.",
        )
    if options.vocab_size:
        raise Mismatch("--vocab-size cannot change a plain job's adapter.", remedy="Leave it out.")
    config, *others = configs.values()
    if others or config["peft_type"] != "LORA" or config.get("trainable_token_indices"):
        kinds = format_list(f"{name} ({each['peft_type']})" for name, each in configs.items())
        raise Unsupported(
            f"Only one LoRA without trainable tokens can be written, and {checkpoint.location} has {kinds}.",
            remedy="Load it into the model, and use peft's save_pretrained.",
        )
    _require_whole_adapter(checkpoint)
    model_config = carried_config(checkpoint)
    is_repeated = lora.start_of(config) in _REPEATED_STARTS and "_class_name" not in model_config
    if not lora.keeps_base(config) and not is_repeated:
        raise Unsupported(
            f"The run began with {lora.start_of(config)}, which changed the base's weights. Loading an adapter "
            "would not change them in the same way.",
            remedy="--to hf writes the whole model, with the adapters merged.",
        )
    adapter_tensors = {}
    whole = [name for name in tensors if _is_trained_bias(name, config)]
    whole += _resized_embeddings(checkpoint, options, config, tensors)
    for name, tensor in tensors.items():
        if is_adapter(name):
            adapter_tensors[_ADAPTER_NAME.sub(lambda match: match[1] or match[2], name)] = tensor
        elif lora.TRAINED_COPY in name:
            adapter_tensors[lora.without_peft(name)] = tensor
        elif name in whole:
            adapter_tensors[name] = tensor
    _require_frozen_base(checkpoint, options, kept=whole, trainable=config.get(lora.ALSO_TRAINED, ()))
    return HfAdapter(model_config, _as_peft_saves(config, model_config, options.like), adapter_tensors)


def _require_whole_adapter(checkpoint: Checkpoint) -> None:
    lacking = [name for name in checkpoint.caveats.left_out if lora.is_of_peft(name)]
    if lacking:
        raise Mismatch(
            f"{checkpoint.location} lacks frozen tensors of its adapter: {format_list(lacking)}.",
            remedy="Load it into a model that has their values, and save again.",
        )


def _as_peft_saves(config: Config, model_config: Config, like: Location | None) -> Config:
    """Return the adapter's config as peft saves it, with what `AutoPeftModel` needs to find the base and its class."""
    settings = {key: value for key, value in config.items() if key not in (lora.ALSO_TRAINED, lora.LAYERS, lora.ORDER)}
    if like:
        settings[lora.BASE] = portable_name(like)
    classes = model_config.get("architectures")
    if classes and not config.get("task_type"):
        settings["auto_mapping"] = {"base_model_class": classes[0], "parent_library": "transformers"}
    return settings


def _resized_embeddings(checkpoint: Checkpoint, options: ExportOptions, config: Config, tensors: Tensors) -> list[str]:
    """List the embedding and the head if the run resized them.

    After `resize_token_embeddings`, the base no longer has the run's.
    """
    rows = vocabulary_of(carried_config(checkpoint))
    base = str(options.like or config.get(lora.BASE))
    base_rows = rows and vocabulary_of(installed_config(base))
    if not base_rows:  # the save has kept the config of the folder that the model came from
        base_rows = vocabulary_of(files_of(checkpoint).settings_in(SOURCE_CONFIG))
    if not rows or base_rows == rows:
        return []
    names = [name for name, tensor in tensors.items() if tensor.shape[:1] == (rows,) and not is_adapter(name)]
    if not names and not base_rows:
        raise Mismatch(
            f"{checkpoint.location} left its embedding out, and does not tell whether the base has its {rows} tokens.",
            remedy="Name the base with --like.",
        )
    if not names:
        raise Mismatch(
            f"The run had {rows} tokens and its base has {base_rows}, but the save left the embedding out.",
            remedy="Save without only_trainable, or add the embedding to peft's modules_to_save.",
        )
    if not base_rows:
        log.info("The embedding goes along, since the run may have added tokens. --like names the base, and tells.")
    return [name for name in names if lora.FROZEN_COPY not in name]


def _is_trained_bias(name: str, config: Config) -> bool:
    ending = {"all": ".bias", "lora_only": ".base_layer.bias"}.get(config.get("bias", "none"))
    return ending is not None and name.endswith(ending)


def _require_frozen_base(
    checkpoint: Checkpoint, options: ExportOptions, kept: Collection[str] = (), trainable: Collection[str] = ()
) -> None:
    """Raise if the run trained weights of the base too.

    The optimizer has state for whatever was trained. A plain job's save also lists what was trainable.
    """
    stepped = [name for part, named in checkpoint.tensors.items() if part not in WEIGHT_PARTS for name in named]
    names = unprefixed(options.prefix, dict.fromkeys([*stepped, *trainable]))
    lost = [name for name in names if not lora.is_of_peft(name) and name not in kept]
    if lost:
        raise Mismatch(
            f"The run also trained {format_list(lost)}, for which an adapter has no place.",
            remedy="--to hf writes the whole model, with the adapters merged.",
        )


def _for_diffusers(adapter: HfAdapter) -> dict[str, LazyTensor]:
    """Return the adapter's tensors for Diffusers.

    Its loaders take alpha to equal the rank, so the run's scale goes into the matrices.

    Older ones give all layers one alpha whatever their ranks, so each is padded with zeros to the highest.
    """
    strength = lora.Strength.of(adapter.config)
    whole, layers = lora.split(adapter.tensors)
    has_others = bool(whole) or any(layer.is_of_embedding for layer in layers)
    if strength is None or has_others or not layers or strength.parameters or strength.blocks > 1:
        raise Unsupported(
            "Diffusers loads only plain adapters of linear layers and convolutions, and no modules trained whole.",
            remedy="--to hf writes the whole model, with the adapters merged.",
        )
    component = "unet" if adapter.model_config["_class_name"].startswith("UNet") else "transformer"
    rank = max(layer.a.shape[0] for layer in layers)
    tensors = {}
    for layer in layers:
        module = f"{component}.{layer.module}"
        scale = strength.scale_of(layer.module, rank=layer.a.shape[0])
        tensors[f"{module}.lora_A.weight"] = layer.a.with_rows(rank)
        tensors[f"{module}.lora_B.weight"] = _with_columns(_scaled(module, layer.b, scale), rank)
        if layer.bias is not None:
            tensors[f"{module}.lora_B.bias"] = _scaled(module, layer.bias, scale)
        if layer.magnitudes is not None:
            tensors[f"{module}.lora_magnitude_vector"] = layer.magnitudes
    return tensors


def _with_columns(tensor: LazyTensor, columns: int) -> LazyTensor:
    rows, present, *kernel = tensor.shape
    if present == columns:
        return tensor
    return concatenate([tensor, zeros(tensor.dtype, (rows, columns - present, *kernel))], dim=1)


def _scaled(name: str, tensor: LazyTensor, scale: float) -> LazyTensor:
    matrix = tensor.reshaped((tensor.shape[0], tensor.numel // tensor.shape[0]))
    rows = functools.partial(_scaled_rows, name, matrix, scale)
    return computed(name, tensor.dtype, matrix.shape, rows).reshaped(tensor.shape)


def _scaled_rows(name: str, matrix: LazyTensor, scale: float, first: int, count: int) -> torch.Tensor:
    return reader.read(name, matrix.narrow(0, first, count)).float() * scale
