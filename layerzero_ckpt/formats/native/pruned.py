"""Telling a checkpoint that was pruned under its reader from one that is damaged."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from layerzero_ckpt.errors import CorruptCheckpoint, Pruned, StorageError
from layerzero_ckpt.formats.native import manifest
from layerzero_ckpt.io.locations import Location


def refuse_if_pruned(folder: Location, save_id: str | None) -> None:
    """Raise `Pruned` if a folder that had a manifest no longer holds the save with this id.

    Pruning takes the manifest first, so a file that is missing beside it is damage.
    """
    try:
        present_id = manifest.save_id_in(folder)
        has_manifest = present_id is not None or (folder / manifest.NAME).stat() is not None
    except StorageError:
        return
    is_replaced = None not in (save_id, present_id) and present_id != save_id
    if is_replaced or not has_manifest:
        fate = "replaced by another save" if is_replaced else "pruned or replaced"
        raise Pruned(
            f"{folder} was {fate} while it was being read. Nothing is damaged.",
            remedy="Try again. A job does not prune a checkpoint that a link in its root points at.",
        )


@contextmanager
def unless_pruned(folder: Location, save_id: str | None) -> Iterator[None]:
    """Raise `Pruned` in place of an error that comes from the pruning of the save."""
    try:
        yield
    except (CorruptCheckpoint, StorageError):
        refuse_if_pruned(folder, save_id)
        raise
