"""The RNG states of a run's ranks, under the keys of Megatron's distributed format."""

from __future__ import annotations

from collections import defaultdict

from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.megatron.state import position_of
from layerzero_ckpt.formats.metadata import ParallelLayout
from layerzero_ckpt.formats.torch_dist.keys import RNG, object_key
from layerzero_ckpt.formats.training_state import RngState, StoredState, TrainingState


def rng_objects(checkpoint: Checkpoint, layout: ParallelLayout) -> dict[str, object]:
    """Return the stored RNG states by key, or nothing unless the source has those of every rank of this layout."""
    if layout != checkpoint.metadata.layout:
        return {}
    by_stage: dict[tuple[int, int], list[RngState]] = defaultdict(list)  # by PP and TP rank, one for each replica
    is_by_data_rank = False
    for rank in range(layout.world_size):
        saved = checkpoint.training_state("rng_states", rank=rank).rng_states
        if not saved:
            return {}
        position = position_of(layout, rank)
        is_by_data_rank = len(saved) > 1  # under --data-parallel-random-init
        by_stage[position.pp, position.tp].append(saved[position.replica // layout.cp if is_by_data_rank else 0])

    # Megatron 0.21 asks for each replica's own RNG state, and earlier releases give all replicas the same list.
    by_replica = {}
    for_all_replicas = {}
    for stage, replicas in by_stage.items():
        listed = replicas[:: layout.cp] if is_by_data_rank else replicas[:1]
        for_all_replicas[object_key(RNG, stage, (layout.pp, layout.tp))] = _stored(listed)
        for number, own in enumerate(replicas):
            key = object_key(RNG, (*stage, number), (layout.pp, layout.tp, len(replicas)))
            by_replica[key] = _stored([own] * len(listed))
    return by_replica | for_all_replicas


def _stored(rng_states: list[RngState]) -> object:
    return [StoredState.of(TrainingState(rng_states=rng_states)).fields["rng_states"]]
