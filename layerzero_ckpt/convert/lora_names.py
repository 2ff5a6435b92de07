"""The names of a LoRA run of MindSpeed-LLM or MindSpeed-MM, which keep the model twice in peft's wrapper."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.export_plan import ExportOptions
from layerzero_ckpt.sharding.index import MODEL

_PEFT = "base_model.model"
_SECOND_PATH = "module."


def has_two_paths(checkpoint: Checkpoint) -> bool:
    """Return whether each weight is stored under peft's name, and again under `module.`."""
    weights = checkpoint.tensors[MODEL]
    second_names = [name for name in weights if name.startswith(_SECOND_PATH)]
    first_names = (f"{_PEFT}.{name.removeprefix(_SECOND_PATH)}" for name in second_names)
    return bool(second_names) and all(name in weights for name in first_names)


def is_inside_peft(checkpoint: Checkpoint) -> bool:
    """Return whether all weights are under peft's prefix, as those of a plain job's `PeftModel` are."""
    return all(name.startswith(f"{_PEFT}.") for name in checkpoint.tensors[MODEL])


def with_one_path(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with each tensor under peft's name alone."""
    tensors = {}
    for part, named in checkpoint.tensors.items():
        tensors[part] = {name: tensor for name, tensor in named.items() if not name.startswith(_SECOND_PATH)}
    return dataclasses.replace(checkpoint, tensors=tensors)


def inside_peft(options: ExportOptions) -> ExportOptions:
    """Return the options with a --prefix that also removes peft's prefix, which MindSpeed's own files do not have."""
    if options.prefix is None:
        return dataclasses.replace(options, prefix=_PEFT)
    if f"{options.prefix}.".startswith("base_model."):
        return options
    return dataclasses.replace(options, prefix=_PEFT if options.prefix == "module" else f"{_PEFT}.{options.prefix}")
