"""save_checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ..engine import devices
from ..engine.retention import KeepLast
from ..engine.snapshot import Snapshot, Watcher
from ..errors import Unsupported, UsageError
from ..storage import tracker
from ..storage.rank_file import SECTION, file_name
from ..storage.values import encode, plain_args
from . import flags, job, patching, setup, training_state, versions


def get_checkpoint_name(checkpoints_path: str, iteration: int, release: bool = False) -> str:
    """This rank's file."""
    if checkpoints_path is None:
        raise UsageError("The checkpoint path is None.")
    folder = tracker.folder_name(tracker.RELEASE if release else iteration)
    return os.path.join(checkpoints_path, folder, file_name(dist.get_rank() if dist.is_initialized() else 0))


def in_place_of_save(displaced: Callable[..., Any], *arguments: Any, **named: Any) -> None:
    save_checkpoint(*arguments, **named)


def save_checkpoint(
    iteration: int,
    model: Any,
    optimizer: Any,
    opt_param_scheduler: Any,
    num_floating_point_operations_so_far: float | None = None,
    *arguments: Any,
    **named: Any,
) -> None:
    """Takes the arguments of any supported Megatron's. Durable on return, unless --async-save is set."""
    this, args = job.current(), versions.get_args()
    call = versions.named_arguments(patching.megatrons("save_checkpoint"), 5, arguments, named)
    options, chunks = versions.options(call), model if isinstance(model, list | tuple) else [model]
    this.finish_save()
    setup.refuse_flags()
    if call.get("adapter_key_filter"):
        raise Unsupported("save_checkpoint's adapter_key_filter is not supported: every parameter is saved.")
    passing = call.get("non_persistent_ckpt")
    if not (root := options.non_persistent_root(options.save) if passing else options.save):
        raise UsageError("There is nowhere to save: pass --save.")
    saver = this.saver(root, [KeepLast(1)] if passing else flags.policies(args, options))
    metrics = versions.notify("on_save_checkpoint_start", options.async_save)
    versions.notify("ft_integration.on_checkpointing_start")
    this.place(chunks)
    data = call.get("train_data_iterator")
    versions.notify("maybe_save_dataloader_state", data, iteration, getattr(args, "dataloader_save", None))

    def capture(watch: Watcher) -> Snapshot:
        devices.synchronize(devices.current())  # counters are read here, ahead of the large tensors
        live, arguments = this.describe(chunks, optimizer), versions.args_to_save()
        if not arguments.get("padded_vocab_size"):  # 0.21 leaves it unset
            arguments["padded_vocab_size"] = next((s.place.shape[0] for s in live.slots if s.place.padded), None)
        kept, dropped = plain_args(arguments)
        values: dict[str, Any] = {"args": kept, "checkpoint_version": 3.0, "iteration": iteration}
        if options.save_optim:
            if opt_param_scheduler is not None:
                values["opt_param_scheduler"] = encode(opt_param_scheduler.state_dict(), "the scheduler")
            for scaler in training_state.scalers(optimizer)[:1]:
                values["grad_scaler"] = encode(scaler.state_dict(), "the grad scaler")
        if options.save_rng:
            values["rng_state"] = training_state.capture_streams()
        values["parallel_state"] = job.parallel_state()
        values["num_floating_point_operations_so_far"] = encode(num_floating_point_operations_so_far, "the FLOP count")
        values[SECTION] = {"dropped_args": dropped, "rerun_state": training_state.capture_rerun(data)}
        return Snapshot(live, optimizer, values, moments=options.save_optim, watch=watch)

    def on_durable() -> None:
        if this.team.rank == this.team.size - 1:
            versions.notify("on_save_checkpoint_success", metrics, options.async_save)
        if call.get("on_saved"):
            call["on_saved"]()

    about = {"layout": this.layout(), "samples": versions.progress().consumed_train_samples}
    if options.async_save and not call.get("release"):
        this.in_flight = saver.save_async(iteration, capture, about), on_durable
    else:
        saver.save(iteration, capture, about, release=bool(call.get("release")))
        on_durable()
    versions.notify("ft_integration.on_checkpointing_end", is_async_finalization=False)


def around_finalize(original: Callable[..., Any], blocking: bool = False, *arguments: Any, **named: Any) -> Any:
    """Megatron calls this each step and at the end. Ranks agree first, so that all raise an error in the same step."""
    if this := job.existing():
        if blocking:
            this.settle()
        elif this.in_flight and this.poll_team.everyone(this.in_flight[0].done()):
            this.finish_save()
    return original(blocking, *arguments, **named)
