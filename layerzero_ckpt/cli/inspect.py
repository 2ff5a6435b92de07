"""layerzero-ckpt inspect"""

from __future__ import annotations

import fnmatch
import math
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from ..errors import Mismatch, human_size
from .listing import describe_layout
from .output import ITERATION_FLAG, Iteration, Json, Source, printable, say, say_json, say_table

if TYPE_CHECKING:
    from ..formats.checkpoint import Checkpoint

_COLOURS = ("red", "green", "yellow", "blue", "magenta", "cyan")
_SYMBOLS = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
_ROWS, _COLUMNS = 16, 64


def run(
    source: Source,
    pattern: Annotated[str, typer.Argument(metavar="[GLOB]", help="Only the tensors whose names match.")] = "*",
    iteration: Iteration = None,
    part: Annotated[str, typer.Option(help="model, ema, or an optimizer state such as exp_avg.")] = "model",
    stats: Annotated[bool, typer.Option("--stats", help="Read the tensors: norms, and NaN and Inf counts.")] = False,
    picture: Annotated[
        bool, typer.Option("--picture", help="Draw which rank holds which part of each tensor.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a checkpoint's layout, parts, versions and tensors."""
    from ..formats import measuring, opening
    from ..storage.locations import locate

    checkpoint, found = opening.open_offline(locate(source), iteration, ITERATION_FLAG)
    tensors = []
    with opening.advising(found, ITERATION_FLAG):
        for name in checkpoint.names(part):
            if name == pattern or fnmatch.fnmatchcase(name, pattern):
                stored = checkpoint.stored(name, part)
                row = {"name": name, "shape": list(stored.shape), "dtype": str(stored.dtype).removeprefix("torch.")}
                measured = measuring.statistics(f"{name} ({part})", stored) if stats else {}
                tensors.append({**row, **measured, **({"pieces": _pieces(checkpoint, name, part)} if picture else {})})
    if not tensors and pattern != "*":
        raise Mismatch(f"No tensor in part {part!r} of {checkpoint.location} matches {pattern!r}. Try '*{pattern}*'.")
    sizes = {
        each: sum({id(s): s.nbytes for s in checkpoint.tensors[each].values()}.values()) for each in checkpoint.parts
    }
    head = {"path": str(checkpoint.location), "format": checkpoint.format, "iteration": checkpoint.iteration}
    head.update({key: checkpoint.about.get(key) for key in ("layout", "samples", "created", "versions")})
    if as_json:
        say_json({**head, "parts": sizes, "part": part, "tensors": tensors})
        return
    head.update(
        layout=describe_layout(head["layout"]), parts=", ".join(f"{p} ({human_size(n)})" for p, n in sizes.items())
    )
    if isinstance(head["versions"], dict):
        head["versions"] = ", ".join(f"{package} {version}" for package, version in head["versions"].items())
    say("\n".join(f"{key + ':':11}{value}" for key, value in head.items() if value not in (None, "")) + "\n")
    columns = [key for key in (tensors[0] if tensors else ()) if key != "pieces"]
    say_table(columns, ([f"{row[c]:.6g}" if isinstance(row[c], float) else row[c] for c in columns] for row in tensors))
    for tensor in tensors if picture else ():
        _draw(tensor)


def _pieces(checkpoint: Checkpoint, name: str, part: str) -> list[dict[str, Any]]:
    from ..formats.ranked import RankedCheckpoint

    if not isinstance(checkpoint, RankedCheckpoint):
        raise Mismatch(
            f"--picture needs one file for each rank, but {checkpoint.location} has the format {checkpoint.format}."
        )
    cut, holders = checkpoint.catalogue.tensors[part][checkpoint.catalogue.aliases.get(name, name)].placement
    pairs = ((piece.box, ranks) for shard, ranks in zip(cut.shards, holders) for piece in shard.pieces())
    return [{"offset": list(box.offset), "shape": list(box.shape), "ranks": list(ranks)} for box, ranks in pairs]


def _draw(tensor: dict[str, Any]) -> None:
    """Rows are the first dimension, columns all others flattened; each cell shows the element at its centre."""
    import numpy as np

    if not (pieces := tensor["pieces"]) or not (shape := tensor["shape"]):
        return
    height, width = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, shape[0])
    rows, columns = min(height, _ROWS), min(width, _COLUMNS)
    down = (2 * np.arange(rows) + 1) * height // (2 * rows)
    across = (2 * np.arange(columns) + 1) * width // (2 * columns)
    points = np.stack(np.unravel_index(down[:, None] * width + across, shape), -1)
    owners = np.zeros((rows, columns), int)
    for piece in pieces:
        owners[((points >= piece["offset"]) & (points < np.add(piece["offset"], piece["shape"]))).all(-1)] = piece[
            "ranks"
        ][0]
    drawing = Text(f"\n{printable(tensor['name'])} {shape}\n")
    for line in owners.tolist():
        for rank in line:
            drawing.append(_SYMBOLS[rank % len(_SYMBOLS)], style=f"black on {_COLOURS[rank % len(_COLOURS)]}")
        drawing.append("\n")
    drawing.append("  ".join(f"{_SYMBOLS[rank % len(_SYMBOLS)]} = rank {rank}" for rank in np.unique(owners).tolist()))
    Console().print(drawing)
