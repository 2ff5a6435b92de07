"""Files that are sound and yet no model: one rank's share of a checkpoint, or a format that is not read."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from layerzero_ckpt.errors import Unsupported, UsageError
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.serialization.builders import OpaqueObject
from layerzero_ckpt.tensors.lazy import LazyTensor

DCP_SHARD = re.compile(r"shard-(?P<rank>[0-9]{1,9})-model-[0-9]+-of-[0-9]+\.safetensors")

_ZERO_REMEDY = "Name the folder with DeepSpeed's files of all ranks, such as global_step10."
_GATHER_REMEDY = "Save the model with torch.distributed.checkpoint, or gather its full state dict first."
# By the names of its files, a checkpoint that only its own tool can join.
_SHARED_OUT = {
    r"layer_[0-9]+-model_[0-9]+-model_states\.pt|.*mp_rank_(?!00_)[0-9]+_model_states\.pt|.*expert_[0-9]+_mp_rank.*": (
        "DeepSpeed's model parallelism",
        "Join them with the converter of the program that trained the model.",
    ),
    r"consolidated\.(?!00)[0-9]{2}\.pth": ("Meta's model parallelism", "Use the model's Hugging Face release."),
}
_FIRST_OF_SEVERAL = {
    "consolidated.00.pth": "consolidated.01.pth",
    "mp_rank_00_model_states.pt": "mp_rank_01_model_states.pt",
}
_BY_START = {b"GGUF": "GGUF", b"\x89HDF": "HDF5", b"\x93NUMPY": "NumPy's"}
_BY_ENDING = {".gguf": "GGUF", ".onnx": "ONNX", ".msgpack": "Flax's", ".npz": "NumPy's", ".pdparams": "Paddle's"}
_DISTRIBUTED_CLASS = re.compile(r"DTensor|ShardedTensor|_rebuild_from_type|_rebuild_wrapper_subclass")


def one_ranks_file(file: Location, folder: Location) -> UsageError:
    """Make the error for one file of a checkpoint that can be read as a folder."""
    return UsageError(f"{file} is one rank's share of a checkpoint.", remedy=f"Pass its folder, {folder}.")


def refuse_foreign_folder(folder: Location, names: Collection[str]) -> None:
    """Raise `Unsupported` if a folder holds the rank files of a tool whose format is not read."""
    for pattern, (tool, remedy) in _SHARED_OUT.items():
        if any(re.fullmatch(pattern, name) for name in names):
            raise Unsupported(f"{folder} holds ranks' shares under {tool}, a format that is not read.", remedy=remedy)


def refuse_foreign_file(file: Location, head: bytes) -> None:
    """Raise `Unsupported` if a file's name or first bytes show a format that is not read, or one rank's share."""
    sibling = _FIRST_OF_SEVERAL.get(file.name)
    name = sibling if sibling and (file.parent / sibling).stat() else file.name
    for pattern, (tool, remedy) in _SHARED_OUT.items():
        if re.fullmatch(pattern, name):
            raise Unsupported(f"{file} is one rank's share under {tool}, a format that is not read.", remedy=remedy)
    kinds = [kind for start, kind in _BY_START.items() if head.startswith(start)]
    kinds += [kind for ending, kind in _BY_ENDING.items() if file.name.endswith(ending)]
    if file.name.endswith(".ckpt") and head.startswith(b"\n"):  # a protocol buffer's first field
        kinds.append("MindSpore's")
    if kinds:
        raise Unsupported(
            f"{file} is in {kinds[0]} format, which is not read.",
            remedy="Have the tool that wrote it save safetensors.",
        )


def refuse_placeholders(source: Location, state_dict: Mapping[Any, object]) -> None:
    """Raise `Unsupported` if a state dict holds what one rank has in place of whole weights."""
    empty = []
    shares = []
    for name, value in state_dict.items():
        if isinstance(value, LazyTensor) and value.shape == (0,) and str(name).endswith(".weight"):
            empty.append(name)
        elif str(name).endswith("_flat_param") or _is_distributed(value):
            shares.append(name)
    if empty:
        raise Unsupported(
            f"{source} has empty placeholders for {format_list(empty)}, as a rank has under DeepSpeed's ZeRO-3.",
            remedy=_ZERO_REMEDY,
        )
    if shares:
        raise Unsupported(f"{source} has only one rank's share of {format_list(shares)}.", remedy=_GATHER_REMEDY)


def _is_distributed(value: object) -> bool:
    return isinstance(value, OpaqueObject) and _DISTRIBUTED_CLASS.search(value.name) is not None
