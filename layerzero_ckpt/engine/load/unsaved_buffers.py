"""The check that a model has computed its non-persistent buffers, which `to_empty()` leaves undefined."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch

from layerzero_ckpt.engine.load.options import LoadOptions, matches_any
from layerzero_ckpt.engine.load.report import LoadReport
from layerzero_ckpt.errors import treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.models.wrapper_names import bare_name
from layerzero_ckpt.state.local_tensor import LocalModelState
from layerzero_ckpt.state.unsaved_buffers import BufferRecord, from_stored_form, is_readable
from layerzero_ckpt.tensors.memory import why_unwritable


def recorded_buffers(checkpoint: Checkpoint, own_rank: int | None) -> dict[str, BufferRecord]:
    """Read what a save has kept of the non-persistent buffers.

    Args:
        checkpoint: The save.
        own_rank: This rank, on the layout of the save. With None, only those are given that do not depend on the rank.
    """
    samples = checkpoint.caveats.unsaved_buffers
    if samples:  # they are rank 0's
        if own_rank:
            return {}
        return {name: BufferRecord.of_sample(sample) for name, sample in samples.items()}
    records = _records_of_rank(checkpoint, own_rank or 0)
    layout = checkpoint.metadata.layout
    if own_rank is None and records and layout and layout.world_size > 1:
        for name, other in _records_of_rank(checkpoint, 1).items():
            if name in records and (other.shape != records[name].shape or other.differs_from(records[name])):
                del records[name]
    return records


def plan_unsaved_buffers(
    model: LocalModelState, expected: Mapping[str, BufferRecord], options: LoadOptions, report: LoadReport
) -> list[Callable[[], object]]:
    """Report each buffer that has other values than it should.

    Returns:
        The steps that set those which the run itself changes, and those which are still all zero.
    """
    by_bare_name = {bare_name(name): record for name, record in expected.items()}
    heading = (
        "non-persistent buffers with other values than they should have (after to_empty(), compute them before the "
        f"load; to keep the job's: {options.flags.allow_change})"
    )
    steps: list[Callable[[], object]] = []
    in_state_dicts: set[str] = set()
    for custom in model.custom_modules:
        in_state_dicts.update(custom.prefix + key for key in custom.entries)
    for name, buffer in model.unsaved_buffers.items():
        record = expected.get(name) or by_bare_name.get(bare_name(name))
        if name in in_state_dicts or matches_any(name, options.allow_change):
            continue
        if buffer.is_meta:
            report.problem(heading, name)
        if record is None or not is_readable(buffer) or tuple(buffer.shape) != record.shape:
            continue  # one of another shape is a cache
        is_counter = record.varies and record.step == 1
        if not is_counter and not record.differs_from(BufferRecord.of(buffer, record.step)):
            continue
        if record.step == 1 and (is_counter or not buffer.any()) and not why_unwritable(buffer):
            steps.append(functools.partial(_fill, buffer, record))
        elif not record.varies:
            report.problem(heading, name)
    return steps


def _records_of_rank(checkpoint: Checkpoint, rank: int) -> dict[str, BufferRecord]:
    stored = checkpoint.training_state("unsaved_buffers", rank=rank).unsaved_buffers
    with treat_as_corrupt(checkpoint.location):
        return from_stored_form(stored or {})


def _fill(buffer: torch.Tensor, record: BufferRecord) -> None:
    with torch.inference_mode():  # the only mode in which any tensor can be written
        buffer.detach().copy_(record.values.view(record.shape))
