"""A real save, background save and load on this machine's device, for `layerzero-ckpt doctor`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..errors import CheckpointError
from ..storage.locations import locate
from . import devices
from .checkpointer import Checkpointer
from .disks import find_disks
from .team import Team


def _choose_device() -> torch.device:
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    for kind in ("npu", "cuda"):
        if hasattr(torch, kind) and devices.api(kind).is_available():
            device = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)) % devices.api(kind).device_count())
            devices.api(kind).set_device(device)
            return device
    return torch.device("cpu")


def run_trial(folder: str, size: int) -> dict[str, Any]:
    device, own_group = _choose_device(), int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if own_group:
        dist.init_process_group("gloo")
    team, home = Team(), locate(folder)
    root = home / f".layerzero-doctor.{team.first(lambda: uuid.uuid4().hex)}"
    existed = team.each(home.stat)
    disks = find_disks(team, root)
    try:
        seconds, total = _measure(team, str(root), device, size)
    finally:
        team.each(lambda: root.remove() if disks[team.rank] == team.rank else None)
        if not existed:
            home.remove_if_empty()
        if own_group:
            dist.destroy_process_group()
    return {
        "device": device.type,
        "ranks": team.size,
        "file_systems": len(set(disks)),
        "bytes": total,
        "seconds": seconds,
    }


def _measure(team: Team, root: str, device: torch.device, size: int) -> tuple[dict[str, float], int]:
    count = max(1, size // (12 << 20))  # a weight and two moments of 4 MiB each
    model = torch.nn.ModuleDict(
        {f"rank{team.rank}": torch.nn.ParameterList(torch.randn(1024, 1024) for _ in range(count))}
    )
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    optimizer.zero_grad()
    seconds = {}

    def tensors() -> list[torch.Tensor]:
        return [
            t.detach() for p in model.parameters() for t in (p, *map(optimizer.state[p].get, ("exp_avg", "exp_avg_sq")))
        ]

    def timed(step: str, work: Callable[[], Any]) -> Any:
        started, result = time.perf_counter(), work()
        seconds[step] = time.perf_counter() - started
        return result

    def load_and_check() -> None:
        draw = torch.rand(8, device=device)
        for tensor in tensors():
            tensor.fill_(float("nan"))
        if pending:
            pending.result()
        timed("load", lambda: saver.load(model, optimizer))

        def check() -> None:
            if not all(torch.equal(tensor.cpu(), copy) for tensor, copy in zip(tensors(), expected)):
                raise CheckpointError(f"Tensors on {device} came back different. Do not train with this set-up.")
            if not torch.equal(torch.rand(8, device=device), draw):
                raise CheckpointError(f"The RNG state of {device} came back different. Resumes would not be exact.")

        team.each(check)

    expected, pending = [tensor.to("cpu", copy=True) for tensor in tensors()], None
    with Checkpointer(root) as saver:
        timed("save", lambda: saver.save(1, model, optimizer))
        load_and_check()
        timed("first_pause", lambda: saver.save_async(2, model, optimizer)).result()
        pending = timed("later_pause", lambda: saver.save_async(3, model, optimizer))
        load_and_check()
    return seconds, count * (12 << 20) * team.size
