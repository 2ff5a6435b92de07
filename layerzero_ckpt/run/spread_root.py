"""Which save is current in a root that has a disk for each node, when nodes may be new, stale or in another order."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from layerzero_ckpt.cluster.topology import Nodes
from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint
from layerzero_ckpt.formats import discovery
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.metadata import SaveIdentity, run_of
from layerzero_ckpt.formats.native import commit, manifest
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.tracker import Tag
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list

_MOST_READ = 64  # manifests on each node: those of the highest iterations


class SpreadSave(NamedTuple):
    """A save that the nodes hold between them."""

    identity: SaveIdentity
    tag: Tag | None
    is_in_root: bool  # false if the user's path names the checkpoint itself


class _View(NamedTuple):
    """What one node has."""

    chosen: SpreadSave | None  # what it would take by itself
    saves: list[SaveIdentity]
    chooses_other: bool  # what it would take is not a save of ours, or its tracker is wrong
    damaged: CheckpointRef | None = None  # what it would take, if that has no good manifest


def choose_spread(nodes: Nodes, source: Location, iteration: int | None, flag: str) -> SpreadSave | None:
    """The save to take. None if rank 0 can choose for all, as on a shared file system. Steps of all ranks.

    Raises:
        CorruptCheckpoint: The nodes hold saves of different runs.
    """
    if len(nodes.ranks) == 1:
        return None

    def find_here() -> CheckpointRef | None:
        with suppress(CheckpointError):  # `_view` looks again
            return discovery.find(source, iteration, flag, warn=False)
        return None

    def is_spread(save_ids: dict[int, str | None]) -> bool:
        if len(set(save_ids.values())) > 1:
            return True
        ref = find_here() if save_ids[0] else None
        try:
            return ref is not None and any(entry.disk for entry in Manifest.read(ref.location).files)
        except CorruptCheckpoint:  # another node's manifest may be good
            return True

    if not nodes.ask(lambda: ref.save_id if (ref := find_here()) else None, is_spread):
        return None

    def choose(views: dict[int, _View]) -> SpreadSave | None:
        choice = _newest_choice(source, views)
        for node, view in views.items():  # a stale node's save must not stand in for a damaged one
            if choice and view.damaged and view.damaged.tag != choice.tag:
                raise CorruptCheckpoint(
                    f"{view.damaged.location} has no good manifest on the node of rank {node}, or on any other.",
                    remedy=f"Restore it, or choose another save with {flag.format('N')}.",
                )
        return choice

    nodes.ask(lambda: _runs_in(source), lambda runs: _require_one_run(source, runs))
    return nodes.ask(lambda: _view(source, iteration, flag), choose)


def _last_folders(source: Location) -> list[Location]:
    return list(discovery.folders(source).values())[-_MOST_READ:]


def _runs_in(source: Location) -> set[str]:
    """Hidden folders count, since a new run may have been killed while it replaced the last save of an old one."""
    hidden = [folder for state in (commit.SAVING, commit.REPLACED) for _, folder in commit.siblings(source, state)]
    identities = map(manifest.identity_in, [source, *hidden, *_last_folders(source)])
    return {run_of(identity) for identity in identities if identity}


def _view(source: Location, iteration: int | None, flag: str) -> _View:
    saves = [identity for identity in map(manifest.identity_in, _last_folders(source)) if identity]
    try:
        ref = discovery.find(source, iteration, flag, warn=False)
    except CheckpointError:
        # A node that has joined the run later lacks the earlier iterations.
        return _View(None, saves, chooses_other=iteration is None)
    identity = manifest.identity_in(ref.location) if ref else None
    if ref is None or identity is None:
        is_foreign = ref is not None and ref.format not in (discovery.OURS, discovery.UNFINISHED)
        return _View(None, saves, chooses_other=is_foreign, damaged=None if is_foreign else ref)
    return _View(SpreadSave(identity, ref.tag, ref.root is not None), [*saves, identity], chooses_other=False)


def _newest_choice(source: Location, views: dict[int, _View]) -> SpreadSave | None:
    votes = Counter(view.chosen.identity for view in views.values() if view.chosen)
    if not votes:
        return None
    held = {save for view in views.values() for save in view.saves}
    newest = max(held, key=lambda save: (save.sequence, votes[save], save.save_id))
    # A node without the newest save has missed a part of the run. One that has it and names another was rewound.
    informed = [view for view in views.values() if newest in view.saves]
    if informed[0] is views[0] and views[0].chooses_other:
        return None
    choices = [view.chosen for view in informed if view.chosen]
    if choices:
        return next((choice for choice in choices if choice.identity != newest), choices[0])
    if any(view.chooses_other for view in informed):
        raise CorruptCheckpoint(
            f"On the nodes with the newest save in {source}, the tracker names no save that is there.",
            remedy="Correct it, or choose an iteration.",
        )
    return max((view.chosen for view in views.values() if view.chosen), key=lambda choice: choice.identity.sequence)


def _require_one_run(source: Location, runs_by_node: dict[int, set[str]]) -> None:
    """Nothing on the disks tells which of two runs is meant."""
    runs = {node: of_node for node, of_node in runs_by_node.items() if of_node}
    if not runs:
        return
    first = min(runs)
    related = set(runs[first])
    for of_node in sorted(runs.values(), key=len, reverse=True):  # those that may join two lines come first
        if of_node & related:
            related |= of_node
    strangers = [node for node, of_node in runs.items() if not of_node & related]
    if strangers:
        raise CorruptCheckpoint(
            f"{source} holds another run on the nodes of ranks {format_list(strangers)} than on that of rank {first}.",
            remedy="Empty that folder on the nodes whose saves are not this run's.",
        )
