"""Finding where the model chunks of this rank belong in the whole model.

A layer's own `layer_number` is wrong under several ways of dividing a pipeline, so it is never read. The layers are
counted, stage by stage in the schedule's order, and the count and the order are then checked against the model.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from megatron.core import mpu
from torch import nn

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.megatron import resolver, versions
from layerzero_ckpt.megatron.regions import ParallelPosition
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models.megatron import pipeline, stages
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.names import is_word_embedding
from layerzero_ckpt.models.megatron.stages import DECODER, StageLayers
from optim_state.names import walk
from optim_state.protocols import is_a

_ChunkId = tuple[int, int]  # the pipeline rank, and the chunk's place among that rank's


class _Chunk(NamedTuple):
    """What the other stages need to know of one model chunk."""

    names: list[str]  # of its parameters
    noops: dict[str, set[int]]  # by stack
    starts: set[str]  # the stacks that it says begin here
    ends: set[str]  # and end here
    configured_layers: int | None  # in the whole decoder, by the chunk's own config


def make_resolvers(
    chunks: Sequence[nn.Module], here: ParallelPosition, coordinator: Coordinator
) -> list[resolver.MegatronSpecResolver]:
    """Return the resolver of each chunk.

    All ranks must call this, since a stage's layer numbers depend on the stages before it.

    Raises:
        Unsupported: The layers cannot be numbered with certainty.
    """
    pp_rank = mpu.get_pipeline_model_parallel_rank()
    dp_rank = mpu.get_data_parallel_rank(with_context_parallel=True)
    speaks_for_stage = dp_rank == 0 and mpu.get_tensor_model_parallel_rank() == 0

    def survey() -> dict[_ChunkId, _Chunk]:
        if here.cuts_tensors:
            for number, chunk in enumerate(chunks):
                with _virtual_stage(number if len(chunks) > 1 else None):
                    resolver.note_regions(chunk)
        if not speaks_for_stage:
            return {}
        return {(pp_rank, number): _describe(chunk) for number, chunk in enumerate(chunks)}

    numbered = coordinator.all_reduce(survey, functools.partial(_number_layers, args=vars(versions.get_args())))
    return [
        resolver.MegatronSpecResolver(chunk, here, *numbered[pp_rank, number]) for number, chunk in enumerate(chunks)
    ]


@contextmanager
def _virtual_stage(number: int | None) -> Iterator[None]:
    """Set the global from which Megatron 0.12 reads the virtual stage, for the length of the block."""
    before = mpu._VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK
    mpu._VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK = before if number is None else number
    try:
        yield
    finally:
        mpu._VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK = before


def _describe(chunk: nn.Module) -> _Chunk:
    noops: dict[str, set[int]] = defaultdict(set)
    starts = set()
    ends = set()
    configured_layers = None
    for module, _, prefix in walk(chunk):
        if is_a(module, "NoopTransformerLayer"):
            layer = stages.split_layer(f"{prefix}weight")
            if layer:
                noops[layer[0]].add(layer[1])
        elif is_a(module, "TransformerBlock"):
            stack = f"{prefix}layers."
            if getattr(module, "pre_process", False):
                starts.add(stack)
            if getattr(module, "post_process", False):
                ends.add(stack)
            if stack == DECODER:
                configured_layers = getattr(module.config, "num_layers", None)
    names = [name for name, _ in resolver.parameters(chunk)]
    return _Chunk(names, dict(noops), starts, ends, configured_layers)


def _number_layers(reports: list[dict[_ChunkId, _Chunk]], args: Arguments) -> dict[_ChunkId, tuple[int, StageLayers]]:
    """Return, for each chunk, its place in the schedule's order and the numbers of its layers."""
    by_id: dict[_ChunkId, _Chunk] = {}
    for report in reports:
        by_id.update(report)
    ranks = max(rank for rank, _ in by_id) + 1
    most_chunks = max(number for _, number in by_id) + 1
    schedule = stages.schedule_order(ranks, most_chunks, v_shaped=pipeline.is_v_shaped(args))
    order = [chunk_id for chunk_id in schedule if chunk_id in by_id]
    chunks = [by_id[chunk_id] for chunk_id in order]
    if len(chunks) > 1:
        _check_repeated_names(chunks)
        _check_order(chunks)
        _check_count(chunks, args)
    counts = [stages.count_layers(chunk.names) for chunk in chunks]
    numbered = stages.number_stages(counts, [chunk.noops for chunk in chunks])
    return dict(zip(order, enumerate(numbered)))


def _check_repeated_names(chunks: Sequence[_Chunk]) -> None:
    seen: Counter[str] = Counter()
    for chunk in chunks:
        seen.update(name for name in set(chunk.names) if not stages.split_layer(name))
    # Under multi-token prediction, Megatron keeps the stages' embeddings equal.
    repeated = [name for name, count in seen.items() if count > 1 and not is_word_embedding(name)]
    numbered = [name for name in repeated if stages.looks_like_layer(name)]
    if numbered:
        raise Unsupported(
            f"Several pipeline stages have {format_list(numbered)}, and their layers cannot be told apart.",
            remedy="Keep a stage's layers in a list whose name ends in `layers` or `blocks`.",
        )
    if repeated:
        log.warning("Several pipeline stages have %s. Each keeps its own.", format_list(repeated))


def _check_order(chunks: Sequence[_Chunk]) -> None:
    """Raise `Unsupported` if a stage has layers of a stack before the stack's first stage, or after its last."""
    holders: dict[str, list[int]] = defaultdict(list)
    for stage, chunk in enumerate(chunks):
        for stack in stages.count_layers(chunk.names):
            holders[stack].append(stage)
    for stack, held in holders.items():
        starts = [stage for stage, chunk in enumerate(chunks) if stack in chunk.starts]
        ends = [stage for stage, chunk in enumerate(chunks) if stack in chunk.ends]
        if (starts and starts[0] > held[0]) or (ends and ends[-1] < held[-1]):
            raise Unsupported(
                f"The layers in {stack.rstrip('.')} cannot be numbered: the pipeline's stages do not run in the "
                "interleaved order, and --schedules-method is not dualpipev.",
                remedy="Use one of these two schedules.",
            )


def _check_count(chunks: Sequence[_Chunk], args: Arguments) -> None:
    """Raise `Unsupported` unless the stages add up to the decoder's layers, by the arguments or the config."""
    held = [len(stages.layer_numbers(chunk.names, DECODER)) for chunk in chunks]
    promised = pipeline.promised_layers(args)
    if not any(held) or promised is None or sum(held) == promised:
        return
    with_noops = sum(held) + sum(len(chunk.noops.get(DECODER, ())) for chunk in chunks)
    if {chunk.configured_layers for chunk in chunks} != {with_noops}:
        raise Unsupported(
            f"The arguments promise {promised} layers, but the pipeline's stages hold {format_list(held, 64)} in "
            f"{DECODER.rstrip('.')}, so the layers cannot be numbered.",
            remedy="Make the stages add up to --num-layers.",
        )
