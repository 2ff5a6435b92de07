"""What may be passed as an optimizer. Wrappers are known by their attributes, so their packages need not be there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, ValuesView
from typing import Protocol, TypeAlias

import torch


class OptimizerWrapper(Protocol):
    """An object that the job steps in place of a torch optimizer, such as Megatron's mixed-precision optimizers."""

    @property
    def optimizer(self) -> torch.optim.Optimizer | OptimizerWrapper:
        """Return the wrapped optimizer. This must be an attribute of the instance itself."""


class OptimizerChain(Protocol):
    """Several optimizers that are stepped as one, such as Megatron's ChainedOptimizer."""

    @property
    def chained_optimizers(self) -> Sequence[OptimizerLike]:
        """Return the optimizers in the chain. Each trains different parameters."""


# One optimizer, wrapped or not, or several in a chain, a list, a tuple or a dict.
OptimizerLike: TypeAlias = (
    torch.optim.Optimizer
    | OptimizerWrapper
    | OptimizerChain
    | Sequence["OptimizerLike"]
    | Mapping[str, "OptimizerLike"]
    | ValuesView["OptimizerLike"]
)


def is_a(value: object, *class_names: str) -> bool:
    """Return whether a value is an instance of a class with one of these names, without importing the class."""
    return any(base.__name__ in class_names for base in type(value).__mro__)
