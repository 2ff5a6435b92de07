"""Reading one .safetensors or torch.save file that holds a whole state dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.formats import pieces
from layerzero_ckpt.formats.discovery import FULL, MEGATRON_FOLDER_PREFIX
from layerzero_ckpt.formats.foreign import ForeignCheckpoint, label_records
from layerzero_ckpt.formats.metadata import CheckpointMetadata
from layerzero_ckpt.formats.training_state import StoredState, keys_of
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.extra_state import EXTRA_STATE, is_empty
from layerzero_ckpt.models.megatron.arguments import PARALLEL_SIZES
from layerzero_ckpt.models.megatron.names import impl_of
from layerzero_ckpt.models.quantisation import quantisation_of
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.serialization.safetensors_file import read_placed_safetensors
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor
from optim_state.names import clean

SAFETENSORS = ".safetensors"

_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict", "module")
_ZIP_MAGIC = b"PK\3\4"
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header


class _Content(NamedTuple):
    """The state dict in a file, the training state beside it, and warnings of what else is there."""

    state_dict: Mapping[Any, object]
    state: StoredState = StoredState()
    warnings: tuple[str, ...] = ()


def open_full(file: Location) -> ForeignCheckpoint:
    """Open a full checkpoint.

    Raises:
        CorruptCheckpoint: The file is damaged.
        UsageError: It is one rank's file of a checkpoint that is read as a folder.
        Unsupported: It holds no whole state dict, or is in a format that is not read.
    """
    head = bytes(file.read(0, min(file.size(), _LENGTH_BYTES + 1)))
    pieces.refuse_foreign_file(file, head)
    if _is_safetensors(file, head):
        archives = []
        content = _Content(_whole_tensors_in(file))
    else:
        archives = [Archive(file)]
        content = _content_of(file, archives[0].document)
    entries = _without_wrapper_pieces(content.state_dict)
    pieces.refuse_placeholders(file, entries)
    label_records(entries)

    weights = {}
    extra_state = {}
    others = []
    for name, value in entries.items():
        if str(name).endswith(EXTRA_STATE):
            if not is_empty(value):
                extra_state[name] = value
        elif isinstance(name, str) and isinstance(value, LazyTensor):
            weights[name] = value
        elif value is not None:
            others.append(name)
    if not weights:
        raise Unsupported(
            f"{file} holds no state dict: no tensors by name, at its top or under 'model'.",
            remedy="Name the file that has the model's weights.",
        )
    warnings = content.warnings
    if others:
        warnings += (f"these entries are not tensors, and are not read: {format_list(others)}",)
    metadata = CheckpointMetadata(
        iteration=content.state.iteration, transformer_impl=impl_of(weights), warnings=warnings
    )
    checkpoint = ForeignCheckpoint(
        location=file,
        format=FULL,
        tensors={MODEL: weights},
        metadata=metadata,
        common_state=content.state,
        stored_extra_state=extra_state,
        archives=archives,
    )
    return checkpoint.with_quantisation(quantisation_of({}, weights))


def _whole_tensors_in(file: Location) -> dict[str, LazyTensor]:
    tensors, offsets = read_placed_safetensors(file)
    ranks = set()
    if pieces.DCP_SHARD.fullmatch(file.name):  # the first rank's shards all start at zero
        ranks = {match["rank"] for match in map(pieces.DCP_SHARD.fullmatch, file.parent.names()) if match}
    if len(ranks) > 1 or any(map(any, offsets.values())):
        raise pieces.one_ranks_file(file, file.parent)
    return tensors


def _is_safetensors(file: Location, head: bytes) -> bool:
    if head.startswith(_ZIP_MAGIC):
        return False
    return head[_LENGTH_BYTES:] == b"{" or file.name.endswith(SAFETENSORS)


def _content_of(file: Location, document: object) -> _Content:
    if not isinstance(document, dict):
        return _Content({})
    state_keys = keys_of("args", "scheduler", "flops", "iteration", "checkpoint_version")
    state = StoredState.from_document({key: document[key] for key in state_keys if key in document})
    if "shard_state_dict" in document:
        raise pieces.one_ranks_file(file, file.parent)
    args = state.arguments()
    if any(args.get(PARALLEL_SIZES[kind]) not in (None, 1) for kind in ("tp", "pp", "ep")) or _has_other_ranks(file):
        raise pieces.one_ranks_file(file, file.parent.parent)

    model_key = next((key for key in _STATE_DICT_KEYS if isinstance(document.get(key), dict)), None)
    if model_key is None:
        return _Content(document)
    unread = [key for key in document if key not in (model_key, *state_keys)]
    if not unread:
        return _Content(document[model_key], state)
    warning = f"only {model_key!r} is read from this file, not {format_list(unread)}"
    return _Content(document[model_key], state, (warning,))


def _has_other_ranks(file: Location) -> bool:
    """Tell a rank's file of Megatron's by its folder. A converter's has no arguments that would."""
    if not file.parent.name.startswith(MEGATRON_FOLDER_PREFIX):
        return False
    return sum(name.startswith(MEGATRON_FOLDER_PREFIX) for name in file.parent.parent.names()) > 1


def _without_wrapper_pieces(state_dict: Mapping[Any, object]) -> Mapping[Any, object]:
    """Return the tensors without the piece that torch.compile's wrapper adds to their names.

    They keep it if they would clash.
    """
    cleaned = {clean(name) if isinstance(name, str) else name: value for name, value in state_dict.items()}
    return cleaned if len(cleaned) == len(state_dict) else state_dict
