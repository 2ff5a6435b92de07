"""All ranks find and open the same checkpoint, also where each node sees only its own files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, Pruned
from layerzero_ckpt.formats import discovery, registry, tracker
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.mindspeed import reader as mindspeed
from layerzero_ckpt.formats.mindspeed.files import MindSpeedFile
from layerzero_ckpt.formats.mindspeed.layout import RecoveredLayout
from layerzero_ckpt.formats.mindspeed.summary import RankSummary
from layerzero_ckpt.formats.native import manifest
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.native.reader import NativeCheckpoint, open_native
from layerzero_ckpt.formats.registry import OpenedCheckpoint
from layerzero_ckpt.io.locations import Location, is_in_another_store, is_url
from layerzero_ckpt.io.stores import locate


class _Choice(NamedTuple):
    """Rank 0's choice, without its path: other nodes may see the same root under another."""

    folder_name: str | None  # within the save root; None if the path names the checkpoint itself
    format: str
    tag: int | str | None
    save_id: str | None


def find_together(
    coordinator: Coordinator, source: Location, iteration: int | None, flag: str, *, warn: bool = True
) -> CheckpointRef | None:
    """A step of all ranks, in which rank 0 runs `discovery.find` for all. None if there is no checkpoint."""

    def choose() -> _Choice | None:
        ref = discovery.find(source, iteration, flag, warn=warn)
        if ref is None:
            return None
        return _Choice(ref.location.name if ref.root else None, ref.format, ref.tag, ref.save_id)

    choice = coordinator.run_on_rank_0(choose)
    if choice is None:
        coordinator.run_on_all(lambda: _refuse_if_only_here(coordinator, source))
        return None
    if choice.folder_name is None:
        return CheckpointRef(source, choice.format, choice.tag, save_id=choice.save_id)
    return CheckpointRef(source / choice.folder_name, choice.format, choice.tag, source, choice.save_id)


def find_recorded(coordinator: Coordinator, place: str | None, seen_from: Location) -> CheckpointRef | None:
    """Find the checkpoint at a place that the save in `seen_from` has recorded. Steps of all ranks.

    Returns:
        None if it is gone, or is in another kind of store: a file cannot send us there.
    """
    if place is None or is_in_another_store(place, seen_from):
        return None
    # In the same store, the save's own credentials serve.
    location = seen_from.at(place.partition("://")[2]) if is_url(place) else locate(place)
    if not coordinator.run_on_rank_0(lambda: location.stat() is not None):
        return None
    ref = find_together(coordinator, location, None, "{}", warn=False)
    if ref and ref.root is None and ref.tag is not None and location.name == tracker.folder_name(ref.tag):
        return ref._replace(root=location.parent)  # Megatron's loader takes only a root
    return ref


def open_together(
    coordinator: Coordinator, ref: CheckpointRef, iteration: int | None, flag: str, *, will_train: bool = False
) -> OpenedCheckpoint:
    """Open what `find_together` has found. Steps of all ranks, which share the work of checking its files.

    Raises:
        Mismatch: The job `will_train` from it, it has NaN or infinity, and the user has not named its iteration.
    """
    checkpoint: Checkpoint
    with with_recovery_hint(coordinator, ref, flag):
        if ref.format == discovery.OURS:
            checkpoint = _open_native(coordinator, ref)
        elif ref.format == discovery.MINDSPEED:
            checkpoint = _open_mindspeed(coordinator, ref.location)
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
    """`registry.with_recovery_hint` around steps of all ranks. Rank 0 alone looks for a good checkpoint."""
    try:
        yield
    except Pruned:
        raise
    except CorruptCheckpoint as error:
        hint = coordinator.run_on_rank_0(lambda: registry.recovery_hint(ref, flag))
        raise error.with_remedy(hint) from error


def _refuse_if_only_here(coordinator: Coordinator, source: Location) -> None:
    if not coordinator.is_rank_0 and (source / tracker.NAME).stat():
        raise CorruptCheckpoint(
            f"{source} holds a checkpoint on this rank's disk, but none on rank 0's.",
            remedy="Start the ranks on the nodes that saved it, or copy all its files into one folder.",
        )


def _open_native(coordinator: Coordinator, ref: CheckpointRef) -> NativeCheckpoint:
    save_id = coordinator.run_on_rank_0(lambda: Manifest.read(ref.location).identity.save_id)

    def open_here() -> NativeCheckpoint:
        is_in_place = manifest.save_id_in(ref.location) == save_id  # spares each rank a second reading of all of it
        checkpoint = open_native(ref.location if is_in_place else _folder_of_save(ref, save_id))
        if checkpoint.files.manifest.identity.save_id != save_id:
            raise CorruptCheckpoint(f"{checkpoint.location} is from another save than rank 0's.")
        checkpoint.check_files(range(coordinator.rank, len(checkpoint.files), coordinator.size))
        return checkpoint

    return coordinator.run_on_all(open_here)


def _folder_of_save(ref: CheckpointRef, save_id: str) -> Location:
    """This rank's folder of the save that rank 0 has chosen."""
    problem = f"{ref.location} on this rank's disk is from another save than rank 0's."
    try:
        if Manifest.read(ref.location).identity.save_id == save_id:
            return ref.location
    except CheckpointError as error:
        problem = f"{error} Rank 0 sees it; this rank must too."
    if ref.root is not None and ref.tag is not None:  # on a node's own disk, a kill may have come around its swap
        folder = discovery.folder_of_save(ref.root, ref.tag, save_id)
        if folder.path != ref.location.path:
            return folder
    raise CorruptCheckpoint(problem)


def _open_mindspeed(coordinator: Coordinator, folder: Location) -> mindspeed.MindSpeedCheckpoint:
    """These files have no manifest, so the ranks share the work of reading what is in them."""
    files: dict[int, MindSpeedFile] = {}

    def share_out(_: object) -> list[list[int]]:
        shares: list[list[int]] = [[] for _ in range(coordinator.size)]
        for rank in mindspeed.ranks_in(folder):
            shares[rank % coordinator.size].append(rank)
        return shares

    own_share = coordinator.reduce_scatter(lambda: None, share_out)

    def summarise() -> dict[int, RankSummary]:
        files.update(mindspeed.open_files(folder, own_share))
        return {rank: file.summary for rank, file in files.items()}

    def combine(shares: list[dict[int, RankSummary]]) -> RecoveredLayout:
        summaries: dict[int, RankSummary] = {}
        for share in shares:
            summaries.update(share)
        return mindspeed.recover_layout(folder, summaries)

    layout = coordinator.all_reduce(summarise, combine)
    return coordinator.run_on_all(lambda: mindspeed.checkpoint_of(folder, layout, files))
