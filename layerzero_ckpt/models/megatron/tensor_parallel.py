"""How tensor parallelism cuts the tensors of Megatron's own modules, told from their names and shapes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from layerzero_ckpt.models.megatron.names import HASH_TABLE
from layerzero_ckpt.models.megatron.vocabulary import is_vocabulary
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate

FC1 = "linear_fc1"
GATED_SECTIONS = 2  # a gated linear_fc1 is [gate; up], and each rank has a slice of both


class HasShape(Protocol):
    """A tensor, or a record that describes one."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class TensorParallelSplit(NamedTuple):
    """How one tensor is divided among the tensor-parallel ranks.

    Attributes:
        dim: The dimension that is cut. None if every rank has the whole tensor.
        sections: The tensor is this many sections along `dim`, and each rank has a slice of each.
        shares: The relative lengths of the sections, unless they are equal.
    """

    dim: int | None
    sections: int = 1
    shares: tuple[int, ...] = ()

    def section_lengths(self, length: int) -> list[int]:
        """Return the lengths of the sections in a whole tensor, or in a slice, that has this length along `dim`."""
        shares = self.shares or (1,) * self.sections
        return [length * share // sum(shares) for share in shares]

    def slice(self, whole: LazyTensor, rank: int, size: int) -> LazyTensor:
        """Return the slice of a whole tensor that one of `size` ranks holds."""
        if self.dim is None or size == 1:
            return whole
        pieces = []
        start = 0
        for section_length in self.section_lengths(whole.shape[self.dim]):
            length = section_length // size
            pieces.append(whole.narrow(self.dim, start + rank * length, length))
            start += section_length
        return concatenate(pieces, self.dim)

    def join(self, slices: list[LazyTensor]) -> LazyTensor:
        """Join all ranks' slices into the whole tensor. Raises `Mismatch` if they do not fit together."""
        if self.dim is None or len(slices) == 1:
            return slices[0]
        if self.sections == 1:
            return concatenate(slices, self.dim)
        pieces: list[LazyTensor] = []
        start = 0
        for length in self.section_lengths(slices[0].shape[self.dim]):
            pieces += [tensor.narrow(self.dim, start, length) for tensor in slices]
            start += length
        return concatenate(pieces, self.dim)


REPLICATED = TensorParallelSplit(None)
BY_ROWS = TensorParallelSplit(0)
BY_COLUMNS = TensorParallelSplit(1)
GATED = TensorParallelSplit(0, GATED_SECTIONS)
STACKED_QKV = TensorParallelSplit(0, 3)  # [queries; keys; values], as MindSpeed-MM's video models have them

# Gives the split of a tensor outside LoRA, from its name, the tensor, and all tensors of the model or of one rank.
SplitFinder = Callable[[str, HasShape, Mapping[str, HasShape]], TensorParallelSplit | None]

_ATTENTION = r"attention(?:_[01])?\."  # a layer of LongCat has two
# By the end of the name. A number at the very end is a grouped expert's.
_SPLITS = {
    re.compile(rf"{_ATTENTION}linear_(qkv|q|kv|q_proj|q_up_proj|kv_up_proj|o_down_proj)\.(weight|bias)$"): BY_ROWS,
    re.compile(rf"{_ATTENTION}linear_(qk_nope|qk_rope|kv_nope|v)\.(weight|bias)$"): BY_ROWS,  # --mla-mm-split
    re.compile(r"\beh_proj\.weight$"): BY_ROWS,
    re.compile(r"(core_attention\.softmax_offset|attention\.attn_sink)$"): BY_ROWS,
    re.compile(rf"({_ATTENTION}linear_(o_up_)?proj|linear_fc2)\.weight[0-9]*$"): BY_COLUMNS,
    re.compile(rf"({_ATTENTION}linear_(o_up_)?proj|linear_fc2)\.bias[0-9]*$"): REPLICATED,
    re.compile(
        r"(layernorm(_[01])?\.|\.layer_norm_|\.[eh]norm\.|\.post_attn_norm\.|\.final_layernorms\.[0-9]+\.)(weight|bias)$"
    ): REPLICATED,
    re.compile(r"embedding\.(position|tokentype)_embeddings\.weight$"): REPLICATED,
    re.compile(r"mlp\.(router\.\w+|shared_experts\.gate_weight)$"): REPLICATED,
    re.compile(r"self_attention\.(dsa_indexer|indexer|compressor)\."): REPLICATED,
    re.compile(r"\b(attn_mhc|mlp_mhc|hc_head)\.hc_"): REPLICATED,
}
_FC1_TENSOR = re.compile(rf"(?P<mlp>.*){FC1}\.(?:weight|bias)(?P<expert>[0-9]*)")
_QKV_TENSOR = re.compile(rf"(?P<attention>.*{_ATTENTION})linear_(?:qkv|q|kv)\.(?:weight|bias)")
_IN_LORA_LAYER = re.compile(r"(?P<layer>.*)\.(?P<piece>base_layer|lora_A|lora_B)(?:\.default)?\.(?P<leaf>weight|bias)")


def split_of(name: str, tensors: Mapping[str, HasShape], find: SplitFinder | None = None) -> TensorParallelSplit | None:
    """Tell how Megatron cuts a tensor.

    Args:
        name: One of `tensors`.
        tensors: The model's whole tensors, or one rank's slices.
        find: The rules of a model that has modules of its own. By default `megatron_split`.

    Returns:
        The split, or None if the name and the shapes do not tell.
    """
    find = find or megatron_split
    in_lora_layer = _IN_LORA_LAYER.fullmatch(name)
    if in_lora_layer is None:
        return find(name, tensors[name], tensors)
    # A has the layer's inputs, and B its outputs. Each is cut as those are.
    layer, piece, leaf = in_lora_layer.groups()
    if piece == "lora_A" and layer.endswith(FC1):
        return REPLICATED
    split = find(f"{layer}.{leaf}", tensors[name], tensors)
    if split is None or piece == "base_layer":
        return split
    return split if (split.dim == BY_COLUMNS.dim) == (piece == "lora_A") else REPLICATED


def megatron_split(name: str, tensor: HasShape, tensors: Mapping[str, HasShape]) -> TensorParallelSplit | None:
    """Return how tensor parallelism cuts a tensor of Megatron's own modules. This is their `SplitFinder`."""
    if is_vocabulary(name) and not name.endswith(HASH_TABLE):
        return BY_ROWS
    fc1 = _FC1_TENSOR.fullmatch(name)
    if fc1:
        return _fc1_split(tensor, _taking_inputs_of(f"{fc1['mlp']}linear_fc2", tensors, fc1["expert"]))
    qkv = _QKV_TENSOR.fullmatch(name)
    if qkv and _is_latent(qkv["attention"], tensors):
        return REPLICATED
    for pattern, split in _SPLITS.items():
        if pattern.search(name):
            is_matrix = len(tensor.shape) == 2
            return split if is_matrix or split != BY_COLUMNS else None
    return None


def _taking_inputs_of(layer: str, tensors: Mapping[str, HasShape], expert: str = "") -> HasShape | None:
    """Return a linear layer's weight or, in a file with only adapters, the one that has as many columns."""
    endings = (f"weight{expert}", "base_layer.weight", "lora_A.default.weight")
    return next((tensors[f"{layer}.{ending}"] for ending in endings if f"{layer}.{ending}" in tensors), None)


def _is_latent(attention: str, tensors: Mapping[str, HasShape]) -> bool:
    """Tell whether an attention is MindSpeed-LLM's latent one, whose projections down every rank has whole."""
    ups = ("linear_kv_up_proj", "linear_kv_nope", "linear_o_up_proj")
    return any(_taking_inputs_of(attention + layer, tensors) for layer in ups)


def _fc1_split(fc1: HasShape, fc2_weight: HasShape | None) -> TensorParallelSplit | None:
    """Return how tensor parallelism cuts a linear_fc1.

    No mark says that a linear_fc1 is gated, but it then gives twice as many values as linear_fc2 takes.
    """
    if fc2_weight is None or len(fc2_weight.shape) != 2 or not fc1.shape:
        return None
    outputs = fc1.shape[0]
    inputs = fc2_weight.shape[1]
    if outputs == GATED_SECTIONS * inputs:
        return GATED
    if outputs == inputs:
        return BY_ROWS
    return None
