"""Whether `--to hf` will take a checkpoint that does not exist yet. It plans the real export, on tensors of zeros."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from layerzero_ckpt.errors import CheckpointError
from layerzero_ckpt.formats import discovery
from layerzero_ckpt.formats.export_plan import ExportOptions
from layerzero_ckpt.formats.foreign import ForeignCheckpoint
from layerzero_ckpt.formats.hf.writer import export_hf
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import locate
from layerzero_ckpt.messages import log
from layerzero_ckpt.sharding.boxes import Shape
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import zeros

# Where MindSpeed-MM's video models, their DPO trainer and peft keep the model that is trained.
_PREFIXES = ("predictor", "actor", "base_model.model.predictor", "base_model.model")


class Forecast(NamedTuple):
    """How an export will go.

    Attributes:
        prefix: The --prefix that it needs, if any.
        obstacle: The error that it will end with, or None if it will work.
    """

    prefix: str | None
    obstacle: CheckpointError | None


def forecast_export(
    root: str, shapes: Mapping[str, Shape], args: argparse.Namespace, dropped_args: Sequence[str] = ()
) -> Forecast:
    """Try an export without --like. Nothing is read, written or logged.

    Args:
        root: What the error calls the checkpoint.
        shapes: The whole shape of each weight, without pipeline stages' copies of tied ones.
        args: The arguments that a save will record.
        dropped_args: The names of those that it cannot record.
    """
    # Tensors of one shape are one object, so that tied weights are found equal without a pass over them.
    zeros_of = {shape: zeros(torch.float32, shape) for shape in shapes.values()}
    checkpoint = ForeignCheckpoint(
        location=locate(root),
        format=discovery.OURS,
        tensors={MODEL: {name: zeros_of[shape] for name, shape in shapes.items()}},
        common_state=StoredState().with_fields(args=args, dropped_args=list(dropped_args)),
    )
    prefix = _prefix_of(shapes)
    try:
        with _without_warnings():
            export_hf(checkpoint, ExportOptions(prefix=prefix))
    except CheckpointError as error:
        return Forecast(prefix, error)
    return Forecast(prefix, None)


def _prefix_of(names: Collection[str]) -> str | None:
    for prefix in _PREFIXES:
        if any(name.startswith(f"{prefix}.") for name in names):
            return prefix
    return None


@contextmanager
def _without_warnings() -> Iterator[None]:
    """They speak of an export that is being written."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
