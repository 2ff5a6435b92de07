"""A model of transformers has other tensors in memory than in its files. The installed version says how they differ.

Its own conversions run here, on tensors that are not read. Only these functions call what it keeps private.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.tensors.lazy import LazyTensor
from layerzero_ckpt.tensors.traced import TracedTensor

HfModel = Any  # a PreTrainedModel; transformers is optional

# transformers 4 renames these as it loads.
_OLD_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}


class Loaded(NamedTuple):
    """A file's tensors as a model has them in memory, and the names of those of another class's head."""

    tensors: dict[str, LazyTensor]
    other_head: list[str]


def as_loaded(model: HfModel, names: Collection[str], stored: Mapping[str, LazyTensor]) -> Loaded:
    """Return a file's tensors as `from_pretrained` would give them to this model, without those that it skips.

    Args:
        model: The model, which may be sharded or wrapped inside.
        names: The names of its tensors, without any wrapper's pieces.
        stored: The tensors of a model's folder.

    Raises:
        Unsupported: A conversion does more than move values.
    """
    loaded = _converted(model, names, stored) if _has_conversions() else _renamed(model, names, stored)
    surplus = [name for name in loaded if name not in names]
    wanted = _not_ignored(model, surplus)
    other_head = _of_another_head(model, names, wanted, stored)
    kept = {*names, *(wanted - other_head)}
    return Loaded({name: tensor for name, tensor in loaded.items() if name in kept}, sorted(other_head))


def as_saved(model: HfModel, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Return the tensors of this model as `save_pretrained` would write them.

    Raises `Unsupported` as `as_loaded` does.
    """
    unsaved = model._keys_to_ignore_on_save or ()
    kept = {name: tensor for name, tensor in tensors.items() if name not in unsaved}
    if not _has_conversions():  # transformers 4 loads the names that a model has in memory
        return kept
    from transformers.core_model_loading import revert_weight_conversion

    try:
        reverted = revert_weight_conversion(model, {name: TracedTensor(tensor) for name, tensor in kept.items()})
    except Unsupported as error:
        raise _beyond_us(model, error) from None
    return {name: traced.lazy for name, traced in reverted.items()}


def modules_kept_in_fp32(model: HfModel, dtype: torch.dtype) -> list[str]:
    """List the patterns for the modules that `from_pretrained` does not cast to this 16-bit dtype."""
    modules = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    is_of_diffusers = not hasattr(model, "base_model_prefix")
    if dtype == torch.float16 or is_of_diffusers:
        modules += model._keep_in_fp32_modules or ()
    return modules


def _has_conversions() -> bool:
    import transformers

    return not transformers.__version__.startswith("4.")


def _converted(model: HfModel, names: Collection[str], stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    expected: dict[str, Any] = dict.fromkeys(names, True)
    prefix = model.base_model_prefix

    loaded = {}
    collectors: dict[str, Any] = {}  # by the first tensor that each gives
    for key in sorted(stored, key=loading.dot_natural_key):  # experts are stacked in this order
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        if pattern is None or name not in expected:
            loaded[name] = stored[key]
            continue
        if name not in collectors:
            collectors[name] = copy.deepcopy(by_pattern[pattern])
        collectors[name].add_tensor(name, key, pattern, lambda key=key: TracedTensor(stored[key]))
    for first_name, collector in collectors.items():
        try:
            results = collector.convert(first_name, model=model, config=model.config)
        except Unsupported as error:
            raise _beyond_us(model, error) from None
        if isinstance(results, tuple):  # 5.0 gives its errors beside them
            results = results[0]
        for name, result in results.items():
            loaded[name] = (result[0] if isinstance(result, list) else result).lazy
    return loaded


def _renamed(model: HfModel, names: Collection[str], stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Rename a file's tensors as transformers 4 does, which converts no values."""
    prefix = f"{model.base_model_prefix}."
    loaded = {}
    renamings = getattr(model, "_checkpoint_conversion_mapping", None) or {}  # from 4.52
    for key in stored:
        name = _renamed_key(key, renamings, names)
        spellings = (name, prefix + name, name.removeprefix(prefix))
        loaded[next((spelling for spelling in spellings if spelling in names), name)] = stored[key]
    return loaded


def _renamed_key(key: str, renamings: Mapping[str, str], names: Collection[str]) -> str:
    for pattern, replacement in renamings.items():
        key, count = re.subn(pattern, replacement, key)
        if count:
            break
    for old, new in _OLD_ENDINGS.items():
        if key.endswith(old) and not any(name.endswith(old) for name in names):
            return key.removesuffix(old) + new
    return key


def _not_ignored(model: HfModel, surplus: list[str]) -> set[str]:
    """Return the surplus names that the model's class does not ignore.

    Old files have constants and unused weights, which each class lists.
    """
    patterns = list(model._keys_to_ignore_on_load_unexpected or ())
    for constant in ("rotary_emb.inv_freq", "position_ids"):
        if any(name.endswith(constant) for name, _ in model.named_buffers()):
            patterns.append(rf"(^|\.){re.escape(constant)}$")
    return {name for name in surplus if not any(re.search(pattern, name) for pattern in patterns)}


def _of_another_head(model: HfModel, names: Collection[str], surplus: set[str], stored: Collection[str]) -> set[str]:
    """Return what a file has around its base model, in modules of which this class has nothing."""
    prefix = f"{model.base_model_prefix}."
    if not any(name.startswith(prefix) for name in stored):
        return set()
    own_modules = {name.partition(".")[0] for name in names} | {model.base_model_prefix}
    return {name for name in surplus if name.partition(".")[0] not in own_modules}


def _beyond_us(model: HfModel, error: Unsupported) -> Unsupported:
    return Unsupported(
        f"The conversion that transformers has for {type(model).__name__} cannot be followed. {error.summary}",
        remedy="Use from_pretrained and save_pretrained for this model.",
    )
