"""layerzero-ckpt inspect: show what is in a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from layerzero_ckpt.cli.listing import describe_layout
from layerzero_ckpt.cli.output import (
    ITERATION_FLAG,
    Iteration,
    Json,
    Pattern,
    Source,
    matches,
    say,
    say_json,
    say_table,
)
from layerzero_ckpt.cli.picture import StoredPiece, draw
from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import human_size

if TYPE_CHECKING:
    from layerzero_ckpt.formats.checkpoint import Checkpoint


def run(
    source: Source,
    pattern: Pattern = "*",
    iteration: Iteration = None,
    part: Annotated[
        str, typer.Option(metavar="NAME", help="model, ema, or an optimizer state such as exp_avg.")
    ] = "model",
    stats: Annotated[bool, typer.Option("--stats", help="Read the tensors: norms, and NaN and Inf counts.")] = False,
    picture: Annotated[
        bool, typer.Option("--picture", help="Draw which rank holds which part of each tensor.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a checkpoint's layout, parts, versions and tensors."""
    from layerzero_ckpt.formats import registry
    from layerzero_ckpt.io.stores import locate

    checkpoint, ref = registry.open_offline(locate(source), iteration, ITERATION_FLAG)
    if picture:  # it shows the files, where experts may be packed
        checkpoint = checkpoint.as_stored or checkpoint
    with registry.with_recovery_hint(ref, ITERATION_FLAG):
        names = [name for name in checkpoint.names(part) if matches(name, pattern)]
        tensors = [_describe_tensor(checkpoint, name, part, stats=stats, picture=picture) for name in names]
    if not tensors and pattern != "*":
        raise Mismatch(
            f"No tensor in part {part!r} of {checkpoint.location} matches {pattern!r}.", remedy=f"Try '*{pattern}*'."
        )
    summary = _summary(checkpoint)
    if as_json:
        say_json({**summary, "part": part, "tensors": tensors})
        return
    _say_summary(summary)
    _say_tensors(tensors)
    if picture:
        for tensor in tensors:
            draw(tensor["name"], tensor["shape"], tensor["pieces"])


def _summary(checkpoint: Checkpoint) -> dict[str, Any]:
    metadata = checkpoint.metadata
    return {
        "path": str(checkpoint.location),
        "format": checkpoint.format,
        "iteration": checkpoint.iteration,
        "layout": metadata.layout.to_json() if metadata.layout else None,
        "samples": metadata.samples,
        "created": metadata.created,
        "versions": metadata.versions,
        "parts": {part: _size_of_part(checkpoint, part) for part in checkpoint.parts},
    }


def _size_of_part(checkpoint: Checkpoint, part: str) -> int:
    distinct_tensors = set(checkpoint.tensors[part].values())  # one with several names counts once
    return sum(tensor.nbytes for tensor in distinct_tensors)


def _describe_tensor(checkpoint: Checkpoint, name: str, part: str, *, stats: bool, picture: bool) -> dict[str, Any]:
    from layerzero_ckpt.tensors import statistics
    from layerzero_ckpt.tensors.dtypes import dtype_name

    tensor = checkpoint.lazy_tensor(name, part)
    dtype = dtype_name(tensor.dtype)
    description: dict[str, Any] = {"name": name, "shape": list(tensor.shape), "dtype": dtype}
    if stats:
        description.update(statistics.statistics(f"{name} ({part})", tensor))
    if picture:
        description["pieces"] = _stored_pieces(checkpoint, name, part)
    return description


def _stored_pieces(checkpoint: Checkpoint, name: str, part: str) -> list[StoredPiece]:
    from layerzero_ckpt.formats.native.ranked import RankedCheckpoint

    if not isinstance(checkpoint, RankedCheckpoint):
        raise Mismatch(
            f"--picture needs one file for each rank, but {checkpoint.location} has the format {checkpoint.format}."
        )
    stored_name = checkpoint.index.aliases.get(name, name)
    sharding, holders = checkpoint.index.tensors[part][stored_name].locations
    pieces = []
    for shard, ranks in zip(sharding.shards, holders):
        for box, _ in shard.pieces():
            pieces.append(StoredPiece(offset=list(box.offset), shape=list(box.shape), ranks=list(ranks)))
    return pieces


def _say_summary(summary: Mapping[str, Any]) -> None:
    in_words = dict(summary)
    in_words["layout"] = describe_layout(summary["layout"])
    in_words["parts"] = ", ".join(f"{part} ({human_size(size)})" for part, size in summary["parts"].items())
    if isinstance(summary["versions"], dict):
        in_words["versions"] = ", ".join(f"{package} {version}" for package, version in summary["versions"].items())
    for key, value in in_words.items():
        if value not in (None, ""):
            say(f"{key + ':':11}{value}")
    say("")


def _say_tensors(tensors: list[dict[str, Any]]) -> None:
    columns = [key for key in tensors[0] if key != "pieces"] if tensors else []
    rows = []
    for tensor in tensors:
        rows.append([_cell(tensor[column]) for column in columns])
    say_table(columns, rows)


def _cell(value: object) -> object:
    return f"{value:.6g}" if isinstance(value, float) else value
