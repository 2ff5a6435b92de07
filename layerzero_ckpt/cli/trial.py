"""Real saves of each kind, and their loads, on this machine's device, for `layerzero-ckpt doctor`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from layerzero_ckpt.cli.hardware import cores_of_this_thread, examine_rank
from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.topology import nodes_for_writing
from layerzero_ckpt.errors import CheckpointError
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.io.mounts import file_system_type
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.pytorch.checkpointer import Checkpointer
from layerzero_ckpt.run.local_tier import locate_local
from layerzero_ckpt.tensors import devices

_PARAM_SHAPE = (1024, 1024)
_BYTES_PER_PARAM = 12 << 20  # a weight and two moments of 4 MiB each


@dataclass
class TrialResult:
    """What a trial has measured so far. The names of the fields are keys in the JSON output."""

    device: str | None = None
    ranks: int = 0
    hardware: list[dict[str, Any]] = field(default_factory=list)  # a `RankHardware` for each rank
    file_systems: int = 0
    file_system_type: str | None = None
    conditions: dict[str, bool] | None = None  # on S3: which the store honours
    bytes: int = 0  # of all ranks
    seconds: dict[str, float] = field(default_factory=dict)  # by step


def run_trial(folder: str, local: str, size: int, result: TrialResult) -> None:
    """Save and load random tensors, and delete the files. Under torchrun, every rank must call this.

    Args:
        folder: A folder or URL, in which the trial makes a hidden folder of its own.
        local: A folder on each node's own disk, in which it does the same to try replicas.
        size: About how many bytes each rank saves.
        result: Is filled in step by step, so that it tells how far a failed trial has come.

    Raises:
        CheckpointError: A save or a load failed, or something came back different.
    """
    device = _choose_device()
    result.device = device.type
    cores_at_start = cores_of_this_thread()
    with ExitStack() as cleanup:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group("gloo")
            cleanup.callback(dist.destroy_process_group)
        coordinator = Coordinator()
        trial = _Trial(coordinator, device, max(1, size // _BYTES_PER_PARAM), result.seconds)
        result.ranks = coordinator.size
        result.bytes = trial.size * coordinator.size
        result.hardware = coordinator.all_reduce(lambda: examine_rank(device, size, cores_at_start)._asdict(), list)
        name = f".layerzero-doctor.{coordinator.run_on_rank_0(lambda: uuid.uuid4().hex)}"
        root = cleanup.enter_context(_scratch_folder(coordinator, locate(folder) / name, result))
        result.file_system_type = file_system_type(root)
        result.conditions = coordinator.run_on_rank_0((root / "conditions").try_conditions)
        trial.save_and_load(root / "plain")
        if coordinator.size > 1:
            own_disk = locate_local(local) / f"{name}.{coordinator.rank}"  # each rank plays a node
            cleanup.callback(own_disk.remove)
            trial.lose_a_disk(root / "tier", own_disk)


@contextmanager
def _scratch_folder(coordinator: Coordinator, folder: Location, result: TrialResult) -> Iterator[Location]:
    """Yield a folder that is removed from each of its file systems afterwards, and count those."""
    parent_existed = coordinator.run_on_all(folder.parent.stat)
    nodes = nodes_for_writing(coordinator, folder)
    result.file_systems = len(nodes)
    try:
        yield folder
    finally:
        nodes.ask(folder.remove, dict)
        if not parent_existed:
            folder.parent.remove_if_empty()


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

    def __init__(
        self, coordinator: Coordinator, device: torch.device, param_count: int, seconds: dict[str, float]
    ) -> None:
        self.size = param_count * _BYTES_PER_PARAM
        self._coordinator = coordinator
        self._device = device
        params = torch.nn.ParameterList(torch.randn(_PARAM_SHAPE) for _ in range(param_count))
        self._model = torch.nn.ModuleDict({f"rank{coordinator.rank}": params}).to(device)
        self._optimizer = torch.optim.AdamW(self._model.parameters())
        self._step()
        self._expected = [tensor.to("cpu", copy=True) for tensor in self._tensors()]
        self._seconds = seconds

    def save_and_load(self, root: Location) -> None:
        """Try a blocking save, background saves, and one whose copy overlaps a step."""
        with Checkpointer(str(root)) as checkpointer:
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

            with self._timed("overlap_pause"):
                pending = checkpointer.save_async(4, self._model, self._optimizer, overlap=True)
            next_random = torch.rand(8, device=self._device)
            self._step()
            self._spoil_state()
            pending.result()
            self._load_and_check(checkpointer, next_random)

    def lose_a_disk(self, root: Location, own_disk: Location) -> None:
        """Save into the local tier with replicas, empty rank 0's disk, and load."""
        with Checkpointer(str(root), local=str(own_disk), replicas=1) as checkpointer, self._timed("replicated_save"):
            checkpointer.save(1, self._model, self._optimizer, tier="local")
        next_random = self._spoil_state()
        self._coordinator.run_on_rank_0(own_disk.remove)
        with Checkpointer(str(root), local=str(own_disk), replicas=1) as checkpointer:
            self._load_and_check(checkpointer, next_random, "replica_load")

    def _step(self) -> None:
        for param in self._model.parameters():
            param.grad = torch.randn_like(param)
        self._optimizer.step()
        self._optimizer.zero_grad()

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

    def _load_and_check(self, checkpointer: Checkpointer, next_random: torch.Tensor, step: str = "load") -> None:
        with self._timed(step):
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
