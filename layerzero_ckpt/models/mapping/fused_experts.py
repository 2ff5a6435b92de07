"""A language model's experts as transformers 5 has them in memory, and may save them: two tensors for each layer."""

from __future__ import annotations

import re
from collections.abc import Iterable

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models import stacked_experts
from layerzero_ckpt.models.mapping.family import Tensors
from layerzero_ckpt.models.mapping.rules import TensorMapping
from layerzero_ckpt.tensors.lazy import LazyTensor

FUSED_INPUT = "mlp.experts.gate_up_proj"  # [experts, gate and up, hidden]
_FUSED_OUTPUT = "mlp.experts.down_proj"  # [experts, hidden, inner]
_ROUTER = "mlp.gate.weight"
_EXPERT = re.compile(r".*\.local_experts\.(?P<number>[0-9]+)\.linear_fc(?P<matrix>[12])\.weight")
_LAYER = re.compile(r".*?\.layers\.[0-9]+\.")


def unfused(tensors: Tensors, mappings: Iterable[TensorMapping]) -> dict[str, LazyTensor]:
    """Give each expert's matrices, and the router, the names that a family's rules have for them.

    Raises:
        Mismatch: A layer's two tensors do not fit each other, or hold another number of experts than the rules.
    """
    tensors = stacked_experts.rearranged(tensors, stacked_experts.Layout.OUTPUTS_FIRST)
    separate = dict(tensors)
    unused = {name: set(range(tensor.shape[0])) for name, tensor in tensors.items() if name.endswith(FUSED_INPUT)}
    for (megatron_name, hf_names), _ in mappings:
        layer = _LAYER.match(hf_names[0])
        if layer is None or layer[0] + FUSED_INPUT not in tensors:
            continue
        if megatron_name.endswith(".router.weight") and layer[0] + _ROUTER in separate:
            separate[hf_names[0]] = separate.pop(layer[0] + _ROUTER)
        expert = _EXPERT.fullmatch(megatron_name)
        if expert is None:
            continue
        gate, up, down = _matrices(tensors, layer[0], int(expert["number"]))
        separate.update(zip(hf_names, (gate, up) if expert["matrix"] == "1" else (down,), strict=True))
        unused[layer[0] + FUSED_INPUT].discard(int(expert["number"]))
    for name, experts in unused.items():
        if not experts:
            del separate[name], separate[name.removesuffix(FUSED_INPUT) + _FUSED_OUTPUT]
    return separate


def _matrices(tensors: Tensors, layer: str, expert: int) -> tuple[LazyTensor, LazyTensor, LazyTensor]:
    inputs = tensors[layer + FUSED_INPUT]
    outputs = tensors.get(layer + _FUSED_OUTPUT)
    if outputs is None or len(outputs.shape) != 3:
        raise Mismatch(f"{layer}{FUSED_INPUT} has no stack of experts in {layer}{_FUSED_OUTPUT} beside it.")
    experts, hidden, inner = outputs.shape
    if inputs.shape != (experts, 2 * inner, hidden) or expert >= experts:
        raise Mismatch(f"{layer}{FUSED_INPUT} has the shape {list(inputs.shape)}, which does not fit the model.")
    both = inputs.select(expert)
    return both.narrow(0, 0, inner), both.narrow(0, inner, inner), outputs.select(expert)
