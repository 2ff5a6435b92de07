"""The hooks around the start of a job. Whatever would fail at the first save fails here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from layerzero_ckpt.adapters import megatron as adapter
from layerzero_ckpt.errors import Mismatch, Unsupported
from layerzero_ckpt.formats.hf.forecast import export_obstacle
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.megatron import (
    data_loaders,
    layerzero,
    local_saves,
    loop_state,
    parallelism,
    refusals,
    restarts,
    versions,
)
from layerzero_ckpt.megatron.flags import retention_policies
from layerzero_ckpt.megatron.hooks import overriding
from layerzero_ckpt.megatron.job import Job, current_job, existing_job
from layerzero_ckpt.megatron.objects import TrainingObjects
from layerzero_ckpt.megatron.save import recorded_arguments
from layerzero_ckpt.messages import log
from layerzero_ckpt.runtime import rng
from layerzero_ckpt.save.snapshot import take_snapshot
from layerzero_ckpt.serialization.values import plain_args
from layerzero_ckpt.sharding.assignment import LocalPlan, assign
from layerzero_ckpt.sharding.index import MODEL, TensorIndex


def around_get_model(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """The hook for `get_model`: looks at each chunk before any wrapper has flattened it."""
    job = existing_job()
    # An unbroken run built its reference model before the save, so that must not draw from the restored streams.
    is_second_model = job is not None and not job.in_setup and job.streams_if_just_resumed() is not None
    streams = loop_state.capture_streams()[0] if is_second_model else None
    if arguments:
        arguments = (_watched_provider(job, arguments[0]), *arguments[1:])
    else:
        named["model_provider_func"] = _watched_provider(job, named["model_provider_func"])
    chunks = original(*arguments, **named)
    if streams:
        loop_state.restore_streams(streams)
    return chunks


def _watched_provider(job: Job | None, provider: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(provider)
    def provide(*arguments: Any, **named: Any) -> Any:
        while_building = overriding(job, building_model=True) if job else nullcontext()
        with while_building:
            chunk = provider(*arguments, **named)
        if parallelism.position().cuts_tensors:
            adapter.note_regions(chunk)
        return chunk

    return provide


def around_setup(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """The hook for `setup_model_and_optimizer`: checks the job before and after, and ends a deferred resume."""
    job = current_job()
    if job.in_setup:  # someone has wrapped us, and we them
        return original(*arguments, **named)
    with job.finder.reading():  # a deferred resume reads what an earlier call has found
        return _set_up(job, functools.partial(original, *arguments, **named))


def _set_up(job: Job, original: Callable[[], Any]) -> Any:
    flags = versions.checkpoint_flags()
    job.run_flags = flags
    _check_start(job, flags)
    job.in_setup = True
    try:
        result = original()
    finally:
        deferred_load = job.deferred_load
        job.deferred_load = None
        job.in_setup = False

    objects = TrainingObjects.of(*result[:3])
    job.note_trained_model(objects.chunks)
    local_saves.add_to_programs_loops(flags)
    if flags.save or deferred_load:
        _check_save_plan(job, objects, will_save=bool(flags.save))
    if deferred_load:
        from megatron.training.global_vars import get_timers

        timers = get_timers()
        timers("load-checkpoint", log_level=0).start()
        deferred_load(objects)
        timers("load-checkpoint").stop()
        timers.log(["load-checkpoint"])
    return result


def around_data_iterators(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """The hook for `build_train_valid_test_data_iterators`.

    Starting a DataLoader draws from the CPU's generator, which an unbroken run does not do at this point.
    """
    result = original(*arguments, **named)
    job = existing_job()
    streams = job.streams_if_just_resumed() if job else None
    if job and streams:
        rng.restore_host(streams)
        data_loaders.keep_streams_as_loaders_start(job)
    return result


def _check_start(job: Job, flags: versions.CheckpointFlags) -> None:
    refusals.refuse_at_start(versions.get_args(), flags)
    if flags.save:
        job.saver(flags.save, retention_policies(flags), flags).prepare()
    may_load = flags.load or flags.pretrained_checkpoint or layerzero.is_enabled()  # which has its ckpt_load_path
    if not may_load and job.coordinator.is_root:
        restarts.warn_of_lost_progress(flags.save, None)


def _check_save_plan(job: Job, objects: TrainingObjects, *, will_save: bool) -> None:
    """All of a save's planning, and none of its writing."""
    arguments: dict[str, object] = {}

    def plan() -> LocalPlan:
        local_model = job.local_state(objects)
        arguments.update(recorded_arguments(objects.chunks, local_model))
        snapshot = take_snapshot(local_model, objects.optimizer, StoredState())
        return snapshot.schema.local_plan()

    def check(plans: list[LocalPlan]) -> None:
        index, _ = assign(plans, disks=[0] * len(plans))
        if will_save:
            _warn_unless_exportable(index, arguments)

    job.number_layers(objects.chunks)
    try:
        job.coordinator.all_reduce(plan, check)
    except Mismatch as error:
        if not layerzero.is_enabled():
            raise
        raise Unsupported(
            "LayerZero has cut these tensors across tensor- or expert-parallel ranks, which loses part of each.",
            problems=error.problems,
            remedy="Use --transformer-impl local or TP 1, and EP 1.",
        ) from error


def _warn_unless_exportable(index: TensorIndex, arguments: dict[str, object]) -> None:
    weights = index.tensors.get(MODEL, {})
    shapes = {name: weight.locations.sharding.shape for name, weight in weights.items() if name not in index.ties}
    shapes.update((alias, shapes[name]) for alias, name in index.aliases.items() if name in shapes)
    obstacle = export_obstacle(shapes, *plain_args(arguments))
    if obstacle:
        log.warning(
            "This job's checkpoints will resume, but `layerzero-ckpt convert --to hf` will stop at them: %s",
            " ".join(obstacle.lines),
        )
