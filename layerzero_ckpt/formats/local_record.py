"""The file in a durable root that names the run's save on the nodes' own disks.

A resume takes no local save but one that this file names, so nothing stale or foreign on a node can pass for the run's.
"""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from layerzero_ckpt.errors import CheckpointError, treat_as_corrupt
from layerzero_ckpt.formats import save_roots, tracker
from layerzero_ckpt.formats.metadata import SaveIdentity
from layerzero_ckpt.formats.native import manifest
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization.json_files import read_json, require, to_json

NAME = "latest_local_save.json"
_MAX_BYTES = 1 << 20
_FOLDER = re.compile(r"run_[0-9a-f]{16}")


class RootState(NamedTuple):
    """Enough of a durable root to tell that it has since been saved into, rewound or emptied."""

    current: str | None  # the folder that a resume would take
    save_id: str | None  # of the save in it
    later: list[str]  # the ids of the finished saves of later iterations

    @classmethod
    def of(cls, root: Location) -> RootState:
        """Return the present state. Raise what `save_roots.find` raises."""
        ref = save_roots.find(root, None, "{}")
        if ref is None or ref.tag is None:
            return cls(None, None, [])
        start = ref.tag if isinstance(ref.tag, int) else -1
        later = [folder for tag, folder in save_roots.folders(root).items() if isinstance(tag, int) and tag > start]
        return cls(tracker.folder_name(ref.tag), ref.save_id, list(filter(None, map(manifest.save_id_in, later))))


class LocalRecord(NamedTuple):
    """The content of the file. The names of the fields are its keys."""

    number: int  # grows with each record of a root, whose nodes may each have a disk of their own
    folder: str  # the run's, within each node's local folder
    save: SaveIdentity
    last_finite: SaveIdentity | None  # another than `save` only if that has NaN or infinity
    parent: SaveIdentity | None  # the durable save that the run last wrote or resumed from
    root: RootState  # when this was written
    begun: SaveIdentity | None = None  # a durable save that is under way, with 0 for its sequence
    chosen_start: int | None = None  # as in a manifest

    def holds_for(self, state: RootState) -> bool:
        """Return whether nothing has happened in the root since, but for the save that was under way."""
        begun = {self.begun.save_id} if self.begun else set()
        if state.save_id in begun:
            return True
        new_saves = set(state.later) - set(self.root.later) - begun
        return (state.current, state.save_id) == (self.root.current, self.root.save_id) and not new_saves

    def dumps(self) -> bytes:
        """Return the record as the bytes of its file."""
        body = {name: value._asdict() if hasattr(value, "_asdict") else value for name, value in self._asdict().items()}
        return json.dumps({**body, "crc": crc32(to_json(body))}, indent=1).encode() + b"\n"

    @classmethod
    def read(cls, root: Location) -> LocalRecord | None:
        """Read a save root's record, or return None if it has none. Raises CorruptCheckpoint if it is damaged."""
        file = root / NAME
        if file.stat() is None:
            return None
        body: Any = read_json(file, _MAX_BYTES)
        with treat_as_corrupt(file):
            if body.pop("crc") != crc32(to_json(body)):
                raise ValueError("checksum mismatch")
            require(bool(_FOLDER.fullmatch(body["folder"])), "the folder")
            return cls(
                number=int(body["number"]),
                folder=body["folder"],
                save=SaveIdentity(**body["save"]),
                last_finite=SaveIdentity(**body["last_finite"]) if body["last_finite"] else None,
                parent=SaveIdentity(**body["parent"]) if body["parent"] else None,
                root=RootState(**body["root"]),
                begun=SaveIdentity(**body["begun"]) if body.get("begun") else None,
                chosen_start=body.get("chosen_start"),
            )


def folder_on_node(local: Location, record: LocalRecord, save: SaveIdentity) -> Location:
    """Find where this node's local folder has one of the record's saves, or else would have it.

    The last finite save can be from before the root was copied, and is then in another folder than the newest.
    """
    names = [record.folder]
    if save != record.save:
        with suppress(CheckpointError):
            names += filter(_FOLDER.fullmatch, local.names())
    folders = [save_roots.folder_of_save(local / name, save.iteration, save.save_id) for name in names]
    return next((folder for folder in folders if manifest.save_id_in(folder) == save.save_id), folders[0])
