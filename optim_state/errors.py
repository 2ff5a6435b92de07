"""The errors that this package raises. They are layerzero_ckpt's too, and users know them by that name."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import TypeVar

_Self = TypeVar("_Self", bound="CheckpointError")
_PUBLIC_MODULE = "layerzero_ckpt.errors"


def printable(value: object) -> str:
    """Return a value as text, with control characters escaped: a name from a file must not steer the terminal."""
    text = str(value)
    return text if text.isprintable() else "".join(map(_escape, text))


def _escape(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return character.encode("unicode_escape").decode()


class CheckpointError(Exception):
    """A save, a load or a conversion failed. The message is made of the parts below.

    Attributes:
        summary: What failed, and where. It may be empty if there are `problems`.
        problems: Each thing that is wrong. For an error with one cause, that is the summary alone.
        remedy: What to do about it; empty if the summary says so itself, or nothing is known to help.
        rank_tracebacks: For a step that several ranks took together, the traceback of each rank that failed.
        lines: The message, with one item for the summary, for each problem and for the remedy.
    """

    __module__ = _PUBLIC_MODULE

    def __init__(
        self,
        summary: object = "",
        *,
        problems: Iterable[str] = (),
        remedy: str = "",
        rank_tracebacks: Mapping[int, str] | None = None,
    ) -> None:
        listed = tuple(map(printable, problems))
        remedy = printable(remedy)
        self.summary = printable(summary)
        self.problems = listed or (self.summary,)
        self.remedy = remedy
        self.rank_tracebacks = dict(rank_tracebacks or {})
        parts = tuple(part for part in (self.summary, *listed, remedy) if part)
        self.lines = parts if listed else (" ".join(parts),)
        super().__init__("\n".join(self.lines))

    def with_remedy(self: _Self, remedy: str) -> _Self:
        """The same error with a further remedy, on a line of its own."""
        remedy = printable(remedy)
        amended = copy.copy(self)
        amended.remedy = f"{self.remedy} {remedy}".lstrip()
        amended.lines = (*self.lines, remedy)
        amended.args = ("\n".join(amended.lines),)
        return amended

    def from_ranks(self: _Self, prefix: str, rank_tracebacks: Mapping[int, str]) -> _Self:
        """The same error as all ranks raise it. `prefix` goes before the message, and names the ranks that failed."""
        amended = copy.copy(self)
        amended.rank_tracebacks = {**self.rank_tracebacks, **rank_tracebacks}
        amended.args = (f"{prefix}{self}",)
        amended.lines = (prefix + "".join(self.lines[:1]), *self.lines[1:])
        return amended


class Unsupported(CheckpointError):
    """A model, optimizer, value or format that cannot be served without risk of a wrong result."""

    __module__ = _PUBLIC_MODULE


class UsageError(CheckpointError, ValueError):
    """An argument that cannot work, whatever the files hold."""

    __module__ = _PUBLIC_MODULE
