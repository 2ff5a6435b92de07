"""Rules that turn a Hugging Face model's tensors into Megatron's, and back."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...errors import Mismatch, some
from ...storage.stored import Stored, concatenate

Config = dict[str, Any]


class Join(enum.Enum):
    NONE = enum.auto()
    STACKED = enum.auto()  # [gate; up]
    BY_GROUP = enum.auto()  # for each query group: its query heads, its key head, its value head


class Rule(NamedTuple):
    """One module, or with `leaves=("",)` one tensor. `#` stands for a layer's number."""

    ours: str
    theirs: tuple[str, ...]
    join: Join = Join.NONE
    bias: bool | str = False  # or the setting that says so
    when: str | None = None  # the setting without which the module is absent
    transposed: bool = False
    leaves: tuple[str, ...] = (".weight",)


@dataclass(frozen=True)
class Family:
    name: str
    architecture: str
    rules: tuple[Rule, ...]
    layers: str  # the setting that counts them
    settings: Mapping[str, str]  # in config.json -> Megatron's argument
    defaults: Config  # what the library assumes for a setting that config.json lacks
    fixed: Config = field(default_factory=dict)  # Megatron's arguments for all models of the family
    base: str = ""  # the prefix that files of the bare model lack
    derived: str = r"(?!)"  # constants that old files store, and that the library computes and ignores
    heads: Callable[[Config], tuple[int, int, int]] = lambda _: (1, 1, 1)  # query heads, groups, a head's size

    def expand(self, config: Config) -> Iterator[Rule]:
        """One rule for each tensor that a model with this configuration has."""
        for rule in self.rules:
            if rule.when is None or config.get(rule.when):
                biased = config.get(rule.bias) if isinstance(rule.bias, str) else rule.bias
                for number in range(config[self.layers] if "#" in rule.ours else 1):
                    for leaf in (*rule.leaves, *[".bias"] * bool(biased)):
                        ours, *theirs = (name.replace("#", str(number)) + leaf for name in (rule.ours, *rule.theirs))
                        yield rule._replace(ours=ours, theirs=tuple(theirs))

    def to_ours(self, config: Config, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        rules, result = list(self.expand(config)), {}
        self._require([name for rule in rules for name in rule.theirs], tensors)
        for rule in rules:
            parts = [tensors[name].transposed() if rule.transposed else tensors[name] for name in rule.theirs]
            if rule.join is Join.BY_GROUP:
                groups, sizes = self._grouping(config)
                if len(parts) == 1:
                    parts = _cut(rule.theirs[0], parts[0], [groups * size for size in sizes])
                cut = [_cut(rule.ours, part, [size] * groups) for part, size in zip(parts, sizes)]
                parts = [piece for group in zip(*cut) for piece in group]
            elif len({part.shape for part in parts}) > 1:
                raise Mismatch(f"{some(rule.theirs)} differ in shape.")
            result[rule.ours] = concatenate(parts) if len(parts) > 1 else parts[0]
        return result

    def to_theirs(self, config: Config, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        rules = list(self.expand(config))
        result: dict[str, Stored] = {}
        self._require([rule.ours for rule in rules], tensors)
        for rule in rules:
            parts = [whole := tensors[rule.ours]]
            if rule.join is Join.BY_GROUP:
                groups, sizes = self._grouping(config)
                pieces = _cut(rule.ours, whole, sizes * groups)
                parts = [concatenate(pieces[kind::3]) for kind in range(3)]
                parts = parts if len(rule.theirs) == 3 else [concatenate(parts)]
            elif rule.join is Join.STACKED:
                parts = _cut(rule.ours, whole, [whole.shape[0] // 2] * 2)
            result.update(
                (name, part.transposed() if rule.transposed else part) for name, part in zip(rule.theirs, parts)
            )
        return result

    def _grouping(self, config: Config) -> tuple[int, list[int]]:
        heads, groups, size = self.heads(config)
        return groups, [heads // groups * size, size, size]

    def _require(self, names: list[str], tensors: Mapping[str, Stored]) -> None:
        known, problems = set(names), []
        if surplus := [name for name in tensors if name not in known]:
            problems.append(f"no rule of the {self.name} family covers {some(surplus)}")
        if missing := [name for name in names if name not in tensors]:
            problems.append(f"a {self.name} model needs {some(missing)}, which the source lacks")
        if problems:
            raise Mismatch("; and ".join(problems) + ".")


def _cut(name: str, tensor: Stored, rows: list[int]) -> list[Stored]:
    if tensor.shape[:1] != (sum(rows),):
        raise Mismatch(
            f"{name} has the shape {list(tensor.shape)}, but the model's settings call for {sum(rows)} rows."
        )
    pieces, start = [], 0
    for count in rows:
        pieces.append(tensor.narrow(0, start, count))
        start += count
    return pieces
