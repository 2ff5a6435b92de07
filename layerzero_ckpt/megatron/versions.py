"""All that differs between Megatron 0.12.1 and 0.21."""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.models.megatron.arguments import SAMPLE_COUNTERS

OLDEST = (0, 12)
NEWEST = (0, 21)
PROGRESS = ("iteration", "num_floating_point_operations_so_far", *SAMPLE_COUNTERS)
_CLEARED_BY_NONE = ("load_dir", "ckpt_step", "pretrained_checkpoint", "non_persistent_ckpt_type")
# `flags.around_add_args` puts these under names of ours.
_HIDDEN_FROM_MEGATRON = ("async_save", "non_persistent_ckpt_type", "replication", "replication_jump")

Call = Mapping[str, Any]  # the further arguments of a call of save_checkpoint or load_checkpoint, by name


def release() -> tuple[int, int]:
    """Return the major and minor version of the Megatron that is imported."""
    from megatron.core import package_info

    major, minor = re.findall("[0-9]+", package_info.__version__)[:2]
    return int(major), int(minor)


def require_supported() -> None:
    """Raise `Unsupported` unless this Megatron is one that we serve."""
    found = release()
    if not OLDEST <= found <= NEWEST:
        raise Unsupported(
            f"Megatron {found[0]}.{found[1]} is not supported: layerzero-ckpt serves {OLDEST[0]}.{OLDEST[1]} to "
            f"{NEWEST[0]}.{NEWEST[1]}.",
            remedy="Change one of the two. Checkpoints of any version still convert.",
        )


def checkpointing() -> Any:
    """Return Megatron's checkpointing module."""
    return sys.modules["megatron.training.checkpointing"]


def get_args() -> Any:
    """Return the job's arguments. Each of MindSpeed's trainers adds its own to them."""
    from megatron.training import global_vars

    return global_vars.get_args()


def _train_state() -> Any:
    """Return the object that holds the counters from Megatron 0.21 on, or None in an older release."""
    from megatron.training import global_vars

    if release() >= (0, 21):
        return global_vars.get_train_state()
    return None


def progress() -> Any:
    """Return the object whose attributes are the `PROGRESS` of the run."""
    return _train_state() or get_args()


@dataclasses.dataclass(frozen=True)
class CheckpointFlags:
    """The checkpoint flags, under the names that 0.21 gives them."""

    save: str | None = None
    load: str | None = None
    pretrained_checkpoint: str | None = None
    ckpt_step: int | None = None
    finetune: bool = False
    load_optim: bool = True
    load_rng: bool = True
    save_optim: bool = True
    save_rng: bool = True
    async_save: bool = False
    exit_on_missing_checkpoint: bool = False
    save_retain_interval: int | None = None
    non_persistent_ckpt_type: str | None = None
    non_persistent_global_ckpt_dir: str | None = None
    non_persistent_local_ckpt_dir: str | None = None
    replication: bool = False
    replication_factor: int = 2
    replication_jump: int | None = None
    override_ckpt_iteration: int | None = None
    requeue: bool = False

    def resuming(self) -> CheckpointFlags:
        """Return the flags with which the job would look for the newest save in its own --save."""
        return dataclasses.replace(self, load=self.save, ckpt_step=None)

    @property
    def local_folder(self) -> str | None:
        """Return each node's folder of the local tier, if the job has one."""
        if self.non_persistent_ckpt_type == "local":
            return self.non_persistent_local_ckpt_dir
        return None

    def non_persistent_root(self, root: str | None) -> str | None:
        """Return where the non-persistent checkpoints beside this root are."""
        if self.non_persistent_global_ckpt_dir:
            return self.non_persistent_global_ckpt_dir
        return os.path.join(root, "non_persistent") if root else None


def checkpoint_flags(call: Call | None = None, args: argparse.Namespace | None = None) -> CheckpointFlags:
    """Return the job's flags, with what 0.21 lets a single call override.

    Pass `args` while they are still being parsed.
    """
    if args is not None:
        source = args
    else:
        from megatron.training import global_vars

        args = get_args()
        if release() >= (0, 21):
            source = global_vars.get_run_config().checkpoint
        else:
            source = args
    values = {field.name: _flag_value(source, field) for field in dataclasses.fields(CheckpointFlags)}
    for name in _HIDDEN_FROM_MEGATRON:
        values[name] = getattr(args, f"layerzero_{name}", None) or values[name]
    if getattr(args, "layerzero_requeue", False):
        values.update(requeue=True, save_optim=True, save_rng=True)

    call = call or {}
    for key, value in call.items():
        name = "load" if key == "load_dir" else key
        if name in values and (value is not None or key in _CLEARED_BY_NONE):
            values[name] = value
    if call.get("load_arg", "load") != "load":
        values["load"] = getattr(args, call["load_arg"])
    return CheckpointFlags(**values)


def as_attributes(flags: Mapping[str, object]) -> list[tuple[object, dict[str, object]]]:
    """Translate values of `CheckpointFlags` into the attributes of each object in which this version keeps them."""
    from megatron.training import global_vars

    holders = [get_args()]
    if release() >= (0, 21):
        holders.append(global_vars.get_run_config().checkpoint)
    translated: list[tuple[object, dict[str, object]]] = []
    for holder in holders:
        values = {name: value for name, value in flags.items() if hasattr(holder, name)}
        values.update({f"no_{name}": not value for name, value in flags.items() if hasattr(holder, f"no_{name}")})
        translated.append((holder, values))
    return translated


def _flag_value(source: object, field: dataclasses.Field[Any]) -> Any:
    """Return one flag's value. Before 0.21, a flag that is on by default has a name such as `no_load_optim`."""
    negative = f"no_{field.name}"
    if field.default is True and hasattr(source, negative):
        return not getattr(source, negative)
    return getattr(source, field.name, field.default)


def named_arguments(function: Callable[..., Any], skip: int, arguments: tuple[Any, ...], named: Call) -> Call:
    """Return a call's arguments after the first `skip`, by the names that this version gives them."""
    names = list(inspect.signature(function).parameters)[skip:]
    return {**dict(zip(names, arguments)), **named}


def restores_training_state(call: Call) -> bool:
    """Return whether a load restores more than weights and RNG state. From 0.20 on, the caller must ask for that."""
    return bool(call.get("restore_training_state", release() < (0, 20)))


def override_rewinds_scheduler() -> bool:
    """Return whether --override-opt_param-scheduler also sets the scheduler's position from the consumed samples."""
    return release() >= (0, 20)


def note_finetune(call: Call) -> None:
    """Tell Megatron that the run starts from weights alone."""
    state = _train_state()
    if state is None:
        get_args().finetune = True
    elif call.get("record_finetune"):
        state.effective_finetune = True


def set_progress(iteration: int, flops: float, counters: Mapping[str, int]) -> None:
    """Set the run's `PROGRESS`, and the batch size that follows from it."""
    from megatron.core.num_microbatches_calculator import update_num_microbatches

    target = progress()
    vars(target).update(counters, iteration=iteration, num_floating_point_operations_so_far=flops)
    update_num_microbatches(consumed_samples=target.consumed_train_samples, verbose=True)


def args_to_save() -> dict[str, Any]:
    """Return a copy of the job's arguments that includes the counters, which Megatron 0.21 keeps elsewhere."""
    arguments = dict(vars(get_args()))
    for name in SAMPLE_COUNTERS:
        arguments[name] = getattr(progress(), name, 0)
    return arguments


def tokenizer_size() -> int | None:
    """Return the number of tokens of the job's tokenizer, if it has one."""
    from megatron.training import global_vars

    tokenizer = getattr(global_vars, "_GLOBAL_TOKENIZER", None)
    return getattr(tokenizer, "vocab_size", None)


def rerun_state(data_iterator: object) -> dict[str, Any] | None:
    """Return the state of the rerun state machine, or None if it has none to save."""
    from megatron.core.rerun_state_machine import RerunMode, get_rerun_state_machine

    machine = get_rerun_state_machine()
    if machine.mode == RerunMode.DISABLED:
        return None
    # Later versions give it only for this format, and wrap a part of it for their own writer.
    state = machine.state_dict(data_iterator=data_iterator, ckpt_format="torch_dist")
    if not state:
        return None
    sharded = state["sharded"]
    return {**state, "sharded": getattr(sharded, "data", sharded)}


def set_rerun_state(state: dict[str, Any]) -> None:
    """Give the rerun state machine a state that `rerun_state` returned."""
    from megatron.core.rerun_state_machine import get_rerun_state_machine

    machine = get_rerun_state_machine()
    if not hasattr(machine, "validate_state_dict") or machine.validate_state_dict(state):
        machine.load_state_dict(state)


def tracker_states() -> dict[str, Any]:
    """Return the RNG tracker's states as tensors. With CUDA graphs, later versions keep generators."""
    from megatron.core import tensor_parallel

    states = tensor_parallel.get_cuda_rng_tracker().get_states()
    tensors = {}
    for name, state in states.items():
        if hasattr(state, "get_state"):
            tensors[name] = state.get_state()
        else:
            tensors[name] = state.clone()
    return tensors


def set_tracker_states(states: dict[str, Any]) -> None:
    """Give the RNG tracker the states that `tracker_states` returned."""
    from megatron.core import tensor_parallel

    tracker = tensor_parallel.get_cuda_rng_tracker()
    if hasattr(tensor_parallel, "convert_cuda_rng_state"):
        graphable = tensor_parallel.is_graph_safe_cuda_rng_tracker(tracker)
        states = {name: tensor_parallel.convert_cuda_rng_state(state, graphable) for name, state in states.items()}
    tracker.set_states(states)


def notify(path: str, *arguments: Any, **options: Any) -> Any:
    """Call one of the hooks that Megatron's own save and load call, if this version has it."""
    hook = checkpointing()
    for name in path.split("."):
        hook = getattr(hook, name, None)
        if hook is None:
            return None
    return hook(*arguments, **options)


def missing_checkpoint_status() -> int:
    """Return the exit status of --exit-on-missing-checkpoint."""
    return 1 if release() >= (0, 20) else 0


def release_in(package_info: str) -> tuple[int, int] | None:
    """Return the release that this source file states, without importing it."""
    try:
        with open(package_info, encoding="utf-8") as file:
            found = re.search(r"MAJOR = ([0-9]+)\s+MINOR = ([0-9]+)", file.read())
    except OSError:
        return None
    return (int(found[1]), int(found[2])) if found else None
