"""A LoRA run on its way to a target that is loaded as one model: its base is found, and its adapters are merged."""

from __future__ import annotations

import dataclasses
import os
from contextlib import suppress

import torch

from layerzero_ckpt.convert.completeness import compare_with_base
from layerzero_ckpt.errors import CheckpointError, Mismatch
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.export_plan import ExportOptions
from layerzero_ckpt.formats.hf.adapter_writer import recorded_adapters
from layerzero_ckpt.formats.model_files import local_folder
from layerzero_ckpt.formats.registry import open_offline
from layerzero_ckpt.io.locations import Location, is_in_another_store
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models import lora, lora_merge
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.megatron.known_arguments import IGNORE_FLAG
from layerzero_ckpt.models.megatron.names import plain_name
from layerzero_ckpt.models.wrapper_names import bare_name, is_adapter, is_peft_copy
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors import reader

_STATISTICS = (".running_mean", ".running_var")
_RUNNING_STATS = "track_running_stats"  # BatchNorm's argument
_BASE_ARGUMENTS = ("load_base_model", "pretrained_checkpoint", "load")


def strengths_of(checkpoint: Checkpoint) -> dict[str | None, lora.Strength]:
    """Find how the active adapters act, by MindSpeed's arguments or by what a plain job's save recorded.

    The keys are the adapters' names, or None if the model has only one. The result is empty if they cannot be merged.
    """
    if getattr(checkpoint.args, lora.ALPHA, None):
        return {None: lora.Strength.of_arguments(vars(checkpoint.args))}
    configs = recorded_adapters(checkpoint)
    strengths: dict[str | None, lora.Strength] = {}
    for name, config in configs.items():
        if len(configs) > 1 and _is_inactive(config):
            continue
        strength = lora.Strength.of(config)
        if strength is None:
            return {}
        strengths[name if len(configs) > 1 else None] = strength
    if len(strengths) < 2:
        return strengths
    active = [configs[str(name)] for name in strengths]
    if not any(config.get("use_dora") for config in active):
        return strengths
    # A DoRA also rescales what the adapters before it have added. In peft's merge, their biases escape that.
    order = active[0].get(lora.ORDER)
    if not order or any(config.get("lora_bias") for config in active):
        return {}
    return {name: strengths[name] for name in order if name in strengths}


def _is_inactive(config: Config) -> bool:
    """Tell whether a save has recorded zeros for an adapter's alphas, as it does for one that was not active."""
    return config.get(lora.ALPHA) == 0 and not any((config.get("alpha_pattern") or {}).values())


def can_merge(checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint has adapters and other weights, and says how strongly the adapters act."""
    has_both = checkpoint.has_adapters and not all(map(is_adapter, checkpoint.tensors[MODEL]))
    return has_both and bool(strengths_of(checkpoint))


def refuse_unmergeable(checkpoint: Checkpoint, prefix: str | None) -> None:
    """Raise `Mismatch` for a plain job's adapters that do more than add one product to each weight."""
    chosen = [name for name in checkpoint.tensors[MODEL] if not prefix or name.startswith(f"{prefix}.")]
    if any(map(is_adapter, chosen)) and recorded_adapters(checkpoint) and not strengths_of(checkpoint):
        raise Mismatch(
            f"{checkpoint.location} has adapters that cannot be merged. Only active LoRAs can, without aLoRA, Arrow, "
            "QALoRA or replicated layers. DoRA beside another adapter needs a save that records their order, and "
            "no lora_bias.",
            remedy="Write them with --to peft, or merge them with peft's merge_and_unload.",
        )


def recorded_base(checkpoint: Checkpoint) -> Location | None:
    """Return the base that a save of adapters names, if it is still there."""
    place = checkpoint.metadata.base
    if place is None and checkpoint.caveats.left_out:  # peft notes where from_pretrained found it
        noted = (config.get(lora.BASE) or "" for config in recorded_adapters(checkpoint).values())
        place = next((path for path in noted if os.path.isabs(path)), None)
    if place is None or is_in_another_store(place, checkpoint.location) or not locate(place).stat():
        return None
    log.info("The base of %s is %s.", checkpoint.location, place)
    return locate(place)


def refuse_another_base(checkpoint: Checkpoint, like: Location | None) -> None:
    """Raise `Mismatch` if the base that a plain job's adapter would name is at hand, and is not the run's."""
    names = (*checkpoint.tensors[MODEL], *checkpoint.caveats.left_out)
    adapted = next((name for name in names if name.endswith(".base_layer.weight")), None)
    for config in recorded_adapters(checkpoint).values():
        place = str(like or config.get(lora.BASE) or "")
        if not adapted or not lora.keeps_base(config) or not os.path.isdir(place):
            continue
        if not all(compare_with_base(checkpoint, [adapted], locate(place)).values()):
            raise Mismatch(
                f"The adapter names {place} as its base, but the run had other values in {bare_name(adapted)}, so it "
                "would compute something else there.",
                remedy="Name the right base with --like, or write the whole model with --to hf.",
            )


def refuse_moved_statistics(checkpoint: Checkpoint, options: ExportOptions) -> None:
    """Raise `Mismatch` unless the base has the run's BatchNorm statistics. Training moves them in frozen layers too."""
    names = []
    for name in (*checkpoint.tensors[MODEL], *checkpoint.caveats.left_out):
        is_chosen = not options.prefix or name.startswith(f"{options.prefix}.")
        if is_chosen and name.endswith(_STATISTICS) and not is_peft_copy(name):
            names.append(name)
    if not names or _RUNNING_STATS in options.ignore_argument:
        return
    named = [config.get(lora.BASE) for config in recorded_adapters(checkpoint).values()]
    bases = [options.like, *map(local_folder, named), recorded_base(checkpoint)]
    base = next(filter(None, bases), None)
    is_same = compare_with_base(checkpoint, names, base) if base else {}
    moved = [bare_name(name) for name, same in is_same.items() if not same]
    unproved = [bare_name(name) for name in names if name not in is_same]
    remedy = (
        "--to hf writes the whole model. An adapter keeps the statistics of the layers in peft's modules_to_save. For "
        f"one without them, pass {IGNORE_FLAG} {_RUNNING_STATS}."
    )
    if moved:
        raise Mismatch(f"The run moved {format_list(moved)}, for which an adapter has no place.", remedy=remedy)
    if unproved:
        raise Mismatch(
            f"The run may have moved {format_list(unproved)}, for which an adapter has no place.",
            remedy=f"Name the base with --like, and they are compared. {remedy}",
        )


def without_frozen_copies(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint without peft's frozen copies of modules that are trained whole.

    A merge has no use for them, and a base may not have them.
    """
    left_out = {}
    for name, record in checkpoint.caveats.left_out.items():
        # The frozen copy of a tied embedding is still the model's head.
        if not all(lora.FROZEN_COPY in spelling for spelling in (name, *record.aliases)):
            left_out[name] = record
    return dataclasses.replace(checkpoint, caveats=dataclasses.replace(checkpoint.caveats, left_out=left_out))


def holds_only_adapters(checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint has only adapters and records nothing of its base, like MindSpeed's own saves."""
    has_base_weights = any(".base_layer." in name for name in checkpoint.tensors[MODEL])
    return checkpoint.has_adapters and not has_base_weights and not checkpoint.caveats.left_out


def on_unproved_base(checkpoint: Checkpoint, location: Location, *, allow_other: bool) -> Checkpoint:
    """Return a save of adapters that records no base, with this base's weights, under the names without wrappers."""
    base, _ = open_offline(location, None, "--base <the folder of iteration {}>")
    base.require_plain_weights()
    if base.has_adapters or base.find_diverged().get(MODEL):
        raise Mismatch(f"{base.location} is no base: it has adapters, or different copies of some weights.")
    if not allow_other:
        _compare_with_named_base(checkpoint, base)
    weights = {bare_name(name): tensor for name, tensor in base.state_dict().items()}
    for name, tensor in checkpoint.state_dict().items():
        weights[bare_name(name)] = tensor
    return checkpoint.with_weights(weights)


def _compare_with_named_base(checkpoint: Checkpoint, given: Checkpoint) -> None:
    """Raise `Mismatch` if the base that a run's arguments name is still there, and has other weights than `given`."""
    named = _named_base(checkpoint)
    if named is None:
        log.info("The base that %s names is not here, so %s takes its place.", checkpoint.location, given.location)
        return
    if str(named.location) == str(given.location):
        return
    expected = {plain_name(bare_name(name)): tensor for name, tensor in named.state_dict().items()}
    for name, tensor in given.state_dict().items():
        other = expected.get(plain_name(bare_name(name)))
        if other is None or other.shape != tensor.shape:  # as for a padded vocabulary
            continue
        narrower = min(tensor.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
        if not reader.equal(name, tensor.cast(narrower), other.cast(narrower)):
            raise Mismatch(
                f"The run's arguments name {named.location} as its base, and {given.location} has other values in "
                f"{name}.",
                remedy="Name the run's base in --base. If that folder has changed since, or if the adapters are meant "
                "for another model, pass --allow-other-base.",
            )


def _named_base(checkpoint: Checkpoint) -> Checkpoint | None:
    """Open the first checkpoint without adapters that a run's arguments name, if one is still there."""
    for argument in _BASE_ARGUMENTS:
        folder = local_folder(getattr(checkpoint.args, argument, None))
        if folder is None:
            continue
        with suppress(CheckpointError):
            base, _ = open_offline(folder, None, "")
            if not base.has_adapters:
                return base
    return None


def merged(checkpoint: Checkpoint, options: ExportOptions) -> Checkpoint:
    """Return the plain model that computes what the chosen part of the checkpoint does."""
    part = options.part or MODEL
    strengths = strengths_of(checkpoint)
    # The target rounds each sum, once, unless the model keeps that weight in fp32.
    dtype = options.dtype and torch.promote_types(options.dtype, torch.float32)
    if None in strengths:
        weights = lora_merge.merge(checkpoint.state_dict(part), strengths[None], dtype)
    else:
        active = {str(name): strength for name, strength in strengths.items()}
        weights = lora_merge.merge_several(checkpoint.state_dict(part), active, dtype)
    log.info("The LoRA adapters are merged into their base. For Megatron's formats, --keep-adapters keeps them apart.")
    return dataclasses.replace(checkpoint, tensors={MODEL: weights, part: weights})
