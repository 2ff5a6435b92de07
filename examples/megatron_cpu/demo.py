"""Train, save, stop, resume, compare with an unbroken run, and convert. scripts/demo runs this."""

import collections
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).with_name("pretrain_gpt.py")
TORCHRUN = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
MICROBATCHES = 2  # of one rank in one step


def run_module(*words):
    command = [sys.executable, "-m", *map(str, words)]
    done = subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}\nThis command failed: {' '.join(command)}")
    return done.stdout


def train(title, *flags):
    """Run the job with these flags. Return, for each step that ran, the losses of both ranks."""
    flags = ["--fsdp", "1", *map(str, flags)]
    print(f"\n{title}\n$ torchrun --nproc-per-node 2 -m patches {SCRIPT.name} {' '.join(flags)}", flush=True)
    log = run_module(*TORCHRUN.split(), "--local-addr", "127.0.0.1", "-m", "patches", SCRIPT, *flags)
    for line in dict.fromkeys(re.findall(r"(?:\[layerzero-ckpt\] |:layerzero_ckpt:)(.*)", log)):
        print(f"  {line}")
    by_step = collections.defaultdict(list)
    for rank in (0, 1):
        for number, loss in enumerate(re.findall(rf"rank {rank} exact loss (\S+)", log)):
            by_step[number // MICROBATCHES].append(float(loss))
    return list(by_step.values())


def main(folder):
    root = folder / "ckpt"
    full = folder / "full.safetensors"
    saving = ("--save", root, "--load", root, "--save-interval", 3)
    unbroken = train("1. Six steps without a break: dropout on, the model sharded over two ranks")
    before = train("2. The same job, stopped after step 3", *saving, "--exit-interval", 3)
    after = train("3. Started again", *saving)

    print(f"\n{'step':<6}{'unbroken':<22}stopped and resumed")
    for step, (expected, resumed) in enumerate(zip(unbroken, before + after), 1):
        print(f"{step:<6}{statistics.fmean(expected)!r:<22}{statistics.fmean(resumed)!r}")
    if len(before) != 3 or len(after) != 3 or before + after != unbroken:
        sys.exit("The resumed run differs from the unbroken one.")
    print("The losses are equal, bit for bit.")

    print(f"\n4. One full checkpoint from the shards\n$ layerzero-ckpt convert {root} {full}", flush=True)
    print(run_module("layerzero_ckpt", "convert", root, full), end="")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="demo-") as name:
        main(Path(name))
