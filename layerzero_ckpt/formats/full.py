"""One flat {name: tensor} file, .safetensors or .pt."""

from __future__ import annotations

from typing import Any

import torch

from optim_state.names import clean

from ..errors import CorruptCheckpoint, Unsupported, UsageError, log, some
from ..layout.catalogue import MODEL
from ..storage.archives import Archive, write_archive
from ..storage.locations import Location
from ..storage.pickling import Payload
from ..storage.stored import Stored
from ..storage.values import encode
from .checkpoint import Checkpoint
from .discovery import FULL
from .exporting import Export, Options, Progress, payloads, select, size_of, unprefixed
from .megatron.names import impl_of
from .plain import EXTRA_STATE, PlainCheckpoint, is_empty, label_records
from .safetensors_file import check_storable, is_storable, read_safetensors, write_safetensors

SAFETENSORS, ENDINGS = ".safetensors", (".safetensors", ".pt", ".pth", ".bin")
_WRAPPERS = ("model", "state_dict", "model_state_dict", "module")


def open_full(file: Location) -> PlainCheckpoint:
    checkpoint = PlainCheckpoint(file, FULL, {})
    head = bytes(file.read(0, min(file.size(), 9)))
    entries: dict[str, Any]
    if not head.startswith(b"PK\3\4") and (head[8:] == b"{" or file.name.endswith(SAFETENSORS)):
        entries = read_safetensors(file)
    else:
        checkpoint.archives.append(Archive(file))
        entries = _state_dict(checkpoint, checkpoint.archives[0].document)
    unwrapped = {clean(name) if isinstance(name, str) else name: value for name, value in entries.items()}
    if len(unwrapped) == len(entries):  # the state dict of a compiled model keeps the wrapper's piece
        entries = unwrapped
    label_records(entries)
    others = []
    for name, value in entries.items():
        if str(name).endswith(EXTRA_STATE):
            if not is_empty(value):
                checkpoint.extras[name] = value
        elif isinstance(name, str) and isinstance(value, Stored):
            checkpoint.tensors[MODEL][name] = value
        elif value is not None:
            others.append(name)
    if not checkpoint.tensors[MODEL]:
        raise CorruptCheckpoint(f"{file} holds no state dict: no tensors by name, at its top or under 'model'.")
    if others:
        checkpoint.warnings.append(f"these entries are not tensors, and are not read: {some(others)}")
    if impl := impl_of(entries):
        checkpoint.about["transformer_impl"] = impl
    return checkpoint


def _state_dict(checkpoint: PlainCheckpoint, document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        return {}
    file, args = checkpoint.location, getattr(document.get("args"), "__dict__", {})
    if "shard_state_dict" in document:
        raise UsageError(f"{file} is one rank's share of a checkpoint. Pass its folder, {file.parent}.")
    if any(args.get(f"{kind}_model_parallel_size") not in (None, 1) for kind in ("tensor", "pipeline", "expert")):
        raise UsageError(f"{file} is one rank's share of a checkpoint. Pass its folder, {file.parent.parent}.")
    if (key := next((key for key in _WRAPPERS if isinstance(document.get(key), dict)), None)) is None:
        return document
    known = ("args", "opt_param_scheduler", "num_floating_point_operations_so_far")
    checkpoint.saved = {name: document[name] for name in known if name in document}
    if type(document.get("iteration")) is int:
        checkpoint.iteration = document["iteration"]
    if beside := [name for name in document if name not in (key, "iteration", "checkpoint_version", *known)]:
        checkpoint.warnings.append(f"only {key!r} is read from this file, not {some(beside)}")
    return dict(document[key])


def module_extra_state(checkpoint: Checkpoint, options: Options) -> dict[str, Any]:
    """The `_extra_state` of plain modules. Megatron's holds FP8 scaling histories, which belong to one layout."""
    if hasattr(checkpoint.args, "tensor_model_parallel_size") or options.part not in (None, MODEL, "ema"):
        return {}
    found = unprefixed(options.prefix, checkpoint.extra_state())
    for name, value in found.items():
        try:
            encode(value, name)
        except Unsupported as error:
            raise Unsupported(f"{checkpoint.location}: {str(error).partition(' Pass plain')[0]}") from None
    return found


def export_full(checkpoint: Checkpoint, options: Options, name: str) -> Export:
    tensors, extras = select(checkpoint, options), module_extra_state(checkpoint, options)
    if as_safetensors := name.endswith(SAFETENSORS):
        check_storable(tensors)
        if left := [key for key, value in extras.items() if not is_storable(value)]:
            log.warning("safetensors holds only tensors, so these are left out (a .pt file keeps them): %s", some(left))

    def write(file: Location, progress: Progress) -> None:
        if as_safetensors:
            kept: dict[str, torch.Tensor] = {key: value for key, value in extras.items() if is_storable(value)}
            write_safetensors(file, payloads(tensors, progress) | {k: Payload.of_tensor(v) for k, v in kept.items()})
        else:
            write_archive(file, {**payloads(tensors, progress), **extras})

    return Export({"": write}, len(tensors), size_of(tensors))
