"""layerzero-ckpt diff: compare the tensors of two checkpoints."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from layerzero_ckpt.cli.output import Json, Pattern, matches, say, say_json, say_table
from layerzero_ckpt.errors import CheckpointError, Mismatch, Unsupported
from layerzero_ckpt.messages import format_list, log, natural_sort_key, without_log

if TYPE_CHECKING:
    from layerzero_ckpt.formats.checkpoint import Checkpoint
    from layerzero_ckpt.tensors.lazy import LazyTensor

_ITERATION_FLAG = "the folder of iteration {}"


class _Row(NamedTuple):
    """The comparison of one tensor. The names of the fields are keys in the JSON output."""

    name: str
    part: str
    max_abs_diff: float | None  # None if one side lacks the tensor, or has it in another shape
    equal: bool
    note: str


def run(
    first: Annotated[str, typer.Argument(metavar="A", help="A checkpoint in any format.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    pattern: Pattern = "*",
    part: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A part to compare; by default all that both have.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, metavar="X", help="The largest difference that still counts as equal.")
    ] = 0.0,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints of any layouts and formats. Exit status 1 if they differ."""
    from layerzero_ckpt.formats import registry
    from layerzero_ckpt.formats.sections import with_sections_for
    from layerzero_ckpt.io.stores import locate

    a, ref_of_a = registry.open_offline(locate(first), None, _ITERATION_FLAG)
    b, ref_of_b = registry.open_offline(locate(second), None, _ITERATION_FLAG)
    a = with_sections_for(a)
    b = with_sections_for(b)
    a, b = _under_matching_names(a, b)
    rows: list[_Row] = []
    try:
        for compared_part in part or _common_parts(a, b):
            rows.extend(_compare_part(a, b, compared_part, pattern, tolerance))
    except CheckpointError:
        registry.refuse_if_pruned(ref_of_a)
        registry.refuse_if_pruned(ref_of_b)
        raise
    if not rows:
        raise Mismatch(f"No tensor matches {pattern!r}, so nothing was compared.")
    differing = len([row for row in rows if not row.equal])
    if as_json:
        totals = {"equal": not differing, "tolerance": tolerance, "compared": len(rows), "differing": differing}
        say_json({**totals, "tensors": [row._asdict() for row in rows]})
    else:
        _say_differences(rows)
        ending = f" by more than {tolerance:g}." if tolerance else "."
        say(f"{differing} of {len(rows)} tensors differ{ending}")
    if differing:
        raise SystemExit(1)


def _under_matching_names(a: Checkpoint, b: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Return the two checkpoints under the names that agree best.

    A Hugging Face folder has two sets of names, Megatron's and its own.
    """

    def unmatched_names(pair: tuple[Checkpoint, Checkpoint]) -> int:
        one, other = pair
        return len(one.tensors["model"].keys() ^ other.tensors["model"].keys())

    pairs = itertools.product((a, a.under_own_names or a), (b, b.under_own_names or b))
    a, b = min(pairs, key=unmatched_names)
    return _as_exported(a, like=b), _as_exported(b, like=a)


def _as_exported(run: Checkpoint, like: Checkpoint) -> Checkpoint:
    """Give a model that was saved as it is in memory the form that it has in the files of a Hugging Face folder."""
    from layerzero_ckpt.formats.discovery import HF
    from layerzero_ckpt.formats.export_plan import ExportOptions
    from layerzero_ckpt.formats.hf.choice import exported_model
    from layerzero_ckpt.formats.hf.unloaded import mtp_tensors

    def shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in checkpoint.tensors["model"].items()}

    has_own_names = like.format == HF and like.under_own_names is None
    if not has_own_names or run.format == HF or run.args or shapes(run) == shapes(like):
        return run
    try:
        with without_log():
            config, tensors = exported_model(run, ExportOptions(like=like.location)).model
    except (Mismatch, Unsupported):  # it is another model, and the rows say how
        return run
    carried_over = {} if mtp_tensors(config, run.tensors["model"]) else mtp_tensors(config, tensors)
    return run.with_weights({name: tensor for name, tensor in tensors.items() if name not in carried_over})


def _common_parts(a: Checkpoint, b: Checkpoint) -> list[str]:
    one_sided = sorted(set(a.parts) ^ set(b.parts))
    if one_sided:
        log.warning("Not compared, since only one of the two has them: %s.", format_list(one_sided))
    return [part for part in a.parts if part in b.parts]


def _compare_part(a: Checkpoint, b: Checkpoint, part: str, pattern: str, tolerance: float) -> Iterator[_Row]:
    from layerzero_ckpt.tensors import statistics

    in_a = {name: a.lazy_tensor(name, part) for name in a.names(part)}
    in_b = {name: b.lazy_tensor(name, part) for name in b.names(part)}
    in_b.update(_missing_aliases(in_a, in_b))
    in_a.update(_missing_aliases(in_b, in_a))
    for name in sorted(in_a.keys() | in_b.keys(), key=natural_sort_key):
        if not matches(name, pattern):
            continue
        one = in_a.get(name)
        other = in_b.get(name)
        if one is None or other is None:
            yield _Row(name, part, None, equal=False, note="only in B" if one is None else "only in A")
        elif one.shape != other.shape:
            yield _Row(name, part, None, equal=False, note=f"shape {list(one.shape)} against {list(other.shape)}")
        else:
            difference = statistics.largest_difference(f"{name} ({part})", one, other)
            note = "" if one.dtype == other.dtype else f"{one.dtype} against {other.dtype}"
            yield _Row(name, part, difference, equal=difference <= tolerance, note=note)


def _missing_aliases(own: dict[str, LazyTensor], other: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Return `other`'s tensors under the second name that `own` has for them, where `other` has only the first."""
    counterparts = {tensor: other[name] for name, tensor in own.items() if name in other}
    return {name: counterparts[tensor] for name, tensor in own.items() if name not in other and tensor in counterparts}


def _say_differences(rows: list[_Row]) -> None:
    table = []
    for row in rows:
        if row.max_abs_diff or row.note:
            difference = "" if row.max_abs_diff is None else f"{row.max_abs_diff:.6g}"
            table.append((row.name, row.part, difference, row.note))
    if table:
        say_table(("name", "part", "largest difference", ""), table)
