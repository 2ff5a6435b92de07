"""`_extra_state`: the one entry of a state dict in which a module may keep any value."""

import io

import torch

from layerzero_ckpt.tensors.lazy import LazyTensor

EXTRA_STATE = "_extra_state"


def is_empty(value: object) -> bool:
    """Return whether a module's extra state, live or stored, says nothing.

    Megatron gives most modules such an entry.
    """
    if isinstance(value, io.BytesIO):
        return not value.getbuffer().nbytes
    if isinstance(value, torch.Tensor):
        return not value.numel()
    if isinstance(value, LazyTensor):
        return not value.numel
    return value is None
