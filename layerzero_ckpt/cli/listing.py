"""layerzero-ckpt list: show the checkpoints in a save root."""

from __future__ import annotations

import dataclasses
import datetime
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from layerzero_ckpt.cli.output import Json, say, say_json, say_table
from layerzero_ckpt.errors import CheckpointError, Mismatch
from layerzero_ckpt.messages import human_size, log

if TYPE_CHECKING:
    from layerzero_ckpt.formats.discovery import CheckpointRef
    from layerzero_ckpt.io.locations import Location

Root = Annotated[str, typer.Argument(metavar="ROOT", help="The folder or URL that a job saves into.")]

_COMPLETE = "complete"
_INCOMPLETE = "incomplete"
_COLUMNS = ("iteration", "state", "format", "size", "layout", "samples", "time", "")


@dataclass(frozen=True)
class _Row:
    """One checkpoint. The names of the fields are keys in the JSON output."""

    iteration: int | str | None
    path: str
    format: str
    state: str
    problem: str | None  # why it cannot be opened
    size: int
    layout: Mapping[str, object] | None
    samples: int | None
    time: str | None
    current: bool  # whether a resume would take it


def run(root: Root, as_json: Json = False) -> None:
    """Show each iteration in a save root, and the one that a resume would take."""
    from layerzero_ckpt.formats import discovery
    from layerzero_ckpt.io.locations import locate

    location = locate(root)
    if location.stat() is None:
        raise Mismatch(f"{location} does not exist.")
    current = None
    problem = None
    try:
        current = discovery.find(location, None, "--ckpt-step {}", warn=False)
    except CheckpointError as error:
        problem = str(error)
    rows = _rows(location, current)
    current_row = next((row for row in rows if row.current), None)
    if current_row:
        problem = current_row.problem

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
        size += size_of(location / name, depth - 1) if entry.is_folder else entry.size
    return size


def _rows(root: Location, current: CheckpointRef | None) -> list[_Row]:
    from layerzero_ckpt.formats import discovery
    from layerzero_ckpt.formats.native import commit

    rows = [_row(tag, folder, current) for tag, folder in discovery.folders(root).items()]
    if current and current.root is None:  # the user has named one checkpoint
        rows.append(_row(current.tag, root, current))
    for tag, folder in commit.siblings(root, commit.SAVING):
        rows.append(dataclasses.replace(_row(tag, folder, current), state=_INCOMPLETE))
    return rows


def _row(tag: int | str | None, location: Location, current: CheckpointRef | None) -> _Row:
    from layerzero_ckpt.formats import discovery, registry
    from layerzero_ckpt.formats.metadata import CheckpointMetadata

    entry = location.stat()
    format_name = discovery.format_of(location) if entry and entry.is_folder else discovery.FULL
    metadata = CheckpointMetadata()
    problem = None
    try:
        checkpoint = registry.open_ref(discovery.CheckpointRef(location, format_name))
        metadata = checkpoint.metadata
        checkpoint.check_files()
    except CheckpointError as error:
        problem = str(error)
    return _Row(
        iteration=metadata.iteration if tag is None else tag,
        path=str(location),
        format=format_name,
        state=_COMPLETE if problem is None else _INCOMPLETE,
        problem=problem,
        size=size_of(location),
        layout=metadata.layout.to_json() if metadata.layout else None,
        samples=metadata.samples,
        time=metadata.created or _time_of_last_change(location),
        current=current is not None and str(current.location) == str(location),
    )


def _time_of_last_change(location: Location) -> str | None:
    from layerzero_ckpt.io.local import LocalPath

    if not isinstance(location, LocalPath):
        return None
    changed = datetime.datetime.fromtimestamp(os.path.getmtime(location.path), datetime.timezone.utc)
    return changed.isoformat(timespec="seconds")


def _cells(row: _Row) -> list[object]:
    cells = [
        row.iteration,
        row.state,
        "MindSpeed's" if row.format == "mindspeed" else row.format,
        human_size(row.size),
        describe_layout(row.layout),
        row.samples,
        row.time,
        "<- a resume takes this" if row.current else None,
    ]
    return ["" if cell is None else cell for cell in cells]
