"""A base's weights in the form that the job's model needs: as transformers holds them, and quantised or not."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models.quantisation import is_parameter
from layerzero_ckpt.models.transformers_names import HfModel, as_loaded
from layerzero_ckpt.models.wrapper_names import bare_name
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.state.local_tensor import LocalModelState


def as_transformers_loads(
    coordinator: Coordinator, folder: Checkpoint, model: HfModel, local_model: LocalModelState
) -> Checkpoint:
    """Return a Hugging Face folder with the tensors that `from_pretrained` would give this model.

    All ranks must call this.
    """
    own_names: set[str] = set()
    for tensor in local_model.tensors:
        own_names.update(map(bare_name, tensor.all_names))
    names: set[str] = coordinator.all_reduce(lambda: own_names, lambda by_rank: set().union(*by_rank))
    tensors, other_head = coordinator.run_on_all(lambda: as_loaded(model, names, folder.tensors[MODEL]))
    if other_head and coordinator.is_rank_0:
        log.warning("%s has the head of another class, which is left out: %s", folder.location, format_list(other_head))
    return folder.with_weights(tensors)


def with_weights_for_job(coordinator: Coordinator, base: Checkpoint, model: LocalModelState) -> Checkpoint:
    """Return a quantised base with plain weights, unless the job is quantised too. All ranks must call this.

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
