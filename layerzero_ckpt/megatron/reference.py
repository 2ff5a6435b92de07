"""A reference model, as in DPO. After a restart it is loaded from where the run's first start took it."""

from __future__ import annotations

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import versions
from layerzero_ckpt.megatron.job import Job
from layerzero_ckpt.messages import log
from layerzero_ckpt.run import pins
from layerzero_ckpt.run.finder import find_recorded

_REMEDY = "Name the reference model's own folder, in --ref-model."


def choose_reference(job: Job, found: CheckpointRef) -> CheckpointRef:
    """Return the checkpoint for the job's reference model, and note it for the saves. All ranks must call this.

    Args:
        job: The job.
        found: The checkpoint that the flags name today.

    Raises:
        Mismatch: They name the trained weights, and the first start's checkpoint is gone or not known.
    """
    start = job.start
    run_flags = job.run_flags or versions.checkpoint_flags()
    is_named = found.root is None or bool(getattr(versions.get_args(), "ref_model", None))
    is_resumed = start.ref is not None and str(found.location) == str(start.ref.location)
    is_trained = not is_named and is_resumed and start.reference != ""
    has_gone_on = found.root is not None and (start.reference or "").rpartition("/")[0] == str(found.root)
    if is_trained and start.reference is None:
        raise Mismatch(
            f"A second model would get the trained weights in {found.location}, and that save does not tell where "
            "the first start took it from. A reference model would change with the restart.",
            remedy=_REMEDY,
        )
    chosen = found
    if start.ref and start.reference and (is_trained or has_gone_on):
        recorded = find_recorded(job.coordinator, start.reference, start.ref.location)
        if recorded is None:
            raise Mismatch(f"The run's reference model was in {start.reference}, which is gone.", remedy=_REMEDY)
        chosen = recorded
        if job.coordinator.is_rank_0:
            log.info("The reference model is %s, as at the run's first start.", chosen.location)

    job.reference = str(chosen.location)
    if run_flags.save:
        root = locate(run_flags.save)
        job.coordinator.run_on_rank_0(lambda: pins.pin(chosen.location, root, for_good=True))
    return chosen
