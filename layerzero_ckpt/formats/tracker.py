"""Megatron's tracker file, which people edit to rewind, and the folder names that it stands for."""

from __future__ import annotations

import codecs
import re
import unicodedata

from layerzero_ckpt.errors import CorruptCheckpoint
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization import limits

NAME = "latest_checkpointed_iteration.txt"
RELEASE = "release"  # Megatron's folder for weights that start a new run
Tag = int | str  # an iteration, or RELEASE
FOLDER_PREFIX = "iter_"
STEP_PREFIX = "global_step_"  # as MindSpeed-LLM's FSDP2 trainer and verl name an iteration's folder
FOLDER_PATTERN = rf"(?:{FOLDER_PREFIX}|{STEP_PREFIX})([0-9]{{1,{limits.ITERATION_DIGITS}}})"

_ITERATION_FOLDER = re.compile(FOLDER_PATTERN)
_MAX_BYTES = 4096


def folder_name(tag: Tag, prefix: str = FOLDER_PREFIX) -> str:
    """Return the name of an iteration's folder in a root. Only Megatron's form pads the number."""
    if isinstance(tag, str):
        return tag
    return f"{prefix}{tag:07d}" if prefix == FOLDER_PREFIX else f"{prefix}{tag}"


def is_usual_name(name: str) -> bool:
    """Tell whether a name is one that a job gives an iteration's folder, unlike `iter_5`."""
    tag = tag_of(name)
    return tag is not None and name in (folder_name(tag), folder_name(tag, STEP_PREFIX))


def tag_of(name: str) -> Tag | None:
    """Return the iteration that a folder's name stands for, or None if it is no such name."""
    if name == RELEASE:
        return RELEASE
    match = _ITERATION_FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def read_tracker(root: Location) -> Tag | None:
    """Return the iteration that a save root's tracker names, or None if it has no tracker.

    People edit the file, so it may have any editor's encoding, and a folder's name in place of the number.

    Raises:
        CorruptCheckpoint: The tracker names no iteration, or is a link to something that is gone.
    """
    file = root / NAME
    if file.stat() is None:
        file.refuse_dead_link()
        return None
    data = file.read_all(_MAX_BYTES)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = unicodedata.normalize("NFKC", data.decode(encoding, errors="replace")).strip().lower()
    for name in (text.rstrip("/"), f"iter_{text}"):
        tag = tag_of(name)
        if tag is not None:
            return tag
    raise CorruptCheckpoint(
        f"{file}: it holds {text[:40]!r}, not an iteration.",
        remedy="Write the number of the iteration to resume from into it, or delete it to take the highest "
        "complete one.",
    )


def write_tracker(root: Location, tag: Tag) -> None:
    """Make this iteration the current one of a save root, atomically and durably."""
    (root / NAME).replace_with(str(tag).encode())
