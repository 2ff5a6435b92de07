"""The non-persistent buffers that a model of transformers computes from its config, such as RoPE's frequencies."""

from __future__ import annotations

import copy
import threading
from typing import Any

import torch
from torch import nn

from layerzero_ckpt.state.library_model import transformers_model
from layerzero_ckpt.state.plain import Models
from optim_state import torch_private


def buffers_by_config(model: Models) -> dict[str, torch.Tensor]:
    """Build the job's model once more without weights, and return its non-persistent buffers by name.

    The result is empty for any other kind of model, and lacks the buffers that are drawn at random.
    """
    live: Any = transformers_model(model)
    if live is None:
        return {}
    with torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        buffers = _build_buffers(live)
        if torch.equal(before, torch.get_rng_state()):
            return buffers
        again = _build_buffers(live)
    return {name: buffer for name, buffer in buffers.items() if name in again and torch.equal(buffer, again[name])}


def _build_buffers(live: Any) -> dict[str, torch.Tensor]:
    thread = threading.current_thread()

    def without_memory(module: nn.Module, name: str, param: nn.Parameter | None) -> Any:
        if param is None or param.is_meta or threading.current_thread() is not thread:
            return None
        return nn.Parameter(param.to("meta"), param.requires_grad)

    # FSDP2 gives a model a class of its own, which cannot be built.
    kind = next(each for each in type(live).__mro__ if _is_own(each))
    try:
        with nn.modules.module.register_module_parameter_registration_hook(without_memory), torch.device("cpu"):
            fresh = kind(copy.deepcopy(live.config))
    except Exception:  # a class that needs more than its config
        return {}
    buffers = {}
    for prefix, module in fresh.named_modules():
        for attribute in torch_private.non_persistent_buffer_names(module):
            buffer = torch_private.own_buffers(module).get(attribute)
            if buffer is not None and not buffer.is_meta:
                buffers[f"{prefix}.{attribute}".removeprefix(".")] = buffer
    return buffers


def _is_own(kind: type) -> bool:
    return not any(base.__name__ == "FSDPModule" for base in kind.__mro__)
