"""How a front end wants a load done, and how its users spell the remedies."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FlagNames:
    """The words for each choice in one front end: arguments in Python, flags under Megatron. Errors quote them.

    Attributes:
        iteration: With `{}` for the number.
        base: None if the front end has no way to name a base for whatever is missing.
    """

    iteration: str
    no_optimizer: str
    allow_missing: str
    take_first_copy: str
    allow_other_base: str
    allow_change: str
    base: str | None = None


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The policy of one load.

    Attributes:
        allow_missing: Globs of the tensors that only one of the model and the checkpoint need have.
        also_excused: Tells further such names, such as those that another checkpoint supplies.
        allow_unexpected: Stored tensors with no place in the model are only a warning, unless they are adapters.
        take_first_copy: Globs of the tensors whose stored copies may differ.
        allow_other_base: Go on with a base that has other values than the run was trained with.
        allow_change: Globs of the non-persistent buffers that are meant to differ from the run's.
        bases_give_all: Later sources give any weight that the first lacks. Otherwise only ignored parameters.
        expects_new_adapters: The job starts from a base, which is not expected to hold its adapters.
        strict_extra_state: A module's extra state must be in the checkpoint, and the other way round.
        spellings: Gives the other names that a tensor may be stored under.
        vocabulary: The rows of a padded tensor that the checkpoint really uses. None for all.
        group_options: The options of parameter groups to restore. None for all.
    """

    flags: FlagNames
    allow_missing: Sequence[str] = ()
    also_excused: Callable[[str], bool] = lambda name: False
    allow_unexpected: bool = False
    take_first_copy: Sequence[str] = ()
    allow_other_base: bool = False
    allow_change: Sequence[str] = ()
    bases_give_all: bool = False
    expects_new_adapters: bool = False
    strict_extra_state: bool = True
    spellings: Callable[[str], Iterable[str]] = lambda name: ()
    vocabulary: int | None = None
    group_options: Collection[str] | None = None

    def excuses(self, name: str) -> bool:
        """Return whether this tensor may be missing from the checkpoint, or from the model."""
        return matches_any(name, self.allow_missing) or self.also_excused(name)


def matches_any(name: str, globs: Iterable[str]) -> bool:
    """Return whether any of the globs matches the whole name."""
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def globs_of(given: str | Iterable[str]) -> list[str]:
    """Return an argument that is one glob or several as a list."""
    return [given] if isinstance(given, str) else list(given)
