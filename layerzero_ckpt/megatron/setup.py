"""The start of a job: whatever would fail at the first save fails here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..adapters import megatron as adapter
from ..engine import randomness
from ..engine.snapshot import Snapshot
from ..errors import Mismatch, Unsupported
from ..layout.assignment import assign
from . import flags, job, versions

_MASTERS = "keeps the master weights packed, swapped out or quantised, so they cannot be read"
_REFUSED = {
    "reuse_fp32_param": _MASTERS,
    "swap_optimizer": _MASTERS,
    "virtual_optimizer": _MASTERS,
    "compress_optimizer": _MASTERS,
    "quant_states": _MASTERS,
    "use_precision_aware_optimizer": _MASTERS,
    "optimizer_cpu_offload": _MASTERS,
    "offload_optimizer_states": _MASTERS,
    "fp8_param_gather": _MASTERS,
    "fp4_param_gather": _MASTERS,
    "use_megatron_fsdp": "keeps parameters in buffers of its own",
    "use_custom_fsdp": "keeps parameters in buffers of its own",
    "use_layer_wise_distributed_optimizer": "gives each layer's master weights to one rank",
    "moe_mlp_glu_interleave_size": "reorders expert weights in memory",
    "moe_shared_expert_glu_interleave_size": "reorders expert weights in memory",
    "freeze_all_layers": "saves no weights",
    "ckpt_convert_format": "asks for Megatron's own writer; `layerzero-ckpt convert` does that work",
}


def refuse_flags() -> None:
    args = versions.get_args()
    problems = [f"--{name.replace('_', '-')} {why}" for name, why in _REFUSED.items() if getattr(args, name, None)]
    if versions.options().non_persistent_ckpt_type not in (None, "global"):
        problems.append("--non-persistent-ckpt-type must be `global`, whose folder may be on each node's own disk")
    if problems:
        raise Unsupported(
            f"layerzero-ckpt cannot serve this job: {'; '.join(problems)}. Drop the flag, or run without the patches."
        )


def around_get_model(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    def noting(provider: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(provider)
        def provide(*inner: Any, **options: Any) -> Any:
            model = provider(*inner, **options)
            if job.position().cuts_tensors:
                adapter.note_regions(model)
            return model

        return provide

    if arguments:
        return original(noting(arguments[0]), *arguments[1:], **named)
    return original(**{**named, "model_provider_func": noting(named["model_provider_func"])})


def around_setup(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    this = job.current()
    if this.in_setup:  # someone has wrapped us, and we them
        return original(*arguments, **named)
    refuse_flags()
    options = versions.options()
    if options.save:
        this.saver(options.save, flags.policies(versions.get_args(), options)).prepare()
    this.in_setup = True
    try:
        result = original(*arguments, **named)
    finally:
        this.in_setup, deferred, this.deferred_load = False, this.deferred_load, None
    model, optimizer, scheduler = result[:3]
    if options.save or deferred:
        _rehearse(this, model, optimizer)
    if deferred:
        from megatron.training.global_vars import get_timers

        get_timers()("load-checkpoint", log_level=0).start()
        deferred(model, optimizer, scheduler)
        get_timers()("load-checkpoint").stop()
        get_timers().log(["load-checkpoint"])
    return result


def around_data_iterators(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Starting a DataLoader draws from the CPU's generator, which an unbroken run does not do at this point."""
    result = original(*arguments, **named)
    if (this := job.existing()) and this.resumed_streams:
        samples, streams = this.resumed_streams
        if samples == versions.progress().consumed_train_samples:  # no step has run yet
            randomness.restore_host(streams)
    return result


def _rehearse(this: job.Job, model: Any, optimizer: Any) -> None:
    """All of a save's planning, and none of its writing."""
    this.place(model)
    try:
        this.team.decide(
            lambda: Snapshot(this.describe(model, optimizer), optimizer, {}).outline.report(),
            lambda reports: bool(assign(reports, [0] * len(reports))),
        )
    except Mismatch as error:
        if not getattr(versions.get_args(), "layerzero", False):
            raise
        raise Unsupported(
            "LayerZero has cut these tensors across tensor- or expert-parallel ranks, which loses part of each. "
            f"Use --transformer-impl local or TP 1, and EP 1.\n{str(error).partition(chr(10))[2]}"
        ) from error
