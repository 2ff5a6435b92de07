"""The tensors with a row for each token, and how to tell their tokens from Megatron's padding."""

from __future__ import annotations

import argparse
import math

from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.megatron.arguments import Arguments, is_multimodal
from layerzero_ckpt.models.megatron.names import EMBEDDING, HASH_TABLE, OUTPUT, OUTPUT_BIAS

RECORDED_SIZE = "layerzero_vocab_size"  # our saves add the tokenizer's size to the arguments

_OWN_NAMES = tuple(f".{name}" for name in (EMBEDDING, OUTPUT, OUTPUT_BIAS, HASH_TABLE))
_SIMILAR_NAMES = (EMBEDDING.removeprefix("embedding."), OUTPUT, OUTPUT_BIAS, HASH_TABLE)


def is_vocabulary(name: str) -> bool:
    """Tell whether a tensor's rows are Megatron's padded vocabulary, as in its own embedding and output layer."""
    return f".{name}".endswith(_OWN_NAMES)


def may_be_padded(name: str) -> bool:
    """Return whether a live tensor's rows may be a padded vocabulary.

    This is wider than `is_vocabulary`, which also decides how a stored tensor is cut: a model may keep Megatron's
    parallel embedding in a module of its own.
    """
    return name.endswith(_SIMILAR_NAMES)


def real_vocabulary(args: argparse.Namespace | None) -> int | None:
    """Return the tokenizer's size, or None if the arguments do not tell it."""
    values = vars(args) if args else {}
    recorded = values.get(RECORDED_SIZE)
    if type(recorded) is int:
        return recorded
    size = values.get("vocab_size")
    tokenizer = values.get("tokenizer_type")
    # Other tokenizers take their size from their own files, and ignore --vocab-size.
    if type(size) is not int or tokenizer not in (None, "NullTokenizer"):
        return None
    padded = values.get("padded_vocab_size")
    if tokenizer and _null_tokenizer_adds_one(values) and size != padded:
        size += 1
    if type(padded) is int and size > padded:
        return None
    return size


def tokenizer_size(args: Arguments, rows: int, given: int | None, like: int | None) -> int | None:
    """Tell how many of an embedding's rows are tokens.

    Args:
        args: The source's own arguments.
        rows: The rows that the embedding has.
        given: The value of --vocab-size.
        like: The size in the folder of --like.

    Returns:
        The number of tokens, or None if nothing tells.

    Raises:
        UsageError: `given` is more than `rows`.
    """
    if given:
        if given > rows:
            raise UsageError(f"--vocab-size {given} is more than the {rows} rows that the embedding has.")
        return given
    recorded = None if is_multimodal(args) else real_vocabulary(argparse.Namespace(**args))
    if recorded and recorded <= rows:
        return recorded
    if like and like < rows and not args:  # only Megatron pads
        return rows
    # Further rows may be padding, or tokens that the run has added to those of --like.
    return like if like == rows else None


def padded_size(args: Arguments, rows: int, tokens: int | None, tp: int) -> int:
    """Work out the rows that Megatron gives the embedding at another size of tensor parallelism.

    Args:
        args: The arguments of the save. May be empty.
        rows: The rows that the saved embedding has.
        tokens: The tokenizer's size, if it is known. Otherwise all rows are kept.
        tp: The new size of tensor parallelism.

    Returns:
        The number of rows.
    """
    saved_unit = _padding_unit(args, _saved_tp(args))
    is_padded_by_hand = tokens is not None and rows > _round_up(tokens, saved_unit)  # as with --padded-vocab-size
    is_unpadded = args.get("pad_vocab_size") is False or is_multimodal(args)
    if is_padded_by_hand or is_unpadded:
        return _round_up(rows, tp)
    unit = _padding_unit(args, tp)
    padded = _round_up(tokens or rows, unit)
    fewest_possible_tokens = rows - saved_unit + 1
    if tokens is None and args and _round_up(fewest_possible_tokens, unit) != padded:
        log.warning(
            "The source does not record its tokenizer's size, so the vocabulary has %d rows, and Megatron may "
            "expect fewer. Pass --vocab-size to get its number.",
            padded,
        )
    return padded


def _saved_tp(args: Arguments) -> int:
    return args.get("tensor_model_parallel_size") or 1


def _padding_unit(args: Arguments, tp: int) -> int:
    rows_per_rank: int = args.get("make_vocab_size_divisible_by") or 1
    return rows_per_rank * tp


def _round_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit


def _null_tokenizer_adds_one(args: Arguments) -> bool:
    """Return whether NullTokenizer adds a token to the vocabulary.

    Older releases append an end-of-document token. The flag that places it came with the change.
    """
    return "null_tokenizer_eod_id" not in args
