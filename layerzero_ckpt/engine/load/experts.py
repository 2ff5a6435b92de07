"""Before a load matches names: the checkpoints' experts, packed or separate as the job has them."""

from __future__ import annotations

from collections.abc import Sequence

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.expert_forms import ExpertForms, in_forms
from layerzero_ckpt.models.megatron.experts import is_routed, is_scratch
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.state.local_tensor import LocalModelState


def with_experts_of_job(
    coordinator: Coordinator, checkpoints: Sequence[Checkpoint], model: LocalModelState
) -> list[Checkpoint]:
    """Steps of all ranks, since each sees only its own pipeline stage, and all must judge the same names."""
    if not any(is_routed(name) for checkpoint in checkpoints for name in checkpoint.tensors[MODEL]):
        return list(checkpoints)
    shapes = {name: tensor.spec.shape for tensor in model.tensors for name in tensor.all_names}
    forms = coordinator.all_reduce(lambda: ExpertForms.of(shapes), ExpertForms.merged)
    return coordinator.run_on_all(lambda: [in_forms(_without_scratch(checkpoint), forms) for checkpoint in checkpoints])


def _without_scratch(checkpoint: Checkpoint) -> Checkpoint:
    """Format 1 stored these."""
    weights = checkpoint.tensors[MODEL]
    kept = {name: tensor for name, tensor in weights.items() if not is_scratch(name)}
    return checkpoint if len(kept) == len(weights) else checkpoint.with_weights(kept)
