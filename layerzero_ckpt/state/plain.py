"""The model of a plain PyTorch job: its tensors are whole but for what a wrapper cuts, and `names=` may rename them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.state.local_tensor import GlobalTensorSpec, LocalModelState, SpecResolver
from layerzero_ckpt.state.model_walk import AVERAGED_COUNT, AVERAGED_MODEL, collect_local_state
from optim_state.protocols import OptimizerLike, is_a

Models = nn.Module | Sequence[nn.Module]
Names = Mapping[str, str] | Sequence[Mapping[str, str]] | None  # one mapping for all modules, or one for each

_whole = functools.lru_cache(maxsize=4096)(Shard.whole)


def collect_plain_state(
    model: Models, names: Names, optimizer: OptimizerLike | None = None, *, loading: bool = False, is_ema: bool = False
) -> LocalModelState:
    """Find all that this rank holds of the `model` that a `Checkpointer` is given, renamed by `names`.

    Raises:
        UsageError: `names` does not fit the model.
    """
    chunks = chunks_of(model)
    if names is None or isinstance(names, Mapping):
        mappings = [names or {}] * len(chunks)
    else:
        mappings = [mapping or {} for mapping in names]
    if len(mappings) != len(chunks):
        raise UsageError(f"names has {len(mappings)} mappings for {len(chunks)} modules.")
    resolvers = [_resolver(mapping) for mapping in mappings]
    state = collect_local_state(chunks, resolvers, optimizer, loading=loading, is_ema=is_ema)
    if isinstance(names, Mapping):
        _refuse_unused_names(state, names)
    return state


def chunks_of(model: Models) -> list[nn.Module]:
    """Return a model as a list of modules, whether it was given as one or as several."""
    if isinstance(model, list | tuple):
        return list(model)
    return [model]  # type: ignore[list-item]  # the walk refuses what is no module


def averaged_counts(ema: Models | None) -> Iterator[torch.Tensor]:
    """Yield the step counter of each of torch's `AveragedModel`s in `ema=`."""
    if ema is None:
        return
    for chunk in chunks_of(ema):
        for module in chunk.modules():
            if is_a(module, AVERAGED_MODEL):
                yield module.get_buffer(AVERAGED_COUNT)


def _resolver(names: Mapping[str, str]) -> SpecResolver:
    """Return a resolver that renames by `names`, whose keys are tensors or whole modules. "" is the model itself."""
    innermost_first = sorted(names.items(), reverse=True)
    prefixes = [(_as_prefix(local), _as_prefix(whole)) for local, whole in innermost_first]

    def global_name(name: str) -> str:
        if name in names:
            return names[name]
        for local_prefix, global_prefix in prefixes:
            if name.startswith(local_prefix):
                return global_prefix + name.removeprefix(local_prefix)
        return name

    def resolve(name: str, shape: Shape) -> GlobalTensorSpec:
        return GlobalTensorSpec(global_name(name) if names else name, shape, _whole(shape))

    return resolve


def _as_prefix(module_name: str) -> str:
    return f"{module_name}." if module_name else ""


def _refuse_unused_names(state: LocalModelState, names: Mapping[str, str]) -> None:
    targets = {name for name in names.values() if name}
    if not targets:
        return
    prefixes = tuple(map(_as_prefix, targets))
    for tensor in state.tensors:
        if any(name in targets or name.startswith(prefixes) for name in tensor.all_names):
            return
    raise UsageError(f"names= maps {format_list(names)}, but the model has no such tensor or module.")
