"""Writing plain torch.distributed.checkpoint, in the form that get_state_dict gives."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from layerzero_ckpt.formats.checkpoint import WEIGHT_PARTS, Checkpoint, state_key_of
from layerzero_ckpt.formats.dcp.file_writer import DATA_FILES, DcpWriter
from layerzero_ckpt.formats.dcp.flattening import dotted, flatten
from layerzero_ckpt.formats.dcp.trainers import LLM_WRAPPER, MINDSPEED_LLM
from layerzero_ckpt.formats.export_plan import (
    Export,
    ExportOptions,
    as_save_root,
    cast,
    module_extra_state,
    select,
    unprefixed,
    with_chosen_experts,
)
from layerzero_ckpt.formats.tracker import RELEASE
from layerzero_ckpt.formats.whole_optimizer import whole_optimizer
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.serialization.pickler import TensorStream
from layerzero_ckpt.sharding.index import EMA
from layerzero_ckpt.tensors.lazy import LazyTensor
from optim_state.groups import SavedParam

# dcp.load asks for every option of the live optimizer, and Megatron's Adam has few of torch's.
_ADAMW_DEFAULTS = {
    "amsgrad": False,
    "maximize": False,
    "capturable": False,
    "differentiable": False,
    "foreach": None,
    "fused": None,
    "decoupled_weight_decay": True,
}
# With the last two, a reader would take the folder for Megatron's torch_dist.
_SUPERSEDED = rf"{DATA_FILES}|metadata\.json|common\.pt"


def export_dcp(checkpoint: Checkpoint, options: ExportOptions) -> Export:
    """Plan a DCP folder with `model` and `iteration`. Unless --part chooses one, it has `ema` and `optimizer` too.

    Raises:
        Mismatch: The options choose no tensors.
        Unsupported: Some optimizer state or extra state cannot be stored without ranks.
    """
    checkpoint = with_chosen_experts(checkpoint, options)
    weights = select(checkpoint, options)
    state: dict[str, object] = {"model": {**weights, **module_extra_state(checkpoint, options)}}
    if options.trainer == MINDSPEED_LLM:
        state = {"model": {LLM_WRAPPER + name: tensor for name, tensor in weights.items()}, MINDSPEED_LLM: True}
    if options.part is None:
        state.update(_other_parts(checkpoint, options))
    if checkpoint.iteration is not None:
        state["iteration"] = checkpoint.iteration

    writer = DcpWriter()
    paths = {}
    for path, value in flatten(state):
        key = dotted(path)
        paths[key] = path
        if isinstance(value, torch.Tensor):
            writer.add_tensor(key, TensorStream.of_tensor(value.contiguous()))
        elif isinstance(value, LazyTensor):
            writer.add_tensor(key, value)
        else:
            writer.add_object(key, value)
    if options.release:
        return as_save_root(RELEASE, writer.files(paths), len(weights), writer.nbytes)
    return Export(writer.files(paths), len(weights), writer.nbytes, supersedes=_SUPERSEDED)


def _other_parts(checkpoint: Checkpoint, options: ExportOptions) -> dict[str, object]:
    parts: dict[str, object] = {}
    if EMA in checkpoint.tensors:
        parts["ema"] = cast(unprefixed(options.prefix, checkpoint.state_dict(EMA)), options.dtype)
    trained = whole_optimizer(checkpoint)
    if trained:
        parts["optimizer"] = _optimizer_state_dict(checkpoint, trained, options.prefix)
    user_values = checkpoint.training_state("user_values").user_values
    if user_values:
        log.warning("The output does not have these entries of the source's state: %s.", format_list(user_values))
    return parts


def _optimizer_state_dict(
    checkpoint: Checkpoint, trained: Mapping[str, SavedParam], prefix: str | None
) -> dict[str, object]:
    moments = {}
    for part, tensors in checkpoint.tensors.items():
        if part not in WEIGHT_PARTS:
            moments[state_key_of(part)] = unprefixed(prefix, tensors)
    defaults = _ADAMW_DEFAULTS if "exp_avg_sq" in moments else {}

    states = {}
    groups: dict[Hashable, dict[str, Any]] = {}
    flattened_groups = {}  # as from flatten_optimizer_state_dict=True, which suits any grouping of the parameters
    for name, saved in unprefixed(prefix, trained).items():
        own_moments = {key: tensors[name] for key, tensors in moments.items() if name in tensors}
        if own_moments or saved.values:
            states[name] = _param_state(saved, own_moments)
        own_options = {key: value for key, value in saved.group.items() if key not in ("params", "param_names", "step")}
        group_options = {**defaults, **own_options}
        group = groups.setdefault(saved.group_id, {**group_options, "params": []})
        group["params"].append(name)
        for key, value in group_options.items():
            flattened_groups[f"param_groups.{name}.{key}"] = value
    param_groups = [groups[group_id] for group_id in sorted(groups, key=_group_order)]
    return {"state": states, "param_groups": param_groups, **flattened_groups}


def _param_state(saved: SavedParam, moments: Mapping[str, LazyTensor]) -> dict[str, object]:
    state: dict[str, object] = dict(saved.values)
    if saved.step is not None:
        state["step"] = torch.tensor(float(saved.step))
    state.update(moments)
    return state


def _group_order(group_id: Hashable) -> str:
    """Return the key by which groups are sorted.

    Ids of any type sort as text, and the padding puts group 9 before group 10.
    """
    return repr(group_id).rjust(100)
