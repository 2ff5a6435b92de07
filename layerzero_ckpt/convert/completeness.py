"""Before a conversion: the source must hold the whole model, and one value for each tensor."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layerzero_ckpt.convert.targets import Target
from layerzero_ckpt.errors import CheckpointError, Mismatch, UsageError
from layerzero_ckpt.formats.caveats import LeftOut, digest_of, shard_crc
from layerzero_ckpt.formats.checkpoint import WEIGHT_PARTS, Checkpoint
from layerzero_ckpt.formats.discovery import OURS
from layerzero_ckpt.formats.expert_forms import ExpertForms, in_forms, with_separate_experts
from layerzero_ckpt.formats.export_plan import ExportOptions, lacking_layers, top_modules
from layerzero_ckpt.formats.hf.adapter_writer import recorded_adapters
from layerzero_ckpt.formats.hf.by_class import empty_model
from layerzero_ckpt.formats.hf.translation import carried_config
from layerzero_ckpt.formats.native.ranked import RankedCheckpoint
from layerzero_ckpt.formats.registry import open_offline
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models import lora
from layerzero_ckpt.models.transformers_names import as_loaded
from layerzero_ckpt.models.wrapper_names import bare_name, is_video_encoder
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor


@dataclass(frozen=True)
class Remedies:
    """What the user has said about a source that is partial, whose ranks disagreed, or that holds NaN.

    Attributes:
        base: The model that has the tensors which the save left out.
        allow_partial: Whether to write a partial model without its base.
        take_first_copy: Globs for the tensors of whose different copies the first will do.
        allow_nan: Whether to write tensors that hold NaN.
        allow_other_base: Whether `base` may differ from the one that a save without digests names.
    """

    base: Location | None = None
    allow_partial: bool = False
    take_first_copy: Sequence[str] = ()
    allow_nan: bool = False
    allow_other_base: bool = False


class _Divergence(NamedTuple):
    name: str
    description: str


def require_complete(checkpoint: Checkpoint, target: Target, options: ExportOptions, remedies: Remedies) -> Checkpoint:
    """Check that the output will be one whole model.

    Args:
        checkpoint: The source.
        target: The format to write.
        options: The conversion's options.
        remedies: What the user allows.

    Returns:
        The checkpoint to convert. With a base, that has the tensors which the save left out.

    Raises:
        Mismatch: The source is partial or has unequal copies, and `remedies` do not cover that; or the base is wrong.
        UsageError: There is no use for a base.
    """
    keeps_rank_files = target.name == OURS and isinstance(checkpoint, RankedCheckpoint)
    if keeps_rank_files:  # and with them each rank's copy, and the digests
        if remedies.base:
            raise UsageError(
                "--base has no meaning for --to layerzero, which keeps the checkpoint as partial as it is."
            )
        return checkpoint
    _require_one_value(checkpoint, target, options, remedies.take_first_copy)
    if options.part not in (None, *WEIGHT_PARTS):
        return checkpoint
    if remedies.base:
        checkpoint = _completed_from(checkpoint, remedies.base)
    left_out = checkpoint.caveats.left_out
    if left_out and not target.is_adapter:
        if not target.is_tensor_set and not remedies.allow_partial:
            _require_whole_modules(checkpoint)
        names = format_list(left_out)
        log.warning("The output is partial: the save left %s to a base model, which --base can add.", names)
    return checkpoint


def require_all_layers(checkpoint: Checkpoint, remedies: Remedies) -> None:
    """Raise `Mismatch` if the source lacks layers that its arguments promise, unless the user wants the rest."""
    lacking = lacking_layers(checkpoint)
    if lacking and not remedies.allow_partial:
        raise Mismatch(f"{checkpoint.location}: {lacking}.", remedy="--allow-partial writes the layers that it has.")
    if lacking:
        log.warning("%s: %s.", checkpoint.location, lacking)


def _require_whole_modules(checkpoint: Checkpoint) -> None:
    """Raise if a module of the output lacks tensors.

    A frozen VAE beside a video model is a model of its own, and the video model is whole without it.
    """
    stored_modules = set(top_modules(checkpoint.tensors[MODEL]))
    lacking = [name for name in checkpoint.caveats.left_out if name.partition(".")[0] in stored_modules]
    if not any(map(is_video_encoder, checkpoint.tensors[MODEL])):  # under peft, all are in one top module
        lacking = [name for name in lacking if not is_video_encoder(name)]
    if lacking:
        where = f", which was in {checkpoint.metadata.base}" if checkpoint.metadata.base else ""
        raise Mismatch(
            f"{checkpoint.location} is partial: its save left {format_list(lacking)} to a base model{where}.",
            remedy="Name that with --base, or pass --allow-partial to write the rest alone.",
        )


def _require_one_value(
    checkpoint: Checkpoint, target: Target, options: ExportOptions, take_first_copy: Sequence[str]
) -> None:
    divergences = _divergences(checkpoint, target, options.part)
    refused = []
    for name, description in divergences:
        if not any(fnmatch.fnmatchcase(name, glob) for glob in take_first_copy):
            refused.append(description)
    if refused:
        raise Mismatch(
            f"{checkpoint.location} holds different copies of some tensors, and the output has room for one: "
            f"{format_list(refused)}.",
            remedy="To take the first, pass --take-first-copy GLOB.",
        )
    if divergences:
        taken = format_list(divergence.description for divergence in divergences)
        log.warning("The first of several different copies is taken: %s.", taken)


def _divergences(checkpoint: Checkpoint, target: Target, chosen_part: str | None) -> list[_Divergence]:
    """Return the tensors that will be written, and of which the ranks saved different copies."""
    diverged = checkpoint.find_diverged()
    writes_all_parts = chosen_part is None and target.has_all_parts
    parts = list(diverged) if writes_all_parts else [chosen_part or MODEL]
    divergences = []
    for part in parts:
        for name, difference in diverged.get(part, {}).items():
            divergences.append(_Divergence(name, f"{name} ({part}) {difference}"))
    if chosen_part == EMA:  # it is completed with the weights that have no average
        averaged = checkpoint.tensors.get(EMA, {})
        for name, difference in diverged.get(MODEL, {}).items():
            if name not in averaged:
                divergences.append(_Divergence(name, f"{name} {difference}"))
    return divergences


def _completed_from(checkpoint: Checkpoint, base_location: Location) -> Checkpoint:
    if not checkpoint.caveats.left_out:
        raise UsageError(f"{checkpoint.location} records no tensors that it left to a base: leave out --base.")
    base, _ = open_offline(base_location, None, "--base <the folder of iteration {}>")
    base.require_plain_weights()
    base = in_forms(base, ExpertForms.of({name: record.shape for name, record in checkpoint.caveats.left_out.items()}))
    base = _as_in_memory(base, checkpoint)
    weights = dict(checkpoint.tensors[MODEL])
    left_out = dict(checkpoint.caveats.left_out)
    for name, tensor in _verified_tensors(base, checkpoint).items():
        record = left_out.pop(name)
        weights.update(dict.fromkeys((name, *record.aliases), tensor))
    caveats = dataclasses.replace(checkpoint.caveats, left_out=left_out)
    return with_separate_experts(dataclasses.replace(checkpoint.with_weights(weights), caveats=caveats))


def compare_with_base(checkpoint: Checkpoint, names: Sequence[str], base_location: Location) -> dict[str, bool]:
    """Tell, by name, whether a base has the values that the run had. Tensors that cannot be compared are left out."""
    try:
        base = _as_in_memory(open_offline(base_location, None, "")[0], checkpoint)
    except CheckpointError:  # such as a folder with a config and no weights
        return {}
    is_same = {}
    for name in names:
        record = checkpoint.caveats.left_out.get(name)
        stored = _in_base(base, name, record.aliases if record else ())
        if stored is None:
            continue
        if record is None:
            weight = checkpoint.tensors[MODEL][name]
            if stored.shape == weight.shape:
                is_same[name] = reader.equal(name, stored.cast(weight.dtype), weight)
            continue
        loaded = record.as_loaded(stored)
        if loaded is not None:
            is_same[name] = _has_digest(name, loaded, record)
    return is_same


def _as_in_memory(base: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
    """Return a Hugging Face folder as the plain job had it, which trained one of transformers' models."""
    model = empty_model(carried_config(checkpoint)) if base.under_own_names and not checkpoint.args else None
    if base.under_own_names is None or model is None:
        return base
    folder = base.under_own_names
    return folder.with_weights(as_loaded(model, model.state_dict().keys(), folder.tensors[MODEL]).tensors)


def _verified_tensors(base: Checkpoint, checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """Return the base's tensors that the checkpoint left out, as the run held them.

    Each must have the recorded digest.
    """
    left_out = checkpoint.caveats.left_out
    verified = {}
    differing = []
    for name, record in left_out.items():
        stored = _in_base(base, name, record.aliases)
        if stored is None:
            continue
        loaded = record.as_loaded(stored)
        if loaded is not None and _has_digest(name, loaded, record):
            verified[name] = loaded
        else:
            differing.append(name)
    for config in recorded_adapters(checkpoint).values():
        if differing and not lora.keeps_base(config):
            raise Mismatch(
                f"The run began with {lora.start_of(config)}, which changed the base's weights, and its save left "
                f"them out. {base.location} has other values in {format_list(differing)}.",
                remedy="Write the adapter with --to peft. After PiSSA or OLoRA, that folder converts on the "
                "unchanged base. Or save the run without only_trainable.",
            )
    if differing:
        raise _wrong_base(base, f"has other values in {format_list(differing)}")
    if not verified:
        raise _wrong_base(base, f"has none of {format_list(left_out)}")
    return verified


def _has_digest(name: str, tensor: LazyTensor, record: LeftOut) -> bool:
    crcs = (shard_crc(name, tensor, shard) for shard in record.shards)
    return digest_of(crcs) == record.digest


def _wrong_base(base: Checkpoint, finding: str) -> Mismatch:
    return Mismatch(
        f"{base.location} is not the base that the run was trained with: it {finding}.", remedy="Name that one."
    )


def _in_base(base: Checkpoint, name: str, aliases: Sequence[str]) -> LazyTensor | None:
    for view in filter(None, (base.under_own_names, base)):
        weights = view.tensors[MODEL]
        for spelling in (name, *aliases):
            if spelling in weights:
                return weights[spelling]
            candidates = view.by_bare_name.get(bare_name(spelling), [])
            if len(candidates) == 1:
                return weights[candidates[0]]
    return None
