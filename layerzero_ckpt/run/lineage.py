"""Which save a job's next one follows: what the job has loaded from one root, and saved there."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Set
from typing import NamedTuple

from torch import nn

from layerzero_ckpt.formats.catalogue import Head
from layerzero_ckpt.formats.metadata import SaveIdentity, run_of
from layerzero_ckpt.io.locations import Location

_last_by_root: dict[str, Lineage] = {}  # so that a script may make a new Checkpointer for each save
_last_trainer_by_root: dict[str, Lineage] = {}  # of those, the last that saved or resumed, and not just evaluated
os.register_at_fork(after_in_child=_last_by_root.clear)
os.register_at_fork(after_in_child=_last_trainer_by_root.clear)


class Ancestor(NamedTuple):
    """A checkpoint that the job has loaded or saved.

    Attributes:
        save: None for a checkpoint of another tool.
        durable: The last save of its line that is in the root. It differs from `save` for a local one.
        may_replace: Whether the job has all of its state, and so may write over the later saves of the run.
        chosen: The iteration that the user named for the job's start, if any.
        is_same_run: Whether the job has all that it holds, so that the job's saves can take its place in retention.
        modules: Of the model that it was loaded into, unless an optimizer has shown that to be the job's own.
    """

    iteration: int
    save: SaveIdentity | None
    durable: SaveIdentity | None
    may_replace: bool = True
    chosen: int | None = None
    is_same_run: bool = True
    modules: Set[nn.Module] | None = None

    def is_rewound_to(self, iteration: int) -> bool:
        """Return whether the user has named this checkpoint, and a save of this iteration counts on from it."""
        return self.chosen is not None and iteration > self.iteration

    def for_model(self, modules: Set[nn.Module]) -> Ancestor:
        """Return this ancestor as it counts for a save of these modules.

        A student does not continue its teacher's run.
        """
        if self.modules is None or not modules.isdisjoint(self.modules):
            return self
        return self._replace(may_replace=False, chosen=None, is_same_run=False)


class Lineage:
    """One job's place among the saves of one root. Every rank keeps the same.

    Attributes:
        seen: The root's newest saves when the job last loaded. None if it has never looked.
        modules: Those of the model that was last loaded or saved.
        has_saved: Whether this process has saved into the root.
    """

    def __init__(self, root: Location) -> None:
        self.seen: frozenset[Head] | None = None
        self._key = root.identity()
        self.has_saved: bool = self._key in _last_by_root and _last_by_root[self._key].has_saved
        self._ancestors: list[Ancestor] = []
        self.modules: Set[nn.Module] = frozenset()

    def note_look(self, heads: frozenset[Head]) -> None:
        """Remember what the root held at a load, to tell later whether another job has saved there since."""
        self.seen = heads

    def note_load(self, ancestor: Ancestor, *, is_resume: bool) -> None:
        """Remember a load. Without `is_resume` it may have gone into another model, and the next iteration tells."""
        if is_resume:
            self._ancestors = []
            _last_trainer_by_root[self._key] = self
        self._ancestors.append(ancestor)
        _last_by_root[self._key] = self

    def note_save(self, save: SaveIdentity, *, is_durable: bool) -> None:
        """Remember a save as the parent of the next save."""
        self.has_saved = True
        previous = self._followed_by(save.iteration)
        durable = previous.durable if previous else None
        if is_durable:
            durable = save
        chosen = previous.chosen if previous else None
        self.note_load(Ancestor(save.iteration, save, durable, chosen=chosen), is_resume=True)

    def note_model(self, modules: Iterable[nn.Module]) -> None:
        """Remember the model that is being loaded or saved."""
        self.modules = weakref.WeakSet(modules)

    def inherit(self, iteration: int) -> None:
        """Take over the ancestors of another `Lineage` of this process that has used the root since.

        Call it before a save.

        With the same model this is the same job. With another it may only go forward, as it may be starting over.
        """
        self._ancestors = [ancestor.for_model(self.modules) for ancestor in self._ancestors]
        last = _last_by_root.get(self._key)
        trainer = _last_trainer_by_root.get(self._key)
        if trainer is not None and trainer is not last and not self._ancestors:
            self._take_over(trainer, iteration)
        if last is not None and last is not self:
            self._take_over(last, iteration)

    def _take_over(self, other: Lineage, iteration: int) -> None:
        ancestor = other.ancestor_of(iteration)
        assert ancestor is not None, "only a lineage with an ancestor is listed"
        ancestor = ancestor.for_model(self.modules)
        if self.modules.isdisjoint(other.modules):
            if iteration <= ancestor.iteration:
                return
            ancestor = ancestor._replace(may_replace=False)
        self._ancestors.append(ancestor)
        if other.seen is not None:
            self.seen = other.seen.union(self.seen or ())

    def ancestor_of(self, iteration: int) -> Ancestor | None:
        """Return the checkpoint that a save of this iteration follows, or None for the first save of a new run."""
        earlier = [ancestor for ancestor in self._ancestors if ancestor.iteration <= iteration]
        if not earlier:
            return self._ancestors[-1] if self._ancestors else None
        return max(earlier, key=lambda ancestor: (ancestor.iteration, ancestor.may_replace, ancestor.is_same_run))

    def parent_of(self, iteration: int) -> SaveIdentity | None:
        """Return the save in the root that one of this iteration follows."""
        ancestor = self._followed_by(iteration)
        return ancestor.durable if ancestor else None

    def run_at(self, iteration: int) -> str | None:
        """Return the id of the run that a save of this iteration belongs to, or None if it follows none of ours."""
        ancestor = self._followed_by(iteration)
        if ancestor and ancestor.save:
            return run_of(ancestor.save)
        return None

    def known_saves(self) -> list[SaveIdentity]:
        """List the saves that the job's next save may follow."""
        saves = []
        for ancestor in self._ancestors:
            saves += [save for save in (ancestor.save, ancestor.durable) if save]
        return saves

    def _followed_by(self, iteration: int) -> Ancestor | None:
        """Return the ancestor of a save of this iteration, unless that save begins a new run."""
        ancestor = self.ancestor_of(iteration)
        if ancestor and (ancestor.is_same_run or ancestor.is_rewound_to(iteration)):
            return ancestor
        return None
