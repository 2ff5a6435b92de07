"""The transformers or Diffusers model inside a job's wrappers: its configs, and the buffers that it computes."""

from __future__ import annotations

import contextlib
import copy
import inspect
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from layerzero_ckpt.messages import warn_once
from layerzero_ckpt.models import lora
from layerzero_ckpt.models.wrapper_names import bare_name, is_adapter
from layerzero_ckpt.state.local_tensor import LocalModelState
from layerzero_ckpt.state.plain import Models, chunks_of
from optim_state import torch_private


def transformers_model(model: Models) -> nn.Module | None:
    """Return the job's model without its wrappers, if that is one of transformers'."""
    return next((module for module in _outermost(model) if _is_of(module, "transformers", "PreTrainedModel")), None)


def config_text(model: Models) -> str | None:
    """Return the config.json that `save_pretrained` would write for the job's model, or None if it would write none."""
    return _unless_it_fails(lambda: _config(model))


def adapter_config_text(model: Models, local_model: LocalModelState, pretrained: str | None = None) -> str | None:
    """Return the adapter_config.json of each peft adapter in the job's model, by name, as its layers now act.

    None if there are none, or if no config can say how they act: they are merged, switched off or scaled unevenly.
    `pretrained` is the folder of their base, if that was loaded after the model was made.
    """
    return _unless_it_fails(lambda: _adapter_configs(model, local_model, pretrained))


def scaled_adapter_configs(model: Models) -> dict[str, dict[str, Any]]:
    """Return the config of each of peft's adapters that is active in the job's model, with its present scale."""
    holder: Any = next((module for module in _outermost(model) if _has_peft_configs(module)), None)
    if holder is None:
        return {}
    layers = [module for module in holder.modules() if "merged_adapters" in vars(module)]
    configs = {}
    for name, config in holder.peft_config.items():
        scaled = _as_scaled(config.to_dict(), name, layers)
        if scaled and scaled.get(lora.ALPHA):
            configs[name] = scaled
    return configs


def comparable_configs(model: Models, stored: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Return a stored config.json and the job's config, both as the installed package completes and spells them.

    The result is None if the job's model is not one of transformers' or Diffusers'.
    """
    module: Any
    for module in _outermost(model):
        if _is_of(module, "transformers", "PreTrainedModel"):
            return _as_read_by(module.config, stored), _through_json(module.config.to_dict())
        if _is_of(module, "diffusers", "ConfigMixin"):
            parameters = inspect.signature(type(module).__init__).parameters.values()
            defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
            return _through_json({**defaults, **stored}), _through_json(dict(module.config))
    return None


def _as_read_by(config: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Complete a stored config with the job's config class. The job may be one tower of the stored model."""
    if stored.get("model_type") != config.model_type:
        towers = [each for each in stored.values() if isinstance(each, dict)]
        stored = next((each for each in towers if each.get("model_type") == config.model_type), stored)
    try:
        return _through_json(type(config).from_dict(copy.deepcopy(stored)).to_dict())
    except Exception:  # a class may refuse anything; the keys that the file has can still be compared
        return stored


def _through_json(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config as a save records it, without the values that JSON cannot hold."""
    plain = {}
    for key, value in config.items():
        with contextlib.suppress(TypeError, ValueError):
            plain[key] = json.loads(json.dumps(value))
    return plain


def _unless_it_fails(describe: Callable[[], object]) -> str | None:
    """Return what `describe` gives as JSON, or warn and return None if it fails. A config never stops a save."""
    try:
        description = describe()
        if description is None:
            return None
        return json.dumps(description, default=_as_json)
    except Exception as error:
        _warn_of(error)
        return None


def has_changed_base(model: Models) -> bool:
    """Return whether some adapter's first values were taken out of the weights that it adapts, as PiSSA's are."""
    for chunk in chunks_of(model):
        if not isinstance(chunk, nn.Module):
            continue
        for module in chunk.modules():
            if "peft_config" not in vars(module) or not _has_peft_configs(module):
                continue
            if not all(lora.keeps_base(vars(config)) for config in vars(module)["peft_config"].values()):
                return True
    return False


def _warn_of(error: Exception) -> None:
    consequence = "The model's config cannot be recorded, so an export will need --like."
    warn_once(f"{consequence} {type(error).__name__}: {error}")


def _config(model: Models) -> dict[str, object] | None:
    module: Any
    for module in _outermost(model):
        if _is_of(module, "transformers", "PreTrainedModel"):
            return {**json.loads(module.config.to_json_string()), "architectures": [_architecture(module)]}
        if _is_of(module, "diffusers", "ConfigMixin"):
            return {**json.loads(module.to_json_string()), "_class_name": _class_of(module).__name__}
    return None


def _adapter_configs(model: Models, local_model: LocalModelState, pretrained: str | None) -> dict[str, object] | None:
    holder: Any = next((module for module in _outermost(model) if _has_peft_configs(module)), None)
    if holder is None:
        return None
    layers = [module for module in holder.modules() if "merged_adapters" in vars(module)]
    if any(layer.merged_adapters or layer.disable_adapters for layer in layers):
        return None
    # peft's own entry tells only of the last layer that it met.
    linear = [layer for layer in layers if not getattr(layer, "lora_embedding_A", None)]
    layouts = {bool(vars(layer).get(lora.TRANSPOSED)) for layer in linear} or {False}
    is_mixed = len(layouts) > 1
    of_layers: dict[str, object] = {
        lora.TRANSPOSED: None if is_mixed else layouts.pop(),
        lora.LAYERS: _layer_records(holder, is_mixed=is_mixed),
        lora.ALSO_TRAINED: [each.name for each in local_model.tensors if each.trainable and not is_adapter(each.name)],
    }
    orders = {tuple(layer.active_adapters) for layer in layers}
    if len(holder.peft_config) > 1 and len(orders) == 1:
        of_layers[lora.ORDER] = list(orders.pop())
    configs: dict[str, object] = {}
    for name, config in holder.peft_config.items():
        settings = _as_scaled({**config.to_dict(), **of_layers}, name, layers)
        if settings is None:
            return None
        configs[name] = {**settings, lora.BASE: pretrained} if pretrained else settings
    return configs


def _layer_records(holder: nn.Module, *, is_mixed: bool) -> dict[str, dict[str, object]]:
    """Record which parameter a layer adapts, and which way round its matrices are, where the config does not tell."""
    records: dict[str, dict[str, object]] = {}
    for path, layer in holder.named_modules():
        settings = vars(layer)
        if "merged_adapters" not in settings:
            continue
        if "parameter_name" in settings:
            is_stack = settings.get("num_experts", 1) > 1
            is_transposed = is_stack and not settings.get("_did_swap_in_out_features")
            records[lora.layer_key(path)] = {"parameter": settings["parameter_name"], "transposed": is_transposed}
        elif is_mixed:
            records[lora.layer_key(path)] = {"transposed": bool(settings.get(lora.TRANSPOSED))}
    return records


def _as_scaled(config: dict[str, Any], name: str, layers: list[Any]) -> dict[str, Any] | None:
    """Return an adapter's config with the scale that its layers have now, or None if the layers disagree.

    `set_scale` and Diffusers' `set_adapters` change the layers, and not the config.
    """
    factors = set()
    for layer in layers:
        if name in vars(layer).get("scaling", ()):
            usual = lora.Strength(layer.lora_alpha[name], bool(config.get("use_rslora"))).scale(layer.r[name])
            if name in layer.active_adapters:
                factors.add(round(layer.scaling[name] / usual, 12))
            else:
                factors.add(0)
    if len(factors) > 1:
        return None
    if factors <= {1}:
        return config
    (factor,) = factors
    pattern = {modules: alpha * factor for modules, alpha in config["alpha_pattern"].items()}
    return {**config, lora.ALPHA: config[lora.ALPHA] * factor, "alpha_pattern": pattern}


def _has_peft_configs(module: nn.Module) -> bool:
    configs = getattr(module, "peft_config", None)
    return isinstance(configs, Mapping) and any(_is_of(config, "peft", "PeftConfig") for config in configs.values())


def _is_of(value: object, package: str, class_name: str) -> bool:
    """Return whether a value is an instance of a package's class, without importing the package."""
    return any(
        kind.__name__ == class_name and kind.__module__.startswith(f"{package}.") for kind in type(value).__mro__
    )


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def _architecture(model: Any) -> str:
    """Return the name of the class that loads a model. MindSpeed's trainers have their own for those in a config."""
    kind = _class_of(model)
    if kind.__module__.startswith(("mindspeed_llm.", "mindspeed_mm.")) and model.config.architectures:
        return str(model.config.architectures[0])
    return kind.__name__


def _class_of(module: nn.Module) -> type:
    """Return a module's class, skipping the class that `fully_shard` adds."""
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch."))


def _outermost(model: Models) -> Iterator[nn.Module]:
    """Yield the model's wrappers, and the model. Its inner modules are not visited."""
    chunks = chunks_of(model)
    pending = [("", chunk) for chunk in chunks if len(chunks) == 1 and isinstance(chunk, nn.Module)]
    while pending:
        path, module = pending.pop()
        yield module
        for name, child in module.named_children():
            inner = f"{path}{name}."
            if not bare_name(inner) or bare_name(f"{inner}model.") == "":  # peft's wrapper is two modules deep
                pending.append((inner, child))


def buffers_by_config(model: Models) -> dict[str, torch.Tensor]:
    """Build the job's model once more without weights, and return its non-persistent buffers by name.

    The result is empty for any other kind of model, and lacks the buffers that are drawn at random.
    """
    live: Any = transformers_model(model)
    if live is None:
        return {}
    with torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        buffers = _build_buffers(live)
        if torch.equal(before, torch.get_rng_state()):
            return buffers
        again = _build_buffers(live)
    return {name: buffer for name, buffer in buffers.items() if name in again and torch.equal(buffer, again[name])}


def _build_buffers(live: Any) -> dict[str, torch.Tensor]:
    thread = threading.current_thread()

    def without_memory(module: nn.Module, name: str, param: nn.Parameter | None) -> Any:
        if param is None or param.is_meta or threading.current_thread() is not thread:
            return None
        return nn.Parameter(param.to("meta"), param.requires_grad)

    # FSDP2 gives a model a class of its own, which cannot be built.
    kind = next(each for each in type(live).__mro__ if _is_own(each))
    try:
        with nn.modules.module.register_module_parameter_registration_hook(without_memory), torch.device("cpu"):
            fresh = kind(copy.deepcopy(live.config))
    except Exception:  # a class that needs more than its config
        return {}
    buffers = {}
    for prefix, module in fresh.named_modules():
        for attribute in torch_private.non_persistent_buffer_names(module):
            buffer = torch_private.own_buffers(module).get(attribute)
            if buffer is not None and not buffer.is_meta:
                buffers[f"{prefix}.{attribute}".removeprefix(".")] = buffer
    return buffers


def _is_own(kind: type) -> bool:
    return not any(base.__name__ == "FSDPModule" for base in kind.__mro__)
