"""Putting a conversion's output in place only when it is whole."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, RootInUse, StorageError, UsageError
from layerzero_ckpt.formats import discovery, local_record, registry, save_roots, tracker
from layerzero_ckpt.formats.export_plan import Export, Progress
from layerzero_ckpt.formats.model_config import CONFIG
from layerzero_ckpt.formats.native import commit
from layerzero_ckpt.io.locations import Location

# An output is written under a name with this ending, and renamed when it is whole.
_TEMPORARY_SUFFIX = r"\.converting\.[0-9a-f]{16}"
_MOST_STEM_CHARACTERS = 100  # leaves room for the suffix in a file system's 255 bytes
# The files in a source's folder that its tensors may be read from.
_CHECKPOINT_FILES = (
    r"(model_[0-9]+|model_optim_rng|distrib_optim|common|train_state)\.pt"
    r"|(manifest|metadata)\.json|\.metadata|.*\.distcp|mp_rank_.*"
)
_HF_FILES = r"(diffusion_)?(pytorch_)?model(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)"
_CHOOSE_ANOTHER = "Choose another destination."


def check_destination(destination: Location, *, is_file: bool, force: bool) -> None:
    """Check that an output may be written to a destination, before any work is done.

    Args:
        destination: The file or the folder to write.
        is_file: Whether the output is a file.
        force: Whether an earlier output may be overwritten.

    Raises:
        UsageError: The destination is a dead link, is of the other kind, or is taken.
    """
    entry = destination.stat()
    if entry is None:
        try:
            destination.refuse_dead_link()
        except CorruptCheckpoint as error:
            raise UsageError(error, remedy=_CHOOSE_ANOTHER) from None
        return
    if is_file and entry.is_folder:
        raise UsageError(f"{destination} is a folder, and the output is a file.", remedy=_CHOOSE_ANOTHER)
    if not is_file and not entry.is_folder:
        raise UsageError(f"{destination} is a file, and the output is a folder.", remedy=_CHOOSE_ANOTHER)
    if force:
        return
    if is_file or not all(re.fullmatch(_TEMPORARY_SUFFIX, name) for name in destination.entries()):
        raise UsageError(
            f"{destination} already exists.", remedy="Pass --force to overwrite it, or choose another destination."
        )


def publish(export: Export, destination: Location, source: Location, progress: Progress) -> None:
    """Write an export's files, and put them in place. After a failure, what was written is removed.

    In a folder that exists, only the output's own entries and those that it supersedes are replaced.

    Args:
        export: What to write.
        destination: The file or the folder to write.
        source: The checkpoint that is being read.
        progress: Is told of the bytes written.

    Raises:
        UsageError: The output would overwrite the source.
        RootInUse: The destination is the root of a training run, or has a later iteration.
        StorageError: The file system or the object store refused.
    """
    exists = destination.stat() is not None
    if exists and not export.is_file:
        _merge_into(destination, export, source, progress)
        return
    _refuse_to_overwrite_source(source, destination, replaced=[destination] if exists else [])
    temporary = _temporary_in(destination.parent, stem=f".{destination.name[:_MOST_STEM_CHARACTERS]}")
    # An object store shows a file only once it is whole, and would have to copy a folder to rename it.
    writes_in_place = not export.is_file and not destination.renames
    output = destination if writes_in_place else temporary
    with _removed_on_failure(output):
        _write(export, output, progress)
        if not writes_in_place:
            output.rename(destination)
        destination.parent.sync_folder()


def _merge_into(folder: Location, export: Export, source: Location, progress: Progress) -> None:
    new_entries = list(dict.fromkeys(path.partition("/")[0] for path in export.files))
    old_entries = [name for name in folder.entries() if name in new_entries or re.fullmatch(export.supersedes, name)]
    _refuse_to_overwrite_source(source, folder, replaced=[folder / name for name in {*old_entries, *new_entries}])
    _refuse_to_overwrite_run(folder, new_entries)
    temporary = _temporary_in(folder, stem="")
    with _removed_on_failure(temporary):
        _write(export, temporary, progress)
        _refuse_to_overwrite_run(folder, new_entries)  # a job may have begun to save there meanwhile
        moved = new_entries if folder.renames else list(export.files)  # an object store moves only files
        _swap(temporary, folder, moved, old_entries)
        folder.sync_folder()


def _temporary_in(folder: Location, stem: str) -> Location:
    """Return a new name to write under. What killed conversions left under such names is removed."""
    folder.make_folder()
    for name in folder.entries():
        if re.fullmatch(re.escape(stem) + _TEMPORARY_SUFFIX, name):
            _remove(folder / name)
    return folder / f"{stem}.converting.{secrets.token_hex(8)}"


@contextmanager
def _removed_on_failure(output: Location) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(CheckpointError):
            _remove(output)
        raise


def _write(export: Export, output: Location, progress: Progress) -> None:
    files = [output / path if path else output for path in export.files]
    folders = {file.parent.path: file.parent for file in files}
    for folder in folders.values():
        folder.make_folder()
    for file, writer in zip(files, export.files.values()):
        writer(file, progress)
    for folder in folders.values():
        folder.sync_folder()
    for file in files:
        if file.stat() is None:
            raise StorageError(
                f"{file} vanished while converting.", remedy="Is another conversion writing to the same place?"
            )


def _swap(temporary: Location, folder: Location, new_paths: Sequence[str], old_entries: Sequence[str]) -> None:
    """Put the new output in the place of the old one.

    The file that marks an output as whole goes first and comes last, so a kill leaves nothing that passes for it.
    """
    mark = new_paths[-1]
    if mark in old_entries:
        _remove(folder / mark)
    for name in old_entries:
        if name != mark:
            _remove(folder / name)
    for path in new_paths:
        (folder / path).parent.make_folder()
        (temporary / path).rename(folder / path)
    _remove(temporary)


def _remove(location: Location) -> None:
    if not location.renames and _is_folder(location):
        for name, entry in location.entries().items():
            if entry.is_folder:  # some stores keep an emptied folder
                _remove(location / name)
    location.remove()


def _is_folder(location: Location) -> bool:
    entry = location.stat()
    return entry is not None and entry.is_folder


def _refuse_to_overwrite_run(root: Location, new_entries: Sequence[str]) -> None:
    """Keep an output that is a save root from taking over one that a job resumes from, or turning its tracker back."""
    if tracker.NAME not in new_entries:
        return
    folders = save_roots.folders(root)
    has_local_save = (root / local_record.NAME).stat() is not None
    if has_local_save or any(map(_is_from_training, folders.values())):
        raise RootInUse(
            f"{root} holds the saves of a training run, which would no longer resume.", remedy=_CHOOSE_ANOTHER
        )
    (new,) = (tag for tag in map(tracker.tag_of, new_entries) if tag is not None)
    later = [tag for tag in folders if isinstance(tag, int) and (not isinstance(new, int) or tag > new)]
    if later:
        raise RootInUse(
            f"{root} holds iteration {max(later)}, and the output would turn its tracker back to {new}.",
            remedy="Choose another destination, or remove the later iterations.",
        )


def _is_from_training(folder: Location) -> bool:
    """Tell a job's save from a conversion's output. Of other formats, a job's has optimizer state or RNG states."""
    try:
        ref = discovery.ref_of(folder)
        if ref.format in (discovery.UNFINISHED, discovery.UNKNOWN) or (folder / discovery.CONVERTED_MARK).stat():
            return False
        checkpoint = registry.open_ref(ref)
        if ref.format in (discovery.OURS, discovery.MINDSPEED):
            return not checkpoint.metadata.is_converted
        has_optimizer = checkpoint.metadata.has_optimizer or bool(checkpoint.metadata.optimizer_unavailable_reason)
        return has_optimizer or "rng_states" in checkpoint.stored_state(0).fields
    except CheckpointError:  # what is damaged may still be worth mending
        return True


def _refuse_to_overwrite_source(source: Location, destination: Location, replaced: Iterable[Location]) -> None:
    """Raise if the output would replace the source, or another checkpoint in its save root, which is the same run's."""
    checkpoints = [source]
    behind_links = source.at(_real_path(source)) if source.renames else source
    for folder in (source, behind_links):
        if tracker.tag_of(folder.name) is not None or folder.name.endswith(commit.REPLACED):
            checkpoints += save_roots.folders(folder.parent).values()
    entries = list(replaced)
    for checkpoint in checkpoints:
        is_destination = _real_path(checkpoint) == _real_path(destination)
        if is_destination or any(_belongs_to(checkpoint, entry) for entry in entries):
            raise UsageError(
                f"Writing to {destination} would overwrite the source, {checkpoint}.", remedy=_CHOOSE_ANOTHER
            )


def _belongs_to(source: Location, entry: Location) -> bool:
    """Return whether an entry is the source, a folder around it, a file that it may read, or its run's tracker."""
    is_tracker = entry.name == tracker.NAME and tracker.tag_of(source.name) is not None
    if is_tracker and _real_path(entry.parent) == _real_path(source.parent):
        return True
    if _is_within(entry.parent, source):
        own_files = _HF_FILES if (source / CONFIG).stat() else _CHECKPOINT_FILES
        return re.fullmatch(own_files, entry.name) is not None
    return _is_within(source, entry)


def _is_within(inner: Location, outer: Location) -> bool:
    """Return whether `inner` is `outer`, or lies below it."""
    return f"{_real_path(inner)}/".startswith(f"{_real_path(outer)}/")


def _real_path(location: Location) -> str:
    return os.path.realpath(location.path) if location.renames else str(location)
