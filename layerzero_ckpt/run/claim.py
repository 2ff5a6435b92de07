"""The check before a job's first save into a root, which keeps it from destroying the work of another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from layerzero_ckpt.errors import CheckpointError, RootInUse, Superseded
from layerzero_ckpt.formats import discovery, tracker
from layerzero_ckpt.formats.local_record import Sighting
from layerzero_ckpt.formats.metadata import run_of
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.native.reader import metadata_of
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.run.history import History, saves_of_run
from layerzero_ckpt.run.lineage import Ancestor, Lineage


class Claim(NamedTuple):
    """What the check has found.

    Attributes:
        others: By iteration, the folders of other runs, which this job must leave as they are.
        run: The run that a job joins which has started from another tool's checkpoint in the root.
    """

    others: Mapping[int, Location]
    run: str | None = None


def check_claim(history: History, lineage: Lineage, iteration: int, remedy: str) -> Claim:
    """Check that a job may begin to save at this iteration. Nothing is changed.

    Args:
        history: The root's saves.
        lineage: What the job has loaded.
        iteration: That of its first save.
        remedy: The ways to go on for a job that would start over, in the words of its front end.

    Raises:
        RootInUse: The job does not continue the root's run, and would write over it.
    """
    root = history.root
    sighting = Sighting.of(root)
    ancestor = lineage.ancestor_of(iteration)
    saves = history.saves()
    run = lineage.run_at(iteration)
    continues = ancestor is not None and (ancestor.may_replace or ancestor.is_rewound_to(iteration))
    if continues and run is None:
        run = sighting.run() or (run_of(saves[-1].identity) if saves else None)
    own = set(saves_of_run(saves, run))
    others = {save.identity.iteration: save.folder for save in saves if save not in own}
    if continues:
        if not lineage.has_saved:  # a script may well go back to one iteration several times
            _require_no_repeated_rewind(history, ancestor)
        # Earlier releases let a job start over below another run. The run that the tracker names may go on there.
        in_the_way = set() if run == sighting.run() else set(others)
    else:
        known = {save.identity.iteration for save in saves}
        unknown = _other_checkpoints(root, known)
        in_the_way = known | unknown.keys()
        if sighting.record:
            in_the_way.add(sighting.record.save.iteration)
        others.update(unknown)
    if in_the_way and max(in_the_way) >= iteration:
        raise RootInUse(
            f"{root} holds iteration {max(in_the_way)} of a run that this job does not continue. "
            "Its saves would replace that run's, so nothing was changed.",
            remedy=remedy,
        )
    return Claim(others, run if continues else None)


def repeats_rewind(history: History, chosen: int) -> bool:
    """Tell whether the run has already gone back to this iteration on request, and has finite saves from since."""
    record = Sighting.of(history.root).valid_record()
    if record and record.last_finite and record.last_finite.iteration > chosen:
        return record.chosen_start == chosen
    finite = [save for save in history.lineage() if not save.non_finite]
    if not finite or finite[-1].identity.iteration <= chosen:
        return False
    folder = finite[-1].folder
    return metadata_of(Manifest.read(folder), folder).chosen_start == chosen


def require_not_overtaken(root: Location, lineage: Lineage, iteration: int) -> None:
    """Raise `Superseded` if another job has saved into the root since this one loaded, and has got at least as far."""
    if lineage.seen is None:
        return
    ancestor = lineage.ancestor_of(iteration)
    run = lineage.run_at(iteration)
    known_ids = {save.save_id for save in lineage.known_saves()}
    for head in Sighting.of(root).heads() - lineage.seen:
        if head.save_id in known_ids:
            continue
        # The job that this one replaces may have made a last save while this one was starting.
        is_same_run = ancestor is not None and head.save_id is not None and run in (None, head.run)
        if ancestor is None or not is_same_run or not ancestor.iteration <= head.iteration < iteration:
            raise Superseded(
                f"Another job has saved iteration {head.iteration} into {root} since this one started, "
                "so this one may not save there.",
                remedy="Stop this job. Once no other is running, a restart resumes from the newest save.",
            )


def _require_no_repeated_rewind(history: History, ancestor: Ancestor | None) -> None:
    """Refuse a requeued job that still names the iteration which its first start went back to."""
    if ancestor is None or ancestor.chosen != ancestor.iteration:
        return
    if repeats_rewind(history, ancestor.iteration):
        raise RootInUse(
            f"The run in {history.root} has already gone back to iteration {ancestor.iteration}, and has saved "
            "since. Going back again would replace those saves, so nothing was changed.",
            remedy=f"To resume, name no iteration. To go back again, write {ancestor.iteration} into "
            f"{history.root / tracker.NAME}.",
        )


def _other_checkpoints(root: Location, known: set[int]) -> dict[int, Location]:
    """Find the checkpoints that are not surely ours: other tools', links, and damaged ones."""
    found = {}
    for tag, folder in discovery.folders(root).items():
        if not isinstance(tag, int) or tag in known:
            continue
        try:
            is_checkpoint = discovery.ref_of(folder).format not in (discovery.UNFINISHED, discovery.UNKNOWN)
        except CheckpointError:
            is_checkpoint = True
        if is_checkpoint:
            found[tag] = folder
    return found
