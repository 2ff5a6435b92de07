"""Where this rank's experts of one layer belong among all of them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.megatron.regions import ParallelPosition, Region
from layerzero_ckpt.models.megatron.experts import shift_expert
from layerzero_ckpt.models.megatron.packed_experts import PackedName
from layerzero_ckpt.models.megatron.tensor_parallel import GATED_SECTIONS
from layerzero_ckpt.sharding.boxes import Box, Shape
from layerzero_ckpt.sharding.shards import Shard


def widen_router_biases(chunks: Iterable[nn.Module]) -> None:
    """Convert the router biases to fp32. They are 16-bit until the first forward pass, so a load would round them."""
    for chunk in chunks:
        for module in chunk.modules():
            widen = getattr(type(module), "_maintain_float32_expert_bias", None)
            if widen:
                widen(module)


class LocalExperts(NamedTuple):
    """The experts that this rank has of one layer.

    MindSpeed-LLM does not mark all of its experts' adapters as expert-parallel. Under the distributed optimizer, such
    a tensor is then *shared*: the expert ranks of one data-parallel group have a single one between them.

    Attributes:
        first: The number of the first in the whole layer.
        held: How many this rank has.
        total: How many the layer has.
        slice_rank: Which slice of each this rank has.
        slices: Into how many slices expert tensor parallelism cuts each.
        sections: 2 if linear_fc1 is gated, else 1.
        period: A shared tensor serves the experts whose numbers differ by a multiple of this.
    """

    first: int
    held: int
    total: int
    slice_rank: int
    slices: int
    sections: int
    period: int

    @classmethod
    def of(cls, layer: Any, position: ParallelPosition) -> LocalExperts:
        """Return the experts of one of Megatron's MoE layers."""
        _, tp_size = position.tp
        _, ep_size = position.ep
        slice_rank, expert_tp_size = position.expert_tp
        count = len(layer.local_expert_indices)
        config = getattr(layer, "config", None)
        total = getattr(config, "num_moe_experts", None) or count * ep_size
        slices = expert_tp_size
        if count * ep_size < total:  # --moe-tp-extend-ep gives each TP rank whole experts
            slice_rank, slices = 0, 1
        # Where expert ranks lie within a TP group, that many are never in one data-parallel group.
        ep_ranks_apart = math.gcd(max(tp_size // expert_tp_size, 1), ep_size)
        return cls(
            first=layer.local_expert_indices[0],
            held=count,
            total=total,
            slice_rank=slice_rank,
            slices=slices,
            sections=GATED_SECTIONS if getattr(config, "gated_linear_unit", False) else 1,
            period=total // ep_size * ep_ranks_apart,
        )

    def global_names(self, name: str, *, is_shared: bool) -> list[str]:
        """Return the whole layer's names for a tensor that is named by this rank's own expert number."""
        if not is_shared:
            return [shift_expert(name, self.first)]
        return [shift_expert(name, first) for first in range(self.first % self.period, self.total, self.period)]

    def packed_region(self, packed: PackedName, local_shape: Shape, *, is_shared: bool) -> tuple[Region, int]:
        """Return this rank's box of a stacked matrix, and which of the copies of that box it has.

        Raises:
            Unsupported: The matrix cannot hold this rank's experts.
        """
        stacked = packed.matrix.stacked_shape(local_shape, self.held, self.sections)
        if stacked is None:
            raise Unsupported(
                f"{packed.name} has the shape {list(local_shape)}, which does not hold {self.held} experts.",
                remedy="Leave out --moe-grouped-gemm.",
            )
        experts = self.period if is_shared else self.total
        box = Box.whole(stacked).along(0, self.first % experts, self.held)
        whole = Box.whole(stacked).along(0, 0, experts)
        dim = packed.matrix.cut_dim
        if dim is None:
            return Region(whole.shape, Shard.of(box)), self.slice_rank
        box = box.along(dim, self.slice_rank * stacked[dim], stacked[dim])
        whole = whole.along(dim, 0, self.slices * stacked[dim])
        return Region(whole.shape, Shard.of(box)), 0
