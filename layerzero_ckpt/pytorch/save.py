"""What `Checkpointer.save` collects from a plain PyTorch job, with its RNG states and `state=`."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Mapping

import torch

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.save.snapshot import ignored_by_wrapper
from layerzero_ckpt.formats.training_state import RngState, StoredState, TrainingState
from layerzero_ckpt.models import lora
from layerzero_ckpt.state import hf_model, job_files, rng, unsaved_buffers, user_state
from layerzero_ckpt.state.local_tensor import LocalModelState
from layerzero_ckpt.state.optimizers import with_stepped_as_trainable
from layerzero_ckpt.state.plain import Models, Names, averaged_counts, chunks_of, collect_plain_state
from layerzero_ckpt.state.rank_state import RankState
from layerzero_ckpt.tensors import devices
from optim_state.protocols import OptimizerLike


def collect_state(
    coordinator: Coordinator,
    iteration: int,
    model: Models,
    optimizer: OptimizerLike | None,
    *,
    ema: Models | None,
    state: Mapping[str, object] | None,
    names: Names,
    only_trainable: bool,
    pretrained: str | None,
    once_trainable: Container[object],
) -> RankState:
    """Collect what this rank holds, from the arguments of `Checkpointer.save`.

    `pretrained` is the model's folder that was its base. The parameters in `once_trainable` are saved though they are
    frozen by now.
    """
    local_model = collect_plain_state(model, names, optimizer)
    local_ema = None if ema is None else collect_plain_state(ema, names, is_ema=True)
    frozen = ignored_by_wrapper(local_model)
    if only_trainable:  # a parameter that was stepped and then frozen no longer equals the base's
        local_model = with_stepped_as_trainable(local_model, optimizer)
        frozen |= frozen_weights(model, local_model, once_trainable)
    model_devices = devices.working_on(tensor.data for tensor in local_model.tensors)
    devices.synchronize(model_devices)  # counters are read here, ahead of the large tensors
    training_state = dataclasses.replace(
        _training_state(coordinator, iteration, state, ema, model_devices),
        unsaved_buffers=unsaved_buffers.stored_form(chunks_of(model), local_model),
    )
    if coordinator.is_rank_0 and not names:
        training_state = with_model_description(training_state, model, local_model, pretrained)
    entries = user_state.unwrapped(state).values()
    return RankState(
        model=local_model,
        optimizer=optimizer,
        training_state=StoredState.of(training_state),
        ema=local_ema,
        frozen=frozen,
        other_optimizers=[each for each in entries if isinstance(each, torch.optim.Optimizer)],
    )


def frozen_weights(
    model: Models, local_model: LocalModelState, once_trainable: Container[object] = ()
) -> dict[str, torch.dtype]:
    """Return the names of the parameters that `only_trainable` leaves out, with their dtypes."""
    frozen = {}
    has_changed_base = hf_model.has_changed_base(model)
    for tensor in local_model.tensors:
        if has_changed_base and lora.is_adapted(tensor.name):
            continue
        is_of_base = tensor.param is not None and not lora.is_of_peft(tensor.name)  # LoRA-FA freezes some
        if is_of_base and not tensor.trainable and tensor.param not in once_trainable:
            frozen[tensor.name] = tensor.data.dtype
    return frozen


def with_model_description(
    training_state: TrainingState, model: Models, local_model: LocalModelState, pretrained: str | None
) -> TrainingState:
    """Add the config and the tokenizer of a model of transformers, Diffusers or peft, which an export needs."""
    return dataclasses.replace(
        training_state,
        hf_config=hf_model.config_text(model),
        model_files=job_files.of_plain_job(model),
        adapter_configs=hf_model.adapter_config_text(model, local_model, pretrained),
    )


def _training_state(
    coordinator: Coordinator,
    iteration: int,
    state: Mapping[str, object] | None,
    ema: Models | None,
    model_devices: list[torch.device],
) -> TrainingState:
    entries = user_state.unwrapped(state)
    return TrainingState(
        iteration=iteration,
        user_values={key: user_state.state_of(value) for key, value in entries.items()},
        user_objects=[key for key, value in entries.items() if user_state.is_object(value)],
        per_rank_keys=user_state.per_rank_keys(state),
        seed=torch.initial_seed(),
        device_type=devices.in_use(),
        rng_states=[_capture_rng_state(model_devices)],
        parallel_state=_parallel_state(coordinator),
        ema_counts=[int(count) for count in averaged_counts(ema)],
    )


def _capture_rng_state(model_devices: list[torch.device]) -> RngState:
    of_current_device = devices.get_rng_states(devices.current())
    # After model.to("cuda:3") without set_device, the model is not on the current device.
    of_model_devices = devices.get_rng_states(model_devices)
    return dataclasses.replace(
        rng.capture_host(),
        current_device=of_current_device[0] if of_current_device else None,
        model_devices=of_model_devices or None,
    )


def _parallel_state(coordinator: Coordinator) -> dict[str, int]:
    """Return the parallel state that MindSpeed's tools would read: to them, a plain job is data-parallel."""
    return {
        "tp_rank": 0,
        "pp_rank": 0,
        "dp_rank": coordinator.rank,
        "tp_degree": 1,
        "pp_degree": 1,
        "dp_degree": coordinator.size,
        "global_rank": coordinator.rank,
    }
