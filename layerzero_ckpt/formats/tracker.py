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

_ITERATION_FOLDER = re.compile(rf"{FOLDER_PREFIX}([0-9]{{1,{limits.ITERATION_DIGITS}}})")
_MAX_BYTES = 4096


def folder_name(tag: Tag) -> str:
    """The name of an iteration's folder in a save root."""
    return tag if isinstance(tag, str) else f"iter_{tag:07d}"


def tag_of(name: str) -> Tag | None:
    """The iteration that a folder's name stands for, or None if it is no such name."""
    if name == RELEASE:
        return RELEASE
    match = _ITERATION_FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def read_tracker(root: Location) -> Tag | None:
    """The iteration that a save root's tracker names, or None if it has no tracker.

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
    """Makes this iteration the current one of a save root, atomically and durably."""
    (root / NAME).replace_with(str(tag).encode())
