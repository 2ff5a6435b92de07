"""Bounds the work of reading one script, which can loop, recurse and double its variables."""

from __future__ import annotations

from layerzero_ckpt.recipes.uncertainty import Unreadable

FILE_BYTES = 2 << 20
STATEMENTS = 100_000
LAUNCHES = 16
SETTINGS = 100_000  # in one JSON or YAML file, with YAML's aliases expanded

_UNITS_PER_STATEMENT = 400


class Budget:
    """The work that is left for one script. A unit is one character that is expanded."""

    def __init__(self) -> None:
        self._left = STATEMENTS * _UNITS_PER_STATEMENT

    def spend(self, units: int = _UNITS_PER_STATEMENT) -> None:
        """Count some work: by default, that of one statement. Raises `Unreadable` once none is left."""
        self._left -= units
        if self._left < 0:
            raise Unreadable(f"following it takes more than the limit of {STATEMENTS:,} statements, or as much text")
