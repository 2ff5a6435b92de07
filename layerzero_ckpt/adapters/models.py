"""Walking a wrapped model for its parameters, buffers and extra state."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from optim_state.names import flat_handle, is_a, walk

from ..errors import Unsupported, UsageError, some
from ..layout.assignment import Copies
from ..layout.boxes import Shape
from ..layout.shards import NOTHING, Shard
from . import dtensor, flat
from .masters import use_masters
from .slots import Live, Place, Placer, Slot, local_of

AVERAGE = "AveragedModel"  # a wrapper around EMA weights, but an ordinary module inside a model
_whole = functools.lru_cache(maxsize=4096)(Shard.whole)
_select = functools.lru_cache(maxsize=4096)(Shard.select)


def plain_placer(names: Mapping[str, str] | None) -> Placer:
    """`names` gives global names for tensors, or for whole modules; "" is the model itself."""
    given = sorted((names or {}).items(), reverse=True)
    modules = [(local and f"{local}.", name and f"{name}.") for local, name in given]

    def place(name: str, shape: Shape) -> Place:
        if names and name in names:
            name = names[name]
        elif found := next((pair for pair in modules if name.startswith(pair[0])), None):
            name = found[1] + name.removeprefix(found[0])
        return Place(name, shape, _whole(shape))

    return place


def describe(
    chunks: Sequence[nn.Module],
    placers: Sequence[Placer],
    optimizer: Any = None,
    *,
    loading: bool = False,
    is_ema: bool = False,
) -> Live:
    live = Live()
    seen: dict[Hashable, Slot] = {}
    walkers = []  # kept alive: `seen` knows their flat shares by id(), which a later chunk's must not reuse
    for chunk, placer in zip(chunks, placers, strict=True):
        if not isinstance(chunk, nn.Module):
            what = "ema= (other kinds of EMA go into state=)" if is_ema else "The model"
            raise UsageError(f"{what} must be a torch.nn.Module or a list of them, not a {type(chunk).__name__}.")
        walkers.append(_Walker(live, placer, seen, loading))
        walkers[-1].visit(chunk, is_ema)
    names = [name for slot in live.slots for name in (slot.name, *slot.aliases)]
    if len(set(names)) != len(names):
        twice = sorted({a for a, b in zip(sorted(names), sorted(names)[1:]) if a == b})
        raise UsageError(
            f"Different tensors on one rank have the same name: {some(twice)}. Put the modules into one "
            "torch.nn.ModuleDict, or pass names= as a list with one mapping for each module."
        )
    use_masters(live, optimizer)
    return live


class _Walker:
    def __init__(self, live: Live, placer: Placer, seen: dict[Hashable, Slot], loading: bool) -> None:
        self._live, self._place, self._seen, self._loading = live, placer, seen, loading
        self._flat: dict[int, dict[str, flat.FlatShare]] = {}
        self._ignored: set[int] = set()
        self._replicas: dict[int, int] = {}

    def visit(self, chunk: nn.Module, is_ema: bool) -> None:
        for module, raw, prefix in walk(chunk, also=[AVERAGE] * is_ema):
            self._unwrap(module)
            shares = self._flat.get(id(module), {})
            for name, share in shares.items():
                self._add(id(share), prefix + name, raw + name, share)
            for name, param in module._parameters.items():
                if param is not None and name not in shares and not hasattr(param, "_fqns"):
                    self._add(id(param), prefix + name, raw + name, param)
            for name, buffer in module._buffers.items():
                persistent = buffer is not None and name not in module._non_persistent_buffers_set
                if persistent and not (is_ema and name == "n_averaged" and is_a(module, AVERAGE)):
                    self._add(id(buffer), prefix + name, raw + name, buffer, is_buffer=True)
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                name = self._place(f"{prefix}_extra_state", ()).name
                self._live.extra_state[name] = (f"{raw}_extra_state", module)
            if type(module)._save_to_state_dict is not nn.Module._save_to_state_dict:
                _refuse_hidden_state(module, prefix, shares)

    def _unwrap(self, module: Any) -> None:
        """Note what a wrapper says about the modules inside it, which are visited after it."""
        fields = vars(module)
        if "_ignored_params" in fields:
            self._ignored.update(map(id, module._ignored_params))
            self._live.is_layerzero |= is_a(module, "LayerZeRO3")
        if handle := flat_handle(module):
            if self._loading:
                flat.before_load(handle)
                self._live.after_load.append(functools.partial(flat.after_load, handle))
            for owner, name, share in flat.shares(module, handle):
                self._flat.setdefault(id(owner), {})[name] = share
        elif hasattr(type(module), "reshard") and is_a(module, "FSDPModule"):
            module.reshard()  # a forward pass without a backward pass leaves gathered copies in place
        elif isinstance(module, nn.parallel.DistributedDataParallel):
            synced = (p for name, p in module.module.named_parameters() if name not in module.parameters_to_ignore)
            self._replicas.update(dict.fromkeys(map(id, synced), dist.get_global_rank(module.process_group, 0)))

    def _add(self, identity: int, name: str, key: str, source: Any, *, is_buffer: bool = False) -> None:
        if isinstance(source, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise Unsupported(f"{name} belongs to a lazy module and has no shape yet. Run one forward pass first.")
        shape = tuple(source.shape)
        place = self._place(name, shape)
        if first := self._seen.get(identity):
            if place.name != first.name:
                first.aliases[place.name] = key
            return
        if isinstance(source, flat.FlatShare):
            shard = place.region.narrow(source.start, source.start + source.data.numel())
            slot = Slot(
                place, key, name, shape, shard, source.data, source.param, source.replicas, window=source.window
            )
            slot.is_flat = True
        else:
            slot = Slot(place, key, name, shape, place.region, local_of(source), source, self._replicas.get(identity))
            if dtensor.is_dtensor(source):
                box, slot.replicas = dtensor.local_box(source, name)
                slot.shard = _select(place.region, box) if box and box.numel else NOTHING
            slot.ignored = identity in self._ignored and not source.requires_grad
        _refuse_odd_tensor(slot)
        if is_buffer:
            slot.param, slot.replicas, slot.copies = None, None, Copies.INDEPENDENT
        elif self._live.is_layerzero:  # each rank writes all that it holds, as MindSpeed's own loader needs
            slot.replicas, slot.copies = None, Copies.SHOULD_AGREE
        else:
            slot.replicas, slot.copies = slot.replicas if place.replicas is None else place.replicas, place.copies
        slot.trainable = slot.param is not None and slot.param.requires_grad
        self._seen[identity] = slot
        self._live.slots.append(slot)


def _refuse_odd_tensor(slot: Slot) -> None:
    data = slot.data
    if data.is_meta:
        raise Unsupported(f"{slot.name} is on the meta device. Give the model memory first, with to_empty().")
    packed = type(data) not in (torch.Tensor, nn.Parameter) and hasattr(data, "__tensor_flatten__")
    if (
        packed
        or data.layout != torch.strided
        or data.is_quantized
        or is_a(data, "QuantizedTensor", "Params4bit", "Int8Params")
    ):
        raise Unsupported(
            f"{slot.name} is a {type(data).__name__} ({data.layout}, {data.dtype}). Only dense tensors can be saved."
        )


def _refuse_hidden_state(module: nn.Module, prefix: str, shares: Mapping[str, object]) -> None:
    found: dict[str, Any] = {}
    module._save_to_state_dict(found, "", True)
    if hidden := found.keys() - {*module._parameters, *module._buffers, *shares, "_extra_state"}:
        raise Unsupported(
            f"{prefix or 'The model'} keeps {some(sorted(hidden))} outside its parameters and buffers, so that would "
            "be lost. Register it as a buffer, or give the module get_extra_state and set_extra_state."
        )
