"""A quantised base: a job gets its plain weights, unless the job's own layers are quantised too."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.models.quantisation import is_parameter
from layerzero_ckpt.state.local_tensor import LocalModelState


def with_weights_for_job(coordinator: Coordinator, base: Checkpoint, model: LocalModelState) -> Checkpoint:
    """Return a base with its weights in the form that the job's model has. Steps of all ranks.

    Raises:
        Unsupported: The job needs plain weights, and the base's cannot be worked out.
    """
    if base.quantisation is None:
        return base
    if coordinator.all_true(not any(is_parameter(tensor.name) for tensor in model.tensors)):
        base.require_plain_weights()
        return base
    as_stored = base.with_weights(base.quantisation.stored)
    return dataclasses.replace(as_stored, under_own_names=as_stored if base.under_own_names else None)
