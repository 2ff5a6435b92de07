"""Which checkpoints to keep."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from layerzero_ckpt.errors import CheckpointError, UsageError
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.metadata import SaveIdentity
from layerzero_ckpt.formats.native import manifest
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.io.locations import Location


class Policy(Protocol):
    """A rule for which checkpoints to keep. One that any policy selects is kept."""

    def select(self, iterations: Sequence[int]) -> Iterable[int]:
        """Those to keep, of iterations that are listed from the oldest save to the newest."""


def _require_positive(what: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise UsageError(f"{what} must be a whole number of at least 1, not {value!r}.")


@dataclass(frozen=True)
class KeepLast:
    """Keeps the last `n` saves.

    Raises:
        UsageError: `n` is no whole number of at least 1.
    """

    n: int

    def __post_init__(self) -> None:
        _require_positive("The number of checkpoints to keep", self.n)

    def select(self, iterations: Sequence[int]) -> Iterable[int]:
        return iterations[-self.n :]


@dataclass(frozen=True)
class KeepEvery:
    """Keeps the iterations that are multiples of `k`: all of them, or the `last` ones.

    Raises:
        UsageError: `k` or `last` is no whole number of at least 1.
    """

    k: int
    last: int | None = None

    def __post_init__(self) -> None:
        _require_positive("The interval of checkpoints to keep", self.k)
        if self.last is not None:
            _require_positive("The number of checkpoints to keep", self.last)

    def select(self, iterations: Sequence[int]) -> Iterable[int]:
        multiples = [iteration for iteration in iterations if iteration % self.k == 0]
        return multiples[-self.last :] if self.last else multiples


class Save(NamedTuple):
    """A checkpoint of ours in a save root."""

    folder: Location
    identity: SaveIdentity
    parent: SaveIdentity | None


class History:
    """The saves in a root that are surely ours. Links, renamed folders and other tools' are not, and are left alone."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self._known: dict[str, Save] = {}

    def forget(self, name: str) -> None:
        """Read this folder's manifest again, since another save has taken its place."""
        self._known.pop(name, None)

    def saves(self) -> list[Save]:
        """All saves, from the oldest to the newest."""
        known = {}
        for name in self.root.names():
            save = self._read(name)
            if save is not None:
                known[name] = save
        self._known = known
        return sorted(known.values(), key=lambda save: (save.identity.sequence, save.identity.iteration))

    def lineage(self, saves: list[Save] | None = None) -> list[Save]:
        """The saves that led to the current one, which comes last. There must be at least one save."""
        saves = saves or self.saves()
        tracked = tracker.read_tracker(self.root)
        current = next((save for save in saves if save.identity.iteration == tracked), saves[-1])
        newest_first = [current]
        for save in reversed(saves):
            if _may_precede(save, newest_first[-1]):
                newest_first.append(save)
        return newest_first[::-1]

    def prunable(self, keep: Sequence[Policy]) -> list[Save]:
        """The saves that none of these policies keeps. No policy means keep everything."""
        saves = self.saves() if keep else []
        if not saves:
            return []
        lineage = self.lineage(saves)
        # What a rewind abandoned counts as older than the run itself, but stays until the run has passed it.
        abandoned = [save for save in saves if save not in lineage]
        oldest_first = [save.identity.iteration for save in [*abandoned, *lineage]]
        kept = {saves[-1].identity.iteration}
        for policy in keep:
            kept.update(policy.select(oldest_first))
        current = lineage[-1].identity.iteration
        return [save for save in saves if save.identity.iteration not in kept and save.identity.iteration < current]

    def _read(self, name: str) -> Save | None:
        folder = self.root / name
        iteration = tracker.tag_of(name)
        if not isinstance(iteration, int) or name != tracker.folder_name(iteration) or folder.is_link():
            return None
        try:
            if name in self._known and (folder / manifest.NAME).stat():
                return self._known[name]
            stored = Manifest.read(folder)
        except CheckpointError:
            return None
        if stored.identity.iteration != iteration:
            return None
        return Save(folder, stored.identity, stored.parent)


def _may_precede(save: Save, child: Save) -> bool:
    """Whether it is the child's parent, or can stand in for a parent that has been pruned."""
    parent = child.parent or child.identity
    if save.identity.iteration >= child.identity.iteration:
        return False
    return save.identity.iteration <= parent.iteration and save.identity.sequence <= parent.sequence
