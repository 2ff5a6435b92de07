"""`save_checkpoint`: from Megatron's call to a `SaveRequest`, with the hooks that Megatron's own save calls."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from layerzero_ckpt.engine.save.saver import SaveMode
from layerzero_ckpt.errors import Unsupported, UsageError
from layerzero_ckpt.formats.metadata import CheckpointMetadata
from layerzero_ckpt.formats.training_state import CHECKPOINT_VERSION, StoredState, TrainingState
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import (
    hooks,
    left_out,
    loop_state,
    mg2hf,
    mindspeed_llm,
    parallelism,
    refusals,
    stock,
    versions,
)
from layerzero_ckpt.megatron.job import Job, LocalOnlySave, SaveInFlight, current_job, existing_job
from layerzero_ckpt.megatron.model_files import files_to_save
from layerzero_ckpt.megatron.model_settings import recorded_settings
from layerzero_ckpt.megatron.objects import Scheduler, TrainingObjects
from layerzero_ckpt.megatron.versions import Call, CheckpointFlags
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.megatron import vocabulary
from layerzero_ckpt.run.run import Run, SaveRequest
from layerzero_ckpt.serialization.values import encode, plain_args
from layerzero_ckpt.state import unsaved_buffers
from layerzero_ckpt.state.local_tensor import LocalModelState
from layerzero_ckpt.state.plain import Models
from layerzero_ckpt.state.rank_state import RankState
from layerzero_ckpt.tensors import devices
from optim_state.protocols import OptimizerLike


def save_checkpoint(
    iteration: int,
    model: Models,
    optimizer: OptimizerLike | None,
    opt_param_scheduler: Scheduler | None,
    num_floating_point_operations_so_far: float | None = None,
    *arguments: Any,
    **named: Any,
) -> None:
    """Save the job into --save. All ranks call it. The save is durable on return, unless it is in the background.

    It is with --async-save, and always for the local tier.

    Args:
        iteration: The number of steps taken.
        model: This rank's model chunks.
        optimizer: The job's optimizer, or None.
        opt_param_scheduler: The job's scheduler, or None.
        num_floating_point_operations_so_far: Megatron's FLOP count, which a resume gives back.
        *arguments: The further arguments of the installed Megatron's `save_checkpoint`.
        **named: The same, by name.

    Raises:
        Unsupported: A flag, a tensor or an optimizer that cannot be saved whole.
        UsageError: The job has no --save.
        StorageError: A write failed, in this save or in the background save before it.
    """
    job = current_job()
    call = versions.named_arguments(hooks.unpatched("save_checkpoint"), 5, arguments, named)
    flags = versions.checkpoint_flags(call)
    objects = TrainingObjects.of(model, optimizer, opt_param_scheduler)
    is_release = bool(call.get("release"))
    is_local = bool(call.get("non_persistent_ckpt") and flags.local_folder and not is_release)
    job.local_only_save = None
    if is_local:
        if iteration == getattr(versions.get_args(), "train_iters", None):
            return  # Megatron's last save comes next. A run that resumed from here would have no step left to make it.
        given = (iteration, model, optimizer, opt_param_scheduler, num_floating_point_operations_so_far)
        durably = functools.partial(save_checkpoint, *given, **{**call, "non_persistent_ckpt": False})
        job.local_only_save = LocalOnlySave(versions.progress().consumed_train_samples, durably)
        if job.is_held_up_by_root():
            if job.coordinator.is_rank_0:
                log.info("Iteration %d gets no local save: the last save into the root is still running.", iteration)
            return
    job.finish_save()
    refusals.refuse_flags()
    if call.get("adapter_key_filter"):
        raise Unsupported("save_checkpoint's adapter_key_filter is not supported: every parameter is saved.")
    run = _choose_run(job, flags, call)

    metrics = versions.notify("on_save_checkpoint_start", flags.async_save)
    versions.notify("ft_integration.on_checkpointing_start")
    data_iterator = call.get("train_data_iterator")
    dataloader_folder = getattr(versions.get_args(), "dataloader_save", None)
    versions.notify("maybe_save_dataloader_state", data_iterator, iteration, dataloader_folder)

    def on_durable() -> None:
        if job.coordinator.rank == job.coordinator.size - 1:  # the rank that Megatron logs metrics on
            versions.notify("on_save_checkpoint_success", metrics, flags.async_save)
        if call.get("on_saved"):
            call["on_saved"]()

    metadata = CheckpointMetadata(
        layout=job.layout(),
        samples=versions.progress().consumed_train_samples,
        origin=job.start.origin,
        reference=job.reference or job.start.reference or "",
    )
    mode = _save_mode(flags, is_local=is_local, is_release=is_release)
    with run.turn():
        job.number_layers(objects.chunks)
        base = left_out.base_to_rely_on(job.base, flags)
        if base and not run.can_rely_on(locate(base.place), iteration):
            base = None
        with job.coordinator.sharing_errors():
            devices.synchronize(devices.current())  # counters are read here, ahead of the large tensors
            local_model = job.local_state(objects)
            training_state = StoredState.of(_training_state(iteration, objects, local_model, flags)).with_fields(
                flops=encode(num_floating_point_operations_so_far, "the FLOP count"),
                rerun_state=loop_state.capture_rerun(data_iterator),
            )
            state = RankState(
                model=local_model,
                optimizer=optimizer,
                training_state=training_state,
                save_optimizer=flags.save_optim,
                frozen=left_out.tensors_to_leave_out(local_model, base, job.frozen_in_saves),
            )
        request = SaveRequest(iteration, metadata, mode, is_release, is_local, locate(base.place) if base else None)
        if mode is SaveMode.BLOCKING:
            run.save(state, request)
        else:
            job.in_flight = SaveInFlight(run.start_save(state, request), on_durable, is_local, time.monotonic())
    if mode is SaveMode.BLOCKING:
        on_durable()
    elif job.has_left_loop:
        settle(job)
    job.last_saved_iteration = iteration
    versions.notify("ft_integration.on_checkpointing_end", is_async_finalization=False)


def in_place_of_save(displaced: Callable[..., Any], *arguments: Any, **named: Any) -> None:
    """Save the job, as the hook for Megatron's and LayerZero's `save_checkpoint`."""
    if stock.is_delegating():  # another patch has wrapped this hook, which now runs twice
        displaced(*arguments, **named)
        return
    save_checkpoint(*arguments, **named)
    if mg2hf.is_enabled():
        current_job().stock_save = functools.partial(displaced, *arguments, **named)


def around_finalize(original: Callable[..., Any], blocking: bool = False, *arguments: Any, **named: Any) -> Any:
    """Wrap `maybe_finalize_async_save`, which Megatron calls at each step and at the end."""
    job = existing_job()
    if job and blocking:
        if named.get("terminate"):
            _save_durably_before_exit(job)
        settle(job)
    elif job:
        job.finish_save_if_done()
    return original(blocking, *arguments, **named)


def settle(job: Job) -> None:
    """Wait for the job's last save, and raise its error."""
    job.settle()
    mindspeed_llm.restrict_permissions()


def _save_durably_before_exit(job: Job) -> None:
    """Save into the root if the last step had only a local save, since the job is about to lose its nodes.

    Megatron makes no save for --exit-interval in a step that has had a local one.
    """
    last = job.local_only_save
    if last and last.samples == versions.progress().consumed_train_samples:
        last.save_durably()


def _save_mode(flags: CheckpointFlags, *, is_local: bool, is_release: bool) -> SaveMode:
    if is_release or not (flags.async_save or is_local):
        return SaveMode.BLOCKING
    return SaveMode.in_background(overlap=getattr(versions.get_args(), "layerzero_overlap_copy", False))


def _choose_run(job: Job, flags: CheckpointFlags, call: Call) -> Run:
    is_non_persistent = call.get("non_persistent_ckpt") and not flags.local_folder  # a local tier belongs to its root
    if is_non_persistent:
        root = flags.non_persistent_root(flags.save)
    else:
        root = flags.save
    if not root:
        raise UsageError("There is nowhere to save: pass --save.")
    return job.run_in(root, flags)


def _training_state(
    iteration: int, objects: TrainingObjects, local_model: LocalModelState, flags: CheckpointFlags
) -> TrainingState:
    args, dropped_args = plain_args(recorded_arguments(objects.chunks, local_model))
    scheduler = objects.scheduler if flags.save_optim else None
    scalers = loop_state.scalers(objects.optimizer) if flags.save_optim else []
    return TrainingState(
        args=args,
        checkpoint_version=CHECKPOINT_VERSION,
        iteration=iteration,
        scheduler=None if scheduler is None else scheduler.state_dict(),
        grad_scaler=scalers[0].state_dict() if scalers else None,
        rng_states=loop_state.capture_rng() if flags.save_rng else None,
        device_type=devices.in_use(),
        parallel_state=parallelism.parallel_state(),
        dropped_args=dropped_args,
        model_files=files_to_save(objects.chunks),
        unsaved_buffers=unsaved_buffers.stored_form(objects.chunks, local_model),
    )


def recorded_arguments(chunks: Sequence[nn.Module], local_model: LocalModelState) -> dict[str, object]:
    """Return Megatron's arguments, with the facts that an export needs and only the live model has."""
    arguments = versions.args_to_save()
    if arguments.get("layerzero_requeue"):  # Megatron's own tools go by these
        arguments.update(no_save_optim=False, no_save_rng=False)
    if not arguments.get("padded_vocab_size"):  # 0.21 leaves it unset
        padded_rows = (tensor.spec.shape[0] for tensor in local_model.tensors if tensor.spec.padded)
        arguments["padded_vocab_size"] = next(padded_rows, None)
    tokens = versions.tokenizer_size()
    if tokens is not None:
        arguments[vocabulary.RECORDED_SIZE] = tokens
    arguments.update(recorded_settings(chunks))
    return arguments
