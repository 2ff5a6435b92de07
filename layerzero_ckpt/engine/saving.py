"""A save, from the snapshot to the tracker. A background save differs only in copying first."""

from __future__ import annotations

import datetime
import functools
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch

from ..errors import CheckpointError, Mismatch, UsageError, log, some, throughput
from ..layout.assignment import Copies, Duty, Report, assign
from ..storage import commit, tracker
from ..storage.archives import Payload
from ..storage.locations import Location
from ..storage.manifest import FileEntry, Identity, Manifest, encode_catalogue
from ..storage.rank_file import Item, write_rank_file
from ..storage.reader import as_bytes
from . import devices
from .disks import find_disks
from .pending import Background, PendingSave
from .retention import History, Policy
from .snapshot import Entry, Snapshot, Watcher
from .staging import Copy, Staging
from .team import Team

Capture = Callable[[Watcher], Snapshot]
_Checksums = dict[tuple[Any, ...], int]


class Saver:
    """Saves into one root. All ranks make one, and call its methods together."""

    def __init__(self, root: Location, team: Team, keep: Sequence[Policy] = ()) -> None:
        self.root = root
        self.parent: Identity | None = None  # the save that this run last wrote or resumed from
        self._team, self._keep, self._history, self._staging = team, keep, History(root), Staging()
        self._disks: list[int] = []
        self._signature: list[Any] | None = None
        self._mine: list[int] = []  # the entries that this rank writes
        self._compared: set[int] = set()
        self._contents: dict[str, Any] = {}  # on rank 0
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
            self._staging = Staging()

    def save(self, iteration: int, capture: Capture, about: dict[str, Any], *, release: bool = False) -> str:
        started = time.perf_counter()
        snapshot = self._begin(iteration, lambda: capture(lambda entries: None))
        reader = devices.HostReader()

        def payloads() -> dict[int, Payload]:
            tensors = self._own(snapshot.entries)
            devices.synchronize(devices.working_on(tensors.values()))
            return {number: self._payload(t, functools.partial(reader.chunks, t)) for number, t in tensors.items()}

        return self._write(iteration, release, snapshot, payloads, about, started, None)

    def save_async(self, iteration: int, capture: Capture, about: dict[str, Any]) -> PendingSave:
        started, copy = time.perf_counter(), Copy(self._staging)
        try:
            # By the last save's plan, which nearly always holds.
            snapshot = self._begin(iteration, lambda: capture(lambda entries: copy.start(self._own(entries))))
            tensors = self._own(snapshot.entries)
            forms = {number: (tensor.dtype, tensor.shape) for number, tensor in tensors.items()}
            copies: dict[int, list[torch.Tensor]] | Exception
            try:
                copies = copy.finish(tensors)
            except Exception as error:  # told to the others in the next step, so that nobody waits here
                copies = error
        finally:
            with suppress(Exception):  # only after an error, which all ranks must hear in the same way
                copy.wait()

        def payloads() -> dict[int, Payload]:
            if isinstance(copies, Exception):
                raise copies
            return {
                number: Payload(*form, functools.partial(self._checked, map(as_bytes, copies[number])))
                for number, form in forms.items()
            }

        pause = time.perf_counter() - started
        self._pending = PendingSave(lambda: self._write(iteration, False, snapshot, payloads, about, started, pause))
        return self._pending

    def _own(self, entries: list[Entry]) -> dict[int, torch.Tensor]:
        return {number: entries[number].tensor for number in self._mine if number < len(entries)}

    def _payload(self, tensor: torch.Tensor, chunks: Callable[[], Iterable[memoryview]]) -> Payload:
        return Payload(tensor.dtype, tensor.shape, lambda: self._checked(chunks()))

    def _checked(self, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
        for chunk in chunks:
            self._team.check()
            yield chunk

    def _begin(self, iteration: int, capture: Callable[[], Snapshot]) -> Snapshot:
        self.wait()
        self.prepare()
        taken: list[Any] = []

        def take() -> tuple[int, bool]:
            if type(iteration) is not int or iteration < 0:
                raise UsageError(f"The iteration must be a whole number of at least 0, not {iteration!r}.")
            snapshot = capture()
            taken.extend((snapshot, snapshot.signature()))
            return iteration, taken[1] != self._signature

        def agree(results: list[tuple[int, bool]]) -> bool:
            if len(iterations := {number for number, _ in results}) > 1:
                raise UsageError(f"The ranks are saving different iterations: {some(sorted(iterations))}.")
            return any(changed for _, changed in results)

        changed = self._team.decide(take, agree)
        snapshot: Snapshot = taken[0]
        if changed:
            self._signature = None
            self._plan(snapshot)
            self._signature = taken[1]
        return snapshot

    def _plan(self, snapshot: Snapshot) -> None:
        """Done once for a run, unless some rank's tensors change."""

        def share_out(reports: list[Report]) -> list[Duty]:
            catalogue, duties = assign(reports, self._disks)
            self._contents = encode_catalogue(catalogue)
            return duties

        report = snapshot.report()
        duty = self._team.deal(lambda: report, share_out)
        positions = {holding: position for position, holding in enumerate(report.holdings)}
        only = {position: set(names) for position, names in duty.only.items()}
        self._mine, self._compared = [], set()
        for number, (slot, holding, _) in enumerate(snapshot.entries):
            position = positions[holding]
            if holding.shard.numel and (position not in only or slot.name in only[position]):
                self._mine.append(number)
                if position in duty.compare:
                    self._compared.add(number)

    def _write(
        self,
        iteration: int,
        release: bool,
        snapshot: Snapshot,
        make_payloads: Callable[[], dict[int, Payload]],
        about: dict[str, Any],
        started: float,
        pause: float | None,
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

        def write() -> tuple[FileEntry, _Checksums, bool]:
            payloads, entries = make_payloads(), snapshot.entries
            items = [
                Item(entries[i].slot.name, entries[i].holding.part, entries[i].holding.shard, p)
                for i, p in payloads.items()
            ]
            entry, crcs = write_rank_file(
                self.root / workplace, identity.save_id, team.rank, snapshot.document(payloads), items
            )
            compared = (
                (item, entries[i].holding, crc) for i, item, crc in zip(payloads, items, crcs) if i in self._compared
            )
            checksums = {(*item[:3], holding.stage, holding.copies): crc for item, holding, crc in compared}
            return entry._replace(disk=self._disks[team.rank]), checksums, snapshot.ema_in_optimizer

        def conclude(results: list[tuple[FileEntry, _Checksums, bool]]) -> list[Manifest | None]:
            self._compare([checksums for _, checksums, _ in results])
            facts = {
                **about,
                **_provenance(),
                "optimizer": snapshot.has_optimizer,
                "ema_in_optimizer": any(r[2] for r in results),
            }
            made = Manifest(identity, self.parent, facts, [entry for entry, _, _ in results], self._contents)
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

    def _compare(self, checksums: list[_Checksums]) -> None:
        versions: dict[tuple[Any, ...], dict[int, int]] = defaultdict(dict)
        for rank, found in enumerate(checksums):
            for key, crc in found.items():
                versions[key].setdefault(crc, rank)
        differing: dict[Copies, list[str]] = defaultdict(list)
        for (name, part, *_, copies), ranks in versions.items():
            if len(ranks) > 1:
                differing[copies].append(f"{name} ({part}) on ranks {some(ranks.values())}")
        if wrong := differing[Copies.MUST_AGREE]:
            raise Mismatch(
                "Several ranks hold these tensors, with different values, and no wrapper declares how they belong "
                "together. Keep them in sync (DDP does), or give each rank's its own name with names=.\n  "
                + "\n  ".join(wrong)
            )
        if (drifted := differing[Copies.SHOULD_AGREE]) and not self._warned:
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


def _provenance() -> dict[str, Any]:
    now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    return {"created": now, "versions": {"layerzero-ckpt": own_version(), "torch": str(torch.__version__)}}


@functools.cache
def own_version() -> str:
    try:
        return metadata.version("layerzero-ckpt")
    except metadata.PackageNotFoundError:
        return "unknown"
