"""What the other ranks need to know of one of MindSpeed's rank files. It is small enough to send between them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.sharding.boxes import Shape


class LocalShardInfo(NamedTuple):
    """One rank's share of one of its stage's tensors.

    Attributes:
        shape: The shape of the tensor on one tensor-parallel rank.
        start: The first of its flattened elements that this rank has.
        stop: The end of that range.
        dim: The dimension that tensor parallelism cuts, or None.
        stride: Megatron's `partition_stride`.
        is_buffer: Whether the file has no shard info for it, and holds it whole.
    """

    shape: Shape
    start: int
    stop: int
    dim: int | None = None
    stride: int = 1
    is_buffer: bool = False

    @property
    def numel(self) -> int:
        """Return the number of elements that this rank has."""
        return self.stop - self.start


class RankSummary(NamedTuple):
    """One rank file without its data. All names are the stage's own.

    Attributes:
        path: What to call the file in messages.
        parallel: Its `parallel_state`: ranks and sizes.
        iteration: The iteration of the save.
        save_marks: Values, as text, that all files of one save share. The files carry no id of their save.
        args: The arguments that decide where shards belong.
        tensors: The rank's share of each parameter and buffer.
        dtypes: For each of `tensors`, the dtype of each part that the file has.
        alias_candidates: For an entry without a shard info, the parameters that it may be a second name of.
        extra_state: The names of the modules' extra state that is not empty.
        saved_buffer_prefix: The prefix that the keys of `model` lack.
        lost: The parameters that have a shard info, and no weights.
        gathered: The parameters that were saved whole, since an evaluation pass had left their unit gathered.
        unmatched: The gathered parameters whose moments could not be told apart.
        strided: The buffers that are not contiguous.
        has_optimizer: Whether the file has an optimizer.
    """

    path: str
    parallel: Mapping[str, int]
    iteration: int
    save_marks: Mapping[str, str]
    args: Arguments
    tensors: Mapping[str, LocalShardInfo]
    dtypes: Mapping[str, Mapping[str, str]]
    alias_candidates: Mapping[str, list[str]]
    extra_state: list[str]
    saved_buffer_prefix: str
    lost: list[str]
    gathered: list[str]
    unmatched: list[str]
    strided: list[str]
    has_optimizer: bool

    @property
    def rank(self) -> int:
        """Return the global rank that wrote the file."""
        return self.parallel["global_rank"]

    @property
    def tp_rank(self) -> int:
        """Return the writing rank's place in tensor parallelism."""
        return self.parallel["tp_rank"]

    @property
    def stage(self) -> int:
        """Return the writing rank's pipeline stage."""
        return self.parallel["pp_rank"]
