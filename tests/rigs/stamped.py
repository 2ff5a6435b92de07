"""A model whose every value tells which save it is from."""

import math
import zlib

import torch
import torch.distributed as dist
from torch import nn

from layerzero_ckpt import Checkpointer

_SAME_MODEL = nn.Module()  # a shared module makes all stamps count as one model, as it is trained


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def stamped(stamp, size=1000):
    tensors = (torch.arange(size + i, dtype=torch.float32) + 1000 * rank() + stamp / 8 for i in range(2))
    return nn.ModuleDict({f"rank{rank()}": nn.ParameterList(tensors), "same": _SAME_MODEL})


def save(root, *iterations, size=1000, resume=False, **options):
    with Checkpointer(root, **options) as saver:
        if resume:
            saver.load(stamped(-1, size))
        for iteration in iterations:
            saver.save(iteration, stamped(iteration, size), state={"stamp": iteration})


def load(root, size=1000, storage_options=None, local=None, **options):
    """The stamp of what a resume takes, after checking every value against it."""
    model = stamped(-1, size)
    with Checkpointer(root, storage_options=storage_options, local=local) as saver:
        restored = saver.load(model, **options)
    if restored is None:
        return None
    torch.testing.assert_close(model.state_dict(), stamped(restored.state["stamp"], size).state_dict(), rtol=0, atol=0)
    return restored.state["stamp"]


def iterations(root):
    return sorted(int(path.name[5:]) for path in root.glob("iter_*") if path.name[5:].isdigit())


def encoded(name, shape, part="model"):
    """A whole tensor in which each value tells its tensor, its part and its position. All are exact in fp32."""
    positions = torch.arange(math.prod(shape), dtype=torch.float32)
    assert len(positions) <= 1 << 14
    label = zlib.crc32(f"{part} {name}".encode()) % 1021 + 1
    return ((label * 2**14 + positions) / 2**27).view(tuple(shape))
