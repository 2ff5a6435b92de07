"""The keys of Megatron's distributed format, to and from the names of a model's tensors.

Layers that are all alike are stacked under one key, without their numbers. So are the experts of a layer.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layerzero_ckpt.formats.dcp.chunks import unstack
from layerzero_ckpt.models.megatron import experts, stages
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.names import LOCAL, TE, convert_name, has_latent_attention
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate

CONFIG = "metadata.json"
COMMON = "common.pt"
RNG = "rng_state"

# A key without the number of its layer, then without that of its expert: what comes before and after the number.
_STACKED_KEYS = (re.compile(r"((?:.*\.)?layers\.)([^0-9].*)"), re.compile(r"(.*\.experts\.experts\.)([^0-9].*)"))
_TRANSFORMER_STACK = re.compile(r"(.*\.)?(decoder|encoder)\.layers\.")
# Some releases give the halves of a gated weight keys of their own.
_GATE_SUFFIX = "_w"
_UP_SUFFIX = "_v"


class StackedKey(NamedTuple):
    """The key that a tensor is stored under, and its offset in the stack there. Without a stack both are empty."""

    key: str
    offset: Shape
    stack_shape: Shape


@dataclass(frozen=True)
class KeyScheme:
    """How the tensors of one model get their keys.

    Attributes:
        stacks_layers: Whether the transformer layers are all alike, and so are stacked.
        fuses_norms: Whether the norms, which have the local layers' names, are stored under the fused ones.
        layer_counts: The number of layers, by stack.
        expert_count: The number of experts in a layer.
    """

    stacks_layers: bool
    fuses_norms: bool
    layer_counts: Mapping[str, int]
    expert_count: int

    @classmethod
    def of(cls, tensors: Mapping[str, LazyTensor], args: Arguments, impl: str | None) -> KeyScheme:
        """Return the scheme that Megatron uses for a model with these tensors, arguments and implementation."""
        patterns = [args.get(name) for name in ("moe_layer_freq", "linear_attention_freq")]
        has_one_kind_of_layer = all(pattern in (None, 1, -1) for pattern in patterns)  # MindSpeed-LLM's recipes say -1
        fuses_norms = impl == LOCAL
        if has_latent_attention(tensors):  # MindSpeed-LLM's spec for it renames the norms, and Megatron Core's does not
            fuses_norms = not any("linear_kv_down_proj" in name for name in tensors)
        return cls(
            stacks_layers=has_one_kind_of_layer and _layers_are_alike(tensors),
            fuses_norms=fuses_norms,
            layer_counts=stages.count_layers(tensors),
            expert_count=experts.count_experts(tensors),
        )

    def key_of(self, name: str) -> StackedKey:
        """Return where the tensor with this name is stored. An expert's name must have the sequential spelling."""
        key = convert_name(name, TE) if self.fuses_norms else name
        index = []
        stack_shape = []
        layer = stages.split_layer(key)
        if layer and self.stacks_layers and _TRANSFORMER_STACK.fullmatch(layer.stack):
            key = layer.stack + layer.rest.removeprefix(".")
            index.append(layer.number)
            stack_shape.append(self.layer_counts[layer.stack])
        expert = experts.split_expert(key)
        if expert:
            key = expert.head.removesuffix("local_experts.") + "experts" + expert.tail
            index.append(expert.number)
            stack_shape.append(self.expert_count)
        return StackedKey(key, tuple(index), tuple(stack_shape))


def by_name(by_key: Mapping[str, LazyTensor], layers: stages.StageLayers, args: Arguments) -> dict[str, LazyTensor]:
    """Turn stored tensors into the model's.

    Args:
        by_key: The weights, or one of the optimizer's states, by key.
        layers: The plain model's layer numbers. Where layers have keys of their own, those count no-op layers.
        args: The run's arguments, which say how the model spelt its names.

    Returns:
        One tensor for each of the model's names.
    """
    local = {}
    for key, tensor in _unstacked(_with_gates_joined(by_key)).items():
        name = convert_name(key.replace(".experts.experts.", ".experts.local_experts."), LOCAL)
        local[layers.global_name(name)] = tensor
    if args.get("transformer_impl", TE) == LOCAL:
        return local
    grouped = bool(args.get("moe_grouped_gemm"))
    return {
        experts.convert_expert_name(convert_name(name, TE, local), grouped=grouped): tensor
        for name, tensor in local.items()
    }


def object_key(name: str, index: Sequence[object], stack_shape: Sequence[object]) -> str:
    """Return the key of a value that is no tensor.

    Each entry of a stack has its own, and a lone value is a stack of one.
    """
    dotted_index = ".".join(map(str, index or [0]))
    dotted_shape = ".".join(map(str, stack_shape or [1]))
    return f"{name}/shard_{dotted_index}_{dotted_shape}"


def with_numbers(key: str, index: Sequence[str]) -> str:
    """Return a stacked key with the numbers of one entry of the stack put back."""
    remaining = list(index)
    for pattern in _STACKED_KEYS:
        match = pattern.fullmatch(key)
        if match:
            key = f"{match[1]}{remaining.pop(0)}.{match[2]}"
    return key


def _with_gates_joined(by_key: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    joined = dict(by_key)
    for key in by_key:
        stem = key.removesuffix(_GATE_SUFFIX)
        if key.endswith(_GATE_SUFFIX) and stem + _UP_SUFFIX in by_key:
            joined[stem] = concatenate([joined.pop(key), joined.pop(stem + _UP_SUFFIX)])
    return joined


def _unstacked(by_key: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    unstacked = dict(by_key)
    for pattern in _STACKED_KEYS:
        for key in list(unstacked):
            match = pattern.fullmatch(key)
            if match is None:
                continue
            for number, tensor in enumerate(unstack(unstacked.pop(key))):
                unstacked[f"{match[1]}{number}.{match[2]}"] = tensor
    return unstacked


def _layers_are_alike(tensors: Mapping[str, LazyTensor]) -> bool:
    # By stack, then layer: the names and shapes within the layer.
    contents: dict[str, dict[int, set[tuple[str, Shape]]]] = defaultdict(lambda: defaultdict(set))
    for name, tensor in tensors.items():
        layer = stages.split_layer(name)
        if layer and _TRANSFORMER_STACK.fullmatch(layer.stack):
            contents[layer.stack][layer.number].add((layer.rest, tensor.shape))
    for stack in contents.values():
        if any(stack.get(number) != stack.get(0) for number in range(max(stack) + 1)):
            return False
    return True
