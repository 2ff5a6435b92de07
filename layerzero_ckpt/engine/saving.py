"""A save, from the snapshot to the tracker. A background save differs only in copying first."""

from __future__ import annotations

import datetime
import functools
import gc
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any, NamedTuple

import torch

from ..errors import CheckpointError, UsageError, log, some, throughput
from ..storage import commit, tracker
from ..storage.locations import Location
from ..storage.manifest import FileEntry, Identity, Manifest
from . import devices
from .disks import find_disks
from .pending import Background, PendingSave
from .plan import Plan, Source
from .retention import History, Policy
from .snapshot import Snapshot, Watcher
from .staging import Copy, Staging
from .team import Team

Capture = Callable[[Watcher], Snapshot]


class _Taken(NamedTuple):
    """All that a write needs. For a background save, nothing in it belongs to the live job."""

    plan: Plan
    values: dict[int, Any]
    ema_in_optimizer: bool
    source: Callable[[], Source]  # called within a step of the team, so that its error is every rank's


class Saver:
    """Saves into one root. All ranks make one, and call its methods together."""

    def __init__(self, root: Location, team: Team, keep: Sequence[Policy] = ()) -> None:
        self.root = root
        self.parent: Identity | None = None  # the save that this run last wrote or resumed from
        self._team, self._keep, self._history, self._staging = team, keep, History(root), Staging()
        self._disks: list[int] = []
        self._plan: Plan | None = None
        self._sequence: int | None = None
        self._pending: PendingSave | None = None
        self._tidying: Background | None = None
        self._tidied = self._warned = False

    def prepare(self) -> None:
        """Raises on every rank if any cannot write."""
        self._disks = self._disks or find_disks(self._team, self.root)

    def wait(self) -> None:
        """For the save in flight. Raises its error, unless the caller has seen it."""
        try:
            if self._pending and not self._pending.seen:
                self._pending.result()
        finally:
            if self._pending and self._pending.seen:  # after Ctrl-C it is still writing, from the staged copy
                self._pending = None

    @property
    def busy(self) -> bool:
        return bool(self._pending and not self._pending.done())

    def settle(self) -> None:
        """Wait until nothing in the root is changing."""
        try:
            self.wait()
        finally:
            self._join_tidying()

    def close(self) -> None:
        try:
            self.settle()
        finally:
            self._staging, self._plan = Staging(), None

    def save(self, iteration: int, capture: Capture, about: dict[str, Any], *, release: bool = False) -> str:
        started = time.perf_counter()
        self.wait()
        snapshot, plan = self._begin(iteration, lambda: capture(lambda tensors: None))

        def source() -> Source:
            reader = devices.HostReader()
            devices.synchronize(devices.working_on(self._own(snapshot.tensors).values()))
            return lambda number: reader.chunks(snapshot.tensors[number])

        taken = _Taken(plan, snapshot.values, snapshot.ema_in_optimizer, source)
        return self._write(iteration, release, taken, about, started, None)

    def save_async(self, iteration: int, capture: Capture, about: dict[str, Any]) -> PendingSave:
        started = time.perf_counter()
        self.wait()
        with _without_collections():
            taken = self._stage(iteration, capture)
        pause = time.perf_counter() - started
        self._pending = PendingSave(lambda: self._write(iteration, False, taken, about, started, pause))
        return self._pending

    def _stage(self, iteration: int, capture: Capture) -> _Taken:
        copy = Copy(self._staging)
        try:
            # By the last save's plan, which nearly always holds.
            snapshot, plan = self._begin(iteration, lambda: capture(lambda tensors: copy.start(self._own(tensors))))
            copies: dict[int, list[memoryview]] | Exception
            try:
                copies = copy.finish(self._own(snapshot.tensors))
            except Exception as error:  # told to the others in the next step, so that nobody waits here
                copies = error
        finally:
            with suppress(Exception):  # only after an error, which all ranks must hear in the same way
                copy.wait()

        def source() -> Source:
            if isinstance(copies, Exception):
                raise copies
            return copies.__getitem__

        return _Taken(plan, snapshot.values, snapshot.ema_in_optimizer, source)

    def _own(self, tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        mine, count = self._plan.mine if self._plan else [], len(tensors)
        return {number: tensors[number] for number in mine if number < count}

    def _checked(self, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
        for chunk in chunks:
            self._team.check()
            yield chunk

    def _begin(self, iteration: int, capture: Callable[[], Snapshot]) -> tuple[Snapshot, Plan]:
        self.prepare()
        taken: list[Snapshot] = []

        def take() -> tuple[int, bool]:
            if type(iteration) is not int or iteration < 0:
                raise UsageError(f"The iteration must be a whole number of at least 0, not {iteration!r}.")
            taken.append(capture())
            return iteration, self._plan is None or taken[0].outline != self._plan.outline

        def agree(results: list[tuple[int, bool]]) -> bool:
            if len(iterations := {number for number, _ in results}) > 1:
                raise UsageError(f"The ranks are saving different iterations: {some(sorted(iterations))}.")
            return any(changed for _, changed in results)

        if self._team.decide(take, agree):
            self._plan = None  # also if the new one is refused
        self._plan = self._plan or Plan(self._team, taken[0].outline, self._disks)
        return taken[0], self._plan

    def _write(
        self, iteration: int, release: bool, taken: _Taken, about: dict[str, Any], started: float, pause: float | None
    ) -> str:
        team, tag = self._team, tracker.RELEASE if release else iteration
        leads = self._disks[team.rank] == team.rank
        identity = team.decide(
            lambda: self._last_sequence() if leads else 0,
            lambda last: Identity(uuid.uuid4().hex, iteration, max(last) + 1),
        )
        self._sequence = identity.sequence
        transaction = commit.Commit(self.root, tag, identity.save_id)
        manifest: Manifest | None = None

        def write() -> tuple[FileEntry, list[int], bool]:
            source = taken.source()
            entry, checksums = taken.plan.write(
                self.root / workplace, identity.save_id, taken.values, lambda number: self._checked(source(number))
            )
            return entry._replace(disk=self._disks[team.rank]), checksums, taken.ema_in_optimizer

        def conclude(results: list[tuple[FileEntry, list[int], bool]]) -> list[Manifest | None]:
            self._warn_of_drift(taken.plan.compare([checksums for _, checksums, _ in results]))
            facts = {
                **about,
                **_provenance(),
                "optimizer": taken.plan.outline.has_optimizer,
                "ema_in_optimizer": any(r[2] for r in results),
            }
            made = Manifest(identity, self.parent, facts, [entry for entry, _, _ in results], taken.plan.contents)
            return [made if disk == rank else None for rank, disk in enumerate(self._disks)]

        try:
            workplace = team.deal(
                lambda: transaction.begin() if leads else "", lambda places: [places[d] for d in self._disks]
            )
            manifest = team.deal(write, conclude)
            team.each(lambda: transaction.seal(manifest) if manifest else None)
        except CheckpointError:
            with suppress(CheckpointError):
                transaction.abandon()
            raise
        team.each(lambda: transaction.swap() if leads else None)
        self._history.forget(transaction.folder.name)
        team.each(lambda: tracker.write_tracker(self.root, tag) if leads else None)
        self.parent = identity

        if manifest:
            self._tidying = Background("layerzero-prune", lambda: self._tidy(transaction))
        if manifest and not team.rank:
            seconds, size = time.perf_counter() - started, sum(entry.size for entry in manifest.files)
            speed = throughput(size, seconds)
            log.info(
                "Saved iteration %d to %s: %s, pause %.2f s", iteration, transaction.folder, speed, pause or seconds
            )
        return str(transaction.folder)

    def _last_sequence(self) -> int:
        self._join_tidying()
        if self._sequence is None:
            self._sequence = max((save.identity.sequence for save in self._history.saves()), default=0)
        return max(self._sequence, self.parent.sequence if self.parent else 0)

    def _warn_of_drift(self, drifted: list[str]) -> None:
        if drifted and not self._warned:
            self._warned = True
            log.warning(
                "Copies that should be equal differ: %s. Each rank gets its own back; another layout takes the first.",
                some(drifted),
            )

    def _join_tidying(self) -> None:
        if self._tidying:
            self._tidying.ended.wait()

    def _tidy(self, transaction: commit.Commit) -> None:
        """The save is already durable, so a failure here only leaves more on the disk."""
        try:
            commit.finish(transaction, first=not self._tidied)
            self._tidied = True
            for save in self._history.expendable(self._keep):
                commit.delete_checkpoint(save.folder)
        except CheckpointError as error:
            log.warning("Could not clear old checkpoints: %s", error)


@contextmanager
def _without_collections() -> Iterator[None]:
    """A snapshot's many objects die with it. Counted as survivors, they would set off a full garbage collection."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _provenance() -> dict[str, Any]:
    now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    return {"created": now, "versions": {"layerzero-ckpt": own_version(), "torch": str(torch.__version__)}}


@functools.cache
def own_version() -> str:
    try:
        return metadata.version("layerzero-ckpt")
    except metadata.PackageNotFoundError:
        return "unknown"
