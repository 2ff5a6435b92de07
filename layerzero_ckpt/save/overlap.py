"""Copying weights and moments while the next step already runs. Nothing changes them before the optimizer steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from layerzero_ckpt.adapters.local_tensor import LocalModelState
from layerzero_ckpt.adapters.optimizers import ParamGroup
from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.runtime import fingerprints
from layerzero_ckpt.save.background import BackgroundThread
from layerzero_ckpt.save.schema import SchemaEntry
from layerzero_ckpt.save.staging import StagingCopy
from optim_state import torch_private
from optim_state.adapter import OptimizerAdapter, SavedTensor
from optim_state.protocols import is_a

# Before their optimizer's step, these touch only gradients.
_PLAIN_WRAPPERS = ("MegatronOptimizer", "LayerZeROptimizer", "AcceleratedOptimizer", "ZeroRedundancyOptimizer")


class SteppedTensors(NamedTuple):
    """The tensors of a snapshot that only an optimizer's step changes.

    Attributes:
        numbers: Theirs in the snapshot.
        optimizers: Those that change them.
        obstacle: Why their copy cannot wait for the step all the same, or None.
    """

    numbers: frozenset[int]
    optimizers: Sequence[torch.optim.Optimizer]
    obstacle: str | None


def stepped_tensors(
    model: LocalModelState, groups: Sequence[ParamGroup], entries: Sequence[SchemaEntry]
) -> SteppedTensors:
    """Those of a snapshot's entries that are these groups' weights, or their state."""
    trained = {tensor.name for group in groups for tensor in group.tensors()}
    numbers = frozenset(number for number, entry in enumerate(entries) if entry.owner.name in trained)
    optimizers = {id(group.optimizer): group.optimizer for group in groups}
    return SteppedTensors(numbers, list(optimizers.values()), _obstacle_in(model, groups))


def _obstacle_in(model: LocalModelState, groups: Sequence[ParamGroup]) -> str | None:
    """Why these groups' weights or state may change before a hook on their optimizer's step is called, or None."""
    if not groups:
        return "the save has no optimizer, whose step could wait for it"
    if model.forward_changes_weights:
        return "an embedding with a max_norm changes its weight in the forward pass"
    for group in groups:
        kind = type(group.wrapper).__name__
        if type(group.adapter) is not OptimizerAdapter:
            return f"{kind} packs, scales or moves its state outside the step"
        if group.wrapper is not group.optimizer and not is_a(group.wrapper, *_PLAIN_WRAPPERS):
            return f"it is not known what {kind} does before its optimizer's step"
        if hasattr(group.optimizer, "train"):  # as the schedule-free ones have
            return f"{kind} changes the weights in its train() and eval()"
        if not torch_private.calls_step_hooks(group.optimizer):
            return f"{kind} calls no hook before its step"
    return None


class LateCopy:
    """The rest of a save's host copy. The optimizers' next steps wait for it.

    Args:
        copy: The save's copy, whose memory is laid out.
        tensors: What it still lacks, by number.
        optimizers: The only ones that may change those.
    """

    def __init__(
        self, copy: StagingCopy, tensors: Mapping[int, SavedTensor], optimizers: Iterable[torch.optim.Optimizer]
    ) -> None:
        self._copy = copy
        self._tensors = tensors
        self._error: Exception | None = None
        self._before = self._fingerprint()
        self._gates = [_gate_of(optimizer) for optimizer in optimizers]
        copy.start({number: tensor for number, tensor in tensors.items() if tensor.device.type != "cpu"})
        self._thread = BackgroundThread("layerzero-copy", self._run)
        for gate in self._gates:
            gate.thread = self._thread

    def wait(self) -> None:
        """Wait until the copy has ended, well or badly."""
        self._thread.wait()

    def require(self) -> None:
        """Wait for the copy.

        Raises:
            UsageError: A tensor was changed before it was copied.
        """
        self.wait()
        if self._error:
            raise self._error

    def _run(self) -> None:
        try:
            self._copy.start(self._tensors)
            self._copy.wait()
            if self._fingerprint() != self._before:
                raise UsageError(
                    "Weights or optimizer state were changed outside the optimizer's step, while a save was still "
                    "copying them. That save is given up, and earlier ones are intact.",
                    remedy="Save without the overlap.",
                )
        except Exception as error:
            self._error = error
        self._tensors = {}

    def _fingerprint(self) -> tuple[list[int], int]:
        """torch counts the changes in place, except those through `.data`. A sample shows most of the others."""
        tensors = [tensor for tensor in self._tensors.values() if isinstance(tensor, torch.Tensor)]
        return list(map(torch_private.version_counter, tensors)), fingerprints.sample_crc(tensors)


class _Gate:
    """An optimizer's hook. It stays for good, since torch allows no change to the hooks while it calls them."""

    def __init__(self) -> None:
        self.thread: BackgroundThread | None = None

    def __call__(self, *_: object) -> None:
        if self.thread:
            self.thread.wait()


def _gate_of(optimizer: torch.optim.Optimizer) -> _Gate:
    for hook in torch_private.step_hooks(optimizer):
        if isinstance(hook, _Gate):
            return hook
    gate = _Gate()
    torch_private.add_first_step_hook(optimizer, gate)
    return gate
