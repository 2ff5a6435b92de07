"""The check before a job's first save into a root, which keeps it from destroying the work of another."""

from __future__ import annotations

from collections.abc import Mapping

from layerzero_ckpt.errors import CheckpointError, RootInUse, Superseded
from layerzero_ckpt.formats import discovery, save_roots, tracker
from layerzero_ckpt.formats.catalogue import RootReport
from layerzero_ckpt.formats.metadata import new_save_id, run_of
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.native.reader import metadata_of
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.run.history import History, saves_of_run
from layerzero_ckpt.run.lineage import Ancestor, Lineage


class Claim:
    """One job's right to save into a root. Only the leaders check it, and the checks change nothing on any disk.

    Args:
        root: The root.
        lineage: What the job has loaded and saved there.
        remedy: The ways to go on for a job that would start over, in the words of its front end.
    """

    def __init__(self, root: Location, lineage: Lineage, remedy: str) -> None:
        self._root = root
        self._lineage = lineage
        self._remedy = remedy
        self._others: Mapping[int, Location] = {}  # the folders of other runs, by iteration
        self._joined_run: str | None = None  # for a job that has started from another tool's checkpoint in the root

    def check(self, history: History, iteration: int) -> None:
        """Raise `RootInUse` if the job does not continue the root's run, and a first save would write over that."""
        self._others, self._joined_run = _other_runs(history, self._lineage, iteration, self._remedy)

    def check_first_save(self, history: History, iteration: int) -> None:
        """Run `check`, and also raise `Superseded` if another job has got further since this one loaded."""
        _require_not_overtaken(self._root, self._lineage, iteration)
        self.check(history, iteration)

    def require_free(self, iteration: int) -> None:
        """Raise `RootInUse` if another run has a save of this iteration."""
        other = self._others.get(iteration)
        if other and other.stat():
            raise RootInUse(
                f"{other} is another run's, and this save would replace it.", remedy="Move that folder out of the root."
            )

    def warn_of_other_runs(self, iteration: int) -> None:
        """Warn of the other runs' saves that stay in the root."""
        if self._others and not self._lineage.run_at(iteration):
            last = self._others[max(self._others)]
            log.warning(
                "This is a new run. The one before it stays in %s, up to %s, and is never pruned.", self._root, last
            )
        ahead = [each for each in self._others if each > iteration]
        if ahead:
            first = self._others[min(ahead)]
            log.warning("Move %s away: it is another run's, and a save of its iteration will fail.", first)

    def new_save_id(self, iteration: int) -> str:
        """Make the id of a save, which begins with the id of its run. Call `check` first."""
        return new_save_id(self._lineage.run_at(iteration) or self._joined_run)


def _other_runs(
    history: History, lineage: Lineage, iteration: int, remedy: str
) -> tuple[dict[int, Location], str | None]:
    """Return the folders of other runs by iteration, and the id of the run that the job continues."""
    root = history.root
    report = RootReport.of(root)
    ancestor = lineage.ancestor_of(iteration)
    saves = history.saves()
    run = lineage.run_at(iteration)
    continues = ancestor is not None and (ancestor.may_replace or ancestor.is_rewound_to(iteration))
    if continues and run is None:
        run = report.run() or (run_of(saves[-1].identity) if saves else None)
    own = set(saves_of_run(saves, run))
    others = {save.identity.iteration: save.folder for save in saves if save not in own}
    if continues:
        if not lineage.has_saved:  # a script may well go back to one iteration several times
            _require_no_repeated_rewind(history, ancestor)
        # Earlier releases let a job start over below another run. The run that the tracker names may go on there.
        in_the_way = set() if run == report.run() else set(others)
    else:
        known = {save.identity.iteration for save in saves}
        unknown = _other_checkpoints(root, known)
        in_the_way = known | unknown.keys()
        if report.record:
            in_the_way.add(report.record.save.iteration)
        others.update(unknown)
    if in_the_way and max(in_the_way) >= iteration:
        raise RootInUse(
            f"{root} holds iteration {max(in_the_way)} of a run that this job does not continue. "
            "Its saves would replace that run's, so nothing was changed.",
            remedy=remedy,
        )
    return others, run if continues else None


def repeats_rewind(history: History, chosen: int) -> bool:
    """Return whether the run has already gone back to this iteration on request, and has finite saves from since."""
    record = RootReport.of(history.root).valid_record()
    if record and record.last_finite and record.last_finite.iteration > chosen:
        return record.chosen_start == chosen
    finite = [save for save in history.lineage() if not save.non_finite]
    if not finite or finite[-1].identity.iteration <= chosen:
        return False
    folder = finite[-1].folder
    return metadata_of(Manifest.read(folder), folder).chosen_start == chosen


def _require_not_overtaken(root: Location, lineage: Lineage, iteration: int) -> None:
    """Raise `Superseded` if another job has saved into the root since this one loaded, and has got at least as far."""
    if lineage.seen is None:
        return
    ancestor = lineage.ancestor_of(iteration)
    run = lineage.run_at(iteration)
    known_ids = {save.save_id for save in lineage.known_saves()}
    for head in RootReport.of(root).heads() - lineage.seen:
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
    for tag, folder in save_roots.folders(root).items():
        if not isinstance(tag, int) or tag in known:
            continue
        try:
            kind = discovery.ref_of(folder).format
            is_of_verl = kind == discovery.UNKNOWN and folder.name.startswith(tracker.STEP_PREFIX)
            is_checkpoint = is_of_verl or kind not in (discovery.UNFINISHED, discovery.UNKNOWN)
        except CheckpointError:
            is_checkpoint = True
        if is_checkpoint:
            found[tag] = folder
    return found
