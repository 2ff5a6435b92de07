"""All that one rank saves but the values. Two saves with equal outlines share a plan, so a plan sees nothing else."""

from __future__ import annotations

import argparse
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..adapters.slots import Place, Slot
from ..layout.assignment import Copies, Holding, Report
from ..layout.boxes import Shape
from ..layout.catalogue import EMA, MODEL
from ..layout.shards import Shard
from ..storage.pickling import Hole, Payload
from ..storage.rank_file import SECTION


class Owner(NamedTuple):
    """A Slot without its tensors."""

    place: Place
    key: str
    local_name: str
    local_shape: Shape
    shard: Shard
    replicas: Hashable
    copies: Copies
    aliases: dict[str, str]
    is_param: bool
    is_flat: bool
    partition: tuple[bool, int, int]  # Megatron's marks on the parameter

    @classmethod
    def of(cls, slot: Slot) -> Owner:
        partition = (
            bool(getattr(slot.param, "tensor_model_parallel", False)),
            int(getattr(slot.param, "partition_dim", -1)),
            int(getattr(slot.param, "partition_stride", 1)),
        )
        where = slot.place, slot.key, slot.local_name, slot.local_shape, slot.shard
        return cls(*where, slot.replicas, slot.copies, slot.aliases, slot.param is not None, slot.is_flat, partition)


class Entry(NamedTuple):
    """One tensor of the snapshot."""

    owner: Owner
    part: str | None  # None for optimizer state that is not cut like the parameter: each rank writes its own
    dtype: torch.dtype
    shape: torch.Size


State = dict[str, int | list[int] | Hole]  # an entry's number; several for an FSDP1 flat parameter; or another value


@dataclass
class Outline:
    # A single LayerZeRO3 keeps MindSpeed's names, so that MindSpeed's own tools still read the file.
    wrapped: bool
    has_optimizer: bool
    entries: list[Entry] = field(default_factory=list)
    extra_keys: list[str] = field(default_factory=list)  # of all modules with extra state, as wrapped
    extra_state: tuple[str, ...] = ()  # the names of that which is not empty
    trained: list[list[Owner]] = field(default_factory=list)  # by the optimizer's key
    state: dict[int, State] = field(default_factory=dict)
    values: dict[str, Hole] = field(default_factory=dict)  # further keys of the rank file,
    section: dict[str, Hole] = field(default_factory=dict)  # and of our section in it
    param_groups: list[dict[str, Hole | list[int]]] = field(default_factory=list)

    def holdings(self) -> Iterator[tuple[int, str, Holding]]:
        """The number and the name of each entry that is a part of a named tensor."""
        for number, (owner, part, dtype, _) in enumerate(self.entries):
            if part is not None:
                yield (
                    number,
                    owner.place.name,
                    owner.place.holding(part, dtype, owner.shard, owner.replicas, owner.copies),
                )

    def report(self) -> Report:
        report = Report.of((name, holding) for _, name, holding in self.holdings())
        owners = [entry.owner for entry in self.entries if entry.part == MODEL]
        report.aliases = {alias: owner.place.name for owner in owners for alias in owner.aliases}
        report.ties = {owner.place.name: owner.place.tied_to for owner in owners if owner.place.tied_to}
        report.extra_state = self.extra_state
        return report

    def document(self, payloads: Mapping[int, Payload]) -> dict[str, Any]:
        """The rank file's content. An entry without a payload is another rank's to write, and is left empty."""
        empty = {dtype: Payload(dtype, (0,), list) for dtype in {entry.dtype for entry in self.entries}}
        leaves = [payloads.get(number) or empty[entry.dtype] for number, entry in enumerate(self.entries)]
        parts: dict[str, dict[str, Any]] = {MODEL: OrderedDict(), EMA: OrderedDict()}
        shard_map = {}
        for number, (owner, part, _, shape) in enumerate(self.entries):
            if part in parts:
                names = (owner.key, *owner.aliases.values()) if self.wrapped else (owner.place.name, *owner.aliases)
                parts[part].update(dict.fromkeys(names, leaves[number]))
            if part == MODEL and owner.is_param and (owner.is_flat or not self.wrapped):
                shard_map[self._fqn(owner)] = _shard_info(owner, shape, number in payloads)
        if self.wrapped:
            parts[MODEL].update(dict.fromkeys(self.extra_keys))

        section: dict[str, Any] = dict(self.section)
        document: dict[str, Any] = {
            **self.values,
            "model": parts[MODEL],
            "shard_state_dict": shard_map,
            SECTION: section,
        }
        if parts[EMA]:
            document["ema_model"] = OrderedDict({**parts[MODEL], **parts[EMA]})
        scaler = document.pop("grad_scaler", None)
        if self.has_optimizer:

            def leaf(value: int | list[int] | Hole) -> Any:
                if isinstance(value, Hole):
                    return value
                return leaves[value] if isinstance(value, int) else [leaves[number] for number in value]

            state = {key: {name: leaf(value) for name, value in each.items()} for key, each in self.state.items()}
            document["optimizer"] = {"optimizer": {"state": state, "param_groups": self.param_groups}}
            if scaler is not None:
                document["optimizer"]["grad_scaler"] = scaler
            document["optimizer_param_key_to_fqn"] = {i: list(map(self._fqn, s)) for i, s in enumerate(self.trained)}
            section["optimizer_names"] = {i: [owner.place.name for owner in s] for i, s in enumerate(self.trained)}
        return document

    def _fqn(self, owner: Owner) -> str:
        return owner.local_name if self.wrapped else owner.place.name


def _shard_info(owner: Owner, data_shape: torch.Size, written: bool) -> argparse.Namespace:
    """With the attribute names of MindSpeed's ShardFlattenInfo."""
    shard, is_range = owner.shard, owner.shard.boxes == owner.place.region.boxes or not owner.shard.numel
    return argparse.Namespace(
        in_shard=written,
        numel=shard.numel if written else None,
        intra_param_start_idx=shard.start if written else None,
        intra_param_end_idx=shard.stop - 1 if written else None,
        shape=torch.Size(owner.local_shape if is_range else data_shape),
        **dict(zip(("tensor_model_parallel", "partition_dim", "partition_stride"), owner.partition)),
    )
