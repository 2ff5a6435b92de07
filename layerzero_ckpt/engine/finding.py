"""All ranks open the same checkpoint, also where each node sees only its own files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..errors import CheckpointError, CorruptCheckpoint, log
from ..formats import discovery, opening
from ..formats.checkpoint import Checkpoint
from ..formats.discovery import Found
from ..formats.layerzero.reading import LayerZeroCheckpoint
from ..formats.mindspeed import reading as mindspeed
from ..formats.mindspeed.files import MindSpeedFile, Summary
from ..formats.mindspeed.layout import Survey
from ..storage import commit, tracker
from ..storage.locations import Location
from ..storage.manifest import Manifest
from .team import Team


class Opened(NamedTuple):
    checkpoint: Checkpoint
    found: Found


def find_together(team: Team, source: Location, iteration: int | None, flag: str, *, warn: bool = True) -> Found | None:
    """Rank 0 chooses."""

    def choose() -> tuple[str | None, str, int | str | None] | None:
        found = discovery.find(source, iteration, flag, warn=warn)
        return found and (found.location.name if found.root else None, found.format, found.tag)

    if (choice := team.first(choose)) is None:
        team.each(lambda: _refuse_if_only_here(source, team.rank))
        return None
    name, kind, tag = choice
    return Found(source, kind, tag) if name is None else Found(source / name, kind, tag, source)


def _refuse_if_only_here(source: Location, rank: int) -> None:
    if rank and (source / tracker.NAME).stat():
        raise CorruptCheckpoint(
            f"{source} holds a checkpoint on this rank's disk, but none on rank 0's. Start the ranks on the nodes "
            "that saved it, or copy all its files into one folder."
        )


def open_together(team: Team, found: Found, iteration: int | None, flag: str) -> Opened:
    with advising(team, found, flag):
        if found.format == discovery.OURS:
            checkpoint: Checkpoint = _open_ours(team, found)
        elif found.format == discovery.MINDSPEED:
            checkpoint = _open_mindspeed(team, found.location)
        else:
            checkpoint = team.each(lambda: opening.open_found(found))
    opening.check_iteration(checkpoint, found, iteration)
    if not team.rank:
        for warning in checkpoint.warnings:
            log.warning("%s: %s", checkpoint.location, warning)
    return Opened(checkpoint, found)


@contextmanager
def advising(team: Team, found: Found, flag: str) -> Iterator[None]:
    """For team steps, whose errors all ranks share."""
    try:
        yield
    except CorruptCheckpoint as error:
        raise CorruptCheckpoint(f"{error}\n{team.first(lambda: opening.advice(found, flag))}") from error


def _open_ours(team: Team, found: Found) -> LayerZeroCheckpoint:
    save_id = team.first(lambda: Manifest.read(found.location).identity.save_id)

    def open_here() -> LayerZeroCheckpoint:
        checkpoint = LayerZeroCheckpoint(_folder_of(found, save_id))
        checkpoint.check_files(range(team.rank, len(checkpoint.disks), team.size))
        return checkpoint

    return team.each(open_here)


def _folder_of(found: Found, save_id: str) -> Location:
    """On a node's own disk, a kill may have left the chosen save just before or after its swap."""

    def candidates() -> Iterator[Location]:
        yield found.location
        if root := found.root:
            yield from (folder for tag, folder in discovery.folders(root).items() if tag == found.tag)
            yield from (
                folder
                for state in ("saving", "replaced")
                for tag, folder in commit.siblings(root, state)
                if tag == found.tag
            )

    problem = f"{found.location} on this rank's disk is from another save than rank 0's."
    for number, folder in enumerate(candidates()):
        try:
            if Manifest.read(folder).identity.save_id == save_id:
                return folder
        except CheckpointError as error:
            problem = problem if number else f"{error} Rank 0 sees it; this rank must too."
    raise CorruptCheckpoint(problem)


def _open_mindspeed(team: Team, folder: Location) -> mindspeed.MindSpeedCheckpoint:
    """These files have no manifest, so the ranks share the work of reading what is in them."""
    files: dict[int, MindSpeedFile] = {}

    def summarise() -> dict[int, Summary]:
        files.update(
            mindspeed.open_files(folder, [r for r in mindspeed.ranks_in(folder) if r % team.size == team.rank])
        )
        return {rank: file.summary for rank, file in files.items()}

    def combine(shares: list[dict[int, Summary]]) -> Survey:
        return mindspeed.survey_files(folder, {rank: each for share in shares for rank, each in share.items()})

    found = team.decide(summarise, combine)
    return team.each(lambda: mindspeed.MindSpeedCheckpoint(folder, found, files))
