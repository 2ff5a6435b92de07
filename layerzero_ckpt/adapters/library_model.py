"""The model of transformers or Diffusers inside a job's wrappers, and the configs that an export of it needs."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from torch import nn

from layerzero_ckpt.adapters.plain import Models, chunks_of
from layerzero_ckpt.models import lora
from layerzero_ckpt.models.wrapper_names import bare_name
from optim_state.protocols import is_a

_TRANSFORMERS = "PreTrainedModel"
_DIFFUSERS = "ModelMixin"


def transformers_model(model: Models) -> nn.Module | None:
    """The job's model without its wrappers, if that is one of transformers'."""
    return next((module for module in _outermost(model) if is_a(module, _TRANSFORMERS)), None)


def config_text(model: Models) -> str | None:
    """The config.json that `save_pretrained` would write for the job's model, or None if it would write none."""
    module: Any
    for module in _outermost(model):
        try:
            if is_a(module, _TRANSFORMERS):
                config = json.loads(module.config.to_json_string())
                return json.dumps({**config, "architectures": [_class_name(module)]})
            if is_a(module, _DIFFUSERS) and hasattr(module, "to_json_string"):
                return json.dumps({**json.loads(module.to_json_string()), "_class_name": _class_name(module)})
        except (TypeError, ValueError):  # a setting that JSON cannot hold must not stop a save; --like then serves
            return None
    return None


def adapter_config_text(model: Models) -> str | None:
    """The adapter_config.json of each of peft's adapters in the job's model, by its name.

    None if there are none, or if the base's weights include them at the moment.
    """
    holder = next((module for module in _outermost(model) if getattr(module, "peft_config", None)), None)
    if holder is None:
        return None
    layers = [vars(module) for module in holder.modules() if "merged_adapters" in vars(module)]
    if any(layer["merged_adapters"] for layer in layers):
        return None
    # peft's own entry tells only of the last layer that it met.
    layouts = {bool(layer.get(lora.TRANSPOSED)) for layer in layers}
    of_layers = {lora.TRANSPOSED: layouts.pop() if len(layouts) == 1 else None}
    configs: Any = holder.peft_config
    return json.dumps({name: {**config.to_dict(), **of_layers} for name, config in configs.items()}, default=_as_json)


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def _class_name(module: nn.Module) -> str:
    """`fully_shard` gives a module a class of its own making."""
    return next(kind.__name__ for kind in type(module).__mro__ if not kind.__module__.startswith("torch."))


def _outermost(model: Models) -> Iterator[nn.Module]:
    """The model's wrappers, and the model. Its inner modules are not visited."""
    chunks = chunks_of(model)
    pending = [("", chunk) for chunk in chunks if len(chunks) == 1 and isinstance(chunk, nn.Module)]
    while pending:
        path, module = pending.pop()
        yield module
        for name, child in module.named_children():
            inner = f"{path}{name}."
            if not bare_name(inner) or bare_name(f"{inner}model.") == "":  # peft's wrapper is two modules deep
                pending.append((inner, child))
