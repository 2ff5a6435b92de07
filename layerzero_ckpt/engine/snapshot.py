"""One rank's share of one save: its tensors by name, and a private copy of everything small."""

from __future__ import annotations

import argparse
import io
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from optim_state.habits import EMA_KEY, kind_of

from ..adapters import dtensor
from ..adapters.optimizers import attributes_of, groups_of, is_elementwise, share_of
from ..adapters.slots import Live, Slot
from ..errors import UsageError
from ..formats.ranked import part_of
from ..layout.assignment import Holding, Report
from ..layout.catalogue import EMA, MODEL
from ..storage.archives import Payload
from ..storage.rank_file import SECTION
from ..storage.values import encode


class Entry(NamedTuple):
    slot: Slot
    holding: Holding
    tensor: torch.Tensor


Watcher = Callable[[list[Entry]], None]  # is shown the entries so far, which are only ever added to


class _Entries(list[int]):
    """An elementwise optimizer state, as positions in the snapshot's entries."""


class Snapshot:
    def __init__(
        self,
        live: Live,
        optimizer: Any,
        values: dict[str, Any],
        *,
        ema: Live | None = None,
        moments: bool = True,
        only_trainable: bool = False,
        watch: Watcher = lambda entries: None,
    ) -> None:
        """`values` are further keys of the rank file, already encoded; those under SECTION join ours."""
        self.entries: list[Entry] = []
        self.has_optimizer = moments and optimizer is not None
        self._values, self._section = values, dict(values.get(SECTION, {}))
        # A single LayerZeRO3 keeps MindSpeed's names, so that MindSpeed's own tools still read the file.
        self._wrapped = live.is_layerzero and len({slot.key for slot in live.slots}) == len(live.slots)
        wanted = (slot for slot in live.slots if slot.trainable or slot.param is None or not only_trainable)
        self._slots = [slot for slot in wanted if not slot.place.unused and not (slot.ignored and live.is_layerzero)]
        for slot in self._slots:
            self._add(slot, MODEL, slot.data)
        self._extra_keys = [key for key, _ in live.extra_state.values()]
        extra = {name: module.get_extra_state() for name, (_, module) in live.extra_state.items()}
        self._section["extra_state"] = {
            name: encode(value, name) for name, value in extra.items() if not is_empty(value)
        }
        watch(self.entries)
        self._capture_optimizer(live, optimizer)
        if ema is not None:
            self._capture_ema(live, ema)
        watch(self.entries)

    def _add(self, slot: Slot, part: str, tensor: torch.Tensor) -> int:
        self.entries.append(Entry(slot, slot.holding(part, tensor.dtype), tensor))
        return len(self.entries) - 1

    def _capture_optimizer(self, live: Live, optimizer: Any) -> None:
        self._state: dict[int, dict[str, Any]] = {}
        self._groups: list[dict[str, Any]] = []
        self._trained: list[list[Slot]] = []
        described, saved = [], set(self._slots)
        for inner, options, params in groups_of(live, optimizer):
            keys = list(range(len(self._trained), len(self._trained) + len(params)))
            for key, (param, slots) in zip(keys, params):
                self._trained.append([slot for slot in slots if slot in saved])
                if self._trained[-1] and (state := inner.state.get(param)):
                    self._state[key] = self._capture_state(state, param, self._trained[-1])
            if hasattr(inner, "num_updates"):
                self._section["ema_updates"] = int(inner.num_updates)
            if self.has_optimizer:
                own = {key: value for key, value in options.items() if key != "params"}
                self._groups.append({**encode(own, "the optimizer's param_groups"), "params": keys})
                described.append({"kind": kind_of(inner), "attributes": encode(attributes_of(inner), "the optimizer")})
        self._section["optimizer_groups"] = described
        self.ema_in_optimizer = any(EMA_KEY in state for state in self._state.values())

    def _capture_state(self, state: Mapping[str, Any], param: torch.Tensor, slots: list[Slot]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in state.items():
            if not self.has_optimizer and key != EMA_KEY:
                continue
            if is_elementwise(key, value, param, slots[0]):
                found[key] = _Entries(self._add(slot, part_of(key), share_of(value, slot)) for slot in slots)
            else:
                plain = dtensor.pack(value, param) if dtensor.is_dtensor(value) else value
                found[key] = encode(plain, f"the optimizer's {key} of {slots[0].name}")
        return found

    def _capture_ema(self, live: Live, ema: Live) -> None:
        if self.ema_in_optimizer:
            raise UsageError("Both the optimizer and ema= hold EMA weights. Pass the module in state= instead.")
        known = {name: slot for slot in live.slots for name in (slot.name, *slot.aliases)}
        if odd := [s.name for s in ema.slots if s.name not in known or known[s.name].place.shape != s.place.shape]:
            raise UsageError(
                f"The EMA module must have the model's names and shapes, but differs in: {', '.join(odd)}."
            )
        saved = set(self._slots)
        for slot in ema.slots:
            if (original := known[slot.name]) in saved and original.name == slot.name:
                if slot.replicas is None and slot.shard == original.shard:  # an unwrapped average of replicas
                    slot.replicas = original.replicas
                self._add(slot, EMA, slot.data)

    def signature(self) -> list[Any]:
        """Equal for two saves that can share a plan."""
        named = [(slot.name, holding) for slot, holding, _ in self.entries]
        return [named, [slot.aliases for slot in self._slots], list(self._section["extra_state"])]

    def report(self) -> Report:
        report = Report.of((slot.name, holding) for slot, holding, _ in self.entries)
        report.aliases = {alias: slot.name for slot in self._slots for alias in slot.aliases}
        report.ties = {slot.name: slot.place.tied_to for slot in self._slots if slot.place.tied_to}
        report.extra_state = tuple(self._section["extra_state"])
        return report

    def document(self, payloads: Mapping[int, Payload]) -> dict[str, Any]:
        """The rank file's content. An entry without a payload is another rank's to write, and is left empty."""
        empty = {dtype: Payload(dtype, (0,), list) for dtype in {entry.tensor.dtype for entry in self.entries}}
        leaves = [payloads.get(number) or empty[entry.tensor.dtype] for number, entry in enumerate(self.entries)]
        parts: dict[str, dict[str, Any]] = {MODEL: OrderedDict(), EMA: OrderedDict()}
        shard_map = {}
        for number, (slot, holding, _) in enumerate(self.entries):
            if holding.part in parts:
                names = (slot.key, *slot.aliases.values()) if self._wrapped else (slot.name, *slot.aliases)
                parts[holding.part].update(dict.fromkeys(names, leaves[number]))
            if holding.part == MODEL and slot.param is not None and (slot.is_flat or not self._wrapped):
                shard_map[self._fqn(slot)] = _shard_info(slot, number in payloads)
        if self._wrapped:
            parts[MODEL].update(dict.fromkeys(self._extra_keys))

        document = {**self._values, "model": parts[MODEL], "shard_state_dict": shard_map, SECTION: dict(self._section)}
        if parts[EMA]:
            document["ema_model"] = OrderedDict({**parts[MODEL], **parts[EMA]})
        scaler = document.pop("grad_scaler", None)
        if self.has_optimizer:

            def leaf(value: Any) -> Any:
                if not isinstance(value, _Entries):
                    return value
                return leaves[value[0]] if self.entries[value[0]].slot.window is None else [leaves[i] for i in value]

            state = {key: {name: leaf(value) for name, value in each.items()} for key, each in self._state.items()}
            document["optimizer"] = {"optimizer": {"state": state, "param_groups": self._groups}}
            if scaler is not None:
                document["optimizer"]["grad_scaler"] = scaler
            document["optimizer_param_key_to_fqn"] = {i: list(map(self._fqn, s)) for i, s in enumerate(self._trained)}
            document[SECTION]["optimizer_names"] = {i: [slot.name for slot in s] for i, s in enumerate(self._trained)}
        return document

    def _fqn(self, slot: Slot) -> str:
        return slot.local_name if self._wrapped else slot.name


def is_empty(extra_state: Any) -> bool:
    if isinstance(extra_state, io.BytesIO):
        return not extra_state.getbuffer().nbytes
    return extra_state is None or (isinstance(extra_state, torch.Tensor) and not extra_state.numel())


def _shard_info(slot: Slot, written: bool) -> argparse.Namespace:
    """With the attribute names of MindSpeed's ShardFlattenInfo."""
    shard, is_range = slot.shard, slot.shard.boxes == slot.place.region.boxes or not slot.shard.numel
    return argparse.Namespace(
        in_shard=written,
        numel=shard.numel if written else None,
        intra_param_start_idx=shard.start if written else None,
        intra_param_end_idx=shard.stop - 1 if written else None,
        shape=torch.Size(slot.local_shape if is_range else slot.data.shape),
        tensor_model_parallel=bool(getattr(slot.param, "tensor_model_parallel", False)),
        partition_dim=int(getattr(slot.param, "partition_dim", -1)),
        partition_stride=int(getattr(slot.param, "partition_stride", 1)),
    )
