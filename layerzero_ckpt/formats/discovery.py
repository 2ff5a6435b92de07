"""Which format the checkpoint in a folder has, by the names of its files."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from layerzero_ckpt.errors import (
    CorruptCheckpoint,
)
from layerzero_ckpt.formats import pieces, trainer_names
from layerzero_ckpt.formats.native import FORMAT_NAME, commit, manifest
from layerzero_ckpt.formats.native.rank_file import has_our_mark
from layerzero_ckpt.formats.tracker import Tag
from layerzero_ckpt.formats.trainer_names import TRAINER_STATE
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log

# The names of the formats, as the command line shows them.
OURS = FORMAT_NAME
MINDSPEED = "mindspeed"
MEGATRON = "megatron"
TORCH_DIST = "torch-dist"
DCP = "dcp"
HF = "hf"
PEFT = "peft"  # an adapter without its base
FULL = "full"  # a single file
VERL = "verl"
DEEPSPEED = "deepspeed"
TRAINER = "trainer"  # transformers' Trainer
SWIFT = "ms-swift"  # its Megatron trainer
HALF_WRITTEN = "half-written"  # a `checkpoint-N` that lacks its last file
UNFINISHED = "unfinished"  # a save of ours that has no manifest
UNKNOWN = "unknown"
NOT_READABLE = (HALF_WRITTEN, UNFINISHED, UNKNOWN)
# Without Megatron's arguments, these hold a model as transformers has it in memory, and may carry its config.
OF_PLAIN_JOBS = (OURS, PEFT, VERL, DEEPSPEED, TRAINER)

MEGATRON_FOLDER_PREFIX = "mp_rank_"
CONVERTED_MARK = ".converted"  # in an output of ours that could pass for the save of one of Megatron's jobs
ADAPTER_CONFIG = "adapter_config.json"
HF_CONFIG = "config.json"
_HF_WEIGHTS = re.compile(r"\.safetensors|pytorch_model.*\.bin")


class CheckpointRef(NamedTuple):
    """A checkpoint that has been located, and not yet opened."""

    location: Location
    format: str
    tag: Tag | None = None  # the iteration that its folder's name gives
    root: Location | None = None  # the save root, if it was chosen from one
    save_id: str | None = None  # of a save of ours: the one that was in the folder when it was found


def ref_of(folder: Location, tag: Tag | None = None, root: Location | None = None) -> CheckpointRef:
    """Return a reference to what is in a checkpoint's folder at this moment."""
    save_id = manifest.save_id_in(folder)  # this spares a listing of all ranks' files
    if save_id:
        return CheckpointRef(folder, OURS, tag, root, save_id)
    names = folder.names()
    kind = format_of(folder, names)
    if kind in (HF, PEFT, UNKNOWN) or not names:
        kind = _trainers_format(folder, names, is_in_root=root is not None) or kind
    return CheckpointRef(folder, kind, tag, root)


def _trainers_format(folder: Location, names: Collection[str], *, is_in_root: bool) -> str | None:
    """Tell a `checkpoint-N` from the model's folder that it also is. Named alone, a bare model counts as a model."""
    if trainer_names.is_of_swift(names):
        return SWIFT
    if trainer_names.is_of_trainer(folder, names) or (is_in_root and trainer_names.is_checkpoint_name(folder.name)):
        return TRAINER if TRAINER_STATE in names else HALF_WRITTEN
    return None


def is_hf_folder(ref: CheckpointRef) -> bool:
    """Tell whether `from_pretrained` opens a checkpoint, as it does most of Trainer's."""
    return ref.format == HF or (ref.format in (TRAINER, SWIFT) and format_of(ref.location) == HF)


def main_role_of(ref: CheckpointRef) -> CheckpointRef:
    """Return the actor's checkpoint for a step of verl's, which has a folder for each role. Others stay as they are."""
    actor = ref.location / trainer_names.VERL_ACTOR
    if ref.format != VERL or not actor.stat():
        return ref
    if (ref.location / "critic").stat():
        log.info("Reading %s. For the critic, name its own folder.", actor)
    return ref_of(actor)


def format_of(folder: Location, entries: Collection[str] | None = None) -> str:
    """Return the format of the checkpoint in a folder, by its files' names.

    Pass `entries` if the folder is already listed.
    """
    if entries is None:
        entries = folder.names()
    if not entries:
        folder.refuse_dead_link()
    rank_files = [name for name in entries if commit.RANK_FILE.fullmatch(name)]
    if manifest.NAME in entries and (rank_files or manifest.FORMAT.encode() in manifest.head_in(folder)):
        return OURS
    is_as_good_as_empty = all(name.startswith(".") and name != commit.DCP_METADATA for name in entries)
    if commit.UNFINISHED in entries or trainer_names.OURS_FOR_TRAINER in entries or is_as_good_as_empty:
        return UNFINISHED
    if rank_files:
        return UNFINISHED if _are_our_rank_files(folder, rank_files) else MINDSPEED
    if any(name.startswith(MEGATRON_FOLDER_PREFIX) and not name.endswith(".pt") for name in entries):
        return MEGATRON
    if commit.DCP_METADATA in entries:
        return TORCH_DIST if "metadata.json" in entries else DCP
    adapters = [name for name in entries if name.startswith("adapter_model.")]
    if HF_CONFIG in entries and any(_HF_WEIGHTS.search(name) for name in entries if name not in adapters):
        return HF
    if ADAPTER_CONFIG in entries and adapters:
        return PEFT
    if any(map(pieces.DCP_SHARD.fullmatch, entries)):
        return HF
    if any(map(trainer_names.DEEPSPEED_FILE.fullmatch, entries)):
        return DEEPSPEED
    if trainer_names.is_of_verl(folder, entries):
        return VERL
    return UNKNOWN


def _are_our_rank_files(folder: Location, names: list[str]) -> bool:
    """Return whether some file has our mark, and none is another writer's. MindSpeed's files have the same names."""
    any_is_ours = False
    for name in names:
        try:
            is_ours = has_our_mark(folder / name)
        except CorruptCheckpoint:  # it has been pruned since the listing
            return True
        if is_ours is False:
            return False
        if is_ours:
            any_is_ours = True
    return any_is_ours


def require_readable(ref: CheckpointRef) -> None:
    """Raise CorruptCheckpoint if what was found is an unfinished save, or in no format that we read."""
    if ref.format == UNFINISHED:
        raise CorruptCheckpoint(
            f"{ref.location / manifest.NAME} is missing: the save or the copy did not finish, or it is being pruned."
        )
    if ref.format == HALF_WRITTEN:
        raise CorruptCheckpoint(
            f"{ref.location} has no {TRAINER_STATE}, which is written last: the save or the copy did not finish.",
            remedy="To take the model in it all the same, give the folder a name other than checkpoint-N.",
        )
    if ref.format == UNKNOWN:
        pieces.refuse_foreign_folder(ref.location, ref.location.names())
        raise CorruptCheckpoint(f"{ref.location} holds no checkpoint in a format that can be read.")
