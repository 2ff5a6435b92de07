"""Shards as JSON."""

from typing import Any

from layerzero_ckpt.serialization.builders import checked_shape
from layerzero_ckpt.serialization.json_files import is_count, require
from layerzero_ckpt.sharding.boxes import Box
from layerzero_ckpt.sharding.shards import Shard

_MAX_BOXES = 1024  # in one shard


class ShardTable:
    """The encoding of shards as [number, start, stop]. The number is that of a list of boxes, which shards share."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Box, ...], int] = {}

    def encode(self, shard: Shard) -> tuple[int, int, int]:
        """Return the JSON value of a shard. Its boxes are added to the table, if they are new."""
        number = self._numbers.setdefault(shard.boxes, len(self._numbers))
        return number, shard.start, shard.stop

    @property
    def boxes(self) -> list[tuple[Box, ...]]:
        """Return the table, as a JSON value. Take it after the last `encode`."""
        return list(self._numbers)

    @staticmethod
    def decode_boxes(encoded: Any) -> list[tuple[Box, ...]]:
        """Return the table that was stored as `boxes`. Call this inside `treat_as_corrupt`."""
        table = []
        for boxes in encoded:
            require(len(boxes) <= _MAX_BOXES, "a shard")
            table.append(tuple(Box(checked_shape(offset), checked_shape(shape)) for offset, shape in boxes))
        return table

    @staticmethod
    def decode(table: list[tuple[Box, ...]], encoded: Any) -> Shard:
        """Return the shard that `encode` turned into this value. Call this inside `treat_as_corrupt`."""
        number, start, stop = encoded
        require(all(map(is_count, encoded)), "a shard")
        boxes = table[number]
        require(start <= stop <= sum(box.numel for box in boxes), "a shard")
        return Shard(boxes, start, stop)
