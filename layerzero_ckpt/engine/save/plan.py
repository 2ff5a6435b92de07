"""What a run works out once for all its saves: who writes which tensor, the manifest's index, the file's layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.save.copies import CopyComparison, ShardId, WrittenCopy
from layerzero_ckpt.engine.save.dcp_view import DcpChunk, DcpIndex, chunks_of
from layerzero_ckpt.engine.save.replicas import ReplicaCheck
from layerzero_ckpt.engine.save.schema import NameAndPart, SnapshotSchema
from layerzero_ckpt.formats.checkpoint import part_of
from layerzero_ckpt.formats.dcp.flattening import KeyPath
from layerzero_ckpt.formats.native.manifest import FileEntry, encode_index
from layerzero_ckpt.formats.native.rank_file import Item, RankFileWriter
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.serialization.json_files import to_json
from layerzero_ckpt.serialization.pickler import TensorStream, legacy_preamble
from layerzero_ckpt.sharding.assignment import LocalPlan, WriteAssignment, assign
from layerzero_ckpt.tensors.garbage import without_garbage_collection

TensorBytes = Callable[[int], Iterable[memoryview]]  # an entry's bytes, by its number


NodeOfRank = tuple[int, ...]  # a destination's `Nodes.of_rank`


@dataclass(eq=False, kw_only=True)
class FilePlan:
    """What one rank writes into one destination. Each of its nodes gets a copy of the replicated tensors.

    Attributes:
        own_entries: The numbers of the entries that this rank writes.
        compared_entries: The numbers of those that other ranks write too.
        comparison: On rank 0: checks the entries that several ranks write.
        encoded_index: On rank 0: the manifest's list of tensors and shards.
        is_index_checked: On rank 0: whether that list is known to be within the reader's limits.
        has_sent_dcp_chunks: Whether rank 0 has made `dcp_index` from every rank's `dcp_chunks`.
    """

    rank: int
    schema: SnapshotSchema
    own_entries: Sequence[int]
    compared_entries: Sequence[int]
    comparison: CopyComparison
    encoded_index: bytes
    is_index_checked: bool = False
    has_sent_dcp_chunks: bool = False
    dcp_index: DcpIndex | None = None

    def write(
        self, folder: Location, save_id: str, values: Mapping[int, object], tensor_bytes: TensorBytes
    ) -> tuple[FileEntry, list[int]]:
        """Write this rank's file. Returns its line in the manifest, and the checksums of `compared_entries`."""
        writer, entry_of_record = self._file_layout
        contents = (() if number is None else tensor_bytes(number) for number in entry_of_record)
        file_entry, checksums = writer.write(folder, save_id, values, contents)
        checksum_of = dict(zip(entry_of_record, checksums))
        return file_entry, [checksum_of[number] for number in self.compared_entries]

    def dcp_chunks(self) -> list[DcpChunk | KeyPath]:
        """List where this rank's file has the tensors of the view for torch.distributed.checkpoint."""
        writer, entry_of_record = self._file_layout
        offset_of = writer.offsets()
        offsets = {number: offset_of[stream] for number, stream in zip(entry_of_record, writer.streams)}
        return chunks_of(self.schema.dcp_keys or (), self.schema.entries, offsets)

    @functools.cached_property
    @without_garbage_collection()
    def _file_layout(self) -> tuple[RankFileWriter, list[int | None]]:
        """Return the rank file's writer and the entry of each record.

        The first write makes them, so that a background save does not pause for that.
        """
        streams = {}
        items = []
        for number in self.own_entries:
            owner, part, dtype, shape = self.schema.entries[number]
            streams[number] = TensorStream(dtype, shape, list)  # without content: each write brings its own
            if self.schema.dcp_keys is not None:
                streams[number].preamble = legacy_preamble(dtype, tuple(shape)) or b""
            if part is not None:
                items.append(Item(owner.name, part, owner.shard, streams[number]))
        writer = RankFileWriter(self.rank, self.schema.document(streams), items, self.schema.abridge)
        number_of = {stream: number for number, stream in streams.items()}
        return writer, [number_of.get(stream) for stream in writer.streams]


@dataclass(frozen=True, eq=False)
class SavePlan:
    """One rank's plan for all destinations of a save. It holds until the schema of any rank changes.

    Attributes:
        files: The plan of this rank's file, by the nodes of a destination.
        replicas: Checks the entries that not all their holders write.
    """

    schema: SnapshotSchema
    files: Mapping[NodeOfRank, FilePlan]
    replicas: ReplicaCheck

    @functools.cached_property
    def own_entries(self) -> list[int]:
        """List the numbers of the entries that this rank writes into any destination."""
        return sorted(set().union(*(file.own_entries for file in self.files.values())))


def make_plan(
    coordinator: Coordinator,
    schema: SnapshotSchema,
    destinations: Iterable[NodeOfRank],
    unequal: frozenset[NameAndPart],
) -> SavePlan:
    """Check that the ranks' shards form whole tensors, and choose their writers. This takes collectives.

    Args:
        coordinator: The ranks that save together.
        schema: This rank's.
        destinations: The nodes of each place that the save goes to.
        unequal: Tensors of which each rank writes its own copy, though a wrapper declares them replicas.
    """
    local_plan = schema.local_plan(unequal)
    files = {}
    replicas = ReplicaCheck()
    for position, nodes in enumerate(dict.fromkeys(destinations)):
        assignment, index, all_groups = coordinator.reduce_scatter(
            lambda: local_plan, functools.partial(_assign_writers, nodes)
        )
        share = _own_share(schema, unequal, local_plan, assignment)
        copies = list(share.copies.values())
        files[nodes] = FilePlan(
            rank=coordinator.rank,
            schema=schema,
            own_entries=share.entries,
            compared_entries=list(share.copies),
            comparison=CopyComparison(coordinator.gather(copies)),
            encoded_index=index,
        )
        for group, numbers in share.replica_groups.items():
            replicas.own_groups[position, group] = numbers
        for group, tensors in all_groups.items():
            replicas.all_groups[position, group] = tensors
    return SavePlan(schema, files, replicas)


class _Assigned(NamedTuple):
    """Rank 0's answer to a rank. Only its answer to itself has the index and all groups of replicas."""

    assignment: WriteAssignment
    encoded_index: bytes
    all_groups: dict[int, list[NameAndPart]]


def _assign_writers(nodes: NodeOfRank, local_plans: list[LocalPlan]) -> list[_Assigned]:
    index, assignments = assign(local_plans, nodes)
    all_groups = {}
    for assignment in assignments:
        all_groups.update(assignment.replicas)
    others = [_Assigned(assignment, b"", {}) for assignment in assignments[1:]]
    return [_Assigned(assignments[0], to_json(encode_index(index)), all_groups), *others]


class _Share(NamedTuple):
    """A `WriteAssignment`, by the numbers of the schema's entries."""

    entries: list[int]
    copies: dict[int, WrittenCopy]
    replica_groups: dict[int, list[int]]


def _own_share(
    schema: SnapshotSchema, unequal: frozenset[NameAndPart], local_plan: LocalPlan, assignment: WriteAssignment
) -> _Share:
    position_of = {item: position for position, item in enumerate(local_plan.write_items)}
    only_names = {position: set(names) for position, names in assignment.only.items()}
    number_of = {}
    not_written = set()
    compared_parts = {}
    on_several_ranks = set()
    for number, name, item in schema.write_items(unequal):
        position = position_of[item]
        number_of[name, item.part] = number
        if position in only_names or position in assignment.compare:
            on_several_ranks.add(name)
        is_another_ranks = position in only_names and name not in only_names[position]
        if is_another_ranks or not item.shard.numel:
            not_written.add(number)
        elif position in assignment.compare:
            compared_parts[number] = item.part
    for number, state_key in schema.unsharded_state():
        if schema.entries[number].owner.name in on_several_ranks:
            compared_parts[number] = part_of(state_key)

    copies = {}
    for number, part in compared_parts.items():
        entry = schema.entries[number]
        owner = entry.owner
        copies[number] = WrittenCopy(
            shard_id=ShardId(owner.name, part, owner.shard),
            replicas=owner.replicas,
            replica_policy=owner.replica_policy,
            stage=owner.spec.stage,
            itemsize=entry.dtype.itemsize,
            is_elementwise=entry.part is not None,
        )
    replica_groups = {}
    for group, tensors in assignment.replicas.items():
        replica_groups[group] = [number_of[tensor] for tensor in tensors]
    entries = [number for number in range(len(schema.entries)) if number not in not_written]
    return _Share(entries, copies, replica_groups)
