"""The check after Megatron's own loader that each tensor, of the model and of the checkpoint, is accounted for."""

from __future__ import annotations

import re
from collections.abc import Sequence

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.load.options import matches_any
from layerzero_ckpt.engine.load.report import LoadReport
from layerzero_ckpt.errors import Mismatch, Unsupported
from layerzero_ckpt.formats import discovery, registry
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.megatron import mindspeed_mm, versions
from layerzero_ckpt.megatron.flags import FLAG_NAMES
from layerzero_ckpt.megatron.load_watch import Outcome, WatchedTensor
from layerzero_ckpt.megatron.request import LoadRequest, Provides
from layerzero_ckpt.messages import format_list, natural_sort_key
from layerzero_ckpt.models.megatron import experts, stages
from layerzero_ckpt.models.megatron.names import spellings
from layerzero_ckpt.models.wrapper_names import bare_name, is_adapter
from layerzero_ckpt.sharding.index import MODEL

_LEFT_OUT = "These stored tensors have no place in the model, and are left out"
_MISSING = f"Missing from the checkpoint (to go on without them: {FLAG_NAMES.allow_missing})"
_UNEXPECTED = f"In the checkpoint, but not in the model (to leave them out: {FLAG_NAMES.allow_missing})"


def require_all_filled(coordinator: Coordinator, request: LoadRequest, outcome: Outcome) -> None:
    """Check what the load did on all ranks. This is a collective.

    Raises:
        Mismatch: A tensor was not filled, or a stored one has no place, and nothing excuses it.
    """

    def conclude(outcomes: list[Outcome]) -> None:
        report = _report(request, Outcome.merged(outcomes))
        report.conclude(f"{request.ref.location} does not fit this job.")

    coordinator.all_reduce(lambda: outcome, conclude)


def _report(request: LoadRequest, outcome: Outcome) -> LoadReport:
    report = LoadReport()
    is_lenient = request.is_lenient or outcome.has_own_loader
    _report_unfilled(request, outcome, report, is_lenient=is_lenient)
    _report_unplaced(request, outcome, report, is_lenient=is_lenient)
    if outcome.unfilled and not any(tensor.is_parameter for tensor in outcome.filled):
        examples = format_list(outcome.unplaced, 3)
        report.problem("No parameter of the model is in it, so nothing was loaded", f"it has {examples}")
    return report


def _report_unfilled(request: LoadRequest, outcome: Outcome, report: LoadReport, *, is_lenient: bool) -> None:
    stored_names = [*outcome.unplaced, *(tensor.name for tensor in outcome.filled)]
    adapters_are_new = request.provides is Provides.ALL and not any(map(is_adapter, stored_names))
    unplaced_bare = set(map(bare_name, outcome.unplaced))
    for tensor in sorted(outcome.unfilled, key=lambda tensor: natural_sort_key(tensor.name)):
        name = tensor.name
        if bare_name(name) in unplaced_bare:
            report.problem("Stored under a wrapper's spelling that Megatron's loader does not resolve", name)
        elif request.excuses(name, trainable=tensor.trainable) or matches_any(bare_name(name), request.allow_missing):
            continue
        elif adapters_are_new and is_adapter(name):
            report.note("New adapter tensors, which start as the script set them", name)
        elif _is_kept_out_of_checkpoints(tensor):
            report.warning("The model keeps these out of its checkpoints; they stay as the script set them", name)
        elif is_lenient and not tensor.is_parameter:
            report.warning("These buffers are not stored, and stay as they are", name)
        else:
            report.problem(_MISSING, name)


def _is_kept_out_of_checkpoints(tensor: WatchedTensor) -> bool:
    return not tensor.listed or (mindspeed_mm.is_video_encoder(tensor.name) and not tensor.trainable)


def _report_unplaced(request: LoadRequest, outcome: Outcome, report: LoadReport, *, is_lenient: bool) -> None:
    unplaced = list(outcome.unplaced)
    if request.ref.format == discovery.TORCH_DIST:
        unplaced += _never_asked_for(request.ref, [tensor.name for tensor in (*outcome.filled, *outcome.unfilled)])
    for name in sorted(unplaced, key=natural_sort_key):
        if request.excuses(name):
            continue
        if is_lenient and not is_adapter(name):
            report.warning(_LEFT_OUT, name)
        else:
            report.problem(_UNEXPECTED, name)


def _never_asked_for(ref: CheckpointRef, live_names: Sequence[str]) -> list[str]:
    """Return the names in a torch_dist checkpoint that the model lacks. Megatron skips them without a word."""
    try:
        stored = registry.open_ref(ref).tensors[MODEL]
    except (Unsupported, Mismatch):
        return []
    live: set[str] = set()
    for name in live_names:
        live.update(map(_without_numbers, (name, *spellings(name))))
    layers = versions.get_args().num_layers

    def is_beyond_the_last_layer(name: str) -> bool:
        layer = stages.split_layer(name)
        return bool(layer and layers and layer.stack == stages.DECODER and layer.number >= layers)

    # Experts may be packed in the model, and are then named otherwise.
    dense = [name for name in stored if not experts.is_routed(name)]
    return [name for name in dense if _without_numbers(name) not in live or is_beyond_the_last_layer(name)]


def _without_numbers(name: str) -> str:
    """Return a bare name without layer numbers, since each pipeline stage counts from 0."""
    return re.sub(r"\.[0-9]+\.", ".", bare_name(name))
