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

from ..errors import Unsupported

OLDEST, NEWEST = (0, 12), (0, 21)
COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")


def release() -> tuple[int, int]:
    from megatron.core import package_info

    major, minor = re.findall("[0-9]+", package_info.__version__)[:2]
    return int(major), int(minor)


def require_supported() -> None:
    if not OLDEST <= (found := release()) <= NEWEST:
        raise Unsupported(
            f"Megatron {found[0]}.{found[1]} is not supported: layerzero-ckpt serves {OLDEST[0]}.{OLDEST[1]} to "
            f"{NEWEST[0]}.{NEWEST[1]}. Change one of the two. Checkpoints of any version still convert."
        )


def checkpointing() -> Any:
    return sys.modules["megatron.training.checkpointing"]


def get_args() -> Any:
    from megatron.training import global_vars

    return global_vars.get_args()


def train_state() -> Any:
    """From 0.21 the counters live here, and the loop ignores those in args."""
    from megatron.training import global_vars

    return global_vars.get_train_state() if release() >= (0, 21) else None


def progress() -> Any:
    return train_state() or get_args()


@dataclasses.dataclass(frozen=True)
class Options:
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
    override_ckpt_iteration: int | None = None

    def non_persistent_root(self, root: str | None) -> str | None:
        return self.non_persistent_global_ckpt_dir or (root and os.path.join(root, "non_persistent"))


def options(call: Mapping[str, Any] | None = None, args: Any = None) -> Options:
    """The job's flags, with what 0.21 lets a single call override. Pass `args` while they are still being parsed."""
    from megatron.training import global_vars

    source = args or (global_vars.get_run_config().checkpoint if release() >= (0, 21) else get_args())
    args = args or get_args()
    found: dict[str, Any] = {}
    for field in dataclasses.fields(Options):
        if field.default is True and hasattr(source, f"no_{field.name}"):
            found[field.name] = not getattr(source, f"no_{field.name}")
        else:
            found[field.name] = getattr(source, field.name, field.default)
    found["async_save"] = bool(found["async_save"] or getattr(args, "layerzero_async_save", False))
    for key, value in (call or {}).items():
        if key in ("load_dir", "ckpt_step", "pretrained_checkpoint", "non_persistent_ckpt_type"):  # None overrides too
            found["load" if key == "load_dir" else key] = value
        elif key in found and value is not None:
            found[key] = value
    if call and call.get("load_arg", "load") != "load":
        found["load"] = getattr(args, call["load_arg"])
    return Options(**found)


def named_arguments(
    function: Callable[..., Any], skip: int, arguments: tuple[Any, ...], options: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's arguments after the first `skip`, by the names that this version gives them."""
    names = list(inspect.signature(function).parameters)[skip:]
    return {**dict(zip(names, arguments)), **options}


def restores_training_state(call: Mapping[str, Any]) -> bool:
    """From 0.20 a load takes only weights and RNG state, unless the caller asks for more."""
    return bool(call.get("restore_training_state", release() < (0, 20)))


def override_rewinds_scheduler() -> bool:
    """Whether --override-opt_param-scheduler also sets the scheduler's position from the consumed samples."""
    return release() >= (0, 20)


def note_finetune(call: Mapping[str, Any]) -> None:
    if (state := train_state()) is None:
        get_args().finetune = True
    elif call.get("record_finetune"):
        state.effective_finetune = True


def set_progress(iteration: int, flops: float, counters: Mapping[str, int]) -> None:
    from megatron.core.num_microbatches_calculator import update_num_microbatches

    target = progress()
    vars(target).update(counters, iteration=iteration, num_floating_point_operations_so_far=flops)
    update_num_microbatches(consumed_samples=target.consumed_train_samples, verbose=True)


def args_to_save() -> dict[str, Any]:
    """With the counters in them, where every other version keeps those."""
    from megatron.training import global_vars

    found = {**vars(get_args()), **{name: getattr(progress(), name, 0) for name in COUNTERS}}
    if (tokenizer := getattr(global_vars, "_GLOBAL_TOKENIZER", None)) is not None:
        found["layerzero_vocab_size"] = getattr(tokenizer, "vocab_size", None)
    return found


def rerun_state(data_iterator: Any) -> dict[str, Any] | None:
    from megatron.core.rerun_state_machine import RerunMode, get_rerun_state_machine

    machine = get_rerun_state_machine()
    if machine.mode == RerunMode.DISABLED:
        return None
    # Later versions give it only for this format, and wrap a part of it for their own writer.
    state = machine.state_dict(data_iterator=data_iterator, ckpt_format="torch_dist")
    return state and {**state, "sharded": getattr(state["sharded"], "data", state["sharded"])}


def set_rerun_state(state: dict[str, Any]) -> None:
    from megatron.core.rerun_state_machine import get_rerun_state_machine

    machine = get_rerun_state_machine()
    if not hasattr(machine, "validate_state_dict") or machine.validate_state_dict(state):
        machine.load_state_dict(state)


def tracker_states() -> dict[str, Any]:
    """As tensors. With CUDA graphs, later versions keep generators."""
    from megatron.core import tensor_parallel

    states = tensor_parallel.get_cuda_rng_tracker().get_states()
    return {name: state.get_state() if hasattr(state, "get_state") else state.clone() for name, state in states.items()}


def set_tracker_states(states: dict[str, Any]) -> None:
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
        if (hook := getattr(hook, name, None)) is None:
            return None
    return hook(*arguments, **options)


def without_inert(saved: argparse.Namespace) -> argparse.Namespace:
    """So that --use-checkpoint-args keeps the job's own value where the saved one is of an unknown class."""
    return argparse.Namespace(**{key: value for key, value in vars(saved).items() if type(value).__name__ != "Inert"})


def missing_checkpoint_status() -> int:
    """The exit status of --exit-on-missing-checkpoint."""
    return int(release() >= (0, 20))


def release_in(package_info: str) -> tuple[int, int] | None:
    """The release that this source file states, without importing it."""
    try:
        with open(package_info, encoding="utf-8") as file:
            found = re.search(r"MAJOR = ([0-9]+)\s+MINOR = ([0-9]+)", file.read())
    except OSError:
        return None
    return (int(found[1]), int(found[2])) if found else None
