"""layerzero-ckpt list"""

from __future__ import annotations

import datetime
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import CheckpointError, Mismatch, human_size, log
from .output import Json, say, say_json, say_table

if TYPE_CHECKING:
    from ..storage.locations import Location

Root = Annotated[str, typer.Argument(metavar="ROOT", help="The folder or URL that a job saves into.")]


def run(root: Root, as_json: Json = False) -> None:
    """Show each iteration in a save root, and the one that a resume would take."""
    from ..formats import discovery
    from ..storage import commit
    from ..storage.locations import locate

    location = locate(root)
    if location.stat() is None:
        raise Mismatch(f"{location} does not exist.")
    current, problem = None, None
    try:
        current = discovery.find(location, None, "--ckpt-step {}", warn=False)
    except CheckpointError as error:
        problem = str(error)
    rows = [_row(tag, folder) for tag, folder in discovery.folders(location).items()]
    if current and current.root is None:
        rows.append(_row(current.tag, location))
    rows += [{**_row(tag, folder), "state": "incomplete"} for tag, folder in commit.siblings(location, "saving")]
    for row in rows:
        row["current"] = bool(current) and row["path"] == str(current and current.location)
        if row["current"] and row["state"] != "complete":
            problem = row["problem"]
    if as_json:
        chosen = next((row["iteration"] for row in rows if row["current"]), None)
        say_json({"root": str(location), "current": chosen, "problem": problem, "checkpoints": rows})
    elif rows:
        say_table(("iteration", "state", "format", "size", "layout", "samples", "time", ""), map(_cells, rows))
    else:
        say(f"{location} holds no checkpoint.")
    if problem:
        log.error("A resume would fail: %s", problem)
        raise SystemExit(1)


def describe_layout(layout: Any) -> str:
    sizes = dict(layout) if isinstance(layout, dict) else {}
    ranks = [f"{world} rank{'s' * (world != 1)}"] if (world := sizes.pop("world_size", None)) else []
    return " ".join([*ranks, *(f"{kind}{size}" for kind, size in sizes.items() if size != 1)])


def _cells(row: dict[str, Any]) -> list[object]:
    kind = "MindSpeed's" if row["format"] == "mindspeed" else row["format"]
    cells = [row["iteration"], row["state"], kind, human_size(row["size"]), describe_layout(row["layout"])]
    cells += [row["samples"], row["time"], "<- a resume takes this" if row["current"] else ""]
    return ["" if cell is None else cell for cell in cells]


def _row(tag: object, folder: Location) -> dict[str, Any]:
    from ..formats import discovery, opening
    from ..formats.layerzero.reading import LayerZeroCheckpoint

    entry = folder.stat()
    kind = discovery.format_of(folder) if entry and entry.is_folder else discovery.FULL
    row: dict[str, Any] = {"iteration": tag, "path": str(folder), "format": kind, "state": "complete", "problem": None}
    about: dict[str, Any] = {}
    try:
        checkpoint = opening.open_found(discovery.Found(folder, kind))
        about, row["iteration"] = checkpoint.about, checkpoint.iteration if tag is None else tag
        if isinstance(checkpoint, LayerZeroCheckpoint):
            checkpoint.check_files(range(len(checkpoint.disks)))
    except CheckpointError as error:
        row.update(state="incomplete", problem=str(error))
    time = about.get("created")
    if time is None and folder.renames:
        changed = datetime.datetime.fromtimestamp(os.path.getmtime(folder.path), datetime.timezone.utc)
        time = changed.isoformat(timespec="seconds")
    return {
        **row,
        "size": size_of(folder),
        "layout": about.get("layout"),
        "samples": about.get("samples"),
        "time": time,
    }


def size_of(location: Location, depth: int = 3) -> int:
    if (entry := location.stat()) and not entry.is_folder:
        return entry.size
    entries = location.entries().items() if depth else ()
    return sum(size_of(location / name, depth - 1) if entry.is_folder else entry.size for name, entry in entries)
