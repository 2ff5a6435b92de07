"""A language model's training run, as the functions that derive settings from it see it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.megatron import known_arguments
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.tensors.lazy import LazyTensor


class Run(NamedTuple):
    """What an export knows of the model that was trained.

    Attributes:
        args: Megatron's arguments.
        layers: The number of layers that the tensors show.
        head_size: The size of an attention head that the tensors show.
        architecture: The class that the export is for.
        tensors: Its tensors, as Megatron's local layers have them.
    """

    args: Arguments
    layers: int
    head_size: int
    architecture: str
    tensors: Mapping[str, LazyTensor]

    def inexpressible(self, *names: str) -> Mismatch:
        """Return the error for arguments whose values the architecture has no setting for."""
        return known_arguments.inexpressible(self.architecture, self.args, *names)
