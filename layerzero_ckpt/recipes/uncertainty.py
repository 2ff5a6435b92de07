"""What only a run of a script can tell. Within a word, it is a mark with the number of the line that it comes from."""

from __future__ import annotations

import re

_MARK = re.compile("\0([0-9]+)\0")


class Unreadable(Exception):
    """A script cannot be read with certainty. The message says why."""


def mark(line: int) -> str:
    """Return the mark that stands for a value that this line gives only when it is run."""
    return f"\0{line}\0"


def unknown_line(word: str) -> int | None:
    """Return the line that makes this word unknown, or None if all of it is known."""
    found = _MARK.search(word)
    return int(found[1]) if found else None
