"""The probe at set-up that shows whether every rank can write the save folder, and which ranks share a file system."""

from __future__ import annotations

from contextlib import suppress

from layerzero_ckpt.errors import StorageError
from layerzero_ckpt.formats.native.commit import probe_name
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.runtime.coordinator import Coordinator


def find_disks(coordinator: Coordinator, root: Location) -> list[int]:
    """For each rank, the lowest rank that sees the same files. Steps of all ranks.

    Raises:
        StorageError: Some rank cannot write into the root.
    """
    folder = root / coordinator.run_on_root(probe_name)

    def leave_mark() -> None:
        try:
            folder.make_folder()
            (folder / str(coordinator.rank)).replace_with(b"")
        except StorageError as error:
            raise StorageError(f"The save folder {root} cannot be written: {error}") from error

    def lowest_rank_seen() -> int:
        ranks = [int(name) for name in folder.names() if name.isdigit()]
        if coordinator.rank not in ranks:
            raise StorageError(f"A file written into {folder} has vanished. Is something else clearing {root}?")
        return min(ranks)

    try:
        coordinator.run_on_all(leave_mark)
        return coordinator.all_reduce(lowest_rank_seen, list)
    finally:
        with suppress(StorageError):
            (folder / str(coordinator.rank)).remove()
        coordinator.barrier()
        folder.remove_if_empty()
