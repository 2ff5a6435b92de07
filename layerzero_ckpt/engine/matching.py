"""Pairing live tensors with stored ones. Every disagreement is collected, and nothing is changed."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..adapters.slots import Slot
from ..formats.checkpoint import Checkpoint
from ..layout.catalogue import MODEL
from ..storage import reader
from ..storage.stored import Stored


@dataclass
class Rules:
    """How a front end wants a load done, and how its users spell the remedies."""

    iteration_flag: str
    no_optimizer_flag: str
    allow_missing_flag: str
    allow_missing: Sequence[str] = ()
    spellings: Callable[[str], Iterable[str]] = lambda name: ()
    vocabulary: int | None = None  # rows of a padded tensor that the checkpoint really uses
    group_options: Collection[str] | None = None  # the options of parameter groups to restore; None for all
    strict_extra_state: bool = True
    base_flag: str | None = None
    bases_give_all: bool = False  # otherwise later sources give only ignored parameters

    def excuses(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.allow_missing)


@dataclass
class Findings:
    """By heading, so that rank 0 can merge the ranks' into one message."""

    problems: dict[str, list[str]] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)

    def problem(self, heading: str, item: str) -> None:
        self.problems.setdefault(heading, []).append(item)

    def warning(self, heading: str, item: str) -> None:
        self.warnings.setdefault(heading, []).append(item)


class Match(NamedTuple):
    checkpoint: Checkpoint
    name: str  # as stored

    def source(self, slot: Slot, part: str) -> Stored:
        if self.checkpoint.tensors[part][self.name].shape == slot.place.shape:
            return self.checkpoint.source(self.name, part, slot.shard)
        return self.checkpoint.tensors[part][self.name].with_rows(slot.place.shape[0])


def candidates(slot: Slot, rules: Rules) -> list[str]:
    names = [slot.name, *slot.aliases, *([slot.place.tied_to] if slot.place.tied_to else ())]
    return [spelling for name in names for spelling in (name, *rules.spellings(name))]


def find(slot: Slot, checkpoints: Sequence[Checkpoint], rules: Rules, part: str = MODEL) -> Match | None:
    for checkpoint in checkpoints:
        stored = checkpoint.tensors.get(part, {})
        for name in (slot.name,) if slot.name in stored else candidates(slot, rules):
            if name in stored:
                return Match(checkpoint, name)
    return None


def match(
    slot: Slot, checkpoints: Sequence[Checkpoint], rules: Rules, findings: Findings, part: str = MODEL
) -> Match | None:
    """None if the tensor stays as it is, or the load is going to fail."""
    label = slot.name if part == MODEL else f"{slot.name} ({part})"
    if (found := find(slot, checkpoints, rules, part)) is None:
        if slot.param is None and not slot.name.startswith(checkpoints[0].scope):
            findings.warning(
                "The program that wrote the checkpoint left out these buffers; they stay as they are", label
            )
        elif not slot.ignored and not rules.excuses(slot.name):
            base = f"to take them from another: {rules.base_flag}; " if rules.base_flag and part == MODEL else ""
            findings.problem(
                f"missing from the checkpoint ({base}to go on without them: {rules.allow_missing_flag})", label
            )
        return None

    tensors = found.checkpoint.tensors[part]
    stored, shape = tensors[found.name], slot.place.shape
    if stored.shape != shape:
        resizable = slot.place.padded and len(shape) == len(stored.shape) and stored.shape[1:] == shape[1:]
        if not resizable or shape[0] < min(rules.vocabulary or stored.shape[0], stored.shape[0]):
            findings.problem("of another shape", f"{label}: {list(stored.shape)} stored, {list(shape)} in the model")
            return None
        change = "new padding rows are zero" if shape[0] > stored.shape[0] else "padding rows are dropped"
        findings.warning(
            f"The vocabulary is padded to another size: {change}. "
            "The loss shifts, since padding takes part in the softmax",
            f"{label} from {stored.shape[0]} to {shape[0]} rows",
        )
    if stored.dtype != (dtype := slot.data.dtype):
        if not (stored.dtype.is_floating_point and dtype.is_floating_point):
            findings.problem("of another kind of dtype", f"{label}: {stored.dtype} stored, {dtype} in the model")
        elif dtype.itemsize <= stored.dtype.itemsize:
            findings.warning(f"Values are rounded from {stored.dtype} to {dtype}", label)
    untied = slot.place.tied_to and found.name not in found.checkpoint.ties  # known copies may have drifted apart
    for alias in (*slot.aliases, *([slot.place.tied_to] if untied else ())):
        if alias in tensors and not reader.equal(alias, stored, tensors[alias]):
            findings.problem(
                "one tensor in the model, but different ones in the checkpoint", f"{found.name} and {alias}"
            )
    return found
