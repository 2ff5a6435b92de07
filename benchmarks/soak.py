"""Kill a rank at a random moment, again and again: python -m benchmarks.soak [--kills 500] [--folder DIR]

Two ranks save without pause: plain and background saves, repeats of an iteration, and pruning. Each life begins by
loading what the last one left. Every byte must be that of one save, and that save no older than the last one that
returned to its caller.
"""

import argparse
import functools
import itertools
import json
import logging
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

from layerzero_ckpt import Checkpointer, KeepLast
from tests.rigs.ranks import RanksFailed, run_ranks


def content(serial):
    """This rank's model in the save with this serial number."""
    generator = torch.Generator().manual_seed(2 * serial + dist.get_rank())
    tensors = (torch.rand(size, generator=generator) for size in (1_500_000, 70_000, 3))
    return torch.nn.ModuleDict({f"rank{dist.get_rank()}": torch.nn.ParameterList(tensors)})


def note(file, line):
    with open(file, "a") as stream:
        stream.write(f"{line}\n")


def kill_me_in(seconds):
    victim = os.getpid()
    if os.fork() == 0:
        time.sleep(seconds)
        if os.getppid() == victim:
            os.kill(victim, signal.SIGKILL)
        os._exit(0)


def check_resume(saver, folder, acknowledged):
    model = content(0)
    restored = saver.load(model)
    serial = restored.state["serial"] if restored else 0
    assert serial >= acknowledged, f"save {acknowledged} was acknowledged, but {serial} came back"
    assert all(map(torch.equal, model.parameters(), content(serial).parameters())), f"save {serial} came back wrong"
    if dist.get_rank() == 0:
        note(folder / "resumed", "the last acknowledged save" if serial == acknowledged else "a later save")
    return restored.iteration if restored else 0


def life(folder, number, seed, acknowledged, *, mortal):
    """Resume, and then if `mortal` save until one of the ranks is killed."""
    rng = random.Random(f"{seed} {number}")
    with Checkpointer(folder / "run", keep=[KeepLast(2)]) as saver:
        iteration = check_resume(saver, folder, acknowledged)
        dist.barrier()
        if not mortal:
            return
        victim = rng.randrange(2)
        delay = rng.uniform(0, 0.3)
        if dist.get_rank() == victim:
            kill_me_in(delay)
        for serial in itertools.count(1000 * number + 1):
            if rng.random() < 0.7:  # otherwise the same iteration is saved again
                iteration += 1
            if rng.random() < 0.5:
                saver.save(iteration, content(serial), state={"serial": serial})
            else:
                saver.save_async(iteration, content(serial), state={"serial": serial}).result()
            note(folder / "acknowledged", serial)


def soak(folder, kills, seed):
    logging.getLogger("layerzero_ckpt").setLevel(logging.ERROR)  # every life warns of the last one's leftovers
    (folder / "acknowledged").write_text("")
    killed = 0
    try:
        for number in range(kills + 1):
            serials = set(map(int, (folder / "acknowledged").read_text().split()))
            next_life = functools.partial(life, folder, number, seed, max(serials, default=0), mortal=number < kills)
            try:
                run_ranks(2, next_life, timeout=60)
            except RanksFailed as failure:
                if not all("SIGKILL" in text or "lost contact" in text for text in failure.errors.values()):
                    raise
                if any("SIGKILL" in text for text in failure.errors.values()):
                    killed += 1
    finally:
        logging.getLogger("layerzero_ckpt").setLevel(logging.NOTSET)
    resumed = Counter((folder / "resumed").read_text().splitlines())
    return {"kills": killed, "acknowledged saves": len(serials), "resumed from": dict(resumed)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="on the file system to test; default: the temporary folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        print(json.dumps(soak(Path(scratch), arguments.kills, arguments.seed)))
    print("No acknowledged checkpoint was lost, and no wrong byte was loaded.")
