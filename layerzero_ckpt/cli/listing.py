"""layerzero-ckpt list: show the checkpoints in a save root."""

from __future__ import annotations

import dataclasses
import datetime
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from layerzero_ckpt.cli.output import Json, say, say_json, say_table
from layerzero_ckpt.errors import CheckpointError, Mismatch, Pruned, StorageError
from layerzero_ckpt.messages import format_list, human_size, log

if TYPE_CHECKING:
    from layerzero_ckpt.formats.discovery import CheckpointRef
    from layerzero_ckpt.formats.local_record import LocalRecord
    from layerzero_ckpt.io.locations import Location

Root = Annotated[str, typer.Argument(metavar="ROOT", help="The folder or URL that a job saves into.")]

_COMPLETE = "complete"
_INCOMPLETE = "incomplete"
_LOCAL = "on the nodes"
_LOOKS_AT_LIVE_ROOT = 5
_COLUMNS = ("iteration", "state", "format", "size", "layout", "samples", "time", "took", "pause", "")


@dataclass(frozen=True)
class _Row:
    """One checkpoint. The names of the fields are keys in the JSON output."""

    iteration: int | str | None
    path: str
    format: str
    state: str
    problem: str | None  # why it cannot be opened
    non_finite: str | None  # the tensors with NaN or infinity
    size: int | None
    layout: Mapping[str, object] | None
    samples: int | None
    time: str | None
    current: bool  # whether a resume would take it
    fallback: bool = False  # whether one would take it if the local save is lost
    seconds: float | None = None  # what the save took
    pause: float | None = None  # the seconds for which training waited


def run(root: Root, as_json: Json = False) -> None:
    """Show each iteration in a save root, and the one that a resume would take."""
    from layerzero_ckpt.formats import save_roots
    from layerzero_ckpt.io.stores import locate

    location = locate(root)
    if location.stat() is None:
        location.refuse_dead_link()
        raise Mismatch(f"{location} does not exist.")
    location = save_roots.save_root_in(location)
    rows, problem = _look_at(location)
    current_row = next((row for row in rows if row.current), None)
    if current_row:
        problem = current_row.problem
    if current_row and current_row.non_finite and not problem:
        finite = [row.iteration for row in rows if not (row.non_finite or row.problem)]
        choices = f"These are finite: {format_list(reversed(finite))}." if finite else "There is no finite one."
        problem = (
            f"iteration {current_row.iteration} has NaN or infinity, so a job must name the one to take. {choices}"
        )

    if as_json:
        iteration = current_row.iteration if current_row else None
        checkpoints = [dataclasses.asdict(row) for row in rows]
        say_json({"root": str(location), "current": iteration, "problem": problem, "checkpoints": checkpoints})
    elif rows:
        say_table(_COLUMNS, map(_cells, rows))
    else:
        say(f"{location} holds no checkpoint.")
    if problem:
        log.error("A resume would fail: %s", problem)
        raise SystemExit(1)


def describe_layout(layout: Mapping[str, object] | None) -> str:
    """Return a parallel layout, given as in the JSON output, in a few words: "8 ranks tp2 dp4"."""
    words = []
    for kind, size in (layout or {}).items():
        if kind == "world_size":
            words.append("1 rank" if size == 1 else f"{size} ranks")
        elif size != 1:
            words.append(f"{kind}{size}")
    return " ".join(words)


def size_of(location: Location, depth: int = 3) -> int:
    """Return the size of a file, or of the files in a folder down to this depth."""
    entry = location.stat()
    if entry and not entry.is_folder:
        return entry.size
    if depth == 0:
        return 0
    size = 0
    for name, entry in location.entries().items():
        with suppress(StorageError):  # a subfolder that cannot be read
            size += size_of(location / name, depth - 1) if entry.is_folder else entry.size
    return size


def _look_at(root: Location) -> tuple[list[_Row], str | None]:
    """Return the rows, and why a resume would fail. Look again if a live job prunes the current checkpoint."""
    from layerzero_ckpt.formats import catalogue, registry

    query = catalogue.Query(root, flag="--ckpt-step {}", has_tier=True)
    for _ in range(_LOOKS_AT_LIVE_ROOT):
        reports = {0: catalogue.RootReport.of(root, flag=query.flag)}
        try:
            choice = catalogue.choose(reports, query)
        except Pruned:
            continue
        except CheckpointError as error:
            return _rows(root, None), str(error)
        found = choice.durable
        if choice.local:
            with suppress(CheckpointError):  # nothing stands in for the local save
                found = catalogue.choose(reports, query._replace(local_loss="lost")).durable
        current = found.within(root) if found else None
        rows = _rows(root, current)
        if choice.record and choice.local and (found is None or found.save_id != choice.local.save_id):
            return _with_local_saves(rows, choice.record), None
        if current is None or any(row.current and not row.problem for row in rows):
            return rows, None
        with suppress(Pruned):
            registry.refuse_if_pruned(current)
            if any(row.current for row in rows):
                return rows, None
    return [row for row in _rows(root, None) if not row.problem], None


def _with_local_saves(rows: list[_Row], record: LocalRecord) -> list[_Row]:
    """Add the saves that the root's record names. Their files are on the nodes, and are not looked at."""
    from layerzero_ckpt.formats import discovery

    marked = [dataclasses.replace(row, current=False, fallback=row.current) for row in rows]
    for save in dict.fromkeys(filter(None, (record.last_finite, record.save))):
        row = _Row(
            iteration=save.iteration,
            path=record.folder,
            format=discovery.OURS,
            state=_LOCAL,
            problem=None,
            non_finite=None if save == record.last_finite else "some tensors",
            size=None,
            layout=None,
            samples=None,
            time=None,
            current=save == record.save,
        )
        marked.append(row)
    return marked


def _rows(root: Location, current: CheckpointRef | None) -> list[_Row]:
    from layerzero_ckpt.formats import discovery, save_roots
    from layerzero_ckpt.formats.native import commit

    is_one_save = current and current.format in (discovery.TRAINER, discovery.HALF_WRITTEN, discovery.SWIFT)
    folders = {} if is_one_save and current and current.root is None else save_roots.folders(root)
    rows = [_row(tag, folder, current) for tag, folder in folders.items()]
    if current and (current.root is None or current.tag is None):  # it is not one of the numbered folders
        rows.append(_row(current.tag, current.location, current))
    for tag, folder in commit.siblings(root, commit.SAVING):
        row = _row(tag, folder, current)
        rows.append(row and dataclasses.replace(row, state=_INCOMPLETE))
    return [row for row in rows if row]


def _row(tag: int | str | None, location: Location, current: CheckpointRef | None) -> _Row | None:
    """Describe one checkpoint for the listing, or return None if it is pruned meanwhile."""
    from layerzero_ckpt.formats import discovery, registry
    from layerzero_ckpt.formats.metadata import CheckpointMetadata

    ref = discovery.CheckpointRef(location, discovery.UNKNOWN)
    metadata = CheckpointMetadata()
    non_finite = None
    problem = None
    size = 0
    try:
        entry = location.stat()
        if entry is None and not location.is_link():
            return None
        if entry and not entry.is_folder:
            ref = ref._replace(format=discovery.FULL)
        else:
            ref = discovery.ref_of(location, root=None if tag is None else location.parent)
        size = size_of(location)
        checkpoint = registry.open_ref(ref)
        metadata = checkpoint.metadata
        non_finite = str(checkpoint.caveats.non_finite) or None
        checkpoint.check_files()
    except CheckpointError as error:
        problem = str(error)
    if problem:
        try:
            registry.refuse_if_pruned(ref)
        except Pruned:
            return None
    return _Row(
        iteration=metadata.iteration if tag is None else tag,
        path=str(location),
        format=ref.format,
        state=_COMPLETE if problem is None else _INCOMPLETE,
        problem=problem,
        non_finite=non_finite,
        size=size,
        layout=metadata.layout.to_json() if metadata.layout else None,
        samples=metadata.samples,
        time=metadata.created or _time_of_last_change(location),
        current=current is not None and str(current.location) == str(location),
        seconds=metadata.seconds,
        pause=metadata.pause,
    )


def _time_of_last_change(location: Location) -> str | None:
    if not location.renames:
        return None
    try:
        changed = datetime.datetime.fromtimestamp(os.path.getmtime(location.path), datetime.timezone.utc)
    except OSError:
        return None
    return changed.isoformat(timespec="seconds")


def _cells(row: _Row) -> list[object]:
    cells = [
        row.iteration,
        f"{row.state}, NaN or inf" if row.non_finite else row.state,
        "MindSpeed's" if row.format == "mindspeed" else row.format,
        None if row.size is None else human_size(row.size),
        describe_layout(row.layout),
        row.samples,
        row.time,
        None if row.seconds is None else f"{row.seconds:.2f} s",
        None if row.pause is None else f"{row.pause:.2f} s",
        _remark(row),
    ]
    return ["" if cell is None else cell for cell in cells]


def _remark(row: _Row) -> str | None:
    if row.current:
        return "<- a resume stops at this" if row.non_finite else "<- a resume takes this"
    return "<- without the local save, this" if row.fallback else None
