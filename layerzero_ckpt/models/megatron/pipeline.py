"""What the training arguments say about a model's layers, and about their division among pipeline stages."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.megatron.arguments import Arguments, is_multimodal
from layerzero_ckpt.models.megatron.stages import (
    DECODER,
    StageLayers,
    count_layers,
    layer_numbers,
    number_stages,
    split_layer,
)

LAYER_LISTS = ("num_layer_list", "pipeline_num_transformer_layers")  # each stage's number of layers
END_STAGE_SIZES = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
END_STAGE_SWITCHES = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
UNEVEN_STAGES = (*LAYER_LISTS, "pipeline_model_parallel_layout", *END_STAGE_SIZES, *END_STAGE_SWITCHES)

_MISSING_LAYERS_LISTED = 8
_MOST_NOOPS_PER_LAYER = 100  # beyond that, a gap in the layer numbers is damage


def numbers_in(value: object) -> list[int]:
    """Return the numbers in an argument, which may be the flag's text ("3,1") or what MindSpeed parsed it into."""
    if isinstance(value, str):
        return [int(number) for number in re.findall(r"[0-9]+", value)]
    if isinstance(value, list | tuple | set | frozenset):
        return [number for item in value for number in numbers_in(item)]
    return [value] if type(value) is int else []


def is_v_shaped(args: Arguments) -> bool:
    """Return whether the run had MindSpeed's DualPipeV schedule, in which the first rank also ends the model."""
    return args.get("schedules_method") == "dualpipev"


def noop_layers(args: Arguments) -> set[int]:
    """Return the layers with which MindSpeed padded the pipeline.

    They compute nothing, and `num_layers` counts them.
    """
    return set(numbers_in(args.get("noop_layers")))


def has_lost_noop_layers(args: Arguments) -> bool:
    """Return whether the run had no-op layers that are not on record: release 0.1 left sets out of the arguments.

    MindSpeed's parser gives every run both of these arguments.
    """
    return "optimization_level" in args and "noop_layers" not in args


def promised_layers(args: Arguments) -> int | None:
    """Return how many layers with weights the decoder has, or None if the arguments do not tell."""
    total = args.get("decoder_num_layers") or args.get("num_layers")
    if type(total) is not int or is_multimodal(args) or has_lost_noop_layers(args):
        return None
    if noop_layers(args):
        return total - len(noop_layers(args))
    for name in LAYER_LISTS:
        if args.get(name):
            return sum(numbers_in(args[name]))
    return total


def decoder_stack(names: Iterable[str]) -> str:
    """Return the stack that `num_layers` is about. MindSpeed-LLM's LoRA puts the whole model under peft's prefix."""
    wrapped = f"base_model.model.{DECODER}"
    return wrapped if any(name.startswith(wrapped) for name in names) else DECODER


def count_decoder_layers(names: Collection[str]) -> int:
    """Return how many of the decoder's layers have a tensor among these names."""
    return len(layer_numbers(names, decoder_stack(names)))


def transformer_stacks(names: Iterable[str]) -> list[str]:
    """Return the stacks of Megatron's own layers.

    A VAE may have a `decoder.layers` too, with activations in between.
    """
    stacks = []
    for layer in filter(None, map(split_layer, names)):
        is_decoder = f".{layer.stack}".endswith(f".{DECODER}")
        if is_decoder and ".linear_" in layer.rest:
            stacks.append(layer.stack)
    return list(dict.fromkeys(stacks))


def missing_layers(names: Collection[str], args: Arguments) -> str | None:
    """Describe the decoder's layers that the arguments promise and the names lack. Return None if there are none."""
    stack = decoder_stack(names)
    stored = set(layer_numbers(names, stack))
    promised = promised_layers(args)
    if not stored or promised is None:
        return None
    present = [number for number in stored if number < promised]
    if len(present) == promised:
        return None
    searched = range(min(promised, len(stored) + _MISSING_LAYERS_LISTED))
    listed = format_list(f"{stack}{number}" for number in searched if number not in stored)
    return f"its arguments promise {promised} layers, but it has {len(present)} of them: it lacks {listed}"


def arguments_without_noop_layers(args: Arguments, names: Collection[str]) -> dict[str, object]:
    """Return the arguments to change so that they describe the plain model, whose tensors have these names."""
    noops = noop_layers(args)
    if not noops and not has_lost_noop_layers(args):
        return {}
    changes: dict[str, object] = {"noop_layers": None}
    layers = count_decoder_layers(names)
    for name in ("num_layers", "encoder_num_layers"):
        if layers and args.get(name):
            changes[name] = layers
    dense_layers = args.get("first_k_dense_replace") or 0
    if dense_layers > 0:
        changes["first_k_dense_replace"] = len(set(range(dense_layers)) - noops)
    layer_kinds = args.get("moe_layer_freq")
    if isinstance(layer_kinds, list):
        changes["moe_layer_freq"] = [kind for number, kind in enumerate(layer_kinds) if number not in noops]
    return changes


def number_stored_stages(stages: Sequence[Collection[str]], args: Arguments, source: object) -> list[StageLayers]:
    """Number the layers in files that keep each stage's own names.

    A file shows only the layers that have tensors in it, so the count is checked against the arguments.

    Args:
        stages: The names in each stage, in the schedule's order.
        args: The run's arguments.
        source: What to call the checkpoint in errors.

    Returns:
        The numbering of each stage.

    Raises:
        Unsupported: The names and the arguments do not settle the numbers.
    """
    counts = [count_layers(names) for names in stages]
    every_name = [name for names in stages for name in names]
    only_gaps_show_noops = has_lost_noop_layers(args) or (noop_layers(args) and is_multimodal(args))
    if only_gaps_show_noops:
        stacks = transformer_stacks(every_name)
        return number_stages(counts, [_gaps_by_stack(names, stacks, source) for names in stages])

    stack = decoder_stack(every_name)
    stored_sizes = [stage_counts[stack] for stage_counts in counts]
    if not _has_unseen_layers(stored_sizes, args):
        return number_stages(counts, [{} for _ in stages])

    stage_size = _even_stage_size(stored_sizes, args, source)
    noops = []
    for stage, names in enumerate(stages):
        own_noops = {noop % stage_size for noop in noop_layers(args) if noop // stage_size == stage}
        if own_noops.intersection(layer_numbers(names, stack)):
            raise Unsupported(f"{source}: stage {stage} has weights in a layer that --noop-layers names.")
        counts[stage][stack] = stage_size
        noops.append({stack: own_noops})
    return number_stages(counts, noops)


def _has_unseen_layers(stored_sizes: Sequence[int], args: Arguments) -> bool:
    """Return whether layers without tensors, no-op or frozen, shift the numbers of the others."""
    promised = promised_layers(args)
    if promised is None or not any(stored_sizes):
        return False
    if noop_layers(args):
        return True
    return len(stored_sizes) > 1 and sum(stored_sizes) < promised


def _gaps_by_stack(names: Collection[str], stacks: Iterable[str], source: object) -> dict[str, set[int]]:
    gaps = {}
    for stack in stacks:
        numbers = layer_numbers(names, stack)
        highest = max(numbers, default=0)
        if highest > _MOST_NOOPS_PER_LAYER * len(numbers):
            raise Unsupported(
                f"{source}: the layer numbers {format_list(sorted(numbers))} are too far apart to be one stage's."
            )
        gaps[stack] = set(range(highest)) - set(numbers)
    return gaps


def _even_stage_size(stored_sizes: Sequence[int], args: Arguments, source: object) -> int:
    """Return the number of layers on each stage, no-op layers included, where the stages are equally long."""
    total: int = args.get("decoder_num_layers") or args["num_layers"]
    size, remainder = divmod(total, len(stored_sizes))
    is_uneven = len(stored_sizes) > 1 and any(args.get(name) for name in UNEVEN_STAGES)
    if is_uneven or remainder or max(stored_sizes) > size:
        raise Unsupported(
            f"{source}: its arguments promise {promised_layers(args)} layers, but its stages hold "
            f"{format_list(stored_sizes, 64)} in {DECODER.rstrip('.')}, so the layers cannot be numbered.",
            remedy="Use a checkpoint that has every layer.",
        )
    return size
