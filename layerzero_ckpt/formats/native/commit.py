"""Publishing a save so that a kill at any moment leaves a whole checkpoint, and clearing what kills leave behind.

File system: write into a sibling folder, move the old one aside, rename the new one in.
Object store: write in place, or under a new prefix if the place is taken; the manifest switches to it.
"""

from __future__ import annotations

import re
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, StorageError, Superseded
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.metadata import SaveIdentity
from layerzero_ckpt.formats.native import manifest as manifests
from layerzero_ckpt.formats.native.fence import Fence
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.tracker import NAME as TRACKER
from layerzero_ckpt.formats.tracker import Tag, folder_name, tag_of
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.io.remote import RemotePath
from layerzero_ckpt.messages import log
from layerzero_ckpt.serialization import limits

RANK_FILE = re.compile(r"model_(0|[1-9][0-9]{0,8})\.pt")
# A folder with this mark is being filled or emptied: rank files there that no manifest lists are leftovers.
UNFINISHED = ".unfinished"
# The save in a folder with this mark is the base of later ones in its root.
OWN_PIN = ".needed_by.this_root"
# The states of a hidden folder beside an iteration's own.
SAVING = "saving"
REPLACED = "replaced"  # by a later save of the same iteration

_SAVE_ID = re.compile(r"[0-9a-f]{32}")
_SIBLING = re.compile(rf"\.(?P<folder>iter_[0-9]+|release)\.[0-9a-f]{{32}}\.(?P<state>{SAVING}|{REPLACED})")
_TEMPORARY_TRACKER = re.compile(rf"\.{re.escape(TRACKER)}\.[0-9a-f]{{16}}\.tmp")
_PROBE = re.compile(r"\.probe\.(?P<time>[0-9]{1,12})\.[0-9a-f]{32}")
_PROBE_SECONDS = 24 * 3600  # a younger one may belong to a job that is starting, on a node with another clock
_stuck_entries: set[str] = set()  # those that have been warned of


def probe_name() -> str:
    """A new name for the folder in which a starting job's ranks leave marks, to find who shares a file system."""
    return f".probe.{int(time.time())}.{uuid.uuid4().hex}"


def _is_abandoned_probe(name: str) -> bool:
    match = _PROBE.fullmatch(name)
    return match is not None and int(match["time"]) < time.time() - _PROBE_SECONDS


def siblings(root: Location, state: str) -> list[tuple[Tag, Location]]:
    """The hidden folders in a save root that are `SAVING` or `REPLACED`, each with its iteration.

    Of several for one iteration, the latest save comes last.
    """
    folders = []
    for name in sorted(root.names()):
        match = _SIBLING.fullmatch(name)
        tag = tag_of(match["folder"]) if match and match["state"] == state else None
        if tag is not None:
            folders.append((tag, root / name))
    if len(dict(folders)) < len(folders):
        folders.sort(key=lambda tagged: _sequence_in(tagged[1]))
    return folders


def _sequence_in(folder: Location) -> int:
    try:
        return Manifest.read(folder).identity.sequence
    except CheckpointError:
        return -1


def survey(root: Location) -> dict[str, str] | None:
    """On S3: the ETag of each file in the iterations' folders but the rank files, by relative path. Otherwise None."""
    return root.survey(tracker.FOLDER_PREFIX, skipping="model_")


class Commit:
    """The publishing of one save.

    One rank on each file system calls `begin`, `seal`, `swap`, `point_tracker` and `finish`; or, after an error,
    `abandon`. No rank may take a step before all have taken the one before. The steps raise StorageError. They change
    the root only through the fence, so none has any effect once a newer job has taken that.

    Attributes:
        root: The save root, behind the fence.
        folder: The iteration's folder, which readers look for.
    """

    def __init__(self, fence: Fence, tag: Tag, save_id: str) -> None:
        self.root = fence.guarded_root
        self.folder = self.root / folder_name(tag)
        self.save_id = save_id
        self._fence = fence
        self._tag = tag
        self._work_folder: Location | None = None
        self._mark = UNFINISHED
        self._may_be_visible = False

    def begin(self) -> str:
        """Creates the folder that the ranks write their files into, and returns its path relative to the root."""
        relative_path = self._begin_beside() if self.root.renames else self._begin_in_place()
        self._work_folder = self.root / relative_path
        self._work_folder.make_folder()
        return relative_path

    def _begin_beside(self) -> str:
        for _, folder in siblings(self.root, SAVING):  # a killed save may be what fills the disk
            with suppress(StorageError):  # `finish` tries again, and warns
                if (folder / manifests.NAME).stat() is None:
                    folder.remove()
        return self._sibling_name(SAVING)

    def _begin_in_place(self) -> str:
        self.folder.make_folder()
        # A mark takes the place too: the job that put it may be alive, and still uploading.
        is_taken = any(map(_is_ours, self.folder.names()))
        if is_taken:
            self._mark = f"{UNFINISHED}.{self.save_id}"
        (self.folder / self._mark).replace_with(self.save_id.encode())
        return f"{self.folder.name}/{self.save_id}" if is_taken else self.folder.name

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
        if not self.root.renames:
            return
        self._may_be_visible = True
        self._fence.require()
        if self.folder.is_link() or self.folder.stat():
            self.folder.rename(self.root / self._sibling_name(REPLACED))
        self._work_folder.rename(self.folder)
        self.root.sync_folder()

    def point_tracker(self) -> None:
        """Makes the save the one that a resume takes."""
        if self.root.renames:
            self._fence.require()
        tracker.write_tracker(self.root, self._tag)

    def abandon(self) -> None:
        """Gives back the space of a failed save, unless a reader may already count on it."""
        if self._may_be_visible or self._work_folder is None:
            return
        if self.root.renames:
            self._work_folder.remove()
            return
        try:
            self._fence.require()
            _clear_marked_folder(self.folder, self._mark)
        except Superseded:  # the newer job may have cleared the mark before the last upload ended
            (self._fence.root / self.folder.name / self._mark).replace_with(self.save_id.encode())

    def finish(self, *, search_folders: bool) -> None:
        """Clears what this save has replaced, and what killed or failed ones have left. It warns of what it cannot.

        Args:
            search_folders: Whether to look into the other iterations' folders, where that takes a request for each.
        """
        with warning_if_stuck(self.folder):
            _clear_marked_folder(self.folder, self._mark)
        _clear_leftovers(self.root)
        for name in _folders_to_search(self.root, search_all=search_folders):
            with warning_if_stuck(self.root / name):
                _clear_marked_folder(self.root / name, own_mark=None)

    def prune(self, name: str, identity: SaveIdentity) -> None:
        """Deletes an earlier save from the folder of this name."""
        self._fence.require()
        delete_checkpoint(self.root / name, identity)

    def clear_all_but(self, save_ids: Collection[str]) -> None:
        """Deletes every other iteration's folder, damaged ones too. It is for a root in which all is ours."""
        for name in self.root.names():
            if tag_of(name) is not None and manifests.save_id_in(self.root / name) not in save_ids:
                with warning_if_stuck(self.root / name):
                    (self.root / name).remove()

    def _sibling_name(self, state: str) -> str:
        return f".{self.folder.name}.{self.save_id}.{state}"


@contextmanager
def warning_if_stuck(entry: Location) -> Iterator[None]:
    """Turns a failure to delete one entry into a warning, once, so that the others are still deleted."""
    try:
        yield
    except Superseded:
        raise
    except CheckpointError as error:
        if str(entry) not in _stuck_entries:
            log.warning("Could not clear %s, and it stays: %s", entry, error)
        _stuck_entries.add(str(entry))


def delete_checkpoint(folder: Location, identity: SaveIdentity) -> bool:
    """Deletes a save of ours: its manifest first, so that no reader sees half of it. Others' files stay.

    It needs no free space. Another process may save into the root, or prune it, meanwhile.

    Returns:
        False if the folder no longer holds that save.
    """
    try:
        with folder.pinned() as pinned:
            manifest = Manifest.read(pinned)
            if manifest.identity != identity:
                return False
            _withdraw_manifest(pinned, identity)
            for entry in manifest.files:
                (pinned / entry.path).remove()
            (folder / OWN_PIN).remove()
            (pinned / UNFINISHED if folder.renames else folder / UNFINISHED).remove()
    except (CorruptCheckpoint, StorageError) as error:
        is_gone = (folder / manifests.NAME).stat() is None and (folder / UNFINISHED).stat() is None
        if is_gone or isinstance(error, CorruptCheckpoint):
            return False
        raise
    for prefix in {entry.path.rpartition("/")[0] for entry in manifest.files} - {""}:
        (folder / prefix).remove_if_empty()
    folder.remove_if_empty()
    return True


def _withdraw_manifest(folder: Location, identity: SaveIdentity) -> None:
    """Leaves a mark in its place if there is room for one, so that the next job clears what a kill would leave."""
    with suppress(StorageError):
        if folder.renames:
            (folder / manifests.NAME).rename(folder / UNFINISHED)
        else:
            (folder / UNFINISHED).replace_with(identity.save_id.encode())
    (folder / manifests.NAME).remove()
    folder.sync_folder()


def _clear_leftovers(root: Location) -> None:
    """Only the root's writer may call this, between its saves."""
    for tag, replaced in reversed(siblings(root, REPLACED)):
        with warning_if_stuck(replaced):
            _settle_replaced(replaced, root / folder_name(tag))
    for _, work_folder in siblings(root, SAVING):
        with warning_if_stuck(work_folder):
            work_folder.remove()
    for name in root.names():
        if _TEMPORARY_TRACKER.fullmatch(name) or _is_abandoned_probe(name):
            with warning_if_stuck(root / name):
                (root / name).remove()


def _settle_replaced(replaced: Location, folder: Location) -> None:
    if folder.stat() is None:  # the save that was to replace it was killed between the two renames
        replaced.rename(folder)
        folder.parent.sync_folder()
        return
    if not replaced.is_link():
        for name in replaced.names():  # what others put beside the old save stays beside the new one
            if not _is_ours(name) and (folder / name).stat() is None:
                (replaced / name).rename(folder / name)
    replaced.remove()


def _is_ours(name: str) -> bool:
    return name == manifests.NAME or name.startswith(UNFINISHED) or RANK_FILE.fullmatch(name) is not None


def _folders_to_search(root: Location, *, search_all: bool) -> list[str]:
    """The iterations' folders that may have an `UNFINISHED` mark."""
    files = survey(root)
    if files is not None:
        names = {path.partition("/")[0] for path in files if path.partition("/")[2].startswith(UNFINISHED)}
    else:
        names = {name for name in root.names() if not (root / name).is_link()} if search_all else set()
    return sorted(name for name in names if tag_of(name) is not None)


def _clear_marked_folder(folder: Location, own_mark: str | None) -> None:
    """If a folder has an `UNFINISHED` mark, deletes what we wrote there and no manifest lists, and then the mark."""
    names = set(folder.names())
    marks = [name for name in names if name.startswith(UNFINISHED)]
    if not marks:
        if not names:
            folder.remove_if_empty()
        return
    listed = set()
    if manifests.NAME in names:
        try:
            listed = {entry.path.partition("/")[0] for entry in Manifest.read(folder).files}
        except CheckpointError:
            return  # no telling what is left over
    # Otherwise a save under a prefix of its own has failed, and the rank files are those of another tool.
    rank_files_are_ours = bool(listed) or UNFINISHED in marks
    leftovers = [name for name in names - listed if _SAVE_ID.fullmatch(name)]
    if rank_files_are_ours:
        leftovers += [name for name in names - listed if RANK_FILE.fullmatch(name)]
    if isinstance(folder, RemotePath):
        if listed and leftovers and marks != [own_mark]:
            _change_etag(folder / manifests.NAME)
        folder.abort_uploads()
    for name in [*leftovers, *marks]:
        (folder / name).remove()
    folder.remove_if_empty()


def _change_etag(manifest_file: Location) -> None:
    """A stalled job may be about to put a manifest that lists the leftovers, on condition of the present ETag."""
    manifest_file.replace_with(manifest_file.read_all(limits.MANIFEST_BYTES) + b"\n")
