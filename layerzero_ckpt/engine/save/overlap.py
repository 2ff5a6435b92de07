"""Copying weights and moments while the next step already runs. Nothing changes them before the optimizer steps."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import torch

from layerzero_ckpt.engine.background import BackgroundThread
from layerzero_ckpt.engine.save.plan import TensorBytes
from layerzero_ckpt.engine.save.schema import SchemaEntry
from layerzero_ckpt.engine.save.staging import StagedTensors, StagingCopy
from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.state.local_tensor import LocalModelState
from layerzero_ckpt.state.optimizers import ParamGroup
from layerzero_ckpt.tensors import fingerprints
from optim_state import torch_private
from optim_state.mode import OptimizerMode, SavedTensor
from optim_state.protocols import is_a

# Before their optimizer's step, these touch only gradients.
_PLAIN_WRAPPERS = ("MegatronOptimizer", "LayerZeROptimizer", "AcceleratedOptimizer", "ZeroRedundancyOptimizer")

_copying: set[BackgroundThread] = set()  # those of all this process's savers that nobody has yet waited for
os.register_at_fork(after_in_child=_copying.clear)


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
    model: LocalModelState,
    groups: Sequence[ParamGroup],
    entries: Sequence[SchemaEntry],
    other_optimizers: Iterable[torch.optim.Optimizer] = (),
) -> SteppedTensors:
    """Select the snapshot's entries that are weights which these groups train, or the state of such weights.

    Args:
        model: What this rank holds of the model.
        groups: Those of the save's optimizer.
        entries: The snapshot's.
        other_optimizers: Any others that may train the same weights.
    """
    trained: set[str] = set()
    for group in groups:
        trained.update(_trained_by(group))
    numbers = frozenset(number for number, entry in enumerate(entries) if entry.owner.name in trained)
    optimizers = {id(group.optimizer): group.optimizer for group in groups}
    others = filter(torch_private.calls_step_hooks, other_optimizers)
    return SteppedTensors(numbers, [*optimizers.values(), *others], _obstacle_in(model, groups))


def _trained_by(group: ParamGroup) -> Iterator[str]:
    """Yield the names of the tensors that a group's step changes.

    A parameter that is frozen or gets no gradient is left out: it is often changed by hand, as a teacher's is.
    """
    state = group.optimizer.state
    state_tells = bool(state) and group.wrapped is group.optimizer  # a ZeroRedundancyOptimizer has only its share
    for param, tensors in group.params:
        if not state_tells or state.get(param):
            yield from (tensor.name for tensor in tensors if tensor.trainable)


def _obstacle_in(model: LocalModelState, groups: Sequence[ParamGroup]) -> str | None:
    """Return why the weights or the state may change before the optimizer's step hook runs, or None."""
    if not groups:
        return "the save has no optimizer, whose step could wait for it"
    if model.forward_changes_weights:
        return "an embedding with a max_norm changes its weight in the forward pass"
    for group in groups:
        kind = type(group.wrapper).__name__
        if type(group.mode) is not OptimizerMode:
            return f"{kind} packs, scales or moves its state outside the step"
        if group.wrapper is not group.optimizer and not is_a(group.wrapper, *_PLAIN_WRAPPERS):
            return f"it is not known what {kind} does before its optimizer's step"
        if hasattr(group.optimizer, "train"):  # as the schedule-free ones have
            return f"{kind} changes the weights in its train() and eval()"
        if not torch_private.calls_step_hooks(group.optimizer):
            return f"the step of {kind} was replaced, or calls no hook"
        if group.options.get("capturable"):
            return f"{kind} is capturable, and a captured step calls no hook"
    return None


class LateCopy(StagedTensors):
    """The `TensorSource` of a save whose host copy goes on after the call. The optimizers' next steps wait for it.

    Only a device copies after the call. On the host, the fingerprint that shows a later change would take about as
    long as the copy, and freeing a storage under the copy would crash the process.

    Args:
        copy: The save's copy.
        own: All tensors that this rank writes, by number.
        stepped: Those that may be copied late, and the only optimizers that may change them.
    """

    def __init__(self, copy: StagingCopy, own: Mapping[int, SavedTensor], stepped: SteppedTensors) -> None:
        tensors = {number: own[number] for number in stepped.numbers & own.keys()}
        super().__init__(copy, own, later=tensors.keys())
        self._copy = copy
        self._fingerprints: dict[int, int] = {}
        # Detached, so that `weight.data = ...` and `model.to(...)` do not free them. None is derived.
        self._on_devices: dict[int, torch.Tensor] = {}
        for number, tensor in tensors.items():
            if tensor.device.type != "cpu":
                self._on_devices[number] = cast(torch.Tensor, tensor).detach()
        try:
            self._fingerprints = dict(zip(self._on_devices, fingerprints.fingerprints(self._on_devices.values())))
            copy.start(tensors)
        except Exception as error:  # kept for the write, where the other ranks hear of it
            self._error = self._error or error
        if self._on_devices:
            for optimizer in stepped.optimizers:
                _add_step_hook(optimizer)
        self._thread = BackgroundThread("layerzero-copy", self._run)
        _copying.add(self._thread)

    def wait(self) -> None:
        """Wait until the copy has ended, well or badly."""
        self._thread.wait()
        _copying.discard(self._thread)

    def open(self) -> TensorBytes:
        """Wait for the copy, and check every byte against the fingerprints taken when the save was called.

        Raises:
            UsageError: A tensor was changed or freed before it was copied.
        """
        self.wait()
        tensor_bytes = super().open()
        for number, fingerprint in self._fingerprints.items():
            if fingerprints.crc_of(tensor_bytes(number)) != fingerprint:
                raise UsageError(
                    "Weights or optimizer state were changed or freed outside the optimizer's step, while a save was "
                    "still copying them. That save is given up, and earlier ones are intact.",
                    remedy="Save without the overlap.",
                )
        return tensor_bytes

    def _run(self) -> None:
        try:
            self._copy.wait()
        except Exception as error:
            self._error = error
        self._on_devices = {}


def wait_for_copies(*_: object) -> None:
    """Wait until no save of this process still reads live tensors."""
    for thread in list(_copying):
        thread.wait()


def _add_step_hook(optimizer: torch.optim.Optimizer) -> None:
    """Have the optimizer's steps wait for copies. The hook stays, since torch allows no change while it calls hooks."""
    if _step_hook() not in torch_private.step_hooks(optimizer):
        torch_private.add_first_step_hook(optimizer, _step_hook())


@functools.cache
def _step_hook() -> Callable[..., None]:
    """Return `wait_for_copies` in a form that a compiled step calls and does not trace. This imports the compiler."""
    hook: Callable[..., None] = torch.compiler.disable(wait_for_copies)
    return hook
