"""The tensors of a mixture of experts: their rules, and the sizes that they tell."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.mapping.language import MLP
from layerzero_ckpt.models.mapping.operations import Concatenate, Config
from layerzero_ckpt.models.mapping.rules import Condition, Rule
from layerzero_ckpt.models.mapping.run import Run

ROUTER = MLP + "router.weight"
ROUTER_BIAS = MLP + "router.expert_bias"
EXPERT = MLP + "experts.local_experts.{expert}."
SHARED = MLP + "shared_experts."
SHARED_GATE = SHARED + "gate_weight"


class ExpertSizes(NamedTuple):
    """What a model's tensors tell of its experts.

    Attributes:
        dense_layers: The numbers of the layers without experts.
        inner_size: The size inside one routed expert.
        shared_size: The size inside the shared experts together. 0 without any.
    """

    experts: int
    dense_layers: list[int]
    inner_size: int
    shared_size: int


def gated_mlp(megatron: str, hf: str, when: Condition) -> tuple[Rule, Rule]:
    """Return the rules for an MLP with Llama's names, between these two prefixes."""
    return (
        Rule(megatron + "linear_fc1", (hf + "gate_proj", hf + "up_proj"), (Concatenate(),), when=when),
        Rule(megatron + "linear_fc2", hf + "down_proj", when=when),
    )


def with_experts(rules: Iterable[Rule], hf_mlp: str, is_sparse: Condition) -> tuple[Rule, ...]:
    """Return a dense model's rules, with a router and routed experts in place of the MLP in the sparse layers."""
    kept = []
    for rule in rules:
        if rule.megatron.startswith(MLP):
            kept.append(dataclasses.replace(rule, when=lambda *where: not is_sparse(*where)))
        else:
            kept.append(rule)
    router = Rule(MLP + "router", hf_mlp + "gate", when=is_sparse)
    return (*kept, router, *gated_mlp(EXPERT, hf_mlp + "experts.{expert}.", is_sparse))


def measure(run: Run) -> ExpertSizes:
    """Return the sizes of a run's experts. Raises `KeyError` if it has none."""
    tensors = run.tensors
    sparse = [layer for layer in range(run.layers) if ROUTER.format(layer=layer) in tensors]
    first = sparse[0] if sparse else 0
    shared = tensors.get(SHARED.format(layer=first) + "linear_fc2.weight")
    return ExpertSizes(
        experts=tensors[ROUTER.format(layer=first)].shape[0],
        dense_layers=[layer for layer in range(run.layers) if layer not in sparse],
        inner_size=tensors[EXPERT.format(layer=first, expert=0) + "linear_fc2.weight"].shape[1],
        shared_size=shared.shape[1] if shared else 0,
    )


def count_shared(run: Run, sizes: ExpertSizes) -> int:
    """Return the number of shared experts, for a family in which each is as large as a routed one."""
    count, rest = divmod(sizes.shared_size, sizes.inner_size)
    if rest or not count:
        raise Mismatch(
            f"{run.architecture} has shared experts of the routed ones' size, {sizes.inner_size}, but the model's "
            f"have {sizes.shared_size} together.",
            remedy="Choose another target, such as --to megatron.",
        )
    return count


def to_arguments(config: Config, is_sparse: Condition, shared_size: int = 0) -> dict[str, Any]:
    """Return Megatron's arguments for where the experts are."""
    pattern = [int(is_sparse(config, {"layer": layer})) for layer in range(config["num_hidden_layers"])]
    return {
        "moe_layer_freq": 1 if all(pattern) else pattern,
        "moe_shared_expert_intermediate_size": shared_size or None,
        "moe_grouped_gemm": False,
    }
