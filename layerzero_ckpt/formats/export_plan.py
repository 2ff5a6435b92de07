"""What all writers share: the options, the choice of tensors, and the plan that a writer returns."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from layerzero_ckpt.errors import Mismatch, Unsupported
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.expert_forms import with_packed_experts
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.models.megatron.arguments import PARALLEL_SIZES
from layerzero_ckpt.models.megatron.expert_layout import TP_EXTENDS_EP
from layerzero_ckpt.models.megatron.experts import count_experts
from layerzero_ckpt.models.megatron.pipeline import missing_layers
from layerzero_ckpt.models.quantisation import parameters_among
from layerzero_ckpt.serialization.pickler import TensorStream
from layerzero_ckpt.serialization.values import encode
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.batches import BatchReader
from layerzero_ckpt.tensors.lazy import LazyTensor

T = TypeVar("T")

# The values of --experts.
SEPARATE = "separate"
PACKED = "packed"
TP_EXTEND_EP = "tp-extend-ep"  # packed, with whole experts on each tensor-parallel rank

_CASTABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_ROUTER_BIASES = (".expert_bias", ".e_score_correction_bias")  # rounded, they would choose other experts
_RANGE_CHECK_SLAB = 1 << 20


@dataclass(frozen=True)
class Progress:
    """Follows what a conversion writes. It is called with the number of bytes just written."""

    advance: Callable[[int], None]
    allows_nan: bool

    def __call__(self, size: int) -> None:
        self.advance(size)

    def stream(self, name: str, tensor: LazyTensor, slabs: Callable[[], Iterable[torch.Tensor]]) -> TensorStream:
        """Return a tensor as a stream to write, which raises `Mismatch` at a NaN unless those are allowed."""

        def checked() -> Iterator[torch.Tensor]:
            for slab in slabs():
                if not self.allows_nan and slab.dtype in _CASTABLE and slab.numel() and slab.max().isnan():
                    raise Mismatch(
                        f"{name} holds NaN, as after a run has diverged. Nothing was written.",
                        remedy="Choose an earlier save with --iteration, or pass --allow-nan to write it as it is.",
                    )
                yield slab

        return TensorStream.of_slabs(tensor, checked, self.advance)


Writer = Callable[[Location, Progress], None]  # writes one file


@dataclass(frozen=True)
class ExportOptions:
    """The flags of `layerzero-ckpt convert` that shape the output, under their names. None means "as in the source"."""

    part: str | None = None
    prefix: str | None = None
    dtype: torch.dtype | None = None
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    release: bool = False
    transformer_impl: str | None = None
    like: Location | None = None
    max_shard_size: int | None = None
    vocab_size: int | None = None
    ignore_argument: tuple[str, ...] = ()
    experts: str | None = None  # one of the three below
    expert_tp: int | None = None
    keep_adapters: bool = False
    megatron_core: bool = False
    trainer: str | None = None


class Export(NamedTuple):
    """A conversion that has been checked, and of which nothing is written yet.

    Attributes:
        files: By path inside the destination; "" is the destination itself. The last marks the output as whole.
        tensors: The number of the model's tensors.
        nbytes: The size of all tensors that will be written.
        supersedes: A pattern for entries of an earlier output that must not stay beside this one.
    """

    files: dict[str, Writer]
    tensors: int
    nbytes: int
    supersedes: str = ""

    @property
    def is_file(self) -> bool:
        """Return whether the output is one file, and no folder."""
        return "" in self.files


def constant(data: bytes) -> Writer:
    """Return the writer of a file with this constant content."""

    def write(file: Location, _: Progress) -> None:
        with file.create(len(data)) as sink:
            sink.write(data)

    return write


def as_save_root(tag: tracker.Tag, files: Mapping[str, Writer], tensors: int, nbytes: int) -> Export:
    """Return the export of a save root: one iteration's folder with these files, and the tracker that names it."""
    root_files = {f"{tracker.folder_name(tag)}/{path}": writer for path, writer in files.items()}
    root_files[tracker.NAME] = constant(str(tag).encode())
    # Megatron 0.21 would believe an old file of this name over the tracker.
    return Export(root_files, tensors, nbytes, supersedes=re.escape("latest_train_state.pt"))


def streams(tensors: Mapping[str, LazyTensor], progress: Progress) -> dict[str, TensorStream]:
    """Return the tensors as streams of bytes to write. A tensor with two names is one stream."""
    first_names: dict[int, str] = {}
    for name, tensor in tensors.items():
        first_names.setdefault(id(tensor), name)
    distinct = {name: tensors[name] for name in first_names.values()}
    batches = BatchReader(distinct)
    by_name = {
        name: progress.stream(name, tensor, functools.partial(batches.slabs, name)) for name, tensor in distinct.items()
    }
    return {name: by_name[first_names[id(tensor)]] for name, tensor in tensors.items()}


def size_of(tensors: Mapping[str, LazyTensor]) -> int:
    """Return the size of the tensors in bytes."""
    return sum(tensor.nbytes for tensor in tensors.values())


def top_modules(names: Iterable[str]) -> list[str]:
    """Return the first pieces of these names, each once."""
    return list(dict.fromkeys(name.partition(".")[0] for name in names))


def unprefixed(prefix: str | None, named: Mapping[str, T]) -> dict[str, T]:
    """Return the entries without the module `prefix` in their names.

    Raises `Mismatch` if two would then have one name.
    """
    if not prefix:
        return dict(named)
    head = f"{prefix}."
    clashes = [name for name in named if name.startswith(head) and name.removeprefix(head) in named]
    if clashes:
        raise Mismatch(f"Without the prefix {prefix!r}, {format_list(clashes)} would take the names of other tensors.")
    return {name.removeprefix(head): value for name, value in named.items()}


def select(checkpoint: Checkpoint, options: ExportOptions, *, inside_only: bool = False) -> dict[str, LazyTensor]:
    """Choose the tensors that --part, --prefix and --dtype ask for.

    Args:
        checkpoint: The source.
        options: The conversion's options.
        inside_only: Leave out the tensors outside the prefix. Otherwise they keep their names.

    Returns:
        The state dict to write.

    Raises:
        Mismatch: No tensor is chosen, two would have one name, or a value does not fit the dtype.
    """
    chosen = checkpoint.state_dict(options.part or MODEL)
    if not chosen:
        raise Mismatch(f"{checkpoint.location} has no tensors.")
    outside = [name for name in chosen if not _is_under(options.prefix, name)]
    if len(outside) == len(chosen):
        raise Mismatch(
            f"{checkpoint.location} has no tensor under the prefix {options.prefix!r}. "
            f"Its names start with {format_list(top_modules(outside))}."
        )
    if outside and inside_only:
        log.warning("These tensors are outside --prefix %s, and are left out: %s", options.prefix, format_list(outside))
        for name in outside:
            del chosen[name]
    return cast(unprefixed(options.prefix, chosen), options.dtype)


def expert_form(checkpoint: Checkpoint, options: ExportOptions) -> str:
    """Return the value of --experts, or else the source's form.

    Raises `Mismatch` if there are no experts to give one.
    """
    if options.experts and not count_experts(checkpoint.tensors[MODEL]):
        raise Mismatch(f"{checkpoint.location} has no experts that can be told apart: leave out --experts.")
    if options.experts:
        return options.experts
    if not checkpoint.was_packed:
        return SEPARATE
    return TP_EXTEND_EP if getattr(checkpoint.args, TP_EXTENDS_EP, False) else PACKED


def with_chosen_experts(checkpoint: Checkpoint, options: ExportOptions) -> Checkpoint:
    """Return the checkpoint with its experts in the form of `expert_form`, for an output without ranks."""
    return checkpoint if expert_form(checkpoint, options) == SEPARATE else with_packed_experts(checkpoint)


def cast(tensors: Mapping[str, LazyTensor], dtype: torch.dtype | None) -> dict[str, LazyTensor]:
    """Cast the weights, but for integers, 8-bit floats and their scales. Raises `Mismatch` on an overflow."""
    scales = parameters_among(tensors)
    by_identity: dict[int, LazyTensor] = {}
    for name, tensor in tensors.items():
        is_spared = name in scales or name.endswith(_ROUTER_BIASES)
        if dtype and tensor.dtype in _CASTABLE and not is_spared and id(tensor) not in by_identity:
            _check_range(name, tensor, dtype)
            by_identity[id(tensor)] = tensor.cast(dtype)
    return {name: by_identity.get(id(tensor), tensor) for name, tensor in tensors.items()}


def require_megatron_names(checkpoint: Checkpoint) -> None:
    """Raise `Unsupported` for a Hugging Face source that no family's rules fit."""
    reason = checkpoint.metadata.unmapped_reason
    if reason:
        raise Unsupported(f"{checkpoint.location} cannot be given Megatron's names: {reason}")


def lacking_layers(checkpoint: Checkpoint) -> str | None:
    """Return the layers that the checkpoint's arguments promise, and that it neither holds nor has left to a base."""
    if checkpoint.args is None:
        return None
    return missing_layers([*checkpoint.tensors[MODEL], *checkpoint.caveats.left_out], vars(checkpoint.args))


def module_extra_state(checkpoint: Checkpoint, options: ExportOptions) -> dict[str, object]:
    """Read the `_extra_state` of plain modules, for a target that has a place for it.

    Raises:
        Unsupported: A value could not be read back from the output.
    """
    if _is_from_megatron(checkpoint) or options.part not in (None, MODEL, EMA):
        return {}
    extra_state = unprefixed(options.prefix, checkpoint.extra_state())
    for name, value in extra_state.items():
        try:
            encode(value, name)
        except Unsupported as error:  # its remedy is for whoever saves
            raise Unsupported(f"{checkpoint.location}: {error.summary}") from None
    return extra_state


def warn_of_extra_state(checkpoint: Checkpoint, options: ExportOptions) -> None:
    """Warn of the `_extra_state` of plain modules, for a target that holds only weights."""
    names = [name for name in checkpoint.extra_state_names if _is_under(options.prefix, name)]
    if names and not _is_from_megatron(checkpoint):
        log.warning(
            "This target has no place for %s. A .pt file or --to dcp keeps a module's extra state.", format_list(names)
        )


def _is_from_megatron(checkpoint: Checkpoint) -> bool:
    """Return whether Megatron trained the checkpoint's model.

    Megatron's extra state is FP8 scaling history, which belongs to one layout, and which a run rebuilds.
    """
    return hasattr(checkpoint.args, PARALLEL_SIZES["tp"])


def _is_under(prefix: str | None, name: str) -> bool:
    return not prefix or name.startswith(f"{prefix}.")


def _check_range(name: str, tensor: LazyTensor, dtype: torch.dtype) -> None:
    """Check that a tensor's values fit the new dtype.

    That costs a pass over the tensor, so it is done only where the range shrinks by more than rounding.
    """
    if torch.finfo(tensor.dtype).max < 2 * torch.finfo(dtype).max:
        return
    for slab in reader.slabs(name, tensor, _RANGE_CHECK_SLAB):
        overflows = slab.to(dtype).isinf() & slab.isfinite()
        if overflows.any():
            wider = "fp64" if tensor.dtype == torch.float64 else "bf16"
            raise Mismatch(
                f"{name} holds {slab[overflows][0].item():g}, which is infinite in {dtype}.",
                remedy=f"Choose a wider --dtype, such as {wider}.",
            )
