"""The spellings that Megatron has for one tensor, and what its arguments say about the vocabulary."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection, Iterable

LOCAL, TE = "local", "transformer_engine"

# Transformer Engine fuses a norm into the linear layer that follows it.
_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
}
_LOCAL_OF = {fused: own for own, fused in _NORMS.items()}
_NORM = re.compile(rf"(|.*\.)({'|'.join(map(re.escape, [*_NORMS, *_LOCAL_OF]))})(weight|bias)")
_SEQUENTIAL = re.compile(r"(.*\bexperts\.)local_experts\.([0-9]+)\.(linear_fc[12]\.(?:weight|bias))")
_GROUPED = re.compile(r"(.*\bexperts\.)(linear_fc[12]\.(?:weight|bias))([0-9]+)")


def respell(name: str, impl: str, names: Collection[str] | None = None) -> str:
    """A norm's name under this implementation.

    `names` are all the model's. With them, a norm is fused only if the layer to fuse it into exists: MoE layers keep
    pre_mlp_layernorm, and latent attention keeps input_layernorm.
    """
    if not (found := _NORM.fullmatch(name)):
        return name
    layer, norm, kind = found.groups()
    if impl == LOCAL:
        return layer + _LOCAL_OF.get(norm, norm) + kind
    if norm not in _NORMS:
        return name
    fused = layer + _NORMS[norm]
    fuses = "_up_proj" not in fused if names is None else fused.removesuffix("layer_norm_") + "weight" in names
    return fused + kind if fuses else name


def respell_expert(name: str, *, grouped: bool) -> str:
    if grouped:
        return _SEQUENTIAL.sub(r"\1\3\2", name) if _SEQUENTIAL.fullmatch(name) else name
    return _GROUPED.sub(r"\1local_experts.\3.\2", name) if _GROUPED.fullmatch(name) else name


def spellings(name: str) -> list[str]:
    """Every other name that this tensor may be stored under."""
    if found := _NORM.fullmatch(name):
        return [found[1] + {**_NORMS, **_LOCAL_OF}[found[2]] + found[3]]
    return [other for grouped in (True, False) if (other := respell_expert(name, grouped=grouped)) != name]


def impl_of(names: Iterable[str]) -> str | None:
    """The implementation that these names are spelt for, if they are Megatron's."""
    names = list(names)
    if any(".layer_norm_weight" in name for name in names):
        return TE
    return LOCAL if any(name.endswith("linear_qkv.weight") for name in names) else None


def is_vocabulary(name: str) -> bool:
    """Whether the rows of this tensor are the padded vocabulary."""
    return bool(re.search(r"(^|\.)(embedding\.word_embeddings\.weight|output_layer\.(weight|bias))$", name))


def real_vocabulary(args: argparse.Namespace | None) -> int | None:
    """The tokenizer's size, if the arguments tell it."""
    values = vars(args) if args else {}
    if type(recorded := values.get("layerzero_vocab_size")) is int:
        return recorded
    if type(size := values.get("vocab_size")) is not int:
        return None
    padded = values.get("padded_vocab_size")
    if values.get("tokenizer_type") == "NullTokenizer":
        size += _null_tokenizer_adds_one(values) and size != padded
    elif values.get("tokenizer_type") is not None:
        return None  # other tokenizers take their size from their own files, and ignore --vocab-size
    return None if type(padded) is int and size > padded else size


def _null_tokenizer_adds_one(values: dict[str, object]) -> bool:
    """Older releases append an end-of-document token. The flag that places it came with the change."""
    return "null_tokenizer_eod_id" not in values
