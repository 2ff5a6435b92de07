"""Everything that is wrong with a checkpoint, not just the first thing."""

from __future__ import annotations

from collections.abc import Iterator

from layerzero_ckpt.errors import CheckpointError, Pruned, Unsupported, UsageError
from layerzero_ckpt.formats import discovery, save_roots
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.export_plan import lacking_layers
from layerzero_ckpt.formats.mindspeed.files import MindSpeedFile
from layerzero_ckpt.formats.mindspeed.reader import ranks_in
from layerzero_ckpt.formats.native import commit
from layerzero_ckpt.formats.native.rank_file import file_name
from layerzero_ckpt.formats.registry import open_ref, refuse_if_pruned, require, show_warnings, with_recovery_hint
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log


def all_problems(ref: CheckpointRef) -> list[str]:
    """Read every byte of a checkpoint, and list all that is missing or damaged. Raises `Pruned` if it is gone."""
    try:
        checkpoint = open_ref(ref)
    except CheckpointError as error:
        if isinstance(error, Unsupported | UsageError) and ref.format != discovery.MINDSPEED:  # that is no damage
            raise
        problems = list(error.lines)
        if ref.format == discovery.MINDSPEED:
            problems += _problems_of_each_file(ref.location)
    else:
        show_warnings(checkpoint)
        with with_recovery_hint(ref, "--iteration {}"):
            problems = list(checkpoint.problems()) or _missing_layers(checkpoint)
        _warn_of_unchecked_files(checkpoint)
    if problems:
        refuse_if_pruned(ref)
    return list(dict.fromkeys(problems))


def problems_in_root(root: Location, flag: str) -> Iterator[tuple[Location, list[str]]]:
    """Yield each checkpoint of a root with its problems, and the root itself if its tracker leads to none.

    Saves that a job is writing or pruning are passed over, with a warning. `flag` spells the choice of an iteration.
    """
    root = save_roots.save_root_in(root)
    folders = save_roots.folders(root)
    current = None
    try:
        current = require(root, None, flag)
    except CheckpointError as error:
        if not folders:
            raise
        yield root, list(error.lines)
    if current and current.tag not in folders:  # the path is one checkpoint, perhaps beside others
        yield current.location, all_problems(current)
    for tag, folder in folders.items():
        try:
            ref = discovery.ref_of(folder, tag, root)
            is_passing = (folder / commit.UNFINISHED).stat() or not (folder.stat() or folder.is_link())
            if ref.format == discovery.UNFINISHED and is_passing and not (current and current.tag == tag):
                log.warning("%s is not checked: it is being written or pruned, or a kill has left it.", folder)
                continue
            problems = all_problems(ref)
        except Pruned as error:
            log.warning("%s", error)
            continue
        except CheckpointError as error:
            problems = list(error.lines)
        yield folder, problems


def _warn_of_unchecked_files(checkpoint: Checkpoint) -> None:
    checked = checkpoint.checked_files()
    if checked is None:
        return
    known = set(checked)
    unchecked = [path for path in _files_in(checkpoint.location) if path not in known]
    if unchecked:
        names = format_list(sorted(unchecked))
        log.warning(
            "%s: these files have no checksums in the checkpoint, and were not checked: %s.", checkpoint.location, names
        )


def _files_in(folder: Location, depth: int = 3) -> Iterator[str]:
    """List the files below a folder, without the hidden ones."""
    for name, entry in folder.entries().items():
        if name.startswith("."):
            continue
        if entry.is_folder and depth:
            for path in _files_in(folder / name, depth - 1):
                yield f"{name}/{path}"
        else:
            yield name


def _problems_of_each_file(folder: Location) -> Iterator[str]:
    """Yield the problems of each of MindSpeed's files. Each has checksums of its own, whatever ails the others."""
    for rank in ranks_in(folder):
        try:
            yield from MindSpeedFile(folder / file_name(rank)).problems()
        except CheckpointError as error:
            yield str(error)


def _missing_layers(checkpoint: Checkpoint) -> list[str]:
    """Report the layers that the arguments promise and the files lack.

    Only undamaged files have arguments that can be read.
    """
    lacking = lacking_layers(checkpoint)
    return [f"{checkpoint.location}: {lacking}."] if lacking else []
