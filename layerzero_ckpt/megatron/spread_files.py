"""A stock checkpoint that was saved without shared storage, so that each node has only its own ranks' files."""

from __future__ import annotations

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.errors import CorruptCheckpoint, Mismatch
from layerzero_ckpt.formats import discovery, tracker
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.metadata import ParallelLayout
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import stock_fit, versions
from layerzero_ckpt.serialization.archives import Archive

_REMEDY = "Resume on the layout and the nodes of the save, or copy all its files into one folder that every node sees."


def is_spread(coordinator: Coordinator, ref: CheckpointRef) -> bool:
    """Return whether the ranks see different mp_rank folders. All ranks must call this."""

    def rank_folders() -> frozenset[str]:
        return frozenset(name for name in ref.location.names() if name.startswith(discovery.MEGATRON_FOLDER_PREFIX))

    return ref.format == discovery.MEGATRON and coordinator.all_reduce(rank_folders, lambda seen: len(set(seen)) > 1)


def own_files(
    coordinator: Coordinator, ref: CheckpointRef, layout: ParallelLayout, *, with_optimizer: bool
) -> list[Location]:
    """Return the files that Megatron's loader will read on this rank. All ranks must call this.

    Raises:
        Mismatch: Some rank lacks its file or the tracker, or the save had another layout or packing.
        CorruptCheckpoint: The nodes' files are of different saves.
    """
    from megatron.core import mpu

    is_release = ref.tag == tracker.RELEASE
    root = ref.location.parent
    file = locate(versions.checkpointing().get_checkpoint_name(str(root), 0 if is_release else ref.tag, is_release))
    summary = f"{ref.location} is spread over the nodes' own disks"

    def identify_save() -> tuple[object, ...]:
        if not file.stat():
            raise Mismatch(f"{summary}, and {file} is not on this rank's.", remedy=_REMEDY)
        if not (root / tracker.NAME).stat():
            raise Mismatch(f"{summary}, and this rank's has no {tracker.NAME}.", remedy="Copy that to every node.")
        document = Archive(file).document
        args = StoredState.from_document(document).arguments()
        if not stock_fit.has_same_layout(args, layout):
            raise Mismatch(f"{summary}, and was saved on another layout.", remedy=_REMEDY)
        if with_optimizer:
            stock_fit.require_same_packing(ref.location, args)
        return document.get("iteration"), args.get("seed"), args.get("consumed_train_samples")

    def require_one_save(saves: list[tuple[object, ...]]) -> None:
        if any(save != saves[0] for save in saves):
            raise CorruptCheckpoint(f"{summary}, whose files are of different saves.")

    coordinator.all_reduce(identify_save, require_one_save)
    if mpu.get_data_parallel_rank() > 0:  # it is sent its share of the distributed optimizer
        return [file]
    return [file.parent / name for name in sorted(file.parent.names()) if name.endswith(".pt")]
