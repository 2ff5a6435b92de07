"""Publishing a save so that a kill at any moment leaves a whole checkpoint, and clearing what kills leave behind.

File system: write into a sibling folder, move the old one aside, rename the new one in.
Object store: write in place, or under a new prefix if the place is taken; the manifest switches to it.
"""

from __future__ import annotations

import os
import re
import threading
import time
import uuid
import weakref
from dataclasses import replace

from ..errors import CheckpointError
from . import manifest as manifests
from .locations import Location
from .manifest import Manifest
from .remote import RemotePath
from .tracker import NAME as TRACKER
from .tracker import Tag, folder_name, tag_of

RANK_FILE = re.compile(r"model_(0|[1-9][0-9]{0,8})\.pt")
# A folder with this mark is being filled or emptied: rank files there that no manifest lists are litter.
UNFINISHED = ".unfinished"
_SAVE_ID = re.compile(r"[0-9a-f]{32}")
_SIBLING = re.compile(r"\.(iter_[0-9]+|release)\.([0-9a-f]{32})\.(saving|replaced)")
_TEMPORARY = re.compile(rf"\.{re.escape(TRACKER)}\.[0-9a-f]{{16}}\.tmp")
_PROBE = re.compile(r"\.probe\.([0-9]{1,12})\.[0-9a-f]{32}")
_PROBE_SECONDS = 24 * 3600  # a younger one may belong to a job that is starting, on a node with another clock


class _Process:
    """A Checkpointer that was never closed may still be tidying up when the next one saves into its root."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self.lock = threading.Lock()
        self.saving: weakref.WeakSet[Commit] = weakref.WeakSet()


_process = _Process()


def probe_name() -> str:
    """For the folder in which a starting job's ranks leave their marks."""
    return f".probe.{int(time.time())}.{uuid.uuid4().hex}"


def _is_abandoned_probe(name: str) -> bool:
    return bool((found := _PROBE.fullmatch(name)) and int(found[1]) < time.time() - _PROBE_SECONDS)


def siblings(root: Location, state: str) -> list[tuple[Tag, Location]]:
    """The folders of saves that are `saving`, or that were `replaced` by a save of the same iteration."""
    found = ((_SIBLING.fullmatch(name), name) for name in sorted(root.entries()))
    tagged = ((tag_of(match[1]), name) for match, name in found if match and match[3] == state)
    return [(tag, root / name) for tag, name in tagged if tag is not None]


class Commit:
    """One save. Every rank writes into `workplace`; one rank on each file system does the rest, in the order below."""

    def __init__(self, root: Location, tag: Tag, save_id: str) -> None:
        self.root, self.folder, self.save_id = root, root / folder_name(tag), save_id
        self._aside = root / f".{self.folder.name}.{save_id}.replaced"
        self._sealed = False

    def begin(self) -> str:
        """Returns the workplace, relative to the root."""
        with _process.lock:
            _process.saving.add(self)
        if self.root.renames:
            for _, workplace in siblings(self.root, "saving"):  # a killed save may be what fills the disk
                if (workplace / manifests.NAME).stat() is None:
                    workplace.remove()
            relative = f".{self.folder.name}.{self.save_id}.saving"
        else:
            self.folder.make_folder()
            taken = any(name == manifests.NAME or RANK_FILE.fullmatch(name) for name in self.folder.entries())
            (self.folder / (f"{UNFINISHED}.{self.save_id}" if taken else UNFINISHED)).replace_with(b"")
            relative = f"{self.folder.name}/{self.save_id}" if taken else self.folder.name
        self.workplace = self.root / relative
        self.workplace.make_folder()
        return relative

    def seal(self, manifest: Manifest) -> None:
        """Once all rank files are durable."""
        if self.root.renames:
            data = manifest.dumps()
            with (self.workplace / manifests.NAME).create(len(data)) as sink:
                sink.write(data)
            self.workplace.sync_folder()
        else:
            prefix = "" if self.workplace.path == self.folder.path else f"{self.save_id}/"
            files = [entry._replace(path=prefix + entry.path) for entry in manifest.files]
            data, self._sealed = replace(manifest, files=files).dumps(), True
            (self.folder / manifests.NAME).replace_with(data)

    def swap(self) -> None:
        """Once every file system is sealed. The tracker moves after every one has swapped."""
        self._sealed = True
        if self.root.renames:
            if self.folder.stat() or self.folder.is_link():
                self.folder.rename(self._aside)
            self.workplace.rename(self.folder)
            self.root.sync_folder()

    def abandon(self) -> None:
        """Give back the space of a failed save, unless a reader may already count on it."""
        with _process.lock:
            _process.saving.discard(self)
        if not self._sealed and hasattr(self, "workplace"):
            if self.root.renames:
                self.workplace.remove()
            else:
                _finish_clearing(self.folder)


def clear_leftovers(root: Location, *, look_inside: bool) -> None:
    """Only for the root's writer, between its saves."""
    for tag, aside in siblings(root, "replaced"):
        folder = root / folder_name(tag)
        if folder.stat() is None:
            aside.rename(folder)
            root.sync_folder()
            continue
        for name in () if aside.is_link() else aside.entries():
            ours = name == manifests.NAME or name.startswith(UNFINISHED) or RANK_FILE.fullmatch(name)
            if not ours and (folder / name).stat() is None:
                (aside / name).rename(folder / name)  # what others put beside the old save stays
        aside.remove()
    for _, workplace in siblings(root, "saving"):
        workplace.remove()
    for name, entry in root.entries().items():
        if _TEMPORARY.fullmatch(name) or _is_abandoned_probe(name):
            (root / name).remove()
        elif look_inside and entry.is_folder and tag_of(name) is not None:
            _finish_clearing(root / name)
            (root / name).remove_if_empty()


def finish(commit: Commit, *, first: bool) -> None:
    """After the tracker has moved. Earlier runs' litter inside other folders is looked for once."""
    with _process.lock:
        _process.saving.discard(commit)
        if all(str(other.root) != str(commit.root) for other in _process.saving):
            _finish_clearing(commit.folder)
            clear_leftovers(commit.root, look_inside=first)


def delete_checkpoint(folder: Location) -> None:
    """Unpublish it, then delete our files. Anything else in the folder stays."""
    with (folder / UNFINISHED).create(0):
        pass
    folder.sync_folder()
    (folder / manifests.NAME).remove()
    folder.sync_folder()
    _finish_clearing(folder)


def _finish_clearing(folder: Location) -> None:
    entries = folder.entries()
    if not (marks := [name for name in entries if name.startswith(UNFINISHED)]):
        return
    listed = set()
    if manifests.NAME in entries:
        try:
            listed = {entry.path.partition("/")[0] for entry in Manifest.read(folder).files}
        except CheckpointError:
            return  # no telling what is litter
    if isinstance(folder, RemotePath):
        folder.abort_uploads()
    for name in entries.keys() - listed:
        if _SAVE_ID.fullmatch(name) or (RANK_FILE.fullmatch(name) and (listed or UNFINISHED in marks)):
            (folder / name).remove()
    for name in marks:
        (folder / name).remove()
    folder.remove_if_empty()
