"""A nested state dict, as people give it to torch.distributed.checkpoint, sorted into named tensors and small values.

A tensor is named by its path, with dots. The model adds no prefix, so its tensors have the names of its state dict.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from layerzero_ckpt.errors import Unsupported, UsageError
from layerzero_ckpt.formats.dcp.flattening import EMA_KEYS, MODEL_KEYS, KeyPath, dotted
from layerzero_ckpt.models.extra_state import EXTRA_STATE
from layerzero_ckpt.sharding.shards import NOTHING, Shard
from layerzero_ckpt.state import user_state
from layerzero_ckpt.state.local_tensor import GlobalTensorSpec, LocalModelState, LocalTensor
from layerzero_ckpt.state.main_params import with_optimizer
from layerzero_ckpt.state.model_walk import refuse_equal_names, refuse_unsavable
from layerzero_ckpt.state.plain import collect_plain_state
from layerzero_ckpt.state.user_state import PerRank, Stateful
from layerzero_ckpt.tensors import dtensor
from optim_state import torch_private
from optim_state.protocols import is_a
from optim_state.state_dict import StateDictOptimizer, trained_names
from optim_state.wrappers import is_optimizer

# Outside a model, a dict whose tensors are all plain and below this size holds small values, such as counters.
_NAMED_FROM_BYTES = 1 << 20
_ALL_RANKS = 0  # as `WriteItem.replicas`: every rank that has a plain tensor should have the same


class StateTree:
    """The leaves of a state dict by their paths. Making one asks each stateful object for its state dict.

    Attributes:
        state: The state dict itself.
        objects: Each stateful object, with the state dict that it gave.
        modules, optimizers, optimizer_dicts, tensors: The leaves of these kinds. Any other is a small value.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise UsageError(
                f"The state must be a dict with strings as keys, not a {type(state).__name__}.",
                remedy='Pass one such as {"model": model, "optimizer": optimizer}.',
            )
        self.state = state
        self.objects: dict[KeyPath, tuple[Stateful, Any]] = {}
        self.modules: dict[KeyPath, nn.Module] = {}
        self.optimizers: dict[KeyPath, Any] = {}
        self.optimizer_dicts: dict[KeyPath, Any] = {}
        self.tensors: dict[KeyPath, torch.Tensor] = {}
        self._add_children(state, ())

    def find_key(self, keys: Collection[str]) -> KeyPath | None:
        """Find the module or the dict of tensors that alone has one of these keys. An earlier key wins."""
        holders = {*self.modules, *(path[:-1] for path in self.tensors)} - {()}
        for key in keys:
            named = [path for path in holders if path[-1] == key]
            if len(named) == 1:
                return named[0]
        return None

    def as_for_dcp(self) -> dict[str, Any]:
        """Return the state with the state dicts that the objects at its top gave, which `dcp.save` would ask for."""
        state = dict(self.state)
        for key in state:
            if (key,) in self.objects:
                _, state[key] = self.objects[key,]
        return state

    def _add_children(self, value: object, path: KeyPath) -> None:
        for key, child in children_of(value):
            self._add(child, (*path, key))

    def _add(self, value: object, path: KeyPath) -> None:
        if isinstance(value, PerRank) or str(path[-1]).endswith(EXTRA_STATE):
            return
        if isinstance(value, torch.Tensor):
            self.tensors[path] = value
        elif isinstance(value, nn.Module):
            self.modules[path] = value
        elif is_optimizer(value):
            self.optimizers[path] = value
        elif user_state.is_stateful(value):
            state_dict = value.state_dict()
            self.objects[path] = value, state_dict
            self._add_container(state_dict, path)
        else:
            self._add_container(value, path)

    def _add_container(self, value: object, path: KeyPath) -> None:
        if trained_names(value):
            self.optimizer_dicts[path] = value
        else:
            self._add_children(value, path)


@dataclasses.dataclass(frozen=True, eq=False)
class NamedState:
    """The part of a state dict that is stored as named tensors.

    Attributes:
        model: All of them but the EMA's.
        ema: The average of the model.
        optimizers: The live ones, and one for each optimizer's state dict.
        module: The model, if the state has it as a live module.
        prefixes: The paths that are the start of tensors' names, dotted.
        paths: The paths of all that is stored in this way.
    """

    model: LocalModelState
    ema: LocalModelState | None
    optimizers: list[Any]
    module: nn.Module | None
    prefixes: list[str]
    paths: frozenset[KeyPath]


def name_tensors(
    tree: StateTree, model_path: KeyPath | None, stored_names: Collection[str] | None = None
) -> NamedState:
    """Give the tensors of a state dict their names, and find this rank's shard of each.

    Args:
        tree: The state dict.
        model_path: Where the model is, whose names get no prefix. None if the state has none.
        stored_names: For a load: the names in the checkpoint. They decide which plain tensors are small values.

    Raises:
        Unsupported: A tensor is of a kind that cannot be saved, or an optimizer comes without its model.
        UsageError: Two tensors get one name.
    """
    loading = stored_names is not None
    ema_path = tree.find_key(EMA_KEYS) if model_path else None
    ema = None
    if ema_path in tree.modules:
        ema = collect_plain_state(tree.modules[ema_path], None, loading=loading, is_ema=True)
    elif ema_path:
        ema = _state_of_tensors({dotted(path[len(ema_path) :]): tree.tensors[path] for path in _below(tree, ema_path)})

    modules = {path: module for path, module in tree.modules.items() if path != ema_path}
    prefix_of = {path: "" if path == model_path else dotted(path) for path in modules}
    of_model = set() if model_path is None else set(_below(tree, model_path))
    of_ema = set(_below(tree, ema_path)) if ema_path else set()
    outside = _named_outside_model(tree, stored_names, has_model=model_path is not None)
    tensors = {}
    for path, tensor in tree.tensors.items():
        name = dotted(path)
        if path in of_model:
            assert model_path is not None
            name = dotted(path[len(model_path) :])
        elif path in of_ema or path not in outside:
            continue
        else:
            prefix_of[path] = name
        if name in tensors:
            raise UsageError(f"Two tensors in the state get the name {name}.", remedy="Put one under another key.")
        tensors[name] = tensor

    names = [{"": prefix_of[path]} for path in modules]
    model = collect_plain_state(list(modules.values()), names, loading=loading)
    model = dataclasses.replace(model, tensors=[*model.tensors, *_state_of_tensors(tensors).tensors])
    refuse_equal_names(model)

    optimizers = list(tree.optimizers.values())
    for path, state_dict in tree.optimizer_dicts.items():
        optimizers.append(StateDictOptimizer(state_dict, _params_of(model, path, trained_names(state_dict))))
    model = with_optimizer(_with_trained(model, optimizers), optimizers)
    paths = {*tree.modules, *tree.optimizers, *tree.optimizer_dicts, *prefix_of, *of_model, *of_ema}
    prefixes = {dotted(path[:1]) if path in tree.tensors else prefix for path, prefix in prefix_of.items()} - {""}
    return NamedState(model, ema, optimizers, modules.get(model_path or ()), sorted(prefixes), frozenset(paths))


def find_model(tree: StateTree) -> KeyPath | None:
    """Find the model in a state dict: under a key such as "model", or else as the tensors at its top."""
    named = tree.find_key(MODEL_KEYS)
    is_flat = not tree.modules and bool(tree.tensors) and all(len(path) == 1 for path in tree.tensors)
    return () if named is None and is_flat else named


def children_of(value: object) -> Iterator[tuple[Any, Any]]:
    """List the keys and the items of a dict, or the positions and the items of a list. Any other value has none."""
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list):
        yield from enumerate(value)


def _below(tree: StateTree, root: KeyPath) -> list[KeyPath]:
    return [path for path in tree.tensors if path[: len(root)] == root]


def _named_outside_model(tree: StateTree, stored_names: Collection[str] | None, *, has_model: bool) -> set[KeyPath]:
    """Choose the tensors that are no small values. A save decides for each dict, and a load follows the checkpoint."""
    holders = set()
    for path, tensor in tree.tensors.items():
        is_large = tensor.numel() * tensor.element_size() >= _NAMED_FROM_BYTES
        is_weight = (tensor.ndim > 1 and not has_model) or (len(path) > 1 and path[-2] in MODEL_KEYS)
        if is_large or is_weight or not _is_plain(tensor):
            holders.add(path[:-1])
    if stored_names is None:
        return {path for path in tree.tensors if path[:-1] in holders}
    return {path for path, tensor in tree.tensors.items() if dotted(path) in stored_names or not _is_plain(tensor)}


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter)


def _state_of_tensors(by_name: Mapping[str, torch.Tensor]) -> LocalModelState:
    """Describe the tensors of a state dict. Those that are one in memory, as tied weights are, are stored once."""
    tensors: dict[object, LocalTensor] = {}
    for name, tensor in by_name.items():
        local = _local_tensor(name, tensor)
        data = local.data
        memory = (data.device, data.data_ptr(), data.dtype, data.shape, data.stride(), local.shard)
        key = memory if data.numel() and not dtensor.is_dtensor(tensor) else name
        first = tensors.setdefault(key, local)
        if first is not local:
            tensors[key] = first._replace(aliases={**first.aliases, name: name})
    return LocalModelState(list(tensors.values()), {}, [], {}, is_layerzero=False)


def _local_tensor(name: str, tensor: torch.Tensor) -> LocalTensor:
    if is_a(tensor, "ShardedTensor"):
        raise Unsupported(f"{name} is a ShardedTensor.", remedy="Pass the FSDP module itself, not its state dict.")
    shape = tuple(tensor.shape)
    whole = Shard.whole(shape)
    shard = whole
    replicas: object = _ALL_RANKS
    if dtensor.is_dtensor(tensor):
        box, replicas = dtensor.local_box(tensor, name)
        shard = Shard.of(box) if box and box.numel else NOTHING
    data = torch_private.local_tensor(tensor)
    refuse_unsavable(name, data)
    return LocalTensor(GlobalTensorSpec(name, shape, whole), name, name, shape, shard, data, tensor, replicas)


def _params_of(model: LocalModelState, path: KeyPath, names: list[str]) -> dict[str, torch.Tensor]:
    """Find the parameters that an optimizer's state dict names, in the nearest model that has them all."""
    params = {}
    for tensor in model.tensors:
        if tensor.param is not None:
            params.update(dict.fromkeys(tensor.all_names, tensor.param))
    prefixes = [name.removesuffix(names[0]) for name in params if f".{name}".endswith(f".{names[0]}")]
    fitting = [prefix for prefix in prefixes if all(prefix + name in params for name in names)]
    for depth in reversed(range(len(path))):
        beside = f"{dotted(path[:depth])}." if depth else ""
        nearest = [prefix for prefix in fitting if prefix.startswith(beside)]
        if len(nearest) > 1 and "" in nearest:
            nearest = [""]
        if len(nearest) == 1:
            return {name: params[nearest[0] + name] for name in names}
    problem = "several models in the state have" if fitting else "no model in the state has"
    raise Unsupported(
        f"{dotted(path)} is an optimizer's state dict, and {problem} its parameters, such as {names[0]}.",
        remedy='Put it beside its model, as in {"actor": {"model": ..., "optimizer": ...}}, or pass both as objects.',
    )


def _with_trained(model: LocalModelState, optimizers: list[Any]) -> LocalModelState:
    """Mark the tensors that an optimizer's state dict has as trainable. Those of a model's state dict do not tell."""
    trained: set[int] = set()
    for optimizer in optimizers:
        if isinstance(optimizer, StateDictOptimizer):
            trained.update(map(id, optimizer.state))
    return model.with_tensors(
        tensor._replace(trainable=True) for tensor in model.tensors if id(tensor.param) in trained
    )
