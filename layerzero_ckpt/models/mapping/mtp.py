"""The layers of multi-token prediction, as MindSpeed-LLM names them. transformers skips them, and servers use them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from layerzero_ckpt.models.mapping.family import Model, Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.mapping.rules import Rule, if_set, unless_set
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron.stages import DECODER, count_layers
from layerzero_ckpt.tensors.lazy import LazyTensor

SETTING = "num_nextn_predict_layers"
ARGUMENT = "mtp_num_layers"

_STACK = "mtp.layers."
_LAYER = _STACK + "{mtp}."
_HF_LAYER = "model.layers.{layer}."
_FINAL_NORM = "decoder.final_layernorm"
# Published files repeat these in each such layer.
_COPIES = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}


def with_mtp(rules: Iterable[Rule], *, last_norm: str = "shared_head.norm") -> tuple[Rule, ...]:
    """Return a model's rules, and those of its further layers.

    `last_norm` is transformers' name for the last norm of one.
    """
    extended = []
    for rule in rules:
        if rule.megatron == _FINAL_NORM:  # with such layers, the model itself has it, and not its decoder
            extended.append(dataclasses.replace(rule, when=unless_set(SETTING)))
            extended.append(dataclasses.replace(rule, megatron="final_layernorm", when=if_set(SETTING)))
            continue
        extended.append(rule)
        if rule.megatron.startswith(DECODER):
            name = rule.megatron.replace(DECODER + "{layer}.", _LAYER + "transformer_layer.")
            extended.append(dataclasses.replace(rule, megatron=name))
    extended += [Rule(_LAYER + name, _HF_LAYER + name) for name in ("enorm", "hnorm", "eh_proj")]
    extended.append(Rule("mtp.final_layernorms.{mtp}", _HF_LAYER + last_norm))
    return tuple(extended)


def settings(run: Run) -> Config:
    """Return the setting for how many multi-token prediction layers the run has.

    A run may leave out those of the model that it started from.
    """
    return {SETTING: count_layers(run.tensors)[_STACK]}


def as_stored(config: Config, tensors: Tensors) -> Model:
    """Return a file's model without the copies, and without the layers that only its config still has."""
    layers = _prefixes(config)
    if not any(f"{layer}eh_proj.weight" in tensors for layer in layers):
        return Model({**config, SETTING: 0}, dict(tensors))
    copies = {layer + name for layer in layers for name in _COPIES}
    return Model(config, {name: tensor for name, tensor in tensors.items() if name not in copies})


def with_copies(config: Config, tensors: Tensors) -> dict[str, LazyTensor]:
    """Return transformers' tensors, and the copies that servers look for."""
    embedding = tensors[_COPIES["embed_tokens.weight"]]
    repeated = dict(tensors)
    for layer in _prefixes(config):
        for name, original in _COPIES.items():
            tensor = tensors.get(original, embedding)  # a tied head is not stored
            repeated[layer + name] = tensor.narrow(0, 0, tensor.shape[0])  # a view, since it is no second name
    return repeated


def current_copies(layers: Tensors, tensors: Tensors) -> dict[str, LazyTensor]:
    """Return the copies that a base's layers hold of the embedding and the head, with a trained model's values."""
    embedding = tensors.get(_COPIES["embed_tokens.weight"])
    copies = {}
    for name in layers:
        for ending, original in _COPIES.items():
            tensor = tensors.get(original, embedding)
            if tensor is not None and name.endswith(f".{ending}"):
                copies[name] = tensor.narrow(0, 0, tensor.shape[0])
    return copies


def _prefixes(config: Config) -> list[str]:
    return [_HF_LAYER.format(layer=config["num_hidden_layers"] + number) for number in range(config[SETTING])]
