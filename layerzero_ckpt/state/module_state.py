"""What a module's own state_dict() adds to its parameters and buffers, by an override or a hook."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from layerzero_ckpt.models.extra_state import EXTRA_STATE
from optim_state import torch_private
from optim_state.names import clean, is_wrapper_child

_LARGEST_COUNTER = 16  # elements


class CustomModule(NamedTuple):
    """A module whose state dict is of its own making."""

    prefix: str  # of its tensors' global names
    module: nn.Module
    entries: Mapping[str, object]  # what it adds, by its own keys


def customises_state_dict(module: nn.Module) -> bool:
    """Return whether the module's state dict may hold more than its tensors, and can be asked for.

    Wrappers that only pass the call on do not count, nor do flat parameters, for which it takes collectives.
    """
    overrides = type(module).state_dict is not nn.Module.state_dict or "state_dict" in vars(module)
    if not overrides and not torch_private.has_state_dict_hooks(module):
        return False
    if any(is_wrapper_child(module, name) for name in torch_private.child_modules(module)):
        return False
    return not any(map(torch_private.flat_handle, module.modules()))


def added_entries(module: nn.Module) -> dict[str, object]:
    """Return the entries of the module's state dict that are neither its parameters and buffers nor made from them."""
    try:
        state = module.state_dict()
    except (NotImplementedError, TypeError):  # it offers no state dict, or none without further arguments
        return {}
    own_tensors = itertools.chain(module.named_parameters(remove_duplicate=False), _persistent_buffers(module))
    address_by_name = {clean(name): _storage_address(tensor) for name, tensor in own_tensors}
    own_addresses = set(address_by_name.values())
    shown_addresses = set()
    added = {}
    for key, value in state.items():
        if key in address_by_name:
            shown_addresses.add(address_by_name[key])
        elif isinstance(value, torch.Tensor) and _storage_address(value) in own_addresses:
            shown_addresses.add(_storage_address(value))
        elif not key.endswith(EXTRA_STATE):
            added[key] = value
    if all(_storage_address(param) in shown_addresses for param in module.parameters()):
        return added
    return _without_derived_weights(module, added)


def load_entries(module: nn.Module, entries: Mapping[str, object]) -> None:
    """Have the module load its own state dict, with these entries changed."""
    state = module.state_dict()
    state.update(entries)
    if "strict" in inspect.signature(module.load_state_dict).parameters:
        module.load_state_dict(state, strict=False)
    else:
        module.load_state_dict(state)


def _without_derived_weights(module: nn.Module, entries: Mapping[str, object]) -> dict[str, object]:
    """Return the entries without large tensors that may be fused or cast copies of the module's weights."""
    attributes = {_storage_address(value) for value in vars(module).values() if isinstance(value, torch.Tensor)}

    def may_be_derived(value: object) -> bool:
        if not isinstance(value, torch.Tensor):
            return False
        return value.numel() > _LARGEST_COUNTER and _storage_address(value) not in attributes

    return {key: value for key, value in entries.items() if not may_be_derived(value)}


def _persistent_buffers(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for path, owner in module.named_modules(remove_duplicate=False):
        for name, buffer in torch_private.own_buffers(owner).items():
            if buffer is not None and name not in torch_private.non_persistent_buffer_names(owner):
                yield f"{path}.{name}".lstrip("."), buffer


def _storage_address(tensor: torch.Tensor) -> int:
    local = torch_private.local_tensor(tensor)
    if local.layout == torch.strided:
        return local.untyped_storage().data_ptr()
    return id(tensor)
