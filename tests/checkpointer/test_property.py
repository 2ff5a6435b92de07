"""Drawn models, layouts and wrappers. Each value encodes its name and position, so any misplaced one shows.

PROPERTY_SEEDS=200 draws more.
"""

import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from layerzero_ckpt import Checkpointer
from optim_state.names import clean
from tests.rigs.exhaustive import seeds
from tests.rigs.plain import MOMENTS, assert_same, cli, whole
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import encoded

pytestmark = pytest.mark.slow
SHARDINGS = ("none", "ddp", "fsdp1", "fsdp1_flat", "fsdp2", "hsdp", "dtensor", "stages")


@dataclass
class Layout:
    sharding: str
    world: int
    prefix: str
    recomputed: bool
    seed: int

    @classmethod
    def draw(cls, rng):
        sharding = rng.choice(SHARDINGS)
        world = 4 if sharding == "hsdp" else rng.randint(2 if sharding.startswith("fsdp") else 1, 3)
        return cls(sharding, world, rng.choice(["", "", "predictor."]), rng.random() < 0.3, rng.getrandbits(32))


def draw_shapes(rng):
    """For each block, its parameters' shapes."""

    def shape():
        return tuple(rng.choice([1, 2, 3, 5, 8, 13]) for _ in range(rng.randint(1, 3)))

    return [[shape() for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(3, 5))]


class Block(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        for number, tensor in enumerate(tensors):
            self.register_parameter(f"w{number}", nn.Parameter(tensor))


class Rank:
    """One rank's job. With `part`, its weights are that part's encoded values, and otherwise NaN."""

    def __init__(self, shapes, layout, part=None):
        rng, stages = random.Random(layout.seed), layout.world if layout.sharding == "stages" else 1
        ends = [0, *sorted(rng.sample(range(1, len(shapes)), stages - 1)), len(shapes)]
        stage = dist.get_rank() % stages
        self.blocks = range(ends[stage], ends[stage + 1])
        self.names = {f"{layout.prefix}blocks.{i}": f"{layout.prefix}blocks.{b}" for i, b in enumerate(self.blocks)}
        blocks = []
        for b in self.blocks:
            tensors = [encoded(f"blocks.{b}.w{n}", shape, part) for n, shape in enumerate(shapes[b])]
            blocks.append(Block(tensor if part else tensor.fill_(torch.nan) for tensor in tensors))
        model = nn.ModuleDict({"blocks": nn.ModuleList(blocks)})
        if layout.recomputed:
            model.blocks[0] = checkpoint_wrapper(blocks[0])
        self.model = shard(nn.ModuleDict({"predictor": model}) if layout.prefix else model, blocks, layout, rng)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def global_name(self, local):
        _, number, tensor = clean(local).removeprefix("module.").removeprefix("predictor.").split(".")
        return f"blocks.{self.blocks[int(number)]}.{tensor}"


def shard(model, blocks, layout, rng):
    kind = layout.sharding
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if kind.startswith("fsdp1"):
        options = {"use_orig_params": kind == "fsdp1", "device_id": torch.device("cpu")}
        return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({Block}), **options)
    if kind in ("fsdp2", "hsdp"):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")) if kind == "hsdp" else None
        for block in blocks:
            fully_shard(block, mesh=mesh or init_device_mesh("cpu", (layout.world,)))
    if kind == "dtensor":
        mesh = init_device_mesh("cpu", (layout.world,))
        for block in blocks:
            for name, param in list(block.named_parameters()):
                placement = rng.choice([Replicate(), *map(Shard, range(param.ndim))])
                setattr(block, name, nn.Parameter(distribute_tensor(param.detach(), mesh, [placement])))
    return model


def save(root, shapes, layout, method):
    job = Rank(shapes, layout, "model")
    for part in MOMENTS:  # the wrapper cuts a twin's weights as it would cut the moments
        for param, twin in zip(job.model.parameters(), Rank(shapes, layout, part).model.parameters(), strict=True):
            if param.numel():
                job.optimizer.state[param].update({part: twin.detach().clone(), "step": torch.tensor(7.0)})
    with Checkpointer(root) as saver:
        getattr(saver, method)(7, job.model, job.optimizer, names=job.names)


def load(root, shapes, layout):
    """The whole tensors that this rank has a share of, as PyTorch's own calls gather them."""
    job = Rank(shapes, layout)
    with Checkpointer(root) as saver:
        assert saver.load(job.model, job.optimizer, names=job.names).iteration == 7
    if layout.sharding.startswith("fsdp1"):
        parts = whole(job.model, job.optimizer)
    else:
        params = dict(job.model.named_parameters())
        parts = {part: {name: job.optimizer.state[p][part] for name, p in params.items()} for part in MOMENTS}
        parts["model"] = params
    return {
        (part, job.global_name(name)): (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()
        for part, tensors in parts.items()
        for name, tensor in tensors.items()
    }


@pytest.mark.parametrize("seed", seeds(in_ci=6, exhaustive=16))
def test_every_value_reaches_its_place_on_another_layout_and_in_an_export(seed, tmp_path):
    rng = random.Random(seed)
    shapes, before, after = draw_shapes(rng), Layout.draw(rng), Layout.draw(rng)
    method = rng.choice(["save", "save_async"])
    print(shapes, before, after, method)
    named = {f"blocks.{b}.w{n}": shape for b, block in enumerate(shapes) for n, shape in enumerate(block)}
    expected = {(part, name): encoded(name, named[name], part) for part in ("model", *MOMENTS) for name in named}

    run_ranks(before.world, lambda: save(tmp_path / "run", shapes, before, method))
    ranks = run_ranks(after.world, lambda: load(tmp_path / "run", shapes, after))
    assert {key for found in ranks for key in found} == expected.keys()
    for found in ranks:
        assert_same(found, {key: expected[key] for key in found})

    for part in ("model", *MOMENTS):
        file = tmp_path / f"{part}.safetensors"
        assert cli("convert", tmp_path / "run", file, "--part", part)[0] == 0
        assert_same(load_file(file), {before.prefix + name: expected[part, name] for name in named})
