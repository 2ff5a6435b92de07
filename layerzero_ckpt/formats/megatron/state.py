"""What Megatron's two formats store besides tensors: arguments, counters and the layout."""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple

from ...storage.archives import Archive
from ...storage.values import decode
from ..plain import PlainCheckpoint
from .names import impl_of

HF_CONFIG = "hf_config"  # our addition: config.json of the Hugging Face folder that the weights came from
_KEPT = ("args", "opt_param_scheduler", "num_floating_point_operations_so_far", "checkpoint_version", HF_CONFIG)
_COUNTERS = ("consumed_train_samples", "consumed_valid_samples", "skipped_train_samples")
_SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "vp": "virtual_pipeline_model_parallel_size",
}


class Place(NamedTuple):
    tp: int
    pp: int
    replica: int  # over data and context parallelism


def arguments_of(document: dict[str, Any]) -> dict[str, Any]:
    return vars(args) if isinstance(args := document.get("args"), argparse.Namespace) else {}


def sizes_of(args: dict[str, Any]) -> dict[str, int]:
    return {key: max(1, int(args.get(name) or 1)) for key, name in _SIZES.items()}


def adopt(checkpoint: PlainCheckpoint, document: dict[str, Any], sizes: dict[str, int]) -> None:
    """Take over the values that all ranks share."""
    args = arguments_of(document)
    checkpoint.saved = {key: document[key] for key in _KEPT if key in document}
    if "lr_scheduler" in document:
        checkpoint.saved["opt_param_scheduler"] = document["lr_scheduler"]
    if type(document.get("iteration")) is int:
        checkpoint.iteration = document["iteration"]
    if (file := checkpoint.location / "train_state.pt").stat():
        # From 0.21 the counters in args are stale. In 0.20 those in this file restart at each resume.
        state = decode(Archive(file).document, "the train state")
        args.update((name, max(int(state[name]), args.get(name) or 0)) for name in _COUNTERS if name in state)
    model = sizes["tp"] * sizes["pp"] * sizes["cp"]
    world = int(args.get("world_size") or model * sizes["ep"])
    checkpoint.about["layout"] = {"world_size": world, "dp": max(1, world // model), **sizes}
    checkpoint.about["samples"] = args.get("consumed_train_samples")
    if impl := impl_of(checkpoint.tensors["model"]):
        checkpoint.about["transformer_impl"] = impl


def place_of(checkpoint: PlainCheckpoint, rank: int) -> Place:
    """Where a global rank of the saving job was."""
    layout = checkpoint.about["layout"]
    rest, tp_rank = divmod(rank, layout["tp"])
    if arguments_of(checkpoint.saved).get("use_tp_pp_dp_mapping"):
        return Place(tp_rank, rest % layout["pp"], rest // layout["pp"])
    return Place(tp_rank, *divmod(rest, layout["dp"] * layout["cp"]))
