"""Growth with bytes, with tensors, and with ranks."""

import pickle
import time

import torch

from layerzero_ckpt import Checkpointer
from layerzero_ckpt.layout.assignment import Holding, Report, assign
from layerzero_ckpt.layout.boxes import Box
from layerzero_ckpt.layout.shards import Shard
from layerzero_ckpt.storage.locations import locate
from layerzero_ckpt.storage.manifest import FileEntry, Identity, Manifest, decode_catalogue, encode_catalogue

from .measure import empty
from .workload import extra_memory, set_cache, timed

PARTS = ("model", "exp_avg", "exp_avg_sq")


def growth(folder, tensors, elements):
    model = torch.nn.ModuleList(
        torch.nn.ParameterList(torch.rand(elements) for _ in range(10)) for _ in range(tensors // 10)
    )
    found = {}
    empty(folder)
    with Checkpointer(folder) as saver:

        def saves():
            for step, key in enumerate(("first save", "next save")):
                found[key] = timed(lambda step=step: saver.save(step, model))

        found["save memory"] = extra_memory(saves)
        set_cache(folder, warm=False)
        found["cold load"] = timed(lambda: saver.load(model))
    empty(folder)
    return found


def units_of_70b():
    """The shapes of a 70B-parameter Llama, by the unit that a flat wrapper flattens."""
    layer = {
        "q": (8192, 8192),
        "k": (1024, 8192),
        "v": (1024, 8192),
        "o": (8192, 8192),
        "norm1": (8192,),
        "norm2": (8192,),
    }
    layer.update(gate=(28672, 8192), up=(28672, 8192), down=(8192, 28672))
    yield {"embedding": (128256, 8192), "norm": (8192,), "head": (128256, 8192)}
    yield from ({f"layers.{i}.{name}": shape for name, shape in layer.items()} for i in range(80))


def shards_of(rank, world, *, flat):
    for unit in units_of_70b():
        share, at = -(-sum(Box.whole(shape).numel for shape in unit.values()) // world), 0
        for name, shape in unit.items():
            whole = Box.whole(shape)
            if flat:
                start, stop = (min(max(edge * share - at, 0), whole.numel) for edge in (rank, rank + 1))
                yield name, shape, Shard.of(whole).narrow(start, stop)
            else:
                start, stop = (min(edge * -(-shape[0] // world), shape[0]) for edge in (rank, rank + 1))
                yield name, shape, Shard.of(whole.along(0, start, stop - start))
            at += whole.numel


def thousand_ranks(folder, *, flat, world=1024):
    """Rank 0's work at the first save, then one rank's plan for a resume on 1,536 ranks of the other wrapper."""
    messages = []
    for rank in range(world):
        held = list(shards_of(rank, world, flat=flat))
        named = ((name, Holding(part, "float32", 4, shape, shard)) for part in PARTS for name, shape, shard in held)
        messages.append(pickle.dumps(Report.of(named)))

    started = time.perf_counter()
    catalogue, duties = assign([pickle.loads(message) for message in messages], [0] * world)
    answers = [pickle.dumps(duty) for duty in duties]
    entries = [FileEntry(f"model_{rank}.pt", 1 << 30, 1 << 29, 0, 1 << 29, 1) for rank in range(world)]
    text = Manifest(Identity("0" * 32, 1, 1), None, {}, entries, encode_catalogue(catalogue)).dumps()
    planned = time.perf_counter()

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "manifest.json").write_bytes(text)
    wanted, opened, resumed = list(shards_of(700, 3 * world // 2, flat=not flat)), set(), time.perf_counter()
    stored = decode_catalogue(Manifest.read(locate(folder)).contents, world, "the manifest")
    for part in PARTS:
        for name, _, shard in wanted:
            cut, holders = stored.tensors[part][name].placement
            opened.update(holders[hit.shard][0] for piece in shard.pieces() for hit in cut.plan(piece.box))
    return {
        "check and manifest": planned - started,
        "plan": time.perf_counter() - resumed,
        "manifest bytes": len(text),
        "files": len(opened),
        "largest answer": max(map(len, answers)),
    }
