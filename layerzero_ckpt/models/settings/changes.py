"""A setting in which a job differs from a checkpoint, and the error that stops the job for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import log


class Change(NamedTuple):
    """One setting that differs.

    Attributes:
        name: The setting as the user writes it: a flag, or a key of a config after the keys of its sections.
        saved: The checkpoint's value.
        current: The job's value.
        note: A sentence on why the job has that value, where its settings do not show it.
    """

    name: str
    saved: object
    current: object
    note: str = ""

    def __str__(self) -> str:
        difference = f"{self.name} is {self.saved!r} in the checkpoint, and {self.current!r} in this job"
        return f"{difference}. {self.note}" if self.note else difference


def is_same_value(one: object, other: object) -> bool:
    """Tell whether two values of a setting mean the same, though one may have been through JSON or a float32."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return all(is_same_value(one.get(key), other.get(key)) for key in {*one, *other})
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same_value, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        return one == other or (float in (type(one), type(other)) and math.isclose(one, other, rel_tol=1e-6))
    if one is None or other is None:
        return all(value is None or value is False or value in ([], (), {}) for value in (one, other))
    return bool(one == other)


def require_allowed(
    location: object, changes: Iterable[Change], allowed: Collection[str], spell: Callable[[list[str]], str]
) -> None:
    """Log the changes that the user has named, and refuse the others.

    Args:
        location: The checkpoint's place.
        changes: How the job differs from it.
        allowed: The names of the changes that are meant. A key also stands for that key in any section, and a
            section for all its keys.
        spell: Gives the argument that allows the changes of these names.

    Raises:
        Mismatch: A change is not allowed.
    """
    refused = []
    for change in changes:
        if any(f".{_plain(name)}." in f".{_plain(change.name)}." for name in allowed):
            log.info("%s: %s. This change is allowed.", location, change)
        else:
            refused.append(change)
    if not refused:
        return
    names = list(dict.fromkeys(change.name.lstrip("-") for change in refused))
    raise Mismatch(
        f"This job's model would compute something else than that of {location}. Nothing was changed.",
        problems=[f"{change}." for change in refused],
        remedy=f"Give the job the checkpoint's settings. If the change is meant, pass {spell(names)}.",
    )


def _plain(name: str) -> str:
    return name.lstrip("-").replace("-", "_")
