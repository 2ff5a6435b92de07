"""Every use of a name that torch keeps private, so that a new torch has one place to break.

Each function has a test against real torch objects in tests/optim_state/test_torch_private.py. Those of torch's
packages that are slow to import are imported by the functions that need them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement


# Modules. Their public iterators are slower, leave out what is registered twice, and are overridden by wrappers.


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """Return the parameters that are registered on this module itself, by attribute name."""
    return module._parameters


def own_buffers(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    """Return the buffers that are registered on this module itself, persistent or not, by attribute name."""
    return module._buffers


def child_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Return the module's children by attribute name. A child with two names comes under both."""
    return module._modules


def non_persistent_buffer_names(module: nn.Module) -> Set[str]:
    """Return the names of the module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


def has_state_dict_hooks(module: nn.Module) -> bool:
    """Return whether a hook may change the module's state dict after it is made."""
    return bool(module._state_dict_hooks)


def overrides_saving(module: nn.Module) -> bool:
    """Return whether the module's class decides for itself what the module puts into a state dict."""
    return type(module)._save_to_state_dict is not nn.Module._save_to_state_dict


def own_state_dict(module: nn.Module) -> dict[str, Any]:
    """Return the module's own state dict entries, without its children's and without running its hooks."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", True)
    return state


def customises_loading(module: nn.Module) -> bool:
    """Return whether the module's class or a hook changes how it loads its own entries from a state dict."""
    overrides = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return overrides or bool(module._load_state_dict_pre_hooks)


def load_own_state_dict(module: nn.Module, state: dict[str, Any]) -> None:
    """Have the module, but not its children, load `state`. Entries that are missing or do not fit are passed over."""
    module._load_from_state_dict(state, "", {"version": module._version}, False, [], [], [])


# Tensors


def version_counter(tensor: torch.Tensor) -> int:
    """Return a number that grows with each in-place change of the tensor, or 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def flatten_tensors(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Join tensors of one dtype and device into one flat tensor, with no Python call for each."""
    flat: torch.Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy each source into its target, in one kernel where the device has that."""
    torch._foreach_copy_(list(targets), list(sources))


def sparse_indices_and_values(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a sparse COO tensor's indices and values. The public methods refuse an uncoalesced tensor."""
    return tensor._indices(), tensor._values()


def tensor_rebuilder(*, takes_dtype: bool) -> Callable[..., torch.Tensor]:
    """Return the function that a pickle names for `torch.load` to make a tensor from a storage.

    Its arguments are the storage, the offset, the shape, the strides, requires_grad and the hooks. With
    `takes_dtype`, for dtypes that have no storage class, the dtype follows.
    """
    if takes_dtype:
        return torch._utils._rebuild_tensor_v3
    return torch._utils._rebuild_tensor_v2


# Optimizers


def has_optimizer_state_dict_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether a hook may change the optimizer's state dict after it is made."""
    return bool(getattr(optimizer, "_optimizer_state_dict_post_hooks", None))


def is_hook_table(attribute: str) -> bool:
    """Return whether the optimizer's attribute of this name holds hooks."""
    return attribute.endswith("_hooks")


def overlaps_with_ddp(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether an optimizer is a ZeroRedundancyOptimizer that steps inside DDP's backward pass."""
    return bool(vars(optimizer).get("_overlap_with_ddp"))


# DTensor, FSDP1 and the rest of torch.distributed


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or any other tensor itself. Unlike `to_local()`, it bypasses autograd.

    For its FP8 all-gather, MindSpeed wraps a weight in a subclass. That is left out, since the values inside are dense.
    """
    local: Any = getattr(tensor, "_local_tensor", tensor)
    values: torch.Tensor = local._tensor if type(local).__name__ == "PreQuantWeight" else local
    return values


def local_shape_and_offset(
    shape: torch.Size, mesh: DeviceMesh, placements: Sequence[Placement]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shape of this rank's shard of a DTensor, and where that shard starts in the whole tensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    local_shape, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(map(int, local_shape)), tuple(map(int, offset))


def flat_handle(module: nn.Module) -> Any:
    """Return the flat-parameter handle of an FSDP1 or LayerZeRO3 unit, or None for any other module."""
    handle = vars(module).get("_handle")
    return handle if hasattr(handle, "flat_param") else None


def is_flat_parameter(param: torch.Tensor) -> bool:
    """Return whether FSDP1 or LayerZeRO3 has joined a unit's parameters into this parameter."""
    return hasattr(param, "_fqns")


def flat_parameter_names(flat: Any) -> Sequence[str]:
    """Return the names, within their unit, of the parameters that a flat parameter joins."""
    names: Sequence[str] = flat._fqns
    return names


def flat_parameter_originals(flat: Any) -> Sequence[nn.Parameter]:
    """Return the parameters that a flat parameter joins, in the order of their names.

    Empty without `use_orig_params`.
    """
    return flat._params or ()


class FlatMember(NamedTuple):
    """One of the parameters that a flat parameter joins, and this rank's range of it."""

    registrations: list[tuple[nn.Module, str]]  # each module that has it, with the attribute's name
    shape: torch.Size
    start: int  # the range's first element, counted in this parameter
    offset_in_shard: int  # the same element, counted in this rank's shard of the flat parameter
    numel_in_shard: int


def flat_parameter_members(flat: Any) -> list[FlatMember]:
    """Return the parameters that a flat parameter joins, in the order of their names."""
    members = {}
    for (attribute, owner, _), shape, info in zip(flat._param_infos, flat._shapes, flat._shard_param_infos):
        own_range = (0, 0, 0)
        if info.in_shard:
            own_range = (info.intra_param_start_idx, info.offset_in_shard, info.numel_in_shard)
        members[id(owner), attribute] = FlatMember([(owner, attribute)], shape, *own_range)
    for attribute, owner, _, first_attribute, first_owner, _ in flat._shared_param_infos:
        members[id(first_owner), first_attribute].registrations.append((owner, attribute))
    return list(members.values())


def fsdp_wraps_dtensors(handle: Any) -> bool:
    """Return whether an FSDP1 unit has flattened parameters that were already cut by tensor parallelism."""
    return any(extension is not None for extension in handle.flat_param._param_extensions)


def fsdp_replica_group(unit: nn.Module) -> torch.distributed.ProcessGroup | None:
    """Return the group of ranks that hold this rank's shard of an FSDP1 unit, or None if it is fully sharded."""
    handle = flat_handle(unit)
    group: torch.distributed.ProcessGroup | None = handle.process_group
    if handle.uses_sharded_strategy:
        return getattr(unit, "_inter_node_pg", None)
    return group


def fsdp_reshard(handle: Any) -> None:
    """Make an FSDP1 flat parameter this rank's up-to-date shard. A forward pass alone may leave it gathered."""
    flat = handle.flat_param
    if hasattr(flat, "_local_shard") and flat.data_ptr() != flat._local_shard.data_ptr():
        handle.reshard(True)
        handle.post_reshard()
        handle._prefetched = False
    if flat._params:
        handle._writeback_orig_params()  # in case an optimizer has rebound a parameter's data


def fsdp_drop_gathered(handle: Any) -> None:
    """Have an FSDP1 unit gather its parameters again at the next forward pass."""
    handle._prefetched = False
    for name in ("_full_param_padded", "_full_prec_full_param_padded"):
        gathered = getattr(handle.flat_param, name, None)
        if gathered is not None:
            gathered.untyped_storage().resize_(0)  # FSDP gathers again when it finds this empty


def ignored_parameters(module: nn.Module) -> Set[nn.Parameter] | None:
    """Return the parameters that an FSDP1 or LayerZeRO3 wrapper leaves unsharded, or None for any other module."""
    return vars(module).get("_ignored_params")


def default_store() -> Store:
    """Return the key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def timeout_of(group: Any) -> float | None:
    """Return the seconds after which a process group gives up a collective, or None if its backend does not tell."""
    for device in getattr(group, "_device_types", ()):
        with suppress(AttributeError, RuntimeError, TypeError):
            return float(group._get_backend(device).options._timeout.total_seconds())
    return None


def dcp_storage_info(relative_path: str, offset: int, length: int) -> object:
    """Return the record by which a DCP `.metadata` file says in which file, and where in it, an item lies."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(relative_path, offset, length)


def is_flattenable(tensor: object) -> bool:
    """Return whether the tensor is of a subclass that can be taken apart into inner tensors, as torchao's are."""
    return type(tensor) is not torch.Tensor and hasattr(type(tensor), "__tensor_flatten__")


def flatten_subclass(tensor: Any) -> tuple[dict[str, torch.Tensor], object]:
    """Return a flattenable tensor's inner tensors by name, and the context that is needed to rebuild it."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def unflatten_subclass(
    kind: Any, inner: Mapping[str, torch.Tensor], context: object, shape: Sequence[int], stride: Sequence[int]
) -> torch.Tensor:
    """Rebuild a tensor of the class `kind` from what `flatten_subclass` returned."""
    tensor: torch.Tensor = kind.__tensor_unflatten__(inner, context, shape, stride)
    return tensor


def tensor_without_data(subclass: type[torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """Return a CPU tensor of a subclass whose `__torch_dispatch__` does all the work."""
    return torch.Tensor._make_wrapper_subclass(subclass, shape, dtype=dtype, device=torch.device("cpu"))


def calls_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether an optimizer's step calls its hooks.

    It does not if torch's own class did not set it up, or if its `step` has been replaced since.
    """
    steps = (type(optimizer).step, optimizer.step)  # a scheduler's wrapper of the second keeps the mark
    return hasattr(optimizer, "_optimizer_step_pre_hooks") and all(getattr(step, "hooked", False) for step in steps)


def step_hooks(optimizer: torch.optim.Optimizer) -> list[object]:
    """Return the hooks that this optimizer calls before its step."""
    return list(optimizer._optimizer_step_pre_hooks.values())


def add_first_step_hook(optimizer: torch.optim.Optimizer, hook: Callable[..., None]) -> None:
    """Add a hook that the optimizer calls before its step, and before its other hooks."""
    handle = optimizer.register_step_pre_hook(hook)
    hooks: Any = optimizer._optimizer_step_pre_hooks
    hooks.move_to_end(handle.id, last=False)
