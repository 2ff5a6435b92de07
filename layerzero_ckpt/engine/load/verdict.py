"""Rank 0's check of a planned load. It ends in one error with all that does not fit, or else in the warnings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from layerzero_ckpt.engine.load.options import LoadOptions
from layerzero_ckpt.engine.load.report import LoadReport
from layerzero_ckpt.formats.checkpoint import WEIGHT_PARTS, Checkpoint
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.wrapper_names import is_adapter
from layerzero_ckpt.sharding.assignment import LocalPlan, assign
from layerzero_ckpt.sharding.index import MODEL


class RankFindings(NamedTuple):
    """What a rank tells rank 0 once it has planned its reads."""

    report: LoadReport
    local_plan: LocalPlan  # its shards of the model; the aliases are all stored names that have a place in them


def require_fit(by_rank: Sequence[RankFindings], main: Checkpoint, options: LoadOptions, *, same_layout: bool) -> None:
    """Raise `Mismatch` unless the job's shards form whole tensors that fit the checkpoint and take all of it."""
    job, _ = assign([findings.local_plan for findings in by_rank], disks=[0] * len(by_rank))
    report = LoadReport.merged(findings.report for findings in by_rank)
    placed = {*job.tensors.get(MODEL, ()), *job.aliases, *job.extra_state}
    _report_unexpected(main, placed, options, report)
    _report_untrained(main, job.aliases, options, report)
    if report.has_parameters and not report.matched_parameters:
        in_model = format_list(job.tensors[MODEL], 3)
        in_checkpoint = format_list(main.tensors[MODEL], 3)
        report.problem(
            "no parameter of the model is in it, so nothing would be loaded",
            f"the model has {in_model}; the checkpoint has {in_checkpoint}",
        )
    report.conclude(f"{main.location} does not fit this job. Nothing was changed.")
    if not same_layout or not placed.issuperset(main.ties):
        main.drifted_ties()  # for its warnings


def _report_unexpected(main: Checkpoint, placed: set[str], options: LoadOptions, report: LoadReport) -> None:
    weights = main.tensors[MODEL]
    placed_tensors = {id(weights[name]) for name in weights.keys() & placed}
    stored_names = list(weights)
    if options.strict_extra_state:
        stored_names += main.extra_state_names
    for name in stored_names:
        is_copy = name in main.ties or id(weights.get(name)) in placed_tensors
        if name in placed or is_copy or options.excuses(name):
            continue
        if options.allow_unexpected and not is_adapter(name):
            report.warning("These stored tensors have no place in the model, and are left out", name)
        else:
            remedy = f"to leave them out: {options.flags.allow_missing}"
            report.problem(f"in the checkpoint, but not in the model ({remedy})", name)


def _report_untrained(main: Checkpoint, aliases: Mapping[str, str], options: LoadOptions, report: LoadReport) -> None:
    """Report stored optimizer state of parameters that no rank trains, such as a group that was added in mid-run."""
    if report.trained is None:
        return
    # Packed experts are put together anew for each of their names.
    trained = report.trained | {alias for alias, name in aliases.items() if name in report.trained}
    for part, tensors in main.tensors.items():
        if part in WEIGHT_PARTS:
            continue
        taken = {id(tensors[name]) for name in tensors.keys() & trained}
        for name, stored in tensors.items():
            if id(stored) not in taken and name not in main.ties:
                report.leave_out(name, options)
