"""A checkpoint in any format: named whole tensors that are read on demand."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from layerzero_ckpt.errors import CorruptCheckpoint, Mismatch
from layerzero_ckpt.formats.caveats import Caveats
from layerzero_ckpt.formats.metadata import CheckpointMetadata
from layerzero_ckpt.formats.training_state import StoredState, TrainingState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list, log, natural_sort_key
from layerzero_ckpt.models.quantisation import Quantisation
from layerzero_ckpt.models.wrapper_names import bare_name, is_adapter
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.sharding.shards import NOTHING, Shard
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor
from optim_state.groups import SavedParam
from optim_state.state_spec import EMA_KEY

# The other parts of a checkpoint are the elementwise states of the optimizer.
WEIGHT_PARTS = (MODEL, EMA)
_OPTIMIZER_PREFIX = "optimizer."

_Self = TypeVar("_Self", bound="Checkpoint")

Tensors = Mapping[str, Mapping[str, LazyTensor]]  # by part, then name
Diverged = dict[str, dict[str, str]]  # by part, then name: how the ranks' copies of a tensor differ


class TensorInfo(NamedTuple):
    """The shape and the dtype of a whole tensor."""

    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Checkpoint:
    """An open checkpoint. It never changes: the `for_` and `with_` methods give another.

    `iteration`, `args`, `state`, `parts`, `names`, `info` and `read` are public. The rest serves loads and conversions.
    A format with more than tensors overrides the methods at the end.

    Attributes:
        tensors: By part, then name. The part `model` is always there.
        ties: For each pipeline stage's own copy of a weight, the name of the tensor that it should equal.
        buffers: The names of the tensors that are no parameters, where the format tells.
        caveats: What the bytes do not show: copies that differ, and tensors that were left to a base.
        under_own_names: The same tensors under the names in the files, where those are not Megatron's.
        views: For each tensor that `expert_forms` has made, the stored ones that it shows.
        as_stored: The checkpoint without those views.
        was_packed: Whether its separate experts are packed in the files.
        quantisation: How another tool's files are quantised. `tensors` has the plain weights, if they follow from it.
        model_folder: Where another trainer has put the model's config and tokenizer, apart from the weights.
    """

    location: Location
    format: str
    tensors: Tensors
    metadata: CheckpointMetadata = field(default_factory=CheckpointMetadata)
    ties: Mapping[str, str] = field(default_factory=dict)
    buffers: Collection[str] = frozenset()
    caveats: Caveats = field(default_factory=Caveats)
    under_own_names: Checkpoint | None = None
    views: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    as_stored: Checkpoint | None = None
    was_packed: bool = False
    quantisation: Quantisation | None = None
    model_folder: Location | None = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Do nothing: files are opened for each read, so none is held."""

    @property
    def iteration(self) -> int | None:
        """Return the iteration of the save, or None if the format does not record one."""
        return self.metadata.iteration

    @property
    def parts(self) -> list[str]:
        """List the checkpoint's parts: `model`, then `ema` if any, then the optimizer's states, such as `exp_avg`."""
        return sorted(self.tensors, key=lambda part: (part != MODEL, part != EMA, part))

    @cached_property
    def args(self) -> argparse.Namespace | None:
        """Return Megatron's arguments at the save, or None. An object of an unknown class is an opaque value.

        Raises:
            CorruptCheckpoint: The stored arguments are damaged.
        """
        return self.training_state("args").args

    @cached_property
    def state(self) -> dict[str, Any]:
        """Return the `state=` of the save, or Megatron's scheduler and FLOP count, as rank 0 had them.

        Raises:
            CorruptCheckpoint: The stored state is damaged.
        """
        return self.stored_state(0).read_for_users()

    def names(self, part: str = MODEL) -> list[str]:
        """List the tensors of a part.

        Args:
            part: One of `parts`.

        Returns:
            The names that the unwrapped model has, in the order of its layers. A pipeline stage's copy of a tied
            weight is listed only if it differs from that weight.

        Raises:
            Mismatch: There is no such part.
        """
        listed = [name for name in self._part(part) if name not in self.ties or name in self.drifted_ties()]
        return sorted(listed, key=natural_sort_key)

    def info(self, name: str, part: str = MODEL) -> TensorInfo:
        """Describe a tensor without reading it.

        Args:
            name: One of `names(part)`.
            part: One of `parts`.

        Returns:
            The `shape` and the `dtype` of the whole tensor.

        Raises:
            Mismatch: There is no such part or tensor.
        """
        tensor = self.lazy_tensor(name, part)
        return TensorInfo(torch.Size(tensor.shape), tensor.dtype)

    def read(self, name: str, part: str = MODEL) -> torch.Tensor:
        """Read a whole tensor, and verify it against its checksums.

        Args:
            name: One of `names(part)`.
            part: One of `parts`.

        Returns:
            A new tensor on the CPU. Of copies that differed between ranks it is the first, with a warning.

        Raises:
            Mismatch: There is no such part or tensor.
            CorruptCheckpoint: Its bytes are missing or damaged.
        """
        difference = self.caveats.diverged.get(part, {}).get(name)
        if difference:
            log.warning("%s: %s (%s) %s; this is the first copy.", self.location, name, part, difference)
        return reader.read(f"{name} ({part})", self.lazy_tensor(name, part))

    def lazy_tensor(self, name: str, part: str = MODEL) -> LazyTensor:
        """Return the tensor of this name, still unread. Raises `Mismatch` if there is none."""
        tensor = self._part(part).get(name)
        if tensor is None and self.was_packed:
            from layerzero_ckpt.models.megatron import packed_experts

            tensor = packed_experts.pack(self._part(part)).get(name)
        if tensor is None and self.under_own_names:
            tensor = self.under_own_names.tensors.get(part, {}).get(name)
        if tensor is None:
            raise Mismatch(
                f"{self.location} has no tensor {name!r} in part {part!r}.",
                remedy="`layerzero-ckpt inspect` lists them.",
            )
        return tensor

    def state_dict(self, part: str = MODEL) -> dict[str, LazyTensor]:
        """Return the tensors that an export of this part holds. EMA is completed with frozen parameters and buffers."""
        own = {name: self.tensors[part][name] for name in self.names(part)}
        if part == EMA:
            return {**self.state_dict(), **own}
        return own

    def training_state(self, *fields: str, rank: int = 0) -> TrainingState:
        """Read these fields of the training state that one rank saved. The others stay None."""
        return self.stored_state(rank).read(*fields)

    @cached_property
    def by_bare_name(self) -> dict[str, list[str]]:
        """Return the weights' names, by the name that each would have without any wrapper."""
        index: dict[str, list[str]] = {}
        for name in self.tensors[MODEL]:
            index.setdefault(bare_name(name), []).append(name)
        return index

    @cached_property
    def has_adapters(self) -> bool:
        """Return whether any weight belongs to a fine-tuning adapter, such as LoRA."""
        return any(map(is_adapter, self.tensors[MODEL]))

    def drifted_ties(self) -> frozenset[str]:
        """Return the copies of tied weights that differ from their originals.

        The first call reads them, and warns of each.
        """
        return self._drifted_ties

    def saved_params(self, wanted: Mapping[str, Shard]) -> dict[str, SavedParam]:
        """Read the optimizer's entries for those of these parameters that it trained, each for the given shard.

        Raises:
            Mismatch: One tensor shows several stored ones, which the optimizer has stepped unequally often.
        """
        if self.as_stored is None:
            return self.read_saved_params(wanted)
        params = self.as_stored.read_saved_params({name: wanted[name] for name in wanted if name not in self.views})
        viewed = {name: self.views[name] for name in wanted if name in self.views}
        stored = self.as_stored.read_saved_params({name: NOTHING for names in viewed.values() for name in names})
        for name, stored_names in viewed.items():
            if not all(stored_name in stored for stored_name in stored_names):
                continue
            first, *others = (stored[stored_name] for stored_name in stored_names)
            if any(other.step != first.step for other in others):
                raise Mismatch(
                    f"{self.location}: the experts that {name} packs have had different numbers of optimizer steps.",
                    remedy="Keep the experts separate, or start the optimizer afresh.",
                )
            params[name] = first._replace(same_shard=False)
        return params

    def with_weights(self: _Self, weights: Mapping[str, LazyTensor]) -> _Self:
        """Return the same checkpoint with these tensors as its part `model`."""
        return dataclasses.replace(self, tensors={**self.tensors, MODEL: weights})

    def at_iteration(self: _Self, iteration: int) -> _Self:
        """Return the checkpoint with an iteration that its own files do not record."""
        metadata = dataclasses.replace(self.metadata, iteration=iteration)
        under_own_names = self.under_own_names and self.under_own_names.at_iteration(iteration)
        return dataclasses.replace(self, metadata=metadata, under_own_names=under_own_names)

    def with_quantisation(self: _Self, quantisation: Quantisation | None) -> _Self:
        """Return the checkpoint with this record, and with the plain weights if the record has them."""
        if quantisation is None:
            return self
        checkpoint = dataclasses.replace(self, quantisation=quantisation)
        return checkpoint.with_weights(quantisation.plain or quantisation.stored)

    def require_plain_weights(self) -> None:
        """Raise `Unsupported` if the weights are quantised in a way that is not undone."""
        if self.quantisation:
            self.quantisation.require_plain(self.location)

    def with_diverged(self: _Self, diverged: Diverged) -> _Self:
        """Return the same checkpoint, with what `find_diverged` has found in its caveats."""
        if diverged == self.caveats.diverged:
            return self
        return dataclasses.replace(self, caveats=dataclasses.replace(self.caveats, diverged=diverged))

    def _part(self, part: str) -> Mapping[str, LazyTensor]:
        if part not in self.tensors:
            summary = f"{self.location} has no part {part!r}, only {format_list(self.parts)}."
            reason = self.metadata.optimizer_unavailable_reason
            raise Mismatch(f"{summary} {reason}" if reason else summary)
        return self.tensors[part]

    @cached_property
    def _drifted_ties(self) -> frozenset[str]:
        weights = self.tensors[MODEL]
        drifted = set()
        for copy, original in self.ties.items():
            if copy not in weights:
                continue
            if original in weights and reader.equal(copy, weights[copy], weights[original]):
                continue
            drifted.add(copy)
            log.warning(
                "%s: the tied weights %s and %s differ, so both are kept. A model that ties them holds only %s; "
                "untie them to keep what the run trained.",
                self.location,
                original,
                copy,
                original,
            )
        return frozenset(drifted)

    # What follows is for formats that hold more than tensors.

    def stored_state(self, rank: int) -> StoredState:
        """Return the training state that one rank saved, still unread."""
        return StoredState()

    @property
    def extra_state_names(self) -> Collection[str]:
        """Return the names of the values that modules keep besides parameters and buffers, without the empty ones."""
        return ()

    def extra_state(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """Read the values of `extra_state_names`: all, or those of these names."""
        return {}

    def ema_extra_state(self) -> dict[str, Any]:
        """Read the extra state of the module that was saved as `ema=`."""
        return {}

    def read_saved_params(self, wanted: Mapping[str, Shard]) -> dict[str, SavedParam]:
        """Return the optimizer's entries as `saved_params` does, for stored tensors."""
        return {}

    def whole_on_every_tp_rank(self) -> set[str]:
        """Return the tensors that the source shows to be untouched by tensor parallelism."""
        return set(self.buffers)

    def find_diverged(self) -> Diverged:
        """Return the tensors whose copies differ, also for a format that tells it only after a look into all files."""
        return self.caveats.diverged

    def for_rank(self: _Self, rank: int) -> _Self:
        """Return the checkpoint as this rank of the saving layout sees it.

        Where ranks stored copies, it gets its own.
        """
        return self

    def has_own_copy(self, name: str, part: str, shard: Shard) -> bool:
        """Return whether the rank of `for_rank` held this very shard at the save, and so gets its own values back."""
        return False

    def source_of(self, name: str, part: str, shard: Shard) -> LazyTensor:
        """Return the tensor to read this shard from."""
        return self.tensors[part][name]

    def check_files(self, ranks: Iterable[int] | None = None) -> None:
        """Raise `CorruptCheckpoint` if a file that opening has not touched is missing or cut: any, or these ranks'."""

    def checked_files(self) -> Collection[str] | None:
        """Return the paths, in its folder, of the files that `problems` reads. None if the format does not tell."""
        return None

    def problems(self) -> Iterator[str]:
        """Read everything, and list all damage."""
        for part, tensors in self.tensors.items():
            for name, tensor in tensors.items():
                try:
                    for _ in reader.slabs(f"{name} ({part})", tensor):
                        pass
                except CorruptCheckpoint as error:
                    yield str(error)


def part_of(state_key: str) -> str:
    """Return the part that holds the optimizer's elementwise state of this key, such as `exp_avg`."""
    if state_key == EMA_KEY:
        return EMA
    if state_key in WEIGHT_PARTS:
        return _OPTIMIZER_PREFIX + state_key
    return str(state_key)


def state_key_of(part: str) -> str:
    """Return the key under which an optimizer keeps this part. The inverse of `part_of`."""
    if part == EMA:
        return EMA_KEY
    return part.removeprefix(_OPTIMIZER_PREFIX)
