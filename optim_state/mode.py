"""Where an optimizer keeps each parameter's master weight and state between steps, and how to put them back.

Whatever the optimizer's mode, a checkpoint holds ordinary fp32 masters and moments, so any mode can resume any other.

To add a mode that keeps them elsewhere or in another form, subclass `OptimizerMode` in a module of its own, and list
the class in `modes.MODES`. Override `serves`, and then only what differs: `swapped.py` redirects the tensors, and
`packed.py` computes their values. No other module needs to know of the mode.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from optim_state.state_spec import StateSpec, has_stepped


class DerivedTensor:
    """Values that exist only as an elementwise function of other tensors, and are computed a slice at a time.

    Args:
        like: A tensor with the values' dtype, shape and device.
        sources: Contiguous tensors with as many elements.
        function: Takes the same flat slice of each source, and returns that slice of the values.
    """

    def __init__(
        self, like: torch.Tensor, sources: Sequence[torch.Tensor], function: Callable[..., torch.Tensor]
    ) -> None:
        self.dtype = like.dtype
        self.shape = like.shape
        self.device = like.device
        self._sources = [source.detach().view(-1) for source in sources]
        self._function = function

    @property
    def nbytes(self) -> int:
        """Return the size of the values in bytes."""
        return self.numel() * self.dtype.itemsize

    def numel(self) -> int:
        """Return the number of values."""
        return self.shape.numel()

    def flat_slice(self, elements: slice) -> torch.Tensor:
        """Compute a slice of the values, counted in row-major order."""
        return self._function(*(source[elements] for source in self._sources))


SavedTensor = torch.Tensor | DerivedTensor


class OptimizerMode:
    """Access to one optimizer. This class is the ordinary mode: masters in the groups, state in `optimizer.state`.

    A save takes each parameter's `master` and `state`, and stores their `true_values`. It changes nothing.
    A load calls `before_load`, fills each `master` and the tensors in each `state`, hands the result to `set_state`,
    and ends with `after_load`.

    In every method, `param` is a member of `optimizer.param_groups`: under mixed precision the fp32 master, and not
    the model's own parameter. A mode is made for each save or load, and raises Unsupported if it finds the
    optimizer in a form that it does not know.

    Attributes:
        wrapper: What the job calls step() on: `optimizer` itself, or a foreign object that has it inside.
        optimizer: The torch optimizer that holds the state.
    """

    def __init__(self, wrapper: Any, optimizer: torch.optim.Optimizer) -> None:
        self.wrapper = wrapper
        self.optimizer = optimizer

    @staticmethod
    def serves(wrapper: object) -> bool:
        """Return whether a wrapper is in this mode, going by its attributes and not by the job's flags."""
        return True

    def master(self, param: torch.Tensor) -> torch.Tensor:
        """Return the tensor that holds the parameter's weight between steps. A load fills it in place."""
        return param

    def master_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        """Return the dtype of a weight's master, for a rank that holds none of it."""
        return torch.float32

    def state(self, param: torch.Tensor) -> dict[str, Any]:
        """Return the parameter's state by key; empty if it has none yet. A load fills those of its tensors that fit."""
        state: dict[str, Any] = self.optimizer.state.get(param, {})
        return state

    def true_values(self, param: torch.Tensor, key: str | None, tensor: torch.Tensor) -> SavedTensor:
        """Return what a save stores for one of a parameter's tensors.

        Args:
            param: The parameter.
            key: The tensor's key in the parameter's `state`, or None for its `master`.
            tensor: That tensor.

        Returns:
            The values that the optimizer would have in the ordinary mode: `tensor` itself, or a `DerivedTensor`.
        """
        return tensor

    def options(self, group: dict[str, Any]) -> dict[str, Any]:
        """Return what a save stores of one of `optimizer.param_groups`, besides its parameters."""
        return {name: value for name, value in group.items() if name != "params"}

    def declared_state_spec(self, options: dict[str, Any]) -> StateSpec | None:
        """Return the state that a group with these options keeps, or None to have `infer_state_spec` try a step."""
        return None

    def before_load(self) -> None:
        """Bring the masters and the state into a form in which they can be filled."""

    def state_to_fill(self, param: torch.Tensor, key: str, dtype: torch.dtype) -> torch.Tensor | None:
        """Return the tensor to read an elementwise state into, or None to use the existing one or make a new one."""
        return None

    def set_state(self, param: torch.Tensor, state: dict[str, Any]) -> None:
        """Set the parameter's state to what a load has read. `state` is empty if it was saved before any step."""
        if state:
            self.optimizer.state[param] = state
        elif has_stepped(self.optimizer.state.get(param)):
            del self.optimizer.state[param]

    def after_load(self) -> None:
        """Undo `before_load`, and derive this rank's share of the model's own weights from the masters."""
        if hasattr(self.wrapper, "_copy_main_params_to_model_params"):
            self.wrapper._copy_main_params_to_model_params()

    def after_foreign_load(self) -> None:
        """Finish what Megatron's own loader leaves undone when it loads the weights alone."""
