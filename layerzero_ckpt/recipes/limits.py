"""The limits of reading a script: what only a run of it can tell, and how much work one script may take.

Within a word, a value that only a run can tell is a mark with the number of the line that it comes from. The work is
bounded because a script can loop, recurse and double its variables.
"""

from __future__ import annotations

import re

FILE_BYTES = 2 << 20
STATEMENTS = 100_000
LAUNCHES = 16
SETTINGS = 100_000  # in one JSON or YAML file, with YAML's aliases expanded

_UNITS_PER_STATEMENT = 400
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


class Budget:
    """The work that is left for one script. A unit is one character that is expanded."""

    def __init__(self) -> None:
        self._left = STATEMENTS * _UNITS_PER_STATEMENT

    def spend(self, units: int = _UNITS_PER_STATEMENT) -> None:
        """Count some work: by default, that of one statement. Raises `Unreadable` once none is left."""
        self._left -= units
        if self._left < 0:
            raise Unreadable(f"following it takes more than the limit of {STATEMENTS:,} statements, or as much text")
