"""The options of `convert` that average checkpoints, and the sources that they stand for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from layerzero_ckpt.cli.output import ITERATION_FLAG
from layerzero_ckpt.errors import Mismatch, UsageError
from layerzero_ckpt.messages import format_list, log

if TYPE_CHECKING:
    from layerzero_ckpt.convert.average import Averaging
    from layerzero_ckpt.io.locations import Location

AverageLast = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Write the mean of the last N saves in the source's root.")
]
AverageWith = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="Write the mean of the source and this. May be repeated.")
]
Weights = Annotated[
    str | None,
    typer.Option(metavar="W,...", help="For an average: a weight for each checkpoint, as named or the oldest first."),
]


def choose_sources(
    source: Location, iteration: int | None, last: int | None, named: list[str] | None, weights: str | None
) -> tuple[int | None, Averaging | None]:
    """Return the iteration to take from the source, and what to average it with, if anything."""
    from layerzero_ckpt.convert.average import Averaging
    from layerzero_ckpt.io.stores import locate

    if last and named:
        raise UsageError("--average-last and --average-with exclude each other.")
    if named:
        return iteration, Averaging(list(map(locate, named)), _parse_weights(weights, 1 + len(named)))
    if not last:
        if weights is not None:
            raise UsageError("--weights needs --average-last or --average-with.")
        return iteration, None
    saves = _last_saves(source, iteration, last)
    log.info("Averaging the iterations %s.", format_list(saves, last))
    *earlier, newest = saves
    shares = _parse_weights(weights, last)
    return newest, Averaging([saves[each] for each in earlier], [*shares[-1:], *shares[:-1]])


def _parse_weights(text: str | None, count: int) -> list[float]:
    if text is None:
        return [1.0] * count
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise UsageError(f"--weights takes numbers such as 0.2,0.3,0.5, and not {text!r}.") from None


def _last_saves(root: Location, iteration: int | None, count: int) -> dict[int, Location]:
    """Find the saves that led to the chosen one, by iteration. Those that a rewind abandoned are passed over."""
    from layerzero_ckpt.formats import discovery, registry, save_roots
    from layerzero_ckpt.run.history import History

    ref = registry.require(root, iteration, ITERATION_FLAG)
    if ref.root is None or not isinstance(ref.tag, int):
        raise UsageError(f"--average-last needs a root with iterations, and {root} is one checkpoint.")
    history = History(root)
    saves = history.saves()
    line = {save.identity.iteration for save in history.lineage(saves, ref.tag)}
    left = {save.identity.iteration for save in saves} - line
    found = {}
    for tag, folder in save_roots.folders(root).items():
        is_candidate = isinstance(tag, int) and tag <= ref.tag and tag not in left
        if is_candidate and discovery.ref_of(folder, tag, root).format not in discovery.NOT_READABLE:
            found[int(tag)] = folder
    if len(found) < count:
        raise Mismatch(
            f"{root} has only {len(found)} saves of this run up to iteration {ref.tag}: {format_list(found)}.",
            remedy="Lower --average-last, or name the checkpoints with --average-with.",
        )
    return dict(list(found.items())[-count:])
