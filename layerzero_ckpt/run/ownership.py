"""What all savers of one root in this process share, so that they count as one job and can take turns."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from layerzero_ckpt.engine.background import BackgroundThread, PendingSave
from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, RootVanished, Superseded
from layerzero_ckpt.formats import local_record, tracker
from layerzero_ckpt.formats.local_record import LocalRecord
from layerzero_ckpt.formats.native.fence import Fence
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.io.mounts import MountPoint
from layerzero_ckpt.run.history import History

_by_root: weakref.WeakValueDictionary[str, Ownership] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_by_root.clear)


class Ownership:
    """This process's part in the writing of one root. Making one changes nothing on the disk.

    Attributes:
        history: The saves in the root.
        turn: On rank 0, held during a commit.
        pending: The last background save.
        cleanup: The pruning after the last save.
        may_have_leftovers: Whether a save may have been killed, or has failed, since the last pruning.
        highest_sequence: The number of the latest save in the root, or of one that this process has begun.
        is_scratch: Whether the root is in a local tier, where it is made anew however it has gone.
    """

    def __init__(self, root: Location) -> None:
        self.history = History(root)
        self.turn = threading.Lock()
        self.pending: weakref.ref[PendingSave] | None = None
        self.cleanup: BackgroundThread | None = None
        self.may_have_leftovers = True
        self.is_scratch = False
        self._root = root
        self._fence: Fence | None = None
        self._writers: weakref.WeakKeyDictionary[object, Fence] = weakref.WeakKeyDictionary()
        self._known_saves: set[str] = set()  # by id: those that were there when the fence was taken, and our own
        self.highest_sequence = 0
        self._mount = MountPoint(root, _is_in_use)

    @classmethod
    def of(cls, root: Location) -> Ownership:
        """Return this process's `Ownership` of a root, under whichever name.

        A folder that was moved away keeps its own.
        """
        key = root.identity()
        known = _by_root.setdefault(key, cls(root))
        if not known.has_lost_root():
            return known
        successor = cls(root)
        _by_root[key] = successor
        return successor

    def has_lost_root(self) -> bool:
        """Return whether saves must fail, since the root is no longer the folder that this process has used."""
        return not self.is_scratch and self._mount.has_vanished()

    def note_root(self) -> None:
        """Remember which folder is at the root's path, now that it is known to be the right one."""
        if not self._writers:
            self._mount = MountPoint(self._root, _is_in_use)

    def explain(self, error: CheckpointError, fence: Fence) -> None:
        """Raise the cause of a failed write, if that is a root which has vanished or a job which has taken it."""
        self._require_root()
        if not fence.is_held():
            self._require_root()
            if self.is_scratch and not fence.is_taken():
                raise RootVanished(f"{self._root} was deleted during the save.", remedy="Save again.")
            raise fence.superseded()
        if isinstance(error, Superseded):
            raise RootVanished(f"{self._root} was away during the save.", remedy="Save again.")

    def fence_for(self, writer: object, check_claim: Callable[[], object]) -> Fence:
        """Return the fence for a save. A writer's first save takes the root from any other job, and no later one does.

        Args:
            writer: Whatever saves.
            check_claim: Raises if a new writer may not have the root.

        Raises:
            Superseded: A newer job has taken the root since this writer's first save.
            StorageError: The root cannot be written, or has vanished.
        """
        self.wait_for_cleanup()
        if writer not in self._writers:
            self._require_root()
            check_claim()  # first, so that a job which is refused shuts no other out
            if self._writers and self._fence and not self._fence.is_held():
                with suppress(Superseded):  # else the root was only emptied, and the other writers may go on too
                    self._take_back(self._fence)
            if self._fence is None or not self._fence.is_held():
                self._fence = self._take(check_claim)
            self._writers[writer] = self._fence
        elif not self._writers[writer].is_held():
            self._take_back(self._writers[writer])
        return self._writers[writer]

    def note_save(self, save_id: str) -> None:
        """Remember a save of this process, which it is about to begin or to name in the root's record."""
        self._known_saves.add(save_id)

    def wait_for_pending(self) -> None:
        """Wait until the last background save has ended, well or badly."""
        pending = self.pending() if self.pending else None
        if pending:
            pending.wait()

    def wait_for_cleanup(self) -> None:
        """Wait until the pruning after the last save has ended."""
        if self.cleanup:
            self.cleanup.wait()

    def leave(self, writer: object) -> None:
        """Note that a writer has saved for the last time. The last writer to leave releases the fence."""
        fence = self._writers.pop(writer, None)
        if fence is not None and fence not in self._writers.values():
            _release(fence, os.getpid())

    def _require_root(self) -> None:
        if not self.is_scratch:
            self._mount.require_present()

    def _take(self, check_claim: Callable[[], object]) -> Fence:
        fence = Fence(self._root)
        fence.take()
        try:
            check_claim()  # the job that had the root may have saved once more
        except CheckpointError:
            _release(fence, os.getpid())
            raise
        self._mount = MountPoint(self._root, _is_in_use)
        if self._root.renames:  # an object store's client cannot be used from a finalizer, or at exit
            weakref.finalize(self, _release, fence, os.getpid())
        saves = self.history.saves()
        self._known_saves = {save.identity.save_id for save in saves} | self._local_saves()
        self.highest_sequence = max((save.identity.sequence for save in saves), default=0)
        self.may_have_leftovers = True
        return fence

    def _take_back(self, fence: Fence) -> None:
        """Take a lost fence again if the root was only emptied. Raise `Superseded` if another job has been there."""
        if fence is not self._fence:
            raise fence.superseded()
        self._require_root()
        if fence.is_held():  # it was away only for a moment
            return
        fence.take_if_free()
        self._mount = MountPoint(self._root, _is_in_use)
        present = {save.identity.save_id for save in self.history.saves()} | self._local_saves()
        if not present <= self._known_saves:
            fence.release()
            raise fence.superseded()

    def _local_saves(self) -> set[str]:
        """Return the id of the local save that the root's record names, as a set of one or none."""
        with suppress(CorruptCheckpoint):
            record = LocalRecord.read(self._root)
            return {record.save.save_id} if record else set()
        return set()


def _is_in_use(folder: Location) -> bool:
    """Return whether a job has saved into a folder, or has begun to."""
    return Fence(folder).is_taken() or not {tracker.NAME, local_record.NAME}.isdisjoint(folder.names())


def _release(fence: Fence, pid: int) -> None:
    if os.getpid() == pid:  # not in a fork, such as a data loader's worker
        with suppress(CheckpointError):
            fence.release()
