"""A rank file, seen with other layer numbers than it was written with."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from layerzero_ckpt.errors import treat_as_corrupt
from layerzero_ckpt.formats.native.document import Document, renamed
from layerzero_ckpt.formats.native.rank_file import RankFile
from layerzero_ckpt.formats.training_state import (
    StoredState,
)
from layerzero_ckpt.models.megatron import stages
from layerzero_ckpt.sharding.shards import Shard

LayerMap = dict[tuple[str, int], int]  # a stack and a stored number -> the right number


def renumber(name: str, layer_map: LayerMap) -> str:
    layer = stages.split_layer(name)
    if layer is None:
        return name
    stack, number, rest = layer
    return f"{stack}{layer_map.get((stack, number), number)}{rest}"


class RenumberedFile(RankFile):
    def __init__(self, stored: RankFile, layer_map: LayerMap, noop_layers: list[int] | None) -> None:
        """Share what `stored` has read and verified. `noop_layers` are put into the arguments."""
        vars(self).update((field, value) for field, value in vars(stored).items() if not field.endswith("document"))
        self._abridged = None
        self._stored = stored
        self._layer_map = layer_map
        self._noop_layers = noop_layers
        self._parts = {
            part: columns._replace(positions=self._rekeyed(columns.positions)) for part, columns in self._parts.items()
        }

    def shards(self) -> Iterator[tuple[str, str, Shard]]:
        """Yield the name, the part and the shard of everything that the file holds."""
        for part, (positions, _, shards) in self._parts.items():
            for name, position in positions.items():
                yield name, part, self._shards[shards[position]]

    @functools.cached_property
    def document(self) -> Document:
        with treat_as_corrupt(self.file):
            document = renamed(self._stored.document, lambda name: renumber(name, self._layer_map))
            if self._noop_layers:
                stored = StoredState.from_document(document)
                args = {**stored.arguments(), "noop_layers": self._noop_layers}
                dropped = [name for name in stored.read("dropped_args").dropped_args or () if name != "noop_layers"]
                StoredState({"args": argparse.Namespace(**args), "dropped_args": dropped}).put_into(document)
        return document

    def _rekeyed(self, by_name: Mapping[str, Any]) -> dict[str, Any]:
        return {renumber(name, self._layer_map): value for name, value in by_name.items()}
