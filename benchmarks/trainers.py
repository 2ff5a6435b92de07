"""Export the checkpoints of DeepSpeed and verl, beside their own converters: scripts/benchmark-trainers"""

import argparse
import functools
import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from safetensors import safe_open

from tests.rigs import trainer_jobs
from tests.rigs.trainers import TrainersServer, tiny_qwen, verl_manager

from .experts import RAW, measure, ours, raw_copy, size_of
from .report import OURS, table

RANKS = 2
# Qwen2.5-3B with fewer layers and words: 2.1 GB in fp32 at six layers.
SIZES = {"vocab_size": 16384, "hidden_size": 2048, "intermediate_size": 11008, "num_attention_heads": 16}


def save_with_deepspeed(folder, layers):
    """Save under ZeRO-3 before the first step, so without the moments, which no converter reads."""
    import deepspeed

    model = tiny_qwen(**SIZES, num_hidden_layers=layers)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.save_checkpoint(folder)
    if dist.get_rank() == 0:
        model.config.save_pretrained(folder)


def save_with_verl(folder, layers):
    model = trainer_jobs.wrapped_as_by_verl(tiny_qwen(**SIZES, num_hidden_layers=layers), "fsdp2", lora=False)
    verl_manager(model, save_contents=["model"], load_contents=["model"]).save_checkpoint(str(folder))


def zero_to_fp32(source, output):
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert

    return measure(source, output, functools.partial(convert, str(source), str(output), safe_serialization=True))


def verl_merger(source, output):
    return measure(source, output, functools.partial(trainer_jobs.verl_merger, source, output))


def require_same_weights(first, second):
    with safe_open(first / "model.safetensors", "pt") as one, safe_open(second / "model.safetensors", "pt") as other:
        names = one.keys()
        assert names == other.keys()
        for name in names:
            assert torch.equal(one.get_tensor(name), other.get_tensor(name)), name


def compare(server, source, their_name, theirs, our_flags, rounds):
    """Return the table's rows. Each run has a new process, and the methods take turns."""
    methods = {OURS: functools.partial(ours, flags=our_flags), their_name: theirs, RAW: raw_copy}
    outputs = {name: source.with_name(f"output{number}") for number, name in enumerate(methods)}
    figures = defaultdict(list)
    for _ in range(rounds):
        for name, method in methods.items():
            os.sync()
            figures[name] += server.call(1, method, source, outputs[name], timeout=1200)[0]
        require_same_weights(outputs[OURS], outputs[their_name])
        for output in outputs.values():
            shutil.rmtree(output)
    our_seconds = median(seconds for seconds, _ in figures[OURS])
    rows = []
    for name, runs in figures.items():
        seconds, peaks = zip(*runs)
        time = f"{median(seconds):.1f} s ({median(seconds) / our_seconds:.2f}x)"
        rows.append([name, time, f"{min(seconds):.1f} to {max(seconds):.1f} s", f"{median(peaks) >> 20:,} MiB"])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100, 2), metavar="ODD")
    parser.add_argument("--layers", type=int, default=6, help="308 MB each")
    options = parser.parse_args()
    cases = [
        ("DeepSpeed", save_with_deepspeed, "zero_to_fp32.py", zero_to_fp32, "--to hf"),
        ("verl", save_with_verl, "verl.model_merger", verl_merger, "--to hf --dtype bf16"),
    ]
    server = TrainersServer()
    try:
        for program, save, *contest in cases:
            with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
                source = Path(scratch, "source")
                server.call(RANKS, save, source, options.layers, timeout=1200)
                title = f"{program}, {size_of(source) / 1e9:.2f} GB"
                rows = compare(server, source, *contest, options.rounds)
                print(table([title, "median", "range", "peak memory above the imports"], rows), flush=True)
    finally:
        server.close()


if __name__ == "__main__":
    from benchmarks import trainers  # the server's processes find the functions by this name

    trainers.main()
