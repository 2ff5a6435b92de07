"""Reading Megatron's distributed format: DCP files, with layers and experts stacked under one key."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from typing import Any

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported, treat_as_corrupt
from layerzero_ckpt.formats.dcp.files import DcpFiles
from layerzero_ckpt.formats.discovery import TORCH_DIST
from layerzero_ckpt.formats.foreign import ForeignCheckpoint
from layerzero_ckpt.formats.megatron.state import position_of, read_common
from layerzero_ckpt.formats.metadata import ParallelLayout
from layerzero_ckpt.formats.torch_dist import keys, optimizer
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.models.extra_state import EXTRA_STATE, is_empty
from layerzero_ckpt.models.megatron import experts
from layerzero_ckpt.models.megatron.arguments import parallel_sizes
from layerzero_ckpt.models.megatron.pipeline import number_stored_stages
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.serialization.json_files import read_json
from layerzero_ckpt.tensors.lazy import LazyTensor

_COMMON_KEY = "common_state/shard_0_1"
_RNG_PREFIX = f"{keys.RNG}/shard_"
_EXTRA_STATE_KEY = re.compile(rf"(?P<name>.*{EXTRA_STATE})/shard_(?P<index>[0-9.]+)_[0-9.]+")
_MOST_CONFIG_BYTES = 1 << 20


def open_torch_dist(folder: Location, optimizer_folder: Location | None = None) -> ForeignCheckpoint:
    """Open one iteration's folder, and the second one of a program that saves the optimizer apart.

    Raises:
        CorruptCheckpoint: Files are missing or damaged.
        Unsupported: It has another backend, or its layers cannot be numbered.
    """
    _require_backend(folder)
    files = DcpFiles(folder)
    apart = DcpFiles(optimizer_folder) if optimizer_folder else None
    with treat_as_corrupt(folder):
        document = _common_document(folder, files)
        if optimizer_folder and apart:
            document = {**document, **_common_document(optimizer_folder, apart)}
        args = StoredState.from_document(document).arguments()
        stored = optimizer.sort_tensors({**files.tensors, **(apart.tensors if apart else {})})
        (layers,) = number_stored_stages([stored.weights], args, folder)
        weights = keys.by_name(stored.weights, layers, args)
        if not weights:
            raise CorruptCheckpoint(f"{folder} holds no weights.")
        metadata, layout, state = read_common(folder, document, parallel_sizes(args), weights)

        grad_scalers = list(optimizer.values_under("grad_scaler", document.get("optimizer")))
        if grad_scalers:
            state = state.with_fields(grad_scaler=grad_scalers[0])
        states = {key: keys.by_name(tensors, layers, args) for key, tensors in stored.states.items()}
        reason = optimizer.why_unavailable(states, weights, args, has_flat_buckets=stored.has_flat_buckets)
        if reason:
            states = {}
        trained = optimizer.saved_params(states, document.get("optimizer"))
        extra_state = _fp8_state(files) if args.get("fp8") else {}
    return ForeignCheckpoint(
        location=folder,
        format=TORCH_DIST,
        tensors=optimizer.as_parts(states, weights),
        metadata=dataclasses.replace(metadata, has_optimizer=bool(trained), optimizer_unavailable_reason=reason),
        common_state=state,
        rng_states_of=functools.partial(_rng_states_of, folder, files, layout),
        stored_extra_state=extra_state,
        trained=trained,
        find_damage=lambda: itertools.chain(files.problems(), apart.problems() if apart else ()),
    )


def _require_backend(folder: Location) -> None:
    with treat_as_corrupt(folder / keys.CONFIG):
        backend = read_json(folder / keys.CONFIG, _MOST_CONFIG_BYTES)["sharded_backend"]
    if backend != "torch_dist":
        raise Unsupported(f"{folder} has the backend {backend!r}.", remedy="Save it with --ckpt-format torch_dist.")


def _common_document(folder: Location, files: DcpFiles) -> Any:
    """Read the dict that all ranks share.

    Newer releases keep it among the DCP objects, older ones in a file of its own.
    """
    if _COMMON_KEY in files.objects:
        return files.object(_COMMON_KEY)[0]
    return Archive(folder / keys.COMMON).document


def _fp8_state(files: DcpFiles) -> dict[str, object]:
    extra_state: dict[str, object] = {}
    for key in files.objects:
        match = _EXTRA_STATE_KEY.fullmatch(key)
        if match is None:
            continue
        value = files.object(key)[0]
        name = keys.with_numbers(match["name"], match["index"].split("."))
        if isinstance(value, LazyTensor) and not is_empty(value) and not experts.is_routed(name):
            extra_state[name] = value
    return extra_state


def _rng_states_of(folder: Location, files: DcpFiles, layout: ParallelLayout, rank: int) -> object:
    """Return a rank's RNG states.

    They are stacked by pipeline rank, then tensor-parallel rank, and in some releases by replica.
    """
    any_key = next((key for key in files.objects if key.startswith(_RNG_PREFIX)), None)
    if any_key is None:
        return None
    with treat_as_corrupt(folder):
        position = position_of(layout, rank)
        stack_shape = any_key.rpartition("_")[2].split(".")
        index = [position.pp, position.tp]
        for replicas in stack_shape[2:]:
            counts_context_ranks = int(replicas) == (layout.dp or 1) * layout.cp
            index.append(position.replica if counts_context_ranks else position.replica // layout.cp)
        key = keys.object_key(keys.RNG, index, stack_shape)
        return files.object(key)[0] if key in files.objects else None
