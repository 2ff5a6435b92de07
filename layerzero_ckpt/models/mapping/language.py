"""The families of transformers' language models: config.json from Megatron's arguments and tensors, and back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models.mapping import attention, fused_experts, mtp
from layerzero_ckpt.models.mapping.family import Family, MegatronArguments, Model, Tensors
from layerzero_ckpt.models.mapping.operations import AttentionHeads, Config
from layerzero_ckpt.models.mapping.rules import MTP, Rule, unless_set
from layerzero_ckpt.models.mapping.run import Run
from layerzero_ckpt.models.megatron import known_arguments
from layerzero_ckpt.models.megatron.arguments import Arguments
from layerzero_ckpt.models.megatron.names import EMBEDDING, LOCAL, OUTPUT, POSITION_EMBEDDING
from layerzero_ckpt.models.megatron.stages import DECODER, count_layers
from layerzero_ckpt.models.megatron.ties import UNTIE
from layerzero_ckpt.models.megatron.vocabulary import RECORDED_SIZE
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor

TIED = "tie_word_embeddings"
# Megatron's side of the rules.
LAYER = DECODER + "{layer}."
ATTENTION = LAYER + "self_attention."
MLP = LAYER + "mlp."
FIRST_ATTENTION = ATTENTION.format(layer=0)
OUTPUT_LAYER_RULE = Rule("output_layer", "lm_head", when=unless_set(TIED))

_FIRST_MLP = MLP.format(layer=0)
_PROJECTION = ATTENTION + "linear_proj.weight"
_DENSE_FC2 = MLP + "linear_fc2.weight"
_HEAD = "lm_head.weight"
_GELU_GATES = ("geglu", "gelu_tanh")


class RunSettings(NamedTuple):
    """The settings of config.json that a run determines.

    Attributes:
        shape: Those that the tensors' names and shapes depend on.
        behaviour: Those that only the computation depends on.
    """

    shape: dict[str, Any]
    behaviour: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class LanguageFamily(Family):
    """A family of models that Megatron trains as its GPTModel.

    Attributes:
        base_model_prefix: The prefix that the names lack in files of the model without a head.
        heads_of: Gives the attention heads of a complete config.
        spec: The model after which MindSpeed-LLM names its --spec, if that builds another layer than Megatron's.
        as_ordinary: Gives the tensors from which its sizes are measured, under the names of Megatron's own layer.
        as_trained: Gives tensors with which the class computes what a run with these arguments did, where the two
            differ in a way that other weights make up for.
        further_arguments: Gives the arguments that neither the tables nor the rules tell, from a complete config.
        window_settings: Gives the settings for a run's sliding window, or for its lack of one.
        further_settings: Gives the other settings that leave no trace in the tensors, such as the activation.
        further_shape: Gives the settings that only this family's tensors tell, such as the number of experts.
        own_arguments: The switches of `known_arguments.NEUTRAL` that those functions turn into settings.
        behaviour_keys: All the settings that leave no trace in the tensors.
        mtp_has_copies: Whether its files repeat the embedding and the head in each layer of multi-token prediction.
        synonyms: For a setting, the values that all mean the same.
    """

    base_model_prefix: str
    heads_of: Callable[[Config], AttentionHeads]
    spec: str | None = None
    as_ordinary: Callable[[Tensors], Tensors] = dict
    as_trained: Callable[[Tensors, Arguments], dict[str, LazyTensor]] = lambda tensors, _: dict(tensors)
    further_arguments: Callable[[Config], MegatronArguments]
    window_settings: Callable[[Run], Config] = attention.without_window
    further_settings: Callable[[Run], Config]
    further_shape: Callable[[Run], Config] = lambda _: {}
    own_arguments: tuple[str, ...] = ()
    behaviour_keys: tuple[str, ...]
    mtp_has_copies: bool = False
    synonyms: Mapping[str, Collection[str]] = field(default_factory=dict)

    def to_arguments(self, config: Config) -> MegatronArguments:
        args = self._mapped_arguments(config)
        heads = self.heads_of(config)
        names = {mapping.names.megatron for mapping in self.mappings(config)}
        has_attention_bias = f"{FIRST_ATTENTION}linear_proj.bias" in names
        has_mlp_bias = f"{_FIRST_MLP}linear_fc2.bias" in names
        args |= {
            "num_query_groups": heads.groups,
            "group_query_attention": heads.groups != heads.queries,
            "kv_channels": heads.size,
            "add_bias_linear": has_attention_bias and has_mlp_bias,
            "add_qkv_bias": f"{FIRST_ATTENTION}linear_qkv.bias" in names,
            "qk_layernorm": f"{FIRST_ATTENTION}q_layernorm.weight" in names,
            "layernorm_epsilon": args["norm_epsilon"],
            UNTIE: not config.get(TIED),
            "transformer_impl": LOCAL,
            "vocab_size": config["vocab_size"],
            RECORDED_SIZE: config["vocab_size"],
            "padded_vocab_size": None,
            "make_vocab_size_divisible_by": 128,
            "tokenizer_type": None,
            "add_position_embedding": True,
            "seq_length": args["max_position_embeddings"],
            "rotary_percent": 1.0,
            "data_parallel_random_init": False,
            "attention_dropout": config.get("attention_dropout", 0.0),
            "hidden_dropout": 0.0,
        }
        if self.spec:
            args["spec"] = known_arguments.layer_spec(self.spec)
        further = self.further_arguments(config)
        inexpressible = further.inexpressible
        # Megatron has one switch for both.
        if has_attention_bias != has_mlp_bias and not further.values.get("add_dense_bias"):
            inexpressible = ("attention_bias", *inexpressible)
        return MegatronArguments(args | further.values, inexpressible)

    def require_expressible(self, args: Arguments) -> None:
        """Raise `Mismatch` if the arguments switch on a feature, or choose a kind of layer, that the family lacks."""
        unmapped = [name for name in known_arguments.NEUTRAL if not self._has_argument(name)]
        if self.spec and known_arguments.has_spec(args, self.spec):
            unmapped.remove("spec")
        known_arguments.require_neutral(self.architecture, args, unmapped)

        differing = [name for name, value in self.fixed_arguments.items() if args.get(name, value) != value]
        gelu_gates = [name for name in _GELU_GATES if args.get(name)]
        is_gated_family = self.fixed_arguments.get("swiglu")
        if gelu_gates and is_gated_family and "swiglu" in differing:  # the gate has another activation
            differing.remove("swiglu")
        else:  # with --swiglu as well, the fused kernels decide which of them applies
            differing += gelu_gates
        if differing:
            raise known_arguments.inexpressible(self.architecture, args, *differing)

    def to_settings(self, tensors: Tensors, args: Arguments) -> RunSettings:
        """Work out the settings of a trained model.

        Args:
            tensors: Its tensors, as Megatron's local layers have them, without a tied copy of the embedding.
            args: The arguments that describe it.

        Returns:
            The settings, without the size of the vocabulary.

        Raises:
            Mismatch: The arguments contradict the tensors, or the family cannot express them.
            KeyError: A tensor or an argument that every model of the family has is missing.
        """
        tensors = self.as_ordinary(tensors)
        sizes = self._measure(tensors, args)
        run = Run(args, sizes["num_layers"], sizes["kv_channels"], self.architecture, tensors)
        further_shape = self.further_shape(run)
        shape = {}
        for key, argument in self.settings.items():
            if argument in sizes:
                shape[key] = sizes[argument]
            elif argument not in known_arguments.MAPPED and key not in further_shape:  # only this family has it
                shape[key] = args[argument]
        for rule in self.rules:
            if isinstance(rule.bias, str) and rule.megatron.startswith(DECODER):
                first_module = rule.megatron.format_map(dict.fromkeys(self.counts, 0))
                shape[rule.bias] = f"{first_module}.bias" in tensors

        shape.update(further_shape)
        behaviour = self._behaviour(run)
        behaviour[TIED] = OUTPUT not in tensors and not args.get(UNTIE)
        return RunSettings(shape, behaviour)

    def to_hf(self, config: Config, tensors: Tensors) -> dict[str, LazyTensor]:
        converted = super().to_hf(config, tensors)
        return mtp.with_copies(config, converted) if self.mtp_has_copies else converted

    @property
    def _learns_positions(self) -> bool:
        return self.fixed_arguments.get("position_embedding_type") == "learned_absolute"

    def _has_argument(self, name: str) -> bool:
        return name in self.fixed_arguments or name in self.settings.values() or name in self.own_arguments

    def _measure(self, tensors: Tensors, args: Arguments) -> dict[str, int]:
        """Return the model's sizes under the names of Megatron's arguments. The tensors tell all but the heads."""
        heads = args["num_attention_heads"]
        layers = count_layers(tensors)[DECODER]
        # A model may begin with layers of linear attention, which have other modules.
        first_full = next((number for number in range(layers) if _PROJECTION.format(layer=number) in tensors), 0)
        hidden_size, attention_size = tensors[_PROJECTION.format(layer=first_full)].shape
        sizes = {"num_layers": layers, "hidden_size": hidden_size}
        dense_layers = [number for number in range(sizes["num_layers"]) if _DENSE_FC2.format(layer=number) in tensors]
        if dense_layers:
            sizes["ffn_hidden_size"] = tensors[_DENSE_FC2.format(layer=dense_layers[0])].shape[1]
        sizes["num_attention_heads"] = heads
        sizes["num_query_groups"] = args["num_query_groups"] if args.get("group_query_attention") else heads
        sizes["kv_channels"] = attention_size // heads

        size_argument = "v_head_dim" if args.get("multi_latent_attention") else "kv_channels"
        stated_head_size = args.get(size_argument) or hidden_size // heads
        if args.get("hidden_size", hidden_size) != hidden_size or stated_head_size * heads != attention_size:
            raise Mismatch("The source's arguments describe another model than its tensors, so its heads are unknown.")
        if self._learns_positions:
            sizes["max_position_embeddings"] = tensors[POSITION_EMBEDDING].shape[0]
        return sizes

    def _behaviour(self, run: Run) -> dict[str, Any]:
        key_of = {argument: key for key, argument in self.settings.items()}
        attention.require_usual_scale(run, may_choose="query_pre_attn_scalar" in self.own_arguments)
        behaviour = dict(self.window_settings(run))
        epsilon = run.args.get("layernorm_epsilon") or run.args.get("norm_epsilon")
        if epsilon:
            behaviour[key_of["norm_epsilon"]] = epsilon
        behaviour.update(self.further_settings(run))
        if not self._learns_positions and run.args.get("max_position_embeddings"):
            behaviour.setdefault(key_of["max_position_embeddings"], run.args["max_position_embeddings"])
        return behaviour

    def _as_from_pretrained_loads(self, config: Config, tensors: Tensors) -> Model:
        """Return a file's tensors under the rules' names.

        Also add the prefix that a bare model's file lacks, and settle whether a stored head is tied.
        """
        config, loaded = super()._as_from_pretrained_loads(config, tensors)
        if MTP in self.counts:
            config, loaded = mtp.as_stored(config, loaded)
        prefix = self.base_model_prefix
        if not any(name.startswith(prefix) for name in loaded):
            loaded = {name if name == _HEAD else prefix + name: tensor for name, tensor in loaded.items()}
        if any(name.endswith(fused_experts.FUSED_INPUT) for name in loaded):
            loaded = fused_experts.unfused(loaded, self.mappings(config))
        if not config.get(TIED) or _HEAD not in loaded:
            return Model(config, loaded)
        # A file may hold tied weights under either name, or under both.
        embedding = loaded.setdefault(self._hf_embedding(config), loaded[_HEAD])
        if not reader.equal(_HEAD, loaded[_HEAD], embedding):
            return Model({**config, TIED: False}, loaded)
        del loaded[_HEAD]
        return Model(config, loaded)

    def _hf_embedding(self, config: Config) -> str:
        hf_names = dict(mapping.names for mapping in self.mappings(config))
        return hf_names[EMBEDDING][0]
