"""A checkpoint's optimizer for whole parameters, as an output without ranks holds it."""

from __future__ import annotations

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.messages import log
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors import composite_state
from optim_state.groups import SavedParam
from optim_state.state_spec import is_portable

_REMEDY = "Pass --part model to convert the weights alone."


def whole_optimizer(checkpoint: Checkpoint) -> dict[str, SavedParam]:
    """Read the optimizer's entry for each whole parameter. Empty if there is no optimizer state.

    Raises:
        Unsupported: Some state belongs to one rank's shard, or is more than plain tensors.
    """
    metadata = checkpoint.metadata
    if not metadata.has_optimizer:
        if metadata.optimizer_unavailable_reason:
            log.warning("The output has no optimizer state. %s", metadata.optimizer_unavailable_reason)
        return {}
    wanted = {name: Shard.whole(tensor.shape) for name, tensor in checkpoint.state_dict().items()}
    trained = checkpoint.saved_params(wanted)
    for name, saved in trained.items():
        if saved.has_extras or not all(map(_is_ordinary, saved.values.values())):
            raise Unsupported(
                f"{checkpoint.location}: the optimizer of {name} has state that the output cannot hold: a wrapper's, "
                "or sparse, quantised or distributed tensors.",
                remedy=_REMEDY,
            )
        for key, value in saved.values.items():
            if not saved.same_shard and not is_portable(key, value):
                raise Unsupported(
                    f"{checkpoint.location}: the optimizer's {key!r} of {name} belongs to one rank's shard, "
                    "and cannot be joined.",
                    remedy=_REMEDY,
                )
    return trained


def _is_ordinary(value: object) -> bool:
    return not composite_state.is_packed(value) and not getattr(value, "is_sparse", False)
