"""What a Megatron job has besides tensors: RNG state, the scheduler, the grad scaler and the rerun state."""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
from typing import Any

import torch
from megatron.core import mpu, rerun_state_machine

from layerzero_ckpt.errors import CorruptCheckpoint, Mismatch, Unsupported
from layerzero_ckpt.formats.training_state import RngState, StateDict
from layerzero_ckpt.megatron import versions
from layerzero_ckpt.megatron.objects import GradScaler, Scheduler
from layerzero_ckpt.messages import log
from layerzero_ckpt.serialization.values import encode, transform
from layerzero_ckpt.state import rng
from optim_state.protocols import OptimizerLike
from optim_state.state_spec import in_form_of
from optim_state.wrappers import members

_KIND = "rerun_state_machine_type"


# Megatron's own calls, torch.cuda.*, are used here: transfer_to_npu points them at the NPU, as for Megatron itself.
def capture_rng() -> list[RngState]:
    """Return this rank's RNG state, as the list that a rank file stores."""
    own = dataclasses.replace(
        rng.capture_host(), current_device=torch.cuda.get_rng_state(), tracker=versions.tracker_states()
    )
    if versions.get_args().data_parallel_random_init:  # MindSpeed's loader then indexes the list by DP rank
        return [own for _ in range(mpu.get_data_parallel_world_size())]
    return [own]


def own_rng(saved: list[RngState]) -> RngState | None:
    """Return this rank's item of a stored list of RNG states, or None if it is from another kind of device."""
    if len(saved) > 1:
        own = saved[mpu.get_data_parallel_rank()]
    else:
        own = saved[0]
    fits = getattr(own.current_device, "shape", None) == torch.cuda.get_rng_state().shape
    return own if fits and own.tracker else None


def restore_rng(own: RngState) -> None:
    """Set the RNG state of the host, the device and Megatron's RNG tracker."""
    rng.restore_host(own)
    assert own.current_device is not None
    torch.cuda.set_rng_state(own.current_device)
    versions.set_tracker_states(dict(own.tracker))


def derive_rng(iteration: int) -> None:
    """Seed the generators anew, from the job's seed, the iteration and this rank's place.

    They are distinct for all ranks, except that TP ranks must draw alike outside the tensor-parallel regions.
    """
    stage = (versions.get_args().seed, iteration, mpu.get_pipeline_model_parallel_rank())
    replica = (*stage, mpu.get_data_parallel_rank(with_context_parallel=True))
    states = {}
    for name in versions.tracker_states():
        tp_rank = None if name == "data-parallel-rng" else mpu.get_tensor_model_parallel_rank()
        torch.cuda.manual_seed(rng.derived_seed(*replica, name, tp_rank))
        states[name] = torch.cuda.get_rng_state()
    versions.set_tracker_states(states)
    # CP ranks work on the same samples, so what a script draws for those on the host must agree too.
    rng.seed_host(rng.derived_seed(*stage, mpu.get_data_parallel_rank(), "host"))
    torch.cuda.manual_seed(rng.derived_seed(*replica, "device"))


def scalers(optimizer: OptimizerLike | None) -> list[GradScaler]:
    """Return the grad scaler of each of the job's optimizers that has one."""
    return [member.grad_scaler for member in members(optimizer) if getattr(member, "grad_scaler", None)]


def restore_scaler(scaler: GradScaler, saved: StateDict) -> None:
    """Restore a dynamic loss scale. LayerZero's is 0-d and made on first use; Megatron's has one element."""
    live = scaler.state_dict()
    if not live or saved.get("scale") is None:
        return
    templates = dict(live)
    if live["scale"] is None:
        templates["scale"] = torch.zeros((), device="cpu")
    scaler.load_state_dict({key: in_form_of(templates[key], saved.get(key, value)) for key, value in live.items()})


def check_scheduler(scheduler: Scheduler, saved: StateDict) -> None:
    """Raise `Mismatch` if the scheduler would refuse this state. A copy of it is asked, so nothing changes."""
    trial = copy.copy(scheduler)
    trial.optimizer = types.SimpleNamespace(param_groups=[])
    try:
        trial.load_state_dict(saved)
    except AssertionError as error:
        raise Mismatch(
            f"{error}. Nothing was changed.",
            remedy="Pass --override-opt_param-scheduler to use the flags' values, or "
            "--use-checkpoint-opt_param-scheduler to use the checkpoint's.",
        ) from None


def restore_scheduler(scheduler: Scheduler, saved: StateDict) -> None:
    """Restore the scheduler, and set the learning rate and weight decay of each group from it."""
    before = {key: getattr(scheduler, key) for key in ("max_lr", "min_lr")}
    followers = []
    for group in scheduler.optimizer.param_groups:
        followers += [(group, key) for key in before if group.get(key) == before[key]]
    scheduler.num_steps = 0  # load_state_dict adds to it
    scheduler.load_state_dict(saved)
    for group, key in followers:  # a group's own limits win over the scheduler's, so they move with it
        group[key] = getattr(scheduler, key)
    if scheduler.override_opt_param_scheduler and versions.override_rewinds_scheduler():
        scheduler.num_steps = versions.progress().consumed_train_samples
    scheduler.step(increment=0)


def capture_rerun(data_iterator: object) -> object:
    """Return the rerun state with Megatron's enums and named tuples as plain data, or None if there is none."""

    def plain(value: object) -> object:
        if isinstance(value, enum.Enum):
            return {_KIND: type(value).__name__, "fields": [value.value]}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {_KIND: type(value).__name__, "fields": transform(list(value), plain)}
        return value

    try:
        return encode(transform(versions.rerun_state(data_iterator), plain), "the rerun state")
    except Unsupported as error:  # a diagnostic aid is no reason to lose the weights
        log.warning("The rerun state is not saved: %s", error)
        return None


def restore_rerun(saved: StateDict) -> None:
    """Restore the rerun state that `capture_rerun` returned.

    Raises:
        CorruptCheckpoint: It names a class that this Megatron does not have.
    """

    def rebuilt(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if _KIND not in value:
            return {key: rebuilt(item) for key, item in value.items()}
        kind = getattr(rerun_state_machine, value[_KIND], None)
        if not isinstance(kind, type) or not issubclass(kind, enum.Enum | tuple):
            raise CorruptCheckpoint(f"The rerun state names {value[_KIND]!r}, which this Megatron does not have.")
        return kind(*map(rebuilt, value["fields"]))

    versions.set_rerun_state(rebuilt(saved))
