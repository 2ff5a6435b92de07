"""Measure layerzero-ckpt beside its peers: python -m benchmarks [--folder DIR] [--chart FILE]"""

import argparse
import functools
import logging
import os
import platform
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check starts the driver, which forked ranks cannot use

import torch

from tests.rigs.ranks import run_ranks

from . import measure, report, scale
from .peers import Ours, TunedDcp

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
parser.add_argument("--chart", default="benchmark.png")
parser.add_argument("--rounds", type=int, default=5, help="tripled for saves, loads, pauses and conversions")
parser.add_argument("--layers", type=int, default=8, help="about 190 MB each")
parser.add_argument("--steps", type=int, default=15, help="of training, timed before and after each save")
parser.add_argument("--device", default="cpu", help="cpu, cuda or npu; two ranks share a single device")
parser.add_argument("--only", choices=["peers", "scale"])
options = parser.parse_args()
if options.device != "cpu":  # conversion and the tables on scale use no device
    options.only = options.only or "peers"
warnings.simplefilter("ignore")
logging.getLogger("layerzero_ckpt").setLevel(logging.ERROR)


def on(world, function, *arguments, **named):
    return run_ranks(world, functools.partial(function, *arguments, **named), timeout=3600)[0]


def conversions(folder):
    on(1, measure.save_huge, folder, options)
    methods, found = [("convert", report.OURS), ("convert", "load and concatenate")], defaultdict(list)
    for case, name in (*measure.turns(methods, measure.MORE_ROUNDS * options.rounds), ("huge", report.OURS)):
        seconds, memory = on(1, measure.conversion, folder, case, name)
        found[case, name].append(seconds)
        found[f"{case} memory", name].append(memory)
    return found


def peers(folder):
    results = {1: {}, 2: {}}
    for step in (measure.saves, measure.loads, measure.pauses, measure.small_tensors):
        for world, times in results.items():
            times.update(on(world, step, folder, options))
    for world, times in results.items():
        for kind in measure.turns([Ours, TunedDcp], options.rounds):
            times.setdefault(("first pause", kind.name), []).append(
                on(world, measure.first_pause, folder, options, kind)
            )
    if options.device == "cpu":
        results[1].update(conversions(folder))
        print(report.memory(results[1]))
    print(report.targets(results), report.lost_time(results), sep="\n", flush=True)
    report.chart(results, options.chart)


def growth(folder):
    rows, times = [], ("first save", "next save", "cold load")
    for tensors, elements in ((100, 1 << 19), (100, 10 << 19), (5000, 1024), (50_000, 1024)):
        runs = [on(1, scale.growth, folder, tensors, elements) for _ in range(min(options.rounds, 3))]
        *seconds, memory = (report.median(run[key] for run in runs) for key in (*times, "save memory"))
        size = f"{tensors * elements * 4 / 1e6:.0f} MB"
        rows.append([tensors, size, *(f"{each:.2f} s" for each in seconds), f"{memory / 2**20:.0f} MiB"])
    print(report.table(["tensors", "bytes", *times, "extra memory of the saves"], rows))
    rows = []
    for name, flat in (("flat parameters", True), ("FSDP2", False)):
        run = on(1, scale.thousand_ranks, folder, flat=flat)
        seconds = (f"{run[key]:.2f} s" for key in ("check and manifest", "plan"))
        rows.append(
            [name, *seconds, f"{run['manifest bytes'] / 1024:.0f} KiB", run["files"], f"{run['largest answer']} B"]
        )
    header = ["1,024 ranks, 70B", "check and manifest (target 5 s)", "one rank's plan (target 2 s)", "manifest"]
    print(report.table([*header, "files it opens", "sent to each rank"], rows))


print(f"{os.cpu_count()} cores ({platform.machine()}), torch {torch.__version__}, medians\n")
with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
    for name, section in (("peers", peers), ("scale", growth)):
        if options.only in (None, name):
            section(Path(scratch) / name)
