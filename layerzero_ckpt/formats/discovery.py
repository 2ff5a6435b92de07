"""Which format a folder has, and which checkpoint in a save root is the current one."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import NamedTuple

from ..errors import CorruptCheckpoint, Mismatch, StorageError, Unsupported, UsageError, log, some
from ..storage import commit, manifest, tracker
from ..storage.locations import Entry, Location
from ..storage.rank_file import has_our_mark
from ..storage.tracker import RELEASE, Tag

OURS, MINDSPEED, MEGATRON, TORCH_DIST = "layerzero", "mindspeed", "megatron", "torch-dist"
DCP, HF, FULL = "dcp", "hf", "full"
UNFINISHED, UNKNOWN = "unfinished", "unknown"
_OTHER_TOOLS = re.compile(r"(global_step|checkpoint-|step[-_])[0-9]+|pytorch_model.*\.bin|.*\.(ckpt|distcp)")


class Found(NamedTuple):
    location: Location
    format: str
    tag: Tag | None = None
    root: Location | None = None


def format_of(folder: Location, entries: dict[str, Entry] | None = None) -> str:
    entries = folder.entries() if entries is None else entries
    rank_files = [name for name in entries if commit.RANK_FILE.fullmatch(name)]
    if manifest.NAME in entries and (rank_files or _is_our_manifest(folder / manifest.NAME)):
        return OURS
    if commit.UNFINISHED in entries or all(name.startswith(".") and name != ".metadata" for name in entries):
        return UNFINISHED
    if rank_files:
        seen = False
        for name in rank_files:
            if (mark := has_our_mark(folder / name)) is False:
                return MINDSPEED
            seen = seen or bool(mark)
        return UNFINISHED if seen else MINDSPEED
    if any(name.startswith("mp_rank_") for name in entries):
        return MEGATRON
    if ".metadata" in entries:
        return TORCH_DIST if "metadata.json" in entries else DCP
    if "config.json" in entries and any(re.search(r"\.safetensors|pytorch_model.*\.bin", name) for name in entries):
        return HF
    return UNKNOWN


def _is_our_manifest(file: Location) -> bool:
    return manifest.FORMAT.encode() in bytes(file.read(0, min(file.size(), 256)))


def folders(root: Location) -> dict[Tag, Location]:
    """A root's checkpoint folders. One that an interrupted swap left aside stands in for its successor."""
    found = dict(commit.siblings(root, "replaced"))
    tagged = ((tracker.tag_of(name), name) for name, entry in root.entries().items() if entry.is_folder)
    for tag, name in sorted(
        ((t, n) for t, n in tagged if t is not None), key=lambda e: e[1] == tracker.folder_name(e[0])
    ):
        found[tag] = root / name
    return dict(sorted(found.items(), key=lambda item: -1 if item[0] == RELEASE else item[0]))


def find(source: Location, iteration: int | None, flag: str, *, warn: bool = True) -> Found | None:
    """The checkpoint that a path means; None if there is none yet. `flag` spells the choice of an iteration."""
    if (entry := source.stat()) is None:
        if source.is_link():
            raise CorruptCheckpoint(f"{source} is a link to something that is gone. Is its disk mounted?")
        entries = {}
    elif not entry.is_folder:
        if source.name in (manifest.NAME, tracker.NAME, "config.json", ".metadata"):
            raise UsageError(f"{source} only describes a checkpoint. Pass its folder, {source.parent}.")
        if commit.RANK_FILE.fullmatch(source.name) and format_of(source.parent) == OURS:
            raise UsageError(f"{source} is one rank's share of a checkpoint. Pass its folder, {source.parent}.")
        return Found(source, FULL)
    else:
        entries = source.entries()

    available = folders(source) if entries else {}
    if not available and tracker.NAME not in entries:
        kind = format_of(source, entries)
        if kind not in (UNKNOWN, UNFINISHED) or any(map(commit.RANK_FILE.fullmatch, entries)):
            return Found(source, kind, tracker.tag_of(source.name))
        if others := sorted(filter(_OTHER_TOOLS.fullmatch, entries)):
            raise Unsupported(
                f"{source} holds {some(others)}: a checkpoint that is incomplete or of another tool. "
                "Name the checkpoint itself, or an empty folder to start a new run."
            )
        if tracker.tag_of(source.name) not in (None, RELEASE):
            raise Mismatch(f"{source} is missing or empty. `layerzero-ckpt list {source.parent}` shows what is there.")
        if warn and (inside := _holding_checkpoints(source, entries)):
            log.warning(
                "%s has no iteration of its own. To use the checkpoint in %s, name that folder.", source, inside
            )
    if warn:
        for tag, folder in commit.siblings(source, "saving"):
            log.warning(
                "Skipping %s: that save of %s has not finished. The next save clears it.",
                folder,
                tracker.folder_name(tag),
            )
    return _current(source, available, iteration, flag, warn)


def _holding_checkpoints(root: Location, entries: dict[str, Entry]) -> str:
    """Renamed checkpoints, or the save roots in a folder one level too high."""
    names = sorted(name for name, entry in entries.items() if entry.is_folder and not name.startswith("."))[:20]
    found = []
    for name in names:
        with suppress(StorageError):  # such as lost+found
            found += [name] * any((root / name / mark).stat() is not None for mark in (tracker.NAME, "model_0.pt"))
    return some(found)


def _current(
    root: Location, available: dict[Tag, Location], iteration: int | None, flag: str, warn: bool
) -> Found | None:
    chosen = tracker.read_tracker(root) if iteration is None else iteration
    if chosen is not None and chosen not in available:
        there = f"There are {some(map(tracker.folder_name, reversed(available)))}" if available else "There is no other"
        if iteration is not None:
            raise Mismatch(f"{root} has no {tracker.folder_name(chosen)}. {there}.")
        remedy = f"choose one with {flag.format('N')}, or correct" if available else "restore the folder, or delete"
        raise CorruptCheckpoint(
            f"{root / tracker.NAME} names {tracker.folder_name(chosen)}, which is gone. {there}: {remedy} that file."
        )
    if iteration is not None:
        return Found(available[iteration], format_of(available[iteration]), iteration, root)
    later = None
    for tag, folder in reversed(available.items()):
        found = Found(folder, format_of(folder), tag, root)
        if tag == chosen or (chosen is None and found.format != UNFINISHED):
            if later is not None and warn:
                log.warning(
                    "%s names %s, though %s is later. To take that, use %s.",
                    root / tracker.NAME,
                    folder.name,
                    tracker.folder_name(later),
                    flag.format(later),
                )
            return found
        if found.format == UNFINISHED and warn:
            log.warning("Skipping %s: it has no manifest, so that save never finished.", folder)
        elif found.format not in (UNFINISHED, UNKNOWN) and later is None:
            later = tag
    return None


def require_readable(found: Found) -> None:
    if found.format == UNFINISHED:
        raise CorruptCheckpoint(f"{found.location / manifest.NAME} is missing: the save or the copy did not finish.")
    if found.format == UNKNOWN:
        raise CorruptCheckpoint(f"{found.location} holds no checkpoint in a format that can be read.")
