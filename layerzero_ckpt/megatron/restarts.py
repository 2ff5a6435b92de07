"""A restart with the flags of a first start: it resumes under --layerzero-requeue, and is otherwise stopped."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from layerzero_ckpt.engine.load.opening import with_recovery_hint
from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, Mismatch, RootInUse, UsageError
from layerzero_ckpt.formats import save_roots, tracker
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.io.locations import is_url
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import layerzero, mindspeed_llm, mindspeed_mm, versions
from layerzero_ckpt.megatron.flags import REQUEUE, STEP_FLAG, local_tier_of, or_non_persistent
from layerzero_ckpt.megatron.job import Job
from layerzero_ckpt.megatron.request import LoadRequest
from layerzero_ckpt.megatron.start import Start, flags_of_saver, is_in, metadata_in, own_roots
from layerzero_ckpt.megatron.versions import CheckpointFlags
from layerzero_ckpt.messages import log
from layerzero_ckpt.run.claim import repeats_rewind
from layerzero_ckpt.run.history import History
from layerzero_ckpt.trainers import overriding

_CONVERTERS_ITERATION = 1  # MindSpeed-LLM's converter gives its output this, so it is no progress


@contextmanager
def resuming_if_requeued(job: Job) -> Iterator[None]:
    """Give the job the flags of a resume within the block, if it is a restart under --layerzero-requeue.

    Raises:
        RootInUse: --save holds a run that this command line has not started.
        UsageError: --ckpt-step may mean an iteration of the base as well as one of the run.
    """
    flags = versions.checkpoint_flags()
    ref = _find_progress(job, flags) if flags.requeue else None
    if ref is None:
        yield
        return
    resume, job.first_chosen = job.coordinator.run_on_rank_0(lambda: _plan_resume(ref, flags))
    job.is_requeued = True
    with ExitStack() as stack:
        for holder, values in versions.as_attributes(resume):
            stack.enter_context(overriding(holder, **values))
        first_start_only = {mindspeed_llm.ADAPTERS_ARGUMENT: None, "moe_use_upcycling": False}
        stack.enter_context(overriding(versions.get_args(), **first_start_only))
        yield


def note_start_without_checkpoint(job: Job, flags: CheckpointFlags) -> None:
    """Record where the run began, if none of set-up's loads has given the job its state."""
    if job.start.ref is not None:
        return
    # MindSpeed may have read --load by itself, as MindSpeed-MM's bridge_patch does.
    origin = ""
    if flags.load and not _loads_own_root(flags):
        origin = str(locate(flags.load))
    job.start = Start(origin=origin)


def require_no_lost_progress(job: Job, flags: CheckpointFlags) -> None:
    """Stop a job whose saves would replace those of a run that it does not continue. Call this after set-up."""
    if getattr(versions.get_args(), "skip_train", False):
        return
    for run in job.own_runs(flags):
        run.require_claim(max(job.start.iteration, _CONVERTERS_ITERATION) + 1)


def require_no_lost_optimizer(job: Job, request: LoadRequest) -> None:
    """Stop a restarted job whose --no-load-optim was meant for its first start. All ranks must call this."""
    ref = request.ref
    is_own = ref.root is not None and any(is_in(ref, root) for root in own_roots(request.flags))
    if not is_own or request.is_fresh or request.flags.load_optim or request.flags.ckpt_step is not None:
        return

    def check() -> None:
        then = flags_of_saver(ref)
        if then and then.save_optim and not then.load_optim:
            raise RootInUse(
                f"--no-load-optim would drop the optimizer and the schedule in {ref.location}, which a job with the "
                "same flag has saved. This looks like a restart, so nothing was changed.",
                remedy=f"To resume exactly, add {REQUEUE}. To drop them once more, add {STEP_FLAG.format(ref.tag)}.",
            )

    job.coordinator.run_on_rank_0(check)


def _find_progress(job: Job, flags: CheckpointFlags) -> CheckpointRef | None:
    """Find the newest training save in --save, or that of --ckpt-step if the newest is damaged.

    All ranks must call this.
    """

    def find(root: str, step: int | None = None) -> CheckpointRef | None:
        return job.finder.find(locate(root), step, STEP_FLAG, local_tier_of(flags))

    assert flags.save, "set-up has refused the flag without --save"
    try:
        ref = or_non_persistent(find(flags.save), flags.resuming(), find)
        return ref if ref and _is_progress(job, ref) else None
    except CorruptCheckpoint:
        if flags.ckpt_step is not None:
            with suppress(Mismatch):  # --save has no such iteration, and the damage's own error names a good one
                chosen = find(flags.save, flags.ckpt_step)
                if chosen and _is_progress(job, chosen):
                    return chosen
        raise


def _is_progress(job: Job, ref: CheckpointRef) -> bool:
    if not isinstance(ref.tag, int):
        return False
    with with_recovery_hint(job.coordinator, ref, STEP_FLAG):
        metadata = job.coordinator.run_on_rank_0(functools.partial(metadata_in, ref))
    return ref.tag > _CONVERTERS_ITERATION or (metadata.identity is not None and not metadata.is_converted)


def _plan_resume(ref: CheckpointRef, flags: CheckpointFlags) -> tuple[dict[str, object], int | None]:
    """Return the flags to change, by the names of `CheckpointFlags`, and --ckpt-step if it is a step of this run."""
    assert flags.save and ref.root
    saved = flags_of_saver(ref)
    _require_same_first_start(ref, flags, saved)
    step = _step_of_run(ref, flags, saved)
    then = saved or flags
    lacks_optimizer = not then.save_optim and not flags.load_optim
    lacks_rng = not then.save_rng and not flags.load_rng
    if lacks_optimizer or lacks_rng:
        log.warning("%s was saved without %s, so what it lacks starts afresh this once.", ref.location, REQUEUE)
    base = flags.pretrained_checkpoint
    if not base:
        base = None if _loads_own_root(flags) else flags.load
    rewinds = step is not None and not repeats_rewind(History(locate(flags.save)), step)
    log.info("This is a restart: the run resumes from %s.", flags.save)
    changes: dict[str, object] = {
        "load": flags.save,
        "pretrained_checkpoint": base,
        "ckpt_step": step if rewinds else None,
        "finetune": False,
        "load_optim": not lacks_optimizer,
        "load_rng": not lacks_rng,
        "override_ckpt_iteration": None,
    }
    return changes, step


def _step_of_run(ref: CheckpointRef, flags: CheckpointFlags, then: CheckpointFlags | None) -> int | None:
    """Return --ckpt-step, unless it was for the first start, to choose among the base's iterations."""
    step = flags.ckpt_step
    if step is None or (_loads_own_root(flags) and not flags.pretrained_checkpoint):
        return step
    metadata = metadata_in(ref)
    is_step_of_origin = tracker.tag_of(posixpath.basename(metadata.origin or "")) == step
    if then and then.ckpt_step == step:  # the job that saved had the flag too, and has recorded if it went back
        if is_step_of_origin or metadata.chosen_start != step:
            return None
        return step
    if not is_step_of_origin or not _named_base(flags):
        return step
    if isinstance(ref.tag, int) and ref.tag < step:
        return None
    raise UsageError(
        f"{STEP_FLAG.format(step)} may mean {metadata.origin}, which the run started from, or that iteration of the "
        f"run in {ref.root}. Nothing was changed.",
        remedy="To go back in the run, name the folder of --save in --load. To resume it, drop --ckpt-step.",
    )


def _loads_own_root(flags: CheckpointFlags) -> bool:
    if not flags.load or not flags.save:
        return False
    return locate(flags.load).identity() == locate(flags.save).identity()


def _named_base(flags: CheckpointFlags) -> str | None:
    """Return the path that a first start would load, or None if there is none or --load is the same as --save."""
    if _loads_own_root(flags):
        return None
    return flags.load or flags.pretrained_checkpoint


def _require_same_first_start(ref: CheckpointRef, flags: CheckpointFlags, then: CheckpointFlags | None) -> None:
    """Refuse to resume another run than the one that these flags begin."""
    remedy = "For a new run, name another --save."
    if flags.finetune and then and not then.finetune:
        raise RootInUse(
            f"This job has --finetune, and {ref.location} is of a run that had not.",
            remedy=f"To continue that run, drop --finetune. {remedy}",
        )
    origin = metadata_in(ref).origin
    base = _named_base(flags)
    if origin is None or not base or layerzero.is_enabled():
        return
    if origin and (_may_name(flags, origin) or (then and then.load == base and _may_hand_on(base, origin))):
        return
    if origin:
        choices = "that base or the folder of --save"
    else:
        choices = "the folder of --save"
    raise RootInUse(
        f"This job would start from {locate(base)}, and the run in {ref.root} started from {origin or 'scratch'}.",
        remedy=f"To continue that run, name {choices} in --load. {remedy}",
    )


def _may_name(flags: CheckpointFlags, origin: str) -> bool:
    """Return whether a flag names the run's origin, or may name the place that it has moved to."""
    args = versions.get_args()
    lora_paths = [
        getattr(args, name, None) for name in (mindspeed_llm.ADAPTERS_ARGUMENT, mindspeed_mm.BASE_MODEL_ARGUMENT)
    ]
    paths = [path for path in (flags.load, flags.pretrained_checkpoint, *lora_paths) if path]
    source = _source_of(origin)
    if source in [_source_of(str(locate(path))) for path in paths]:
        return True
    return not is_url(source) and locate(source).stat() is None  # a file cannot send us to a URL


def _may_hand_on(load: str, origin: str) -> bool:
    """Return whether --load may hold a run with this origin. A run that goes on in a new folder keeps its origin."""
    with suppress(CheckpointError):  # the resume needs nothing from there
        ref = save_roots.find(locate(load), None, STEP_FLAG)
        return ref is None or metadata_in(ref).origin == origin
    return True


def _source_of(place: str) -> str:
    """Return a key that is equal for all names of one base, also after MindSpeed-LLM's conversion to another layout."""
    parent, name = posixpath.split(place)
    root = place if tracker.tag_of(name) is None else parent
    return mindspeed_llm.source_of_conversion(root if is_url(root) else locate(root).identity())
