"""The families of Diffusers' models, as MindSpeed-MM trains them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.mapping.family import Family, MegatronArguments, Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.megatron.arguments import Arguments


@dataclass(frozen=True, kw_only=True)
class DiffusionFamily(Family):
    """A family whose settings are not in a run's flags, so that an export takes them from the tensors.

    Attributes:
        further_arguments: Gives the arguments that `settings` does not, from a complete config.
        measure: Gives the settings, from the tensors and from what --like or the run's model.json tell, if anything.
        built_in: The settings that are always the same in MindSpeed-MM's model, and that no tensor shows.
        unused_tensors: Gives, for a model and its config, the tensors that it lacks and that Diffusers' class has
            without using them.
    """

    further_arguments: Callable[[Config], Arguments] = lambda config: {"hidden_size": width_of(config)}
    measure: Callable[[Tensors, Config], Config]
    built_in: Config = field(default_factory=dict)
    unused_tensors: Callable[[Tensors, Config], Tensors] = lambda tensors, config: {}

    def to_arguments(self, config: Config) -> MegatronArguments:
        differing = tuple(key for key, value in self.built_in.items() if config.get(key) != value)
        return MegatronArguments({**self._mapped_arguments(config), **self.further_arguments(config)}, differing)


def width_of(config: Config) -> int:
    """Return the size of a token in the model with this complete config."""
    width: int = config["num_attention_heads"] * config["attention_head_dim"]
    return width


def size_of(tensors: Tensors, name: str, dim: int) -> int | None:
    """Return the size of an optional tensor along one dimension, or None if the model lacks it."""
    return tensors[name].shape[dim] if name in tensors else None


def needs_folder(reason: str) -> Mismatch:
    """Return the error for a model whose settings neither its tensors nor its checkpoint tell."""
    return Mismatch(f"The model's settings are not known: {reason}.", remedy="Pass its folder as --like.")
