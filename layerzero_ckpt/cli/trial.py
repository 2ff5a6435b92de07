"""A real save, background save and load on this machine's device, for `layerzero-ckpt doctor`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.topology import nodes_for_writing
from layerzero_ckpt.errors import CheckpointError
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.pytorch.checkpointer import Checkpointer
from layerzero_ckpt.tensors import devices

_PARAM_SHAPE = (1024, 1024)
_BYTES_PER_PARAM = 12 << 20  # a weight and two moments of 4 MiB each


class TrialResult(NamedTuple):
    """What a trial has measured. The names of the fields are keys in the JSON output."""

    device: str
    ranks: int
    file_systems: int
    bytes: int  # of all ranks
    seconds: dict[str, float]  # by step


def run_trial(folder: str, size: int) -> TrialResult:
    """Save and load random tensors, and delete the files. Under torchrun, every rank must call this.

    Args:
        folder: A folder or URL, in which the trial makes a hidden folder of its own.
        size: About how many bytes each rank saves.

    Raises:
        CheckpointError: A save or a load failed, or something came back different.
    """
    device = _choose_device()
    param_count = max(1, size // _BYTES_PER_PARAM)
    needs_process_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if needs_process_group:
        dist.init_process_group("gloo")
    coordinator = Coordinator()
    parent = locate(folder)
    trial_id = coordinator.run_on_rank_0(lambda: uuid.uuid4().hex)
    root = parent / f".layerzero-doctor.{trial_id}"
    parent_existed = coordinator.run_on_all(parent.stat)
    disks = nodes_for_writing(coordinator, root).of_rank
    is_first_on_disk = disks[coordinator.rank] == coordinator.rank
    try:
        seconds = _Trial(coordinator, device, param_count).run(str(root))
    finally:
        coordinator.run_on_all(lambda: root.remove() if is_first_on_disk else None)
        if not parent_existed:
            parent.remove_if_empty()
        if needs_process_group:
            dist.destroy_process_group()
    total_bytes = param_count * _BYTES_PER_PARAM * coordinator.size
    return TrialResult(device.type, coordinator.size, len(set(disks)), total_bytes, seconds)


def _choose_device() -> torch.device:
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    for kind in ("npu", "cuda"):
        if hasattr(torch, kind) and devices.api(kind).is_available():
            api = devices.api(kind)
            local_rank = int(os.environ.get("LOCAL_RANK", 0))
            device = torch.device(kind, local_rank % api.device_count())
            api.set_device(device)
            return device
    return torch.device("cpu")


class _Trial:
    """A model of which each rank has its own parameters, and an optimizer that has taken one step."""

    def __init__(self, coordinator: Coordinator, device: torch.device, param_count: int) -> None:
        self._coordinator = coordinator
        self._device = device
        params = torch.nn.ParameterList(torch.randn(_PARAM_SHAPE) for _ in range(param_count))
        self._model = torch.nn.ModuleDict({f"rank{coordinator.rank}": params}).to(device)
        self._optimizer = torch.optim.AdamW(self._model.parameters())
        for param in self._model.parameters():
            param.grad = torch.randn_like(param)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._expected = [tensor.to("cpu", copy=True) for tensor in self._tensors()]
        self._seconds: dict[str, float] = {}

    def run(self, root: str) -> dict[str, float]:
        """Return the seconds that each step took."""
        with Checkpointer(root) as checkpointer:
            with self._timed("save"):
                checkpointer.save(1, self._model, self._optimizer)
            next_random = self._spoil_state()
            self._load_and_check(checkpointer, next_random)

            with self._timed("first_pause"):
                pending = checkpointer.save_async(2, self._model, self._optimizer)
            pending.result()
            with self._timed("later_pause"):
                pending = checkpointer.save_async(3, self._model, self._optimizer)
            next_random = self._spoil_state()  # while the save is still running, as training would
            pending.result()
            self._load_and_check(checkpointer, next_random)
        return self._seconds

    def _tensors(self) -> list[torch.Tensor]:
        tensors = []
        for param in self._model.parameters():
            state = self._optimizer.state[param]
            tensors += [param.detach(), state["exp_avg"], state["exp_avg_sq"]]
        return tensors

    def _spoil_state(self) -> torch.Tensor:
        """Overwrite all that was saved, and return the random numbers that should come first after a load."""
        next_random = torch.rand(8, device=self._device)
        for tensor in self._tensors():
            tensor.fill_(float("nan"))
        return next_random

    def _load_and_check(self, checkpointer: Checkpointer, next_random: torch.Tensor) -> None:
        with self._timed("load"):
            checkpointer.load(self._model, self._optimizer)
        self._coordinator.run_on_all(lambda: self._check(next_random))

    def _check(self, next_random: torch.Tensor) -> None:
        device = self._device
        if not all(torch.equal(tensor.cpu(), copy) for tensor, copy in zip(self._tensors(), self._expected)):
            raise CheckpointError(f"Tensors on {device} came back different.", remedy="Do not train with this set-up.")
        if not torch.equal(torch.rand(8, device=device), next_random):
            raise CheckpointError(f"The RNG state of {device} came back different. Resumes would not be exact.")

    @contextmanager
    def _timed(self, step: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[step] = time.perf_counter() - started
