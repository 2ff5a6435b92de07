"""How Megatron cuts and places the tensors of its own modules, told from their names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ...storage.stored import Stored, concatenate
from .names import is_vocabulary


class Split(NamedTuple):
    dim: int | None  # None: every tensor-parallel rank has all of it
    sections: int = 1  # each rank has a slice of each, as of a gated layer's [gate; up]

    def slice(self, whole: Stored, rank: int, size: int) -> Stored:
        if self.dim is None or size == 1:
            return whole
        length = whole.shape[self.dim] // (size * self.sections)
        starts = ((section * size + rank) * length for section in range(self.sections))
        return concatenate([whole.narrow(self.dim, start, length) for start in starts], self.dim)

    def join(self, slices: list[Stored]) -> Stored:
        if self.dim is None or len(slices) == 1:
            return slices[0]
        length = slices[0].shape[self.dim] // self.sections
        parts = [each.narrow(self.dim, section * length, length) for section in range(self.sections) for each in slices]
        return concatenate(parts if self.sections > 1 else slices, self.dim)


_SPLITS = {
    r"attention\.linear_(qkv|q|kv|q_proj|q_up_proj|kv_up_proj)\.(weight|bias)": Split(0),
    r"core_attention\.softmax_offset": Split(0),
    r"(attention\.linear_proj|linear_fc2)\.weight[0-9]*": Split(1),
    r"(attention\.linear_proj|linear_fc2)\.bias[0-9]*": Split(None),
    r"(layernorm\.|\.layer_norm_)(weight|bias)": Split(None),
    r"embedding\.(position|tokentype)_embeddings\.weight": Split(None),
    r"mlp\.(router\.\w+|shared_experts\.gate_weight)": Split(None),
}
_FC1 = re.compile(r"(.*)linear_fc1\.(?:weight|bias)([0-9]*)")
# Megatron's GPT, then MindSpeed-MM's Wan.
_FIRST_STAGE = re.compile(r"(^|\.)(embedding|(patch|text|time)_embedding|time_projection|img_emb)\.")
_LAST_STAGE = re.compile(r"(^|\.)(final_layernorm\.|output_layer\.|head\.(head\.|modulation))")


def split_of(name: str, tensors: Mapping[str, Stored]) -> Split | None:
    """None if the name does not tell. `tensors` may be whole or one rank's slices."""
    if is_vocabulary(name):
        return Split(0)
    if found := _FC1.fullmatch(name):
        second = tensors.get(f"{found[1]}linear_fc2.weight{found[2]}")
        if second is None or len(second.shape) != 2:
            return None
        return {second.shape[1]: Split(0), 2 * second.shape[1]: Split(0, 2)}.get(sum(tensors[name].shape[:1]))
    split = next((split for pattern, split in _SPLITS.items() if re.search(f"(?:{pattern})$", name)), None)
    return None if split and split.dim == 1 and len(tensors[name].shape) != 2 else split


def end_of(name: str) -> int | None:
    """The stage of a tensor outside the layers: 0 or -1, or None if the name does not tell."""
    return 0 if _FIRST_STAGE.search(name) else -1 if _LAST_STAGE.search(name) else None


def rank_folder(tp_rank: int, pp_rank: int | None, ep_rank: int | None) -> str:
    return f"mp_rank_{tp_rank:02d}" + "".join(f"_{rank:03d}" for rank in (pp_rank, ep_rank) if rank is not None)
