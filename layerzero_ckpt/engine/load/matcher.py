"""Which stored tensor a tensor of the model is: by its name, an alias, or its name under other wrappers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from layerzero_ckpt.engine.load.options import LoadOptions, matches_any
from layerzero_ckpt.formats.caveats import shard_crc
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.models.wrapper_names import bare_name, is_adapter, is_in_predictor, is_peft_copy, is_video_encoder
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.state.local_tensor import LocalModelState, LocalTensor
from layerzero_ckpt.tensors import fingerprints
from layerzero_ckpt.tensors.lazy import LazyTensor


class Match(NamedTuple):
    """The stored tensor for one of the model's."""

    checkpoint: Checkpoint
    name: str  # as stored

    def source(self, tensor: LocalTensor, part: str) -> LazyTensor:
        """Return the lazy tensor to read a shard from. A padded vocabulary gets the model's number of rows."""
        stored = self.checkpoint.tensors[part][self.name]
        if stored.shape == tensor.spec.shape:
            return self.checkpoint.source_of(self.name, part, tensor.shard)
        return stored.with_rows(tensor.spec.shape[0])

    def is_already_in(self, tensor: LocalTensor) -> bool:
        """Return whether the live tensor already has the stored values. This reads both."""
        if self.checkpoint.tensors[MODEL][self.name].shape != tensor.spec.shape:
            return False
        stored = self.source(tensor, MODEL).cast(tensor.data.dtype)
        (live_crc,) = fingerprints.full_crcs([tensor.true_values()])
        return shard_crc(self.name, stored, tensor.shard) == live_crc


class PlannedRead(NamedTuple):
    """One part of a stored tensor, and the tensor of the model that it fills or belongs to."""

    tensor: LocalTensor
    match: Match
    part: str


class Matcher:
    """The search for the stored tensors that belong to one model's tensors.

    It knows the whole model, since only that tells a wrapper's piece of a name from a module of the same name.
    """

    def __init__(self, model: LocalModelState, options: LoadOptions) -> None:
        self.model = model
        self._options = options

    def find(self, tensor: LocalTensor, checkpoints: Sequence[Checkpoint], part: str = MODEL) -> Match | None:
        """Return the stored tensor in the first checkpoint that has one, or None."""
        for checkpoint in checkpoints:
            stored = checkpoint.tensors.get(part, {})
            if tensor.name in stored:
                return Match(checkpoint, tensor.name)
            for name in self._known_names(tensor):
                if name in stored:
                    return Match(checkpoint, name)
            others = [name for name in self.under_other_wrappers(tensor, checkpoint) if name in stored]
            if len(others) == 1 and tensor.name not in checkpoint.caveats.left_out:
                return Match(checkpoint, others[0])
        return None

    def count_matches(self, checkpoint: Checkpoint) -> int:
        """Return how many of the model's tensors the checkpoint has."""
        return len([tensor for tensor in self.model.tensors if self.find(tensor, [checkpoint])])

    def under_other_wrappers(self, tensor: LocalTensor, checkpoint: Checkpoint) -> list[str]:
        """Return the stored names that differ from the tensor's in wrapper pieces alone."""
        namesakes = [name for name in self._by_bare_name[bare_name(tensor.name)] if name != tensor.name]
        if namesakes and not is_peft_copy(tensor.name):
            return []  # in this model the piece tells two tensors apart, so it is no wrapper's
        if checkpoint.has_adapters and "original_module." in tensor.name:
            return []  # under the bare name, an adapter file has the trained copy and not this frozen one
        names = self._known_names(tensor)
        if not checkpoint.has_adapters:
            names += self._tied_in_base.get(tensor.name, ())
        for bare in map(bare_name, names):
            for spelling in (bare, *self._options.spellings(bare)):
                candidates = [name for name in checkpoint.by_bare_name.get(spelling, ()) if name not in namesakes]
                related = [name for name in candidates if self._may_be_same_tensor(tensor.name, name, checkpoint)]
                if related:
                    return related
        return []

    def _known_names(self, tensor: LocalTensor) -> list[str]:
        names = list(tensor.all_names)
        if tensor.spec.tied_to:
            names.append(tensor.spec.tied_to)
        spellings = []
        for name in names:
            spellings += [name, *self._options.spellings(name)]
        return spellings

    def _may_be_same_tensor(self, name: str, stored_name: str, checkpoint: Checkpoint) -> bool:
        # A user who lets go of each of the two by name means to replace one by the other.
        globs = [glob for glob in self._options.allow_missing if glob != "*"]
        if matches_any(name, globs) and matches_any(stored_name, globs) and not is_adapter(name):
            return False
        if is_in_predictor(name) == is_in_predictor(stored_name):
            return True
        # `predictor.` is a wrapper's piece only around the whole model, not beside weights that match as they are.
        return checkpoint.tensors[MODEL].keys().isdisjoint(self._outside_predictor)

    @cached_property
    def _by_bare_name(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = defaultdict(list)
        for tensor in self.model.tensors:
            index[bare_name(tensor.name)].append(tensor.name)
        return index

    @cached_property
    def _outside_predictor(self) -> frozenset[str]:
        """Return the names of the parameters outside the model's `predictor`, apart from MindSpeed-MM's encoders."""
        names = (tensor.name for tensor in self.model.tensors if tensor.param is not None)
        return frozenset(name for name in names if not is_in_predictor(name) and not is_video_encoder(name))

    @cached_property
    def _tied_in_base(self) -> dict[str, tuple[str, ...]]:
        """Map each copy that peft has made of a tied weight to the names of that weight."""
        tied = {}
        for tensor in self.model.tensors:
            if not tensor.aliases:
                continue
            for name in tensor.all_names:
                for copy_name in self._by_bare_name.get(bare_name(name), ()):
                    if copy_name != tensor.name and is_peft_copy(copy_name):
                        tied[copy_name] = tensor.all_names
        return tied


def stored_aliases(tensor: LocalTensor, checkpoint: Checkpoint) -> list[str]:
    """Return the names under which the checkpoint may have further copies of a tied weight."""
    names = list(tensor.aliases)
    for alias in tensor.aliases:
        under_wrappers = checkpoint.by_bare_name.get(bare_name(alias), [])
        if alias not in checkpoint.tensors[MODEL] and len(under_wrappers) == 1 and not checkpoint.has_adapters:
            names += under_wrappers
    return names
