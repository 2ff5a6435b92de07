"""Growth with bytes, with tensors, and with ranks."""

import gc
import math
import pickle
import time

import torch
from safetensors.torch import load_file, save_file

from layerzero_ckpt import Checkpointer
from layerzero_ckpt.formats.metadata import SaveIdentity
from layerzero_ckpt.formats.native.manifest import FileEntry, Manifest, decode_index, encode_index
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.sharding.assignment import LocalPlan, WriteItem, assign
from layerzero_ckpt.sharding.boxes import Box
from layerzero_ckpt.sharding.shards import Shard

from .measure import empty
from .workload import ExtraMemory, fsync, set_cache, timed

PARTS = ("model", "exp_avg", "exp_avg_sq")


def growth(folder, tensors, elements):
    """Time two saves and a cold load of a model of equal tensors, ten to a module; and the same of peers."""
    model = torch.nn.ModuleList()
    for _ in range(tensors // 10):
        model.append(torch.nn.ParameterList(torch.rand(elements) for _ in range(10)))

    def torch_save():
        torch.save(model.state_dict(), folder / "weights.pt")
        fsync(folder / "weights.pt")

    def fill(stored):
        # Not load_state_dict, whose time grows with the square of the modules.
        for name, tensor in model.state_dict().items():
            tensor.copy_(stored[name])

    results = {}
    empty(folder)
    with Checkpointer(folder) as saver:  # so that the first save is not timed with its imports
        saver.save(0, model[0])
        saver.load(model[0])
    empty(folder)
    with Checkpointer(folder) as saver:
        gc.collect()
        with ExtraMemory() as memory:
            results["first save"] = timed(lambda: saver.save(0, model))
            results["next save"] = timed(lambda: saver.save(1, model))
        results["save memory"] = memory.peak
        gc.collect()
        results["torch.save"] = timed(torch_save)
        save_file(model.state_dict(), folder / "weights.safetensors")
        fsync(folder / "weights.safetensors")
        loads = {
            "cold load": lambda: saver.load(model),
            "torch.load": lambda: fill(torch.load(folder / "weights.pt")),
            "safetensors": lambda: fill(load_file(folder / "weights.safetensors")),
        }
        for name, load in loads.items():
            set_cache(folder, warm=False)
            gc.collect()  # so that neither pays for the other's garbage
            results[name] = timed(load)
    empty(folder)
    return results


def units_of_70b():
    """The shapes of a 70B-parameter Llama, by the unit that a flat wrapper flattens."""
    layer = {
        "q": (8192, 8192),
        "k": (1024, 8192),
        "v": (1024, 8192),
        "o": (8192, 8192),
        "norm1": (8192,),
        "norm2": (8192,),
        "gate": (28672, 8192),
        "up": (28672, 8192),
        "down": (8192, 28672),
    }
    yield {"embedding": (128256, 8192), "norm": (8192,), "head": (128256, 8192)}
    for number in range(80):
        yield {f"layers.{number}.{name}": shape for name, shape in layer.items()}


def flat_shards(rank, world):
    """Yield each tensor's name, shape and this rank's shard, where each unit is flattened and cut evenly."""
    for unit in units_of_70b():
        share = math.ceil(sum(map(math.prod, unit.values())) / world)
        start = rank * share  # of this rank's range, counted from the tensor's first element
        for name, shape in unit.items():
            whole = Shard.whole(shape)
            yield name, shape, whole.narrow(max(start, 0), min(start + share, whole.numel))
            start -= whole.numel


def row_shards(rank, world):
    """The same where each tensor is cut by its rows, as FSDP2 does."""
    for unit in units_of_70b():
        for name, shape in unit.items():
            share = math.ceil(shape[0] / world)
            start = min(rank * share, shape[0])
            stop = min(start + share, shape[0])
            yield name, shape, Shard.of(Box.whole(shape).along(0, start, stop - start))


def local_plan(shards):
    items = []
    for part in PARTS:
        items += [(name, WriteItem(part, "float32", 4, shape, shard)) for name, shape, shard in shards]
    return LocalPlan.of(items)


def ranks_to_read(index, shards):
    """The ranks whose files hold some of these shards."""
    ranks = set()
    for part in PARTS:
        for name, _, shard in shards:
            sharding, holders = index.tensors[part][name].locations
            for piece in shard.pieces():
                ranks.update(holders[overlap.shard][0] for overlap in sharding.plan(piece.box))
    return ranks


def thousand_ranks(folder, *, flat, world=1024):
    """Rank 0's work at the first save, then one rank's plan for a resume on 1,536 ranks of the other wrapper."""
    saved_shards = flat_shards if flat else row_shards
    resumed_shards = row_shards if flat else flat_shards
    messages = [pickle.dumps(local_plan(list(saved_shards(rank, world)))) for rank in range(world)]

    started = time.perf_counter()
    index, assignments = assign([pickle.loads(message) for message in messages], [0] * world)
    answers = [pickle.dumps(assignment) for assignment in assignments]
    entries = [FileEntry(f"model_{rank}.pt", 1 << 30, 1 << 29, 0, 1 << 29, 1) for rank in range(world)]
    manifest = Manifest(SaveIdentity("0" * 32, 1, 1), None, {}, entries, encode_index(index)).dumps()
    save_seconds = time.perf_counter() - started

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "manifest.json").write_bytes(manifest)
    wanted = list(resumed_shards(rank=700, world=3 * world // 2))
    started = time.perf_counter()
    stored_index = decode_index(Manifest.read(locate(folder)).contents, world, "the manifest")
    ranks = ranks_to_read(stored_index, wanted)
    plan_seconds = time.perf_counter() - started
    return {
        "check and manifest": save_seconds,
        "plan": plan_seconds,
        "manifest bytes": len(manifest),
        "files": len(ranks),
        "largest assignment": max(map(len, answers)),
    }
