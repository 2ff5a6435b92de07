"""The value of --prefix where it is plain: the part of a MindSpeed-MM video model that is trained."""

from __future__ import annotations

import dataclasses

from layerzero_ckpt.convert.targets import Target
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.discovery import OURS, TORCH_DIST
from layerzero_ckpt.formats.export_plan import ExportOptions
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.families.registry import trained_module
from layerzero_ckpt.sharding.index import MODEL


def with_plain_prefix(checkpoint: Checkpoint, target: Target, options: ExportOptions) -> ExportOptions:
    """Return the options with the prefix that the user has left out, if the target's loader wants the names without it.

    An empty prefix asks for the names as they are.
    """
    if options.prefix is not None:
        return dataclasses.replace(options, prefix=options.prefix or None)
    if target.is_tensor_set or target.name in (OURS, TORCH_DIST):  # MindSpeed-MM's own torch_dist keys have it
        return options
    prefix = trained_module(checkpoint.tensors[MODEL], vars(checkpoint.args) if checkpoint.args else {})
    if prefix:
        log.info("The model is taken to be %s. --prefix names another.", prefix)
    return dataclasses.replace(options, prefix=prefix)
