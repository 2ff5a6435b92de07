"""Telling a folder that has vanished, as under an unmount, from one that somebody has emptied or deleted."""

from __future__ import annotations

import os
from typing import NamedTuple

from layerzero_ckpt.errors import RootVanished
from layerzero_ckpt.io.locations import Location


class _FolderId(NamedTuple):
    device: int
    inode: int


class MountPoint:
    """The folder that is at a path now. For an object store, or a path with nothing at it, no check ever fails."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._own = _id_of(folder) if folder.renames else None
        self._parent = _id_of(folder.parent) if folder.renames else None

    def require_present(self) -> None:
        """Raise `RootVanished` unless the same folder is still there, or has plainly been deleted."""
        if self._own is None:
            return
        found = _id_of(self._folder)
        is_same = found is not None and found.inode == self._own.inode and not self._is_uncovered(found)
        if is_same or (found is None and self._was_deleted()):
            return
        raise RootVanished(
            f"{self._folder} is no longer the folder that this job has used: it was moved or replaced, or its file "
            "system is not mounted. Nothing was changed.",
            remedy="Bring it back, and save again. If it was emptied on purpose, remove the folder that is there now.",
        )

    def _is_uncovered(self, found: _FolderId) -> bool:
        """A file system that is mounted again may get another device number, but never that of its parent."""
        assert self._own is not None
        parent = _id_of(self._folder.parent)
        was_mounted = self._parent is not None and self._parent.device != self._own.device
        return was_mounted and parent is not None and parent.device == found.device

    def _was_deleted(self) -> bool:
        parent = self._folder.parent
        if self._own is None or _id_of(parent) != self._parent or self._folder.is_link():
            return False
        was_renamed = any(_id_of(parent / name) == self._own for name in parent.names())
        return not was_renamed


def inode_of(folder: Location) -> int | None:
    """Return the number that a folder keeps when it is renamed or mounted elsewhere. None if it is absent."""
    found = _id_of(folder)
    return found.inode if found else None


def _id_of(folder: Location) -> _FolderId | None:
    try:
        status = os.stat(folder.path)
    except OSError:
        return None
    return _FolderId(status.st_dev, status.st_ino)
