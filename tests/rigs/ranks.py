"""Run a function on forked gloo ranks that talk over loopback."""

from __future__ import annotations

import contextlib
import datetime
import faulthandler
import gc
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

# After one rank fails, the others get this long to report their own error.
_GRACE_SECONDS = 2.0
BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


class RanksFailed(Exception):
    """A rank raised, died or ran out of time. `errors` maps each such rank to its traceback, earliest first."""

    def __init__(self, errors: dict[int, str], log: str = "", world: int | None = None) -> None:
        super().__init__(errors, log, world)
        self.errors, self.log, self.world = errors, log, world

    def __str__(self) -> str:
        return "\n".join(f"--- rank {rank} ---\n{text}" for rank, text in self.errors.items())


def run_ranks(world: int, function: Callable[[], Any], timeout: float = 120, device: str = "cpu") -> list[Any]:
    """Call `function()` on each of `world` ranks, with the default process group made; return the results by rank.

    The ranks are forks, so `function` may be a closure. Its result must be picklable. With a `device`, the group
    is NCCL's or HCCL's, and this process must not have used that device.
    """
    with tempfile.TemporaryDirectory(prefix="ranks-") as name:
        folder = Path(name)
        sys.stdout.flush()
        sys.stderr.flush()
        running: dict[int, int] = {}
        try:
            for rank in range(world):
                if pid := os.fork():
                    running[pid] = rank
                else:
                    _be_rank(rank, world, function, folder, timeout, device)
            errors = _wait(running, folder, timeout)
        finally:
            for pid in running:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        if errors:
            raise RanksFailed(errors, world=world)
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(world)]


def _wait(running: dict[int, int], folder: Path, timeout: float) -> dict[int, str]:
    deadline = time.monotonic() + timeout
    errors: dict[int, str] = {}
    while running and time.monotonic() < deadline:
        time.sleep(0.01)
        for pid in list(running):
            done, status = os.waitpid(pid, os.WNOHANG)
            if not done:
                continue
            rank = running.pop(pid)
            if (folder / f"error{rank}").exists():
                errors[rank] = (folder / f"error{rank}").read_text()
            elif os.WIFSIGNALED(status):
                errors[rank] = f"killed by {signal.Signals(os.WTERMSIG(status)).name}"
            elif not (folder / f"result{rank}").exists():
                errors[rank] = f"exited with status {os.WEXITSTATUS(status)} and no result"
            if errors:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    if running and not errors:
        for pid in running:
            os.kill(pid, signal.SIGUSR2)
        time.sleep(0.5)
        for rank in running.values():
            errors[rank] = f"still running after {timeout} s\n" + (folder / f"stack{rank}").read_text()
    return errors


def _take_device(api: Any, rank: int, world: int) -> None:
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    if world > api.device_count():  # NCCL lets ranks share a GPU if each has a host name of its own
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    api.set_device(rank % api.device_count())


def _be_rank(rank: int, world: int, function: Callable[[], Any], folder: Path, timeout: float, device: str) -> NoReturn:
    status = 1
    try:
        faulthandler.register(signal.SIGUSR2, os.open(folder / f"stack{rank}", os.O_WRONLY | os.O_CREAT))
        gc.freeze()  # or the first collection copies the parent's whole heap
        torch.set_num_threads(1)  # the parent's OpenMP threads do not survive the fork
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo")
        store = dist.FileStore(str(folder / "store"), world)
        patience = datetime.timedelta(seconds=timeout + 10)
        if device != "cpu":
            _take_device(getattr(torch, device), rank, world)
        dist.init_process_group(BACKENDS[device], store=store, rank=rank, world_size=world, timeout=patience)
        (folder / f"result{rank}").write_bytes(pickle.dumps(function()))
        # Leaving early would close sockets that a slower rank still reads from.
        while not all((folder / f"result{other}").exists() for other in range(world)):
            time.sleep(0.005)
        status = 0
    except BaseException:
        (folder / f"error{rank}").write_text(traceback.format_exc())
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
