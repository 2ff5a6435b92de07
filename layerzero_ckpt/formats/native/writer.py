"""Converting to our own format. A source with a file for each rank keeps its layout, and so each rank's RNG state."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import secrets
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from layerzero_ckpt.errors import Unsupported, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import WEIGHT_PARTS, Checkpoint, state_key_of
from layerzero_ckpt.formats.export_plan import Export, ExportOptions, Progress, Writer, as_save_root, constant, size_of
from layerzero_ckpt.formats.metadata import ParallelLayout, SaveIdentity, current_time
from layerzero_ckpt.formats.model_files import files_of
from layerzero_ckpt.formats.native import document as documents
from layerzero_ckpt.formats.native import manifest as manifests
from layerzero_ckpt.formats.native.document import Document, OptimizerContent
from layerzero_ckpt.formats.native.loadable import require_loadable
from layerzero_ckpt.formats.native.manifest import FileEntry, Manifest, encode_index
from layerzero_ckpt.formats.native.rank_file import Item, RankFile, file_name, write_rank_file
from layerzero_ckpt.formats.native.ranked import OpenRankFile, RankedCheckpoint
from layerzero_ckpt.formats.training_state import CHECKPOINT_VERSION, StoredState
from layerzero_ckpt.formats.whole_optimizer import whole_optimizer
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.serialization.builders import OpaqueObject
from layerzero_ckpt.serialization.pickler import TensorStream
from layerzero_ckpt.serialization.values import encode, plain_args, transform
from layerzero_ckpt.sharding.boxes import Shape, is_dense
from layerzero_ckpt.sharding.coverage import Sharding
from layerzero_ckpt.sharding.index import EMA, MODEL, ShardLocations, TensorIndex, TensorMetadata
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors.dtypes import dtype_name
from layerzero_ckpt.tensors.lazy import LazyTensor, StridedLazyTensor

_SINGLE_RANK = ParallelLayout(world_size=1, dp=1)


class _RankContent(NamedTuple):
    """What goes into one rank file. Its tensors are still in the source."""

    document: Document
    shards: Mapping[tuple[str, str], tuple[Shard, LazyTensor]]  # by name and part


def export_native(checkpoint: Checkpoint, options: ExportOptions) -> Export:
    """Plan the conversion of any checkpoint to a save root of ours.

    Raises:
        Mismatch: `options.part` is not in the checkpoint.
        Unsupported: The source holds state that our format cannot.
    """
    checkpoint = checkpoint.as_stored or checkpoint
    checkpoint.names(options.part or MODEL)  # refuses a part that is not there
    takes_all = options.part is None
    parts = checkpoint.parts if options.part is None else list(dict.fromkeys([MODEL, options.part]))
    with_optimizer = takes_all and checkpoint.metadata.has_optimizer
    if takes_all and checkpoint.metadata.optimizer_unavailable_reason:
        log.warning("The output has no optimizer state. %s", checkpoint.metadata.optimizer_unavailable_reason)
    metadata = dataclasses.replace(
        checkpoint.metadata,
        has_optimizer=with_optimizer,
        created=current_time(),
        seconds=None,
        pause=None,
        base_in_root=None,
        is_converted=True,
    )

    contents: list[Callable[[], _RankContent]]
    if isinstance(checkpoint, RankedCheckpoint):
        diverged = checkpoint.find_diverged()
        source = checkpoint.with_diverged(diverged)
        index = _index_of_kept_parts(source.index, parts)
        ranks = range(len(source.files))
        contents = [functools.partial(_rank_content, source, index, with_optimizer, rank) for rank in ranks]
    else:
        diverged = {}  # only rank files keep each rank's copy
        index, content = _as_single_rank(checkpoint, parts, with_optimizer)
        contents = [lambda: content]
        metadata = dataclasses.replace(metadata, layout=_SINGLE_RANK)
    diverged = {part: names for part, names in diverged.items() if part in parts or with_optimizer}
    caveats = dataclasses.replace(checkpoint.caveats, diverged=diverged)
    identity = SaveIdentity(secrets.token_hex(16), checkpoint.iteration or 0, 1)
    entries: list[FileEntry] = []

    def write_rank(rank: int, file: Location, progress: Progress) -> None:
        document, items = _with_streams(contents[rank](), progress)
        entries.append(write_rank_file(file.parent, identity.save_id, rank, document, items))

    def write_manifest(file: Location, progress: Progress) -> None:
        about = metadata.to_about()
        manifest = Manifest(identity, None, about, entries, encode_index(index), caveats=caveats.encode())
        require_loadable(manifest, file.parent)
        constant(manifest.dumps())(file, progress)

    files: dict[str, Writer] = {file_name(rank): functools.partial(write_rank, rank) for rank in range(len(contents))}
    files[manifests.NAME] = write_manifest
    nbytes = sum(size_of(checkpoint.tensors[part]) for part in parts)
    return as_save_root(identity.iteration, files, len(checkpoint.names()), nbytes)


def _with_streams(content: _RankContent, progress: Progress) -> tuple[Document, list[Item]]:
    """Return the content with a stream in place of each lazy tensor. Views of the same stored bytes share a stream."""
    labels = {_bytes_id(tensor): f"{name} ({part})" for (name, part), (_, tensor) in content.shards.items()}
    streams: dict[Hashable, dict[Shape, TensorStream]] = defaultdict(dict)

    def as_stream(value: Any) -> Any:
        if not isinstance(value, LazyTensor):
            return value
        label = labels.get(_bytes_id(value), "the training state")
        return streams[_bytes_id(value)].setdefault(value.shape, TensorStream.of_stored(label, value, progress))

    document = transform(content.document, as_stream)
    further_shards = []
    items = []
    for (name, part), (shard, tensor) in content.shards.items():
        views = streams[_bytes_id(tensor)]
        if not views:
            further_shards.append(as_stream(tensor))
        items.append(Item(name, part, shard, next(iter(views.values()))))
    return documents.with_further_shards(document, further_shards), items


def _bytes_id(tensor: LazyTensor) -> Hashable:
    """Return a value that is equal for tensors that are the same run of bytes in the same file."""
    if not isinstance(tensor, StridedLazyTensor) or not is_dense(tensor.shape, tensor.strides):
        return id(tensor)
    record = tensor.extent.record
    if not record:
        return id(tensor)
    return record.file.path, record.offset, tensor.extent.at, tensor.dtype, tensor.numel


def _index_of_kept_parts(index: TensorIndex, parts: list[str]) -> TensorIndex:
    """Build the index of the parts that the output keeps.

    A rank file holds one shard of a tensor, so one that MindSpeed's ranks held several of is stored whole.
    """
    tensors: dict[str, dict[str, TensorMetadata]] = {}
    for part in parts:
        tensors[part] = dict(index.tensors[part])
        for name, (dtype, (sharding, holders)) in index.tensors[part].items():
            ranks = [rank for of_shard in holders for rank in of_shard]
            if len(set(ranks)) < len(ranks):
                tensors[part][name] = TensorMetadata(dtype, _whole_on(min(ranks), sharding.shape))
    return dataclasses.replace(index, tensors=tensors)


def _whole_on(rank: int, shape: Shape) -> ShardLocations:
    whole = Shard.whole(shape)
    if not whole.numel:
        return ShardLocations(Sharding(shape, []), ())
    return ShardLocations(Sharding(shape, [whole]), ((rank,),))


def _rank_content(source: RankedCheckpoint, index: TensorIndex, with_optimizer: bool, rank: int) -> _RankContent:
    checkpoint = source.for_rank(rank)
    file = checkpoint.files[rank]
    with treat_as_corrupt(file.file):
        document = documents.reduced(file.document, keep_optimizer=with_optimizer, keep_ema=EMA in index.tensors)
        if not isinstance(file, RankFile):
            document = _without_classes(document, checkpoint)
    args = StoredState.from_document(document).arguments()
    if args and not with_optimizer:
        args["no_save_optim"] = True
        StoredState({"args": argparse.Namespace(**args)}).put_into(document)
    return _RankContent(document, _shards_of_rank(checkpoint, index, rank))


def _shards_of_rank(
    checkpoint: RankedCheckpoint, index: TensorIndex, rank: int
) -> dict[tuple[str, str], tuple[Shard, LazyTensor]]:
    file = checkpoint.files[rank]
    names_in_file = {name for name, _ in file.names()} if isinstance(file, RankFile) else index.tensors[MODEL].keys()
    shards = {}
    for part, listing in index.tensors.items():
        for name, listed in listing.items():
            _, (sharding, holders) = listed
            own = [shard for shard, ranks in zip(sharding.shards, holders) if rank in ranks]
            is_joined = listed is not checkpoint.index.tensors[part][name]
            if not own and not is_joined and name in names_in_file:
                # A copy that is not the listed one may have drifted, and the rank resumes from it.
                own = [shard for shard in sharding.shards if file.holds(name, part, shard)]
            if own and is_joined:
                shards[name, part] = own[0], checkpoint.tensors[part][name]
            elif len(own) == 1:
                shards[name, part] = own[0], _shard_in_file(checkpoint, file, name, part, own[0])
    return shards


def _shard_in_file(checkpoint: Checkpoint, file: OpenRankFile, name: str, part: str, shard: Shard) -> LazyTensor:
    source = checkpoint.source_of(name, part, shard)
    if isinstance(source, StridedLazyTensor):
        return source
    flat = StridedLazyTensor(file.extent(name, part, shard, source.dtype), (shard.numel,))
    return flat.cast(source.dtype)


def _without_classes(document: Document, checkpoint: Checkpoint) -> Document:
    """Return the dict of one of MindSpeed's files, with its pickled objects as plain data."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, OpaqueObject):
            if not isinstance(leaf.state, dict):
                raise Unsupported(f"{checkpoint.location} holds a {leaf.name}, which cannot be stored as plain data.")
            return argparse.Namespace(**leaf.state)
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.tolist()
        return leaf

    copy = dict(document)
    for key in (documents.WEIGHTS, documents.EMA_WEIGHTS):
        if document.get(key):  # the objects among the weights are empty extra state
            copy[key] = {name: None if isinstance(v, OpaqueObject) else v for name, v in document[key].items()}
    if checkpoint.args:
        StoredState({"args": _plain_arguments(checkpoint)}).put_into(copy)
    return dict(transform(copy, plain))


def _plain_arguments(checkpoint: Checkpoint) -> argparse.Namespace | None:
    if not checkpoint.args:
        return None
    kept, _ = plain_args(vars(checkpoint.args))
    return kept


def _as_single_rank(checkpoint: Checkpoint, parts: list[str], with_optimizer: bool) -> tuple[TensorIndex, _RankContent]:
    """Lay out a source without rank files as the save of a single rank."""
    listings: dict[str, dict[str, TensorMetadata]] = {part: {} for part in parts}
    shards = {}
    for part in parts:
        for name, tensor in checkpoint.tensors[part].items():
            listings[part][name] = TensorMetadata(dtype_name(tensor.dtype), _whole_on(0, tensor.shape))
            shards[name, part] = Shard.whole(tensor.shape), tensor
    extra_state = encode(checkpoint.extra_state(), f"the extra state in {checkpoint.location}")
    index = TensorIndex(
        tensors=listings,
        ties=dict(checkpoint.ties),
        buffers=set(checkpoint.buffers),
        extra_state=dict.fromkeys(extra_state, 0),
    )
    if checkpoint.training_state("rng_states").rng_states:
        log.warning("The output has no RNG state: resume from it with --no-load-rng.")
    state = dataclasses.replace(
        checkpoint.training_state("scheduler", "grad_scaler", "flops", "hf_config", "adapter_configs", "user_values"),
        args=_plain_arguments(checkpoint),
        model_files=files_of(checkpoint).pack(),
        iteration=checkpoint.iteration or 0,
        checkpoint_version=CHECKPOINT_VERSION,
    )
    document = documents.build_document(
        weights=dict(checkpoint.tensors[MODEL]),
        ema_weights=checkpoint.state_dict(EMA) if EMA in parts else {},
        shard_infos={},
        extra_state=extra_state,
        optimizer=_whole_optimizer_content(checkpoint) if with_optimizer else None,
        state=StoredState.of(state),
    )
    return index, _RankContent(document, shards)


def _whole_optimizer_content(checkpoint: Checkpoint) -> OptimizerContent:
    states = {}
    names = {}
    groups: dict[Hashable, dict[str, Any]] = {}
    for key, (name, saved) in enumerate(whole_optimizer(checkpoint).items()):
        names[key] = [name]
        states[key] = encode(saved.values, name)
        for part, tensors in checkpoint.tensors.items():
            if part not in WEIGHT_PARTS and name in tensors:
                states[key][state_key_of(part)] = tensors[name]
        if saved.group_id not in groups:
            groups[saved.group_id] = {**encode(saved.group, "a parameter group"), "params": []}
        groups[saved.group_id]["params"].append(key)
    return OptimizerContent(states, list(groups.values()), names=names, local_names=names)
