"""Which checkpoint a resume takes. Each node reports what it has in a root, and `choose` decides from the reports.

`choose` reads no file. A job's resume, `list` and `open` all go by it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint
from layerzero_ckpt.formats import discovery, local_record, save_roots, tracker
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.local_record import LocalRecord, RootState
from layerzero_ckpt.formats.metadata import SaveIdentity, run_of
from layerzero_ckpt.formats.native import commit, manifest
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log

_MOST_READ = 64  # manifests on each node: those of the highest iterations


class Query(NamedTuple):
    """What a resume asks for.

    Attributes:
        source: A root, one checkpoint's folder, or a file.
        iteration: The one that the user has named, if any.
        flag: How messages tell the user to name an iteration, such as "--ckpt-step {}".
        has_tier: Whether the job has a local tier.
        local_loss: Why the local save that was chosen before could not be read.
    """

    source: Location
    iteration: int | None = None
    flag: str = "{}"
    has_tier: bool = False
    local_loss: str = ""


class Found(NamedTuple):
    """A checkpoint on one node, without its path: other nodes may see the same root under another.

    Attributes:
        folder_name: Its name in the root. None if the query's path names the checkpoint itself.
        identity: That of a save of ours with a good manifest. Only a report with the node's history has it.
    """

    folder_name: str | None
    format: str
    tag: tracker.Tag | None
    save_id: str | None
    identity: SaveIdentity | None = None

    def within(self, source: Location) -> CheckpointRef:
        """Return the checkpoint as a process sees it that has this path for the query's."""
        if self.folder_name is None:
            return CheckpointRef(source, self.format, self.tag, save_id=self.save_id)
        return CheckpointRef(source / self.folder_name, self.format, self.tag, source, self.save_id)


class Head(NamedTuple):
    """The newest save in one tier of a root."""

    iteration: int
    save_id: str | None  # None for a checkpoint of another tool

    @property
    def run(self) -> str | None:
        """Return the id of its run."""
        return run_of(self.save_id) if self.save_id else None


class NodeHistory(NamedTuple):
    """The saves on one node's own disk, and the ids of their runs."""

    saves: list[SaveIdentity]
    runs: set[str]


class RootReport(NamedTuple):
    """What one node has in a root.

    Attributes:
        found: What the node would take by itself, or its error, by iteration. None stands for the tracker's.
        record: The root's record of the local tier.
        state: None if the root cannot be read.
        damage: What is wrong with the record.
        history: Only where the nodes have disks of their own.
    """

    found: Mapping[int | None, Found | CheckpointError | None]
    record: LocalRecord | None
    state: RootState | None
    damage: str = ""
    history: NodeHistory | None = None

    @classmethod
    def of(
        cls, root: Location, iteration: int | None = None, flag: str = "{}", *, with_history: bool = False
    ) -> RootReport:
        """Look at this node's root. Beside the tracker's checkpoint, look for that of `iteration`."""
        record = None
        damage = ""
        try:
            record = LocalRecord.read(root)
        except CorruptCheckpoint as error:
            damage = str(error)
        iterations = {None, iteration, _rewound_to(record)}
        found = {each: _find(root, each, flag, with_identity=with_history) for each in iterations}
        history = _history_of(root) if with_history else None
        return cls(found, record, _state_of(root, found[None], record), damage, history)

    def valid_record(self) -> LocalRecord | None:
        """Return the record that a resume would go by, if this node were the only one."""
        record, _ = current_record([self])
        return record

    def heads(self) -> frozenset[Head]:
        """Return the root's current checkpoint, and the local save that the record names."""
        heads = set()
        current = self.found[None]
        if isinstance(current, Found) and isinstance(current.tag, int):
            heads.add(Head(current.tag, current.save_id))
        if self.record:
            heads.add(Head(self.record.save.iteration, self.record.save.save_id))
        return frozenset(heads)

    def run(self) -> str | None:
        """Return the id of the run that a resume would continue, if its newest save is ours."""
        record = self.valid_record()
        if record:
            return run_of(record.save)
        if self.state and self.state.save_id:
            return run_of(self.state.save_id)
        return None


class Choice(NamedTuple):
    """The checkpoint that a resume takes. With neither `local` nor `durable`, the run is new.

    Attributes:
        local: A save in the local tier, which `record` names.
        durable: A checkpoint in the root.
        iteration: The one that `durable` was looked up by. None if it is the tracker's.
        record: The root's valid record of the local tier.
        passed_over: A newer local save, which the job would have taken if it had the tier.
        warning: Why the record's save is not taken.
    """

    local: SaveIdentity | None = None
    durable: Found | None = None
    iteration: int | None = None
    record: LocalRecord | None = None
    passed_over: SaveIdentity | None = None
    warning: str = ""


def choose(reports: Mapping[int, RootReport], query: Query) -> Choice:
    """Choose the checkpoint that a resume takes, from the reports of the root's nodes.

    1. The local save that the root's record names, if the job has the tier and asks for no other iteration.
    2. Otherwise a checkpoint in the root: the one that the user names; or the one that the run was rewound to, if only
       local saves have followed; or the tracker's; or without a tracker the highest complete one.
    3. Where each node has a disk of its own, the nodes that hold the newest save decide for all.

    Raises:
        Mismatch: The iteration that the user names is not there.
        CorruptCheckpoint: The tracker names nothing, the nodes hold different runs, or the run's only save is a
            local one that cannot be had.
    """
    record, objection = current_record(reports.values())
    if record and query.has_tier and not query.local_loss:
        if record.last_finite and query.iteration == record.last_finite.iteration:
            return Choice(local=record.last_finite, record=record)
        if query.iteration in (None, record.save.iteration):
            return Choice(local=record.save, record=record)

    iteration = durable_iteration(reports, query)
    durable = _newest_on_own_disks(reports, query, iteration) or _found_by_rank_0(reports, query, iteration)

    passed_over = None
    is_in_root = record is None or (durable is not None and durable.save_id == record.save.save_id)
    if query.local_loss:
        objection = f"The local save is lost. {query.local_loss}"
    elif record and not is_in_root and not query.has_tier and query.iteration is None:
        passed_over = record.save
        objection = (
            f"This job has no local tier, so the local save of iteration {record.save.iteration} is passed over."
        )
    if objection and not _is_of_same_run(durable, record):
        raise CorruptCheckpoint(
            f"{objection} {query.source} has no other checkpoint of that run.",
            remedy="Start the job with its local tier, on nodes that have the save and with their disks mounted. "
            f"To give that run up, delete {query.source / local_record.NAME}.",
        )
    return Choice(None, durable, iteration, record, passed_over, objection)


def find(source: Location, iteration: int | None, flag: str, *, warn: bool = True) -> CheckpointRef | None:
    """Find what `choose` takes for a single process, which cannot read the nodes' local saves. None for a new run."""
    query = Query(source, iteration, flag)
    choice = choose({0: RootReport.of(source, iteration, flag)}, query)
    if warn:
        log_warnings(choice, query)
    return choice.durable.within(source) if choice.durable else None


def log_warnings(choice: Choice, query: Query) -> None:
    """Log what a choice of a durable checkpoint has passed over."""
    ref = choice.durable.within(query.source) if choice.durable else None
    save_roots.warn_of_passed_over(query.source, ref, choice.iteration, query.flag)
    if choice.warning:
        log.warning("%s Falling back to %s.", choice.warning, query.source)


def current_record(reports: Collection[RootReport]) -> tuple[LocalRecord | None, str]:
    """Return the newest of the nodes' records. If a resume must not go by it, return None and the reason."""
    for report in reports:
        if report.damage:
            return None, f"The local tier is passed over: {report.damage}"
    records = [report.record for report in reports if report.record]
    if not records:
        return None, ""
    if len({run_of(record.save) for record in records}) > 1:
        return None, "The local tier is passed over: the root names the saves of different runs on different nodes."
    newest = max(records, key=lambda record: record.number)
    if any(_has_overtaken(report, newest) for report in reports):
        why = "the root has since been saved into, rewound or emptied."
        return None, f"The local save of iteration {newest.save.iteration} is passed over: {why}"
    current = set()
    for report in reports:
        if report.state and report.record and report.record.save == newest.save:
            current.add(report.state.save_id)
    if newest.begun and current == {newest.begun.save_id}:  # a kill came between its tracker and its record
        return newest._replace(save=newest.begun, last_finite=None, parent=None, begun=None), ""
    return newest._replace(begun=None), ""


def durable_iteration(reports: Mapping[int, RootReport], query: Query) -> int | None:
    """Return the iteration to look for in the root, or None for the tracker's. Not every node may know of it."""
    record, _ = current_record(reports.values())
    return _rewound_to(record) if query.iteration is None else query.iteration


def needs_history(reports: Mapping[int, RootReport], query: Query) -> bool:
    """Tell whether the nodes have disks of their own, so that `choose` needs reports with their history.

    Call it on rank 0.
    """
    iteration = durable_iteration(reports, query)
    if any(iteration not in report.found for report in reports.values()):
        return True
    save_ids = set()
    for report in reports.values():
        found = report.found.get(iteration)
        save_ids.add(found.save_id if isinstance(found, Found) else None)
    if len(save_ids) > 1:
        return True
    own = reports[0].found.get(iteration)
    if not isinstance(own, Found) or own.save_id is None:
        return False
    try:
        return any(entry.disk for entry in Manifest.read(own.within(query.source).location).files)
    except CorruptCheckpoint:  # another node's manifest may be good
        return True


def _find(root: Location, iteration: int | None, flag: str, *, with_identity: bool) -> Found | CheckpointError | None:
    try:
        ref = save_roots.find(root, iteration, flag)
    except CheckpointError as error:
        return error
    if ref is None:
        return None
    identity = manifest.identity_in(ref.location) if with_identity else None
    return Found(ref.location.name if ref.root else None, ref.format, ref.tag, ref.save_id, identity)


def _state_of(root: Location, current: Found | CheckpointError | None, record: LocalRecord | None) -> RootState | None:
    if isinstance(current, CheckpointError):
        return None
    if record:  # only then do the later saves count, which cost a request each
        try:
            return RootState.of(root)
        except CheckpointError:
            return None
    if current is None or current.tag is None:
        return RootState(None, None, [])
    return RootState(tracker.folder_name(current.tag), current.save_id, [])


def _history_of(root: Location) -> NodeHistory:
    last_folders = list(save_roots.folders(root).values())[-_MOST_READ:]
    saves = list(filter(None, map(manifest.identity_in, [root, *last_folders])))
    runs = set(map(run_of, saves))
    # Hidden folders count, since a new run may have been killed while it replaced the last save of an old one.
    for _, folder in commit.siblings(root, commit.SAVING) + commit.siblings(root, commit.REPLACED):
        identity = manifest.identity_in(folder)
        if identity:
            runs.add(run_of(identity))
    return NodeHistory(saves, runs)


def _rewound_to(record: LocalRecord | None) -> int | None:
    """Return the iteration of a rewind that only local saves have followed. The tracker still names the old line."""
    if record and record.parent and record.parent.save_id != record.root.save_id:
        return record.parent.iteration
    return None


def _has_overtaken(report: RootReport, newest: LocalRecord) -> bool:
    if report.state is None:
        return True
    if report.record is None:  # an empty node knows nothing
        return report.state.current is not None
    return report.record.save == newest.save and not report.record.holds_for(report.state)


def _is_of_same_run(durable: Found | None, record: LocalRecord | None) -> bool:
    """Tell whether the root's checkpoint is of the run whose local save is not taken."""
    if durable is None:
        return False
    if record is None or record.parent or durable.save_id is None:
        return True
    return run_of(durable.save_id) == run_of(record.save)


def _found_by_rank_0(reports: Mapping[int, RootReport], query: Query, iteration: int | None) -> Found | None:
    found = reports[0].found.get(iteration)
    if isinstance(found, CheckpointError):
        raise found
    if found:
        return found._replace(identity=None)
    for node, report in reports.items():
        if report.found[None] is not None:
            raise CorruptCheckpoint(
                f"{query.source} holds a checkpoint on rank {node}'s disk, but none on rank 0's.",
                remedy="Start the ranks on the nodes that saved it, or copy all its files into one folder.",
            )
    return None


def _newest_on_own_disks(reports: Mapping[int, RootReport], query: Query, iteration: int | None) -> Found | None:
    """Choose among nodes that may be new, stale or in another order. Return None if rank 0 can choose for all."""
    histories = {node: report.history for node, report in reports.items() if report.history}
    _require_one_run(query.source, {node: history.runs for node, history in histories.items() if history.runs})

    candidates: dict[int, Found] = {}  # by node: the save of ours that it would take by itself
    holders: dict[SaveIdentity, set[int]] = {}
    naming_other: set[int] = set()  # these would take another tool's checkpoint, or have a wrong tracker
    damaged: dict[int, Found] = {}
    for node, history in histories.items():
        for save in history.saves:
            holders.setdefault(save, set()).add(node)
        found = reports[node].found.get(iteration)
        if isinstance(found, CheckpointError):
            if iteration is None:  # otherwise the node has only joined the run later
                naming_other.add(node)
        elif found and found.identity:
            candidates[node] = found
            holders.setdefault(found.identity, set()).add(node)
        elif found and found.format in (discovery.OURS, discovery.UNFINISHED):
            damaged[node] = found
        elif found:
            naming_other.add(node)
    if not candidates:
        return None

    votes = Counter(found.identity for found in candidates.values())
    newest = max(holders, key=lambda save: (save.sequence, votes[save], save.save_id))
    # A node without the newest save has missed a part of the run. One that has it and names another was rewound.
    informed = holders[newest]
    if 0 in informed & naming_other:
        return None
    choices = [found for node, found in candidates.items() if node in informed]
    if not choices and informed & naming_other:
        raise CorruptCheckpoint(
            f"On the nodes with the newest save in {query.source}, the tracker names no save that is there.",
            remedy="Correct it, or choose an iteration.",
        )
    rewound = [found for found in choices if found.identity != newest]
    chosen = (rewound or choices or sorted(candidates.values(), key=_sequence_of, reverse=True))[0]

    for node, found in damaged.items():  # a stale node's save must not stand in for a damaged one
        if found.tag != chosen.tag:
            folder = found.within(query.source).location
            raise CorruptCheckpoint(
                f"{folder} has no good manifest on the node of rank {node}, or on any other.",
                remedy=f"Restore it, or choose another save with {query.flag.format('N')}.",
            )
    return chosen


def _sequence_of(found: Found) -> int:
    return found.identity.sequence if found.identity else 0


def _require_one_run(source: Location, runs: Mapping[int, set[str]]) -> None:
    """Refuse nodes that hold different runs. Nothing on their disks tells which is meant."""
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
