"""A model of transformers on its way to DCP: it gets the names and the shapes that it has in the job that loads it."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
from collections import defaultdict

from layerzero_ckpt.errors import Unsupported, UsageError
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.dcp.trainers import MINDSPEED_LLM, MINDSPEED_MM
from layerzero_ckpt.formats.export_plan import PACKED, ExportOptions
from layerzero_ckpt.formats.hf.by_class import empty_model
from layerzero_ckpt.formats.hf.translation import carried_config
from layerzero_ckpt.formats.hf.unloaded import mtp_tensors
from layerzero_ckpt.formats.tracker import RELEASE
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models import stacked_experts
from layerzero_ckpt.models.mapping.family import Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.stacked_experts import Layout
from layerzero_ckpt.models.transformers_names import as_loaded
from layerzero_ckpt.sharding.index import MODEL

# MindSpeed-MM's other classes with experts keep them with the inputs first.
_OUTPUTS_FIRST_IN_MM = ("gemma4", "minimax_m3_vl")
_SEPARATE_EXPERT = re.compile(r"\.experts\.[0-9]+\.")


def for_trainer(checkpoint: Checkpoint, options: ExportOptions, output: Location) -> tuple[Checkpoint, ExportOptions]:
    """Give a folder of transformers the form that its trainer loads. Any other source stays as it is.

    Raises:
        UsageError: --trainer is given for another source.
        Unsupported: The form that MindSpeed-MM gives the experts is not known.
    """
    stored = checkpoint.under_own_names
    config = carried_config(checkpoint)
    if stored is None or "model_type" not in config:
        if options.trainer:
            raise UsageError("--trainer is for a source that is a folder of transformers.", remedy="Leave it out.")
        return checkpoint, options

    trainer = options.trainer or _usual_trainer(config)
    if not options.trainer:
        log.info("The output is for the FSDP2 trainer of %s. --trainer names another.", trainer)
    tensors = _as_in_memory(stored.tensors[MODEL], config)
    if trainer == MINDSPEED_MM:
        tensors = _with_experts_of_mm(tensors, config)
    elif options.experts == PACKED:
        tensors = stacked_experts.in_layout(tensors, Layout.FLAT)
    # MindSpeed-MM loads only what a tracker names.
    release = options.release or (trainer == MINDSPEED_MM and output.name != RELEASE)
    return stored.with_weights(tensors), dataclasses.replace(options, trainer=trainer, release=release, experts=None)


def _usual_trainer(config: Config) -> str:
    is_language_model = any(str(name).endswith("ForCausalLM") for name in config.get("architectures") or ())
    return MINDSPEED_LLM if is_language_model and "vision_config" not in config else MINDSPEED_MM


def _as_in_memory(stored: Tensors, config: Config) -> Tensors:
    """Return what `state_dict()` has after `from_pretrained`, and the MTP layers, which some trainers add."""
    if importlib.util.find_spec("transformers") is None:
        raise Unsupported("Only transformers can tell a model's names in memory.", remedy="Install it.")
    model = empty_model(config)
    if model is None:  # a model with code of its own has the names of its files
        return stored
    weights = model.state_dict(keep_vars=True)
    tensors = {**mtp_tensors(config, stored), **as_loaded(model, weights.keys(), stored).tensors}
    tied_names = defaultdict(list)
    for name, weight in weights.items():
        tied_names[id(weight)].append(name)
    for names in tied_names.values():
        present = [tensors[name] for name in names if name in tensors]
        for name in names if present else ():
            tensors.setdefault(name, present[0])
    return tensors


def _with_experts_of_mm(tensors: Tensors, config: Config) -> Tensors:
    layout = Layout.OUTPUTS_FIRST if config["model_type"] in _OUTPUTS_FIRST_IN_MM else Layout.INPUTS_FIRST
    tensors = stacked_experts.in_layout(tensors, layout)
    separate = [name for name in tensors if _SEPARATE_EXPERT.search(name)]
    if separate:  # its stock load would pass over them, and train on without
        raise Unsupported(
            f"How MindSpeed-MM stacks the experts of {config['model_type']} is not known ({format_list(separate, 1)}).",
            remedy="Use its own hf_to_dcp, or keep them separate with --trainer pytorch.",
        )
    return tensors
