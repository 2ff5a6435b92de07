"""Megatron's tracker file, which people edit to rewind, and the folder names that it stands for."""

from __future__ import annotations

import codecs
import re
import unicodedata

from ..errors import CorruptCheckpoint
from .locations import Location

NAME, RELEASE = "latest_checkpointed_iteration.txt", "release"
Tag = int | str  # an iteration, or RELEASE


def folder_name(tag: Tag) -> str:
    return tag if isinstance(tag, str) else f"iter_{tag:07d}"


def tag_of(name: str) -> Tag | None:
    if found := re.fullmatch(r"iter_([0-9]{1,18})", name):
        return int(found[1])
    return RELEASE if name == RELEASE else None


def read_tracker(root: Location) -> Tag | None:
    file = root / NAME
    if file.stat() is None:
        return None
    data = file.read_all(4096)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = unicodedata.normalize("NFKC", data.decode(encoding, errors="replace")).strip().lower()
    if (tag := tag_of(text.rstrip("/"))) is None and (tag := tag_of(f"iter_{text}")) is None:
        raise CorruptCheckpoint(
            f"{file}: it holds {text[:40]!r}, not an iteration. Write the number of the iteration to resume from "
            "into it, or delete it to take the highest complete one."
        )
    return tag


def write_tracker(root: Location, tag: Tag) -> None:
    (root / NAME).replace_with(str(tag).encode())
