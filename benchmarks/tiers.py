"""The local tier beside a slow root: a restart after a lost node, and the training time kept under failures.

    python -m benchmarks.tiers

Two ranks play two nodes, each with a folder for its disk. All reads and writes of the root share one budget of bytes
for each second.
"""

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import os
import shutil
import signal
import statistics
import tempfile
import time
from pathlib import Path

import torch.distributed as dist
from zlib_ng.zlib_ng import crc32

from layerzero_ckpt import Checkpointer, KeepLast
from layerzero_ckpt.io import local
from layerzero_ckpt.tensors.memory import as_bytes
from optim_state import torch_private
from tests.rigs.ranks import RanksFailed, run_ranks

from .workload import ExtraMemory, Job, reclaim_memory, set_cache, timed

NODES = 2
SECONDS_FOR_A_RUN = 300


@contextlib.contextmanager
def slow_root(root, bytes_per_second):
    """Within the block, and in its forks, the bytes under `root` queue for one link."""
    free_at = multiprocessing.get_context("fork").Value("d", 0.0, lock=False)
    lock = multiprocessing.get_context("fork").Lock()
    real_read, real_put = local.LocalPath.read, local._LocalFile.put

    def wait_for_link(path, size):
        if path.path.startswith(f"{root}/"):
            with lock:
                free_at.value = done_at = max(free_at.value, time.monotonic()) + size / bytes_per_second
            time.sleep(max(done_at - time.monotonic(), 0))

    def read(path, offset, size, scratch=None):
        wait_for_link(path, size)
        return real_read(path, offset, size, scratch)

    def put(file, number, buffer, size):
        wait_for_link(file._path, size)
        real_put(file, number, buffer, size)

    local.LocalPath.read, local._LocalFile.put = read, put
    try:
        yield
    finally:
        local.LocalPath.read, local._LocalFile.put = real_read, real_put


def tensors_of(job):
    """Looked up anew, since a load may give the optimizer other tensors."""
    state = [value for param in job.model.parameters() for value in job.optimizer.state[param].values()]
    return [torch_private.local_tensor(tensor.detach()) for tensor in (*job.model.parameters(), *state)]


def checksum(job):
    return [crc32(as_bytes(tensor.flatten())) for tensor in tensors_of(job)]


def restarts(folder, options):
    """On each rank: the seconds from making a `Checkpointer` to the end of its load, from cold disks."""
    job = Job(options.restart_layers)
    own_disk = folder / f"node{dist.get_rank()}"
    with Checkpointer(folder / "root", local=own_disk) as checkpointer:
        checkpointer.save(1, job.model, job.optimizer)
    saved = checksum(job)
    ways = {
        "the root": None,
        "the local tier, first node empty": folder / "new" if dist.get_rank() == 0 else own_disk,
        "the local tier, no node lost": own_disk,
    }

    def restart(disk):
        with Checkpointer(folder / "root", local=disk) as checkpointer:
            checkpointer.load(job.model, job.optimizer)

    seconds = {way: [] for way in ways}
    memory = {way: [] for way in ways}
    for _, way in itertools.product(range(options.rounds), ways):
        for tensor in tensors_of(job):
            tensor.zero_()
        set_cache(folder, warm=False)
        reclaim_memory(job.nbytes)
        with ExtraMemory() as extra:
            seconds[way].append(timed(lambda: restart(ways[way])))  # noqa: B023
        memory[way].append(extra.peak)
        assert checksum(job) == saved
    return job.nbytes, seconds, memory


def train(folder, options, disks, root_every, local_every):
    """On each rank: resume, and train until the end or the next failure. A step waits, as for an accelerator."""
    job = Job(options.training_layers)
    counter = tensors_of(job)[0].view(-1)[:1].zero_()
    disk = folder / disks[dist.get_rank()] if local_every else None
    with Checkpointer(folder / "root", keep=KeepLast(1), local=disk) as checkpointer:
        restored = checkpointer.load(job.model, job.optimizer)
        start = restored.iteration if restored else 0
        for step in range(start + 1, options.steps + 1):
            assert counter.item() == step - 1
            time.sleep(options.step_seconds)
            counter += 1
            dist.barrier()
            if step == options.steps:
                break
            if step - start == options.fail_every:
                os.kill(os.getpid(), signal.SIGKILL)
            if step % root_every == 0:
                checkpointer.save_async(step, job.model, job.optimizer)
            elif local_every and step % local_every == 0:
                checkpointer.save_async(step, job.model, job.optimizer, tier="local")
        return time.monotonic(), job.nbytes


def share_kept(folder, options, root_every, local_every):
    """The steps' own time over the time of the whole run, its failures, and the bytes of its state."""
    disks = [f"node{number}" for number in range(NODES)]
    started = time.monotonic()
    for failures in range(options.steps):
        try:
            with slow_root(folder / "root", options.root_rate):  # anew, since a killed rank may hold its lock
                ranks = run_ranks(
                    NODES, lambda: train(folder, options, disks, root_every, local_every), SECONDS_FOR_A_RUN
                )
        except RanksFailed as failure:
            if "killed by SIGKILL" not in failure.errors.values():
                raise
            shutil.rmtree(folder / disks[failures % NODES], ignore_errors=True)
        else:
            ended, sizes = zip(*ranks)
            return options.steps * options.step_seconds / (max(ended) - started), failures, sum(sizes)
    raise RuntimeError("The run makes no progress between its failures.")


def report_restarts(folder, options):
    with slow_root(folder / "root", options.root_rate):
        ranks = run_ranks(NODES, lambda: restarts(folder, options), SECONDS_FOR_A_RUN)
    _, seconds, _ = ranks[0]
    print(f"\n{sum(rank[0] for rank in ranks) / 1e6:.0f} MB, medians of {options.rounds}\n")
    print("| Restart from | Seconds | Range | Speed over the root's | Extra memory of a rank |\n|---|---|---|---|---|")
    from_root = statistics.median(seconds["the root"])
    for way, times in seconds.items():
        median = statistics.median(times)
        memory = max(max(rank[2][way]) for rank in ranks) / 2**20
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"| {way} | {median:.2f} | {spread} | {from_root / median:.1f}x | {memory:.0f} MiB |", flush=True)


def report_training(folder, options):
    print(f"\n{options.steps} steps of {options.step_seconds} s, and a node lost after every {options.fail_every}\n")
    print("| Saves | State | Failures | Training time kept |\n|---|---|---|---|")
    for root_every, local_every in ((10, None), (20, None), (60, 3)):
        run_folder = folder / f"every{root_every}"
        share, failures, size = share_kept(run_folder, options, root_every, local_every)
        shutil.rmtree(run_folder)
        saves = f"root every {root_every} steps" + (f", local tier every {local_every}" if local_every else "")
        print(f"| {saves} | {size / 1e6:.0f} MB | {failures} | {share:.0%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--root-rate", type=float, default=100e6, help="the root's bytes for each second")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--restart-layers", type=int, default=3, help="188 MB each")
    parser.add_argument("--training-layers", type=int, default=1)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--step-seconds", type=float, default=0.2)
    parser.add_argument("--fail-every", type=int, default=47, help="steps")
    options = parser.parse_args()
    logging.getLogger("layerzero_ckpt").setLevel(logging.ERROR)  # each failure leaves an unfinished save to warn of
    for report in (report_restarts, report_training):
        with tempfile.TemporaryDirectory(prefix="tiers-", dir=options.folder) as folder:
            report(Path(folder).resolve(), options)


if __name__ == "__main__":
    main()
