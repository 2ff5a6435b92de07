"""Finding out at set-up whether every rank can write the save folder, and which ranks share a file system."""

from __future__ import annotations

from contextlib import suppress

from ..errors import StorageError
from ..storage.commit import probe_name
from ..storage.locations import Location
from .team import Team


def find_disks(team: Team, root: Location) -> list[int]:
    """For each rank, the lowest rank that sees the same files."""
    folder = root / team.first(probe_name)

    def leave_mark() -> None:
        try:
            folder.make_folder()
            (folder / str(team.rank)).replace_with(b"")
        except StorageError as error:
            raise StorageError(f"The save folder {root} cannot be written: {error}") from error

    def lowest() -> int:
        if team.rank not in (ranks := [int(name) for name in folder.entries() if name.isdigit()]):
            raise StorageError(f"A file written into {folder} has vanished. Is something else clearing {root}?")
        return min(ranks)

    try:
        team.each(leave_mark)
        return team.decide(lowest, list)
    finally:
        with suppress(StorageError):
            (folder / str(team.rank)).remove()
        team.each(lambda: None)
        folder.remove_if_empty()
