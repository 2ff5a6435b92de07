"""The marks that keep retention from pruning a checkpoint whose weights later saves have left to it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable

from layerzero_ckpt.errors import CheckpointError, RootInUse, StorageError
from layerzero_ckpt.formats import local_record
from layerzero_ckpt.formats.native import manifest
from layerzero_ckpt.formats.native.commit import OWN_PIN, PIN_PREFIX
from layerzero_ckpt.formats.native.fence import Fence
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.tracker import tag_of
from layerzero_ckpt.io.locations import Location


def is_in_root(base: Location, root: Location) -> bool:
    """Return whether a checkpoint is one of this root's iterations."""
    return tag_of(base.name) is not None and base.parent.identity() == root.identity()


def pin(base: Location, root: Location, *, for_good: bool = False) -> bool:
    """Keep `base` from being pruned, since saves in `root` are going to need it.

    Within that root it stays while a kept save names it as its base, or else `for_good`. In another it always stays.

    Returns:
        Whether they can count on it. They cannot if it is gone, or is read-only beside a job that may prune it.
    """
    if base.stat() is None:
        return False
    if not isinstance(tag_of(base.name), int) or manifest.save_id_in(base) is None:  # nothing of ours prunes it
        return True
    name = OWN_PIN
    if for_good or not is_in_root(base, root):
        name = PIN_PREFIX + hashlib.sha256(os.fsencode(str(root))).hexdigest()[:16]
    try:
        if (base / name).stat() is None:
            (base / name).replace_with(os.fsencode(f"{root}\n"))
    except StorageError:
        return not Fence(base.parent).is_taken()
    return manifest.save_id_in(base) is not None


def require_not_needed(folder: Location) -> None:
    """Raise `RootInUse` if replacing this save would take the base, or the reference model, from other saves."""
    marks = sorted(name for name in folder.names() if name.startswith(PIN_PREFIX) and name != OWN_PIN)
    if marks:
        raise RootInUse(
            f"{folder} has weights that other saves depend on, and this save would replace it.",
            remedy=f"Save into another root. Or, if the saves in the root that {folder / marks[0]} names are "
            "no longer needed, delete that file.",
        )


def is_needed(folder: Location, staying: Iterable[Location]) -> bool:
    """Return whether a save is the base of another root's saves, or of a save in `staying`."""
    pins = {name for name in folder.names() if name.startswith(PIN_PREFIX)}
    if pins != {OWN_PIN}:
        return bool(pins)
    if (folder.parent / local_record.NAME).stat():  # what a local save needs is known only on the nodes
        return True
    for other in staying:
        try:
            if Manifest.read(other).about.get("base_in_root") == folder.name:
                return True
        except CheckpointError:  # no telling what it needs
            return True
    return False
