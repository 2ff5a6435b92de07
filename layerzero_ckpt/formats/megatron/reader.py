"""Reading the weights in Megatron's `torch` format."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported, treat_as_corrupt
from layerzero_ckpt.formats.caveats import Caveats
from layerzero_ckpt.formats.discovery import MEGATRON
from layerzero_ckpt.formats.foreign import ForeignCheckpoint, label_records
from layerzero_ckpt.formats.megatron.files import Document, FileRank, MegatronFiles, open_files
from layerzero_ckpt.formats.megatron.joining import Stage, StateDict, first_state_dict, has_packed_experts, join_stage
from layerzero_ckpt.formats.megatron.state import position_of, read_common
from layerzero_ckpt.formats.metadata import ParallelLayout
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.models.extra_state import EXTRA_STATE, is_empty
from layerzero_ckpt.models.megatron import pipeline
from layerzero_ckpt.models.megatron.expert_layout import ExpertShare
from layerzero_ckpt.models.megatron.names import EMBEDDING, OUTPUT, ends_language_model
from layerzero_ckpt.models.megatron.stages import StageLayers, schedule_order
from layerzero_ckpt.models.megatron.ties import UNTIE, find_ties
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor

_MODEL_KEY = "model"
_EMA_KEY = "ema_model"
_NAMELESS_OPTIMIZER = (
    "Megatron's torch format stores optimizer state without names. To keep it, save with --ckpt-format torch_dist, "
    "and with --dist-ckpt-optim-fully-reshardable if the optimizer is distributed."
)


class _Part(NamedTuple):
    """The weights or their EMA, under the whole model's names.

    Attributes:
        diverged: For the tensors whose copies are not equal, between which ranks they differ.
        ties: For the last stage's copy of an embedding, that embedding.
        stages: The numbering of each stage's layers.
        vp: The number of virtual stages on each rank.
    """

    tensors: dict[str, LazyTensor]
    diverged: dict[str, str]
    ties: dict[str, str]
    stages: dict[Stage, StageLayers]
    vp: int


def open_megatron(folder: Location) -> ForeignCheckpoint:
    """Open one iteration's folder.

    Raises:
        CorruptCheckpoint: Files are missing, damaged or of another save.
        Unsupported: The files do not tell how their tensors form the whole model.
    """
    with treat_as_corrupt(folder):
        files = open_files(folder)
        first_document = files.expert_document(ExpertShare(0, 0), 0)
        weights = _read_part(files, first_document, _MODEL_KEY)
        parts = {MODEL: weights}
        if any(key.startswith(_EMA_KEY) for key in first_document):
            parts[EMA] = _read_part(files, first_document, _EMA_KEY)
        extra_state = _fp8_state(files, weights) if files.args.get("fp8") else {}
        sizes = {**files.sizes, "vp": weights.vp}
        metadata, layout, state = read_common(folder, first_document, sizes, weights.tensors)
    if "optimizer" in first_document:
        metadata = dataclasses.replace(metadata, optimizer_unavailable_reason=_NAMELESS_OPTIMIZER)
    return ForeignCheckpoint(
        location=folder,
        format=MEGATRON,
        tensors={name: part.tensors for name, part in parts.items()},
        metadata=metadata,
        ties={copy: original for part in parts.values() for copy, original in part.ties.items()},
        caveats=Caveats(diverged={name: part.diverged for name, part in parts.items() if part.diverged}),
        was_packed=any(has_packed_experts(files, stage) for stage in weights.stages),
        common_state=state,
        rng_states_of=functools.partial(_rng_states_of, files, layout),
        stored_extra_state=extra_state,
        archives=files.archives,
    )


def _read_part(files: MegatronFiles, first_document: Document, key: str) -> _Part:
    chunk_keys = _chunk_keys(first_document, key)
    if not chunk_keys:
        raise CorruptCheckpoint(f"{files.archives[0].file} holds no weights: it has no {key!r}.")
    for document in files.documents.values():
        for chunk_key in chunk_keys:
            _require_megatron_core(files.folder, document[chunk_key])
            label_records(document[chunk_key])

    # Damaged arguments may claim any number of ranks. One more than there are files is enough to meet a missing one.
    pp_ranks = min(files.sizes["pp"], len(files.documents) + 1)
    v_shaped = _is_v_shaped(files, pp_ranks, chunk_keys)
    order = schedule_order(pp_ranks, len(chunk_keys), v_shaped=v_shaped)
    stages = [Stage(pp_rank, chunk_keys[chunk]) for pp_rank, chunk in order]
    stage_names = [list(first_state_dict(files, stage)) for stage in stages]
    numbering = dict(zip(stages, pipeline.number_stored_stages(stage_names, files.args, files.folder)))

    is_tied = not files.args.get(UNTIE, True)
    tensors: dict[str, LazyTensor] = {}
    diverged = {}
    for stage, layers in numbering.items():
        joined = join_stage(files, stage)
        for local_name, difference in joined.diverged.items():
            diverged[layers.global_name(local_name)] = difference
        has_unused_output = is_tied and files.args.get("mtp_num_layers") and EMBEDDING in joined.tensors
        for local_name, tensor in joined.tensors.items():
            if has_unused_output and local_name == OUTPUT:  # see models/megatron/ties.py
                continue
            name = layers.global_name(local_name)
            if name in tensors and not reader.equal(name, tensor, tensors[name]):
                raise Unsupported(f"{files.folder}: stages have different {name}, and cannot be told apart.")
            tensors[name] = tensor
    ties = find_ties(tensors, tensors) if is_tied else {}
    vp = 1 if v_shaped else len(chunk_keys)  # Megatron does not count dualpipev's chunks as virtual stages
    return _Part(tensors, diverged, ties, numbering, vp)


def _chunk_keys(document: Document, key: str) -> list[str]:
    """List the keys of a file's model chunks. It has one chunk under `key`, or several under `key` and a number."""
    if key in document:
        return [key]
    keys: list[str] = []
    while f"{key}{len(keys)}" in document:
        keys.append(f"{key}{len(keys)}")
    return keys


def _require_megatron_core(folder: Location, state_dict: StateDict) -> None:
    is_nested = any(isinstance(value, dict) and not name.endswith(EXTRA_STATE) for name, value in state_dict.items())
    if is_nested:
        raise Unsupported(
            f"{folder} holds Megatron's legacy model classes.",
            remedy="Convert it to Megatron Core first, with Megatron's tools/checkpoint/convert.py.",
        )


def _is_v_shaped(files: MegatronFiles, pp_ranks: int, chunk_keys: Sequence[str]) -> bool:
    """Return whether the chunks are in DualPipeV's order. A converter's files may have no arguments to say so."""
    ends_on_first_rank = False
    if pp_ranks > 1 and len(chunk_keys) > 1:
        ends_on_first_rank = ends_language_model(first_state_dict(files, Stage(0, chunk_keys[-1])))
    if len(chunk_keys) == 2:
        return ends_on_first_rank or pipeline.is_v_shaped(files.args)
    if ends_on_first_rank:
        raise Unsupported(
            f"{files.folder}: the first of its pipeline ranks ends the model, in its chunk {len(chunk_keys) - 1}. Only "
            "dualpipev is known to do that, with two chunks, so the layers cannot be numbered."
        )
    return False


def _fp8_state(files: MegatronFiles, weights: _Part) -> dict[str, object]:
    extra_state: dict[str, object] = {}
    for stage, layers in weights.stages.items():
        for name, value in first_state_dict(files, stage).items():
            if name.endswith(EXTRA_STATE) and isinstance(value, LazyTensor) and not is_empty(value):
                extra_state[layers.global_name(name)] = value
    return extra_state


def _rng_states_of(files: MegatronFiles, layout: ParallelLayout, rank: int) -> object:
    if layout.ep > 1:  # expert ranks have their own
        return None
    position = position_of(layout, rank)
    document = files.documents.get(FileRank(position.tp, position.pp), {})
    return StoredState.from_document(document).fields.get("rng_states")
