"""The planner and the coverage check against plain indexing, on seeded random cuts."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.sharding.assignment import LocalPlan, WriteItem, assign
from layerzero_ckpt.sharding.boxes import Box, flat_range
from layerzero_ckpt.sharding.coverage import Sharding
from layerzero_ckpt.sharding.shards import Shard, tensor_parallel
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import ShardedLazyTensor
from layerzero_ckpt.tensors.read_plan import Request


def indexed(whole, shard):
    """The oracle: slices, flattened and joined."""
    slices = [whole[tuple(slice(low, low + size) for low, size in zip(*box))].reshape(-1) for box in shard.boxes]
    return torch.cat([whole.new_empty(0), *slices])[shard.start : shard.stop]


def ranges(rng, size, most):
    return itertools.pairwise([0, *sorted(rng.randint(0, size) for _ in range(rng.randint(0, most))), size])


def random_cut(rng, shape):
    """A grid of boxes, dealt out in ones and twos, each lot then cut into flat ranges. Some are empty."""
    grid = itertools.product(*(list(ranges(rng, size, 2 if rng.random() < 0.5 else 0)) for size in shape))
    boxes = [Box(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)) for cell in grid]
    rng.shuffle(boxes)
    while boxes:
        lot = Shard.of(*(boxes.pop() for _ in range(min(len(boxes), rng.randint(1, 2)))))
        yield from (lot.narrow(start, stop) for start, stop in ranges(rng, lot.numel, 3))


def random_shape(rng):
    return tuple(
        rng.choice((0, 1, 2, 3, 5, 7)) if rng.random() < 0.2 else rng.randint(1, 6) for _ in range(rng.randint(0, 5))
    )


def stored_as(whole, shards, path):
    torch.save([indexed(whole, shard).clone() for shard in shards], path)
    leaves = Archive(locate(path)).document
    return ShardedLazyTensor(whole.dtype, Sharding(tuple(whole.shape), shards), lambda number: leaves[number].extent)


@pytest.mark.parametrize("seed", range(10))
def test_any_cut_is_filled_from_any_other(seed, tmp_path):
    rng = random.Random(seed)
    for _ in range(30):
        shape = random_shape(rng)
        whole = torch.arange(math.prod(shape)).reshape(shape)
        stored, wanted = stored_as(whole, list(random_cut(rng, shape)), tmp_path / "f.pt"), list(random_cut(rng, shape))
        targets = [torch.full((shard.numel,), -1) for shard in wanted]
        reader.fill(Request("t", stored, shard, target) for shard, target in zip(wanted, targets))
        for shard, target in zip(wanted, targets):
            assert torch.equal(target, indexed(whole, shard))


@pytest.mark.parametrize("shape", [(3_500_003,), (1500, 2311), (3, 1_200_001), (5, 7, 311, 313)])
def test_tensors_that_span_many_blocks_and_reads(shape, tmp_path):
    rng = random.Random(len(shape))
    whole = torch.arange(math.prod(shape), dtype=torch.int32).reshape(shape)
    for shards in ([Shard.whole(shape)], list(random_cut(rng, shape))):
        stored = stored_as(whole, shards, tmp_path / "f.pt")
        for shard in random_cut(rng, shape):
            target = torch.full((shard.numel,), -1.0, dtype=torch.float64)
            reader.fill([Request("t", stored, shard, target)])
            assert torch.equal(target, indexed(whole, shard).double())
        assert torch.equal(reader.read("t", stored.transposed()), whole.permute(*reversed(range(len(shape)))))


@pytest.mark.parametrize("seed", range(5))
def test_coverage_check_agrees_with_counting(seed):
    rng, verdicts = random.Random(seed), set()
    for _ in range(200):
        shape = random_shape(rng)
        shards = list(random_cut(rng, shape))
        if rng.random() < 0.4:
            shards.pop(rng.randrange(len(shards)))
        if rng.random() < 0.4:
            shards.append(rng.choice(list(random_cut(rng, shape))))
        whole = torch.arange(math.prod(shape)).reshape(shape)
        counts = np.bincount(
            torch.cat([whole.new_empty(0), *(indexed(whole, s) for s in shards)]), minlength=whole.numel()
        )
        wrong = counts[counts != 1]
        expected = None if not len(wrong) else "gap" if wrong[0] == 0 else "overlap"
        flaw = Sharding(shape, shards).flaw([[rank] for rank in range(len(shards))])
        assert (flaw and flaw.partition(":")[0]) == expected
        verdicts.add(expected)
    assert verdicts == {None, "gap", "overlap"}


def test_a_flat_range_is_at_most_2n_minus_1_boxes():
    box = Box.whole((3, 4, 2, 3))
    assert max(len(list(flat_range(box, a, b))) for a in range(72) for b in range(a, 73)) == 7


def test_swiglu_slices_take_their_part_of_gate_and_of_up():
    whole = torch.arange(24).reshape(8, 3)
    gate, up = whole.chunk(2)
    for rank in range(2):
        shape, shard = tensor_parallel((4, 3), 0, rank, 2, stride=2)
        assert shape == (8, 3)
        assert torch.equal(indexed(whole, shard), torch.cat([gate.chunk(2)[rank], up.chunk(2)[rank]]).flatten())


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"shard": Shard.whole((10,)).narrow(6, 10)}, r"gap: no rank holds element \[5\].*0, 1"),
        ({"shard": Shard.whole((10,)).narrow(4, 10)}, r"overlap: ranks 0, 1 all hold element \[4\]"),
        ({"dtype": "bfloat16"}, r"float32 \[10\] on ranks 0; bfloat16 \[10\] on ranks 1"),
        ({"shape": (12,)}, r"float32 \[10\] on ranks 0; float32 \[12\] on ranks 1"),
    ],
)
def test_bad_sharding_names_the_tensor_and_the_ranks(second, message):
    first = WriteItem("model", "float32", 4, (10,), Shard.whole((10,)).narrow(0, 5))
    other = first._replace(shard=Shard.whole((10,)).narrow(5, 10))._replace(**second)
    with pytest.raises(Mismatch, match=rf"w \(model\): {message}"):
        assign([LocalPlan.of([("w", first)]), LocalPlan.of([("w", other)])], [0, 0])


@pytest.mark.parametrize("seed", range(20))
def test_every_listed_holder_writes_and_every_disk_gets_each_declared_replica_once(seed):
    rng, halves = random.Random(seed), [Shard.whole((4,)).narrow(at, at + 2) for at in (0, 2)]
    disks = [rng.choice((0, 1)) for _ in range(6)]
    held = [
        [
            (f"w{i}", WriteItem("model", "float32", 4, (4,), halves[rank % 2], rng.choice((None, 0, 0, 1))))
            for i in range(8)
        ]
        for rank in range(6)
    ]
    reports = [LocalPlan.of(each) for each in held]
    tensor_index, assignments = assign(reports, disks)
    written = {
        (name, write_item.shard, rank)
        for rank, (report, assignment) in enumerate(zip(reports, assignments))
        for position, (write_item, names) in enumerate(report.write_items.items())
        for name in assignment.only.get(position, names)
    }
    listed = tensor_index.tensors["model"].items()
    assert written == {
        (n, s, r) for n, (_, (cut, holders)) in listed for s, ranks in zip(cut.shards, holders) for r in ranks
    }
    classes = {
        (name, write_item.shard, rank if write_item.replicas is None else (write_item.replicas, disks[rank]))
        for rank, each in enumerate(held)
        for name, write_item in each
    }
    assert len(written) == len(classes)
