"""The probe at set-up that shows whether every rank can write the save folder, and which ranks share a file system."""

from __future__ import annotations

from contextlib import suppress

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.errors import StorageError
from layerzero_ckpt.formats.native.commit import probe_name
from layerzero_ckpt.io.locations import Location

_BRANCHES = 16  # the marks form a tree, so that no rank lists those of all the others


def find_disks(coordinator: Coordinator, root: Location) -> list[int]:
    """For each rank, the lowest rank that sees the same files. Steps of all ranks.

    Raises:
        StorageError: Some rank cannot write into the root, or its folders cannot be renamed.
    """
    probe = root / coordinator.run_on_rank_0(probe_name)
    digits = _digits(coordinator.rank, coordinator.size)
    mark = probe / "/".join(map(str, digits))

    def leave_mark() -> None:
        try:
            mark.parent.make_folder()
            mark.replace_with(b"")
        except StorageError as error:
            raise StorageError(f"The save folder {root} cannot be written: {error}") from error

    def lowest_rank_seen() -> int:
        folder = probe
        lowest = 0
        for _ in digits:
            branches = [int(name) for name in folder.names() if name.isdigit()]
            if not branches or mark.stat() is None:
                raise StorageError(f"A file written into {probe} has vanished. Is something else clearing {root}?")
            folder /= str(min(branches))
            lowest = lowest * _BRANCHES + min(branches)
        if lowest == coordinator.rank and root.renames:
            _try_rename(probe, root)
        return lowest

    try:
        coordinator.run_on_all(leave_mark)
        disks = coordinator.all_reduce(lowest_rank_seen, list)
    except StorageError:
        _clear(coordinator, mark, depth=len(digits))
        raise
    _clear(coordinator, mark, depth=len(digits))
    return disks


def _digits(rank: int, size: int) -> list[int]:
    """A rank's number in base `_BRANCHES`, with as many digits as the highest needs."""
    digits = [rank % _BRANCHES]
    while _BRANCHES ** len(digits) < size:
        digits.insert(0, rank // _BRANCHES ** len(digits) % _BRANCHES)
    return digits


def _try_rename(probe: Location, root: Location) -> None:
    before = probe / "before"
    after = probe / "after"
    try:
        before.make_folder()
        (before / "file").replace_with(b"")
        before.rename(after)
    except StorageError as error:
        raise StorageError(
            f"A folder in {root} cannot be renamed, and every save ends with that: {error}",
            remedy="If it is a mounted object store, pass its URL instead, such as s3://bucket/run.",
        ) from error
    finally:
        with suppress(StorageError):
            before.remove()
            after.remove()


def _clear(coordinator: Coordinator, mark: Location, depth: int) -> None:
    """The last rank to leave a folder removes it."""
    with suppress(StorageError):
        mark.remove()
    coordinator.barrier()
    for _ in range(depth):
        mark = mark.parent
        mark.remove_if_empty()
