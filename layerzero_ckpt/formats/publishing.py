"""Putting a conversion's output in place only when it is whole."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress

from ..errors import CheckpointError, StorageError, UsageError
from ..storage import tracker
from ..storage.locations import Location
from .exporting import Export, Progress

_STAGING = r"\.converting\.[0-9a-f]{16}"
_RANK_FILES = r"(model_[0-9]+|model_optim_rng|distrib_optim|common|train_state)\.pt"
_HF_FILES = r"(diffusion_)?(pytorch_)?model(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)"


def check_destination(destination: Location, *, is_file: bool, force: bool) -> None:
    entry = destination.stat()
    if entry is None:
        if destination.is_link():
            raise UsageError(f"{destination} is a link to something that is gone. Choose another destination.")
        return
    if entry.is_folder == is_file:
        found, wanted = ("folder", "file") if is_file else ("file", "folder")
        raise UsageError(f"{destination} is a {found}, and the output is a {wanted}. Choose another destination.")
    if not force and (is_file or any(not re.fullmatch(_STAGING, name) for name in destination.entries())):
        raise UsageError(f"{destination} already exists. Pass --force to overwrite it, or choose another destination.")


def publish(export: Export, destination: Location, source: Location, progress: Progress) -> None:
    """In a folder that exists, only the output's own entries and those that it supersedes are replaced."""
    exists = destination.stat() is not None
    merging = exists and "" not in export.files
    tops = list(dict.fromkeys(path.partition("/")[0] for path in export.files))
    old = [n for n in destination.entries() if n in tops or re.fullmatch(export.supersedes, n)] if merging else []
    touched = [destination / name for name in {*old, *tops}] if merging else [destination] * exists
    _spare(source, destination, touched)

    home, stem = (destination, "") if merging else (destination.parent, f".{destination.name[:100]}")
    home.make_folder()
    for name in home.entries():
        if re.fullmatch(re.escape(stem) + _STAGING, name):  # of a conversion that was killed
            _remove(home / name)
    # An object store shows a file only once it is whole, and would have to copy it to rename it.
    in_place = not exists and not destination.renames and "" not in export.files
    stage = destination if in_place else home / f"{stem}.converting.{secrets.token_hex(8)}"
    try:
        _write(export, stage, progress)
        if merging:
            _swap(stage, destination, tops if destination.renames else list(export.files), old)
        elif not in_place:
            stage.rename(destination)
        home.sync_folder()
    except BaseException:
        with suppress(CheckpointError):
            _remove(stage)
        raise


def _write(export: Export, stage: Location, progress: Progress) -> None:
    files = [stage / path if path else stage for path in export.files]
    folders = {file.parent.path: file.parent for file in files}
    for folder in folders.values():
        folder.make_folder()
    for file, writer in zip(files, export.files.values()):
        writer(file, progress)
    for folder in folders.values():
        folder.sync_folder()
    if gone := [file for file in files if file.stat() is None]:
        raise StorageError(f"{gone[0]} vanished while converting. Is another conversion writing to the same place?")


def _swap(stage: Location, destination: Location, new: list[str], old: list[str]) -> None:
    """The mark goes first and comes back last, so a kill in between leaves nothing that passes for whole."""
    for name in sorted(old, key=lambda name: name != new[-1]):
        _remove(destination / name)
    for name in new:
        (destination / name).parent.make_folder()
        (stage / name).rename(destination / name)
    _remove(stage)


def _remove(location: Location) -> None:
    if not location.renames and (entry := location.stat()) and entry.is_folder:
        for name, inner in location.entries().items():
            if inner.is_folder:  # some stores keep an emptied folder
                _remove(location / name)
    location.remove()


def _spare(source: Location, destination: Location, replaced: Iterable[Location]) -> None:
    def resolved(location: Location) -> str:
        return os.path.realpath(location.path) if location.renames else str(location)

    own = resolved(source)

    def belongs(entry: Location) -> bool:
        """The source, a folder around it, a file that it may be read from, or the tracker of its run."""
        if entry.name == tracker.NAME and tracker.tag_of(source.name) is not None:
            return resolved(entry.parent) == resolved(source.parent)
        if f"{resolved(entry.parent)}/".startswith(f"{own}/"):
            return bool(re.fullmatch(_HF_FILES if (source / "config.json").stat() else _RANK_FILES, entry.name))
        return f"{own}/".startswith(f"{resolved(entry)}/")

    if own == resolved(destination) or any(map(belongs, replaced)):
        raise UsageError(f"Writing to {destination} would overwrite the source, {source}. Choose another destination.")
