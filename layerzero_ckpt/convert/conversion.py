"""From any source to any target: checks the request, plans it, and publishes the output."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager

from layerzero_ckpt.convert import adapter_folder, adapters, lora_names
from layerzero_ckpt.convert.average import Averaging, averaged
from layerzero_ckpt.convert.completeness import Remedies, require_all_layers, require_complete
from layerzero_ckpt.convert.destination import check_destination, publish
from layerzero_ckpt.convert.for_trainers import for_trainer
from layerzero_ckpt.convert.targets import TARGETS, Target
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import DCP, FULL, HF, OURS, PEFT, TORCH_DIST, format_of
from layerzero_ckpt.formats.export_plan import Export, ExportOptions, Progress
from layerzero_ckpt.formats.hf.by_class import has_model_code
from layerzero_ckpt.formats.hf.translation import carried_config
from layerzero_ckpt.formats.native.ranked import RankedCheckpoint
from layerzero_ckpt.formats.registry import open_offline, with_recovery_hint
from layerzero_ckpt.formats.save_roots import folders
from layerzero_ckpt.formats.sections import with_sections_for
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.families.registry import trained_module
from layerzero_ckpt.sharding.index import MODEL


def convert(
    source: Location,
    destination: Location,
    to: str,
    options: ExportOptions,
    *,
    iteration: int | None,
    flag: str,
    force: bool,
    progress: Callable[[int], AbstractContextManager[Callable[[int], None]]],
    adjust: Callable[[Checkpoint, ExportOptions], ExportOptions] | None = None,
    remedies: Remedies | None = None,
    averaging: Averaging | None = None,
) -> tuple[Checkpoint, Export]:
    """Write a checkpoint in another format or layout, in one process and with bounded memory.

    Args:
        source: A save root, one checkpoint's folder, or a file.
        destination: The file or the folder to write.
        to: The name of the format to write: a key of `TARGETS`.
        options: What shapes the output.
        iteration: Which one to take from a save root. None is the one that a resume would take.
        flag: How messages tell the user to choose an iteration, such as "--iteration {}".
        force: Whether to overwrite an earlier output.
        progress: Given the number of bytes to write, opens the display of progress.
        adjust: Settles the options that depend on the source, once that is open.
        remedies: What to do if the source is partial, or its ranks disagreed.
        averaging: Further checkpoints, if the mean of all is to be written.

    Returns:
        The checkpoint that was converted, and the plan that was written.

    Raises:
        UsageError: The options or the destination do not suit the target.
        Mismatch: There is no such checkpoint, or it does not fit the options.
        CorruptCheckpoint: The source is damaged.
        Unsupported: The target cannot hold the source.
        StorageError: The file system or the object store refused.
    """
    target = TARGETS[to]
    target.check_request(destination, options)
    check_destination(destination, is_file=target.is_file, force=force)
    checkpoint, ref = open_offline(source, iteration, flag)
    # One file has no description that a copy could lose, and that of --like may tell the size of its blocks.
    if checkpoint.format != FULL or not (target.is_tensor_set or target.name == HF):
        checkpoint.require_plain_weights()
    with with_recovery_hint(ref, flag):
        if adjust:
            options = adjust(checkpoint, options)
        remedies = remedies or Remedies()
        if averaging:
            checkpoint = averaged(checkpoint, averaging, destination, options, remedies)
            remedies = dataclasses.replace(remedies, base=None)
        wants_base = (remedies.base or _is_one_model(target, remedies)) and not target.is_adapter
        if wants_base and adapter_folder.is_without_base(checkpoint):
            checkpoint, options = _adapter_on_base(checkpoint, target, options, remedies.base)
        else:
            checkpoint = _whole(checkpoint, target, options, remedies)
        if target.name != OURS or not isinstance(checkpoint, RankedCheckpoint):  # rank files keep their layout
            checkpoint = with_sections_for(checkpoint)
        if target.name == DCP:
            checkpoint, options = for_trainer(checkpoint, options, destination)
        options = _with_plain_prefix(checkpoint, target, options)
        if target.name != OURS and lora_names.has_two_paths(checkpoint):
            checkpoint = lora_names.with_one_path(checkpoint)
            if options.prefix or not target.is_tensor_set:
                options = lora_names.inside_peft(options)
        must_merge = _must_merge(target, options, remedies)
        merges = must_merge and adapters.can_merge(checkpoint)
        if must_merge and not merges:
            adapters.refuse_unmergeable(checkpoint, options.prefix)
        if merges:
            checkpoint = adapters.merged(checkpoint, options)
        if (merges or target.is_adapter) and lora_names.is_inside_peft(checkpoint):
            options = lora_names.inside_peft(options)
        # The export to transformers has a check of its own, and our own format keeps what `verify` needs to tell.
        if target.name not in (HF, PEFT, OURS) and not adapters.holds_only_adapters(checkpoint):
            require_all_layers(checkpoint, remedies)
        export = target.plan(checkpoint, options, destination)
        if target.is_adapter:
            adapters.refuse_another_base(checkpoint, options.like)
            adapters.refuse_moved_statistics(checkpoint, options)
        with progress(export.nbytes) as advance:
            publish(export, destination, checkpoint.location, Progress(advance, remedies.allow_nan))
    if not options.release:
        _warn_if_hidden(destination, target)
    return checkpoint, export


def _is_one_model(target: Target, remedies: Remedies) -> bool:
    """Return whether the output is to be loaded as a whole model by another program."""
    is_partial = target.is_tensor_set or target.is_adapter or remedies.allow_partial
    return target.name != OURS and not is_partial


def _must_merge(target: Target, options: ExportOptions, remedies: Remedies) -> bool:
    """Return whether any adapters are to be added to their weights."""
    return _is_one_model(target, remedies) and not options.keep_adapters


def _adapter_on_base(
    checkpoint: Checkpoint, target: Target, options: ExportOptions, given: Location | None
) -> tuple[Checkpoint, ExportOptions]:
    """Complete peft's folder. Its base stands in for --like where only a folder gives Megatron's names, or code."""
    base = adapter_folder.base_of(checkpoint, given)
    checkpoint = adapter_folder.on_base(checkpoint, base, options.like)
    if "like" in target.options and (target.name != HF or has_model_code(carried_config(checkpoint))):
        options = dataclasses.replace(options, like=options.like or base)
    return checkpoint, options


def _whole(checkpoint: Checkpoint, target: Target, options: ExportOptions, remedies: Remedies) -> Checkpoint:
    """Return the source with what it left to a base, if the user names a base or the target needs one."""
    if target.name != OURS and remedies.base and adapters.holds_only_adapters(checkpoint):
        checkpoint = require_complete(checkpoint, target, options, dataclasses.replace(remedies, base=None))
        return adapters.on_unproved_base(checkpoint, remedies.base, allow_other=remedies.allow_other_base)
    if _must_merge(target, options, remedies) and adapters.strengths_of(checkpoint):
        checkpoint = adapters.without_frozen_copies(checkpoint)
    if _is_one_model(target, remedies) and not remedies.base:
        remedies = dataclasses.replace(remedies, base=adapters.recorded_base(checkpoint))
    return require_complete(checkpoint, target, options, remedies)


def _warn_if_hidden(destination: Location, target: Target) -> None:
    """Warn if --force leaves a checkpoint of another format in the folder, which a reader may find first."""
    if target.is_file or target.is_save_root or target.is_adapter:
        return
    if folders(destination) or format_of(destination) != target.name:
        log.warning("%s holds another checkpoint too, and layerzero-ckpt reads that one. Move one away.", destination)


def _with_plain_prefix(checkpoint: Checkpoint, target: Target, options: ExportOptions) -> ExportOptions:
    """Return the options with the prefix that the user has left out, if the target's loader wants the names without it.

    An empty prefix asks for the names as they are.
    """
    if options.prefix is not None:
        return dataclasses.replace(options, prefix=options.prefix or None)
    if target.is_tensor_set or target.name in (OURS, TORCH_DIST):  # MindSpeed-MM's own torch_dist keys have it
        return options
    prefix = trained_module(checkpoint.tensors[MODEL], vars(checkpoint.args) if checkpoint.args else {})
    if prefix:
        log.info("The model is taken to be %s. --prefix names another.", prefix)
    return dataclasses.replace(options, prefix=prefix)
