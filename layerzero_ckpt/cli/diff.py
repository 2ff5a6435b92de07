"""layerzero-ckpt diff"""

import fnmatch
from typing import Annotated, Any

import typer

from ..errors import Mismatch, log, some
from .output import Json, say, say_json, say_table

_FLAG = "the folder of iteration {}"


def run(
    first: Annotated[str, typer.Argument(metavar="A", help="A checkpoint in any format.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    pattern: Annotated[str, typer.Argument(metavar="[GLOB]", help="Only the tensors whose names match.")] = "*",
    part: Annotated[list[str] | None, typer.Option(help="A part to compare. Default: all that both have.")] = None,
    tolerance: Annotated[float, typer.Option(min=0, help="The largest difference that still counts as equal.")] = 0.0,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints of any layouts and formats. Exit status 1 if they differ."""
    from ..formats import measuring, opening
    from ..formats.checkpoint import natural
    from ..storage.locations import locate

    a, b = (opening.open_offline(locate(source), None, _FLAG)[0] for source in (first, second))
    # A Hugging Face folder has two sets of names: Megatron's, and its own.
    views = [(x, y) for x in (a, a.native or a) for y in (b, b.native or b)]
    a, b = min(views, key=lambda pair: len(pair[0].tensors["model"].keys() ^ pair[1].tensors["model"].keys()))
    if not part and (alone := sorted({*a.parts} ^ {*b.parts})):
        log.warning("Not compared, since only one of the two has them: %s.", some(alone))
    rows: list[dict[str, Any]] = []
    for each in part or [name for name in a.parts if name in b.parts]:
        ours, theirs = ({name: side.stored(name, each) for name in side.names(each)} for side in (a, b))
        for own, other in ((ours, theirs), (theirs, ours)):  # one side may list a tied tensor under one name only
            twins = {id(stored): other[name] for name, stored in own.items() if name in other}
            other.update({name: twins[id(t)] for name, t in own.items() if name not in other and id(t) in twins})
        for name in sorted(ours.keys() | theirs.keys(), key=natural):
            if name != pattern and not fnmatch.fnmatchcase(name, pattern):
                continue
            difference, note = None, f"only in {'A' if name in ours else 'B'}"
            if name in ours and name in theirs:
                x, y = ours[name], theirs[name]
                note = f"shape {list(x.shape)} against {list(y.shape)}"
                if x.shape == y.shape:
                    difference = measuring.largest_difference(f"{name} ({each})", x, y)
                    note = "" if x.dtype == y.dtype else f"{x.dtype} against {y.dtype}"
            equal = difference is not None and difference <= tolerance
            rows.append({"name": name, "part": each, "max_abs_diff": difference, "equal": equal, "note": note})
    if not rows:
        raise Mismatch(f"No tensor matches {pattern!r}, so nothing was compared.")
    differing = sum(not row["equal"] for row in rows)
    if as_json:
        say_json(
            {
                "equal": not differing,
                "tolerance": tolerance,
                "compared": len(rows),
                "differing": differing,
                "tensors": rows,
            }
        )
    else:
        if shown := [row for row in rows if row["max_abs_diff"] or row["note"]]:
            gaps = ("" if row["max_abs_diff"] is None else f"{row['max_abs_diff']:.6g}" for row in shown)
            say_table(
                ("name", "part", "largest difference", ""),
                ((r["name"], r["part"], gap, r["note"]) for r, gap in zip(shown, gaps)),
            )
        say(f"{differing} of {len(rows)} tensors differ" + (f" by more than {tolerance:g}." if tolerance else "."))
    if differing:
        raise SystemExit(1)
