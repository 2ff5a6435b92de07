"""The hooks around the start of a job. Whatever would fail at the first save fails here."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence, Sized
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader

from layerzero_ckpt.engine.save.snapshot import SnapshotBuilder, ignored_by_wrapper
from layerzero_ckpt.errors import Mismatch, Unsupported
from layerzero_ckpt.formats.hf.forecast import export_obstacle
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import (
    layerzero,
    left_out,
    loop_state,
    loops,
    mindspeed_mm,
    parallelism,
    refusals,
    resolver,
    restarts,
    versions,
)
from layerzero_ckpt.megatron.job import Job, current_job, existing_job
from layerzero_ckpt.megatron.objects import TrainingObjects
from layerzero_ckpt.megatron.save import recorded_arguments
from layerzero_ckpt.megatron.start import own_roots
from layerzero_ckpt.messages import log
from layerzero_ckpt.run import pins
from layerzero_ckpt.serialization.values import plain_args
from layerzero_ckpt.sharding.assignment import LocalPlan, assign
from layerzero_ckpt.sharding.index import MODEL, TensorIndex
from layerzero_ckpt.state import rng, unsaved_buffers
from layerzero_ckpt.state.rank_state import RankState
from layerzero_ckpt.trainers import overriding


def around_get_model(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Wrap Megatron's `get_model`, and inspect each chunk before any wrapper has flattened it."""
    job = existing_job()
    # An unbroken run built its reference model before the save, so that must not draw from the restored RNG state.
    is_second_model = job is not None and not job.in_setup and job.rng_if_just_resumed() is not None
    rng_state = loop_state.capture_rng()[0] if is_second_model else None
    if arguments:
        arguments = (_watched_provider(job, arguments[0]), *arguments[1:])
    else:
        named["model_provider_func"] = _watched_provider(job, named["model_provider_func"])
    chunks = original(*arguments, **named)
    if rng_state:
        loop_state.restore_rng(rng_state)
    if mindspeed_mm.builds_on_meta_device():
        _zero_new_adapters(chunks)
    return chunks


@torch.no_grad()
def _zero_new_adapters(chunks: Sequence[torch.nn.Module]) -> None:
    """Undo the random start that MindSpeed-MM gives `lora_B` like any layer, so that the model starts as its base."""
    for chunk in chunks:
        for name, param in chunk.named_parameters():
            if "lora_B" in name.split("."):
                param.zero_()


def _watched_provider(job: Job | None, provider: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(provider)
    def provide(*arguments: Any, **named: Any) -> Any:
        while_building = overriding(job, building_model=True) if job else nullcontext()
        with while_building:
            chunk = provider(*arguments, **named)
        if parallelism.position().cuts_tensors:
            resolver.note_regions(chunk)
        return chunk

    return provide


def around_setup(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Wrap `setup_model_and_optimizer`: check the job before and after it, and run a deferred resume."""
    job = current_job()
    if job.in_setup:  # another patch has wrapped this hook, which now runs twice
        return original(*arguments, **named)
    with job.finder.reading():  # a deferred resume reads what an earlier call has found
        _check_start(job, versions.checkpoint_flags())
        with restarts.resuming_if_requeued(job):
            return _set_up(job, functools.partial(original, *arguments, **named))


def _set_up(job: Job, original: Callable[[], Any]) -> Any:
    flags = versions.checkpoint_flags()
    job.run_flags = flags
    job.in_setup = True
    try:
        result = original()
    finally:
        deferred_load = job.deferred_load
        job.deferred_load = None
        job.in_setup = False

    objects = TrainingObjects.of(*result[:3])
    job.note_trained_model(objects.chunks)
    loops.complete_loops(flags)
    if flags.save or deferred_load:
        _check_save_plan(job, objects, will_save=bool(flags.save))
    if deferred_load:
        from megatron.training.global_vars import get_timers

        timers = get_timers()
        timers("load-checkpoint", log_level=0).start()
        deferred_load(objects)
        timers("load-checkpoint").stop()
        timers.log(["load-checkpoint"])
    if flags.save:
        restarts.note_start_without_checkpoint(job, flags)
        restarts.require_no_lost_progress(job, flags)
        _note_first_values(job, objects, flags)
    return result


def around_data_iterators(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Wrap `build_train_valid_test_data_iterators`, and put a resumed job's RNG state back afterwards.

    Starting a DataLoader draws from the CPU's generator, which an unbroken run does not do at this point.
    """
    result = original(*arguments, **named)
    job = existing_job()
    rng_state = job.rng_if_just_resumed() if job else None
    if job and rng_state:
        rng.restore_host(rng_state)
        _keep_rng_as_loaders_start(job)
    return result


def _check_start(job: Job, flags: versions.CheckpointFlags) -> None:
    refusals.refuse_at_start(versions.get_args(), flags)
    for root, run in zip(own_roots(flags), job.own_runs(flags)):
        run.probe()
        run.lineage.note_look(job.finder.seen_in(locate(root)))


def _note_first_values(job: Job, objects: TrainingObjects, flags: versions.CheckpointFlags) -> None:
    """Fingerprint the tensors that saves leave out, right after the loads, and pin the base that has them."""
    base = left_out.base_to_rely_on(job.base, flags)

    def note() -> bool:
        unsaved_buffers.observe(objects.chunks)
        local_model = job.local_state(objects)
        names = left_out.tensors_to_leave_out(local_model, base, job.frozen_in_saves)
        for run in job.own_runs(flags):
            run.saver.frozen.note_values([tensor for tensor in local_model.tensors if tensor.name in names])
        return bool(ignored_by_wrapper(local_model))

    def pin(ignores_any: list[bool]) -> None:
        assert flags.save
        if base:
            pins.pin(locate(base.place), locate(flags.save))
        if job.start.origin and job.start.ref and any(ignores_any) and not job.start.is_own:
            pins.pin(job.start.ref.location, locate(flags.save), for_good=True)

    job.coordinator.all_reduce(note, pin)


def _check_save_plan(job: Job, objects: TrainingObjects, *, will_save: bool) -> None:
    """Plan a save without writing anything, so that a job which cannot be saved fails at its start."""
    arguments: dict[str, object]

    def check(plans: list[LocalPlan]) -> None:
        index, _ = assign(plans, disks=[0] * len(plans))
        if will_save:
            _warn_unless_exportable(index, arguments)

    job.number_layers(objects.chunks)
    try:
        with job.coordinator.sharing_errors():
            local_model = job.local_state(objects)
            arguments = recorded_arguments(objects.chunks, local_model)
            state = RankState(model=local_model, optimizer=objects.optimizer, frozen=ignored_by_wrapper(local_model))
            plan = SnapshotBuilder(state, must_save=set()).finish().schema.local_plan()
        job.coordinator.all_reduce(lambda: plan, check)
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


def _keep_rng_as_loaders_start(job: Job) -> None:
    """Keep a DataLoader that starts within an epoch from changing the RNG state, until the resumed run has stepped.

    Starting a DataLoader draws a seed from the CPU's generator, which an unbroken run does only as an epoch begins. A
    cyclic loader starts within the first step, after a resume has restored the generator.
    """
    loader_class: Any = DataLoader
    original = loader_class.__iter__
    job_if_alive = weakref.ref(job)  # a restart within the process must free the old job's copy of the model

    @functools.wraps(original)
    def start(loader: DataLoader[Any]) -> Any:
        live_job = job_if_alive()
        if live_job is None or live_job.rng_if_just_resumed() is None:
            if loader_class.__iter__ is start:
                loader_class.__iter__ = original
            return original(loader)
        if _begins_epoch(loader):
            return original(loader)
        with torch.random.fork_rng(devices=[]):
            return original(loader)

    loader_class.__iter__ = start


def _begins_epoch(loader: DataLoader[Any]) -> bool:
    """Return whether a loader is at an epoch's start. MindSpeed's samplers drop the last, incomplete batch."""
    if not isinstance(loader.dataset, Sized):
        return False
    args = versions.get_args()
    samples_at_once: int = args.micro_batch_size * args.data_parallel_size
    epoch = len(loader.dataset) // samples_at_once * samples_at_once
    consumed: int = versions.progress().consumed_train_samples
    return epoch > 0 and consumed % epoch == 0
