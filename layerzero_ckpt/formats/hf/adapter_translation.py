"""The adapters of Megatron's layers as adapters of transformers' layers. A fused layer's `b` is cut like its weight."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.expert_forms import with_separate_experts
from layerzero_ckpt.formats.export_plan import ExportOptions, select
from layerzero_ckpt.formats.hf.by_class import vocabulary_of
from layerzero_ckpt.formats.hf.hub import portable_name
from layerzero_ckpt.formats.hf.translation import carried_config, translate
from layerzero_ckpt.formats.model_config import read_config
from layerzero_ckpt.messages import format_list, without_log
from layerzero_ckpt.models import lora
from layerzero_ckpt.models.families.registry import detect_family, family_of
from layerzero_ckpt.models.mapping.family import Model, Tensors
from layerzero_ckpt.models.mapping.language import LanguageFamily
from layerzero_ckpt.models.mapping.operations import Config, TensorNames, Transpose
from layerzero_ckpt.models.mapping.rules import TensorMapping
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.known_arguments import IGNORE_FLAG
from layerzero_ckpt.models.megatron.names import plain_name
from layerzero_ckpt.serialization.builders import DTYPES
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.tensors.lazy import LazyTensor, zeros

_BIAS_RATE = "moe_router_bias_update_rate"
_MERGE_INSTEAD = "--to hf writes the whole model, with the adapters merged."


class HfAdapter(NamedTuple):
    """An adapter under transformers' names.

    Attributes:
        model_config: The config.json of the model that it adapts. Empty if that is unknown.
        config: Its adapter_config.json.
        tensors: As peft's files name them, but without the wrapper's prefix.
    """

    model_config: Config
    config: Config
    tensors: dict[str, LazyTensor]


def translate_adapter(checkpoint: Checkpoint, options: ExportOptions, tensors: Tensors) -> HfAdapter:
    """Turn the adapters among a Megatron run's tensors into peft's form. The base's values are not needed.

    Raises:
        Mismatch: The model is of no family, or an adapter is on a layer that transformers' model lacks.
    """
    adapters = lora.separate(tensors).adapters
    whole_names = [lora.without_peft(name) for name in tensors if lora.TRAINED_COPY in name]
    model, mappings = _plain_model(checkpoint, options)
    unknown = [name for name in (*adapters, *whole_names) if plain_name(name) not in mappings]
    if unknown:
        raise Mismatch(f"The model in transformers has no layer that is {format_list(unknown)}.", remedy=_MERGE_INSTEAD)
    _refuse_moved_router_biases(checkpoint, options)

    converted = {}
    modules = []
    is_transposed = False
    for name, (_, a, b, *_) in adapters.items():
        mapping = mappings[plain_name(name)]
        row_operations = tuple(step for step in mapping.operations if not isinstance(step, Transpose))
        is_transposed |= len(row_operations) < len(mapping.operations)
        parts = mapping._replace(operations=row_operations).to_hf({mapping.names.megatron: b}, model.config)
        for weight_name, rows in parts.items():
            _require_fit(name, weight_name, model, a, rows)
            module = weight_name.removesuffix(".weight")
            modules.append(module)
            converted[f"{module}.lora_A.weight"] = a.narrow(0, 0, a.shape[0])  # a view, since it is no second name
            converted[f"{module}.lora_B.weight"] = rows
    whole = {name: model.tensors[name] for own in whole_names for name in mappings[plain_name(own)].names.hf}
    _require_vocabulary_of_base(checkpoint, options, model.config, whole)

    (rank,) = {adapter.a.shape[0] for adapter in adapters.values()}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        lora.ALPHA: getattr(checkpoint.args, lora.ALPHA),
        lora.TRANSPOSED: is_transposed,
        "bias": "none",
        "target_modules": _shortest_names(modules, model.tensors),
        "modules_to_save": _shortest_names([name.rpartition(".")[0] for name in whole], model.tensors) or None,
        lora.BASE: portable_name(options.like) if options.like else None,
    }
    return HfAdapter(model.config, config, converted | whole)


def _plain_model(checkpoint: Checkpoint, options: ExportOptions) -> tuple[Model, dict[str, TensorMapping]]:
    """Export the model without adapters, with zeros for what the save left out. Return its rules by tensor too."""
    shapes_alone = {name: zeros(DTYPES[out.dtype], out.shape) for name, out in checkpoint.caveats.left_out.items()}
    whole = with_separate_experts(checkpoint.with_weights({**shapes_alone, **checkpoint.tensors[MODEL]}))
    weights, adapters = lora.separate(select(whole, dataclasses.replace(options, dtype=None), inside_only=True))
    if not adapters.keys() <= weights.keys():
        raise Mismatch(
            f"{checkpoint.location} holds the adapters alone, and does not describe their model.",
            remedy="Name that with --base.",
        )
    base = read_config(options.like).config if options.like else carried_config(checkpoint)
    model = translate(whole, options, weights, base, has_folder=options.like is not None)
    detected = detect_family([plain_name(name) for name in weights], _arguments(checkpoint))
    if detected is None:  # trained under transformers' own names
        return model, {name: TensorMapping(TensorNames(name, (name,)), ()) for name in model.tensors}
    named = family_of(model.config)
    assert named
    if isinstance(named, LanguageFamily):
        kept = {name: value for name, value in _arguments(checkpoint).items() if name not in options.ignore_argument}
        _require_plain_base(named, model, weights, kept)
    mappings = named.or_variant(detected).mappings(model.config)
    return model, {mapping.names.megatron: mapping for mapping in mappings}


def _require_plain_base(family: LanguageFamily, model: Model, weights: Tensors, args: Arguments) -> None:
    """Raise `Mismatch` unless peft finds the base's modules by the rules' names, and needs no weight changed."""
    if not any(name.startswith(family.base_model_prefix) for name in model.tensors):
        raise Mismatch(f"{family.architecture} names its modules otherwise than its files.", remedy=_MERGE_INSTEAD)
    plain = {plain_name(name): tensor for name, tensor in weights.items()}
    with without_log():
        changed = [name for name, tensor in family.as_trained(plain, args).items() if tensor is not plain[name]]
    if changed:
        raise Mismatch(
            f"{family.architecture} computes what the run did only with other values in {format_list(changed, 1)}, "
            "for which an adapter has no place.",
            remedy=_MERGE_INSTEAD,
        )


def _arguments(checkpoint: Checkpoint) -> Arguments:
    return vars(checkpoint.args) if checkpoint.args else {}


def _require_vocabulary_of_base(checkpoint: Checkpoint, options: ExportOptions, config: Config, whole: Tensors) -> None:
    """Raise `Mismatch` if peft could not put a whole embedding or head in the place of the base's."""
    rows = vocabulary_of(config)
    base_rows = vocabulary_of(read_config(options.like).config if options.like else carried_config(checkpoint))
    if base_rows not in (None, rows) and any(tensor.shape[:1] == (rows,) for tensor in whole.values()):
        raise Mismatch(
            f"The run trained an embedding or a head of {rows} rows, and its base has {base_rows}.",
            remedy=f"{_MERGE_INSTEAD} If the run's further rows are padding, pass --vocab-size.",
        )


def _require_fit(name: str, weight_name: str, model: Model, a: LazyTensor, b: LazyTensor) -> None:
    """Raise unless an adapter's matrices fit a weight of transformers' model.

    A rule that moves columns would have to cut `a` as well.
    """
    if sorted(model.tensors[weight_name].shape) != sorted((b.shape[0], a.shape[1])) or b.shape[1] != a.shape[0]:
        raise Mismatch(f"The adapter of {name} cannot be cut into one of {weight_name}.", remedy=_MERGE_INSTEAD)


def _shortest_names(modules: Collection[str], tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Return the shortest names that select these modules.

    A module's last name stands for all that have it, if all of those are meant. Servers expect those names.
    """
    chosen = set(modules)
    others = {name.rpartition(".")[0] for name in tensors} - chosen
    ambiguous = {module.rpartition(".")[2] for module in others}
    last_names = {module: module.rpartition(".")[2] for module in chosen}
    return sorted({module if last in ambiguous or last.isdigit() else last for module, last in last_names.items()})


def _refuse_moved_router_biases(checkpoint: Checkpoint, options: ExportOptions) -> None:
    args = _arguments(checkpoint)
    if args.get("moe_router_enable_expert_bias") and args.get(_BIAS_RATE) and _BIAS_RATE not in options.ignore_argument:
        raise Mismatch(
            "The run also moved its routers' biases, for which an adapter has no place. So the adapter on its base "
            "may choose other experts than the run did.",
            remedy=f"{_MERGE_INSTEAD} For an adapter without those changes, pass {IGNORE_FLAG} {_BIAS_RATE}.",
        )
