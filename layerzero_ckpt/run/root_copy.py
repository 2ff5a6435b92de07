"""Copy the iterations of one save root into another, whose tracker only ever moves forward."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from layerzero_ckpt.errors import (
    CheckpointError,
    CorruptCheckpoint,
    Pruned,
    RootInUse,
    StorageError,
    Unsupported,
    UsageError,
)
from layerzero_ckpt.formats import discovery, local_record, save_roots, tracker, trainer_names
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.metadata import run_of
from layerzero_ckpt.formats.native import commit, manifest
from layerzero_ckpt.formats.native.fence import Fence
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.tracker import Tag
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.run.folder_copy import Progress, SourceFile, clear_temporaries, copy_checkpoint, copy_file

_CHOOSE_ANOTHER = "Choose another destination."


class Copied(NamedTuple):
    """The outcome for one checkpoint. The names of the fields are keys in the JSON output."""

    source: str
    path: str
    written: int  # bytes
    problem: str | None = None


def choose_checkpoints(chosen: CheckpointRef, *, whole_root: bool) -> list[CheckpointRef]:
    """List what a copy takes, in order: the chosen checkpoint after its base, and then the root's others."""
    refs = [chosen]
    base = _base_beside(chosen)
    if base:
        refs.insert(0, base)
    if whole_root and chosen.root and chosen.tag is None:
        log.warning("Only %s is copied, since the root's current checkpoint is no numbered one.", chosen.location)
    elif whole_root and chosen.root:
        for tag, folder in save_roots.folders(chosen.root).items():
            ref = discovery.ref_of(folder, tag, chosen.root)
            if ref.format != discovery.UNFINISHED and all(tag != earlier.tag for earlier in refs):
                refs.append(ref)
    return refs


def copy(
    refs: Sequence[CheckpointRef], chosen: CheckpointRef, destination: Location, progress: Progress, *, whole_root: bool
) -> list[Copied]:
    """Copy checkpoints. A damaged one, or one whose place is taken, is reported and does not stop the others.

    Args:
        refs: What `choose_checkpoints` gave.
        chosen: The one that the destination's tracker is to name, unless it names a later one.
        destination: A root. If `chosen` is no iteration, or this is an iteration's folder, the copy itself.
        progress: Is told of the bytes that are done.
        whole_root: Whether the files beside the iterations go along.

    Raises:
        UsageError: The destination is the source, or lies in it.
        RootInUse: It is the root of a running job, or of another run.
        StorageError: A store has refused. The same call goes on from there.
    """
    _refuse_overlap(refs, destination)
    if chosen.tag is None or tracker.tag_of(destination.name) is not None:
        return [_copy_alone(refs, chosen, destination, progress)]

    fence = Fence(destination)
    fence.take_for_copy()
    try:
        current = _current_in(destination)
        _refuse_other_run(destination, current, chosen)
        outcomes = []
        for ref in refs:
            try:
                outcomes.append(_copy_iteration(ref, fence, progress))
            except Pruned as error:
                if refs.index(ref) <= refs.index(chosen):
                    raise
                log.warning("%s", error)
            is_whole = not any(outcome.problem for outcome in outcomes)
            if ref is chosen and is_whole:
                _advance_tracker(fence, chosen, current)
        if whole_root and chosen.root and not outcomes[refs.index(chosen)].problem:
            outcomes += _copy_files_beside(chosen.root, destination, _tracker_name(chosen))
        return outcomes
    except StorageError:
        fence.require()  # a job that has taken the root meanwhile causes all kinds of errors
        raise
    finally:
        with suppress(CheckpointError):
            fence.release()


def _copy_alone(refs: Sequence[CheckpointRef], chosen: CheckpointRef, target: Location, progress: Progress) -> Copied:
    if chosen.tag is not None and (tracker.tag_of(target.name) != chosen.tag or len(refs) > 1):
        raise UsageError(
            f"{target} is named as one iteration, and the source is another or has more.",
            remedy=f"Name the root to copy into, such as {target.parent}.",
        )
    return Copied(str(chosen.location), str(target), copy_checkpoint(chosen, target, progress))


def _copy_iteration(ref: CheckpointRef, fence: Fence, progress: Progress) -> Copied:
    assert ref.tag is not None
    existing = save_roots.folders(fence.root).get(ref.tag)
    name = existing.name if existing else _own_name(ref.location)
    outcome = Copied(str(ref.location), str(fence.root / name), written=0)
    try:
        return outcome._replace(written=copy_checkpoint(ref, fence.guarded_root / name, progress))
    except Pruned:
        raise
    except (CorruptCheckpoint, Unsupported, UsageError) as error:
        fence.require()
        return outcome._replace(problem=str(error))


def _own_name(folder: Location) -> str:
    """Return the name of an iteration's folder, also of one that an interrupted swap has left aside."""
    return folder.name.split(".")[1] if folder.name.endswith(commit.REPLACED) else folder.name


def _has_megatrons_name(folder: Location) -> bool:
    """Tell whether a tracker can name a folder. It cannot name those of Trainer and DeepSpeed."""
    return tracker.tag_of(_own_name(folder)) is not None


def _base_beside(ref: CheckpointRef) -> CheckpointRef | None:
    """Return the iteration of the same root that has a save's frozen weights. Warn of a base elsewhere."""
    if ref.format != discovery.OURS:
        return None
    try:
        about = Manifest.read(ref.location).about
    except CorruptCheckpoint:  # the copy reports it
        return None
    name = str(about.get("base_in_root"))
    if tracker.tag_of(name) is not None and (ref.location.parent / name).stat():
        return discovery.ref_of(ref.location.parent / name, tracker.tag_of(name))
    if about.get("base"):
        log.warning("%s needs the frozen weights in %s, which is not copied.", ref.location, about["base"])
    return None


def _refuse_overlap(refs: Sequence[CheckpointRef], destination: Location) -> None:
    path = _real_path(destination)
    for ref in refs:
        is_own_root = ref.tag is not None and path == _real_path(ref.location.parent)
        if is_own_root or f"{path}/".startswith(f"{_real_path(ref.location)}/"):
            raise UsageError(f"{destination} is the source, or lies in it.", remedy=_CHOOSE_ANOTHER)


def _real_path(location: Location) -> str:
    return location.identity() if location.renames else str(location)


def _current_in(root: Location) -> Tag | None:
    """Return the iteration that a resume from a root asks for, even if that folder is gone."""
    tracked = tracker.read_tracker(root)
    if tracked is not None:
        return tracked
    latest = trainer_names.latest_of_deepspeed(root, root.names())
    if latest:
        step = trainer_names.step_of(latest.name)
        if step is None:
            raise RootInUse(f"{root} resumes from {latest.name}, which may be later.", remedy=_CHOOSE_ANOTHER)
        return step
    for tag, folder in reversed(save_roots.folders(root).items()):
        if discovery.ref_of(folder).format != discovery.UNFINISHED:
            return tag
    return None


def _refuse_other_run(root: Location, current: Tag | None, chosen: CheckpointRef) -> None:
    if (root / local_record.NAME).stat():
        raise RootInUse(f"{root} names a save in a local tier, which would no longer resume.", remedy=_CHOOSE_ANOTHER)
    folder = save_roots.folders(root).get(current) if current is not None else None
    if folder and _has_megatrons_name(folder) != _has_megatrons_name(chosen.location):
        raise RootInUse(f"{root} holds the saves of another trainer, up to {folder.name}.", remedy=_CHOOSE_ANOTHER)
    save_id = manifest.save_id_in(folder) if folder else None
    if folder is None or save_id is None or run_of(save_id) in _runs_in(chosen.location.parent):
        return
    if not Manifest.read(folder).about.get("converted"):
        raise RootInUse(f"{root} holds the saves of another run, up to {folder.name}.", remedy=_CHOOSE_ANOTHER)


def _runs_in(root: Location) -> Collection[str]:
    save_ids = map(manifest.save_id_in, save_roots.folders(root).values())
    return {run_of(save_id) for save_id in save_ids if save_id}


def _advance_tracker(fence: Fence, chosen: CheckpointRef, current: Tag | None) -> None:
    """Make a copied checkpoint the current one, by the file that its trainer reads, unless a later one is."""
    assert chosen.tag is not None
    if current is not None and _position(current) > _position(chosen.tag):
        log.warning("A resume from %s still takes iteration %s, which is later.", fence.root, current)
        return
    name = _tracker_name(chosen)
    if name:
        text = str(chosen.tag) if name == tracker.NAME else chosen.location.name
        fence.require()
        clear_temporaries(fence.root / name)
        (fence.guarded_root / name).replace_with(text.encode())


def _tracker_name(ref: CheckpointRef) -> str:
    """Return the file that names the current checkpoint of such a root, or "" if the highest is."""
    if _has_megatrons_name(ref.location):
        return tracker.NAME
    return trainer_names.DEEPSPEED_LATEST if ref.format == discovery.DEEPSPEED else ""


def _position(tag: Tag) -> int:
    return tag if isinstance(tag, int) else -1


def _copy_files_beside(root: Location, destination: Location, tracker_name: str) -> list[Copied]:
    """Copy the root's other files, such as an adapter's config, and name what is left out."""
    left_out = []
    outcomes = []
    for name, entry in root.entries().items():
        if name.startswith(".") or name in (local_record.NAME, tracker_name) or tracker.tag_of(name) is not None:
            continue
        if entry.is_folder:
            left_out.append(name)
            continue
        outcome = Copied(str(root / name), str(destination / name), written=0)
        try:
            written = copy_file(SourceFile.plain(root / name), destination / name, lambda done: None)
            outcomes.append(outcome._replace(written=written))
        except UsageError as error:
            outcomes.append(outcome._replace(problem=str(error)))
    if left_out:
        log.warning("These folders of %s are no iterations, and are not copied: %s.", root, format_list(left_out))
    return outcomes
