"""What Megatron's two formats store besides tensors: arguments, counters and the layout."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from layerzero_ckpt.formats.metadata import TP_PP_DP, CheckpointMetadata, ParallelLayout
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.models.megatron.arguments import SAMPLE_COUNTERS, Arguments
from layerzero_ckpt.models.megatron.names import impl_of
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.serialization.values import decode

_TRAIN_STATE = "train_state.pt"


class CommonState(NamedTuple):
    """The values that all ranks of a save share. `layout` is that of `metadata`."""

    metadata: CheckpointMetadata
    layout: ParallelLayout
    state: StoredState


class RankPosition(NamedTuple):
    """A rank's place in tensor and pipeline parallelism. `replica` runs over data and context parallelism."""

    tp: int
    pp: int
    replica: int


def read_common(
    folder: Location, document: Mapping[str, Any], sizes: Mapping[str, int], names: Iterable[str]
) -> CommonState:
    """Gather the values that all ranks share.

    Args:
        folder: The iteration's folder.
        document: The dict that Megatron saved, or any one rank's.
        sizes: The size of each kind of parallelism, as from `parallel_sizes`.
        names: The names of the weights.

    Returns:
        The metadata, and the training state, still unread.
    """
    stored = StoredState.from_document(document)
    state = stored.only("args", "scheduler", "flops", "checkpoint_version", "hf_config", "model_files")
    args = stored.arguments()
    if (folder / _TRAIN_STATE).stat():
        args.update(_latest_counters(folder / _TRAIN_STATE, args))
        if stored.arguments():
            state = state.with_fields(args=argparse.Namespace(**args))
    layout = _layout(args, sizes)
    metadata = CheckpointMetadata(
        iteration=stored.iteration,
        layout=layout,
        samples=args.get("consumed_train_samples"),
        transformer_impl=impl_of(names),
    )
    return CommonState(metadata, layout, state)


def position_of(layout: ParallelLayout, rank: int) -> RankPosition:
    """Return where a global rank of the saving job was."""
    rest, tp_rank = divmod(rank, layout.tp)
    if layout.order == TP_PP_DP:
        replica, pp_rank = divmod(rest, layout.pp)
    else:
        replicas = (layout.dp or 1) * layout.cp
        pp_rank, replica = divmod(rest, replicas)
    return RankPosition(tp_rank, pp_rank, replica)


def _latest_counters(file: Location, args: Arguments) -> dict[str, int]:
    """Return the latest counters of the run's progress.

    From 0.21 the counters in the arguments are stale. In 0.20 those in this file restart at each resume.
    """
    train_state = decode(Archive(file).document, "the train state")
    return {name: max(int(train_state[name]), args.get(name) or 0) for name in SAMPLE_COUNTERS if name in train_state}


def _layout(args: Arguments, sizes: Mapping[str, int]) -> ParallelLayout:
    ranks_per_replica = sizes["tp"] * sizes["pp"] * sizes["cp"]
    world_size = int(args.get("world_size") or ranks_per_replica * sizes["ep"])
    return ParallelLayout(
        world_size,
        tp=sizes["tp"],
        pp=sizes["pp"],
        dp=max(1, world_size // ranks_per_replica),
        cp=sizes["cp"],
        ep=sizes["ep"],
        vp=sizes["vp"],
        order=TP_PP_DP if args.get("use_tp_pp_dp_mapping") else None,
    )
