"""The readers of all formats: from a path to an open `Checkpoint`, and the advice that goes with a damaged one."""

from __future__ import annotations

import pkgutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, Mismatch, Pruned, StorageError
from layerzero_ckpt.formats import catalogue, discovery, save_roots
from layerzero_ckpt.formats.catalogue import RootReport
from layerzero_ckpt.formats.caveats import decode_non_finite
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.native import pruned
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.native.reader import NativeCheckpoint
from layerzero_ckpt.io.locations import Location, PathLike
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.messages import log

# Each reader is imported when it is first needed, so that a job loads no code for formats that it does not meet.
_READERS = {
    discovery.OURS: "native.reader:open_native",
    discovery.MINDSPEED: "mindspeed.reader:open_mindspeed",
    discovery.MEGATRON: "megatron.reader:open_megatron",
    discovery.TORCH_DIST: "torch_dist.reader:open_torch_dist",
    discovery.DCP: "dcp.reader:open_dcp",
    discovery.HF: "hf.reader:open_hf",
    discovery.PEFT: "hf.adapter_reader:open_adapter",
    discovery.FULL: "full.reader:open_full",
    discovery.VERL: "verl.reader:open_verl",
    discovery.DEEPSPEED: "deepspeed.reader:open_deepspeed",
    discovery.TRAINER: "trainer.reader:open_trainer",
    discovery.SWIFT: "swift.reader:open_swift",
}
_SEARCH_SECONDS = 10  # an error should come soon, even if the earlier checkpoints are terabytes
_BYTES_PER_SECOND = 500e6  # a modest disk's, to tell beforehand whether a checkpoint can be verified in time


class OpenedCheckpoint(NamedTuple):
    """An open checkpoint, and where it was found."""

    checkpoint: Checkpoint
    ref: CheckpointRef


def open_checkpoint(
    source: PathLike | Location, iteration: int | None = None, storage_options: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Open a checkpoint of any format for reading, in one process. Tensors are read on demand.

    Args:
        source: A save root, one iteration's folder or a full checkpoint file, as a path or a URL.
        iteration: Which one to take from a save root. By default the one that a resume would take.
        storage_options: For fsspec, if `source` is a URL.

    Returns:
        The checkpoint, with `iteration`, `args`, `state`, `parts`, `names`, `info` and `read`.

    Raises:
        Mismatch: There is no checkpoint there, or none of this iteration.
        CorruptCheckpoint: Files are missing or damaged. The remedy names the newest good checkpoint.
        Unsupported: It is of another tool, or of a later format version.
        StorageError: The file system or the object store refused.
    """
    from layerzero_ckpt.formats.sections import with_sections_for

    return with_sections_for(open_offline(locate(source, storage_options), iteration, "iteration={}").checkpoint)


def open_offline(source: Location, iteration: int | None, flag: str) -> OpenedCheckpoint:
    """Open a checkpoint as `open_checkpoint` does, for the command line.

    `flag` spells the choice of an iteration in advice.
    """
    from layerzero_ckpt.formats.expert_forms import with_separate_experts

    ref = require(source, iteration, flag)
    with with_recovery_hint(ref, flag):
        checkpoint = open_ref(ref)
        checkpoint.check_files()
        checkpoint = with_separate_experts(checkpoint)
    check_iteration(checkpoint, ref, iteration)
    show_warnings(checkpoint)
    warn_if_not_finite(checkpoint, ref, flag)
    return OpenedCheckpoint(checkpoint, ref)


def open_ref(ref: CheckpointRef) -> Checkpoint:
    """Open a checkpoint that `save_roots.find` has found, with the reader of its format."""
    ref = discovery.main_role_of(ref)
    discovery.require_readable(ref)
    read: Callable[[Location], Checkpoint] = pkgutil.resolve_name(f"{__package__}.{_READERS[ref.format]}")
    return read(ref.location)


def require(source: Location, iteration: int | None, flag: str) -> CheckpointRef:
    """Find the checkpoint that a path means. Raises `Mismatch` if there is none."""
    ref = catalogue.find(source if iteration is None else save_roots.save_root_in(source), iteration, flag)
    if ref is not None:
        return ref
    if save_roots.save_root_in(source) is not source:
        return require(save_roots.save_root_in(source), iteration, flag)
    if source.stat():
        raise Mismatch(f"{source} holds no complete checkpoint.")
    raise Mismatch(f"{source} does not exist.")


def check_iteration(checkpoint: Checkpoint, ref: CheckpointRef, iteration: int | None) -> None:
    """Raise `Mismatch` if the user has named one iteration's folder, and asked for another iteration."""
    if ref.root is None and iteration is not None and checkpoint.iteration != iteration:
        raise Mismatch(
            f"{ref.location} is iteration {checkpoint.iteration}, not {iteration}.", remedy="Pass the save root."
        )


def show_warnings(checkpoint: Checkpoint) -> None:
    """Log the harm that the checkpoint's writer did."""
    for warning in checkpoint.metadata.warnings:
        log.warning("%s: %s", checkpoint.location, warning)


def warn_if_not_finite(checkpoint: Checkpoint, ref: CheckpointRef, flag: str) -> None:
    """Warn if a checkpoint is marked as that of a diverged run, and name the last one that is not."""
    if checkpoint.caveats.non_finite.tensors:
        advice = _way_back(checkpoint, ref, flag)
        log.warning("%s has NaN or infinity in %s. %s", ref.location, checkpoint.caveats.non_finite, advice)


def refuse_if_not_finite(checkpoint: Checkpoint, ref: CheckpointRef, flag: str) -> None:
    """Raise `Mismatch` if training would go on from a diverged save that the user has not named."""
    if checkpoint.caveats.non_finite.tensors and ref.root:
        raise Mismatch(
            f"{ref.location} has NaN or infinity in {checkpoint.caveats.non_finite}. Nothing was changed.",
            remedy=f"{_way_back(checkpoint, ref, flag)} To take this one all the same, use {flag.format(ref.tag)}.",
        )


def _way_back(checkpoint: Checkpoint, ref: CheckpointRef, flag: str) -> str:
    root = ref.root or ref.location.parent
    iteration = checkpoint.iteration or 0
    record = RootReport.of(root).valid_record()
    local = record.last_finite.iteration if record and record.last_finite else -1
    if local > iteration:
        local = -1
    with suppress(CheckpointError):
        for tag, folder in reversed(save_roots.folders(root).items()):
            if isinstance(tag, int) and local <= tag < iteration and _is_finite(folder):
                choice = flag.format(tag) if ref.root else str(folder)
                return f"The last finite checkpoint is iteration {tag}: use it with {choice}."
    if local >= 0:
        return f"The last finite checkpoint is iteration {local}, in the local tier: use it with {flag.format(local)}."
    return "There is no earlier finite checkpoint beside it."


def _is_finite(folder: Location) -> bool:
    try:
        return not decode_non_finite(Manifest.read(folder).caveats, folder).tensors
    except CheckpointError:
        return False


def refuse_if_pruned(ref: CheckpointRef) -> None:
    """Raise `Pruned` if a save of ours has been pruned or replaced since it was found."""
    if ref.format == discovery.OURS:
        pruned.refuse_if_pruned(ref.location, ref.save_id)


@contextmanager
def with_recovery_hint(ref: CheckpointRef, flag: str) -> Iterator[None]:
    """Give a `CorruptCheckpoint` that is raised inside the remedy of `recovery_hint`, or raise `Pruned` instead."""
    try:
        yield
    except Pruned:
        raise
    except CorruptCheckpoint as error:
        raise error.with_remedy(recovery_hint(ref, flag)) from error
    except StorageError:  # NFS tells of a deleted file as a stale handle
        refuse_if_pruned(ref)
        raise


def recovery_hint(ref: CheckpointRef, flag: str) -> str:
    """Return advice on what to do about a damaged checkpoint.

    We never step back unasked: that would silently lose work.

    Raises:
        Pruned: It is not damaged, but gone.
    """
    refuse_if_pruned(ref)
    if ref.root is None or not isinstance(ref.tag, int):
        return "Restore the files from a copy, or use another checkpoint."
    deadline = time.monotonic() + _SEARCH_SECONDS
    for tag, folder in reversed(save_roots.folders(ref.root).items()):
        if not isinstance(tag, int) or tag >= ref.tag:
            continue
        try:
            is_good = _is_good(open_ref(discovery.ref_of(folder, tag, ref.root)), deadline)
        except CheckpointError:
            continue
        if is_good is not False:
            which = "good checkpoint" if is_good else "earlier checkpoint (`layerzero-ckpt verify` checks it)"
            return f"The newest {which} is iteration {tag}: use it with {flag.format(tag)}."
    return "There is no earlier good checkpoint: restore the files from a copy."


def _is_good(checkpoint: Checkpoint, deadline: float) -> bool | None:
    """Return whether a checkpoint is undamaged.

    Return None if it would take too long to tell, or its files are on other nodes.
    """
    if isinstance(checkpoint, NativeCheckpoint) and checkpoint.files.are_on_several_disks:
        return None
    checkpoint.check_files()
    size = sum(tensor.nbytes for tensors in checkpoint.tensors.values() for tensor in tensors.values())
    if size > _BYTES_PER_SECOND * (deadline - time.monotonic()):
        return None
    return next(checkpoint.problems(), None) is None
