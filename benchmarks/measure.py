"""The measurements. Within each round the methods take turns, so that all meet the same disk and the same load."""

import os
import shutil
from collections import defaultdict

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import layerzero_ckpt.formats.converting  # noqa: F401  before the clock starts
from layerzero_ckpt import Checkpointer
from tests.rigs.plain import cli

from .peers import Dcp, DistinctRawWrite, MemoryCopy, Ours, RawWrite, Safetensors, TorchSave, TunedDcp
from .workload import Job, extra_memory, files, fsync, set_cache, timed

WRITE_ROUNDS = 3  # times the usual number: the time that a disk takes to flush varies widely


def empty(folder):
    """Freeing blocks is slow, so it is finished before the clock starts."""
    dist.barrier()
    if not dist.get_rank():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        os.sync()
    dist.barrier()


def turns(methods, rounds):
    for number in range(rounds):
        at = number % len(methods)
        yield from methods[at:] + methods[:at]


def home(folder, kind, world=None):
    return folder / f"{kind.__name__}-{world or dist.get_world_size()}"


def saves(folder, options):
    job, times = Job(options.layers, options.device), defaultdict(list)
    kinds = (Ours, TorchSave, Dcp, Safetensors, RawWrite, DistinctRawWrite)
    methods = [kind(job, home(folder, kind)) for kind in kinds]
    for method in turns(methods, WRITE_ROUNDS * options.rounds):
        empty(method.folder)
        times["save", method.name].append(timed(method.save))
        set_cache(method.folder, warm=False)
    for raw in methods[-2:]:
        empty(raw.folder)
    total = torch.tensor(job.nbytes)
    dist.all_reduce(total)
    times["size", Ours.name] = [sum(file.stat().st_size for file in files(methods[0].folder))]
    times["size", "unique bytes"] = [total.item()]
    return times


def loads(folder, options):
    job, times = Job(options.layers, options.device), defaultdict(list)
    same = [kind(job, home(folder, kind)) for kind in (Ours, TorchSave, Dcp, Safetensors)]
    other = [kind(job, home(folder, kind, 3 - dist.get_world_size())) for kind in (Ours, Dcp)]
    cases = [(case, method) for case, group in (("cold", same), ("warm", same), ("other", other)) for method in group]
    for case, method in turns(cases, options.rounds):
        set_cache(method.folder, warm=case == "warm")
        times[case, method.name].append(timed(method.load))
    return times


def pauses(folder, options):
    job, times, waits = Job(options.layers, options.device), defaultdict(list), []
    methods = [kind(job, folder / "background") for kind in (Ours, MemoryCopy, TunedDcp, Dcp)]
    for method in turns(methods, options.rounds + 1):
        empty(method.folder)
        case = "pause" if times["first pause", method.name] else "first pause"
        times[case, method.name].append(timed(lambda method=method: waits.append(method.start())))
        waits.pop()()

    weight = torch.rand(96, 96, device=options.device, requires_grad=True)

    def steps():
        """Many small operations, as in eager training, so that a writer's use of the GIL shows."""
        for _ in range(options.steps):
            x = weight
            for _ in range(200):
                x = (x @ weight).tanh()
            x.sum().backward()
        job.synchronize()

    def with_background(method):
        wait = method.start()
        steps()
        wait()

    plain = [methods[0], TorchSave(job, folder / "background"), methods[3]]
    cases = [(f"{m.name}, background", lambda m=m: with_background(m)) for m in (methods[0], *methods[2:])]
    cases += [(m.name, lambda m=m: (m.save(), steps())) for m in plain]
    for name, work in turns([("no save", steps), *cases], options.rounds):
        empty(folder / "background")
        times["loop", name].append(timed(work))
    for method in methods:
        method.close()
    empty(folder / "background")
    return times


def save_huge(folder, options):
    with Checkpointer(folder / "huge") as saver:
        saver.save(1, torch.nn.ParameterList([torch.ones(options.layers << 25)]))


def conversion(folder, case, name):
    """Seconds and extra memory, from a cold cache into a durable file. For a new process: it has no buffers yet."""
    source = folder / "huge" if case == "huge" else home(folder, Ours, 2)
    target, seconds = folder / "full/weights.safetensors", []

    def ours():
        assert cli("convert", source, target)[0] == 0

    def load_and_concatenate():
        ranks = [torch.load(file, weights_only=False)["model"] for file in sorted(source.glob("iter_*/model_*.pt"))]
        save_file({name: torch.cat([rank[name] for rank in ranks]) for name in ranks[0]}, target)
        fsync(target)

    empty(target.parent)
    set_cache(folder, warm=False)
    memory = extra_memory(lambda: seconds.append(timed(ours if name == Ours.name else load_and_concatenate)))
    return seconds[0], memory
