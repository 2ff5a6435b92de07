"""Correcting the layer numbers in checkpoints of format version 1.

That version's writer took a decoder layer's number from the layer itself. Under an uneven list of layers, two stages
then had one number or left a gap, and no-op layers left gaps too. The manifest lists only the first stage's tensors
under a shared name, but the rank files hold them all, so the index is made anew from those.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported, treat_as_corrupt
from layerzero_ckpt.formats.metadata import TP_PP_DP, ParallelLayout
from layerzero_ckpt.formats.native.document import WEIGHTS, has_stage_names
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.native.rank_file import RankFile
from layerzero_ckpt.formats.native.renumbered import LayerMap, RenumberedFile, renumber
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.megatron import pipeline, stages
from layerzero_ckpt.models.megatron.arguments import is_multimodal
from layerzero_ckpt.sharding.coverage import Sharding
from layerzero_ckpt.sharding.index import MODEL, ShardLocations, TensorIndex, TensorMetadata
from layerzero_ckpt.sharding.shards import Shard

_COPY_ALL = "Copy all rank files into one folder."
_MOST_LAYERS = 100_000  # damaged arguments may claim any number


class Repair(NamedTuple):
    """How to read an old checkpoint under the right numbers.

    Attributes:
        tensor_index: The index under the right names.
        layer_maps: For each rank, the right number of each layer in its file.
        noop_layers: The no-op layers, where the saved arguments have lost them.
        warning: What to tell the user, if any number changes.
    """

    tensor_index: TensorIndex
    layer_maps: list[LayerMap]
    noop_layers: list[int] | None
    warning: str | None

    def apply(self, file: RankFile, rank: int) -> RankFile:
        """Return one rank's file, seen under the right names."""
        return RenumberedFile(file, self.layer_maps[rank], self.noop_layers)


def repair_layers(
    folder: Location, manifest: Manifest, layout: ParallelLayout | None, tensor_index: TensorIndex
) -> Repair | None:
    """Find out whether a checkpoint of format version 1 has wrong layer numbers.

    Args:
        folder: The iteration's folder.
        manifest: Its manifest.
        layout: The layout of the save, if it is recorded.
        tensor_index: The index as it is stored.

    Returns:
        The correction, or None if what is stored is right.

    Raises:
        Unsupported: The numbers are wrong, and the files do not tell the right ones.
        CorruptCheckpoint: The files are damaged.
    """
    stacks = pipeline.transformer_stacks(tensor_index.tensors.get(MODEL, ()))
    if not stacks:
        return None
    with treat_as_corrupt(folder):
        save = _OldSave(folder, manifest, layout or ParallelLayout(len(manifest.files)), tensor_index)
        if not save.may_be_misnumbered():
            return None
        stage_maps: list[LayerMap] = [{} for _ in range(save.pp)]
        for stack in stacks:
            for new, (pp_rank, old) in enumerate(save.layers_in_order(stack)):
                stage_maps[pp_rank][stack, old] = new
        noops = save.lost_noop_layers()
        layer_maps = [stage_maps[pp_rank] for pp_rank in save.pp_ranks]
        if all(old == new for layer_map in stage_maps for (_, old), new in layer_map.items()):
            return Repair(tensor_index, layer_maps, noops, None) if noops else None
        repaired = save.renumbered_index(layer_maps)
    warning = "an earlier release stored its layers under wrong numbers. They are read under the right ones."
    return Repair(repaired, layer_maps, noops, warning)


class _Owners:
    """Which pipeline ranks stored a layer under which number."""

    def __init__(self, pp_ranks: list[int], layer_maps: list[LayerMap]) -> None:
        self._by_layer: dict[tuple[str, int], dict[int, LayerMap]] = defaultdict(dict)
        for pp_rank, layer_map in zip(pp_ranks, layer_maps):
            for layer in layer_map:
                self._by_layer[layer][pp_rank] = layer_map

    def of(self, name: str) -> dict[int, LayerMap]:
        """Return the layer map of each pipeline rank that stored this name's layer.

        Empty for a name outside the layers.
        """
        layer = stages.split_layer(name)
        return self._by_layer.get((layer.stack, layer.number), {}) if layer else {}

    def layer_maps_of(self, name: str) -> list[LayerMap]:
        """Return one layer map for each new name of a tensor.

        A name outside the layers gets an empty one, and so stays.
        """
        return list(self.of(name).values()) or [{}]


class _OldSave:
    """A checkpoint of version 1. Where each node saved to its own disk, only some of its rank files may be here."""

    def __init__(self, folder: Location, manifest: Manifest, layout: ParallelLayout, tensor_index: TensorIndex) -> None:
        self._folder = folder
        self._manifest = manifest
        self._tensor_index = tensor_index
        self._decoder = pipeline.decoder_stack(tensor_index.tensors[MODEL])
        self._files: dict[int, RankFile | None] = {}
        self.pp = min(layout.pp, len(manifest.files))
        self._vp = layout.vp
        self.pp_ranks = _pipeline_ranks(layout, len(manifest.files), self.pp)
        first = self._first_file(range(len(manifest.files)))
        self._args = StoredState.from_document(first.document).arguments() if first else {}

    def may_be_misnumbered(self) -> bool:
        args = self._args
        if pipeline.noop_layers(args) or pipeline.has_lost_noop_layers(args):
            return True
        is_uneven = is_multimodal(args) or any(args.get(name) for name in pipeline.LAYER_LISTS)
        return is_uneven and self.pp > 1

    def lost_noop_layers(self) -> list[int] | None:
        """Return the gaps in the stored numbers, if the arguments no longer list the no-op layers."""
        if not pipeline.has_lost_noop_layers(self._args) or is_multimodal(self._args):
            return None
        held = set(stages.layer_numbers(self._tensor_index.tensors[MODEL], self._decoder))
        if not held:
            return None
        return [number for number in range(min(self._args["num_layers"], _MOST_LAYERS)) if number not in held]

    def layers_in_order(self, stack: str) -> list[tuple[int, int]]:
        """Return the pipeline rank and the stored number of each layer, in the model's order."""
        held = [self._stored_numbers(stack, pp_rank) for pp_rank in range(self.pp)]
        layers = [(pp_rank, number) for pp_rank, numbers in enumerate(held) for number in numbers]
        numbers_are_shared = len({number for _, number in layers}) < len(layers)
        if self._vp == 1 and not pipeline.is_v_shaped(self._args):
            layers.sort()
        elif numbers_are_shared or is_multimodal(self._args):
            chunks = [self._chunks(pp_rank, numbers) for pp_rank, numbers in enumerate(held)]
            order = stages.schedule_order(self.pp, self._vp, v_shaped=False)
            layers = [(pp_rank, number) for pp_rank, chunk in order for number in chunks[pp_rank][chunk]]
        else:  # the numbers have gaps, but they rise from stage to stage
            layers.sort(key=lambda layer: layer[1])
        promised = pipeline.promised_layers(self._args)
        if stack == self._decoder and promised is not None and len(layers) != promised:
            raise self._refusal(f"its arguments promise {promised} layers, and its stages hold {len(layers)}")
        return layers

    def renumbered_index(self, layer_maps: list[LayerMap]) -> TensorIndex:
        """Return the index under the right names. A name that several stages shared becomes one for each."""
        old = self._tensor_index
        owners = _Owners(self.pp_ranks, layer_maps)
        new = TensorIndex(self._renumbered_tensors(owners, layer_maps), ties=old.ties)
        for name in old.buffers:
            new.buffers.update(renumber(name, layer_map) for layer_map in owners.layer_maps_of(name))
        for alias, name in old.aliases.items():
            for layer_map in owners.layer_maps_of(alias):
                new.aliases[renumber(alias, layer_map)] = renumber(name, layer_map)
        for name, rank in old.extra_state.items():
            if not owners.of(name):
                new.extra_state[name] = rank
            for pp_rank, layer_map in owners.of(name).items():
                lowest_rank = rank if self.pp_ranks[rank] == pp_rank else self.pp_ranks.index(pp_rank)
                new.extra_state[renumber(name, layer_map)] = lowest_rank
        return new

    def _renumbered_tensors(self, owners: _Owners, layer_maps: list[LayerMap]) -> dict[str, dict[str, TensorMetadata]]:
        holders = self._holders(layer_maps)
        by_part: dict[str, dict[str, TensorMetadata]] = {}
        for part, listing in self._tensor_index.tensors.items():
            by_part[part] = {}
            for name, listed in listing.items():
                if not owners.of(name):
                    by_part[part][name] = listed
                for pp_rank, layer_map in owners.of(name).items():
                    new_name = renumber(name, layer_map)
                    locations = self._locations(new_name, listed.locations, pp_rank, holders[new_name, part])
                    if locations:
                        by_part[part][new_name] = TensorMetadata(listed.dtype, locations)
        return by_part

    def _file(self, rank: int) -> RankFile | None:
        """Open a rank's file, or return None if it cannot be opened. Whoever needs the file later reports why."""
        if rank not in self._files:
            entry = self._manifest.files[rank]
            try:
                file = RankFile(self._folder / entry.path, entry, self._manifest.identity.save_id, rank)
            except CorruptCheckpoint:
                file = None
            self._files[rank] = file
        return self._files[rank]

    def _first_file(self, ranks: Iterable[int]) -> RankFile | None:
        return next(filter(None, map(self._file, ranks)), None)

    def _ranks_of(self, pp_rank: int) -> list[int]:
        return [rank for rank, own in enumerate(self.pp_ranks) if own == pp_rank]

    def _stored_numbers(self, stack: str, pp_rank: int) -> list[int]:
        """Return one pipeline rank's layers, in the order of its chunks."""
        ranks = self._ranks_of(pp_rank)
        files = [file for file in map(self._file, ranks) if file]
        if not files:
            return self._numbers_without_files(stack, pp_rank)
        names = [name for file in files for name, _ in file.names()]
        if not has_stage_names(files[0].document):  # it also names the replicas that ranks on other disks wrote
            names = [*files[0].document[WEIGHTS], *names]
        return stages.layer_numbers(names, stack)

    def _numbers_without_files(self, stack: str, pp_rank: int) -> list[int]:
        args = self._args
        counts = next((pipeline.numbers_in(args[name]) for name in pipeline.LAYER_LISTS if args.get(name)), [])
        if stack == self._decoder and len(counts) == self.pp:
            first = self._first_number(pp_rank, counts[pp_rank])
            return list(range(first, first + counts[pp_rank]))
        listed = []
        for name, (_, locations) in self._tensor_index.tensors[MODEL].items():
            if any(self.pp_ranks[ranks[0]] == pp_rank for ranks in locations.holders):
                listed.append(name)
        numbers = sorted(stages.layer_numbers(listed, stack))
        if is_multimodal(args):
            index_has_all = bool(numbers) and numbers[0] == self._first_number(pp_rank, len(numbers))
            if not index_has_all:
                raise self._refusal(f"no file of pipeline rank {pp_rank} can be read", _COPY_ALL)
        return numbers

    def _first_number(self, stage: int, count: int) -> int:
        """Return the number that Megatron gave the first of a stage's layers.

        It takes all stages to be equally long.
        """
        if is_multimodal(self._args):  # which tells it that all are as long as this one
            return stage * count
        total: int = self._args["num_layers"]
        return stage * (total // (self.pp * self._vp))

    def _chunks(self, pp_rank: int, numbers: list[int]) -> list[list[int]]:
        """Divide one pipeline rank's layers among its virtual stages, by the number that each would start at."""

        def fits(chunk: int, own: list[int]) -> bool:
            first = self._first_number(chunk * self.pp + pp_rank, len(own))
            return own == list(range(first, first + len(own)))

        divisions = list(itertools.islice(_divisions(numbers, range(self._vp), fits), 2))
        if len(divisions) != 1:
            raise self._refusal(
                f"nothing tells which virtual stages of pipeline rank {pp_rank} had {format_list(numbers)}"
            )
        return divisions[0]

    def _holders(self, layer_maps: list[LayerMap]) -> dict[tuple[str, str], dict[Shard, list[int]]]:
        """Return the ranks whose files hold each shard, by new name and part."""
        holders: dict[tuple[str, str], dict[Shard, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, layer_map in enumerate(layer_maps):
            file = self._file(rank)
            if file:
                for name, part, shard in RenumberedFile(file, layer_map, None).shards():
                    holders[name, part][shard].append(rank)
        return holders

    def _locations(
        self, name: str, old: ShardLocations, pp_rank: int, holders: Mapping[Shard, list[int]]
    ) -> ShardLocations | None:
        """Return where one stage's tensor is.

        Return None if the stage has no such tensor, as a dense layer has no experts.
        """
        if old.holders and self.pp_ranks[old.holders[0][0]] == pp_rank:
            return old
        shape = old.sharding.shape
        unseen = [rank for rank in self._ranks_of(pp_rank) if not self._file(rank)]
        if unseen:  # reading what is not here then names a missing file
            holders = _completed(holders, shape, unseen[0])
        elif not holders and old.holders:
            return None
        sharding = Sharding(shape, list(holders))
        flaw = sharding.flaw(list(holders.values()))
        if flaw:
            raise CorruptCheckpoint(f"{self._folder}: {name}: {flaw}.")
        return ShardLocations(sharding, tuple(map(tuple, holders.values())))

    def _refusal(self, why: str, remedy: str = "") -> Unsupported:
        return Unsupported(
            f"{self._folder}: an earlier release stored its layers under wrong numbers, and they cannot be corrected: "
            f"{why}.",
            remedy=remedy,
        )


def _pipeline_ranks(layout: ParallelLayout, world: int, pp: int) -> list[int]:
    """Return the pipeline rank of each global rank."""
    if layout.order == TP_PP_DP:
        return [rank // layout.tp % pp for rank in range(world)]
    return [rank * pp // world for rank in range(world)]


def _divisions(numbers: list[int], chunks: range, fits: Callable[[int, list[int]], bool]) -> Iterator[list[list[int]]]:
    """Yield every way of cutting `numbers` into one run for each chunk, such that each run fits its chunk."""
    if not chunks:
        if not numbers:
            yield []
        return
    for count in range(len(numbers) + 1):
        if fits(chunks[0], numbers[:count]):
            for rest in _divisions(numbers[count:], chunks[1:], fits):
                yield [numbers[:count], *rest]


def _completed(holders: Mapping[Shard, list[int]], shape: tuple[int, ...], absent: int) -> dict[Shard, list[int]]:
    """Return the shards that are here, and the rest of the tensor as held by a rank whose file is not."""
    completed = dict(holders)
    for boxes in {shard.boxes for shard in holders}:
        ranges = sorted((shard.start, shard.stop) for shard in holders if shard.boxes == boxes)
        end = Shard.of(*boxes).stop
        position = 0
        for start, stop in [*ranges, (end, end)]:
            if start > position:
                completed[Shard(boxes, position, start)] = [absent]
            position = stop
    if Sharding(shape, list(completed)).flaw(list(completed.values())):
        return {Shard.whole(shape): [absent]}
    return completed
