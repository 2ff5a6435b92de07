"""The checkpoints in a save root, and which one a path means: the current one, or the iteration that is asked for."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from layerzero_ckpt.errors import (
    CheckpointError,
    CorruptCheckpoint,
    Mismatch,
    Pruned,
    StorageError,
    Unsupported,
    UsageError,
)
from layerzero_ckpt.formats import pieces, tracker, trainer_names
from layerzero_ckpt.formats.discovery import (
    DEEPSPEED,
    FULL,
    HALF_WRITTEN,
    HF,
    HF_CONFIG,
    OURS,
    PEFT,
    UNFINISHED,
    UNKNOWN,
    CheckpointRef,
    format_of,
    ref_of,
)
from layerzero_ckpt.formats.native import commit, manifest
from layerzero_ckpt.formats.native.rank_file import file_name
from layerzero_ckpt.formats.tracker import RELEASE, Tag
from layerzero_ckpt.formats.trainer_names import TRAINER_STATE
from layerzero_ckpt.io.locations import DirectoryEntry, Location
from layerzero_ckpt.messages import format_list, log

_LLM_SUBFOLDER = "checkpoints"
_OTHER_TOOLS = re.compile(
    r"(global_step|checkpoint-|step[-_])[0-9]+|pytorch_model.*\.bin|.*\.(ckpt|distcp|gguf)|mp_rank_.*\.pt"
)
_MAX_SUBFOLDERS_SEARCHED = 20
_LOOKS_AT_LIVE_ROOT = 5


def folders(root: Location) -> dict[Tag, Location]:
    """Return a save root's checkpoint folders, `release` first and then by iteration.

    A folder that an interrupted swap left aside stands in for its successor. Of two names for one iteration, such as
    iter_5 and iter_0000005, the usual one counts.
    """
    by_tag = dict(commit.siblings(root, commit.REPLACED))
    usually_named = {}
    entries = root.entries()
    for name in root.names() if root.renames else entries:  # `entries` leaves out dead links
        tag = tracker.tag_of(name)
        is_folder = name in entries and entries[name].is_folder
        if tag is None or not (is_folder or _may_be_folder(root / name)):
            continue
        if tracker.is_usual_name(name):
            usually_named[tag] = root / name
        else:
            by_tag[tag] = root / name
    by_tag.update(usually_named)
    if not by_tag and tracker.NAME not in entries:  # these names count only in a root that is all another trainer's
        for name in sorted(entries, reverse=True):
            step = trainer_names.step_of(name)
            if step is not None and entries[name].is_folder:
                by_tag[step] = root / name
    return {tag: by_tag[tag] for tag in sorted(by_tag, key=lambda tag: -1 if tag == RELEASE else tag)}


def save_root_in(output: Location) -> Location:
    """Return the subfolder in which MindSpeed-LLM's FSDP2 trainer saves, if this is its output folder, or else this."""
    entry = output.stat()
    if entry is None or not entry.is_folder or folders(output):
        return output
    subfolder = output / _LLM_SUBFOLDER
    entry = subfolder.stat()
    has_steps = entry and entry.is_folder and any(name.startswith(tracker.STEP_PREFIX) for name in subfolder.names())
    return subfolder if has_steps else output


def folder_of_save(root: Location, tag: Tag, save_id: str) -> Location:
    """Find where a root has a save, or else would have it. A kill may have left it just before or after its swap."""
    with suppress(CheckpointError):
        hidden = [*commit.siblings(root, commit.SAVING), *commit.siblings(root, commit.REPLACED)]
        for found, folder in [*folders(root).items(), *hidden]:
            if found == tag and manifest.save_id_in(folder) == save_id:
                return folder
    return root / tracker.folder_name(tag)


def _may_be_folder(location: Location) -> bool:
    """Return whether a location may be a folder.

    What cannot be looked at must not pass for absent: whoever needs it gets the error.
    """
    try:
        entry = location.stat()
    except StorageError:
        return True
    return entry.is_folder if entry else location.is_link()


def find(source: Location, iteration: int | None, flag: str) -> CheckpointRef | None:
    """Find the checkpoint that a path means on this node's disk. `catalogue.choose` decides whether a resume takes it.

    Args:
        source: A save root, one checkpoint's folder, or a file.
        iteration: Which one to take from a save root. None is the tracker's, or without one the highest complete one.
        flag: How messages tell the user to choose an iteration, such as "--iteration {}".

    Returns:
        The checkpoint, or None if there is none yet, so that a new run may start there.

    Raises:
        UsageError: The path is one file of a checkpoint that is a folder.
        Mismatch: The iteration, or an iteration's folder that the path names, is not there.
        CorruptCheckpoint: The tracker is unreadable or names a folder that is gone, or the path is a dead link.
        Unsupported: The folder holds checkpoints of another tool.
    """
    entry = source.stat()
    if entry is None:
        source.refuse_dead_link()
    if entry is not None and not entry.is_folder:
        _refuse_file_of_folder(source)
        return CheckpointRef(source, FULL)

    names = source.names() if entry else []
    is_save_root = tracker.NAME in names or (_has_iteration_names(names) and bool(folders(source)))
    if not is_save_root or trainer_names.is_of_swift(names):
        ref = ref_of(source, tracker.tag_of(source.name))
        has_steps = any(trainer_names.step_of(name) is not None for name in names) and bool(folders(source))
        is_beside_final_model = has_steps and iteration is not None and ref.format in (HF, PEFT)
        if ref.format not in (UNKNOWN, UNFINISHED) or any(map(commit.RANK_FILE.fullmatch, names)):
            if not is_beside_final_model:
                return ref
        elif iteration is None and (latest := trainer_names.latest_of_deepspeed(source, names)):
            return _named_by_latest(latest, flag)
        elif not has_steps:
            _refuse_as_new_root(source, names)
    if iteration is not None:
        return _requested(source, folders(source), iteration)
    return _current(source, flag)


def _named_by_latest(folder: Location, flag: str) -> CheckpointRef:
    root = folder.parent
    if not folder.stat():
        raise CorruptCheckpoint(
            f"{root / trainer_names.DEEPSPEED_LATEST} names {folder.name}, which is gone.",
            remedy=f"{_alternatives(folders(root))}. Choose one with {flag.format('N')}, or correct that file.",
        )
    return ref_of(folder, trainer_names.step_of(folder.name), root)


def warn_of_passed_over(source: Location, ref: CheckpointRef | None, iteration: int | None, flag: str) -> None:
    """Log what else a user may have expected `find` to give, in place of `ref`."""
    if ref is not None and ref.root is None:
        return
    available = folders(source)
    if not available:
        _warn_of_checkpoints_in_subfolders(source, source.entries())
    _warn_of_unfinished_saves(source)
    if iteration is not None:
        return
    later_tags = []
    for tag, folder in reversed(available.items()):
        if ref and tag == ref.tag:
            break
        with suppress(CheckpointError):
            kind = ref_of(folder, tag, source).format
            if kind == HALF_WRITTEN:
                log.warning("Skipping %s: it has no %s, so that save never finished.", folder, TRAINER_STATE)
            elif kind == UNFINISHED:
                log.warning("Skipping %s: it has no manifest, so that save never finished.", folder)
            elif kind != UNKNOWN:
                later_tags.append(tag)
    if ref and later_tags and (source / tracker.NAME).stat():
        _warn_of_later_checkpoint(source, ref.location, later_tags[0], flag)


def _has_iteration_names(names: Collection[str]) -> bool:
    return any(tracker.tag_of(name) is not None or name.endswith(commit.REPLACED) for name in names)


def _refuse_file_of_folder(file: Location) -> None:
    remedy = f"Pass its folder, {file.parent}."
    if file.name in (manifest.NAME, tracker.NAME, HF_CONFIG, commit.DCP_METADATA):
        raise UsageError(f"{file} only describes a checkpoint.", remedy=remedy)
    if commit.RANK_FILE.fullmatch(file.name) and format_of(file.parent) == OURS:
        raise pieces.one_ranks_file(file, file.parent)
    of_verl = trainer_names.VERL_RANK_FILE.fullmatch(file.name)
    if (of_verl and of_verl["ranks"] != "1") or ("zero_pp" in file.name and format_of(file.parent) == DEEPSPEED):
        raise pieces.one_ranks_file(file, file.parent)


def _refuse_as_new_root(folder: Location, names: Collection[str]) -> None:
    """Raise if the user plainly expects a checkpoint in a folder that has none, rather than start from scratch."""
    pieces.refuse_foreign_folder(folder, names)
    foreign = sorted(filter(_OTHER_TOOLS.fullmatch, names))
    if foreign:
        raise Unsupported(
            f"{folder} holds {format_list(foreign)}: a checkpoint that is incomplete or of another tool.",
            remedy="Name the checkpoint itself, or an empty folder to start a new run.",
        )
    if tracker.tag_of(folder.name) not in (None, RELEASE):
        raise Mismatch(
            f"{folder} is missing or empty.", remedy=f"`layerzero-ckpt list {folder.parent}` shows what is there."
        )


def _warn_of_checkpoints_in_subfolders(root: Location, entries: Mapping[str, DirectoryEntry]) -> None:
    """Warn of checkpoints in subfolders: renamed checkpoints, or the save roots in a folder one level too high."""
    subfolders = sorted(name for name, entry in entries.items() if entry.is_folder and not name.startswith("."))
    with_checkpoints = []
    for name in subfolders[:_MAX_SUBFOLDERS_SEARCHED]:
        with suppress(StorageError):  # such as lost+found
            if (root / name / tracker.NAME).stat() or (root / name / file_name(0)).stat():
                with_checkpoints.append(name)
    if with_checkpoints:
        names = format_list(with_checkpoints)
        log.warning("%s has no iteration of its own. To use the checkpoint in %s, name that folder.", root, names)


def _warn_of_unfinished_saves(root: Location) -> None:
    for tag, folder in commit.siblings(root, commit.SAVING):
        name = tracker.folder_name(tag)
        log.warning("Skipping %s: that save of %s has not finished. The next save clears it.", folder, name)


def _requested(root: Location, available: dict[Tag, Location], iteration: int) -> CheckpointRef:
    if iteration not in available:
        raise Mismatch(f"{root} has no {_name_among(available, iteration)}. {_alternatives(available)}.")
    return ref_of(available[iteration], iteration, root)


def _current(root: Location, flag: str) -> CheckpointRef | None:
    """Return the checkpoint that the tracker names, or without a tracker the highest one that is complete."""
    tracked, available, ref = _look_at_tracked(root)
    if tracked is not None and ref is None:
        remedy = f"choose one with {flag.format('N')}, or correct" if available else "restore the folder, or delete"
        raise CorruptCheckpoint(
            f"{root / tracker.NAME} names {_name_among(available, tracked)}, which is gone.",
            remedy=f"{_alternatives(available)}: {remedy} that file.",
        )
    if ref:
        return ref
    half_written = None
    for tag, folder in reversed(available.items()):
        highest = ref_of(folder, tag, root)
        if highest.format == HALF_WRITTEN:
            half_written = half_written or highest
        elif highest.format != UNFINISHED:
            return highest
    return half_written  # no new run starts beside what may be another tool's checkpoint


def _look_at_tracked(root: Location) -> tuple[Tag | None, dict[Tag, Location], CheckpointRef | None]:
    """Return the tracker's iteration, the root's folders, and what is in the tracker's.

    A live job may change all three.
    """
    for _ in range(_LOOKS_AT_LIVE_ROOT):
        tracked = tracker.read_tracker(root)
        available = folders(root)
        ref = ref_of(available[tracked], tracked, root) if tracked in available else None
        if tracked is None or (ref and ref.format != UNFINISHED):
            return tracked, available, ref
    if tracked != tracker.read_tracker(root):
        raise Pruned(f"Each checkpoint in {root} was pruned before it could be opened.", remedy="Try again.")
    return tracked, available, ref


def _warn_of_later_checkpoint(root: Location, tracked: Location, later: Tag, flag: str) -> None:
    message = "%s names %s, though %s is later. To take that, use %s."
    log.warning(message, root / tracker.NAME, tracked.name, tracker.folder_name(later), flag.format(later))


def _alternatives(available: dict[Tag, Location]) -> str:
    if not available:
        return "There is no other"
    return f"There are {format_list(_name_among(available, tag) for tag in reversed(available))}"


def _name_among(available: dict[Tag, Location], tag: Tag) -> str:
    """Spell an iteration's folder as the others in its root are spelled."""
    if tag in available:
        return available[tag].name
    if any(trainer_names.step_of(folder.name) is not None for folder in available.values()):
        return f"step {tag}"
    has_steps = any(folder.name.startswith(tracker.STEP_PREFIX) for folder in available.values())
    return tracker.folder_name(tag, tracker.STEP_PREFIX if has_steps else tracker.FOLDER_PREFIX)
