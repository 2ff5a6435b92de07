"""Opening one checkpoint on all ranks, also where each node sees only its own files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.peer_files import SpreadPath
from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, Pruned
from layerzero_ckpt.formats import discovery, registry, save_roots
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.native import manifest
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.native.reader import NativeCheckpoint, open_native
from layerzero_ckpt.formats.registry import OpenedCheckpoint
from layerzero_ckpt.io.locations import Location


def open_together(
    coordinator: Coordinator, ref: CheckpointRef, iteration: int | None, flag: str, *, will_train: bool = False
) -> OpenedCheckpoint:
    """Open a checkpoint on all ranks, which share the work of checking its files.

    Raises:
        Mismatch: The job `will_train` from it, it has NaN or infinity, and the user has not named its iteration.
    """
    checkpoint: Checkpoint
    with with_recovery_hint(coordinator, ref, flag):
        if ref.format == discovery.OURS:
            checkpoint = _open_native(coordinator, ref)
        elif ref.format == discovery.MINDSPEED:
            from layerzero_ckpt.engine.load.opening_mindspeed import open_mindspeed_together

            checkpoint = open_mindspeed_together(coordinator, ref.location)
        else:
            checkpoint = coordinator.run_on_all(lambda: registry.open_ref(ref))
    registry.check_iteration(checkpoint, ref, iteration)
    if will_train and iteration is None and checkpoint.caveats.non_finite.tensors:
        coordinator.run_on_rank_0(lambda: registry.refuse_if_not_finite(checkpoint, ref, flag))
    if coordinator.is_rank_0:
        registry.show_warnings(checkpoint)
        registry.warn_if_not_finite(checkpoint, ref, flag)
    return OpenedCheckpoint(checkpoint, ref)


@contextmanager
def with_recovery_hint(coordinator: Coordinator, ref: CheckpointRef, flag: str) -> Iterator[None]:
    """Add the name of a good checkpoint to a `CorruptCheckpoint` from the block. All ranks must enter it."""
    try:
        yield
    except Pruned:
        raise
    except CorruptCheckpoint as error:
        refuse_if_pruned_anywhere(coordinator, [ref])
        hint = coordinator.run_on_rank_0(lambda: registry.recovery_hint(ref, flag))
        raise error.with_remedy(hint) from error


def refuse_if_pruned_anywhere(coordinator: Coordinator, refs: Sequence[CheckpointRef]) -> None:
    """Raise `Pruned` on all ranks if one of these saves is gone. Each node clears its own disk, in its own time."""

    def look() -> None:
        for ref in refs:
            if coordinator.is_rank_0 or isinstance(ref.location, SpreadPath):
                registry.refuse_if_pruned(ref)

    coordinator.run_on_all(look)


def _open_native(coordinator: Coordinator, ref: CheckpointRef) -> NativeCheckpoint:
    def read_save_id() -> str:
        save_id = Manifest.read(ref.location).identity.save_id
        if save_id != ref.save_id:  # what the job knows of its run is true only of the save that was chosen
            registry.refuse_if_pruned(ref)
        return save_id

    save_id = coordinator.run_on_rank_0(read_save_id)

    def open_here() -> NativeCheckpoint:
        is_in_place = manifest.save_id_in(ref.location) == save_id  # spares each rank a second reading of all of it
        checkpoint = open_native(ref.location if is_in_place else _folder_of_save(ref, save_id))
        if checkpoint.files.manifest.identity.save_id != save_id:
            raise CorruptCheckpoint(f"{checkpoint.location} is from another save than rank 0's.")
        checkpoint.check_files(range(coordinator.rank, len(checkpoint.files), coordinator.size))
        return checkpoint

    return coordinator.run_on_all(open_here)


def _folder_of_save(ref: CheckpointRef, save_id: str) -> Location:
    """Return this rank's folder of the save that rank 0 has chosen."""
    problem = f"{ref.location} on this rank's disk is from another save than rank 0's."
    try:
        if Manifest.read(ref.location).identity.save_id == save_id:
            return ref.location
    except CheckpointError as error:
        problem = f"{error} Rank 0 sees it; this rank must too."
    if ref.root is not None and ref.tag is not None:  # on a node's own disk, a kill may have come around its swap
        folder = save_roots.folder_of_save(ref.root, ref.tag, save_id)
        if folder.path != ref.location.path:
            return folder
    raise CorruptCheckpoint(problem)
