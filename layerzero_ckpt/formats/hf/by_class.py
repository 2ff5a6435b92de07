"""The export of any model of transformers or Diffusers from plain PyTorch, by their own class for it."""

from __future__ import annotations

import importlib.util
from collections import defaultdict

import torch

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models import stacked_experts
from layerzero_ckpt.models.mapping.family import Tensors
from layerzero_ckpt.models.mapping.operations import Config
from layerzero_ckpt.models.transformers_names import HfModel, as_saved
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor

_DIFFUSERS_CLASS = "_class_name"


def has_model_code(config: Config) -> bool:
    """Return whether a config's folder brings its own classes for the model, which may compute anything."""
    auto_classes = config.get("auto_map") or ()
    return any(name.startswith("AutoModel") or name == "AutoConfig" for name in auto_classes)


def default_config(config: Config) -> Config:
    """Return the defaults of a config's class. They are empty unless transformers is installed, and has it."""
    if importlib.util.find_spec("transformers") is None:
        return {}
    from transformers import AutoConfig

    try:
        return dict(AutoConfig.for_model(str(config.get("model_type"))).to_dict())
    except (ValueError, TypeError):
        return {}


def empty_model(config: Config) -> HfModel | None:
    """Build the model of a config.json, without values.

    Return None unless transformers or Diffusers is installed and has its class.
    """
    if _DIFFUSERS_CLASS in config:
        return _empty_diffusion_model(config)
    class_names = config.get("architectures")
    if not class_names or has_model_code(config) or importlib.util.find_spec("transformers") is None:
        return None
    import transformers

    model_class = getattr(transformers, str(class_names[0]), None)
    if not isinstance(model_class, type) or not issubclass(model_class, transformers.PreTrainedModel):
        return None
    assert model_class.config_class
    decode = getattr(model_class.config_class, "_decode_special_floats", dict)  # transformers 5 wraps an infinity
    with torch.device("meta"):
        return model_class(model_class.config_class.from_dict(decode(dict(config))))


def _empty_diffusion_model(config: Config) -> HfModel | None:
    if importlib.util.find_spec("diffusers") is None:
        return None
    import diffusers

    model_class = getattr(diffusers, str(config[_DIFFUSERS_CLASS]), None)
    if not isinstance(model_class, type) or not issubclass(model_class, diffusers.ModelMixin):
        return None
    with torch.device("meta"):
        return model_class.from_config(dict(config))


def installed_config(name: str) -> Config:
    """Return the config.json of a model's folder, or of a model in the Hugging Face cache. Empty if there is none."""
    if importlib.util.find_spec("transformers") is None:
        return {}
    from transformers import PretrainedConfig

    try:
        config: Config = PretrainedConfig.get_config_dict(name, local_files_only=True)[0]
    except (OSError, ValueError):
        return {}
    return config


def vocabulary_of(config: Config) -> int | None:
    """Return the number of tokens of a language model, or of the one inside a multimodal model."""
    size: int | None = (config.get("text_config") or config).get("vocab_size")
    return size


def has_come_untied(model: HfModel, tensors: Tensors) -> bool:
    """Return whether the model ties its head to its embedding, and yet the tensors differ.

    That happens with peft's `modules_to_save`.
    """
    if not hasattr(model, "base_model_prefix"):
        return False
    if model.config.is_encoder_decoder and getattr(model.config, "scale_decoder_outputs", True):
        return False  # T5's tie also scales its output
    head = getattr(model.get_output_embeddings(), "weight", None)
    tied = [name for name, weight in model.state_dict(keep_vars=True).items() if weight is head and name in tensors]
    return not all(reader.equal(name, tensors[name], tensors[tied[0]]) for name in tied)


def untie_head(model: HfModel) -> None:
    """Give an empty model a head of its own. Some classes tie it whatever their config says, until they load one."""
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(torch.empty_like(head.weight))


def as_save_pretrained_writes(model: HfModel, tensors: Tensors) -> dict[str, LazyTensor]:
    """Return what `save_pretrained` would write for this model, if it had these tensors.

    Raises:
        Mismatch: The tensors are not the model's.
    """
    expected = model.state_dict(keep_vars=True)
    tensors = stacked_experts.as_in(tensors, {name: tuple(weight.shape) for name, weight in expected.items()})
    names_by_weight = defaultdict(list)  # a tied weight has several names, and is stored under the first
    for name, weight in expected.items():
        names_by_weight[id(weight)].append(name)

    kept = {}
    differing = [name for name in tensors if name not in expected]
    for first, *tied in names_by_weight.values():
        copies = [tensors[name] for name in (first, *tied) if name in tensors]
        if not copies or copies[0].shape != expected[first].shape:
            differing.append(first)
        elif not all(copy is copies[0] or reader.equal(first, copy, copies[0]) for copy in copies):
            raise Mismatch(
                f"The config ties {format_list([first, *tied])}, but the source has different values for them.",
                remedy="Name a folder with --like whose config.json has tie_word_embeddings set to false.",
            )
        else:
            kept[first] = copies[0]
    if differing:
        raise Mismatch(
            f"The source is no {type(model).__name__} of this config. They differ in {format_list(differing)}.",
            remedy="Name a folder with the config.json of its own class with --like, or remove a wrapper's prefix "
            "with --prefix.",
        )
    return as_saved(model, kept) if hasattr(model, "base_model_prefix") else kept  # Diffusers converts nothing
