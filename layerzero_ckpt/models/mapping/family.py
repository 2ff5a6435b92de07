"""What the description of any model family has, and what follows from it alone."""

from __future__ import annotations

import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Rule, TensorMapping
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.stages import EndModules
from layerzero_ckpt.tensors.lazy import LazyTensor

Tensors = Mapping[str, LazyTensor]

_NEVER_EMPTY = ("layer", "expert")
_MOST_REPEATS = 10_000  # of a layer or an expert; a damaged config must not make the rules expand without end


class Model(NamedTuple):
    """A model's tensors, and the config that describes them."""

    config: Config
    tensors: dict[str, LazyTensor]


class MegatronArguments(NamedTuple):
    """Megatron's arguments for a model.

    Attributes:
        values: The arguments by name.
        inexpressible: The settings of the config that no argument can express.
    """

    values: dict[str, Any]
    inexpressible: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Detection:
    """How to recognise a family's model under Megatron's names.

    Attributes:
        has: The tensors that it must have. `{layer}` stands for any layer.
        lacks: The tensors that it must not have.
        arguments: A test of the run's arguments, for what leaves no trace in the tensors.
    """

    has: tuple[str, ...]
    lacks: tuple[str, ...] = ()
    arguments: Callable[[Arguments], bool] | None = None

    def matches(self, names: Collection[str], args: Arguments) -> bool:
        """Return whether a model with these tensors and arguments passes all three tests."""
        if not all(_has(names, name) for name in self.has) or any(_has(names, name) for name in self.lacks):
            return False
        return self.arguments is None or self.arguments(args)


def _has(names: Collection[str], pattern: str) -> bool:
    if "{layer}" not in pattern:
        return pattern in names
    head, tail = pattern.split("{layer}")
    return any(name.startswith(head) and name.endswith(tail) for name in names)


@dataclass(frozen=True, kw_only=True)
class Family(ABC):
    """Models that one class of transformers or Diffusers loads. See `LanguageFamily` and `DiffusionFamily`.

    Attributes:
        name: The `model_type` in its config.json, if it has one. Messages use it too.
        also_named: Other values of `model_type` for the same class.
        architecture: Its class in transformers or Diffusers.
        is_in_transformers: False if only the code in a model's own folder has that class.
        detection: How to recognise it under Megatron's names.
        rules: The rules for all of its tensors.
        counts: For each wildcard in the rules, the setting that says how many values it has.
        settings: For each number in config.json that Megatron has too, the argument.
        defaults: What that class assumes for a setting that config.json lacks.
        fill_in: Gives the config with the settings that the class derives from others.
        fixed_arguments: Megatron's arguments that are the same for all of its models.
        ignored_tensors: A pattern for constants that old files store, and that the class computes and ignores.
        end_modules: What the first and the last pipeline stage hold, unless it is as in Megatron's language model.
        mm_model_id: Its `model_id` in MindSpeed-MM's settings, if MindSpeed-MM trains it.
        mm_settings: For each setting of config.json that no tensor shows, its place in MindSpeed-MM's model.json, and
            the value that MindSpeed-MM takes if the file has none. That is `...` where it is not known. A key that
            begins with `_` is no setting itself, and is only for `measure`.
        count_heads: Gives the numbers of heads that tensor parallelism must divide, by what they count, from the
            tensors and a complete or empty config. Only a family with it is cut as its rules say.
        variants: The same class with other tensors on Megatron's side. They export, and an import gives this one.
    """

    name: str
    also_named: tuple[str, ...] = ()
    architecture: str
    is_in_transformers: bool = True
    detection: Detection
    rules: tuple[Rule, ...]
    counts: Mapping[str, str]
    settings: Mapping[str, str]
    defaults: Config
    fill_in: Callable[[Config], Config] = dict
    fixed_arguments: Arguments = field(default_factory=dict)
    ignored_tensors: str | None = None
    end_modules: EndModules | None = None
    mm_model_id: str | None = None
    mm_settings: Mapping[str, tuple[str, object]] = field(default_factory=dict)
    count_heads: Callable[[Tensors, Config], Mapping[str, int]] | None = None
    variants: tuple[Family, ...] = ()

    @abstractmethod
    def to_arguments(self, config: Config) -> MegatronArguments:
        """Return Megatron's arguments for the model with this complete config."""

    def complete(self, stored: Config) -> Config:
        """Give a config.json its class's defaults, in the spelling that all versions of transformers read.

        Raises:
            ValueError: A size is no positive number.
            KeyError: A setting without a default is missing.
        """
        config: Config = {**self.defaults, **stored}
        for key in (*self.settings, "vocab_size"):
            value = config.get(key)
            is_positive = type(value) in (int, float) and 0 < config[key] < math.inf
            if value is not None and not is_positive:
                raise ValueError(f"{key} is {value!r}, not a positive number")
        for key in self.counts.values():
            if key in stored and stored[key] is None and key in self.settings and key not in self.defaults:
                raise ValueError(f"{key} is null, not a number")
        try:
            config = self.fill_in(config)
        except TypeError:
            nulls = [key for key in self.settings if key in stored and stored[key] is None]
            if not nulls:
                raise
            raise ValueError(f"{' or '.join(nulls)} is null, not a number") from None
        for wildcard, key in self.counts.items():
            least = 1 if wildcard in _NEVER_EMPTY else 0
            count = self._setting(config, key)
            if type(count) is not int or not least <= count <= _MOST_REPEATS:
                raise ValueError(f"{key} is not a number of {wildcard}s")
        return config

    def mappings(self, config: Config) -> list[TensorMapping]:
        """Return one mapping for each of Megatron's tensors in the model with this complete config."""
        counts = {wildcard: self._setting(config, key) for wildcard, key in self.counts.items()}
        return [mapping for rule in self.rules for mapping in rule.expand(config, counts)]

    def or_variant(self, detected: Family | None) -> Family:
        """Return this family, or the variant of it that a model's tensors show."""
        return next((variant for variant in self.variants if variant is detected), self)

    def rule_for(self, name: str) -> Rule | None:
        """Return the rule that has a tensor of this name on Megatron's side, in some model of the family."""
        match = self._rule_finder.fullmatch(name)
        return self.rules[match.lastindex - 1] if match and match.lastindex else None

    def to_megatron(self, config: Config, tensors: Tensors) -> Model:
        """Give a model Megatron's names and arrangement.

        Args:
            config: Its complete config.
            tensors: Its tensors, as Hugging Face files have them.

        Returns:
            Megatron's tensors, and the config, corrected where the tensors contradict it.

        Raises:
            Mismatch: The tensors are not those that the rules call for.
        """
        config, tensors = self._as_from_pretrained_loads(config, tensors)
        mappings = self.mappings(config)
        self._require_exactly([name for mapping in mappings for name in mapping.names.hf], tensors)
        return Model(config, {mapping.names.megatron: mapping.to_megatron(tensors, config) for mapping in mappings})

    def to_hf(self, config: Config, tensors: Tensors) -> dict[str, LazyTensor]:
        """Give a model its Hugging Face names and arrangement.

        Args:
            config: Its complete config.
            tensors: Its tensors, as Megatron's local layers have them.

        Returns:
            The Hugging Face tensors.

        Raises:
            Mismatch: The tensors are not those that the rules call for.
        """
        mappings = self.mappings(config)
        self._require_exactly([mapping.names.megatron for mapping in mappings], tensors)
        converted = {}
        for mapping in mappings:
            converted.update(mapping.to_hf(tensors, config))
        return converted

    @functools.cached_property
    def _rule_finder(self) -> re.Pattern[str]:
        return re.compile("|".join(f"({rule.pattern})" for rule in self.rules))

    def _setting(self, config: Config, key: str) -> Any:
        """Return the value of a setting that `counts` names."""
        return config[key]

    def _as_from_pretrained_loads(self, config: Config, tensors: Tensors) -> Model:
        """Return the tensors of a file under the names that the rules have."""
        if self.ignored_tensors is None:
            return Model(config, dict(tensors))
        is_ignored = re.compile(self.ignored_tensors).fullmatch
        return Model(config, {name: tensor for name, tensor in tensors.items() if not is_ignored(name)})

    def _mapped_arguments(self, config: Config) -> dict[str, Any]:
        """Return the arguments that the family's tables give, for a model on one rank."""
        mapped = {argument: config[key] for key, argument in self.settings.items()}
        return {**self.fixed_arguments, **mapped, "tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}

    def _require_exactly(self, names: list[str], tensors: Tensors) -> None:
        expected = set(names)
        surplus = [name for name in tensors if name not in expected]
        missing = [name for name in names if name not in tensors]
        clauses = []
        if surplus:
            clauses.append(f"no rule of the {self.name} family covers {format_list(surplus)}")
        if missing:
            clauses.append(f"a {self.name} model needs {format_list(missing)}, which the source lacks")
        if clauses:
            raise Mismatch("; and ".join(clauses) + ".")
