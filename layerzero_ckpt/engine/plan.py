"""What a run works out once for all its saves: who writes which tensor, the manifest's contents, the file's layout."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import Mismatch, some
from ..layout.assignment import Copies, Duty, Report, assign
from ..layout.shards import Shard
from ..storage.locations import Location
from ..storage.manifest import FileEntry, encode_catalogue, to_json
from ..storage.pickling import Payload
from ..storage.rank_file import Item, RankFileWriter
from .outline import Outline
from .team import Team

Source = Callable[[int], Iterable[memoryview]]  # an entry's bytes, by its number


class _Copy(NamedTuple):
    """A shard that several ranks write."""

    name: str
    part: str
    shard: Shard
    stage: int
    copies: Copies


class Plan:
    """All ranks make one together. It holds until the outline of any of them changes."""

    def __init__(self, team: Team, outline: Outline, disks: Sequence[int]) -> None:
        self.outline, self._rank = outline, team.rank
        self.contents = b""  # on rank 0
        self._copies: dict[_Copy, list[tuple[int, int]]] = defaultdict(list)  # on rank 0: where its checksums arrive

        def share_out(reports: list[Report]) -> list[Duty]:
            catalogue, duties = assign(reports, disks)
            self.contents = to_json(encode_catalogue(catalogue))
            return duties

        def note(compared: list[list[_Copy]]) -> None:
            for rank, copies in enumerate(compared):
                for position, copy in enumerate(copies):
                    self._copies[copy].append((rank, position))

        report = outline.report()
        duty = team.deal(lambda: report, share_out)
        positions = {holding: position for position, holding in enumerate(report.holdings)}
        only = {position: set(names) for position, names in duty.only.items()}
        others, compared = set(), {}
        for number, name, holding in outline.holdings():
            position = positions[holding]
            if not holding.shard.numel or (position in only and name not in only[position]):
                others.add(number)
            elif position in duty.compare:
                compared[number] = _Copy(name, holding.part, holding.shard, holding.stage, holding.copies)
        self.mine = [number for number in range(len(outline.entries)) if number not in others]  # this rank writes
        self._compared = list(compared)
        team.decide(lambda: list(compared.values()), note)

    @functools.cached_property
    def _file(self) -> tuple[RankFileWriter, list[int | None]]:
        """With the entry in each record. Made by the first write, so that a background save does not pause for it."""
        entries = self.outline.entries
        # They have no content: each write brings its own.
        payloads = {number: Payload(entries[number].dtype, entries[number].shape, list) for number in self.mine}
        named = ((entries[number], payload) for number, payload in payloads.items())
        items = [Item(e.owner.place.name, e.part, e.owner.shard, payload) for e, payload in named if e.part is not None]
        writer = RankFileWriter(self._rank, self.outline.document(payloads), items)
        numbers = {payload: number for number, payload in payloads.items()}
        return writer, [numbers.get(payload) for payload in writer.payloads]

    def write(
        self, folder: Location, save_id: str, values: Mapping[int, Any], source: Source
    ) -> tuple[FileEntry, list[int]]:
        """This rank's file. Gives its line in the manifest, and the checksums for `compare`."""
        writer, order = self._file
        entry, crcs = writer.write(folder, save_id, values, (() if n is None else source(n) for n in order))
        by_entry = dict(zip(order, crcs))
        return entry, [by_entry[number] for number in self._compared]

    def compare(self, checksums: Sequence[Sequence[int]]) -> list[str]:
        """On rank 0. Refuses copies that must agree and do not, and gives those that only should."""
        differing: dict[Copies, list[str]] = defaultdict(list)
        for copy, places in self._copies.items():
            versions: dict[int, int] = {}
            for rank, position in places:
                versions.setdefault(checksums[rank][position], rank)
            if len(versions) > 1:
                differing[copy.copies].append(f"{copy.name} ({copy.part}) on ranks {some(versions.values())}")
        if wrong := differing[Copies.MUST_AGREE]:
            raise Mismatch(
                "Several ranks hold these tensors, with different values, and no wrapper declares how they belong "
                "together. Keep them in sync (DDP does), or give each rank's its own name with names=.\n  "
                + "\n  ".join(wrong)
            )
        return differing[Copies.SHOULD_AGREE]
