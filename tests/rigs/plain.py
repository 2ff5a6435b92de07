"""A small PyTorch job under each wrapper. PyTorch's own get_state_dict is the oracle for whole tensors."""

import contextlib
import io
import json
import os
import threading

import torch
import torch._dynamo  # optimizers import it lazily, which every forked rank would do again
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from layerzero_ckpt.cli import build

MOMENTS = ("exp_avg", "exp_avg_sq")
# On a CPU it cannot train HSDP, refuses ReduceOp.AVG in an all-reduce, and takes it for a sum in a reduce-scatter.
OLD_TORCH = torch.__version__ < "2.8"


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down, self.drop = nn.Linear(7, 12), nn.Linear(12, 7), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.down(self.up(x).tanh()))


class Net(nn.Module):
    """Odd sizes, a 5-D weight, a tied weight, a buffer, and a tensor smaller than any world."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 7), nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.patch = nn.Conv3d(7, 7, (1, 3, 3), padding=(0, 1, 1))
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.gain = nn.Parameter(torch.rand(1))
        self.register_buffer("shift", torch.randn(7))

    def forward(self, tokens):
        x = self.patch(self.embed(tokens)[..., None, None, None]).flatten(1) + self.shift
        for block in self.blocks:
            x = block(x)
        return self.head(x * self.gain)


def wrap(model, kind):
    world = dist.get_world_size() if dist.is_initialized() else 1
    device = next(model.parameters()).device
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if kind == "compiled":
        for i, block in enumerate(model.blocks):
            model.blocks[i] = checkpoint_wrapper(block)
        return torch.compile(model, backend="eager")
    if kind.startswith("fsdp1"):
        options = {"use_orig_params": kind != "fsdp1_flat", "device_id": device}
        if kind == "fsdp1_hybrid":
            mesh = init_device_mesh(device.type, (2, 2))
            options.update(sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=mesh)
        return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({Block}), **options)
    if kind in ("fsdp2", "hsdp", "fsdp2_tp"):
        if OLD_TORCH:  # FSDP2 sums and divides when it is given factors
            _fsdp_collectives._get_gradient_divide_factors = lambda a, b, *_: (1.0, a.size() * (b.size() if b else 1))
        shape = (world,) if kind == "fsdp2" else (2, world // 2)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("outer", "inner")[: len(shape)])
        for block in model.blocks if kind == "fsdp2_tp" else ():
            parallelize_module(block, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh["outer"] if kind == "fsdp2_tp" else mesh)
    return model


def job(kind="plain", seed=0, dropout=0.0, optimizer=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = wrap(Net(dropout), kind)
    return model, optimizer(model.parameters(), lr=1e-2, foreach=False)


def train(model, optimizer, steps, first=0):
    """Every rank sees the same batch, so the losses do not depend on the layout."""
    losses = []
    for step in range(first, first + steps):
        tokens = torch.randint(11, (6,), generator=torch.Generator().manual_seed(step))
        tokens = tokens.to(next(model.parameters()).device)
        loss = nn.functional.cross_entropy(model(tokens), tokens.roll(1))
        loss.backward()
        for each in optimizer if isinstance(optimizer, list) else [optimizer]:
            each.step()
            value = loss.item()  # waits for the step: the simulated NPU spoils FSDP2's gradients once they are freed
            each.zero_grad()
        losses.append(value)
    return losses


def whole(model, optimizer):
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    parts = {"model": weights, **{key: {name: each[key] for name, each in state["state"].items()} for key in MOMENTS}}
    return {part: {name: tensor.cpu().clone() for name, tensor in tensors.items()} for part, tensors in parts.items()}


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


class Gate:
    """Holds every write back until it is opened."""

    def __init__(self, patch=setattr):
        self.open, real = threading.Event(), os.pwrite
        patch(os, "pwrite", lambda *arguments: self.open.wait(60) and real(*arguments))


def flip_bit(path, needle=None, at=None):
    data = bytearray(path.read_bytes())
    data[data.index(needle.detach().numpy().tobytes()) + 1 if at is None else at] ^= 0x10
    path.write_bytes(data)


def cli(*arguments):
    """Exit status, stdout (parsed after --json) and stderr. Any exception but an exit fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            build()([str(argument) for argument in arguments])
        except SystemExit as end:
            status = end.code
    return status, json.loads(out.getvalue()) if "--json" in arguments else out.getvalue(), err.getvalue()
