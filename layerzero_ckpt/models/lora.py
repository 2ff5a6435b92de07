"""LoRA's adapters: which tensors they are, and how strongly they act. `lora_merge` adds them to their weights."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.wrapper_names import bare_name, is_adapter
from layerzero_ckpt.tensors.lazy import LazyTensor

ALPHA = "lora_alpha"  # MindSpeed-LLM's and MindSpeed-MM's argument, and peft's setting
BASE = "base_model_name_or_path"  # peft's note of where from_pretrained found the model
TRANSPOSED = "fan_in_fan_out"  # peft's setting for weights that are stored as [inputs, outputs]
ALSO_TRAINED = "layerzero_also_trained"  # what our saves add to peft's config: the other trainable weights
LAYERS = "layerzero_layers"  # and, by `layer_key`, what neither that config nor a shape tells of a layer
ORDER = "layerzero_order"  # and the names of the active adapters, in the order in which they act
START = "init_lora_weights"
KASA = "kasa_config"
FROZEN_COPY = ".original_module."  # of a module that is trained whole
TRAINED_COPY = ".modules_to_save."

_A = re.compile(r"(?P<layer>.*)\.lora_(?:A(?P<name>\.[^.]+)?\.weight|(?P<embedding>embedding_)A(?P<of>\.[^.]+)?)")
_INNER_LAYERS = re.compile(r"(?:\.base_layer)*$")
# With these, no weight computes what an adapter does. peft does not merge them either.
_UNMERGEABLE = ("alora_invocation_tokens", "layer_replication", "use_qalora", "arrow_config")
_STARTS_BESIDE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_FOR_TRAINING = re.compile(r"\.lora_(?:velora|monteclora)\w*(?![^.])")  # these act only on gradients, or as noise
_PEFT_PIECES = re.compile(r"(?<![^.])(?:base_layer|token_adapter|modules_to_save\.[^.]+)\.")


class Strength(NamedTuple):
    """How a run's adapters act on their weights.

    Attributes:
        alpha: The run's --lora-alpha.
        is_rank_stabilised: Whether that is divided by the root of the rank, and not by the rank.
        is_transposed: Whether the weights are stored as [inputs, outputs]. None if only some are.
        alpha_pattern: Other alphas, by patterns for the ends of the layers' names.
        parameters: The last names of the parameters that have an adapter and are no layer's `weight`.
        tokens: The rows of the embedding that are trained whole, or those of each embedding by the end of its name.
        layers: What a save has recorded under `LAYERS`.
        blocks: BD-LoRA's number of blocks. Of a block-diagonal matrix it stores only those, one below the other.
    """

    alpha: float
    is_rank_stabilised: bool = False
    is_transposed: bool | None = False
    alpha_pattern: Mapping[str, float] = MappingProxyType({})
    parameters: tuple[str, ...] = ()
    tokens: Sequence[int] | Mapping[str, Sequence[int]] = ()
    layers: Mapping[str, Mapping[str, Any]] = MappingProxyType({})
    blocks: int = 1

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Strength | None:
        """Read an adapter_config.json. The result is None unless it is of a LoRA that can be merged."""
        if config["peft_type"] != "LORA" or any(map(config.get, _UNMERGEABLE)):
            return None
        return cls(
            config[ALPHA],
            bool(config.get("use_rslora")),
            config[TRANSPOSED],
            config.get("alpha_pattern") or {},
            _last_names(config.get("target_parameters") or ()),
            config.get("trainable_token_indices") or (),
            config.get(LAYERS) or {},
            (config.get("use_bdlora") or {}).get("nblocks", 1),
        )

    @classmethod
    def of_arguments(cls, args: Mapping[str, Any]) -> Strength:
        """Read the arguments of a LoRA run of MindSpeed-LLM or MindSpeed-MM."""
        parameters = ",".join(args.get("lora_target_parameters") or ()).split(",")
        return cls(args[ALPHA], parameters=_last_names(filter(None, parameters)))

    def scale_of(self, layer: str, rank: int) -> float:
        """Return the factor on the product in this layer, or in this parameter."""
        for pattern, alpha in self.alpha_pattern.items():
            if re.fullmatch(rf"(.*\.)?({pattern})", bare_name(layer)):
                return self._replace(alpha=alpha).scale(rank)
        return self.scale(rank)

    def scale(self, rank: int) -> float:
        """Return the factor on the product of two adapters of this rank."""
        return self.alpha / (math.sqrt(rank) if self.is_rank_stabilised else rank)


class Adapter(NamedTuple):
    """The two matrices whose product `b @ a` is added to a weight.

    Attributes:
        layer: The name of peft's layer. One that adapts a parameter may be the `base_layer` of another.
        magnitudes: DoRA's length of each output's weights.
        bias: What is added to the layer's bias.
        diagonal: KaSA's factor on each row of `a`.
    """

    layer: str
    a: LazyTensor
    b: LazyTensor
    is_of_embedding: bool = False
    magnitudes: LazyTensor | None = None
    bias: LazyTensor | None = None
    diagonal: LazyTensor | None = None

    @property
    def module(self) -> str:
        """Return the name of the module in the plain model."""
        return without_peft(f"{self.layer}.").removesuffix(".")

    @property
    def key(self) -> str:
        """Return the layer's key under `LAYERS`."""
        return layer_key(self.layer)


class AdaptedModel(NamedTuple):
    """A model's tensors under the names of the plain model, and its adapters by the names of their weights."""

    weights: dict[str, LazyTensor]
    adapters: dict[str, Adapter]


def _last_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return the last piece of each dotted name."""
    return tuple(name.rpartition(".")[2] for name in names)


def layer_key(layer: str) -> str:
    """Name one of peft's layers without the job's wrappers, but apart from the layers that it is nested in."""
    nesting = _INNER_LAYERS.search(layer)
    assert nesting
    return bare_name(f"{layer}.").removesuffix(".") + nesting[0]


def split(tensors: Mapping[str, LazyTensor]) -> tuple[dict[str, LazyTensor], list[Adapter]]:
    """Tell a model's adapters from its other tensors. Of a module that is trained whole, the trained copy is kept.

    Raises:
        Mismatch: An adapter is no LoRA, or a layer has several.
    """
    rest = {
        name: tensor for name, tensor in tensors.items() if FROZEN_COPY not in name and not _FOR_TRAINING.search(name)
    }
    adapters: dict[str, Adapter] = {}
    for match in filter(None, map(_A.fullmatch, list(rest))):
        layer = match["layer"]
        name = match["name"] or match["of"] or ""
        b_name = f"{layer}.lora_embedding_B{name}" if match["embedding"] else f"{layer}.lora_B{name}.weight"
        if b_name not in rest or layer in adapters:
            continue
        magnitudes = f"{layer}.lora_magnitude_vector{name}"
        adapters[layer] = Adapter(
            layer,
            rest.pop(match[0]),
            rest.pop(b_name),
            is_of_embedding=bool(match["embedding"]),
            magnitudes=rest.pop(f"{magnitudes}.weight", rest.pop(magnitudes, None)),
            bias=rest.pop(f"{layer}.lora_B{name}.bias", None),
            diagonal=rest.pop(f"{layer}.lora_diag{name}", None),
        )
    refuse([name for name in rest if is_adapter(name)])
    return {without_peft(name): tensor for name, tensor in rest.items()}, list(adapters.values())


def separate(tensors: Mapping[str, LazyTensor]) -> AdaptedModel:
    """Do as `split` for a Megatron run, whose adapters are two matrices on a layer's `weight`, and no more."""
    weights, adapters = split(tensors)
    by_weight = {}
    for adapter in adapters:
        has_more = adapter.magnitudes is not None or adapter.bias is not None or adapter.layer.endswith(".base_layer")
        if has_more or adapter.is_of_embedding or len(adapter.b.shape) != 2:
            refuse([f"{adapter.module}.lora_A"])
        by_weight[f"{adapter.module}.weight"] = adapter
    return AdaptedModel(weights, by_weight)


def keeps_base(config: Mapping[str, Any]) -> bool:
    """Tell whether an adapter's first values left its base as it was. PiSSA and others take them out of it."""
    return start_of(config) in _STARTS_BESIDE_BASE


def start_of(config: Mapping[str, Any]) -> str:
    """Name the method that gave an adapter its first values, in lower case."""
    return "kasa" if config.get(KASA) else str(config.get(START, True)).lower()


def is_of_peft(name: str) -> bool:
    """Return whether peft has added the tensor to the model, so that no base has it."""
    return is_adapter(name) or TRAINED_COPY in name


def is_adapted(name: str) -> bool:
    """Tell whether a tensor belongs to a layer that peft has put an adapter on."""
    return "base_layer" in name.split(".")


def without_peft(name: str) -> str:
    """Return the name without the pieces that peft adds inside a module."""
    return _PEFT_PIECES.sub("", name)


def refuse(adapters: list[str]) -> None:
    """Raise `Mismatch` if there are any adapters that cannot be merged."""
    if adapters:
        raise Mismatch(
            f"These adapters are no LoRA on a weight that the source has: {format_list(adapters)}.",
            remedy="If the source lacks that weight, name the base model with --base. Otherwise write the adapters as "
            "they are: with --to peft, or with --to megatron --keep-adapters.",
        )


def as_recorded(config: Mapping[str, Any]) -> str:
    """Return peft's config of a model's only adapter in the form of a save's `adapter_configs`."""
    return json.dumps({"default": {TRANSPOSED: False, **config}})
