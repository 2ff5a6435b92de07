"""Measure layerzero-ckpt beside its peers: python -m benchmarks [--folder DIR] [--chart FILE]"""

import functools
import logging
import os
import platform
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path
from statistics import median

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check starts the driver, which forked ranks cannot use

import torch

from tests.rigs.ranks import run_ranks

from . import measure, report, scale
from .options import parse_options
from .peers import MemoryCopy, Ours, TunedDcp, Unchecked, Unsearched

GROWTH_CASES = ((100, 1 << 19), (100, 10 << 19), (5000, 1024), (20_000, 1024), (50_000, 1024))  # tensors, their size
GROWTH_STEPS = ("first save", "next save", "torch.save", "cold load", "torch.load", "safetensors")


def on_ranks(world, function, *arguments, **named):
    """Call a function on new processes, and return rank 0's result."""
    return run_ranks(world, functools.partial(function, *arguments, **named), timeout=3600)[0]


def conversions(folder, options):
    on_ranks(1, measure.save_huge, folder, options)
    methods = [("convert", report.OURS), ("convert", "load and concatenate"), ("convert", "raw direct copy")]
    runs = [*measure.turns(methods, options.rounds), ("huge", report.OURS)]
    results = defaultdict(list)
    for case, name in runs:
        seconds, memory = on_ranks(1, measure.conversion, folder, case, name)
        results[case, name].append(seconds)
        results[f"{case} memory", name].append(memory)
    return results


def compare_with_peers(folder, options):
    results = {1: {}, 2: {}}  # by number of ranks, then by case and method: a figure for each round
    for step in (measure.saves, measure.loads, measure.pauses, measure.small_pauses):
        for world, times in results.items():
            times.update(on_ranks(world, step, folder, options))
    for world, times in results.items():
        for kind in measure.turns([Ours, TunedDcp], options.rounds):
            seconds = on_ranks(world, measure.first_pause, folder, options, kind)
            times.setdefault(("first pause", kind.name), []).append(seconds)
    if options.device == "cpu":
        results[1].update(conversions(folder, options))
        print(report.memory(results[1]))
    print(report.comparisons(results), report.sizes(results), sep="\n", flush=True)
    report.chart(results, options.chart)


def pauses_with_overlap(folder, options):
    results = [on_ranks(world, measure.overlap, folder, options) for world in (1, 2)]
    rows = []
    for name in results[0]:
        row = [name]
        for times in results:
            seconds = median(times[name])
            row.append(f"{report.duration(seconds)} ({seconds / median(times[MemoryCopy.name]):.2f}x)")
        rows.append(row)
    print(report.table(["pause and wait at the step, in memory copies", "1 rank", "2 ranks"], rows))


def cost_to_training(folder, options):
    results = {1: {}, 2: {}}
    for case, layers, width in (("lost", options.layers, 1024), ("small lost", 100, 32)):
        for world, times in results.items():
            times.update(on_ranks(world, measure.lost_time, folder, options, case, layers, width))
    print(report.lost_time(results))


def cost_of_replica_check(folder, options):
    large = on_ranks(2, measure.replica_check, folder, options, layers=options.layers, width=1024)
    small = on_ranks(2, measure.replica_check, folder, options, layers=100, width=32)
    rows = []
    for case in ("later save", "later pause", "first pause"):
        row = [case]
        for times in (large, small):
            checked = median(times[case, Ours.name])
            unchecked = median(times[case, Unchecked.name])
            row.append(f"{checked:.2f} / {unchecked:.2f} s ({checked / unchecked:.2f}x)")
        rows.append(row)
    print(report.table(["with / without the check", "large state", "small tensors"], rows))


def cost_of_search_for_nan(folder, options):
    row = ["a later save"]
    for layers, width in ((options.layers, 1024), (100, 32)):
        times = on_ranks(1, measure.search_for_nan, folder, options, layers=layers, width=width)
        searched = median(times[Ours.name])
        unsearched = median(times[Unsearched.name])
        row.append(f"{searched:.3f} / {unsearched:.3f} s ({searched / unsearched:.2f}x)")
    print(report.table(["with / without the search", "large state", "small tensors"], [row]))


def growth_with_tensors(folder, options):
    rows = []
    for tensors, elements in GROWTH_CASES:
        runs = [on_ranks(1, scale.growth, folder, tensors, elements) for _ in range(min(options.rounds, 3))]
        size = tensors * elements * torch.float32.itemsize
        row = [tensors, f"{size / 1e6:.0f} MB"]
        for step in GROWTH_STEPS:
            seconds = median(run[step] for run in runs)
            row.append(f"{seconds:.2f} s")
        memory = median(run["save memory"] for run in runs)
        rows.append([*row, f"{memory / 2**20:.0f} MiB"])
    print(report.table(["tensors", "bytes", *GROWTH_STEPS, "extra memory of the saves"], rows))


def growth_with_ranks(folder):
    rows = []
    for name, flat in (("flat parameters", True), ("FSDP2", False)):
        run = on_ranks(1, scale.thousand_ranks, folder, flat=flat)
        times = [f"{run['check and manifest']:.2f} s", f"{run['plan']:.2f} s"]
        manifest_size = f"{run['manifest bytes'] / 1024:.0f} KiB"
        rows.append([name, *times, manifest_size, run["files"], f"{run['largest assignment']} B"])
    header = ["1,024 ranks, 70B", "check and manifest", "one rank's plan", "manifest"]
    print(report.table([*header, "files it opens", "sent to each rank"], rows))


def main():
    options = parse_options()
    warnings.simplefilter("ignore")
    logging.getLogger("layerzero_ckpt").setLevel(logging.ERROR)
    print(f"{os.cpu_count()} cores ({platform.machine()}), torch {torch.__version__}, medians\n")
    started = time.monotonic()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        if options.only in (None, "peers"):
            compare_with_peers(Path(scratch, "peers"), options)
        if options.only in (None, "overlap"):
            pauses_with_overlap(Path(scratch, "overlap"), options)
        if options.only in (None, "scale"):
            growth_with_tensors(Path(scratch, "scale"), options)
            growth_with_ranks(Path(scratch, "scale"))
        if options.only == "training":
            cost_to_training(Path(scratch, "training"), options)
        if options.only == "replicas":
            cost_of_replica_check(Path(scratch, "replicas"), options)
        if options.only == "nan":
            cost_of_search_for_nan(Path(scratch, "nan"), options)
    print(f"The benchmark took {(time.monotonic() - started) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
