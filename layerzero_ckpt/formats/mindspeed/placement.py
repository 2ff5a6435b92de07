"""Where each rank's shard lies in its whole tensor.

LayerZero flattens a rank's tensor, and deals its elements out over a ZeRO group. Every rank then trains with the tensor
that its group gathers, whatever its own place in tensor or expert parallelism.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported
from layerzero_ckpt.formats.mindspeed.copies import SecondCopy
from layerzero_ckpt.formats.mindspeed.summary import RankSummary
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.megatron import experts
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.packed_experts import split_packed
from layerzero_ckpt.models.megatron.stages import StageLayers, looks_like_layer
from layerzero_ckpt.models.megatron.tensor_parallel import GATED, split_of
from layerzero_ckpt.serialization.builders import DTYPES
from layerzero_ckpt.sharding.assignment import ReplicaPolicy, WriteItem
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.shards import Shard, tensor_parallel


class StageFiles(NamedTuple):
    """A pipeline stage: its number, its ranks' files in order, and the numbers of its layers in the whole model."""

    number: int
    files: Sequence[RankSummary]
    layers: StageLayers


class _Role(NamedTuple):
    """Which tensor-parallel slice a rank computes with, and of which expert rank's experts."""

    slice_rank: int
    expert_rank: int


class _Copy(NamedTuple):
    """One ZeRO group's copy of one tensor-parallel slice.

    Attributes:
        name: The tensor's name in the whole model.
        whole_shape: Its shape.
        region: The slice.
        number: Orders the copies of this slice over all stages. The index lists the first.
        apart_from_first: Between whom this copy and the first are, in words. None for the first itself.
    """

    name: str
    whole_shape: Shape
    region: Shard
    number: int
    apart_from_first: str | None


class ShardLocator:
    """Turns the stages' shard infos into the items that our own saver would have planned.

    Attributes:
        write_items: For each rank, its items with their tensors' names.
        aliases: For a second name of a parameter, the first.
        mixed: The tensors whose ZeRO group spans ranks that should have had different slices or experts.
        second_copies: The shards of parameters that the index takes from another rank's file.
    """

    def __init__(self, world_size: int, args: Arguments, tp: int) -> None:
        self.write_items: list[list[tuple[str, WriteItem]]] = [[] for _ in range(world_size)]
        self.aliases: dict[str, str] = {}
        self.mixed: dict[str, None] = {}  # an ordered set
        self.second_copies: dict[tuple[str, str, Shard, int], SecondCopy] = {}
        self._tp = tp
        self._ep: int = args["expert_model_parallel_size"] or 1
        self._expert_tp: int = args["expert_tensor_parallel_size"] or tp
        self._experts_per_rank: int = (args["num_experts"] or 0) // self._ep
        self._placed: set[str] = set()
        self._first_copies: dict[tuple[str, int], tuple[int, int]] = {}  # by name and slice: its stage and its number

    def place_stage(self, stage: StageFiles) -> dict[str, str]:
        """Place all shards of one stage. Stages must come in order.

        Returns:
            The stage's own name for each name of the whole model.

        Raises:
            CorruptCheckpoint: Its files have different tensors.
            Unsupported: They do not tell where some tensor belongs.
        """
        _require_same_names(stage.files)
        first = stage.files[0]
        local_names = {}
        for local_name, local in first.tensors.items():
            name = stage.layers.global_name(local_name)
            original = _aliased_parameter(local_name, stage.files)
            if original:
                self.aliases[name] = stage.layers.global_name(original)
                continue
            if name in self._placed and not local.is_buffer and looks_like_layer(local_name):
                raise Unsupported(
                    f"{first.path}: several stages have {local_name}, and their layers cannot be told apart."
                )
            if split_packed(local_name) and self._tp * self._ep > 1:
                raise Unsupported(
                    f"{first.path}: {local_name} packs several experts, which cannot be placed at TP or EP above 1."
                )
            self._placed.add(name)
            for copy, group in self._copies(stage, local_name, name):
                local_names[copy.name] = local_name
                for file in group:
                    self._add_shard(file, local_name, copy)
        return local_names

    def _copies(self, stage: StageFiles, local_name: str, name: str) -> Iterator[tuple[_Copy, list[RankSummary]]]:
        """Yield each copy of each slice of a tensor, and the files that have its shards."""
        local = stage.files[0].tensors[local_name]
        is_expert = experts.split_expert(local_name) is not None
        slices = self._expert_tp if is_expert else self._tp
        if local.dim is None:
            slices = 1
        sections = _sections(local_name, stage.files[0])
        copies_so_far: Counter[_Role] = Counter()
        for group in self._zero_groups(stage.files, local_name):
            roles = {self._role(position, file, slices, is_expert=is_expert) for position, file in group.items()}
            if len(roles) > 1:
                self.mixed[name] = None
            for role in sorted(roles):
                copy_name = experts.shift_expert(name, role.expert_rank * self._experts_per_rank)
                whole_shape, region = tensor_parallel(local.shape, local.dim or 0, role.slice_rank, slices, sections)
                number = stage.number * len(stage.files) + copies_so_far[role]
                copies_so_far[role] += 1
                apart = self._apart_from_first(copy_name, role.slice_rank, stage.number, number)
                yield _Copy(copy_name, whole_shape, region, number, apart), list(group.values())

    def _zero_groups(self, files: Sequence[RankSummary], local_name: str) -> list[dict[int, RankSummary]]:
        """Return the files that together hold a tensor once, each by its position in the stage."""
        local = files[0].tensors[local_name]
        if local.is_buffer:
            return [{position: file} for position, file in enumerate(files)]
        stored_elements = sum(file.tensors[local_name].numel for file in files)
        is_stored_by_each_tp_rank = stored_elements == self._tp * math.prod(local.shape)
        if not is_stored_by_each_tp_rank:
            return [dict(enumerate(files))]
        by_tp_rank: dict[int, dict[int, RankSummary]] = defaultdict(dict)
        for position, file in enumerate(files):
            by_tp_rank[file.tp_rank][position] = file
        return list(by_tp_rank.values())

    def _role(self, position: int, file: RankSummary, slices: int, *, is_expert: bool) -> _Role:
        if not is_expert:
            return _Role(file.tp_rank % slices, 0)
        expert_tp_group = position // self._expert_tp
        return _Role(position % slices, expert_tp_group % self._ep)

    def _apart_from_first(self, name: str, slice_rank: int, stage: int, number: int) -> str | None:
        first_stage, first_number = self._first_copies.setdefault((name, slice_rank), (stage, number))
        if number == first_number:
            return None
        return "tensor-parallel ranks" if stage == first_stage else "pipeline stages"

    def _add_shard(self, file: RankSummary, local_name: str, copy: _Copy) -> None:
        local = file.tensors[local_name]
        shard = copy.region.narrow(local.start, local.stop)
        policy = ReplicaPolicy.INDEPENDENT if local.is_buffer else ReplicaPolicy.SHOULD_AGREE
        for part, dtype in file.dtypes[local_name].items():
            itemsize = DTYPES[dtype].itemsize
            item = WriteItem(part, dtype, itemsize, copy.whole_shape, shard, replica_policy=policy, stage=copy.number)
            self.write_items[file.rank].append((copy.name, item))
            if copy.apart_from_first and not local.is_buffer:
                second = SecondCopy(copy.name, part, shard, file.rank, copy.apart_from_first)
                self.second_copies.setdefault((copy.name, part, shard, copy.number), second)


def _require_same_names(files: Sequence[RankSummary]) -> None:
    first = files[0]
    for file in files:
        differing = sorted(file.tensors.keys() ^ first.tensors.keys())
        if differing:
            raise CorruptCheckpoint(
                f"{file.path}: a foreign file: it and {first.path} differ in {format_list(differing)}."
            )


def _sections(name: str, file: RankSummary) -> int:
    """Return the number of sections in which tensor parallelism cuts a tensor.

    Megatron marks a gated linear_fc1 with stride 1, although each rank has a slice of both its sections.
    """
    local = file.tensors[name]
    is_gated = local.dim == GATED.dim and split_of(name, file.tensors) == GATED
    return GATED.sections if is_gated else local.stride


def _aliased_parameter(name: str, files: Sequence[RankSummary]) -> str | None:
    """Return the parameter that an entry without a shard info repeats on every rank, if any."""
    first = files[0]
    for candidate in first.alias_candidates.get(name, ()):
        if all(candidate in file.alias_candidates.get(name, ()) for file in files):
            # A lone rank's shard of a vector is the whole vector, which a buffer may equal by chance.
            may_be_chance = len(files) == 1 and len(first.tensors[candidate].shape) <= 1
            return None if may_be_chance else candidate
    return None
