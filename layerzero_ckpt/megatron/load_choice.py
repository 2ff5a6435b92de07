"""Which checkpoints a call of load_checkpoint reads, as the job's flags say."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.load.opening import with_recovery_hint
from layerzero_ckpt.errors import Mismatch, Unsupported, UsageError
from layerzero_ckpt.formats import discovery, registry
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.io.locations import is_in_another_store
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import mindspeed_llm, mindspeed_mm, versions
from layerzero_ckpt.megatron.flags import REQUEUE, STEP_FLAG, flag_of, local_tier_of, or_non_persistent
from layerzero_ckpt.megatron.job import Job
from layerzero_ckpt.megatron.left_out import LoadedBase
from layerzero_ckpt.megatron.reference import choose_reference
from layerzero_ckpt.megatron.request import LoadRequest, Provides
from layerzero_ckpt.megatron.start import metadata_in
from layerzero_ckpt.megatron.versions import Call, CheckpointFlags
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.wrapper_names import bare_name
from layerzero_ckpt.run.finder import find_base, find_base_of, find_recorded
from layerzero_ckpt.sharding.index import MODEL

_SELECTORS = ("ckpt_step", "pretrained_checkpoint", "non_persistent_ckpt_type")


def plan_loads(
    job: Job, call: Call, *, is_resume: bool, is_reference: bool = False, optional: bool = False
) -> list[LoadRequest]:
    """Return the loads to make, in order: none, one, or a base and then its adapters. All ranks must call this.

    `is_reference` is for the first model that a job loads beside its own.
    `optional` is for a job that resumes from elsewhere, so that --load only supplies what that checkpoint lacks.

    Raises:
        Mismatch: A path that must hold a checkpoint holds none.
    """
    coordinator = job.coordinator
    flags = _flags_for_load(job, call, is_resume=is_resume)
    if optional:  # --ckpt-step is meant for the other checkpoint
        flags = dataclasses.replace(flags, ckpt_step=None)

    if job.in_setup and _is_loaded_by_bridge(coordinator, flags):
        return []

    lora_load = _find_lora_load(job, flags, is_resume=is_resume)
    main: CheckpointRef | None
    if lora_load:  # MindSpeed-LLM's order: --load names the base
        main = lora_load
        base, starts_from_base = _find_load(job, _for_a_base(dataclasses.replace(flags, ckpt_step=None)))
    else:
        main, starts_from_base = _find_load(job, _for_a_base(flags) if flags.finetune else flags)
        base = _find_base_model(coordinator)
    if main is None and not optional:
        _report_missing(coordinator, flags, base, is_resume=is_resume)
    if main is None and base is not None:
        main = base
        base = None
        starts_from_base = True
    if main is not None and is_reference:
        as_at_first = choose_reference(job, main)
        if str(as_at_first.location) != str(main.location):
            main = as_at_first
            base = None
            flags = dataclasses.replace(flags, ckpt_step=None)
            starts_from_base = True

    if starts_from_base:
        if is_resume:
            job.finetune_is_implied = not flags.finetune
        flags = dataclasses.replace(flags, finetune=True)
    if is_resume and flags.finetune:
        versions.note_finetune(call)

    if main is None:
        return []
    request = LoadRequest(main, flags, call, is_resume)
    keep_frozen = base is not None and lora_load is None and _recorded_base(coordinator, main) is None
    base = base or _find_base_of_adapters(job, main, flags)
    if base is None:
        return [request]
    return _base_then_adapters(coordinator, base, request, keep_frozen=keep_frozen)


def base_given_by(requests: Sequence[LoadRequest]) -> LoadedBase | None:
    """Return the checkpoint that the frozen weights come from, after the loads of `plan_loads`."""
    if not requests:
        return None
    first = requests[0]
    return LoadedBase(str(first.ref.location), frozenset() if first.keep_frozen else first.with_adapters)


def require(coordinator: Coordinator, path: str, flag: str) -> CheckpointRef:
    """Return the checkpoint at `path`, which `flag` has named.

    Raises:
        Mismatch: There is none.
    """
    ref = _find(coordinator, path)
    if ref is None:
        raise Mismatch(
            f"{flag} {locate(path)} holds no checkpoint, so its weights would stay random.", remedy="Correct the path."
        )
    return ref


def _base_then_adapters(
    coordinator: Coordinator, base: CheckpointRef, adapters: LoadRequest, *, keep_frozen: bool
) -> list[LoadRequest]:
    base_request = dataclasses.replace(
        LoadRequest.for_weights(base, strict=adapters.call.get("strict", True)),
        provides=Provides.BASE,
        with_adapters=coordinator.run_on_rank_0(lambda: _bare_names(adapters.ref)),
        keep_frozen=keep_frozen,
    )
    return [base_request, dataclasses.replace(adapters, provides=Provides.ADAPTERS, keep_frozen=keep_frozen, base=base)]


def _is_loaded_by_bridge(coordinator: Coordinator, flags: CheckpointFlags) -> bool:
    path = flags.load
    if not path or flags.pretrained_checkpoint or not mindspeed_mm.uses_bridge():
        return False
    is_loaded = coordinator.run_on_rank_0(lambda: mindspeed_mm.bridge_reads(path))
    if is_loaded and coordinator.is_rank_0:
        log.info("MindSpeed-MM's bridge_patch has read %s by itself.", locate(path))
    return is_loaded


def _find_base_of_adapters(job: Job, adapters: CheckpointRef, flags: CheckpointFlags) -> CheckpointRef | None:
    """Find the base of a save that holds only adapters: in --pretrained-checkpoint, or else where it was."""
    coordinator = job.coordinator
    place = _recorded_base(coordinator, adapters)
    if place is None:
        return None
    recorded = find_recorded(coordinator, place, adapters.location)
    if flags.pretrained_checkpoint and not (recorded and job.is_requeued):
        named = find_base_of(coordinator, adapters.location, place, locate(flags.pretrained_checkpoint), STEP_FLAG)
        if named and _recorded_base(coordinator, named) is None:
            return named

    summary = f"{adapters.location} holds only adapters, and its base was in {place}"
    remedy = "Name the base in --pretrained-checkpoint."
    if is_in_another_store(place, adapters.location):
        raise Mismatch(f"{summary}. A file cannot send us to another kind of store.", remedy=remedy)
    if recorded is None:
        raise Mismatch(f"{summary}, which is gone.", remedy=remedy)
    if coordinator.is_rank_0:
        log.info("%s.", summary)
    return recorded


def _recorded_base(coordinator: Coordinator, ref: CheckpointRef) -> str | None:
    if ref.format != discovery.OURS:
        return None
    with with_recovery_hint(coordinator, ref, STEP_FLAG):
        return coordinator.run_on_rank_0(lambda: metadata_in(ref).base)


def _flags_for_load(job: Job, call: Call, *, is_resume: bool) -> CheckpointFlags:
    flags = versions.checkpoint_flags(call)
    if is_resume:
        return flags
    flags = dataclasses.replace(flags, load_rng=bool(call.get("load_rng")))
    # A script points --load at its reference model. The flags that choose among the run's checkpoints are not for it.
    if job.run_flags and flags.load and flags.load != job.run_flags.load:
        cleared: dict[str, Any] = {name: None for name in _SELECTORS if name not in call}
        flags = dataclasses.replace(flags, **cleared)
    return flags


def _for_a_base(flags: CheckpointFlags) -> CheckpointFlags:
    """Return the flags without another run's local tier, which does not last long enough to hold a base."""
    if flags.load and flags.save and locate(flags.load).identity() != locate(flags.save).identity():
        return dataclasses.replace(flags, non_persistent_local_ckpt_dir=None)
    return flags


def _find(coordinator: Coordinator, path: str | None, step: int | None = None) -> CheckpointRef | None:
    if not path:
        return None
    return find_base(coordinator, locate(path), step, STEP_FLAG)


def _find_own(job: Job, flags: CheckpointFlags, path: str | None, step: int | None = None) -> CheckpointRef | None:
    """Find a checkpoint in a root that the run may have saved into, or in that root's local tier."""
    if not path:
        return None
    return job.finder.find(locate(path), step, STEP_FLAG, local_tier_of(flags))


def _find_load(job: Job, flags: CheckpointFlags) -> tuple[CheckpointRef | None, bool]:
    """Return the checkpoint in --load or else in --pretrained-checkpoint, and whether it is the latter."""
    coordinator = job.coordinator
    find_own = functools.partial(_find_own, job, flags)
    ref = None
    is_restart = job.is_requeued and job.in_setup  # it has found the run, whose newest save may be unreadable
    step_may_be_pretrained = flags.pretrained_checkpoint and flags.ckpt_step is not None and not is_restart
    if not step_may_be_pretrained or find_own(flags.load):
        ref = find_own(flags.load, flags.ckpt_step)
    ref = or_non_persistent(ref, flags, find_own)
    if ref or not flags.pretrained_checkpoint:
        return ref, False
    ref = _find(coordinator, flags.pretrained_checkpoint, flags.ckpt_step)
    if ref is None:
        where = locate(flags.pretrained_checkpoint)
        raise Mismatch(f"No checkpoint in --load, nor in --pretrained-checkpoint {where}.")
    if coordinator.is_rank_0:
        log.info("There is no checkpoint in --load: fine-tuning from %s.", ref.location)
    return ref, True


def _find_lora_load(job: Job, flags: CheckpointFlags, *, is_resume: bool) -> CheckpointRef | None:
    """Return the adapters in MindSpeed-LLM's --lora-load."""
    coordinator = job.coordinator
    path = _lora_path(mindspeed_llm.ADAPTERS_ARGUMENT)
    if not path or (mindspeed_llm.is_loading_reference() and not is_resume):
        return None
    latest = _find_own(job, flags, path)
    if latest:
        if flags.ckpt_step is None:
            return latest
        return _find_own(job, flags, path, flags.ckpt_step)
    if (not is_resume and not flags.save) or not _may_start_empty(coordinator, path, flags):
        raise Mismatch(f"--lora-load {locate(path)} holds no checkpoint.", remedy="Correct the path, or drop the flag.")
    if coordinator.is_rank_0:  # one command line starts a run and resumes it
        log.warning("--lora-load %s holds no checkpoint, so only --load is read.", locate(path))
    return None


def _find_base_model(coordinator: Coordinator) -> CheckpointRef | None:
    """Return the base in MindSpeed-MM's --load-base-model."""
    path = _lora_path(mindspeed_mm.BASE_MODEL_ARGUMENT)
    if not path:
        return None
    return require(coordinator, path, flag_of(mindspeed_mm.BASE_MODEL_ARGUMENT))


def _lora_path(argument: str) -> str | None:
    args = versions.get_args()
    path: str | None = getattr(args, argument, None)
    if path and not getattr(args, "lora_target_modules", None):
        raise UsageError(
            f"{flag_of(argument)} is read only together with --lora-target-modules.",
            remedy="Name the adapted modules, or drop the flag.",
        )
    return path


def _report_missing(
    coordinator: Coordinator, flags: CheckpointFlags, base: CheckpointRef | None, *, is_resume: bool
) -> None:
    where = locate(flags.load) if flags.load else "--load"
    if flags.exit_on_missing_checkpoint:
        log.error("%s holds no checkpoint, and --exit-on-missing-checkpoint is set.", where)
        sys.exit(versions.missing_checkpoint_status())
    if flags.load and not is_resume:
        raise Mismatch(
            f"{where} holds no checkpoint, so the model's weights would stay random.", remedy="Correct the path."
        )
    if flags.load and not _may_start_empty(coordinator, flags.load, flags):
        raise Mismatch(
            f"--load {where} holds no checkpoint.",
            remedy="Correct the path. For a new run that loads nothing, drop --load, or give it the folder of --save.",
        )
    if flags.load and flags.finetune and base is None:
        raise Mismatch(
            f"--load {where} holds no checkpoint, so --finetune would train random weights.",
            remedy=f"Name the base model in --load, and add {REQUEUE} for restarts. Or drop --finetune.",
        )
    if coordinator.is_rank_0:
        start = base.location if base else "random weights"
        log.warning("%s holds no checkpoint: starting a new run from %s.", where, start)


def _may_start_empty(coordinator: Coordinator, path: str, flags: CheckpointFlags) -> bool:
    """Return whether a path without a checkpoint is --save or an empty folder, and so is not mistyped."""
    folder = locate(path)
    if flags.save and folder.identity() == locate(flags.save).identity():
        return True
    return coordinator.run_on_rank_0(lambda: folder.stat() is not None and not folder.names())


def _bare_names(ref: CheckpointRef) -> frozenset[str]:
    try:
        return frozenset(map(bare_name, registry.open_ref(ref).tensors[MODEL]))
    except (Unsupported, Mismatch):  # only Megatron can read it; the base must then hold all but the adapters
        return frozenset()
