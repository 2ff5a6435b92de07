"""Dividing a whole model among tensor-, pipeline- and expert-parallel ranks, or saying which sizes would work."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterable, Mapping

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.megatron.model import MegatronModel
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.families.registry import end_modules, family_with_cuts
from layerzero_ckpt.models.mapping.cuts import split_of
from layerzero_ckpt.models.megatron import experts, pipeline, stages, ties
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.expert_layout import ExpertLayout
from layerzero_ckpt.models.megatron.names import EMBEDDING
from layerzero_ckpt.models.megatron.tensor_parallel import REPLICATED, TensorParallelSplit
from layerzero_ckpt.models.megatron.vocabulary import is_vocabulary
from layerzero_ckpt.models.wrapper_names import bare_name

StageNames = dict[str, str]  # for a stage's own name of a tensor, the whole model's

_LARGEST_SUGGESTED_SIZE = 4096


def tensor_splits(
    model: MegatronModel, layout: ExpertLayout, replicated: Container[str]
) -> dict[str, TensorParallelSplit]:
    """Decide how each tensor is cut.

    Args:
        model: The model, whose vocabulary need not be padded yet.
        layout: The sizes of tensor parallelism, for the experts and for the rest.
        replicated: The tensors that the source shows to be whole on every rank. They need no rule.

    Returns:
        The split of each tensor.

    Raises:
        Mismatch: There is no rule for some tensor, or its size does not divide it.
    """
    if layout.tp == 1:
        return dict.fromkeys(model.tensors, REPLICATED)
    family = family_with_cuts(model.tensors)
    splits = {}
    without_rule = []
    for name in model.tensors:
        is_whole_expert = layout.slices == 1 and experts.split_expert(name)
        split = REPLICATED if is_whole_expert else split_of(name, model.tensors, family)
        if split is not None:
            splits[name] = split
        elif name in replicated:
            splits[name] = REPLICATED
        else:
            without_rule.append(name)
    if without_rule:
        raise Mismatch(
            f"There is no rule for cutting {format_list(without_rule)} for tensor parallelism.",
            remedy="Only --tp 1 would work.",
        )
    of_experts = {name: split for name, split in splits.items() if experts.split_expert(name)}
    if layout.slices == layout.tp:
        of_experts = {}
    others = {name: split for name, split in splits.items() if name not in of_experts}
    _require_divisor("--tp", layout.tp, _sizes_to_divide(model, others))
    _require_divisor("--expert-tp", layout.slices, _sizes_to_divide(model, of_experts))
    return splits


def experts_per_group(names: Iterable[str], layout: ExpertLayout) -> int:
    """Return the number of a layer's experts on each rank, at least 1. Raises `Mismatch` if they do not divide."""
    count = experts.count_experts(names)
    if layout.ep > 1 and not count:
        raise Mismatch("The model has no experts that can be told apart.", remedy="Only --ep 1 would work.")
    _require_divisor("--ep", layout.ep, {"experts": count})
    if layout.tp_extends_ep:
        _require_divisor("--tp", layout.tp, {"experts of an expert-parallel rank": count // layout.ep})
    return max(1, count // layout.groups)


def pipeline_stages(model: MegatronModel, pp: int, vp: int, buffers: Container[str]) -> list[StageNames]:
    """Decide which tensors each stage holds, and under which names.

    Args:
        model: The model. Its stages count the no-op layers that its arguments name.
        pp: The size of pipeline parallelism.
        vp: The number of virtual stages on each rank.
        buffers: The tensors that are no parameters. One without a rule goes to every stage.

    Returns:
        The names of each stage, virtual ones included, in the schedule's order.

    Raises:
        Mismatch: There is no rule for some tensor, or the stages do not divide the layers.
    """
    if pp * vp == 1:
        return [{name: name for name in model.tensors}]
    families_ends = end_modules()
    towers = tuple(tower for ends in families_ends for tower in ends.towers)
    end_stage_of: dict[str, int | None] = {}
    for name in model.tensors:
        if bare_name(name).startswith(towers):
            end_stage_of[name] = 0
        elif not stages.split_layer(name):
            end_stage_of[name] = stages.end_stage_of(name, families_ends)
    in_layers = [name for name in model.tensors if name not in end_stage_of]
    without_rule = [name for name, stage in end_stage_of.items() if stage is None]
    real_layers = _count_layers(in_layers, [name for name in without_rule if name not in buffers])
    noops = pipeline.noop_layers(model.args)
    layers = real_layers + len(noops)
    _require_divisor("--pp", pp, {"layers": layers}, parts_per_rank=vp)

    stage_and_number = stages.divide_layers(layers, noops, pp * vp)
    stage_names = [{name: name for name in without_rule} for _ in range(pp * vp)]
    for name in model.tensors:
        layer = stages.split_layer(name)
        if layer and name not in end_stage_of:
            stage, number = stage_and_number[layer.number]
            stage_names[stage][layer.with_number(number)] = name
            continue
        end_stage = end_stage_of[name]
        if end_stage is not None:
            stage_names[end_stage][name] = name
    for name in model.tensors:
        output = ties.output_of(name)
        if output and model.may_be_tied:
            stage_names[-1].setdefault(output, name)
    return stage_names


def _count_layers(names: Iterable[str], without_rule: Collection[str]) -> int:
    """Return the number of layers in the model's one stack, if all its parameters can be given a stage."""
    stacks = stages.count_layers(names)
    if len(stacks) != 1:
        reason = f"it has {len(stacks)} stacks of them"
    elif without_rule:
        reason = f"there is no rule for placing {format_list(without_rule)}"
    else:
        return stacks.total()
    raise Mismatch(
        f"The model's layers cannot be told apart for pipeline stages: {reason}.", remedy="Only --pp 1 would work."
    )


def _sizes_to_divide(model: MegatronModel, splits: Mapping[str, TensorParallelSplit]) -> dict[str, int]:
    """Return each size that tensor parallelism must divide, once, by what it counts."""
    tensors = model.tensors
    sizes = {}
    if model.head_counts and not all(map(experts.split_expert, splits)):
        sizes = dict(model.head_counts)
    elif any("attention.linear_" in name for name in splits):
        sizes = _head_counts(model.args)
    embedding_rows = {tensor.shape[0] for name, tensor in tensors.items() if name.endswith(EMBEDDING)}
    for name, split in splits.items():
        shape = tensors[name].shape
        if split.dim is None:
            continue
        if is_vocabulary(name) and embedding_rows == {shape[0]}:  # it will be padded to fit
            continue
        length = math.gcd(*split.section_lengths(shape[split.dim]))
        if length not in sizes.values():
            axis = "rows" if split.dim == 0 else "columns"
            sizes[f"{axis} of {name}"] = length
    return sizes


def _head_counts(args: Arguments) -> dict[str, int]:
    if not args.get("num_attention_heads"):
        raise Mismatch(
            "The source does not record the number of attention heads.",
            remedy="Give it with --like and a Hugging Face folder of this model; without that only --tp 1 would work.",
        )
    counts = {"attention heads": args["num_attention_heads"]}
    if args.get("group_query_attention") and args.get("num_query_groups"):
        counts["query groups"] = args["num_query_groups"]
    return counts


def _require_divisor(flag: str, size: int, counts: Mapping[str, int], parts_per_rank: int = 1) -> None:
    parts = size * parts_per_rank
    undivided = [f"the {count} {what}" for what, count in counts.items() if count % parts]
    if not undivided:
        return
    greatest = math.gcd(*counts.values())
    candidates = range(1, min(greatest, _LARGEST_SUGGESTED_SIZE) + 1)
    divisors = [candidate for candidate in candidates if greatest % candidate == 0]
    raise Mismatch(
        f"{flag} {size} does not divide {format_list(undivided, 3)}.",
        remedy=f"These values of {flag} would work: {format_list(divisors, 20)}.",
    )
