"""The right to change a save root. The job that takes it last has it, and nobody has to give it back."""

from __future__ import annotations

import re
import uuid

from layerzero_ckpt.errors import RootInUse, Superseded
from layerzero_ckpt.io.locations import Location

_MARK = re.compile(r"\.writer\.(?P<epoch>[0-9]{1,18})\.[0-9a-f]{32}")
_OF_A_COPY = f".writer.0.{0:016}"  # the start of such a mark


class Fence:
    """One job's mark in a root. A job that takes the root removes all other marks, which shuts their jobs out.

    Attributes:
        root: The save root.
    """

    def __init__(self, root: Location) -> None:
        self.root = root
        self._mark: Location | None = None

    @property
    def guarded_root(self) -> Location:
        """Return the root, in a form through which nothing can be changed once another job has taken it."""
        assert self._mark is not None, "take() comes first"
        return self.root.behind_fence(self._mark, self.require)

    def take(self) -> None:
        """Take the root from whichever job has it.

        Raises:
            Superseded: Another job was taking it at the same moment, and has won.
            StorageError: The root cannot be written.
        """
        self._compete(epoch=max(map(_epoch_of, self._marks()), default=0) + 1)

    def take_if_free(self) -> None:
        """Take the root as `take` does, but raise `Superseded` if any other job has a mark."""
        self._compete(epoch=0)

    def take_for_copy(self) -> None:
        """Take the root from an earlier copy, which may have been killed, but from no job. Any job can take it back.

        Raises:
            RootInUse: A job has a mark there.
        """
        self.root.make_folder()
        mark = self.root / f"{_OF_A_COPY}{uuid.uuid4().hex[:16]}"
        mark.make_mark()
        others = [name for name in self._marks() if name != mark.name]
        for name in others:
            if not name.startswith(_OF_A_COPY):
                mark.remove()
                raise RootInUse(
                    f"A job is saving into {self.root}, or has ended without leaving it.",
                    remedy=f"Choose another destination. Or, if that job is over, delete {self.root / name}.",
                )
        for name in others:
            (self.root / name).remove()
        self._mark = mark

    def is_held(self) -> bool:
        """Return whether this job's mark is still there."""
        if self._mark is None:
            return False
        if self.root.renames:  # NFS answers a stat from its cache, but checks with the server before a listing
            return self._mark.name in self.root.names()
        return self._mark.stat() is not None

    def is_taken(self) -> bool:
        """Tell whether any job has a mark in the root. One that has crashed leaves its own there."""
        return bool(self._marks())

    def require(self) -> None:
        """Raise `Superseded` unless this job still has the root."""
        if not self.is_held():
            raise self.superseded()

    def release(self) -> None:
        """Remove this job's mark. That is only tidiness: a mark that stays hinders no later job."""
        if self._mark is not None:
            self._mark.remove()
            self._mark = None

    def superseded(self) -> Superseded:
        """Return the error for a job that has lost the root."""
        return Superseded(
            f"A newer job has begun to save into {self.root}, so this one may no longer.",
            remedy="Stop this job, or give each job a folder of its own.",
        )

    def _compete(self, epoch: int) -> None:
        """Make this job's mark, and look for other jobs' marks.

        Each job lists after it has made its mark, so of two at least one sees the other.
        """
        self.root.make_folder()
        mark = self.root / f".writer.{epoch}.{uuid.uuid4().hex}"
        mark.make_mark()
        others = [name for name in self._marks() if name != mark.name]
        if any((_epoch_of(name), name) > (epoch, mark.name) or epoch == 0 for name in others):
            mark.remove()
            raise self.superseded()
        for name in others:
            (self.root / name).remove()
        self._mark = mark

    def _marks(self) -> list[str]:
        return [name for name in self.root.names() if _MARK.fullmatch(name)]


def _epoch_of(mark: str) -> int:
    return int(mark.split(".")[2])
