"""Count the file operations and sockets of a job: python -m benchmarks.many_ranks [--ranks 256 4096]

Each rank is a thread that runs the real set-up, save and load on a tiny model, over real sockets and files.
"""

import argparse
import ctypes
import gc
import json
import logging
import os
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import active_children, get_context

import torch

from layerzero_ckpt import Checkpointer, KeepLast
from layerzero_ckpt.cluster.coordinator import Membership
from layerzero_ckpt.engine.load import opening

_RANKS_PER_PROCESS = 2048  # each takes four file descriptors
_FILE_EVENTS = {"open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}
_PR_SET_THP_DISABLE = 41
_fork = get_context("fork")


class SmallStore(dict):
    """No more than torch_npu's store can do. The other processes inherit it once rank 0 has written to it."""

    def __init__(self):
        self.is_filled = threading.Event()

    def set(self, key, value):
        self[key] = value.encode()

    def add(self, key, amount):
        self[key] = self.get(key, 0) + amount
        if amount:
            self.is_filled.set()
        return self[key]


class Counts(threading.local):
    """Of this process, by what each thread is doing. Threads that are no ranks are those of pruning."""

    phase = "save"
    totals = Counter()  # noqa: RUF012
    lock = threading.RLock()

    def add(self, what, amount=1):
        with self.lock:
            self.totals[f"{self.phase}: {what}"] += amount

    def install(self):
        def on_event(event, arguments):
            if event in _FILE_EVENTS:
                self.add("file operations")
            elif event == "socket.connect":
                self.add("connections")

        def counted(real):
            return lambda *arguments, **options: self.add("file operations") or real(*arguments, **options)

        def listdir(path, real=os.listdir):
            names = real(path)
            self.add("names listed", len(names))
            return names

        sys.addaudithook(on_event)
        os.stat = counted(os.stat)
        os.lstat = counted(os.lstat)
        os.listdir = listdir


def _be_rank(root, rank, size, store, counts):
    model = torch.nn.ParameterList([torch.arange(4.0)])
    counts.phase = "set-up"
    with Checkpointer(root, keep=KeepLast(1), group=Membership(rank, size, store)) as checkpointer:
        counts.phase = "save"
        checkpointer.save(1, model, state={"rank": rank})
        model[0].data.zero_()
        counts.phase = "load"
        assert checkpointer.load(model).state == {"rank": rank}
        assert model[0].tolist() == [0, 1, 2, 3]


def _run_job(root, size, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    sys.setswitchinterval(10)  # or thousands of threads would wake all the time, to ask for the GIL
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)  # or each rank's write buffer would take 2 MiB
    logging.getLogger("layerzero_ckpt").setLevel(logging.ERROR)  # ranks that share a core wait long for each other
    with Checkpointer(f"{root}.warm-up") as checkpointer:  # imports are not to be counted
        checkpointer.save(1, torch.nn.Linear(1, 1))
        checkpointer.load(torch.nn.Linear(1, 1))
    gc.disable()  # a collection would walk the objects of all ranks
    opening.open_native = _one_at_a_time(opening.open_native)
    store = SmallStore()
    counts = Counts()
    counts.install()

    def run_others(ranks):
        torch.set_num_threads(1)  # torch makes its pool anew after a fork, and fails if several threads do so at once
        Counts.lock = threading.RLock()
        Counts.totals.clear()
        with ThreadPoolExecutor(len(ranks)) as pool:
            list(pool.map(lambda rank: _be_rank(root, rank, size, store, counts), ranks))
        results.put(dict(counts.totals))
        os._exit(0)  # the parent's pool of threads is not this process's to wait for

    with ThreadPoolExecutor(1) as pool:
        rank_0 = pool.submit(_be_rank, root, 0, size, store, counts)
        store.is_filled.wait()
        for ranks in _shares(size):
            _fork.Process(target=run_others, args=(ranks,), daemon=True).start()
        rank_0.result()
    results.put(dict(counts.totals))
    for process in active_children():
        process.join()


def _one_at_a_time(function):
    """Thousands of manifests would not fit into memory while all are being parsed."""
    lock = threading.Lock()

    def call(*arguments):
        with lock:
            return function(*arguments)

    return call


def _shares(size):
    return [range(first, min(first + _RANKS_PER_PROCESS, size)) for first in range(1, size, _RANKS_PER_PROCESS)]


def count(size, timeout=3600):
    """The counts of a job of this many ranks, by phase and kind."""
    results = _fork.SimpleQueue()
    with tempfile.TemporaryDirectory() as scratch:
        job = _fork.Process(target=_run_job, args=(f"{scratch}/run", size, results))
        job.start()
        job.join(timeout)
        job.kill()
    assert job.exitcode == 0, "the job has failed, or run out of time"
    totals = Counter()
    for _ in range(1 + len(_shares(size))):
        assert not results.empty(), "some ranks have failed"
        totals.update(results.get())
    return dict(sorted(totals.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[256, 4096])
    for ranks in parser.parse_args().ranks:
        print(json.dumps({"ranks": ranks, **count(ranks)}, indent=2), flush=True)
