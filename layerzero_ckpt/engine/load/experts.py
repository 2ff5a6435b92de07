"""The view of a checkpoint in which the experts are packed or separate as they are in the job."""

from __future__ import annotations

from collections.abc import Sequence

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.state.local_tensor import LocalModelState


def with_experts_of_job(
    coordinator: Coordinator, checkpoints: Sequence[Checkpoint], model: LocalModelState
) -> list[Checkpoint]:
    """Return the checkpoints with their experts in the job's form.

    All ranks must call this, since each sees one stage.
    """
    names = []
    for checkpoint in checkpoints:
        names += [name for name in checkpoint.tensors[MODEL] if ".experts." in name]
    if not names:
        return list(checkpoints)
    from layerzero_ckpt.formats.expert_forms import ExpertForms, in_forms
    from layerzero_ckpt.models.megatron.experts import is_scratch

    scratch = set(filter(is_scratch, names))  # format 1 stored these
    shapes = {}
    for tensor in model.tensors:
        shapes.update(dict.fromkeys(tensor.all_names, tensor.spec.shape))
    forms = coordinator.all_reduce(lambda: ExpertForms.of(shapes), ExpertForms.merged)

    def convert_all() -> list[Checkpoint]:
        return [in_forms(_without(checkpoint, scratch), forms) for checkpoint in checkpoints]

    return coordinator.run_on_all(convert_all)


def _without(checkpoint: Checkpoint, names: set[str]) -> Checkpoint:
    weights = checkpoint.tensors[MODEL]
    kept = {name: tensor for name, tensor in weights.items() if name not in names}
    if len(kept) == len(weights):
        return checkpoint
    return checkpoint.with_weights(kept)
