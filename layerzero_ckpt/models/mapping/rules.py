"""Rules that say which of the Hugging Face tensors make each of Megatron's. One rule serves both directions."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from layerzero_ckpt.models.mapping.operations import Config, Operation, TensorNames
from layerzero_ckpt.models.megatron.tensor_parallel import SplitFinder, TensorParallelSplit
from layerzero_ckpt.tensors.lazy import LazyTensor

Indices = Mapping[str, int]  # the value of each wildcard in a name, as in {"layer": 3, "expert": 0}
Condition = Callable[[Config, Indices], bool]

# The wildcard of multi-token prediction's layers, which transformers numbers on from the model's last layer.
MTP = "mtp"


def always(config: Config, indices: Indices) -> bool:
    """Return True. This is the condition of a module that every model of the family has, in every layer."""
    return True


def if_set(setting: str) -> Condition:
    """Return the condition that a setting is there, and is not false, zero or null."""
    return lambda config, _: bool(config.get(setting))


def unless_set(setting: str) -> Condition:
    """Return the condition that a setting is absent, false, zero or null: the opposite of `if_set`."""
    return lambda config, _: not config.get(setting)


class TensorMapping(NamedTuple):
    """A rule as it applies to one of Megatron's tensors."""

    names: TensorNames
    operations: tuple[Operation, ...]

    def to_megatron(self, tensors: Mapping[str, LazyTensor], config: Config) -> LazyTensor:
        """Return Megatron's tensor, from a model under transformers' names."""
        parts = [tensors[name] for name in self.names.hf]
        for operation in self.operations:
            parts = operation.to_megatron(parts, self.names, config)
        (whole,) = parts
        return whole

    def to_hf(self, tensors: Mapping[str, LazyTensor], config: Config) -> dict[str, LazyTensor]:
        """Return transformers' tensors by name, from a model under Megatron's names."""
        parts = [tensors[self.names.megatron]]
        for operation in reversed(self.operations):
            parts = operation.to_hf(parts, self.names, config)
        return dict(zip(self.names.hf, parts, strict=True))


@dataclass(frozen=True)
class Rule:
    """One of Megatron's modules, and the Hugging Face modules that it is made of.

    Attributes:
        megatron: The module's name, as Megatron's local layers spell it. It may have wildcards, such as `{layer}` and
            `{expert}`: any that the family's `counts` has.
        hf: The Hugging Face name, or several, with the same wildcards.
        operations: The steps from the Hugging Face tensors to Megatron's. An export undoes them in reverse order.
        bias: Whether the module has a bias besides its weight, or the name of the setting that says so.
        when: Whether the module exists. It is asked for each value of the wildcards, so layers may differ.
        is_tensor: Whether the names are those of a bare parameter, without `.weight`.
        cut: How tensor parallelism cuts the weight, if the module is none of Megatron's GPT model. See `cuts.py`.
    """

    megatron: str
    hf: str | tuple[str, ...]
    operations: tuple[Operation, ...] = ()
    _: KW_ONLY
    bias: bool | str = False
    when: Condition = always
    is_tensor: bool = False
    cut: TensorParallelSplit | SplitFinder | None = None

    @property
    def pattern(self) -> str:
        """Return a regular expression for Megatron's names of its tensors, in any model."""
        literals = re.split(r"\{\w+\}", self.megatron)
        module = "[0-9]+".join(map(re.escape, literals))
        return module if self.is_tensor else rf"{module}\.(?:weight|bias)"

    def expand(self, config: Config, counts: Mapping[str, int]) -> Iterator[TensorMapping]:
        """List the tensors that this rule stands for in one model.

        Args:
            config: The model's complete config.
            counts: How many values each wildcard has.
        """
        hf_patterns = (self.hf,) if isinstance(self.hf, str) else self.hf
        # transformers may number a module in a list of its own. `when` then pairs that number with Megatron's.
        numbered = self.megatron if f"{{{MTP}}}" in self.megatron else self.megatron + "".join(hf_patterns)
        wildcards = [wildcard for wildcard in counts if f"{{{wildcard}}}" in numbered]
        ranges = [range(counts[wildcard]) for wildcard in wildcards]
        for values in itertools.product(*ranges):
            indices = dict(zip(wildcards, values))
            if MTP in indices:
                indices["layer"] = counts["layer"] + indices[MTP]
            if not self.when(config, indices):
                continue
            for suffix in self._suffixes(config):
                megatron_name = self.megatron.format_map(indices) + suffix
                hf_names = tuple(pattern.format_map(indices) + suffix for pattern in hf_patterns)
                yield TensorMapping(TensorNames(megatron_name, hf_names), self.operations)

    def _suffixes(self, config: Config) -> list[str]:
        if self.is_tensor:
            return [""]
        has_bias = config.get(self.bias) if isinstance(self.bias, str) else self.bias
        return [".weight", ".bias"] if has_bias else [".weight"]
