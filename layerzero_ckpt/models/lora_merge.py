"""Adding LoRA's adapters to the weights that they adapt, in fp32 and a few rows at a time."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence

import torch

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.models import lora
from layerzero_ckpt.models.lora import Adapter, Strength
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.computed import Rows, computed
from layerzero_ckpt.tensors.lazy import LazyTensor, concatenate, stack, zeros

_TOKEN_ROWS = re.compile(r"(?P<module>.*)\.token_adapter\.trainable_tokens_delta(\.[^.]+)?")
_OF_LORA = r"(?:embedding_)?[AB]|magnitude_vector|diag|velora\w*|monteclora\w*"
_OWNER = re.compile(rf"\.(?:lora_(?:{_OF_LORA})|trainable_tokens_delta|modules_to_save)\.([^.]+)")
_NORM_ELEMENTS = 1 << 20  # summed at once for the lengths of DoRA's columns


def merge(
    tensors: Mapping[str, LazyTensor],
    alpha: float | Strength,
    dtype: torch.dtype | None,
    unadapted: Mapping[str, LazyTensor] | None = None,
) -> dict[str, LazyTensor]:
    """Add each adapter to its layer's weight. Nothing is read yet.

    Args:
        tensors: The adapters, and the base's weights under the same wrappers.
        alpha: The run's --lora-alpha, or all that says how the adapters act.
        dtype: What to round a sum to. By default its weight's dtype.
        unadapted: The base's weights, if those in `tensors` have other adapters merged into them.

    Returns:
        The tensors of the plain model.

    Raises:
        Mismatch: An adapter is of another kind, or has no weight that it fits.
    """
    strength = alpha if isinstance(alpha, Strength) else Strength(alpha)
    weights, adapters = lora.split({name: each for name, each in tensors.items() if not _TOKEN_ROWS.fullmatch(name)})
    _replace_token_rows(weights, tensors, strength, dtype)
    unmerged = []
    for stored in adapters:
        adapter = _as_two_matrices(stored, weights.get(f"{stored.module}.weight"), strength)
        name = _target(adapter, weights, strength)
        if name is None:
            unmerged.append(f"{adapter.module}.lora_A")
            continue
        weight = weights[name]
        scale = strength.scale_of(name.removesuffix(".weight"), _rank(adapter, weight))
        if _is_stack(adapter, weight):
            is_transposed = _is_transposed_stack(adapter, adapters, weights, strength)
            weights[name] = _merged_stack(name, weight, adapter, scale, dtype, is_transposed=is_transposed)
        else:
            is_transposed = is_stored_transposed(adapter, weight, strength)
            base = (unadapted or {}).get(name, weight)
            weights[name] = _merged(name, weight, adapter, scale, dtype, is_transposed=is_transposed, base=base)
        if adapter.bias is not None and f"{adapter.module}.bias" not in weights:
            unmerged.append(f"{adapter.module}.lora_B.bias")
        elif adapter.bias is not None:
            name = f"{adapter.module}.bias"
            weights[name] = _merged_bias(name, weights[name], adapter.bias, scale, dtype)
    lora.refuse(unmerged)
    return weights


def merge_several(
    tensors: Mapping[str, LazyTensor], active: Mapping[str, Strength], dtype: torch.dtype | None
) -> dict[str, LazyTensor]:
    """Do as `merge` for a model with several adapters. Those in `active` act in its order, and others are dropped."""
    weights = {}
    copies = {}
    by_adapter: dict[str, dict[str, LazyTensor]] = {name: {} for name in active}
    for name, tensor in tensors.items():
        owner = _OWNER.search(name)
        if owner is None:
            weights[lora.without_peft(name).replace(lora.FROZEN_COPY, ".")] = tensor
        elif owner[1] in active and lora.TRAINED_COPY in name:
            if lora.without_peft(name) in copies:
                raise Mismatch(f"Two active adapters have each trained {lora.without_peft(name)} whole.")
            copies[lora.without_peft(name)] = tensor
        elif owner[1] in active:
            by_adapter[owner[1]][name] = tensor
    weights |= copies
    merged = weights
    for name, strength in active.items():
        merged = merge(merged | by_adapter[name], strength, torch.float32, unadapted=weights)
    return {
        name: each if each is weights[name] else each.cast(dtype or weights[name].dtype)
        for name, each in merged.items()
    }


def _replace_token_rows(
    weights: dict[str, LazyTensor], tensors: Mapping[str, LazyTensor], strength: Strength, dtype: torch.dtype | None
) -> None:
    """Put the rows that were trained whole into their embedding, and into a head that is tied to it."""
    replaced: dict[LazyTensor, LazyTensor] = {}
    unplaced = {}
    for match in filter(None, map(_TOKEN_ROWS.fullmatch, tensors)):
        name = f"{match['module']}.weight"
        weight = weights.get(name)
        trained = tensors[match[0]]
        tokens = _tokens_of(match["module"], strength)
        if (
            weight is None
            or trained.shape != (len(tokens), *weight.shape[1:])
            or max(tokens, default=0) >= weight.shape[0]
        ):
            unplaced[match[0]] = weight
        elif weight not in replaced:
            rows = functools.partial(_rows_with_tokens, name, weight, trained, tokens)
            replaced[weight] = computed(name, dtype or weight.dtype, weight.shape, rows)
    lora.refuse([name for name, weight in unplaced.items() if weight not in replaced])
    weights.update({name: replaced[weight] for name, weight in weights.items() if weight in replaced})


def _tokens_of(module: str, strength: Strength) -> Sequence[int]:
    if not isinstance(strength.tokens, Mapping):
        return strength.tokens
    return next((tokens for ending, tokens in strength.tokens.items() if module.endswith(ending)), ())


def _rows_with_tokens(
    name: str, weight: LazyTensor, trained: LazyTensor, tokens: Sequence[int], first: int, count: int
) -> torch.Tensor:
    rows = reader.read(name, weight.narrow(0, first, count)).float()
    for number, token in enumerate(tokens):
        if first <= token < first + count:
            rows[token - first] = reader.read(name, trained.select(number))
    return rows


def _as_two_matrices(adapter: Adapter, weight: LazyTensor | None, strength: Strength) -> Adapter:
    """Give an adapter of KaSA or BD-LoRA the matrices of a plain LoRA that computes the same."""
    a, b, diagonal = adapter.a, adapter.b, adapter.diagonal
    if diagonal is not None:

        def rows(first: int, count: int) -> torch.Tensor:
            factors = reader.read(adapter.module, diagonal).float()
            return reader.read(adapter.module, b.narrow(0, first, count)).float() * factors

        return adapter._replace(b=computed(adapter.module, torch.float32, b.shape, rows), diagonal=None)
    if strength.blocks == 1 or weight is None or len(a.shape) != 2:
        return adapter
    if b.shape[1] * strength.blocks == a.shape[0]:
        return adapter._replace(b=_block_diagonal(b, strength.blocks))
    if b.shape[0] * a.shape[1] * strength.blocks == weight.numel:
        return adapter._replace(a=_block_diagonal(a, strength.blocks))
    return adapter


def _block_diagonal(stacked: LazyTensor, blocks: int) -> LazyTensor:
    height = stacked.shape[0] // blocks
    empty = zeros(stacked.dtype, (height, stacked.shape[1]))
    bands = []
    for number in range(blocks):
        band = [empty] * blocks
        band[number] = stacked.narrow(0, number * height, height)
        bands.append(concatenate(band, dim=1))
    return concatenate(bands)


def _target(adapter: Adapter, weights: Mapping[str, LazyTensor], strength: Strength) -> str | None:
    """Find the weight that an adapter acts on. peft's names do not tell which of a module's parameters that is."""
    recorded = strength.layers.get(adapter.key, {}).get("parameter")
    names = [f"{adapter.module}.{parameter}" for parameter in ([recorded] if recorded else strength.parameters)]
    if not recorded:
        names.append(f"{adapter.module}.weight")
    fitting = [name for name in dict.fromkeys(names) if name in weights and _fits(adapter, weights[name])]
    if len(fitting) > 1:
        raise _undecided(adapter, f"it fits both {fitting[0]} and {fitting[1]}")
    return fitting[0] if fitting else None


def _sizes(adapter: Adapter) -> tuple[int, int]:
    """Return the numbers of an adapter's outputs and inputs. A convolution's inputs include its kernel."""
    return adapter.b.shape[0], math.prod(adapter.a.shape[1:])


def _is_stack(adapter: Adapter, weight: LazyTensor) -> bool:
    return len(weight.shape) == 3 and len(adapter.a.shape) == 2


def _rank(adapter: Adapter, weight: LazyTensor) -> int:
    return adapter.a.shape[0] // (weight.shape[0] if _is_stack(adapter, weight) else 1)


def _fits(adapter: Adapter, weight: LazyTensor) -> bool:
    a, b = adapter.a.shape, adapter.b.shape
    if len(a) < 2 or len(a) != len(b) or math.prod(b[1:]) != a[0]:
        return False
    if len(a) > 2:
        return weight.shape == (b[0], *a[1:])
    if _is_stack(adapter, weight):
        return a[0] % weight.shape[0] == 0 and sorted(weight.shape[1:]) == sorted(_sizes(adapter))
    return sorted(weight.shape) == sorted(_sizes(adapter))


def is_stored_transposed(adapter: Adapter, weight: LazyTensor, strength: Strength) -> bool:
    """Tell whether a weight is stored as [inputs, outputs]."""
    outputs, inputs = _sizes(adapter)
    if adapter.is_of_embedding or len(weight.shape) > 2:
        return adapter.is_of_embedding
    if outputs != inputs:
        return weight.shape == (inputs, outputs)
    stated = strength.layers.get(adapter.key, {}).get("transposed", strength.is_transposed)
    if stated is None:
        raise _undecided(adapter, "its weight is square, and the model stores matrices both ways round")
    return bool(stated)


def _is_transposed_stack(
    adapter: Adapter, adapters: list[Adapter], weights: Mapping[str, LazyTensor], strength: Strength
) -> bool:
    """Tell the same of each expert's matrix. All stacks of one module are stored the same way round."""
    if adapter.key in strength.layers:
        return bool(strength.layers[adapter.key]["transposed"])
    for other in (adapter, *adapters):
        outputs, inputs = _sizes(other)
        name = _target(other, weights, strength) if other.module == adapter.module and outputs != inputs else None
        if name and _is_stack(other, weights[name]):
            return weights[name].shape[1:] == (inputs, outputs)
    raise _undecided(adapter, "its experts' matrices are square, and may be stored either way round")


def _undecided(adapter: Adapter, reason: str) -> Mismatch:
    return Mismatch(
        f"The source does not tell how the adapter of {adapter.module} acts: {reason}.",
        remedy="Load it with peft and save it with a Checkpointer, which records that; or use merge_and_unload.",
    )


def _merged_stack(
    name: str, weight: LazyTensor, adapter: Adapter, scale: float, dtype: torch.dtype | None, *, is_transposed: bool
) -> LazyTensor:
    """Merge an adapter into a stack of experts.

    The rows of `a` are grouped by expert. The columns of `b` go round the experts.
    """
    experts = weight.shape[0]
    rank = _rank(adapter, weight)
    merged = []
    for number in range(experts):
        b = adapter.b.reshaped((adapter.b.shape[0], rank, experts)).select(number, dim=2)
        own = adapter._replace(a=adapter.a.narrow(0, number * rank, rank), b=b)
        matrix = weight.select(number)
        merged.append(_merged(f"{name}[{number}]", matrix, own, scale, dtype, is_transposed=is_transposed, base=matrix))
    return stack(merged)


def _merged(
    name: str,
    weight: LazyTensor,
    adapter: Adapter,
    scale: float,
    dtype: torch.dtype | None,
    *,
    is_transposed: bool,
    base: LazyTensor,
) -> LazyTensor:
    """Add an adapter to a weight. DoRA takes its norms on `base`, which is the weight without any other adapter."""
    outputs, inputs = _sizes(adapter)
    rank = adapter.a.shape[0]
    a = adapter.a.reshaped((rank, inputs)) if len(adapter.a.shape) > 2 else adapter.a
    b = adapter.b.reshaped((outputs, rank)) if len(adapter.b.shape) > 2 else adapter.b
    matrix = weight.reshaped((outputs, inputs)) if len(weight.shape) > 2 else weight
    left, right = (a.transposed(), b.transposed()) if is_transposed else (b, a)
    rows: Rows = functools.partial(_summed_rows, name, matrix, left, right, scale)
    if adapter.magnitudes is not None:
        magnitudes = adapter.magnitudes.reshaped((outputs,))
        alone = rows
        if base is not weight:
            alone = functools.partial(_summed_rows, name, base.reshaped(matrix.shape), left, right, scale)
        if is_transposed:
            factors = functools.cache(functools.partial(_column_factors, name, alone, matrix.shape[0], magnitudes))
            rows = functools.partial(_rescaled_columns, rows, factors)
        else:
            rows = functools.partial(_rescaled_rows, name, rows, alone, magnitudes)
    return computed(name, dtype or weight.dtype, matrix.shape, rows).reshaped(weight.shape)


def _merged_bias(name: str, bias: LazyTensor, added: LazyTensor, scale: float, dtype: torch.dtype | None) -> LazyTensor:
    def rows(first: int, count: int) -> torch.Tensor:
        return (reader.read(name, bias).float() + scale * reader.read(name, added).float())[None]

    return computed(name, dtype or bias.dtype, (1, bias.numel), rows).reshaped(bias.shape)


def _summed_rows(
    name: str, weight: LazyTensor, left: LazyTensor, right: LazyTensor, scale: float, first: int, count: int
) -> torch.Tensor:
    rows, left_rows = (reader.read(name, each.narrow(0, first, count)).float() for each in (weight, left))
    return rows.addmm_(left_rows, _whole(name, right), alpha=scale)


def _rescaled_rows(
    name: str, summed: Rows, alone: Rows, magnitudes: LazyTensor, first: int, count: int
) -> torch.Tensor:
    """Rescale a merged weight's rows for DoRA. DoRA gives the weights of each output a length that it has learnt."""
    rows = summed(first, count)
    lengths = reader.read(name, magnitudes.narrow(0, first, count)).float()
    measured = rows if alone is summed else alone(first, count)
    return rows.mul_((lengths / measured.norm(dim=1))[:, None])


def _rescaled_columns(summed: Rows, factors: Callable[[], torch.Tensor], first: int, count: int) -> torch.Tensor:
    return summed(first, count).mul_(factors())


def _column_factors(name: str, summed: Rows, row_count: int, magnitudes: LazyTensor) -> torch.Tensor:
    lengths = reader.read(name, magnitudes).double()
    squares = torch.zeros_like(lengths)
    step = max(1, _NORM_ELEMENTS // len(lengths))
    for first in range(0, row_count, step):
        squares += summed(first, min(step, row_count - first)).square_().sum(dim=0)
    return (lengths / squares.sqrt()).float()


@functools.lru_cache(maxsize=1)
def _whole(name: str, matrix: LazyTensor) -> torch.Tensor:
    """Read a whole adapter matrix in fp32. Each few rows of a weight need all of it."""
    return reader.read(name, matrix).float()
