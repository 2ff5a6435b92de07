"""Whether `--to hf` will take a checkpoint that does not exist yet. It plans the real export, on tensors of zeros."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Mapping, Sequence

import torch

from layerzero_ckpt.errors import CheckpointError
from layerzero_ckpt.formats import discovery
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.expert_forms import with_separate_experts
from layerzero_ckpt.formats.export_plan import ExportOptions
from layerzero_ckpt.formats.foreign import ForeignCheckpoint
from layerzero_ckpt.formats.hf.writer import export_hf
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.local import LocalPath
from layerzero_ckpt.messages import without_log
from layerzero_ckpt.models import lora, lora_merge
from layerzero_ckpt.models.families.registry import trained_module
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import zeros

_PEFT = "base_model.model"


def export_obstacle(
    shapes: Mapping[str, Shape], args: argparse.Namespace, dropped_args: Sequence[str] = ()
) -> CheckpointError | None:
    """Return the error that an export without --like will end with, or None. Nothing is read, written or logged.

    Args:
        shapes: The whole shape of each weight, without pipeline stages' copies of tied ones.
        args: The arguments that a save will record.
        dropped_args: The names of those that it cannot record.
    """
    # Tensors of one shape are one object, so that tied weights are found equal without a pass over them.
    zeros_of = {shape: zeros(torch.float32, shape) for shape in shapes.values()}
    checkpoint: Checkpoint = ForeignCheckpoint(
        location=LocalPath("The checkpoint"),  # only messages use it
        format=discovery.OURS,
        tensors={MODEL: {name: zeros_of[shape] for name, shape in shapes.items()}},
        common_state=StoredState().with_fields(args=args, dropped_args=list(dropped_args)),
    )
    try:
        with without_log():  # its warnings speak of an export that is being written
            checkpoint = with_separate_experts(checkpoint)
            if checkpoint.has_adapters and getattr(args, lora.ALPHA, None):
                strength = lora.Strength.of_arguments(vars(args))
                checkpoint = checkpoint.with_weights(lora_merge.merge(checkpoint.tensors[MODEL], strength, dtype=None))
            export_hf(checkpoint, ExportOptions(prefix=_prefix_of(shapes, args)))
    except CheckpointError as error:
        return error
    return None


def _prefix_of(names: Collection[str], args: argparse.Namespace) -> str | None:
    in_peft = _PEFT if any(name.startswith(f"{_PEFT}.") for name in names) else None
    return trained_module(names, vars(args)) or in_peft
