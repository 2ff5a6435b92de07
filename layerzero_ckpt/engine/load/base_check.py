"""The search for the tensors that a save left to a base: by their digests, in the bases and else in the model."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from zlib_ng.zlib_ng import crc32_combine

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.load.matcher import Matcher
from layerzero_ckpt.engine.load.options import LoadOptions
from layerzero_ckpt.formats.caveats import LeftOut, digest_of, shard_crc
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.models.wrapper_names import bare_name
from layerzero_ckpt.serialization.builders import DTYPES
from layerzero_ckpt.sharding.boxes import is_dense
from layerzero_ckpt.sharding.coverage import Sharding
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.state.local_tensor import LocalTensor
from layerzero_ckpt.tensors import devices, fingerprints


class BaseCheck(NamedTuple):
    """Where the values of the save were found, for the tensors that it left out, by the job's own names."""

    wrong_in_base: frozenset[str] = frozenset()
    right_in_model: frozenset[str] = frozenset()  # of those that no base has, or has wrongly
    wrong_in_model: frozenset[str] = frozenset()
    right_in_base: frozenset[str] = frozenset()


class _BaseLocation(NamedTuple):
    saved_name: str  # in the manifest's list of what was left out
    base: int | None = None  # the number of the base that has it
    name_in_base: str = ""


class _RunCrc(NamedTuple):
    """The CRC of consecutive elements of a shard that a saving rank held."""

    name: str
    number: int  # of the shard, in the manifest's record
    start: int
    stop: int
    crc: int


def check_bases(
    coordinator: Coordinator,
    main: Checkpoint,
    bases: Sequence[Checkpoint],
    matchers: Sequence[Matcher],
    options: LoadOptions,
) -> BaseCheck:
    """Check by their digests whether the bases, or else the model, have the tensors that the save left out.

    All ranks must call this. They share the reading and change nothing. `matchers` are the model's and the EMA's.
    """
    if not main.caveats.left_out:
        return BaseCheck()
    with coordinator.sharing_errors():
        left_out, own_locations = _locate_left_out(main, bases, matchers, options)
    locations = coordinator.all_reduce(lambda: own_locations, _union)
    records = {name: main.caveats.left_out[where.saved_name] for name, where in locations.items()}
    in_base = {name for name, where in locations.items() if where.base is not None}
    compare = functools.partial(_compare, records=records)
    right_in_base, _ = coordinator.all_reduce(lambda: _read_bases(coordinator, bases, locations, records), compare)
    unproven = [tensor for tensor in left_out if tensor.name not in right_in_base]
    right_in_model, wrong_in_model = coordinator.all_reduce(lambda: _read_model(unproven, records), compare)
    return BaseCheck(frozenset(in_base - right_in_base), right_in_model, wrong_in_model, right_in_base)


def left_out_tensors(main: Checkpoint, matcher: Matcher) -> list[tuple[LocalTensor, str]]:
    """Return the model's tensors that the save left out, each with the name that it had there."""
    records = main.caveats.left_out
    by_bare_name = {bare_name(name): name for name in records}
    pairs = []
    for tensor in matcher.model.tensors:
        saved_name: str | None
        if tensor.name in records:
            saved_name = tensor.name
        else:
            saved_name = by_bare_name.get(bare_name(tensor.name))
        if saved_name and not matcher.find(tensor, [main]):
            pairs.append((tensor, saved_name))
    return pairs


def _locate_left_out(
    main: Checkpoint, bases: Sequence[Checkpoint], matchers: Sequence[Matcher], options: LoadOptions
) -> tuple[list[LocalTensor], dict[str, _BaseLocation]]:
    """Return this rank's tensors that the save left out, and by name where the bases have each."""
    left_out = []
    locations = {}
    for matcher in matchers:
        for tensor, saved_name in left_out_tensors(main, matcher):
            left_out.append(tensor)
            match = None
            if options.bases_give_all or tensor.ignored:
                match = matcher.find(tensor, bases)
            if match:
                locations[tensor.name] = _BaseLocation(saved_name, bases.index(match.checkpoint), match.name)
            else:
                locations[tensor.name] = _BaseLocation(saved_name)
    return left_out, locations


def _union(by_rank: list[dict[str, _BaseLocation]]) -> dict[str, _BaseLocation]:
    union = {}
    for locations in by_rank:
        union.update(locations)
    return union


def _read_bases(
    coordinator: Coordinator,
    bases: Sequence[Checkpoint],
    locations: Mapping[str, _BaseLocation],
    records: Mapping[str, LeftOut],
) -> list[_RunCrc]:
    """Return the CRCs of this rank's share of the bases' shards, cut as the saving ranks held them."""
    shards = []
    for name, where in locations.items():
        if where.base is None:
            continue
        stored = records[name].as_loaded(bases[where.base].tensors[MODEL][where.name_in_base])
        if stored is not None:
            shards += [(name, number, stored, shard) for number, shard in enumerate(records[name].shards)]
    own_share = shards[coordinator.rank :: coordinator.size]
    crcs = []
    for name, number, stored, shard in own_share:
        crcs.append(_RunCrc(name, number, 0, shard.numel, shard_crc(name, stored, shard)))
    return crcs


def _read_model(tensors: Sequence[LocalTensor], records: Mapping[str, LeftOut]) -> list[_RunCrc]:
    """Return the CRCs of this rank's values, cut where the saving ranks' shards begin and end."""
    devices.synchronize(devices.working_on(tensor.data for tensor in tensors))
    sharding_of = functools.cache(Sharding)
    crcs = []
    for tensor in tensors:
        record = records[tensor.name]
        for number, start, values in _runs(tensor, sharding_of(tuple(record.shape), tuple(record.shards))):
            (crc,) = fingerprints.full_crcs([values.to(DTYPES[record.dtype])])
            crcs.append(_RunCrc(tensor.name, number, start, start + values.numel(), crc))
    return crcs


def _runs(tensor: LocalTensor, saved: Sharding) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Yield the parts of a rank's shard that were consecutive in a saved shard: its number, the start, the values."""
    data = tensor.data.detach()
    if tensor.shard in saved.shards:
        yield saved.shards.index(tensor.shard), 0, data
        return
    if tuple(tensor.spec.shape) != saved.shape:
        return
    for piece in tensor.shard.pieces():
        values = data.reshape(-1)[piece.start : piece.start + piece.box.numel].view(piece.box.shape)
        for number, box, start, strides in saved.plan(piece.box):
            if is_dense(box.shape, strides):
                in_piece = box.moved(piece.box.offset, (0,) * len(box.shape))
                yield number, start, values[in_piece.slices()]


def _compare(by_rank: list[list[_RunCrc]], records: Mapping[str, LeftOut]) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names of the tensors that match their digest, and of those that do not.

    A tensor of which some elements have no CRC is in neither set.
    """
    seen: dict[tuple[str, int], set[_RunCrc]] = defaultdict(set)
    for runs in by_rank:
        for run in runs:
            seen[run.name, run.number].add(run)
    right = set()
    wrong = set()
    for name, record in records.items():
        by_shard = [sorted(seen[name, number]) for number in range(len(record.shards))]
        if any(map(_have_differing_copies, by_shard)):
            wrong.add(name)
            continue
        itemsize = DTYPES[record.dtype].itemsize
        crcs = [_joined_crc(runs, shard.numel, itemsize) for runs, shard in zip(by_shard, record.shards)]
        known = [crc for crc in crcs if crc is not None]
        if len(known) < len(crcs):
            continue
        if digest_of(known) == record.digest:
            right.add(name)
        else:
            wrong.add(name)
    return frozenset(right), frozenset(wrong)


def _have_differing_copies(runs: Sequence[_RunCrc]) -> bool:
    return len({(run.start, run.stop) for run in runs}) < len(runs)


def _joined_crc(runs: Sequence[_RunCrc], numel: int, itemsize: int) -> int | None:
    """Return the CRC of a whole shard, or None unless the sorted runs cover it exactly."""
    crc = 0
    covered = 0
    for run in runs:
        if run.start != covered:
            return None
        crc = crc32_combine(crc, run.crc, (run.stop - run.start) * itemsize)
        covered = run.stop
    return crc if covered == numel else None
