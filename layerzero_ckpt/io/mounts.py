"""What a folder is mounted from, and whether it has vanished, as under an unmount, or was only emptied or deleted."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from layerzero_ckpt.errors import RootVanished, StorageError
from layerzero_ckpt.io.locations import Location

_MOUNT_TABLE = Path("/proc/self/mounts")
# These rename a folder by copying its objects one by one.
_MOUNTED_BUCKETS = ("s3fs", "ossfs", "ossfs2", "cosfs", "goofys", "geesefs", "gcsfuse", "rclone")


class _FolderId(NamedTuple):
    device: int
    inode: int


class MountPoint:
    """The folder that is at a path now. For an object store, or a path with nothing at it, no check ever fails.

    Args:
        folder: The path.
        is_in_use: Tells whether a folder has contents such as this one's. An inode alone does not show a rename,
            since a deleted folder's goes to the next one that is made.
    """

    def __init__(self, folder: Location, is_in_use: Callable[[Location], bool]) -> None:
        self._folder = folder
        self._is_in_use = is_in_use
        self._own = _id_of(folder) if folder.renames else None
        self._parent = _id_of(folder.parent) if folder.renames else None
        self._changed = _change_time(folder) if folder.renames else 0

    def has_vanished(self) -> bool:
        """Return whether the folder is neither still there, nor has plainly been deleted and perhaps made anew."""
        if self._own is None:
            return False
        found = _id_of(self._folder)
        if found is None:
            return not self._was_deleted()
        if found.inode == self._own.inode:
            return self._is_uncovered(found)
        is_older = _change_time(self._folder) < self._changed  # such as the folder beneath a bind mount
        return found.device != self._own.device or is_older or not self._was_deleted()

    def require_present(self) -> None:
        """Raise `RootVanished` if the folder has vanished."""
        if not self.has_vanished():
            return
        raise RootVanished(
            f"{self._folder} is no longer the folder that this job has used: it was moved or replaced, or its file "
            "system is not mounted. Nothing was changed.",
            remedy="Bring it back, and save again. If it was emptied on purpose, remove the folder that is there now.",
        )

    def _is_uncovered(self, found: _FolderId) -> bool:
        """Return whether an unmount has exposed the folder beneath the mount point.

        A file system that is mounted again may get another device number, but never that of its parent.
        """
        assert self._own is not None
        parent = _id_of(self._folder.parent)
        was_mounted = self._parent is not None and self._parent.device != self._own.device
        return was_mounted and parent is not None and parent.device == found.device

    def _was_deleted(self) -> bool:
        parent = self._folder.parent
        if self._own is None or _id_of(parent) != self._parent or self._folder.is_link():
            return False
        try:
            heirs = [parent / name for name in parent.names() if _id_of(parent / name) == self._own]
            return not any(os.path.isdir(heir.path) and self._is_in_use(heir) for heir in heirs)
        except StorageError:  # a rename cannot be ruled out
            return False


def file_system_type(folder: Location) -> str | None:
    """Return the type of the file system that has or would have a folder, such as "nfs4", or None if unknown."""
    if not folder.renames or not _MOUNT_TABLE.exists():
        return None
    path = Path(os.path.realpath(folder.path))
    kinds = {}  # by mount point; a later mount covers an earlier one
    for line in _MOUNT_TABLE.read_bytes().splitlines():
        _, escaped, kind, *_ = os.fsdecode(line).split(" ")
        mount_point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped)
        if path.is_relative_to(mount_point):
            kinds[mount_point] = kind
    return kinds[max(kinds, key=len)] if kinds else None


def is_mounted_bucket(folder: Location) -> bool:
    """Tell whether a folder is in an object store whose mount has no atomic rename."""
    return (file_system_type(folder) or "").removeprefix("fuse.") in _MOUNTED_BUCKETS


def inode_of(folder: Location) -> int | None:
    """Return the number that a folder keeps when it is renamed or mounted elsewhere, or None if it is absent."""
    found = _id_of(folder)
    return found.inode if found else None


def _change_time(folder: Location) -> int:
    try:
        return os.stat(folder.path).st_ctime_ns
    except OSError:
        return 0


def _id_of(folder: Location) -> _FolderId | None:
    try:
        status = os.stat(folder.path)
    except OSError:
        return None
    return _FolderId(status.st_dev, status.st_ino)
