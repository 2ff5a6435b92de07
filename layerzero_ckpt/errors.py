"""The exceptions. All but `InternalError` are `CheckpointError`s."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

_Self = TypeVar("_Self", bound="CheckpointError")


def printable(value: object) -> str:
    """Return a value as text, with control characters escaped: a name from a file must not steer the terminal."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(map(_escape, text))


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
        rank_tracebacks: For an error in a collective, the traceback of each rank that failed.
        lines: The message, with one item for the summary, for each problem and for the remedy.
    """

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
        """Return a copy of this error with a further remedy, on a line of its own."""
        remedy = printable(remedy)
        amended = copy.copy(self)
        amended.remedy = f"{self.remedy} {remedy}".lstrip()
        amended.lines = (*self.lines, remedy)
        amended.args = ("\n".join(amended.lines),)
        return amended

    def from_ranks(self: _Self, prefix: str, rank_tracebacks: Mapping[int, str]) -> _Self:
        """Return a copy of this error for all ranks to raise. `prefix` names the ranks that failed."""
        amended = copy.copy(self)
        amended.rank_tracebacks = {**self.rank_tracebacks, **rank_tracebacks}
        amended.args = (f"{prefix}{self}",)
        amended.lines = (prefix + "".join(self.lines[:1]), *self.lines[1:])
        return amended


class Unsupported(CheckpointError):
    """A model, optimizer, value or format that cannot be served without risk of a wrong result."""


class UsageError(CheckpointError, ValueError):
    """An argument that cannot work, whatever the files hold."""


class CorruptCheckpoint(CheckpointError):
    """Stored files are missing, cut, foreign or damaged."""


class Mismatch(CheckpointError):
    """The checkpoint is whole, but lacks what was asked for or does not fit the job."""


class StorageError(CheckpointError):
    """The file system or the object store refused an operation."""


class Pruned(CorruptCheckpoint):
    """The checkpoint was pruned or replaced while it was being read. Nothing is damaged."""


class Superseded(StorageError):
    """Another job has taken the root, or has got further there, so this one may no longer save."""


class RootVanished(StorageError):
    """The root is no longer where the job had it, as when its file system is unmounted."""


class RootInUse(UsageError):
    """The root holds the work of a run that this job does not continue, and would write over."""


class InternalError(RuntimeError):
    """A bug in layerzero-ckpt, met by some rank and raised on all, so that none waits for the others.

    It is no `CheckpointError`: nothing in the job or in its files is known to be wrong.

    Attributes:
        rank_tracebacks: The traceback of each rank that met the bug.
    """

    def __init__(self, message: str, rank_tracebacks: Mapping[int, str] | None = None) -> None:
        super().__init__(printable(message))
        self.rank_tracebacks = dict(rank_tracebacks or {})


@contextmanager
def treat_as_corrupt(file: object) -> Iterator[None]:
    """Turn any error from parsing stored metadata in the block into a `CorruptCheckpoint` that names `file`."""
    try:
        yield
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CorruptCheckpoint(f"{file}: the metadata is damaged or malformed ({cause}).") from error
