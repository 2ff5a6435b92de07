"""What a save leaves out, as MindSpeed's own save does: frozen encoders, and under LoRA the base model."""

from __future__ import annotations

import os
from collections.abc import Container
from typing import NamedTuple

import torch

from layerzero_ckpt.engine.load.options import matches_any
from layerzero_ckpt.engine.save.snapshot import ignored_by_wrapper
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import layerzero, mindspeed_llm, mindspeed_mm, versions
from layerzero_ckpt.models.wrapper_names import bare_name, is_adapter
from layerzero_ckpt.state.local_tensor import LocalModelState, LocalTensor


class LoadedBase(NamedTuple):
    """The checkpoint that gave the run its frozen weights."""

    place: str
    replaced: frozenset[str] = frozenset()  # the bare names of the tensors that a second checkpoint then gave


def base_to_rely_on(base: LoadedBase | None, flags: versions.CheckpointFlags) -> LoadedBase | None:
    """Return the base if saves are to leave the frozen weights to it, or None if they must hold the whole model."""
    saves_only_adapters = mindspeed_llm.filters_adapters() or mindspeed_mm.filters_adapters()
    if base is None or not saves_only_adapters or layerzero.is_enabled():  # LayerZero's own save has no filter
        return None
    roots = filter(None, (flags.save, flags.non_persistent_root(flags.save), flags.local_folder))
    if any(_is_in_root(base.place, root) for root in roots):  # a later save may replace it, or prune it
        return None
    return base


def tensors_to_leave_out(
    model: LocalModelState, base: LoadedBase | None, must_save: Container[str]
) -> dict[str, torch.dtype]:
    """Return the names of the tensors that a save leaves out, each with the dtype in which it equals its source."""
    dtypes = ignored_by_wrapper(model)
    dtypes.update({tensor.name: tensor.data.dtype for tensor in mindspeed_mm.frozen_encoders(model)})
    if base is not None:
        downcasts = mindspeed_mm.downcasts()
        for tensor in model.tensors:
            if tensor.name not in dtypes and _came_from(base, tensor):
                was_rounded = downcasts and tensor.data.dtype == torch.float32
                dtypes[tensor.name] = torch.bfloat16 if was_rounded else tensor.data.dtype
    return {name: dtype for name, dtype in dtypes.items() if name not in must_save}


def _came_from(base: LoadedBase, tensor: LocalTensor) -> bool:
    if tensor.param is None or tensor.trainable or is_adapter(tensor.name):
        return False
    bare = bare_name(tensor.name)
    may_lack = getattr(versions.get_args(), "layerzero_allow_missing", ())
    return bare not in base.replaced and not matches_any(tensor.name, may_lack) and not matches_any(bare, may_lack)


def _is_in_root(place: str, root: str) -> bool:
    """Return whether a path lies anywhere below a root, as in its folder of non-persistent checkpoints."""
    real_root = _real_path(root)
    return os.path.commonpath([_real_path(place), real_root]) == real_root


def _real_path(path: str) -> str:
    return os.path.realpath(str(locate(path)))
