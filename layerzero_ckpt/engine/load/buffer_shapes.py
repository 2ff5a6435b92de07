"""Buffers that take their shape from the checkpoint, as those of quantisation observers do."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence

import torch
from torch import nn

from layerzero_ckpt.engine.load.matcher import Matcher
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.state.local_tensor import LocalModelState, LocalTensor
from optim_state import torch_private


def with_stored_shapes(matcher: Matcher, checkpoints: Sequence[Checkpoint]) -> LocalModelState:
    """Return the model with new tensors for the buffers that take a stored shape. Modules get them after the load."""
    resized = []
    after_load = []
    for tensor in matcher.model.tensors:
        if tensor.buffer_of is None or tensor.shard != Shard.whole(tensor.local_shape):
            continue
        match = matcher.find(tensor, checkpoints)
        if match is None:
            continue
        module, attribute = tensor.buffer_of
        shape = match.checkpoint.tensors[MODEL][match.name].shape
        if shape != tensor.spec.shape and _resizes_itself(module, attribute, shape):
            resized.append(_with_shape(tensor, shape))
            after_load.append(functools.partial(setattr, module, attribute, resized[-1].data))
    return matcher.model.with_tensors(resized, after_load)


def _with_shape(tensor: LocalTensor, shape: Shape) -> LocalTensor:
    with torch.inference_mode(tensor.data.is_inference()):
        data = tensor.data.new_empty(shape)
    whole = Shard.whole(shape)
    spec = tensor.spec._replace(shape=shape, region=whole)
    return tensor._replace(spec=spec, data=data, shard=whole, local_shape=shape)


def _resizes_itself(module: nn.Module, attribute: str, shape: Shape) -> bool:
    """Return whether a module resizes a buffer when it loads one of this shape. A scratch copy is asked."""
    if not torch_private.customises_loading(module):
        return False
    shared = {id(member): member for member in (*module.parameters(recurse=False), *module.children())}
    try:
        scratch = copy.deepcopy(module, shared)
        state = {name: buffer.clone() for name, buffer in scratch.named_buffers(recurse=False)}
        state[attribute] = state[attribute].new_zeros(shape)
        torch_private.load_own_state_dict(scratch, state)
    except Exception:  # the module's own code refuses, so the load reports the other shape
        return False
    return tuple(scratch.get_buffer(attribute).shape) == shape
