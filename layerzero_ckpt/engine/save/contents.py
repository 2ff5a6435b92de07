"""What a save holds, wherever it goes: each rank's file, and what rank 0 learns from the files for the manifest."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.save import finiteness
from layerzero_ckpt.engine.save.plan import SavePlan, TensorBytes
from layerzero_ckpt.engine.save.replicas import SharedChecksums, SharedValue, shared_checksums, unequal_shared
from layerzero_ckpt.engine.save.schema import NameAndPart
from layerzero_ckpt.formats.caveats import Caveats
from layerzero_ckpt.formats.checkpoint import Diverged
from layerzero_ckpt.formats.metadata import CheckpointMetadata, current_time
from layerzero_ckpt.formats.native.manifest import FileEntry
from layerzero_ckpt.io.locations import Location


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedSave:
    """All that a write needs, wherever it goes. For a background save, nothing in it belongs to the live job.

    Attributes:
        is_release: Whether its folder is `release`, and not an iteration's.
        is_local: Whether it goes to the local tier alone.
        save_id: If it is to have the same in two tiers.
        metadata: What the caller knows of the save. The write adds the rest.
        caveats: On rank 0. Which copies have diverged is known only after the write.
        values, shared_values, ema_in_optimizer: As in `Snapshot`.
        open_tensors: Gives access to the tensors' bytes. It is called in a step, so that its error is every rank's.
    """

    iteration: int
    is_release: bool
    is_local: bool = False
    save_id: str | None = None
    metadata: CheckpointMetadata
    caveats: Caveats
    plan: SavePlan
    values: Mapping[int, object]
    shared_values: Sequence[SharedValue]
    ema_in_optimizer: bool
    open_tensors: Callable[[], TensorBytes]


class WrittenFile(NamedTuple):
    """What a rank tells rank 0 of its file."""

    entry: FileEntry
    copy_checksums: list[int]
    shared_checksums: SharedChecksums
    ema_in_optimizer: bool
    non_finite: dict[NameAndPart, finiteness.Found]


def write_file(coordinator: Coordinator, save: PreparedSave, folder: Location, save_id: str, disk: int) -> WrittenFile:
    """Within a step: write this rank's file into the folder. `disk` is the rank that leads on its file system."""
    tensor_bytes = save.open_tensors()
    search = finiteness.Search(save.plan.schema.entries)

    def until_another_rank_fails(number: int) -> Iterator[memoryview]:
        for chunk in tensor_bytes(number):
            coordinator.check()
            yield chunk
            search.add(number, chunk)  # after the writer's copy, which leaves it in the processor's cache

    entry, checksums = save.plan.write(folder, save_id, save.values, until_another_rank_fails)
    return WrittenFile(
        entry=entry._replace(disk=disk),
        copy_checksums=checksums,
        shared_checksums=shared_checksums(save.shared_values),
        ema_in_optimizer=save.ema_in_optimizer,
        non_finite=search.result(),
    )


def find_diverged(plan: SavePlan, files: Sequence[WrittenFile]) -> Diverged:
    """On rank 0: the copies that differ between these files, and may. Raises `Mismatch` for those that may not."""
    diverged = plan.comparison.find_diverged([file.copy_checksums for file in files])
    for key, how in unequal_shared([file.shared_checksums for file in files]):
        diverged.setdefault(key.part, {})[key.name] = how
    return diverged


def full_metadata(save: PreparedSave, files: Sequence[WrittenFile]) -> CheckpointMetadata:
    """What the caller knew of the save, and what the write adds."""
    return dataclasses.replace(
        save.metadata,
        created=current_time(),
        versions={"layerzero-ckpt": _own_version(), "torch": str(torch.__version__)},
        has_optimizer=save.plan.schema.optimizer is not None,
        ema_in_optimizer=any(file.ema_in_optimizer for file in files),
    )


@functools.cache
def _own_version() -> str:
    try:
        return importlib.metadata.version("layerzero-ckpt")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
