"""Which checkpoints to keep."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..errors import CheckpointError, UsageError
from ..storage import manifest, tracker
from ..storage.locations import Location
from ..storage.manifest import Identity, Manifest


class Policy(Protocol):
    def select(self, iterations: Sequence[int]) -> Iterable[int]:
        """Those to keep, of iterations that are listed from the oldest save to the newest."""


def _require_positive(what: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise UsageError(f"{what} must be a whole number of at least 1, not {value!r}.")


@dataclass(frozen=True)
class KeepLast:
    """The last `n` saves."""

    n: int

    def __post_init__(self) -> None:
        _require_positive("The number of checkpoints to keep", self.n)

    def select(self, iterations: Sequence[int]) -> Iterable[int]:
        return iterations[-self.n :]


@dataclass(frozen=True)
class KeepEvery:
    """Iterations that are multiples of `k`: all of them, or the `last` ones."""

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
    folder: Location
    identity: Identity
    parent: Identity | None


class History:
    """The saves in a root that are surely ours. Links, renamed folders and other tools' are not, and are left alone."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self._known: dict[str, Save] = {}

    def forget(self, name: str) -> None:
        self._known.pop(name, None)

    def saves(self) -> list[Save]:
        """From the oldest to the newest."""
        found = {}
        for name in self.root.entries():
            folder, tag = self.root / name, tracker.tag_of(name)
            if isinstance(tag, int) and name == tracker.folder_name(tag) and not folder.is_link():
                try:
                    if name in self._known and (folder / manifest.NAME).stat():
                        found[name] = self._known[name]
                    elif (read := Manifest.read(folder)).identity.iteration == tag:
                        found[name] = Save(folder, read.identity, read.parent)
                except CheckpointError:
                    continue
        self._known = found
        return sorted(found.values(), key=lambda save: (save.identity.sequence, save.identity.iteration))

    def line(self, saves: list[Save] | None = None) -> list[Save]:
        """The saves that led to the current one, which comes last."""
        saves, tracked = saves or self.saves(), tracker.read_tracker(self.root)
        return _lineage(next((save for save in saves if save.identity.iteration == tracked), saves[-1]), saves)

    def expendable(self, keep: Sequence[Policy]) -> list[Save]:
        """No policy means keep everything."""
        if not keep or not (saves := self.saves()):
            return []
        line = self.line(saves)
        head = line[-1]
        # What a rewind abandoned counts as older than the run itself, but stays until the run has passed it.
        order = [save.identity.iteration for save in [*(save for save in saves if save not in line), *line]]
        kept = {iteration for policy in keep for iteration in policy.select(order)} | {saves[-1].identity.iteration}
        return [s for s in saves if s.identity.iteration not in kept and s.identity.iteration < head.identity.iteration]


def _lineage(head: Save, saves: list[Save]) -> list[Save]:
    """The saves that led to `head`. Where a parent has been pruned, the newest one before it takes its place."""
    line = [head]
    for save in reversed(saves):
        child, bound = line[-1].identity, line[-1].parent or line[-1].identity
        before = save.identity.iteration < child.iteration and save.identity.sequence <= bound.sequence
        if before and save.identity.iteration <= bound.iteration:
            line.append(save)
    return line[::-1]
