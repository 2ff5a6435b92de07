"""Which checkpoints to keep."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from layerzero_ckpt.errors import UsageError


class Policy(Protocol):
    """A rule for which checkpoints to keep. One that any policy selects is kept."""

    def select(self, iterations: Sequence[int]) -> Iterable[int]:
        """Return the iterations to keep. `iterations` are listed from the oldest save to the newest."""


def _require_positive(what: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise UsageError(f"{what} must be a whole number of at least 1, not {value!r}.")


@dataclass(frozen=True)
class KeepLast:
    """A policy that keeps the last `n` saves.

    Raises:
        UsageError: `n` is no whole number of at least 1.
    """

    n: int

    def __post_init__(self) -> None:
        _require_positive("The number of checkpoints to keep", self.n)

    def select(self, iterations: Sequence[int]) -> Iterable[int]:
        return iterations[-self.n :]


@dataclass(frozen=True)
class KeepEvery:
    """A policy that keeps the iterations that are multiples of `k`: all of them, or the `last` ones.

    Raises:
        UsageError: `k` or `last` is no whole number of at least 1.
    """

    k: int
    last: int | None = None

    def __post_init__(self) -> None:
        _require_positive("The interval of checkpoints to keep", self.k)
        if self.last is not None:
            _require_positive("The number of checkpoints to keep", self.last)

    def select(self, iterations: Sequence[int]) -> Iterable[int]:
        multiples = [iteration for iteration in iterations if iteration % self.k == 0]
        return multiples[-self.last :] if self.last else multiples
