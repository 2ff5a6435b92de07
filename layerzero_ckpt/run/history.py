"""The saves in a root, how they descend from each other, and which of them may be pruned."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from layerzero_ckpt.errors import CheckpointError
from layerzero_ckpt.formats import local_record, tracker
from layerzero_ckpt.formats.catalogue import RootReport
from layerzero_ckpt.formats.caveats import decode_non_finite
from layerzero_ckpt.formats.metadata import SaveIdentity, run_of
from layerzero_ckpt.formats.native import commit, manifest
from layerzero_ckpt.formats.native.manifest import Manifest, SaveSummary
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import natural_sort_key
from layerzero_ckpt.run import pins
from layerzero_ckpt.run.retention import Policy

_MOST_RECORDED = 10_000  # earlier saves in one manifest


class Save(NamedTuple):
    """A checkpoint of ours in a save root."""

    folder: Location
    identity: SaveIdentity
    parent: SaveIdentity | None
    non_finite: int  # the number of tensors with NaN or infinity


class History:
    """The saves in a root that are surely ours. Links, renamed folders and other tools' are not, and are left alone."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self._summaries: dict[str, SaveSummary] = {}  # by the ETag of the manifest on S3, and elsewhere by save id
        self._has_etags = False

    def saves(self) -> list[Save]:
        """Return all saves, from the oldest to the newest. On S3 the number of requests does not depend on theirs."""
        keys = self._keys_by_folder()
        summaries = {}
        saves = []
        # From the highest down, since on S3 one manifest tells of the saves before it.
        for name in sorted(keys, key=natural_sort_key, reverse=True):
            folder = self.root / name
            summary = self._summaries.get(keys[name]) or self._read(folder)
            if summary is not None and summary.identity.iteration == tracker.tag_of(name):
                summaries[keys[name]] = summary
                saves.append(Save(folder, *summary))
        self._summaries = summaries
        return sorted(saves, key=lambda save: (save.identity.sequence, save.identity.iteration))

    def to_record(self) -> Mapping[str, SaveSummary]:
        """Return what a new manifest is to tell of the saves before it.

        On S3 that is what `saves` last found, and elsewhere nothing.
        """
        if not self._has_etags:
            return {}
        return dict(list(self._summaries.items())[:_MOST_RECORDED])

    def lineage(self, saves: list[Save] | None = None, iteration: int | None = None) -> list[Save]:
        """List the saves that led to the current one, or to that of this iteration, which comes last."""
        saves = saves or self.saves()
        if not saves:
            return []
        tracked = tracker.read_tracker(self.root) if iteration is None else iteration
        current = next((save for save in saves if save.identity.iteration == tracked), saves[-1])
        newest_first = [current]
        for save in reversed(saves_of_run(saves, run_of(current.identity))):
            if _may_precede(save, newest_first[-1]):
                newest_first.append(save)
        return newest_first[::-1]

    def prunable(self, keep: Sequence[Policy]) -> list[Save]:
        """List the saves of the current run that no policy keeps, and nothing needs. No policy keeps everything."""
        saves = self.saves() if keep or self._has_etags else []
        if not saves or not keep:
            return []
        lineage = self.lineage(saves)
        current = lineage[-1].identity
        saves = saves_of_run(saves, run_of(current))
        # What a rewind abandoned counts as older than the run itself, but stays until the run has passed it.
        in_lineage = {save.identity for save in lineage}
        oldest_first = [*(save for save in saves if save.identity not in in_lineage), *lineage]
        way_back = min(reversed(oldest_first), key=lambda save: save.non_finite)  # the newest finite one, if any is
        kept = {saves[-1].identity.iteration, way_back.identity.iteration}
        for policy in keep:
            kept.update(policy.select([save.identity.iteration for save in oldest_first]))
        unkept = [save for save in saves if save.identity.iteration not in kept]
        unkept = [save for save in unkept if save.identity.iteration < current.iteration]
        if not unkept:
            return []
        linked = self._linked_folders()
        fallback = self._fallback_of_local_save()
        unkept = [save for save in unkept if save.folder.name not in linked and save.identity.iteration != fallback]
        going = set(unkept)
        staying = [save.folder for save in reversed(saves) if save not in going]
        return [save for save in unkept if not pins.is_needed(save.folder, staying)]

    def _fallback_of_local_save(self) -> int | None:
        """Return the iteration that a resume takes if the local save is lost."""
        if (self.root / local_record.NAME).stat() is None:
            return None
        record = RootReport.of(self.root).valid_record()
        return record.parent.iteration if record and record.parent else None

    def _keys_by_folder(self) -> dict[str, str]:
        """Map each iteration's folder with a manifest to a text that changes when another save takes its place."""
        files = commit.survey(self.root)
        self._has_etags = files is not None
        names = self.root.names() if files is None else {path.partition("/")[0] for path in files}
        keys = {}
        for name in names:
            if name == tracker.RELEASE or not tracker.is_usual_name(name):
                continue
            key = self._save_id_in(self.root / name) if files is None else files.get(f"{name}/{manifest.NAME}")
            if key is not None:
                keys[name] = key
        return keys

    def _save_id_in(self, folder: Location) -> str | None:
        with suppress(CheckpointError):
            if not folder.is_link():
                # A manifest that was formatted anew shows no id in its first bytes.
                return manifest.save_id_in(folder) or Manifest.read(folder).identity.save_id
        return None

    def _read(self, folder: Location) -> SaveSummary | None:
        try:
            stored = Manifest.read(folder)
            non_finite = decode_non_finite(stored.caveats, folder / manifest.NAME)
        except CheckpointError:
            return None
        if self._has_etags:
            self._summaries = {**stored.earlier, **self._summaries}
        return SaveSummary(stored.identity, stored.parent, non_finite.tensors)

    def _linked_folders(self) -> set[str]:
        """Return the names of the folders that a link in the root points at, or into."""
        if not self.root.renames:
            return set()
        links = [self.root / name for name in self.root.names() if (self.root / name).is_link()]
        return {os.path.relpath(link.identity(), self.root.identity()).partition("/")[0] for link in links}


def saves_of_run(saves: Sequence[Save], run: str | None) -> list[Save]:
    """Select the saves of one run. Those of format 1 have no run's id, and belong to it through their parents."""
    links = {(run_of(save.identity), run_of(save.parent)) for save in saves if save.parent}
    runs = {run}
    while True:
        joined = {end for link in links if not runs.isdisjoint(link) for end in link}
        if joined <= runs:
            return [save for save in saves if run_of(save.identity) in runs]
        runs |= joined


def _may_precede(save: Save, child: Save) -> bool:
    """Return whether a save is the child's parent, or can stand in for a parent that is gone."""
    parent = child.parent or child.identity
    if save.identity.iteration >= child.identity.iteration:
        return False
    if save.parent == parent and save.identity.iteration == parent.iteration:
        return True  # the parent was saved again, and that save failed only after it had taken the folder
    return save.identity.iteration <= parent.iteration and save.identity.sequence <= parent.sequence
