"""The walk through a wrapped model that finds its parameters, buffers and extra state."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence

import torch
import torch.distributed as dist
from torch import nn

from layerzero_ckpt.errors import Unsupported, UsageError
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.extra_state import EXTRA_STATE
from layerzero_ckpt.sharding.assignment import ReplicaPolicy
from layerzero_ckpt.sharding.boxes import Box, Shape
from layerzero_ckpt.sharding.shards import NOTHING, Shard
from layerzero_ckpt.state import flat_param, module_state
from layerzero_ckpt.state.flat_param import FlatShare
from layerzero_ckpt.state.local_tensor import (
    ExtraStateOwner,
    GlobalTensorSpec,
    LocalModelState,
    LocalTensor,
    SpecResolver,
)
from layerzero_ckpt.state.main_params import with_optimizer
from layerzero_ckpt.state.module_state import CustomModule
from layerzero_ckpt.tensors import dtensor
from layerzero_ckpt.tensors.garbage import without_garbage_collection
from optim_state import torch_private
from optim_state.names import walk
from optim_state.protocols import OptimizerLike, is_a

AVERAGED_MODEL = "AveragedModel"  # torch's: a wrapper around EMA weights, but an ordinary module inside a model
AVERAGED_COUNT = "n_averaged"  # its own buffer
_QUANTIZED_CLASSES = ("QuantizedTensor", "Params4bit", "Int8Params")
_select = functools.lru_cache(maxsize=4096)(Shard.select)


@without_garbage_collection()
def collect_local_state(
    chunks: Sequence[nn.Module],
    resolvers: Sequence[SpecResolver],
    optimizer: OptimizerLike | None = None,
    *,
    loading: bool = False,
    is_ema: bool = False,
) -> LocalModelState:
    """Find all that this rank holds of a model. A wrapper that was left with gathered parameters is resharded.

    Args:
        chunks: The modules of this rank, as wrapped.
        resolvers: For each chunk, what tells where its tensors belong in the whole model.
        optimizer: The job's, whose fp32 masters are the true weights where it has any.
        loading: Also have the wrappers drop what they have prefetched, since the weights are about to change.
        is_ema: The chunks are the average of a model.

    Raises:
        UsageError: A chunk is no module, or two tensors get one name.
        Unsupported: A tensor is of a kind that cannot be saved, or a module hides state.
    """
    walker = _Walker(loading=loading, is_ema=is_ema)
    for chunk, resolver in zip(chunks, resolvers, strict=True):
        if not isinstance(chunk, nn.Module):
            if is_ema:
                what = "ema= (other kinds of EMA go into state=)"
            else:
                what = "The model"
            raise UsageError(f"{what} must be a torch.nn.Module or a list of them, not a {type(chunk).__name__}.")
        walker.visit(chunk, resolver)
    model = walker.result()
    refuse_equal_names(model)
    return with_optimizer(model, optimizer)


class _Walker:
    """A collector of what the modules hold. It visits a wrapper first, to learn how the modules inside are cut."""

    def __init__(self, *, loading: bool, is_ema: bool) -> None:
        self._loading = loading
        self._is_ema = is_ema
        # What has been found. A tensor is known by the id() of its parameter, buffer or flat share.
        self._tensors: dict[int, LocalTensor] = {}
        self._aliases: dict[int, dict[str, str]] = defaultdict(dict)
        self._extra_state: dict[str, ExtraStateOwner] = {}
        self._custom_modules: list[CustomModule] = []
        self._unsaved_buffers: dict[str, torch.Tensor] = {}
        self._after_load: list[Callable[[], None]] = []
        self._forward_changes_weights = False
        # What wrappers have told.
        self._is_layerzero = False
        self._flat_shares: dict[int, dict[str, FlatShare]] = {}  # by the id() of a module, then by attribute
        self._all_shares: list[FlatShare] = []  # kept alive, so that no later one gets the same id()
        self._ignored: set[int] = set()
        self._ddp_replicas: dict[int, Hashable] = {}

    def visit(self, chunk: nn.Module, resolve: SpecResolver) -> None:
        covered_prefix = None  # the modules below it need not be asked for their state dicts
        wrapper_classes = [AVERAGED_MODEL] if self._is_ema else []
        for module, wrapped_prefix, prefix in walk(chunk, also=wrapper_classes):
            self._note_wrapper(module)
            self._forward_changes_weights |= vars(module).get("max_norm") is not None
            self._add_tensors(module, resolve, prefix, wrapped_prefix)
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                name = resolve(prefix + EXTRA_STATE, ()).name
                self._extra_state[name] = ExtraStateOwner(wrapped_prefix + EXTRA_STATE, module)
            if covered_prefix is not None and wrapped_prefix.startswith(covered_prefix):
                continue
            if torch_private.flat_handle(module):
                covered_prefix = wrapped_prefix
            elif module_state.customises_state_dict(module):
                covered_prefix = wrapped_prefix
                # Any module may have this name, so it serves to learn the global prefix.
                global_prefix = resolve(prefix + EXTRA_STATE, ()).name.removesuffix(EXTRA_STATE)
                self._custom_modules.append(CustomModule(global_prefix, module, module_state.added_entries(module)))

    def result(self) -> LocalModelState:
        tensors = dict(self._tensors)
        for identity, aliases in self._aliases.items():
            tensors[identity] = tensors[identity]._replace(aliases=aliases)
        return LocalModelState(
            tensors=list(tensors.values()),
            extra_state=self._extra_state,
            custom_modules=self._custom_modules,
            unsaved_buffers=self._unsaved_buffers,
            is_layerzero=self._is_layerzero,
            after_load=self._after_load,
            forward_changes_weights=self._forward_changes_weights,
        )

    def _note_wrapper(self, module: nn.Module) -> None:
        ignored = torch_private.ignored_parameters(module)
        if ignored is not None:
            self._ignored.update(map(id, ignored))
            self._is_layerzero = self._is_layerzero or is_a(module, "LayerZeRO3")
        if torch_private.flat_handle(module):
            self._note_flat_unit(module)
        elif hasattr(type(module), "reshard") and is_a(module, "FSDPModule"):
            module.reshard()  # type: ignore[operator]  # a forward pass without a backward pass leaves it gathered
        elif isinstance(module, nn.parallel.DistributedDataParallel):
            first_rank = dist.get_global_rank(module.process_group, 0)
            for name, param in module.module.named_parameters():
                if name not in module.parameters_to_ignore:
                    self._ddp_replicas[id(param)] = first_rank

    def _note_flat_unit(self, unit: nn.Module) -> None:
        if self._loading:
            flat_param.before_load(unit)
            self._after_load.append(functools.partial(flat_param.after_load, unit))
        for owner, attribute, share in flat_param.shares(unit):
            self._flat_shares.setdefault(id(owner), {})[attribute] = share
            self._all_shares.append(share)

    def _add_tensors(self, module: nn.Module, resolve: SpecResolver, prefix: str, wrapped_prefix: str) -> None:
        shares = self._flat_shares.get(id(module), {})
        for attribute, share in shares.items():
            self._add(share, resolve, prefix + attribute, wrapped_prefix + attribute)
        for attribute, param in torch_private.own_parameters(module).items():
            if param is not None and attribute not in shares and not torch_private.is_flat_parameter(param):
                self._add(param, resolve, prefix + attribute, wrapped_prefix + attribute)
        for attribute, buffer in torch_private.own_buffers(module).items():
            if buffer is None or (self._is_ema and attribute == AVERAGED_COUNT and is_a(module, AVERAGED_MODEL)):
                continue
            if attribute in torch_private.non_persistent_buffer_names(module):
                self._unsaved_buffers[prefix + attribute] = buffer
            else:
                self._add(buffer, resolve, prefix + attribute, wrapped_prefix + attribute, (module, attribute))
        if torch_private.overrides_saving(module):
            _refuse_hidden_state(module, prefix, shares)

    def _add(
        self,
        source: torch.Tensor | FlatShare,
        resolve: SpecResolver,
        local_name: str,
        wrapped_name: str,
        buffer_of: tuple[nn.Module, str] | None = None,
    ) -> None:
        if isinstance(source, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise Unsupported(
                f"{local_name} belongs to a lazy module and has no shape yet.", remedy="Run one forward pass first."
            )
        local_shape = tuple(source.shape)
        spec = resolve(local_name, local_shape)
        if spec.is_scratch:
            return
        first = self._tensors.get(id(source))
        if spec.also_named:
            self._aliases[id(source)].update(dict.fromkeys(spec.also_named, wrapped_name))
        if first is not None:
            if spec.name != first.name:
                self._aliases[id(source)][spec.name] = wrapped_name
            return

        if isinstance(source, FlatShare):
            data = source.data
            param = source.param
            flat_offset = source.flat_offset
        else:
            data = torch_private.local_tensor(source)
            param = source
            flat_offset = None
        shard, wrapper_replicas = self._shard_of(source, spec, local_name)
        refuse_unsavable(spec.name, data)
        replicas, replica_policy = self._replicas_of(spec, wrapper_replicas, is_buffer=buffer_of is not None)
        self._tensors[id(source)] = LocalTensor(
            spec=spec,
            wrapped_name=wrapped_name,
            local_name=local_name,
            local_shape=local_shape,
            shard=shard,
            data=data,
            param=None if buffer_of else param,
            replicas=replicas,
            replica_policy=replica_policy,
            trainable=buffer_of is None and param.requires_grad,
            ignored=id(source) in self._ignored and not param.requires_grad,
            is_flat=isinstance(source, FlatShare),
            flat_offset=flat_offset,
            buffer_of=buffer_of,
        )

    def _shard_of(self, source: torch.Tensor | FlatShare, spec: GlobalTensorSpec, name: str) -> tuple[Shard, Hashable]:
        """Return this rank's shard after the data-parallel wrapper's cut, and the wrapper's key for its replicas."""
        if isinstance(source, FlatShare):
            return spec.region.narrow(source.start, source.start + source.data.numel()), source.replicas
        if dtensor.is_dtensor(source):
            box, replicas = dtensor.local_box(source, name)
            if box is None or not box.numel:
                return NOTHING, replicas
            if len(box.shape) != len(spec.shape):
                return _range_of_stacked(spec, tuple(source.shape), box), replicas
            return _select(spec.region, box), replicas
        return spec.region, self._ddp_replicas.get(id(source))

    def _replicas_of(
        self, spec: GlobalTensorSpec, wrapper_replicas: Hashable, *, is_buffer: bool
    ) -> tuple[Hashable, ReplicaPolicy]:
        if is_buffer:
            return None, ReplicaPolicy.INDEPENDENT
        if self._is_layerzero:  # each rank writes all that it holds, as MindSpeed's own loader needs
            return None, ReplicaPolicy.SHOULD_AGREE
        if spec.replicas is not None:
            return spec.replicas, spec.replica_policy
        return wrapper_replicas, spec.replica_policy


def _range_of_stacked(spec: GlobalTensorSpec, local_shape: Shape, box: Box) -> Shard:
    """Return the shard for some rows of a packed experts' matrix, which is stored in another shape than its own."""
    if box.shape[1:] != local_shape[1:]:
        raise Unsupported(f"{spec.name} packs several experts, and is sharded by columns.", remedy="Shard it by rows.")
    start = box.offset[0] * math.prod(local_shape[1:])
    return spec.region.narrow(start, start + box.numel)


def refuse_equal_names(model: LocalModelState) -> None:
    """Raise `UsageError` if two of a rank's tensors have one name."""
    names: list[str] = []
    for tensor in model.tensors:
        names += tensor.all_names
    if len(set(names)) == len(names):
        return
    repeated = sorted(name for name, count in Counter(names).items() if count > 1)
    raise UsageError(
        f"Different tensors on one rank have the same name: {format_list(repeated)}.",
        remedy="Put the modules into one torch.nn.ModuleDict, or pass names= as a list with one mapping for each "
        "module.",
    )


def refuse_unsavable(name: str, data: torch.Tensor) -> None:
    """Raise `Unsupported` unless a tensor is dense and has memory."""
    if data.is_meta:
        raise Unsupported(
            f"{name} is on the meta device.",
            remedy="Give the model memory first, with to_empty(), and then compute its non-persistent buffers "
            "(such as RoPE's inv_freq) again, since no checkpoint holds those.",
        )
    is_subclass = type(data) not in (torch.Tensor, nn.Parameter)
    is_packed = is_subclass and (torch_private.is_flattenable(data) or is_a(data, *_QUANTIZED_CLASSES))
    if is_packed or data.layout != torch.strided or data.is_quantized:
        raise Unsupported(
            f"{name} is a {type(data).__name__} ({data.layout}, {data.dtype}). Only dense tensors can be saved."
        )


def _refuse_hidden_state(module: nn.Module, prefix: str, flattened: Collection[str]) -> None:
    known = {*torch_private.own_parameters(module), *torch_private.own_buffers(module), *flattened, EXTRA_STATE}
    hidden = torch_private.own_state_dict(module).keys() - known
    if hidden:
        raise Unsupported(
            f"{prefix or 'The model'} keeps {format_list(sorted(hidden))} outside its parameters and buffers, "
            "so that would be lost.",
            remedy="Register it as a buffer, or give the module get_extra_state and set_extra_state.",
        )
