"""A restart with the flags of a first start: it resumes under --layerzero-requeue, and is otherwise stopped."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from layerzero_ckpt.errors import RootInUse
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.io.locations import is_url, locate
from layerzero_ckpt.megatron import layerzero, mindspeed_llm, mindspeed_mm, versions
from layerzero_ckpt.megatron.flags import REQUEUE, STEP_FLAG, local_tier_of, or_non_persistent
from layerzero_ckpt.megatron.hooks import overriding
from layerzero_ckpt.megatron.job import Job
from layerzero_ckpt.megatron.request import LoadRequest
from layerzero_ckpt.megatron.start import flags_of_saver, is_in, metadata_in, own_roots
from layerzero_ckpt.megatron.versions import CheckpointFlags
from layerzero_ckpt.messages import log
from layerzero_ckpt.save.claim import repeats_rewind
from layerzero_ckpt.save.history import History

_CONVERTERS_ITERATION = 1  # MindSpeed-LLM's converter gives its output this, so it is no progress


@contextmanager
def resuming_if_requeued(job: Job) -> Iterator[None]:
    """Around set-up: if this is a restart under --layerzero-requeue, give the job the flags of a resume meanwhile.

    Raises:
        RootInUse: --save holds a run that this command line has not started.
    """
    flags = versions.checkpoint_flags()
    ref = _find_progress(job, flags) if flags.requeue else None
    if ref is None:
        yield
        return
    resume = job.coordinator.run_on_root(lambda: _flags_of_resume(ref, flags))
    job.is_requeued = True
    job.first_chosen = flags.ckpt_step
    with ExitStack() as stack:
        for holder, values in versions.as_attributes(resume):
            stack.enter_context(overriding(holder, **values))
        first_start_only = {mindspeed_llm.ADAPTERS_ARGUMENT: None, "moe_use_upcycling": False}
        stack.enter_context(overriding(versions.get_args(), **first_start_only))
        yield


def require_no_lost_progress(job: Job, flags: CheckpointFlags) -> None:
    """After set-up's loads: stop a job whose saves would replace those of a run that it does not continue."""
    if getattr(versions.get_args(), "skip_train", False):
        return
    for saver in job.own_savers(flags):
        saver.require_claim(max(job.start.iteration, _CONVERTERS_ITERATION) + 1)


def require_no_lost_optimizer(job: Job, request: LoadRequest) -> None:
    """Stop a requeued line whose --no-load-optim was meant for its first start. A step of all ranks."""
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

    job.coordinator.run_on_root(check)


def _find_progress(job: Job, flags: CheckpointFlags) -> CheckpointRef | None:
    """Find the newest save of a training job in --save. Steps of all ranks."""

    def find(root: str) -> CheckpointRef | None:
        return job.finder.find(locate(root), None, STEP_FLAG, local_tier_of(flags))

    assert flags.save, "set-up has refused the flag without --save"
    ref = or_non_persistent(find(flags.save), flags.resuming(), find)
    if ref is None or not isinstance(ref.tag, int):
        return None
    if ref.tag > _CONVERTERS_ITERATION:
        return ref
    metadata = job.coordinator.run_on_root(functools.partial(metadata_in, ref))
    return ref if metadata.identity and not metadata.is_converted else None


def _flags_of_resume(ref: CheckpointRef, flags: CheckpointFlags) -> dict[str, object]:
    """Return the flags to change, by the names of `CheckpointFlags`."""
    assert flags.save and ref.root
    then = flags_of_saver(ref) or flags
    _require_same_first_start(ref, flags, then)
    lacks_optimizer = not then.save_optim and not flags.load_optim
    lacks_rng = not then.save_rng and not flags.load_rng
    if lacks_optimizer or lacks_rng:
        log.warning("%s was saved without %s, so what it lacks starts afresh this once.", ref.location, REQUEUE)
    step = flags.ckpt_step
    rewinds = step is not None and _loads_own_root(flags) and not repeats_rewind(History(locate(flags.save)), step)
    log.info("This is a restart: the run resumes from %s.", flags.save)
    return {
        "load": flags.save,
        "pretrained_checkpoint": flags.pretrained_checkpoint or (None if _loads_own_root(flags) else flags.load),
        "ckpt_step": step if rewinds else None,
        "finetune": False,
        "load_optim": not lacks_optimizer,
        "load_rng": not lacks_rng,
        "override_ckpt_iteration": None,
    }


def _loads_own_root(flags: CheckpointFlags) -> bool:
    if not flags.load or not flags.save:
        return False
    return locate(flags.load).identity() == locate(flags.save).identity()


def _require_same_first_start(ref: CheckpointRef, flags: CheckpointFlags, then: CheckpointFlags) -> None:
    """Refuse to resume another run than the one that these flags begin."""
    remedy = "For a new run, name another --save."
    if flags.finetune and not then.finetune:
        raise RootInUse(
            f"This job has --finetune, and {ref.location} is of a run that had not.",
            remedy=f"To continue that run, drop --finetune. {remedy}",
        )
    origin = metadata_in(ref).origin
    if origin is None or not flags.load or _loads_own_root(flags) or layerzero.is_enabled():
        return
    args = versions.get_args()
    lora_paths = [
        getattr(args, name, None) for name in (mindspeed_llm.ADAPTERS_ARGUMENT, mindspeed_mm.BASE_MODEL_ARGUMENT)
    ]
    sources = [path for path in (flags.load, flags.pretrained_checkpoint, *lora_paths) if path]
    if is_url(origin) or locate(origin).stat() is None:  # a base that has moved is gone from its old place
        return
    if _source_of(origin) not in map(_source_of, sources):
        raise RootInUse(
            f"This job would start from {locate(flags.load)}, and the run in {ref.root} started from {origin}.",
            remedy=f"To continue that run, name that base or the folder of --save in --load. {remedy}",
        )


def _source_of(path: str) -> str:
    """Return what is the same for all ways to name one base, also under another layout of the program's converter."""
    folder = locate(path)
    if tracker.tag_of(folder.name) is not None:
        folder = folder.parent
    return mindspeed_llm.source_of_conversion(folder.identity())
