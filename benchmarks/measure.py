"""The measurements. Within each round the methods take turns, so that all meet the same disk and the same load.

A measurement runs on every rank, and returns a list of figures for each case and method.
"""

import os
import shutil
from collections import defaultdict

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import layerzero_ckpt.convert.conversion  # noqa: F401  before the clock starts
from layerzero_ckpt import Checkpointer
from tests.rigs.plain import cli

from .meta_peer import BackgroundMetaCheckpointing, MetaCheckpointing, OverlappedMetaCheckpointing
from .peers import (
    Dcp,
    DistinctRawWrite,
    MemoryCopy,
    Ours,
    Overlapped,
    ProcessDcp,
    RawRead,
    RawWrite,
    Safetensors,
    TorchSave,
    TunedDcp,
    Unchecked,
    Unsearched,
    copy_directly,
    idle,
)
from .workload import ExtraMemory, Job, Training, files, fsync, reclaim_memory, set_cache, timed


def empty(folder):
    """Empty a folder. Freeing blocks is slow, so it is finished before the clock starts."""
    dist.barrier()
    if dist.get_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)  # it stays: a job stops if its root is replaced
        for entry in list(folder.iterdir()):
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.unlink(missing_ok=True)
        os.sync()
    dist.barrier()


def turns(methods, rounds):
    """Yield every method in each round, with another one first each time."""
    for number in range(rounds):
        first = number % len(methods)
        yield from methods[first:] + methods[:first]


def folder_of(folder, kind, world=None):
    """Where one kind of method saves on this many ranks; by default on those that are running."""
    return folder / f"{kind.__name__}-{world or dist.get_world_size()}"


def saves(folder, options):
    job = Job(options.layers, options.device)
    times = defaultdict(list)
    kinds = (Ours, TorchSave, Dcp, Safetensors, MetaCheckpointing, RawWrite, DistinctRawWrite)
    methods = [kind(job, folder_of(folder, kind)) for kind in kinds]
    for method in turns(methods, options.rounds):
        empty(method.folder)
        if not isinstance(method, RawWrite):  # which needs no fresh page
            reclaim_memory(job.nbytes)
        times["save", method.name].append(timed(method.save))
        set_cache(method.folder, warm=False)
    for method in methods:
        method.close()
    for kind in (RawWrite, DistinctRawWrite):  # the other methods' files stay for `loads`
        empty(folder_of(folder, kind))
    total = torch.tensor(job.nbytes)
    dist.all_reduce(total)
    times["size", Ours.name] = [sum(file.stat().st_size for file in files(folder_of(folder, Ours)))]
    times["size", "unique bytes"] = [total.item()]
    return times


def loads(folder, options):
    job = Job(options.layers, options.device)
    times = defaultdict(list)
    other_world = 2 if dist.get_world_size() == 1 else 1
    kinds = (Ours, TorchSave, Dcp, Safetensors, MetaCheckpointing)
    same_layout = [kind(job, folder_of(folder, kind)) for kind in kinds]
    other_layout = [kind(job, folder_of(folder, kind, other_world)) for kind in (Ours, Dcp)]
    cases = [("cold", method) for method in same_layout]
    cases.append(("cold", RawRead(job, folder_of(folder, Ours))))
    cases += [("warm", method) for method in same_layout if not isinstance(method, (TorchSave, Safetensors))]
    cases += [("other", method) for method in other_layout]
    for case, method in turns(cases, options.rounds):
        set_cache(method.folder, warm=case == "warm")
        reclaim_memory(job.nbytes)
        times[case, method.name].append(timed(method.load))
    return times


def pause_of(method, allocates=True):
    """Return the seconds until a background save lets training go on. The save is finished afterwards."""
    pending = []
    empty(method.folder)
    if allocates:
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
    kinds = (Ours, MemoryCopy, ProcessDcp, TunedDcp, Dcp)
    return _later_pauses(folder / "background", options, job, kinds, "pause")


def small_pauses(folder, options):
    """4,804 tensors in 19 MB: what is left is the cost of the metadata."""
    job = Job(100, options.device, width=32)
    return _later_pauses(folder / "background", options, job, (Ours, MemoryCopy, TunedDcp), "small pause")


def _later_pauses(folder, options, job, kinds, case):
    times = defaultdict(list)
    methods = [kind(job, folder) for kind in kinds]
    for method in methods:
        pause_of(method)  # the first is measured apart
    for method in turns(methods, options.rounds):
        times[case, method.name].append(pause_of(method, allocates=type(method) is Dcp))
    for method in methods:
        method.close()
    empty(folder)
    return times


def overlap(folder, options):
    """The time in the call, and in the next optimizer's step, with a second of training between them."""
    job = Job(options.layers, options.device)
    training = Training(job, options.device, options.steps)
    kinds = (Overlapped, Ours, OverlappedMetaCheckpointing, BackgroundMetaCheckpointing, MemoryCopy)
    methods = [kind(job, folder) for kind in kinds]
    times = defaultdict(list)

    def pause_and_wait(method):
        pending = []
        empty(folder)
        seconds = timed(lambda: pending.append(method.start()))
        training.run_for(1)
        seconds += timed(method.step)
        pending[0].result()
        return seconds

    for method in methods:
        pause_and_wait(method)  # the first allocates
    for method in turns(methods, options.rounds):
        times[method.name].append(pause_and_wait(method))
    for method in methods:
        method.close()
    empty(folder)
    return times


def lost_time(folder, options, case, layers, width):
    """The training time that each way of saving costs."""
    job = Job(layers, options.device, width)
    folder = folder / "background"
    methods = [kind(job, folder) for kind in (Ours, ProcessDcp, TunedDcp, Dcp)]
    for method in methods:
        pause_of(method)  # the first allocates
    ours, _, _, dcp = methods
    starts = [(f"{method.name}, background", method.start) for method in (*methods, RawWrite(job, folder))]
    starts += [(method.name, method.start_and_finish) for method in (ours, TorchSave(job, folder), dcp)]
    starts.append(("(a wait of 2 s, and no save)", idle))
    training = Training(job, options.device, options.steps)
    times = defaultdict(list)
    for name, start in turns(starts, options.rounds):
        empty(folder)
        reclaim_memory(job.nbytes)
        times[case, name].append(training.lost_to(start))
    for method in methods:
        method.close()
    empty(folder)
    return times


def replica_check(folder, options, layers, width):
    """Saves and pauses under DDP, where every tensor is a replica, with the check and without."""
    job = Job(layers, options.device, width, replicated=True)
    times = defaultdict(list)
    for kind in turns([Ours, Unchecked], options.rounds):
        method = kind(job, folder)
        times["first pause", kind.name].append(pause_of(method))
        method.close()
    methods = [kind(job, folder) for kind in (Ours, Unchecked)]
    for method in methods:
        pause_of(method)
    for method in turns(methods, options.rounds):
        times["later pause", method.name].append(pause_of(method, allocates=False))
        empty(folder)
        times["later save", method.name].append(timed(method.save))
    for method in methods:
        method.close()
    empty(folder)
    return times


def search_for_nan(folder, options, layers, width):
    """Saves with the search for NaN and without."""
    job = Job(layers, options.device, width)
    times = defaultdict(list)
    methods = [kind(job, folder) for kind in (Ours, Unsearched)]
    for method in methods:
        method.save()
    for method in turns(methods, options.rounds):
        empty(folder)
        times[method.name].append(timed(method.save))
    for method in methods:
        method.close()
    empty(folder)
    return times


def save_huge(folder, options):
    """Save one tensor of 128 MiB for each layer, for the conversion's case "huge"."""
    with Checkpointer(folder / "huge") as saver:
        saver.save(1, torch.nn.ParameterList([torch.ones(options.layers << 25)]))


def conversion(folder, case, name):
    """Seconds and extra memory, from a cold cache into a durable file. For a new process: it has no buffers yet."""
    source = folder / "huge" if case == "huge" else folder_of(folder, Ours, 2)
    target = folder / "full/weights.safetensors"

    def ours():
        assert cli("convert", source, target)[0] == 0

    def load_and_concatenate():
        ranks = [torch.load(file, weights_only=False)["model"] for file in sorted(source.glob("iter_*/model_*.pt"))]
        whole = {}
        for name in ranks[0]:
            whole[name] = torch.cat([shards[name] for shards in ranks])
        save_file(whole, target)
        fsync(target)

    def raw_copy():
        copy_directly(first_file, target, weight_bytes)

    first_file = min(source.glob("iter_*/model_*.pt"))
    weight_bytes = sum(file.stat().st_size for file in files(source)) // 3  # the rest is Adam's two moments
    methods = {Ours.name: ours, "load and concatenate": load_and_concatenate, "raw direct copy": raw_copy}
    empty(target.parent)
    set_cache(folder, warm=False)
    reclaim_memory(sum(file.stat().st_size for file in files(source)))
    with ExtraMemory() as memory:
        seconds = timed(methods[name])
    return seconds, memory.peak
