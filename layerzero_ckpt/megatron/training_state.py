"""What a Megatron job has besides tensors: RNG streams, the scheduler, the grad scaler and the rerun state."""

from __future__ import annotations

import copy
import enum
import types
from typing import Any

import torch
from megatron.core import mpu, rerun_state_machine

from optim_state.habits import in_form_of
from optim_state.wrappers import members

from ..engine import randomness
from ..errors import CorruptCheckpoint, Mismatch, Unsupported, log
from ..storage.values import encode, transform
from . import versions

_KIND = "rerun_state_machine_type"


# Megatron's own calls, torch.cuda.*, are used here: transfer_to_npu points them at the NPU, as for Megatron itself.
def capture_streams() -> list[dict[str, Any]]:
    own = {
        **randomness.capture_host(),
        "cuda_rng_state": torch.cuda.get_rng_state(),
        "rng_tracker_states": versions.tracker_states(),
    }
    # MindSpeed's loader indexes the list by DP rank under this flag.
    return [own] * (mpu.get_data_parallel_world_size() if versions.get_args().data_parallel_random_init else 1)


def own_streams(saved: list[dict[str, Any]]) -> dict[str, Any] | None:
    """None if they are from another kind of device."""
    own = saved[mpu.get_data_parallel_rank() if len(saved) > 1 else 0]
    fits = getattr(own.get("cuda_rng_state"), "shape", None) == torch.cuda.get_rng_state().shape
    return own if fits and own.get("rng_tracker_states") else None


def restore_streams(own: dict[str, Any]) -> None:
    randomness.restore_host(own)
    torch.cuda.set_rng_state(own["cuda_rng_state"])
    versions.set_tracker_states(own["rng_tracker_states"])


def derive_streams(iteration: int) -> None:
    """Distinct for all ranks, except that TP ranks must draw alike outside the tensor-parallel regions."""
    replica = (mpu.get_pipeline_model_parallel_rank(), mpu.get_data_parallel_rank(with_context_parallel=True))
    origin, states = (versions.get_args().seed, iteration, *replica), {}
    for name in versions.tracker_states():
        tp_rank = None if name == "data-parallel-rng" else mpu.get_tensor_model_parallel_rank()
        torch.cuda.manual_seed(randomness.derived_seed(*origin, name, tp_rank))
        states[name] = torch.cuda.get_rng_state()
    versions.set_tracker_states(states)
    # CP ranks work on the same samples, so what a script draws for those on the host must agree too.
    randomness.seed_host(randomness.derived_seed(*origin[:3], mpu.get_data_parallel_rank(), "host"))
    torch.cuda.manual_seed(randomness.derived_seed(*origin, "device"))


def scalers(optimizer: Any) -> list[Any]:
    return [scaler for member in members(optimizer) if (scaler := getattr(member, "grad_scaler", None))]


def restore_scaler(scaler: Any, saved: dict[str, Any]) -> None:
    """LayerZero's keeps a 0-d scale, made on first use; Megatron's a 1-element one."""
    live = scaler.state_dict()
    if live and saved.get("scale") is not None:
        template = {**live, "scale": torch.zeros((), device="cpu") if live["scale"] is None else live["scale"]}
        scaler.load_state_dict({key: in_form_of(template[key], saved.get(key, value)) for key, value in live.items()})


def check_scheduler(scheduler: Any, saved: dict[str, Any]) -> None:
    trial = copy.copy(scheduler)
    trial.optimizer = types.SimpleNamespace(param_groups=[])
    try:
        trial.load_state_dict(saved)
    except AssertionError as error:
        raise Mismatch(
            f"{error}. Nothing was changed. Pass --override-opt_param-scheduler to use the flags' values, or "
            "--use-checkpoint-opt_param-scheduler to use the checkpoint's."
        ) from None


def restore_scheduler(scheduler: Any, saved: dict[str, Any]) -> None:
    before = {key: getattr(scheduler, key) for key in ("max_lr", "min_lr")}
    followers = [
        (group, key) for group in scheduler.optimizer.param_groups for key in before if group.get(key) == before[key]
    ]
    scheduler.num_steps = 0  # load_state_dict adds to it
    scheduler.load_state_dict(saved)
    for group, key in followers:  # a group's own limits win over the scheduler's, so they move with it
        group[key] = getattr(scheduler, key)
    if scheduler.override_opt_param_scheduler and versions.override_rewinds_scheduler():
        scheduler.num_steps = versions.progress().consumed_train_samples
    scheduler.step(increment=0)


def capture_rerun(data_iterator: Any) -> Any:
    def plain(value: Any) -> Any:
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


def restore_rerun(saved: Any) -> None:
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
