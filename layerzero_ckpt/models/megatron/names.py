"""The names of Megatron's tensors, and how they differ between its local layers and Transformer Engine's."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from layerzero_ckpt.models.megatron.experts import convert_expert_name

# The values of --transformer-impl.
LOCAL = "local"
TE = "transformer_engine"

EMBEDDING = "embedding.word_embeddings.weight"
POSITION_EMBEDDING = "embedding.position_embeddings.weight"
OUTPUT = "output_layer.weight"
OUTPUT_BIAS = "output_layer.bias"
ATTENTION_SINK = "self_attention.attn_sink"  # in a layer of DeepSeek-V4: a logit for each head
HASH_TABLE = "mlp.router.tid2eid"  # in a layer of DeepSeek-V4: for each token, its experts
_FINAL_NORM = "decoder.final_layernorm."
_FINAL_NORMS = (f"{_FINAL_NORM}weight", "final_layernorm.weight")  # MindSpeed-LLM has the second under MTP

# Transformer Engine fuses a norm into the linear layer that follows it.
_FUSED_SUFFIX = "layer_norm_"
_FUSED_NORM_OF = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
}
_LOCAL_NORM_OF = {fused: local for local, fused in _FUSED_NORM_OF.items()}
_OTHER_SPELLING = {**_FUSED_NORM_OF, **_LOCAL_NORM_OF}
_ANY_NORM = "|".join(map(re.escape, _OTHER_SPELLING))
_NORM = re.compile(rf"(|.*\.)({_ANY_NORM})(weight|bias)")
_ATTENTION_WEIGHTS = (
    "linear_qkv.weight",
    "linear_kv_up_proj.weight",
    "linear_o_up_proj.weight",
    "self_attention.in_proj_qkvz.weight",
)
# The modules whose linear layers are Megatron's own. A numbered one is an expert.
_LINEAR_PARENTS = ("attention", "mlp", "experts", *"0123456789")


def convert_name(name: str, impl: str, model_names: Collection[str] | None = None) -> str:
    """Spell the name of a norm's tensor for one implementation. Any other name stays as it is.

    Args:
        name: A tensor's name, in either spelling.
        impl: `LOCAL` or `TE`.
        model_names: All names of the model. With them, a norm is fused only if the layer to fuse it into exists: MoE
            layers keep pre_mlp_layernorm, and latent attention keeps input_layernorm.

    Returns:
        The name under `impl`.
    """
    match = _NORM.fullmatch(name)
    if match is None:
        return name
    layer, norm, leaf = match.groups()
    if impl == LOCAL:
        return layer + _LOCAL_NORM_OF.get(norm, norm) + leaf
    if norm not in _FUSED_NORM_OF:
        return name
    fused = layer + _FUSED_NORM_OF[norm]
    if model_names is None:
        has_linear_layer = "_up_proj" not in fused
    else:
        has_linear_layer = fused.removesuffix(_FUSED_SUFFIX) + "weight" in model_names
    return fused + leaf if has_linear_layer else name


def plain_name(name: str) -> str:
    """Spell a name as the families' rules do, which follow Megatron's local layers and sequential experts."""
    return convert_expert_name(convert_name(name, LOCAL), grouped=False)


def spellings(name: str) -> list[str]:
    """List a tensor's other possible names: those of the other implementation, or of the other form of experts."""
    match = _NORM.fullmatch(name)
    if match:
        layer, norm, leaf = match.groups()
        return [layer + _OTHER_SPELLING[norm] + leaf]
    if name in _FINAL_NORMS:
        return [other for other in _FINAL_NORMS if other != name]
    candidates = (convert_expert_name(name, grouped=True), convert_expert_name(name, grouped=False))
    return [candidate for candidate in candidates if candidate != name]


def impl_of(names: Iterable[str]) -> str | None:
    """Return the implementation that a model's names are spelt for, or None if it has none of Megatron's layers."""
    names = list(names)
    if any(f".{_FUSED_SUFFIX}weight" in name for name in names):
        return TE
    if any(name.endswith(_ATTENTION_WEIGHTS) for name in names):
        return LOCAL
    return None


def has_latent_attention(names: Iterable[str]) -> bool:
    """Return whether a model with these tensors has multi-head latent attention."""
    return any("linear_kv_up_proj" in name for name in names)


def ends_language_model(names: Iterable[str]) -> bool:
    """Return whether a chunk with these tensors has a language model's last modules.

    A vision encoder may end on any stage.
    """
    return any(name.endswith(OUTPUT) or name.startswith(_FINAL_NORM) for name in names)


def has_weight_decay(name: str, shape: Sequence[int]) -> bool:
    """Return whether Megatron puts a parameter into a group with weight decay: all but biases and vectors."""
    return not name.endswith(".bias") and len(shape) != 1


def modules_with_extra_state(names: Iterable[str], impl: str) -> list[str]:
    """Return the modules, of a model with these tensors, for which a strict load asks for an `_extra_state` entry."""
    modules = []
    for module in dict.fromkeys(name.rpartition(".")[0] for name in names):
        parent, _, attribute = module.rpartition(".")
        if attribute == "eh_proj" or (attribute.startswith("linear_") and parent.endswith(_LINEAR_PARENTS)):
            modules.append(module)
        if impl == TE and attribute.endswith("layernorm"):
            modules.append(module)
        if impl == TE and attribute == "linear_proj":
            modules.append(f"{parent}.core_attention")
    return modules


def is_word_embedding(name: str) -> bool:
    """Return whether a tensor is the weight of Megatron's parallel embedding.

    It may be in `EMBEDDING`'s place or in a model's own module.
    """
    return name.endswith(EMBEDDING.removeprefix("embedding."))
