"""verl's `global_step_N` folders and its tracker: when a step is whole, and how one save gives way to another."""

from __future__ import annotations

import os
import shutil
import threading
import zipfile
from pathlib import Path

from layerzero_ckpt.errors import RootInUse
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.native import manifest
from layerzero_ckpt.formats.trainer_names import VERL_ACTOR, VERL_RANK_FILE
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.messages import log
from layerzero_ckpt.trainers.settings import Settings

_CRITIC = "critic"
_ROLES = (VERL_ACTOR, _CRITIC)
_DATA = "data.pt"  # the driver writes it when it has called the saves of all roles
MARK = ".in_background"  # in a step's folder: the actor is to write the tracker, for files newer than this
_QUEUE = "transfer_queue"  # the driver of an asynchronous mode writes it after the data
DRIVER_MARK = ".driver_is_saving"  # in a step's folder, while a driver that will not write the tracker saves it
LAST_STEP = "last"  # the text of that mark at a run's last step
_POLL_SECONDS = 0.05


def step_folder_of(folder: Path) -> Path:
    """Return the `global_step_N` of a role's folder. verl's SFT trainer saves straight into that."""
    return folder.parent if folder.name in _ROLES else folder


def root_of(folder: Path) -> Path:
    """Return the run's folder, from a role's."""
    return step_folder_of(folder).parent.resolve()


def step_of(folder: Path) -> int | None:
    """Return the step that a role's folder is of."""
    tag = tracker.tag_of(step_folder_of(folder).name)
    return tag if isinstance(tag, int) else None


def tracked_step(root: Path) -> int | None:
    """Return the step that a run's tracker names."""
    tag = tracker.read_tracker(locate(root))
    return tag if isinstance(tag, int) else None


def require_own_root(root: Path, tracked: int | None, source: Path | None) -> None:
    """Stop a job that would save among the steps of a run which it does not continue.

    Args:
        root: Where the job saves.
        tracked: The step that the tracker names there.
        source: The role's folder that it has resumed from, if any. That may be a copy of the root's tracked step.
    """
    if tracked is None or Settings.from_environment().overwrite:
        return
    if source is None or not (root_of(source) == root or _is_copy(source, root / f"{tracker.STEP_PREFIX}{tracked}")):
        raise RootInUse(
            f"{root} holds step {tracked} of a run that this job does not continue. Nothing was changed.",
            remedy="To continue it, set trainer.resume_mode=auto. For a new run, choose another "
            "trainer.default_local_dir, or set LAYERZERO_OVERWRITE=1.",
        )


def _is_copy(source: Path, step_folder: Path) -> bool:
    save_id = manifest.save_id_in(locate(source))
    original = step_folder / source.relative_to(step_folder_of(source))
    return save_id is not None and save_id == manifest.save_id_in(locate(original))


def make_way(folder: Path, tracked: int | None, previous: int | None) -> None:
    """Prepare a role's folder, so that a kill leaves no step with the actor of one save and the critic of another.

    Args:
        folder: The one to be saved into.
        tracked: The step that the tracker names.
        previous: The step that the role last loaded from this root, or saved there.
    """
    step = step_of(folder)
    is_ahead = tracked is None or step is None or tracked < step
    is_cut_off = is_ahead and not any(step_folder_of(folder).glob("data*.pt"))  # the driver writes that last
    may_remove_stock = is_cut_off or Settings.from_environment().overwrite
    stock_files = _stock_files(folder) if may_remove_stock else []
    if step != previous and (stock_files or (folder / manifest.NAME).exists()):
        _withdraw_step(folder, tracked, previous)
    for file in stock_files:
        file.unlink()


def _withdraw_step(folder: Path, tracked: int | None, previous: int | None) -> None:
    if tracked is not None and tracked == step_of(folder):
        if previous is None:
            (root_of(folder) / tracker.NAME).unlink()
        else:
            tracker.write_tracker(locate(root_of(folder)), previous)
    critic = folder.with_name(_CRITIC)
    if folder.name == VERL_ACTOR and ((critic / manifest.NAME).exists() or _stock_files(critic)):
        shutil.rmtree(critic)


def _stock_files(folder: Path) -> list[Path]:
    return [file for file in folder.glob("*.pt") if VERL_RANK_FILE.fullmatch(file.name)]


def track_once_whole(step_folder: Path, step: int, stop: threading.Event) -> None:
    """Name a step in the tracker once all its roles and the driver's data are durable."""
    while not is_whole(step_folder):
        if stop.wait(_POLL_SECONDS) and not is_whole(step_folder):
            return
    track(step_folder, step)


def track(step_folder: Path, step: int) -> None:
    """Flush the driver's files of a whole step, and name it in the tracker."""
    for path in [step_folder / _DATA, *step_folder.glob(_QUEUE), *step_folder.glob(f"{_QUEUE}/**/*"), step_folder]:
        if path.is_dir():
            locate(path).sync_folder()
        else:
            with open(path, "rb") as file:
                os.fsync(file.fileno())
    tracker.write_tracker(locate(step_folder.parent), step)
    log.info("%s is whole, and the tracker names it.", step_folder)


def is_whole(step_folder: Path) -> bool:
    """Tell whether all roles and the driver have finished a step that the actor has marked."""
    began = (step_folder / MARK).stat().st_mtime_ns  # older files are an earlier run's

    def is_new(file: Path) -> bool:
        return file.exists() and file.stat().st_mtime_ns >= began

    if not is_new(step_folder / _DATA) or not zipfile.is_zipfile(step_folder / _DATA):
        return False
    if (step_folder / DRIVER_MARK).exists():
        return False
    return all(is_new(step_folder / role / manifest.NAME) for role in _ROLES if (step_folder / role).exists())
