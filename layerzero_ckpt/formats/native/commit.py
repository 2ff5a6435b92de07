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

from layerzero_ckpt.errors import CheckpointError
from layerzero_ckpt.formats.native import manifest as manifests
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.tracker import NAME as TRACKER
from layerzero_ckpt.formats.tracker import Tag, folder_name, tag_of
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.io.remote import RemotePath

RANK_FILE = re.compile(r"model_(0|[1-9][0-9]{0,8})\.pt")
# A folder with this mark is being filled or emptied: rank files there that no manifest lists are leftovers.
UNFINISHED = ".unfinished"
# The states of a hidden folder beside an iteration's own.
SAVING = "saving"
REPLACED = "replaced"  # by a later save of the same iteration

_SAVE_ID = re.compile(r"[0-9a-f]{32}")
_SIBLING = re.compile(rf"\.(?P<folder>iter_[0-9]+|release)\.[0-9a-f]{{32}}\.(?P<state>{SAVING}|{REPLACED})")
_TEMPORARY_TRACKER = re.compile(rf"\.{re.escape(TRACKER)}\.[0-9a-f]{{16}}\.tmp")
_PROBE = re.compile(r"\.probe\.(?P<time>[0-9]{1,12})\.[0-9a-f]{32}")
_PROBE_SECONDS = 24 * 3600  # a younger one may belong to a job that is starting, on a node with another clock


class _OpenCommits:
    """This process's saves in progress.

    A Checkpointer that was never closed may still be clearing leftovers when the next one saves into its root.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.lock = threading.Lock()
        self.commits: weakref.WeakSet[Commit] = weakref.WeakSet()


_open_commits = _OpenCommits()


def probe_name() -> str:
    """A new name for the folder in which a starting job's ranks leave marks, to find who shares a file system."""
    return f".probe.{int(time.time())}.{uuid.uuid4().hex}"


def _is_abandoned_probe(name: str) -> bool:
    match = _PROBE.fullmatch(name)
    return match is not None and int(match["time"]) < time.time() - _PROBE_SECONDS


def siblings(root: Location, state: str) -> list[tuple[Tag, Location]]:
    """The hidden folders in a save root that are `SAVING` or `REPLACED`, each with its iteration."""
    folders = []
    for name in sorted(root.names()):
        match = _SIBLING.fullmatch(name)
        tag = tag_of(match["folder"]) if match and match["state"] == state else None
        if tag is not None:
            folders.append((tag, root / name))
    return folders


class Commit:
    """The publishing of one save.

    One rank on each file system calls `begin`, `seal` and `swap`, then writes the tracker and calls `finish`; or, after
    an error, `abandon`. No rank may take a step before all have taken the one before. The steps raise StorageError.

    Attributes:
        root: The save root.
        folder: The iteration's folder, which readers look for.
    """

    def __init__(self, root: Location, tag: Tag, save_id: str) -> None:
        self.root = root
        self.folder = root / folder_name(tag)
        self.save_id = save_id
        self._work_folder: Location | None = None
        self._may_be_visible = False

    def begin(self) -> str:
        """Creates the folder that the ranks write their files into, and returns its path relative to the root."""
        with _open_commits.lock:
            _open_commits.commits.add(self)
        relative_path = self._begin_beside() if self.root.renames else self._begin_in_place()
        self._work_folder = self.root / relative_path
        self._work_folder.make_folder()
        return relative_path

    def _begin_beside(self) -> str:
        for _, folder in siblings(self.root, SAVING):  # a killed save may be what fills the disk
            if (folder / manifests.NAME).stat() is None:
                folder.remove()
        return self._sibling_name(SAVING)

    def _begin_in_place(self) -> str:
        self.folder.make_folder()
        is_taken = any(name == manifests.NAME or RANK_FILE.fullmatch(name) for name in self.folder.entries())
        if is_taken:
            (self.folder / f"{UNFINISHED}.{self.save_id}").replace_with(b"")
            return f"{self.folder.name}/{self.save_id}"
        (self.folder / UNFINISHED).replace_with(b"")
        return self.folder.name

    def seal(self, manifest: Manifest) -> None:
        """Writes the manifest, once all rank files are durable. In an object store this publishes the save."""
        work_folder = self._work_folder
        assert work_folder is not None, "begin() comes first"
        if self.root.renames:
            data = manifest.dumps()
            with (work_folder / manifests.NAME).create(len(data)) as sink:
                sink.write(data)
            work_folder.sync_folder()
        else:
            prefix = "" if work_folder.path == self.folder.path else f"{self.save_id}/"
            files = [entry._replace(path=prefix + entry.path) for entry in manifest.files]
            data = replace(manifest, files=files).dumps()
            self._may_be_visible = True
            (self.folder / manifests.NAME).replace_with(data)

    def swap(self) -> None:
        """Gives the sealed folder the iteration's name, and moves an earlier save of that iteration aside."""
        assert self._work_folder is not None, "begin() comes first"
        self._may_be_visible = True
        if self.root.renames:
            if self.folder.stat() or self.folder.is_link():
                self.folder.rename(self.root / self._sibling_name(REPLACED))
            self._work_folder.rename(self.folder)
            self.root.sync_folder()

    def abandon(self) -> None:
        """Gives back the space of a failed save, unless a reader may already count on it."""
        with _open_commits.lock:
            _open_commits.commits.discard(self)
        if self._may_be_visible or self._work_folder is None:
            return
        if self.root.renames:
            self._work_folder.remove()
        else:
            _clear_marked_folder(self.folder)

    def _sibling_name(self, state: str) -> str:
        return f".{self.folder.name}.{self.save_id}.{state}"


def finish(commit: Commit, *, first: bool) -> None:
    """Ends a commit whose tracker is written, and clears what it replaced and what killed saves left in the root.

    Args:
        commit: The commit.
        first: Whether it is the job's first. Only then are the other iterations' folders searched for leftovers.
    """
    with _open_commits.lock:
        _open_commits.commits.discard(commit)
        if all(str(other.root) != str(commit.root) for other in _open_commits.commits):
            _clear_marked_folder(commit.folder)
            _clear_leftovers(commit.root, look_inside=first)


def delete_checkpoint(folder: Location) -> None:
    """Deletes a checkpoint of ours: its manifest first, so that no reader sees half of it. Others' files stay."""
    with (folder / UNFINISHED).create(0):
        pass
    folder.sync_folder()
    (folder / manifests.NAME).remove()
    folder.sync_folder()
    _clear_marked_folder(folder)


def _clear_leftovers(root: Location, *, look_inside: bool) -> None:
    """Only the root's writer may call this, between its saves."""
    for tag, replaced in siblings(root, REPLACED):
        folder = root / folder_name(tag)
        if folder.stat() is None:  # the save that was to replace it was killed between the two renames
            replaced.rename(folder)
            root.sync_folder()
        else:
            _move_foreign_files(replaced, folder)
            replaced.remove()
    for _, work_folder in siblings(root, SAVING):
        work_folder.remove()
    for name, entry in root.entries().items():
        if _TEMPORARY_TRACKER.fullmatch(name) or _is_abandoned_probe(name):
            (root / name).remove()
        elif look_inside and entry.is_folder and tag_of(name) is not None:
            _clear_marked_folder(root / name)
            (root / name).remove_if_empty()


def _move_foreign_files(replaced: Location, folder: Location) -> None:
    """What others put beside the old save stays beside the new one."""
    if replaced.is_link():
        return
    for name in replaced.entries():
        is_ours = name == manifests.NAME or name.startswith(UNFINISHED) or RANK_FILE.fullmatch(name)
        if not is_ours and (folder / name).stat() is None:
            (replaced / name).rename(folder / name)


def _clear_marked_folder(folder: Location) -> None:
    """If a folder has an `UNFINISHED` mark, deletes what we wrote there and no manifest lists, and then the mark."""
    entries = folder.entries()
    marks = [name for name in entries if name.startswith(UNFINISHED)]
    if not marks:
        return
    listed = set()
    if manifests.NAME in entries:
        try:
            listed = {entry.path.partition("/")[0] for entry in Manifest.read(folder).files}
        except CheckpointError:
            return  # no telling what is left over
    if isinstance(folder, RemotePath):
        folder.abort_uploads()
    # Otherwise a save under a prefix of its own has failed, and the rank files are those of another tool.
    rank_files_are_ours = bool(listed) or UNFINISHED in marks
    for name in entries.keys() - listed:
        if _SAVE_ID.fullmatch(name) or (rank_files_are_ours and RANK_FILE.fullmatch(name)):
            (folder / name).remove()
    for name in marks:
        (folder / name).remove()
    folder.remove_if_empty()
