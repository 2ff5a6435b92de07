"""Writing our own format. A source with a file for each rank keeps its layout, and so each rank's random streams."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import functools
import secrets
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ...errors import Unsupported, log
from ...layout.boxes import is_dense
from ...layout.catalogue import EMA, MODEL, Catalogue, Listed, Placement
from ...layout.cuts import Cut
from ...layout.shards import Shard
from ...storage import manifest as manifests
from ...storage.builders import Inert
from ...storage.locations import Location
from ...storage.manifest import FileEntry, Identity, Manifest, encode_catalogue, parsing
from ...storage.pickling import Payload
from ...storage.rank_file import SECTION, Item, RankFile, file_name, write_rank_file
from ...storage.stored import Stored, Strided
from ...storage.values import encode, plain_args, transform
from ..checkpoint import Checkpoint
from ..dcp.export import whole_optimizer
from ..exporting import Export, Options, Progress, Writer, as_save_root, constant, size_of
from ..megatron.state import HF_CONFIG
from ..ranked import RankedCheckpoint, state_key_of

_Document = dict[str, Any]
_Shards = dict[tuple[str, str], tuple[Shard, Stored]]  # by name and part
_OPTIMIZER_KEYS = ("optimizer", "optimizer_param_key_to_fqn", "optimizer_names", "optimizer_groups")
_SINGLE = {"world_size": 1, "tp": 1, "pp": 1, "dp": 1, "cp": 1, "ep": 1, "vp": 1}


def export_layerzero(checkpoint: Checkpoint, options: Options) -> Export:
    checkpoint.names(options.part or MODEL)  # refuses a part that is not there
    parts = checkpoint.parts if options.part is None else list(dict.fromkeys([MODEL, options.part]))
    with_optimizer = options.part is None and checkpoint.has_optimizer
    if options.part is None and checkpoint.unavailable:
        log.warning("The output has no optimizer state. %s", checkpoint.unavailable)
    about = {key: value for key, value in checkpoint.about.items() if key not in ("unmapped", "family")}
    about.update(
        optimizer=with_optimizer, created=datetime.datetime.now(datetime.timezone.utc).isoformat("T", "seconds")
    )
    content: Callable[[int], tuple[_Document, _Shards]]
    if isinstance(checkpoint, RankedCheckpoint):
        catalogue, world = _kept(checkpoint.catalogue, parts), len(checkpoint.disks)
        content = functools.partial(_rank_content, checkpoint, catalogue, with_optimizer)
    else:
        catalogue, document, shards = _whole_content(checkpoint, parts, with_optimizer)
        content, world, about["layout"] = lambda _: (document, shards), 1, _SINGLE
    identity = Identity(secrets.token_hex(16), checkpoint.iteration or 0, 1)
    entries: list[FileEntry] = []

    def write_rank(rank: int, file: Location, progress: Progress) -> None:
        document, items = _with_payloads(*content(rank), progress)
        entries.append(write_rank_file(file.parent, identity.save_id, rank, document, items))

    def write_manifest(file: Location, progress: Progress) -> None:
        constant(Manifest(identity, None, about, entries, encode_catalogue(catalogue)).dumps())(file, progress)

    files: dict[str, Writer] = {file_name(rank): functools.partial(write_rank, rank) for rank in range(world)}
    nbytes = sum(size_of(checkpoint.tensors[part]) for part in parts)
    return as_save_root(identity.iteration, {**files, manifests.NAME: write_manifest}, len(checkpoint.names()), nbytes)


def _with_payloads(document: _Document, shards: _Shards, progress: Progress) -> tuple[_Document, list[Item]]:
    """Views of the same stored bytes become one payload."""
    labels = {_place(stored): f"{name} ({part})" for (name, part), (_, stored) in shards.items()}
    made: dict[Hashable, dict[tuple[int, ...], Payload]] = defaultdict(dict)

    def leaf(value: Any) -> Any:
        if not isinstance(value, Stored):
            return value
        label = labels.get(_place(value), "the training state")
        return made[_place(value)].setdefault(value.shape, Payload.of_stored(label, value, progress))

    document, items = transform(document, leaf), []
    others = document[SECTION]["shards"] = []  # those that the source's own keys do not hold in this form
    for (name, part), (shard, stored) in shards.items():
        if not made[_place(stored)]:
            others.append(leaf(stored))
        items.append(Item(name, part, shard, next(iter(made[_place(stored)].values()))))
    return document, items


def _place(stored: Stored) -> Hashable:
    if isinstance(stored, Strided) and (record := stored.extent.record) and is_dense(stored.shape, stored.strides):
        return record.file.path, record.offset, stored.extent.at, stored.dtype, stored.numel
    return id(stored)


def _kept(catalogue: Catalogue, parts: list[str]) -> Catalogue:
    """A rank file holds one shard of a tensor, so one that MindSpeed's ranks held several of is stored whole."""
    tensors: dict[str, dict[str, Listed]] = {}
    for part in parts:
        tensors[part] = dict(catalogue.tensors[part])
        for name, (dtype, (cut, holders)) in catalogue.tensors[part].items():
            ranks = [rank for each in holders for rank in each]
            if len(set(ranks)) < len(ranks):
                tensors[part][name] = Listed(dtype, _whole_on(min(ranks), cut.shape))
    return dataclasses.replace(catalogue, tensors=tensors)


def _whole_on(rank: int, shape: tuple[int, ...]) -> Placement:
    shards = [shard for shard in [Shard.whole(shape)] if shard.numel]
    return Placement(Cut(shape, shards), ((rank,),) * len(shards))


def _rank_content(
    checkpoint: RankedCheckpoint, catalogue: Catalogue, with_optimizer: bool, rank: int
) -> tuple[_Document, _Shards]:
    file, shards = checkpoint.file(rank), {}
    checkpoint.read_as(rank)
    held = {name for name, _ in file.names()} if isinstance(file, RankFile) else catalogue.tensors[MODEL]
    for part, listing in catalogue.tensors.items():
        for name, (_, placement) in listing.items():
            whole = checkpoint.tensors[part][name]
            own = [shard for shard, ranks in zip(placement.cut.shards, placement.holders) if rank in ranks]
            if placement is not checkpoint.catalogue.tensors[part][name].placement:
                if own:
                    shards[name, part] = own[0], whole
                continue
            if not own:  # a copy that is not the listed one may have drifted, and the rank resumes from it
                own = [shard for shard in placement.cut.shards if name in held and file.holds(name, part, shard)]
            if len(own) == 1 and isinstance(strided := checkpoint.source(name, part, own[0]), Strided):
                shards[name, part] = own[0], strided
            elif len(own) == 1:
                flat = Strided(file.extent(name, part, own[0], whole.dtype), (own[0].numel,))
                shards[name, part] = own[0], flat.cast(whole.dtype)

    dropped = [*_OPTIMIZER_KEYS * (not with_optimizer), *("ema_model", "ema_updates") * (EMA not in catalogue.tensors)]
    with parsing(file.file):
        document = {key: value for key, value in file.document.items() if key not in dropped}
        document[SECTION] = {key: value for key, value in document[SECTION].items() if key not in (*dropped, "shards")}
        if not isinstance(file, RankFile):
            document = _without_classes(document, checkpoint)
    if not with_optimizer and isinstance(args := document.get("args"), argparse.Namespace):
        document["args"] = argparse.Namespace(**{**vars(args), "no_save_optim": True})
    return document, shards


def _without_classes(document: _Document, checkpoint: Checkpoint) -> _Document:
    """MindSpeed's pickled objects as plain data."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Inert):
            if not isinstance(leaf.state, dict):
                raise Unsupported(f"{checkpoint.location} holds a {leaf.name}, which cannot be stored as plain data.")
            return argparse.Namespace(**leaf.state)
        return leaf.tolist() if isinstance(leaf, np.ndarray | np.generic) else leaf

    weights = {
        key: {name: None if isinstance(value, Inert) else value for name, value in document[key].items()}
        for key in ("model", "ema_model")
        if document.get(key)
    }
    return dict(transform({**document, **weights, **_arguments(checkpoint)}, plain))


def _arguments(checkpoint: Checkpoint) -> _Document:
    return {"args": plain_args(vars(checkpoint.args))[0]} if checkpoint.args else {}


def _whole_content(
    checkpoint: Checkpoint, parts: list[str], with_optimizer: bool
) -> tuple[Catalogue, _Document, _Shards]:
    """A source without rank files becomes the save of a single rank."""
    catalogue, shards = Catalogue(ties=checkpoint.ties, buffers=checkpoint.buffers), {}
    for part in parts:
        listing = catalogue.tensors[part] = {}
        for name, stored in checkpoint.tensors[part].items():
            listing[name] = Listed(str(stored.dtype).removeprefix("torch."), _whole_on(0, stored.shape))
            shards[name, part] = Shard.whole(stored.shape), stored
    values = checkpoint.values("opt_param_scheduler", "num_floating_point_operations_so_far", HF_CONFIG)
    section = encode({**checkpoint.values("state"), "extra_state": checkpoint.extra_state()}, str(checkpoint.location))
    catalogue.extra_state = dict.fromkeys(section["extra_state"], 0)
    document = {
        **_arguments(checkpoint),
        **encode(values, "the state"),
        "model": checkpoint.tensors[MODEL],
        SECTION: section,
    }
    document.update(iteration=checkpoint.iteration or 0, checkpoint_version=3.0, shard_state_dict={})
    if EMA in parts:
        document["ema_model"] = checkpoint.state_dict(EMA)
    if checkpoint.values("rng_state"):
        log.warning("The output has no random streams: resume from it with --no-load-rng.")
    if with_optimizer:
        _add_optimizer(checkpoint, document)
    return catalogue, document, shards


def _add_optimizer(checkpoint: Checkpoint, document: _Document) -> None:
    trained = whole_optimizer(checkpoint)
    members: dict[Hashable, list[int]] = defaultdict(list)
    states, entries = {}, list(trained.values())
    for key, (name, saved) in enumerate(trained.items()):
        members[saved.group_id].append(key)
        moments = {p: t[name] for p, t in checkpoint.tensors.items() if p not in (MODEL, EMA) and name in t}
        states[key] = {**encode(saved.values, name), **{state_key_of(part): t for part, t in moments.items()}}
    groups = [{**encode(entries[keys[0]].group, "a parameter group"), "params": keys} for keys in members.values()]
    scaler = encode(checkpoint.values("grad_scaler"), "the grad scaler")
    document["optimizer"] = {"optimizer": {"state": states, "param_groups": groups}, **scaler}
    names = {key: [name] for key, name in enumerate(trained)}
    document["optimizer_param_key_to_fqn"] = document[SECTION]["optimizer_names"] = names
