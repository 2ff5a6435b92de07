"""Copy one checkpoint byte for byte. Each file is read back, and a copy that was broken off goes on where it was."""

from __future__ import annotations

import functools
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, StorageError, UsageError
from layerzero_ckpt.formats import discovery, registry
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.native import commit, manifest
from layerzero_ckpt.formats.native.manifest import FileEntry, Manifest
from layerzero_ckpt.formats.native.rank_file import RankFile
from layerzero_ckpt.formats.native.reader import NativeCheckpoint
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.io.remote import RemotePath
from layerzero_ckpt.serialization import limits
from layerzero_ckpt.serialization.json_files import read_json

Progress = Callable[[int], None]  # is told of bytes that are done

_CHUNK = 16 << 20
_MOST_NAME_CHARACTERS = 70  # leaves room for a suffix in a file system's 255 bytes
_MARK = b"copy"  # in `commit.UNFINISHED`, where a job puts its save's id
_TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.tmp$")  # as `Location.replace_with` names its own


class SourceFile(NamedTuple):
    """A file to copy.

    Attributes:
        find_flaw: Reads a copy, and returns what is wrong with it, or None.
    """

    location: Location
    size: int
    find_flaw: Callable[[Location], str | None]

    @classmethod
    def plain(cls, location: Location) -> SourceFile:
        """Describe a file whose copy is compared with the file itself."""
        return cls(location, location.size(), functools.partial(_difference, location))


def copy_checkpoint(ref: CheckpointRef, target: Location, progress: Progress) -> int:
    """Make `target` a copy of a checkpoint's folder or file. No reader takes it for a checkpoint before it is whole.

    Returns:
        The number of bytes written. Files that an earlier copy has left are checked, and not written again.

    Raises:
        CorruptCheckpoint: The source is damaged, or has been pruned.
        UsageError: The target holds something else. Nothing of that is changed.
        StorageError: A store has refused, or gives back other bytes than it got.
    """
    try:
        files = _checked_files(ref)
        if ref.format == discovery.FULL:
            return copy_file(files[""], target, progress)
        return _copy_folder(files, target, progress)
    except (CorruptCheckpoint, StorageError):
        registry.refuse_if_pruned(ref)
        raise


def copy_file(file: SourceFile, target: Location, progress: Progress) -> int:
    """Copy a file to a path that is free, or check the copy that is there. Return the number of bytes written."""
    if target.stat():
        _require_same(file, target, progress)
        return 0
    target.parent.make_folder()
    clear_temporaries(target)
    _write(file, target, progress)
    return file.size


def clear_temporaries(file: Location) -> None:
    """Delete what killed writers of a file have left beside it."""
    for name in file.parent.names():
        if _TEMPORARY.sub("", name) == _hidden_name(file) != name:
            (file.parent / name).remove()


def _hidden_name(file: Location) -> str:
    return f".{file.name[:_MOST_NAME_CHARACTERS]}"


def _checked_files(ref: CheckpointRef) -> dict[str, SourceFile]:
    """List a checkpoint's files by relative path, after checking all but our rank files, whose copies are checked."""
    checkpoint = registry.open_ref(ref)
    checkpoint.check_files()
    folder = ref.location
    if ref.format == discovery.OURS and isinstance(checkpoint, NativeCheckpoint):
        _require_none(checkpoint.problems_of_other_files())
        return _files_of_save(folder, checkpoint.files.manifest)
    _require_none(checkpoint.problems())
    if ref.format == discovery.FULL:
        return {"": SourceFile.plain(folder)}
    return {path: SourceFile.plain(folder / path) for path in _walk(folder)}


def _require_none(problems: Iterator[str]) -> None:
    found = list(problems)
    if found:
        raise CorruptCheckpoint(problems=found)


def _files_of_save(folder: Location, stored: Manifest) -> dict[str, SourceFile]:
    """List what a manifest names and what others have put beside it, but no leftovers. The manifest comes last."""
    files = {}
    for rank, entry in enumerate(stored.files):
        find_flaw = functools.partial(_flaw_of_rank_file, entry, stored.identity.save_id, rank)
        files[entry.path] = SourceFile(folder / entry.path, entry.size, find_flaw)
    beside = [path for path in _walk(folder) if not commit.is_written_by_saves(path.partition("/")[0])]
    for path in [*stored.other_files, *beside]:
        files[path] = SourceFile.plain(folder / path)
    file = folder / manifest.NAME
    files[manifest.NAME] = SourceFile(file, file.size(), functools.partial(_flaw_of_manifest, stored))
    return files


def _walk(folder: Location) -> Iterator[str]:
    """Yield the relative path of each file under a folder. Links are followed, and a dead one counts as a file."""
    entries = folder.entries()
    for name in sorted(folder.names() if folder.renames else entries):
        if name in entries and entries[name].is_folder:
            yield from (f"{name}/{path}" for path in _walk(folder / name))
        else:
            yield name


def _copy_folder(files: dict[str, SourceFile], target: Location, progress: Progress) -> int:
    mark = target / commit.UNFINISHED
    is_begun = _is_mark_of_copy(mark)
    is_published = manifest.save_id_in(target) is not None
    is_empty = all(map(_TEMPORARY.search, target.names()))
    if is_published or not (is_begun or is_empty):
        for path, file in reversed(files.items()):  # the manifest tells another save soonest
            if is_published and path.startswith(commit.PIN_PREFIX):  # these come after the save
                copy_file(file, target / path, progress)
            else:
                _require_same(file, target / path, progress)
        if is_begun:
            mark.remove()
        return 0

    target.make_folder()
    mark.replace_with(_MARK)
    if is_begun and isinstance(target, RemotePath):
        target.abort_uploads()
    for path in sorted(set(_walk(target)) - files.keys() - {mark.name}):
        if not _TEMPORARY.search(path):
            raise UsageError(
                f"{target} is an unfinished copy with {path}, which the source lacks.",
                remedy="Move that folder away, or choose another destination.",
            )
        (target / path).remove()
    written = 0
    for path, file in files.items():
        if (target / path).stat() and not file.find_flaw(target / path):
            progress(file.size)
            continue
        folder = target
        for name in path.split("/")[:-1]:  # behind a fence, no parents are made
            folder /= name
            folder.make_folder()
        _write(file, target / path, progress)
        written += file.size
    mark.remove()
    target.sync_folder()
    return written


def _is_mark_of_copy(mark: Location) -> bool:
    entry = mark.stat()
    return entry is not None and entry.size == len(_MARK) and mark.read_all(entry.size) == _MARK


def _write(file: SourceFile, target: Location, progress: Progress) -> None:
    """Write a file and read it back. On a file system it gets its name only then."""
    written = target
    if target.renames:
        written = target.parent / f"{_hidden_name(target)}.{secrets.token_hex(8)}.tmp"
    with written.create(file.size) as sink:
        for chunk in _chunks(file.location, file.size):
            sink.write(chunk)
            progress(len(chunk))
    flaw = file.find_flaw(written)
    if flaw:
        with suppress(CheckpointError):
            written.remove()
        flaw_of_source = file.find_flaw(file.location)
        if flaw_of_source:
            raise CorruptCheckpoint(flaw_of_source)
        raise StorageError(
            f"The copy of {file.location} has come back different: {flaw}",
            remedy="If nothing was writing to that file, check the destination's disk and network. Then copy again.",
        )
    if target.renames:
        written.rename(target)
        target.parent.sync_folder()


def _require_same(file: SourceFile, target: Location, progress: Progress) -> None:
    flaw = file.find_flaw(target)
    if flaw:
        raise UsageError(
            f"The destination holds something that is no good copy of {file.location}: {flaw}",
            remedy="Move that away, or choose another destination.",
        )
    progress(file.size)


def _chunks(file: Location, size: int) -> Iterator[memoryview]:
    for start in range(0, size, _CHUNK):
        yield file.read(start, min(_CHUNK, size - start))


def _difference(original: Location, copy: Location) -> str | None:
    size = original.size()
    entry = copy.stat()
    if entry is None or entry.is_folder:
        return f"{copy} is missing."
    if entry.size != size:
        return f"{copy} has {entry.size} bytes, not {size}."
    for expected, found in zip(_chunks(original, size), _chunks(copy, size)):
        if bytes(expected) != bytes(found):  # views are compared one element at a time
            return f"{copy} has other bytes."
    return None


def _flaw_of_rank_file(entry: FileEntry, save_id: str, rank: int, copy: Location) -> str | None:
    """Check a rank file by the checksums that cover all its bytes, which spares a second read of the source."""
    try:
        return next(RankFile(copy, entry, save_id, rank).problems(), None)
    except CorruptCheckpoint as error:
        return str(error)


def _flaw_of_manifest(stored: Manifest, copy: Location) -> str | None:
    """Check that a manifest is the one whose files were copied: a job may replace the source meanwhile."""
    try:
        found = Manifest.from_json(read_json(copy, limits.MANIFEST_BYTES), copy.parent)
    except CorruptCheckpoint as error:
        return str(error)
    return None if found == stored else f"{copy} is that of another save."
