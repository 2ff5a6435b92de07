"""The families of Diffusers' models, as MindSpeed-MM trains them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from layerzero_ckpt.models.mapping.family import Family, MegatronArguments, Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.megatron.arguments import Arguments


@dataclass(frozen=True, kw_only=True)
class DiffusionFamily(Family):
    """A family whose runs record no settings in their arguments, so that an export takes them from the tensors.

    Attributes:
        mm_model_id: The `model_id` of its predictor in MindSpeed-MM's settings.
        further_arguments: Gives the arguments that `settings` does not, from a complete config.
        measure: Gives the settings, from the tensors and from the config of --like, which may be empty.
    """

    mm_model_id: str
    further_arguments: Callable[[Config], Arguments]
    measure: Callable[[Tensors, Config], Config]

    def to_arguments(self, config: Config) -> MegatronArguments:
        return MegatronArguments({**self._mapped_arguments(config), **self.further_arguments(config)})
