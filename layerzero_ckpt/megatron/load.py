"""The hooks for `load_checkpoint`: whether a load is the run's resume, who reads each checkpoint, and when."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from layerzero_ckpt.errors import Mismatch, Unsupported
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import (
    hooks,
    layerzero,
    load_choice,
    load_proof,
    load_watch,
    refusals,
    restarts,
    stock,
    versions,
)
from layerzero_ckpt.megatron.flags import STEP_FLAG, local_tier_of
from layerzero_ckpt.megatron.job import Job, current_job
from layerzero_ckpt.megatron.load_by_name import load_by_name, load_weights_by_name
from layerzero_ckpt.megatron.objects import Progress, Scheduler, TrainingObjects
from layerzero_ckpt.megatron.request import LoadRequest, Provides
from layerzero_ckpt.megatron.stock import Loader, MegatronReads
from layerzero_ckpt.megatron.versions import Call
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.megatron.arguments import SAMPLE_COUNTERS
from layerzero_ckpt.state import rng
from layerzero_ckpt.state.plain import Models
from optim_state.modes import modes_for
from optim_state.protocols import OptimizerLike


def in_place_of_layerzero_load(
    displaced: Callable[..., Any],
    models: Models,
    ckpt_dir: str,
    optimizer: OptimizerLike | None = None,
    opt_param_scheduler: Scheduler | None = None,
) -> tuple[int, float]:
    """Load one checkpoint, as the hook for MindSpeed's `load_layerzero_checkpoint`. All ranks call it.

    Args:
        displaced: MindSpeed's function.
        models: This rank's model chunks.
        ckpt_dir: One iteration's folder, or a root.
        optimizer: The job's optimizer, or None.
        opt_param_scheduler: The job's scheduler, or None.

    Returns:
        The iteration and the FLOP count.

    Raises:
        Mismatch: The folder holds no checkpoint, or one that does not fit the job.
        CorruptCheckpoint: A file is missing or damaged.
    """
    job = current_job()
    job.settle()
    flags = versions.checkpoint_flags()
    call = {"restore_training_state": True}
    objects = TrainingObjects.of(models, optimizer, opt_param_scheduler)
    is_resume = _is_resume(job, call, objects)
    if job.is_requeued and job.in_setup:  # ckpt_load_path was for the first start, and the resume is deferred
        return Progress()
    if is_resume:
        job.deferred_load = None
    else:
        step = None if job.run_flags else flags.ckpt_step  # after set-up, --ckpt-step was the resume's
        flags = dataclasses.replace(flags, load_rng=False, ckpt_step=step)
    with job.finder.reading():
        ref = job.finder.find(locate(ckpt_dir), flags.ckpt_step, STEP_FLAG, local_tier_of(flags))
        if ref is None:
            raise Mismatch(
                f"{locate(ckpt_dir)} holds no checkpoint.",
                remedy="Correct ckpt_load_path, or remove it to start a new run.",
            )
        if is_resume and job.finetune_is_implied:  # that was meant for the pretrained checkpoint, not for this one
            versions.get_args().finetune = False
            flags = dataclasses.replace(flags, finetune=False)
        request = LoadRequest(ref, flags, call, is_resume)
        _check_resume(job, [request])
        return _load_with_our_reader(job, request, objects)


def around_load(
    original: Loader,
    ddp_model: Models,
    optimizer: OptimizerLike | None,
    opt_param_scheduler: Scheduler | None,
    *arguments: Any,
    **named: Any,
) -> tuple[int, float]:
    """Stand in for Megatron's `load_checkpoint`."""
    if stock.is_delegating():  # another patch has wrapped this hook, which now runs twice
        return original(ddp_model, optimizer, opt_param_scheduler, *arguments, **named)
    job = current_job()
    job.settle()
    refusals.refuse_flags()
    call = versions.named_arguments(hooks.unpatched("load_checkpoint"), 3, arguments, named)
    with job.finder.reading():
        return _load(job, original, call, TrainingObjects.of(ddp_model, optimizer, opt_param_scheduler))


def _load(job: Job, original: Loader, call: Call, objects: TrainingObjects) -> Progress:
    is_resume = _is_resume(job, call, objects)
    if is_resume and job.in_setup and layerzero.is_enabled() and objects.optimizer is None:
        return _load_before_layerzero_wraps(job, original, call, objects)

    is_first_of_others = job.reference is None and job.last_saved_iteration is None
    is_reference = not is_resume and is_first_of_others and job.is_another_model(objects.chunks)
    requests = load_choice.plan_loads(job, call, is_resume=is_resume, is_reference=is_reference)
    _check_resume(job, requests)
    progress = Progress()
    for request in requests:
        progress = _load_now(job, original, request, objects)
    if is_resume:
        job.base = load_choice.base_given_by(requests)
    return progress


def in_place_of_teacher_load(displaced: Callable[..., Any], manager: Any, checkpoint_path: str) -> None:
    """Load the teacher of --qad-teacher-load. MindSpeed would read only Megatron's files, and accept gaps."""
    job = current_job()
    job.settle()
    ref = load_choice.require(job.coordinator, checkpoint_path, "--qad-teacher-load")
    request = LoadRequest.for_weights(ref, strict=False)
    _load_now(job, hooks.unpatched("load_checkpoint"), request, TrainingObjects.of(manager.teacher_model))


def _is_resume(job: Job, call: Call, objects: TrainingObjects) -> bool:
    """Return whether this load resumes the run, as opposed to filling a reference model or a teacher."""
    if job.building_model or not versions.restores_training_state(call):
        return False
    if objects.optimizer is not None or objects.scheduler is not None:
        return job.in_setup or not job.is_another_model(objects.chunks)
    if not job.in_setup or job.run_flags is None:
        return False
    # Set-up has no optimizer yet under LayerZero, and none at all under --skip-train.
    return layerzero.is_enabled() or versions.checkpoint_flags(call).load == job.run_flags.load


def _load_now(job: Job, original: Loader, request: LoadRequest, objects: TrainingObjects) -> Progress:
    share = stock.megatron_reads(job, request, objects.chunks)
    if share is MegatronReads.NOTHING:
        return _load_with_our_reader(job, request, objects)
    return _load_with_megatron(job, original, request, objects, share)


def _load_with_our_reader(job: Job, request: LoadRequest, objects: TrainingObjects) -> Progress:
    progress = load_by_name(job, request, objects)
    if request.is_resume:
        job.note_start(request, progress.iteration)
    return progress


def _load_before_layerzero_wraps(job: Job, original: Loader, call: Call, objects: TrainingObjects) -> Progress:
    """Load what can be loaded before MindSpeed wraps the model and makes the optimizer, and defer the resume."""
    resume_path = None if job.is_requeued else layerzero.resume_path()
    if resume_path and job.coordinator.is_rank_0:
        config = layerzero.config_path()
        log.info("ckpt_load_path in %s wins over --load: resuming from %s.", config, locate(resume_path))
    requests = load_choice.plan_loads(job, call, is_resume=True, optional=bool(resume_path))
    if not resume_path:
        _check_resume(job, requests)

    progress = Progress()
    for request in requests:
        share = stock.megatron_reads(job, request, objects.chunks, too_early=True)
        if share is not MegatronReads.NOTHING:
            progress = _load_with_megatron(job, original, request, objects, share)
        elif request.provides is Provides.BASE:
            progress = load_by_name(job, request, objects)
        else:
            job.deferred_load = None
            if not resume_path:
                job.deferred_load = functools.partial(_load_with_our_reader, job, request)
            progress = Progress()
    if resume_path:  # --load has only supplied ignored modules, as under MindSpeed alone
        versions.set_progress(0, 0, dict.fromkeys(SAMPLE_COUNTERS, 0))
        job.resumed_rng = None
    return progress


def _load_with_megatron(
    job: Job, original: Loader, request: LoadRequest, objects: TrainingObjects, share: MegatronReads
) -> Progress:
    if share is MegatronReads.TRAINING_STATE:
        load_weights_by_name(job, request, objects.chunks)
        progress = stock.load(original, request, objects)
        _update_masters(request, objects, were_marked=False)
    else:
        progress, outcome = load_watch.watch(objects.chunks, lambda: stock.load(original, request, objects))
        _update_masters(request, objects, were_marked=any(tensor.trainable for tensor in outcome.unfilled))
        try:
            load_proof.require_all_filled(job.coordinator, request, outcome)
        except Mismatch as gaps:
            # The tensors may be there under another wrapper's spelling, which only our own reader resolves.
            with contextlib.suppress(Mismatch, Unsupported):
                return _load_with_our_reader(job, request, objects)
            raise gaps from None
    if request.is_resume:
        job.note_start(request, progress.iteration)
        if progress.iteration and request.flags.load_rng:
            job.note_resumed_rng(rng.capture_host())
    return progress


def _update_masters(request: LoadRequest, objects: TrainingObjects, *, were_marked: bool) -> None:
    """Update the master weights after Megatron's loader has loaded weights without the optimizer."""
    if request.wants_optimizer:
        return
    args = versions.get_args()
    optimizer: Any = objects.optimizer
    if were_marked and optimizer is not None and (args.fp16 or args.bf16):
        optimizer.reload_model_params()  # Megatron copied them while they still bore our marks
    for mode in modes_for(optimizer):
        mode.after_foreign_load()


def _check_resume(job: Job, requests: Sequence[LoadRequest]) -> None:
    if requests and requests[-1].is_resume and job.in_setup:
        restarts.require_no_lost_optimizer(job, requests[-1])
        if not requests[-1].is_fresh and not getattr(versions.get_args(), "skip_train", False):
            tier_flags = "--non-persistent-ckpt-type local --non-persistent-local-ckpt-dir FOLDER"
            job.finder.require_no_lost_local_save(requests[-1].ref, STEP_FLAG, tier_flags)
