"""All that a job saves besides tensors and optimizer, and the one codec between that and a file's dict.

Our rank files use Megatron's keys, so this codec also reads the dicts of Megatron and MindSpeed.
No other module spells those keys.
"""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.errors import treat_as_corrupt
from layerzero_ckpt.serialization.values import decode, encode

SECTION = "layerzero_ckpt"  # the key under which a rank file has what Megatron's files do not
CHECKPOINT_VERSION = 3.0  # Megatron's number for the present order of attention weights

StateDict = dict[str, Any]  # what a foreign object's state_dict() gives


@dataclass(frozen=True)
class RngState:
    """One rank's RNG state.

    Attributes:
        python: Of the `random` module.
        numpy: Of NumPy's global generator.
        torch_cpu: Of torch's generator on the host.
        current_device: Of the accelerator that the process has chosen.
        tracker: Megatron's RNG states for the tensor-parallel regions, by name.
        model_devices: Of each accelerator that holds a plain job's model.
    """

    python: tuple[Any, ...]
    numpy: tuple[Any, ...]
    torch_cpu: torch.Tensor
    current_device: torch.Tensor | None = None
    tracker: Mapping[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    model_devices: list[torch.Tensor] | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """One rank's training state. A field is None if the job has no such thing, or if it was not read.

    Attributes:
        args: Megatron's arguments. Objects of unknown classes in them are opaque.
        dropped_args: The names of the arguments that could not be stored.
        scheduler: The state of Megatron's learning-rate scheduler.
        flops: Megatron's count of floating-point operations so far.
        rng_states: One, or under --data-parallel-random-init one for each data-parallel rank.
        parallel_state: The rank's place in the layout, which MindSpeed's tools read.
        rerun_state: Of Megatron's rerun state machine.
        hf_config: The config.json of the Hugging Face folder that the weights came from, or of a plain job's model.
        adapter_configs: The adapter_config.json of each of peft's adapters in a plain job's model, as one JSON object.
        model_files: The tokenizer and the model's other small files, as `ModelFiles.pack` gives them.
        user_values: The entries of `state=`. An object is stored as its state dict.
        user_objects: The keys of those entries that a load changes in place.
        per_rank_keys: The keys of those entries that are marked `PerRank`.
        tensor_prefixes: Of `layerzero_ckpt.save`: the paths in its state that are the start of tensors' names.
        seed: torch's initial seed, from which a new RNG state is derived on another layout.
        device_type: The kind of accelerator that the job used, or "cpu".
        ema_counts: `n_averaged` of each of torch's `AveragedModel`s in `ema=`.
        ema_updates: `num_updates` of an optimizer that keeps the EMA weights itself.
        unsaved_buffers: By name, what tells whether a model has computed its non-persistent buffers.
    """

    iteration: int | None = None
    checkpoint_version: float | None = None
    args: argparse.Namespace | None = None
    dropped_args: list[str] | None = None
    scheduler: StateDict | None = None
    grad_scaler: StateDict | None = None
    flops: float | None = None
    rng_states: list[RngState] | None = None
    parallel_state: Mapping[str, int | list[int]] | None = None
    rerun_state: StateDict | None = None
    hf_config: str | None = None
    adapter_configs: str | None = None
    model_files: dict[str, torch.Tensor] | None = None
    user_values: dict[str, Any] | None = None
    user_objects: list[str] | None = None
    per_rank_keys: list[str] | None = None
    tensor_prefixes: list[str] | None = None
    seed: int | None = None
    device_type: str | None = None
    ema_counts: list[int] | None = None
    ema_updates: int | None = None
    unsaved_buffers: dict[str, StateDict] | None = None


class _Key(NamedTuple):
    """Where a field of `TrainingState` is in a file's dict."""

    name: str
    within: str | None = None  # the key of the inner dict that has it
    label: str | None = None  # its name in errors; None if it is plain data that its maker has already copied


_KEYS = {
    "iteration": _Key("iteration"),
    "checkpoint_version": _Key("checkpoint_version"),
    "args": _Key("args"),
    "dropped_args": _Key("dropped_args", SECTION),
    "scheduler": _Key("opt_param_scheduler", label="the scheduler"),
    "grad_scaler": _Key("grad_scaler", "optimizer", "the grad scaler"),
    "flops": _Key("num_floating_point_operations_so_far", label="the FLOP count"),
    "rng_states": _Key("rng_state"),
    "parallel_state": _Key("parallel_state"),
    "rerun_state": _Key("rerun_state", SECTION, "the rerun state"),
    "hf_config": _Key("hf_config"),
    "adapter_configs": _Key("adapter_configs", SECTION),
    "model_files": _Key("layerzero_model_files"),
    "user_values": _Key("state", SECTION, "state"),
    "user_objects": _Key("objects", SECTION),
    "per_rank_keys": _Key("per_rank", SECTION),
    "tensor_prefixes": _Key("tensor_prefixes", SECTION),
    "seed": _Key("seed", SECTION),
    "device_type": _Key("device", SECTION),
    "ema_counts": _Key("ema_counts", SECTION),
    "ema_updates": _Key("ema_updates", SECTION),
    "unsaved_buffers": _Key("unsaved_buffers", SECTION, "the non-persistent buffers"),
}
_RNG_KEYS = {
    "python": "random_rng_state",
    "numpy": "np_rng_state",
    "torch_cpu": "torch_rng_state",
    "current_device": "cuda_rng_state",
    "tracker": "rng_tracker_states",
    "model_devices": "model_rng_states",
}
_OLD_SCHEDULER_KEY = "lr_scheduler"


@dataclass(frozen=True)
class StoredState:
    """A training state in the form that a file holds. Tensors in it may be still unread.

    Attributes:
        fields: The stored values, by the names of `TrainingState`'s fields.
    """

    fields: Mapping[str, object] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, state: TrainingState) -> StoredState:
        """Return a copy of a job's state that later steps cannot change.

        Raises:
            Unsupported: A value in it could not be read back.
        """
        return cls({name: _encode_field(name, value) for name, value in vars(state).items() if value is not None})

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> StoredState:
        """Return the state in a file's dict. Nothing is read."""
        document = with_present_keys(document)
        fields = {}
        for name, key in _KEYS.items():
            holder = document if key.within is None else document.get(key.within)
            if isinstance(holder, Mapping) and key.name in holder:
                fields[name] = holder[key.name]
        return cls(fields)

    def put_into(self, document: MutableMapping[str, Any]) -> None:
        """Add the state to a file's dict. The grad scaler is left out of a file without an optimizer."""
        for name, value in self.fields.items():
            key = _KEYS[name]
            if key.within is None:
                document[key.name] = value
            elif key.within in document:
                document[key.within] = {**document[key.within], key.name: value}

    @property
    def iteration(self) -> int | None:
        """Return the iteration, if it is a number. Megatron's converters write "release" there."""
        iteration = self.fields.get("iteration")
        return iteration if type(iteration) is int else None

    def arguments(self) -> dict[str, Any]:
        """Return a copy of Megatron's arguments by name, without reading any tensor in them.

        Empty if there are none.
        """
        args = self.fields.get("args")
        return dict(vars(args)) if isinstance(args, argparse.Namespace) else {}

    def only(self, *names: str) -> StoredState:
        """Return the same state with just those of these fields that it has."""
        _require_fields(names)
        return StoredState({name: self.fields[name] for name in names if name in self.fields})

    def with_fields(self, **fields: object) -> StoredState:
        """Return the same state with these stored values added or replaced."""
        _require_fields(fields)
        return StoredState({**self.fields, **fields})

    def read(self, *names: str) -> TrainingState:
        """Read and verify these fields. The others stay None, since some are large.

        Raises:
            CorruptCheckpoint: A value is damaged.
        """
        fields = self.only(*names).fields
        return TrainingState(**{name: _decode_field(name, value) for name, value in fields.items()})

    def read_for_users(self) -> dict[str, Any]:
        """Return what `Checkpoint.state` gives: the entries of `state=`, or Megatron's scheduler and FLOP count."""
        megatron_fields = self.only("scheduler", "flops").fields
        megatron_values = {_KEYS[name].name: _decode_field(name, value) for name, value in megatron_fields.items()}
        return {**(self.read("user_values").user_values or {}), **megatron_values}


def keys_of(*names: str) -> list[str]:
    """Return the keys under which a file's dict has these fields of `TrainingState`."""
    return [_KEYS[name].name for name in names]


def with_present_keys(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return a file's dict, with the keys of older Megatron releases changed to today's."""
    present = dict(document)
    if _OLD_SCHEDULER_KEY in present:
        present[_KEYS["scheduler"].name] = present.pop(_OLD_SCHEDULER_KEY)
    rng_key = _KEYS["rng_states"].name
    if rng_key not in present and _RNG_KEYS["python"] in present:
        present[rng_key] = [{key: present.pop(key) for key in _RNG_KEYS.values() if key in present}]
    return present


def _require_fields(names: Iterable[str]) -> None:
    unknown = set(names) - _KEYS.keys()
    if unknown:
        raise KeyError(f"TrainingState has no field {sorted(unknown)}")


def _encode_field(name: str, value: Any) -> object:
    if name == "rng_states":
        # The list may repeat one state a thousand times, and the file then holds it once.
        distinct = {id(state): state for state in value}
        encoded = {identity: _encode_rng(state) for identity, state in distinct.items()}
        return [encoded[id(state)] for state in value]
    label = _KEYS[name].label
    if label is None:
        return value
    if name == "user_values":  # one by one, so that each may be nested as deeply as any other value
        return {key: encode(item, f"{label}[{key!r}]") for key, item in value.items()}
    return encode(value, label)


def _decode_field(name: str, stored: object) -> Any:
    key = _KEYS[name].name
    value = decode(stored, key)
    if name == "args" and not isinstance(value, argparse.Namespace):
        return None
    if name == "rng_states" and value is not None:
        with treat_as_corrupt(key):
            return [_decode_rng(stored) for stored in value]
    return value


def _encode_rng(state: RngState) -> dict[str, object]:
    stored = {key: getattr(state, name) for name, key in _RNG_KEYS.items()}
    if state.model_devices is None:
        del stored[_RNG_KEYS["model_devices"]]
    return stored


def _decode_rng(stored: Mapping[str, Any]) -> RngState:
    return RngState(**{name: stored[key] for name, key in _RNG_KEYS.items() if key in stored})
