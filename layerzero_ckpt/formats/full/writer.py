"""Writing one part of a checkpoint as one .safetensors or torch.save file."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.export_plan import (
    Export,
    ExportOptions,
    Progress,
    module_extra_state,
    select,
    size_of,
    streams,
    with_chosen_experts,
)
from layerzero_ckpt.formats.full.reader import SAFETENSORS
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.serialization.archives import write_archive
from layerzero_ckpt.serialization.pickler import TensorStream
from layerzero_ckpt.serialization.safetensors_file import check_storable, is_storable, write_safetensors
from layerzero_ckpt.tensors.lazy import LazyTensor

ENDINGS = (SAFETENSORS, ".pt", ".pth", ".bin")


def export_full(checkpoint: Checkpoint, options: ExportOptions, file_name: str) -> Export:
    """Plan a full checkpoint.

    Args:
        checkpoint: The source.
        options: The conversion's options.
        file_name: The destination's name, whose ending chooses the kind of file.

    Returns:
        The plan, with the destination as its one file.

    Raises:
        Mismatch: The options choose no tensors.
        Unsupported: That kind of file cannot hold some value.
    """
    tensors = select(with_chosen_experts(checkpoint, options), options)
    extra_state = module_extra_state(checkpoint, options)
    if file_name.endswith(SAFETENSORS):
        check_storable(tensors)
        write = functools.partial(_write_safetensors, tensors, _only_tensors(extra_state))
    else:
        write = functools.partial(_write_archive, tensors, extra_state)
    return Export({"": write}, len(tensors), size_of(tensors))


def _only_tensors(extra_state: Mapping[str, object]) -> dict[str, torch.Tensor]:
    kept = {}
    for name, value in extra_state.items():
        if isinstance(value, torch.Tensor) and is_storable(value):
            kept[name] = value
    left_out = [name for name in extra_state if name not in kept]
    if left_out:
        log.warning(
            "safetensors holds only tensors, so these are left out (a .pt file keeps them): %s", format_list(left_out)
        )
    return kept


def _write_safetensors(
    tensors: Mapping[str, LazyTensor], extra_state: Mapping[str, torch.Tensor], file: Location, progress: Progress
) -> None:
    extra_streams = {name: TensorStream.of_tensor(value.contiguous()) for name, value in extra_state.items()}
    write_safetensors(file, streams(tensors, progress) | extra_streams)


def _write_archive(
    tensors: Mapping[str, LazyTensor], extra_state: Mapping[str, object], file: Location, progress: Progress
) -> None:
    write_archive(file, {**streams(tensors, progress), **extra_state})
