"""One rank's share of one save: its live tensors, a private copy of everything small, and an outline of both."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from typing import Any

import torch

from optim_state.habits import EMA_KEY, kind_of

from ..adapters import dtensor
from ..adapters.optimizers import attributes_of, groups_of, is_elementwise, share_of
from ..adapters.slots import Live, Slot
from ..errors import UsageError
from ..formats.ranked import part_of
from ..layout.catalogue import EMA, MODEL
from ..storage.pickling import Hole
from ..storage.rank_file import SECTION
from ..storage.values import encode, is_dense
from .outline import Entry, Outline, Owner, State

Watcher = Callable[[list[torch.Tensor]], None]  # is shown the tensors so far, which are only ever added to


class Snapshot:
    """`tensors` go with the outline's entries, and `values` into its holes."""

    def __init__(
        self,
        live: Live,
        optimizer: Any,
        values: dict[str, Any],
        *,
        ema: Live | None = None,
        moments: bool = True,
        only_trainable: bool = False,
        watch: Watcher = lambda tensors: None,
    ) -> None:
        """`values` are further keys of the rank file, already encoded; those under SECTION join ours."""
        self.tensors: list[torch.Tensor] = []
        self.values: dict[int, Any] = {}
        wrapped = live.is_layerzero and len({slot.key for slot in live.slots}) == len(live.slots)
        outline = self.outline = Outline(wrapped, moments and optimizer is not None)
        wanted = (slot for slot in live.slots if slot.trainable or slot.param is None or not only_trainable)
        self._owners = {s: Owner.of(s) for s in wanted if not s.place.unused and not (s.ignored and live.is_layerzero)}
        for slot, owner in self._owners.items():
            self._add(owner, MODEL, slot.data)
        extra = {name: module.get_extra_state() for name, (_, module) in live.extra_state.items()}
        extra = {name: encode(value, name) for name, value in extra.items() if not is_empty(value)}
        outline.extra_keys, outline.extra_state = [key for key, _ in live.extra_state.values()], tuple(extra)
        watch(self.tensors)
        section = {**values.get(SECTION, {}), "extra_state": extra, **self._capture_optimizer(live, optimizer)}
        self.ema_in_optimizer = any(EMA_KEY in state for state in outline.state.values())
        if ema is not None:
            self._capture_ema(live, ema)
        watch(self.tensors)
        outline.values = {key: self._hole(value) for key, value in values.items() if key != SECTION}
        outline.section = {key: self._hole(value) for key, value in section.items()}

    def _add(self, owner: Owner, part: str | None, tensor: torch.Tensor) -> int:
        self.outline.entries.append(Entry(owner, part, tensor.dtype, tensor.shape))
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _hole(self, value: Any) -> Hole:
        hole = Hole(len(self.values))
        self.values[len(self.values)] = value
        return hole

    def _capture_optimizer(self, live: Live, optimizer: Any) -> dict[str, Any]:
        """Gives what belongs in our section."""
        outline = self.outline
        section: dict[str, Any] = {"optimizer_groups": []}
        for inner, options, params in groups_of(live, optimizer):
            keys = list(range(len(outline.trained), len(outline.trained) + len(params)))
            for key, (param, slots) in zip(keys, params):
                saved = [slot for slot in slots if slot in self._owners]
                outline.trained.append([self._owners[slot] for slot in saved])
                if saved and (state := inner.state.get(param)):
                    outline.state[key] = self._capture_state(state, param, saved)
            if hasattr(inner, "num_updates"):
                section["ema_updates"] = int(inner.num_updates)
            if outline.has_optimizer:
                own = {key: value for key, value in options.items() if key != "params"}
                holes = {key: self._hole(value) for key, value in encode(own, "the optimizer's param_groups").items()}
                outline.param_groups.append({**holes, "params": keys})
                attributes = encode(attributes_of(inner), "the optimizer")
                section["optimizer_groups"].append({"kind": kind_of(inner), "attributes": attributes})
        return section

    def _capture_state(self, state: Mapping[str, Any], param: torch.Tensor, slots: list[Slot]) -> State:
        found: State = {}
        first = slots[0]
        for key, value in state.items():
            if not self.outline.has_optimizer and key != EMA_KEY:
                continue
            if is_elementwise(key, value, param, first):
                numbers = [self._add(self._owners[slot], part_of(key), share_of(value, slot)) for slot in slots]
                found[key] = numbers[0] if first.window is None else numbers
            elif is_dense(value) and value.numel() and not value.is_meta:  # it has bytes to copy with the large ones
                found[key] = self._add(self._owners[first], None, value)
            else:
                plain = dtensor.pack(value, param) if dtensor.is_dtensor(value) else value
                found[key] = self._hole(encode(plain, f"the optimizer's {key} of {first.name}"))
        return found

    def _capture_ema(self, live: Live, ema: Live) -> None:
        if self.ema_in_optimizer:
            raise UsageError("Both the optimizer and ema= hold EMA weights. Pass the module in state= instead.")
        known = {name: slot for slot in live.slots for name in (slot.name, *slot.aliases)}
        if odd := [s.name for s in ema.slots if s.name not in known or known[s.name].place.shape != s.place.shape]:
            raise UsageError(
                f"The EMA module must have the model's names and shapes, but differs in: {', '.join(odd)}."
            )
        for slot in ema.slots:
            if (original := known[slot.name]) in self._owners and original.name == slot.name:
                if slot.replicas is None and slot.shard == original.shard:  # an unwrapped average of replicas
                    slot.replicas = original.replicas
                self._add(Owner.of(slot), EMA, slot.data)


def is_empty(extra_state: Any) -> bool:
    if isinstance(extra_state, io.BytesIO):
        return not extra_state.getbuffer().nbytes
    return extra_state is None or (isinstance(extra_state, torch.Tensor) and not extra_state.numel())
