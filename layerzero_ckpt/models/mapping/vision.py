"""The families of transformers' vision-language models, as MindSpeed-MM trains them.

A run records none of their settings, and the tensors tell too few. So an export starts from a model's config.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models.mapping.family import Family, MegatronArguments, Model, Tensors
from layerzero_ckpt.models.mapping.operations import AttentionHeads, Config
from layerzero_ckpt.models.mapping.rules import Indices
from layerzero_ckpt.models.mapping.stacked_experts import EXPERT_PIECE, StackedExperts
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor

TIED = "tie_word_embeddings"
TEXT = "text_config"
VISION = "vision_config"
HF_HEAD = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class VisionLanguageFamily(Family):
    """A language model with a vision tower. A setting's name starts with its section, as in `vision_config.depth`.

    Attributes:
        embedding: The name of the embedding's weight on Megatron's side.
        head: The same for the output layer.
        sizes: For each setting that a tensor shows, transformers' name of that tensor, and its dimension.
        renamed: For the start of a name that only some versions of transformers write, that of the rules.
        stores_tied_head: Whether Megatron's side has a tied weight under both names.
        stacked_experts: Its experts, if it has any.
    """

    embedding: str
    head: str
    sizes: Mapping[str, tuple[str, int]]
    renamed: Mapping[str, str] = field(default_factory=dict)
    stores_tied_head: bool = False
    stacked_experts: StackedExperts | None = None

    def to_arguments(self, config: Config) -> MegatronArguments:
        """Return Megatron's arguments for this config.

        MindSpeed-MM takes no size from its arguments, so these are for those who look at the checkpoint.
        """
        text = text_of(config)
        return MegatronArguments(
            {
                "num_layers": text["num_hidden_layers"],
                "hidden_size": text["hidden_size"],
                "vocab_size": text["vocab_size"],
            }
        )

    def to_megatron(self, config: Config, tensors: Tensors) -> Model:
        model = super().to_megatron(config, tensors)
        if self.stores_tied_head:
            model.tensors.setdefault(self.head, model.tensors[self.embedding])
        return model

    def to_hf(self, config: Config, tensors: Tensors) -> dict[str, LazyTensor]:
        converted = super().to_hf(config, tensors)
        self._require_sizes(config, converted)
        if self.stacked_experts is None:
            return converted
        converted = self.stacked_experts.restacked(converted, config)
        if not self.stacked_experts.is_ambiguous(config):
            return converted
        # transformers 5 would misread the usual form without an error. 4.57 stops at this one.
        log.warning("Some experts' matrices are square, so the export has transformers 5's form, which 4.57 lacks.")
        return self.stacked_experts.transposed(converted, config)

    def on_megatron_layers(self, config: Config, tensors: Tensors) -> Tensors:
        """Return a model of transformers' own modules as the first variant has it, which is built from Megatron's."""
        config, settled = self.with_settled_tie(config, tensors)
        return self.variants[0].to_megatron(config, self.to_hf(config, settled)).tensors

    def with_settled_tie(self, config: Config, tensors: Tensors) -> Model:
        """Tie the head of a model under Megatron's names only if it equals the embedding, and then leave it out."""
        if self.head not in tensors:
            return Model(config, dict(tensors))
        if config[TIED] and reader.equal(self.head, tensors[self.head], tensors[self.embedding]):
            return Model(config, {name: tensor for name, tensor in tensors.items() if name != self.head})
        if config[TIED]:
            log.warning("%s is False, since the output layer has values of its own.", TIED)
        return Model(with_tie(config, is_tied=False), dict(tensors))

    def _require_sizes(self, config: Config, converted: Tensors) -> None:
        differences = []
        for key, (name, dim) in self.sizes.items():
            section, setting = _section_and_name(config, key)
            size = converted[name].shape[dim]
            if section.get(setting) not in (None, size):
                differences.append(f"{key} is {section[setting]}, not {size}")
        if differences:
            raise Mismatch(f"--like describes another model than the source: its {format_list(differences)}.")

    def _setting(self, config: Config, key: str) -> Any:
        section, name = _section_and_name(config, key)
        value = section[name]
        return len(value) if isinstance(value, list) else value

    def _as_from_pretrained_loads(self, config: Config, tensors: Tensors) -> Model:
        """Return a file's tensors under the rules' names, and settle whether a stored head is tied."""
        config, stored = super()._as_from_pretrained_loads(config, tensors)
        loaded = {self._name_in_rules(name): tensor for name, tensor in stored.items()}
        if self.stacked_experts and self.stacked_experts.is_ambiguous(config):
            loaded = self.stacked_experts.with_inputs_first(loaded, config)
        if self.stacked_experts and any(EXPERT_PIECE in rule.hf for rule in self.rules):
            loaded = self.stacked_experts.unstacked(loaded, config)
        (embedding,) = dict(mapping.names for mapping in self.mappings(config))[self.embedding]
        if not config[TIED] or HF_HEAD not in loaded or embedding not in loaded:
            return Model(config, loaded)
        if not reader.equal(HF_HEAD, loaded[HF_HEAD], loaded[embedding]):
            return Model(with_tie(config, is_tied=False), loaded)
        del loaded[HF_HEAD]
        return Model(config, loaded)

    def _name_in_rules(self, name: str) -> str:
        for start, in_rules in self.renamed.items():
            if name.startswith(start):
                return in_rules + name.removeprefix(start)
        return name


def _section_and_name(config: Config, key: str) -> tuple[Config, str]:
    section, name = key.split(".")
    return text_of(config) if section == TEXT else config[section], name


def text_of(config: Config) -> Config:
    """Return the language model's settings. Older configs have them at the top."""
    text: Config = config.get(TEXT) or config
    return text


def with_text(config: Config, changes: Config) -> dict[str, Any]:
    """Return a config with these settings of the language model changed, wherever it has them."""
    if not config.get(TEXT):
        return {**config, **changes}
    repeated = {key: value for key, value in changes.items() if key in config}
    return {**config, **repeated, TEXT: {**config[TEXT], **changes}}


def with_setting(config: Config, key: str, value: object) -> dict[str, Any]:
    """Return a complete config with one setting changed, such as `text_config.rope_scaling.mrope_section`."""
    section, name, *inner = key.split(".")
    if section != TEXT:
        return {**config, section: {**config[section], name: value}}
    text = text_of(config)
    changes = {name: {**(text.get(name) or {}), inner[0]: value} if inner else value}
    if name.startswith("rope_") and text.get("rope_parameters"):  # transformers 5 has all of them there again
        changes["rope_parameters"] = {**text["rope_parameters"], inner[0] if inner else name: value}
    return with_text(config, changes)


def with_tie(config: Config, *, is_tied: bool) -> dict[str, Any]:
    """Return a config that says in both places whether the head is tied, as versions of transformers differ."""
    return {**with_text(config, {TIED: is_tied}), TIED: is_tied}


def filler(text_defaults: Config, vision_defaults: Config) -> Callable[[Config], Config]:
    """Return the `fill_in` of a family with these defaults in transformers."""

    def fill_in(stored: Config) -> Config:
        text = {**text_defaults, **text_of(stored)}
        filled = {key: text[key] for key in text_defaults}
        filled.update(_rope_in_old_spelling(text))
        if "num_local_experts" in text:  # as transformers 5 writes it
            filled["num_experts"] = text["num_local_experts"]
        config = with_text({**stored, VISION: {**vision_defaults, **(stored.get(VISION) or {})}}, filled)
        return with_tie(config, is_tied=bool(stored.get(TIED) or text.get(TIED)))

    return fill_in


def _rope_in_old_spelling(text: Config) -> Config:
    """Return the config with the rotary settings under their old keys.

    transformers 4.57 reads the sections of the rotary embedding only from `rope_scaling`.
    """
    if text.get("rope_scaling") or not text.get("rope_parameters"):
        return {}
    scaling = dict(text["rope_parameters"])
    return {"rope_theta": scaling.pop("rope_theta", text["rope_theta"]), "rope_scaling": scaling}


def is_untied(config: Config, indices: Indices) -> bool:
    """Return whether the model has an output layer of its own. This is that layer's condition."""
    return not config[TIED]


def text_heads(config: Config) -> AttentionHeads:
    """Return the heads of the language model."""
    text = text_of(config)
    queries = text["num_attention_heads"]
    size = text.get("head_dim") or text["hidden_size"] // queries
    return AttentionHeads(queries, text.get("num_key_value_heads") or queries, size)


def vision_heads(config: Config) -> AttentionHeads:
    """Return the heads of the vision tower."""
    heads = config[VISION]["num_heads"]
    return AttentionHeads(heads, heads, config[VISION]["hidden_size"] // heads)


def count_heads(tensors: Tensors, config: Config) -> dict[str, int]:
    """Count the heads of a family on Megatron's layers. Only a config tells them."""
    if not config:
        return {}
    text = text_heads(config)
    return {
        "attention heads": text.queries,
        "query groups": text.groups,
        "heads of the vision tower": vision_heads(config).queries,
    }
