"""Publishing a save so that a kill at any moment leaves a whole checkpoint, and clearing what kills leave behind.

`RenameCommit` serves the iterations of a root on a file system. `InPlaceCommit` serves object stores, and a path that
the caller has chosen.
"""

from __future__ import annotations

import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, StorageError, Superseded
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.metadata import SaveIdentity
from layerzero_ckpt.formats.native import manifest as manifests
from layerzero_ckpt.formats.native.fence import Fence
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.tracker import NAME as TRACKER
from layerzero_ckpt.formats.tracker import Tag, tag_of
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.io.remote import RemotePath
from layerzero_ckpt.messages import log
from layerzero_ckpt.serialization import limits

RANK_FILE = re.compile(r"model_(0|[1-9][0-9]{0,8})\.pt")
# A folder with this mark is being filled or emptied: rank files there that no manifest lists are leftovers.
UNFINISHED = ".unfinished"
# The save in a folder with such a mark is the base of other saves.
PIN_PREFIX = ".needed_by."
OWN_PIN = f"{PIN_PREFIX}this_root"
# What makes the folder a checkpoint of torch.distributed.checkpoint too, or was there from its own writer.
DCP_METADATA = ".metadata"
_OF_DCP = re.compile(rf"{re.escape(DCP_METADATA)}|.*\.distcp|extra_state")
# The states of a hidden folder beside an iteration's own.
SAVING = "saving"
REPLACED = "replaced"  # by a later save of the same iteration

_SAVE_ID = re.compile(r"[0-9a-f]{32}")
_SIBLING = re.compile(
    rf"\.(?P<folder>{tracker.FOLDER_PATTERN}|release)\.[0-9a-f]{{32}}\.(?P<state>{SAVING}|{REPLACED})"
)
_REPLACED_IN_ONE_STEP = f"{re.escape(TRACKER)}|{re.escape(manifests.NAME)}|{re.escape(UNFINISHED)}.*"
_TEMPORARY = re.compile(rf"\.({_REPLACED_IN_ONE_STEP})\.[0-9a-f]{{16}}\.tmp")
_stuck_entries: set[str] = set()  # those that have been warned of


def siblings(root: Location, state: str) -> list[tuple[Tag, Location]]:
    """Return the hidden folders in a save root that are `SAVING` or `REPLACED`, each with its iteration.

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
    """Return, on S3, the ETag of each file in the iterations' folders but the rank files, by relative path.

    Return None elsewhere.
    """
    return root.survey(tracker.FOLDER_PREFIX, skipping="model_")


class Commit(ABC):
    """The publishing of one save on one node.

    The node's leader calls `begin`, `seal`, `publish` and `clear_replaced`; or, after an error, `abandon`. No node may
    take a step before all have taken the one before. The steps raise StorageError. They make changes only through the
    fence, so none has any effect once a newer job has taken that.

    Args:
        fence: That of the checkpoint's folder, or of the root that holds it.
        name: The name of the checkpoint's folder in that root. It is empty if the fence is the folder's own.
        save_id: The save's.
    """

    def __init__(self, fence: Fence, name: str, save_id: str) -> None:
        self._fence = fence
        self._name = name
        self._save_id = save_id
        self._root = fence.guarded_root
        self._folder = self._root / name if name else self._root
        self._work_folder: Location | None = None
        self._may_be_visible = False

    @abstractmethod
    def begin(self) -> str:
        """Create the folder that the ranks write their files into, and return its path from the fenced folder."""

    @abstractmethod
    def seal(self, manifest: Manifest) -> None:
        """Make the save complete without showing it yet, once all rank files are written."""

    @abstractmethod
    def publish(self) -> None:
        """Show the sealed save under the checkpoint's name."""

    @abstractmethod
    def abandon(self) -> None:
        """Give back the space of a failed save, unless a reader may already count on it."""

    @abstractmethod
    def clear_replaced(self) -> None:
        """Delete the files in the checkpoint's folder that this save has replaced. Warn if that fails."""


class RenameCommit(Commit):
    """Writes into a hidden folder beside the checkpoint's, moves an earlier save aside, and renames the new one in."""

    def begin(self) -> str:
        for _, folder in siblings(self._root, SAVING):  # a killed save may be what fills the disk
            with suppress(StorageError):  # `clear_leftovers` tries again, and warns
                if (folder / manifests.NAME).stat() is None:
                    folder.remove()
        self._work_folder = self._sibling(SAVING)
        self._work_folder.make_folder()
        return self._work_folder.name

    def seal(self, manifest: Manifest) -> None:
        data = manifest.dumps()
        with (self._sibling(SAVING) / manifests.NAME).create(len(data)) as sink:
            sink.write(data)
        self._sibling(SAVING).sync_folder()

    def publish(self) -> None:
        self._may_be_visible = True
        self._fence.require()
        if self._folder.is_link() or self._folder.stat():
            self._folder.rename(self._sibling(REPLACED))
        self._sibling(SAVING).rename(self._folder)
        self._root.sync_folder()

    def abandon(self) -> None:
        if self._work_folder and not self._may_be_visible:
            self._work_folder.remove()

    def clear_replaced(self) -> None:
        """Leave the earlier save to `clear_leftovers`, which finds it beside the checkpoint's folder."""

    def _sibling(self, state: str) -> Location:
        return self._root / f".{self._name}.{self._save_id}.{state}"


class InPlaceCommit(Commit):
    """Writes into the checkpoint's own folder, or into a subfolder if that is taken. The manifest switches to it."""

    _mark = UNFINISHED
    _subfolder = ""
    _manifest = b""

    def begin(self) -> str:
        self._folder.make_folder()
        # A mark takes the place too: the job that put it may be alive, and still uploading.
        if any(map(_is_ours, self._folder.names())):
            self._mark = f"{UNFINISHED}.{self._save_id}"
            self._subfolder = self._save_id
        (self._folder / self._mark).replace_with(self._save_id.encode())
        self._work_folder = self._folder / self._subfolder if self._subfolder else self._folder
        self._work_folder.make_folder()
        return posixpath.join(self._name, self._subfolder).rstrip("/")

    def seal(self, manifest: Manifest) -> None:
        assert self._work_folder is not None, "begin() comes first"
        self._work_folder.sync_folder()
        files = [entry._replace(path=posixpath.join(self._subfolder, entry.path)) for entry in manifest.files]
        others = {posixpath.join(self._subfolder, path): file for path, file in manifest.other_files.items()}
        self._manifest = replace(manifest, files=files, other_files=others).dumps()

    def publish(self) -> None:
        self._may_be_visible = True
        (self._folder / manifests.NAME).replace_with(self._manifest)
        metadata = self._folder / self._subfolder / DCP_METADATA
        if self._subfolder and metadata.stat():  # DCP's reader looks for it at the top
            (self._folder / DCP_METADATA).replace_with(metadata.read_all(limits.METADATA_BYTES))

    def abandon(self) -> None:
        if self._may_be_visible or self._work_folder is None:
            return
        try:
            self._fence.require()
            _clear_marked_folder(self._folder, self._mark)
        except Superseded:  # the newer job may have cleared the mark before the last upload ended
            (self._fence.root / self._name / self._mark).replace_with(self._save_id.encode())

    def clear_replaced(self) -> None:
        with warning_if_stuck(self._folder):
            _clear_marked_folder(self._folder, self._mark)


def clear_leftovers(root: Location, *, search_folders: bool) -> None:
    """Clear what replaced, killed and failed saves have left in a root. Only its writer may do so, between saves.

    Args:
        root: The root, behind its fence.
        search_folders: Whether to look into the iterations' folders, where that takes a request for each.
    """
    for _, replaced in reversed(siblings(root, REPLACED)):
        with warning_if_stuck(replaced):
            _settle_replaced(replaced, root / replaced.name.split(".")[1])
    for _, work_folder in siblings(root, SAVING):
        with warning_if_stuck(work_folder):
            work_folder.remove()
    for name in filter(_TEMPORARY.fullmatch, root.names()):
        with warning_if_stuck(root / name):
            (root / name).remove()
    for name in _folders_to_search(root, search_all=search_folders):
        with warning_if_stuck(root / name):
            _clear_marked_folder(root / name, own_mark=None)


@contextmanager
def warning_if_stuck(entry: Location) -> Iterator[None]:
    """Turn a failure to delete one entry into a warning, once, so that the others are still deleted."""
    try:
        yield
    except Superseded:
        raise
    except CheckpointError as error:
        if str(entry) not in _stuck_entries:
            log.warning("Could not clear %s, and it stays: %s", entry, error)
        _stuck_entries.add(str(entry))


def delete_checkpoint(folder: Location, identity: SaveIdentity) -> bool:
    """Delete a save of ours: its manifest first, so that no reader sees half of it. Others' files stay.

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
            for path in manifest.paths():
                (pinned / path).remove()
            if manifest.other_files:
                (pinned / DCP_METADATA).remove()
            (folder / OWN_PIN).remove()
            (pinned / UNFINISHED if folder.renames else folder / UNFINISHED).remove()
    except (CorruptCheckpoint, StorageError) as error:
        is_gone = (folder / manifests.NAME).stat() is None and (folder / UNFINISHED).stat() is None
        if is_gone or isinstance(error, CorruptCheckpoint):
            return False
        raise
    for prefix in sorted({posixpath.dirname(path) for path in manifest.paths()} - {""}, reverse=True):
        (folder / prefix).remove_if_empty()
    folder.remove_if_empty()
    return True


def delete_folder(folder: Location) -> None:
    """Delete a save's folder and all in it. The manifest goes first, so that no reader takes it for damaged."""
    entry = folder.stat()
    if entry and entry.is_folder and not folder.is_link():
        (folder / manifests.NAME).remove()
    folder.remove()


def _withdraw_manifest(folder: Location, identity: SaveIdentity) -> None:
    """Remove a folder's manifest.

    Leave a mark in its place if there is room for one, so that the next job clears what a kill would leave.
    """
    with suppress(StorageError):
        if folder.renames:
            (folder / manifests.NAME).rename(folder / UNFINISHED)
        else:
            (folder / UNFINISHED).replace_with(identity.save_id.encode())
    (folder / manifests.NAME).remove()
    folder.sync_folder()


def _settle_replaced(replaced: Location, folder: Location) -> None:
    if folder.stat() is None:  # the save that was to replace it was killed between the two renames
        replaced.rename(folder)
        folder.parent.sync_folder()
        return
    if not replaced.is_link():
        for name in replaced.names():  # what others put beside the old save stays beside the new one
            if not _is_ours(name) and not _OF_DCP.fullmatch(name) and (folder / name).stat() is None:
                (replaced / name).rename(folder / name)
    replaced.remove()


def is_written_by_saves(name: str) -> bool:
    """Tell whether an entry of a save's folder is a leftover unless the manifest lists it."""
    return _is_ours(name) or bool(_SAVE_ID.fullmatch(name) or _TEMPORARY.fullmatch(name))


def _is_ours(name: str) -> bool:
    return name == manifests.NAME or name.startswith(UNFINISHED) or RANK_FILE.fullmatch(name) is not None


def _folders_to_search(root: Location, *, search_all: bool) -> list[str]:
    """Return the iterations' folders that may have an `UNFINISHED` mark."""
    files = survey(root)
    if files is not None:
        names = {path.partition("/")[0] for path in files if path.partition("/")[2].startswith(UNFINISHED)}
    else:
        names = {name for name in root.names() if not (root / name).is_link()} if search_all else set()
    return sorted(name for name in names if tag_of(name) is not None)


def _clear_marked_folder(folder: Location, own_mark: str | None) -> None:
    """Delete what we wrote and no manifest lists from a folder with an `UNFINISHED` mark, and then delete the mark."""
    names = set(folder.names())
    marks = [name for name in names if name.startswith(UNFINISHED)]
    if not marks:
        if not names:
            folder.remove_if_empty()
        return
    listed = set()
    if manifests.NAME in names:
        try:
            paths = Manifest.read(folder).paths()
        except CheckpointError:
            return  # no telling what is left over
        listed = {path.partition("/")[0] for path in paths} | {DCP_METADATA} & set(map(posixpath.basename, paths))
    # Otherwise a save under a prefix of its own has failed, and the rank files are those of another tool.
    rank_files_are_ours = bool(listed) or UNFINISHED in marks
    leftovers = [name for name in names - listed if _SAVE_ID.fullmatch(name) or _TEMPORARY.fullmatch(name)]
    if rank_files_are_ours:
        leftovers += [name for name in names - listed if RANK_FILE.fullmatch(name) or _OF_DCP.fullmatch(name)]
    if isinstance(folder, RemotePath):
        if listed and leftovers and marks != [own_mark]:
            _change_etag(folder / manifests.NAME)
        folder.abort_uploads()
    for name in [*leftovers, *marks]:
        (folder / name).remove()
    folder.remove_if_empty()


def _change_etag(manifest_file: Location) -> None:
    """Change the ETag of a folder's manifest.

    A stalled job may be about to put a manifest that lists the leftovers, on condition of the present ETag.
    """
    manifest_file.replace_with(manifest_file.read_all(limits.MANIFEST_BYTES) + b"\n")
