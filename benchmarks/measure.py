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

from .peers import (
    Dcp,
    DistinctRawWrite,
    MemoryCopy,
    Ours,
    ProcessDcp,
    RawWrite,
    Safetensors,
    TorchSave,
    TunedDcp,
    finished,
    idle,
)
from .workload import Job, Training, extra_memory, files, fsync, reclaim_memory, set_cache, timed

MORE_ROUNDS = 3  # times the usual number: a flush, a copy or a garbage collection varies by more than a target allows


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
    for method in turns(methods, MORE_ROUNDS * options.rounds):
        empty(method.folder)
        reclaim_memory(job.nbytes)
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
    for case, method in turns(cases, MORE_ROUNDS * options.rounds):
        set_cache(method.folder, warm=case == "warm")
        reclaim_memory(job.nbytes)
        times[case, method.name].append(timed(method.load))
    return times


def pause_of(method):
    pending = []
    empty(method.folder)
    reclaim_memory(method.job.nbytes)
    seconds = timed(lambda: pending.append(method.start()))
    pending[0].result()
    return seconds


def first_pause(folder, options, kind):
    """For a new process, in which nothing is planned or allocated yet."""
    method = kind(Job(options.layers, options.device), folder / "background")
    seconds = pause_of(method)
    method.close()
    return seconds


def pauses(folder, options):
    job = Job(options.layers, options.device)
    return _in_training(folder / "background", options, job, MORE_ROUNDS * options.rounds, ("pause", "lost"))


def small_tensors(folder, options):
    """4,804 tensors in 19 MB: what is left is the cost of the metadata."""
    job = Job(100, options.device, width=32)
    return _in_training(folder / "background", options, job, options.rounds, ("small pause", "small lost"))


def _in_training(folder, options, job, rounds, cases):
    (pause, lost), times = cases, defaultdict(list)
    ours, _, *dcps = methods = [kind(job, folder) for kind in (Ours, MemoryCopy, ProcessDcp, TunedDcp, Dcp)]
    for method in methods:
        pause_of(method)  # the first is measured apart
    for method in turns(methods, rounds):
        times[pause, method.name].append(pause_of(method))

    training = Training(job, options.device, options.steps)
    starts = [(f"{m.name}, background", m.start) for m in (ours, *dcps, RawWrite(job, folder))]
    starts += [(m.name, lambda m=m: m.save() or finished()) for m in (ours, TorchSave(job, folder), dcps[-1])]
    for name, start in turns([*starts, ("(a wait of 2 s, and no save)", idle)], options.rounds):
        empty(folder)
        reclaim_memory(job.nbytes)
        times[lost, name].append(training.lost_to(start))
    for method in methods:
        method.close()
    empty(folder)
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
    reclaim_memory(sum(file.stat().st_size for file in files(source)))
    memory = extra_memory(lambda: seconds.append(timed(ours if name == Ours.name else load_and_concatenate)))
    return seconds[0], memory
