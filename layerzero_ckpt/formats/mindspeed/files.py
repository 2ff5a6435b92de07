"""One rank file that MindSpeed wrote, under its stage's own names."""

from __future__ import annotations

import argparse
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from layerzero_ckpt.errors import CorruptCheckpoint, Mismatch, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import part_of
from layerzero_ckpt.formats.foreign import archive_problems
from layerzero_ckpt.formats.mindspeed.moments import is_flat, match_by_position
from layerzero_ckpt.formats.mindspeed.summary import LocalShardInfo, RankSummary
from layerzero_ckpt.formats.native.document import (
    EMA_WEIGHTS,
    LOCAL_PARAM_NAMES,
    OPTIMIZER,
    SHARD_INFOS,
    WEIGHTS,
    Document,
    torch_optimizer_in,
)
from layerzero_ckpt.formats.training_state import SECTION, StoredState, keys_of, with_present_keys
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.models.extra_state import EXTRA_STATE, is_empty
from layerzero_ckpt.models.megatron.pipeline import UNEVEN_STAGES
from layerzero_ckpt.models.megatron.ties import UNTIE
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.serialization.builders import OpaqueObject, checked_shape
from layerzero_ckpt.serialization.values import plain_args
from layerzero_ckpt.sharding.boxes import is_dense
from layerzero_ckpt.sharding.index import EMA, MODEL
from layerzero_ckpt.tensors.dtypes import dtype_name
from layerzero_ckpt.tensors.lazy import Extent, StridedLazyTensor
from optim_state.names import clean
from optim_state.state_spec import EMA_KEY

_UNIT = "_zero3_wrapped_module."  # in a key, after the module that LayerZero shards as one unit
_PARALLEL_STATE = "parallel_state"
_OLD_TORCH_OPTIMIZER = "optimizer_state_dict"
_DEEPEST_LOST_PREFIX = 3  # in modules
# The arguments that tell one run and moment from another.
_MARK_ARGUMENTS = """
    world_size seed num_layers hidden_size ffn_hidden_size num_attention_heads padded_vocab_size
    consumed_train_samples global_batch_size lr train_iters params_dtype save load data_path
    optimizer_selection no_save_optim no_save_rng swiglu num_experts weight_decay iteration
    tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size hidden_dropout
"""
_LAYOUT_ARGUMENTS = (
    "world_size",
    "num_layers",
    "decoder_num_layers",
    "noop_layers",
    "num_experts",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "consumed_train_samples",
    "mm_model",
    UNTIE,
    *UNEVEN_STAGES,
)


class MindSpeedFile:
    """An open rank file.

    Attributes:
        file: Where it is.
        document: Its dict, with the keys of the latest MindSpeed. Tensors are still unread.
        summary: What the other ranks need to know of it.
        extents: By name and part, where each shard that is not empty starts.
        strided: The buffers that are not contiguous.
        extra_state: The modules' extra state that is not empty.
        optimizer_keys: The parameter that each of the optimizer's keys stands for.

    Raises:
        CorruptCheckpoint: The file is damaged, or of another writer.
        Mismatch: It holds no weights.
    """

    def __init__(self, file: Location) -> None:
        self.file = file
        self._archive = Archive(file)
        _require_mindspeed(file, self._archive.document)
        self.extents: dict[tuple[str, str], Extent] = {}
        self.strided: dict[str, StridedLazyTensor] = {}
        self.extra_state: dict[str, object] = {}
        self.optimizer_keys: dict[int, str] = {}
        self._tensors: dict[str, LocalShardInfo] = {}
        self._dtypes: dict[str, dict[str, str]] = {}
        with treat_as_corrupt(file):
            self.document = _with_latest_keys(self._archive.document)
            self._archive.document.clear()  # so that `forget_arguments` drops the only reference
            self.summary = self._summarise()
        self._label_records()

    def forget_arguments(self) -> None:
        """Free the memory of the arguments, which `summary` no longer needs."""
        for key in keys_of("args"):
            self.document.pop(key, None)

    def problems(self) -> Iterator[str]:
        """Verify every record, and list the damage."""
        return archive_problems(self._archive, unlabelled="training state (record {})")

    def _summarise(self) -> RankSummary:
        document = self.document
        infos = {clean(name): _fields(info) for name, info in document[SHARD_INFOS].items()}
        prefix = _lost_prefix(document[WEIGHTS], infos)
        model = {prefix + clean(key): value for key, value in document[WEIGHTS].items()}
        if not any(name in infos for name in model):
            raise Mismatch(
                f"{self.file} holds no weights: its `model` is empty, because the model's own state_dict() returned "
                "nothing (MindSpeed-MM 2.3 does so). They cannot be recovered; train with `import patches` from now on."
            )
        params, buffers, self.extra_state = _sort_entries(model, infos)
        for name in params:
            self._tensors[name] = _shard_info(infos[name])
        self._add_weights(params, buffers)

        unit_of = {prefix + clean(key): key.rpartition(_UNIT)[0] for key in document[WEIGHTS]}
        gathered = self._gathered(params, unit_of)
        unmatched = self._add_optimizer(gathered) if OPTIMIZER in document else []
        if not any(part == EMA for _, part in self.extents):  # the optimizer has no average
            for key, value in (document.get(EMA_WEIGHTS) or {}).items():
                name = prefix + clean(key)
                if name in infos and name not in gathered:
                    self._add_shard(name, EMA, value)

        state = StoredState.from_document(document)
        return RankSummary(
            path=str(self.file),
            parallel={key: int(value) for key, value in document[_PARALLEL_STATE].items()},
            iteration=state.iteration or 0,
            save_marks=_save_marks(state),
            args=_plain_arguments(state, _LAYOUT_ARGUMENTS),
            tensors=self._tensors,
            dtypes=self._dtypes,
            alias_candidates=_alias_candidates(params, buffers),
            extra_state=list(self.extra_state),
            saved_buffer_prefix=prefix,
            lost=[name for name in infos if name not in model],
            gathered=gathered,
            unmatched=unmatched,
            strided=list(self.strided),
            has_optimizer=OPTIMIZER in document,
        )

    def _add_weights(self, params: Mapping[str, StridedLazyTensor], buffers: Mapping[str, StridedLazyTensor]) -> None:
        for name, value in params.items():
            local = self._tensors[name]
            if _is_plainly_gathered(value, local):
                self._add_extent(name, MODEL, value, skip=local.start)
            else:
                self._add_shard(name, MODEL, value)
            self._dtypes[name][MODEL] = "float32"  # a gathered one is cast to its master's dtype when it is read
        for name, value in buffers.items():
            self._tensors[name] = LocalShardInfo(value.shape, 0, value.numel, is_buffer=True)
            self._add_shard(name, MODEL, value)

    def _gathered(self, params: Mapping[str, StridedLazyTensor], unit_of: Mapping[str, str]) -> list[str]:
        """Find the parameters that the file holds gathered.

        A 1-D fp32 parameter that this rank holds whole looks the same when gathered, so its unit tells.
        """
        units = {unit_of[name] for name, value in params.items() if _is_plainly_gathered(value, self._tensors[name])}
        whole = [name for name, value in params.items() if value.shape == self._tensors[name].shape]
        return [name for name in whole if unit_of[name] in units]

    def _add_shard(self, name: str, part: str, value: StridedLazyTensor) -> None:
        """Note a tensor that is exactly this rank's share."""
        expected = self._tensors[name].numel
        if value.numel != expected:
            raise ValueError(f"{name} ({part}) has {value.numel} elements, but its shard info says {expected}")
        self._add_extent(name, part, value, skip=0)

    def _add_extent(self, name: str, part: str, value: StridedLazyTensor, *, skip: int) -> None:
        """Note a tensor in which this rank's share starts after `skip` elements."""
        local = self._tensors[name]
        if value.numel and not is_dense(value.shape, value.strides):
            if not local.is_buffer:
                raise ValueError(f"the shard of {name} is not contiguous")
            self.strided[name] = value
        self._dtypes.setdefault(name, {})[part] = dtype_name(value.dtype)
        if local.numel:
            self.extents[name, part] = value.extent._replace(at=value.extent.at + skip)

    def _add_optimizer(self, gathered: Sequence[str]) -> list[str]:
        """Note the optimizer's shards, and return the gathered parameters whose moments could not be told apart."""
        optimizer = torch_optimizer_in(self.document)
        names = {key: clean(spellings[0]) for key, spellings in self.document.get(LOCAL_PARAM_NAMES, {}).items()}
        named = set(names.values())
        nameless = {name: self._tensors[name] for name in gathered if name not in named}
        matched, unmatched = match_by_position(optimizer, names, nameless)
        self.optimizer_keys = {key: name for key, name in (names | matched).items() if name in self._tensors}
        for key, name in self.optimizer_keys.items():
            for state_key, value in optimizer["state"].get(key, {}).items():
                is_usable = state_key == EMA_KEY or not unmatched
                if is_flat(value) and state_key != "step" and is_usable:
                    self._add_shard(name, part_of(state_key), value)
        return unmatched

    def _label_records(self) -> None:
        """Label each record with its tensor's name, so that damage is reported by tensor."""
        labels = defaultdict(list)
        for (name, part), extent in self.extents.items():
            labels[extent.record].append(f"{name} ({part})")
        for record, own_labels in labels.items():
            assert record
            record.labels = tuple(own_labels)


def _require_mindspeed(file: Location, document: object) -> None:
    if not isinstance(document, dict) or SHARD_INFOS not in document or _PARALLEL_STATE not in document:
        raise CorruptCheckpoint(f"{file}: a foreign file: it is not a LayerZero rank file.")
    if SECTION in document:
        raise CorruptCheckpoint(f"{file}: a foreign file: layerzero-ckpt wrote it, and MindSpeed the others.")


def _with_latest_keys(stored: Document) -> Document:
    document = with_present_keys(stored)
    if _OLD_TORCH_OPTIMIZER in document.get(OPTIMIZER, ()):
        document[OPTIMIZER][OPTIMIZER] = document[OPTIMIZER].pop(_OLD_TORCH_OPTIMIZER)
    return document


def _lost_prefix(keys: Collection[str], param_names: Collection[str]) -> str:
    """Return the prefix that makes the most keys parameters' names.

    A parent that overrides state_dict() drops its child's.
    """
    if all(key.startswith(_UNIT) for key in keys):
        return ""
    candidates = {"": None}
    for name in param_names:
        modules = name.split(".")[:-1]
        prefix = ""
        for module in modules[:_DEEPEST_LOST_PREFIX]:
            prefix += f"{module}."
            candidates[prefix] = None
    names = {clean(key) for key in keys}
    return max(candidates, key=lambda prefix: len([name for name in names if prefix + name in param_names]))


def _sort_entries(
    model: Mapping[str, Any], param_names: Collection[str]
) -> tuple[dict[str, StridedLazyTensor], dict[str, StridedLazyTensor], dict[str, object]]:
    """Sort a state dict's entries into the parameters, the other tensors, and the extra state that says something."""
    params = {}
    buffers = {}
    extra_state = {}
    for name, value in model.items():
        if name.endswith(EXTRA_STATE):
            if not is_empty(value) and not isinstance(value, OpaqueObject):
                extra_state[name] = value
        elif name in param_names:
            params[name] = value
        elif isinstance(value, StridedLazyTensor):
            buffers[name] = value
    return params, buffers, extra_state


def _fields(info: OpaqueObject | argparse.Namespace) -> dict[str, Any]:
    return dict(info.state if isinstance(info, OpaqueObject) else vars(info))


def _shard_info(fields: Mapping[str, Any]) -> LocalShardInfo:
    start = stop = 0
    if fields["in_shard"]:
        start = fields["intra_param_start_idx"]
        stop = fields["intra_param_end_idx"] + 1
    shape = checked_shape(fields["shape"])
    if not 0 <= start <= stop <= math.prod(shape):
        raise ValueError("a shard lies outside its parameter")
    if not fields["tensor_model_parallel"]:
        return LocalShardInfo(shape, start, stop)
    return LocalShardInfo(shape, start, stop, int(fields["partition_dim"]), int(fields["partition_stride"]))


def _is_plainly_gathered(value: StridedLazyTensor, local: LocalShardInfo) -> bool:
    """Return whether a stored parameter is the whole tensor, and cannot be this rank's slice of the fp32 master."""
    is_master_slice = value.shape == (local.numel,) and value.dtype == torch.float32
    return value.shape == local.shape and not is_master_slice


def _alias_candidates(
    params: Mapping[str, StridedLazyTensor], buffers: Mapping[str, StridedLazyTensor]
) -> dict[str, list[str]]:
    params_by_fingerprint = defaultdict(list)
    for name, value in params.items():
        params_by_fingerprint[_fingerprint(value)].append(name)
    candidates = {name: params_by_fingerprint[_fingerprint(value)] for name, value in buffers.items()}
    return {name: alike for name, alike in candidates.items() if alike}


def _fingerprint(value: StridedLazyTensor) -> Hashable:
    """Return a value that is equal for two views of the same data, also after torch_npu has copied each."""
    if not value.numel:
        return value.shape
    record, start, dtype = value.extent
    assert record
    content = record.crcs[-1] if record.crcs else id(record)
    return value.shape, start, dtype, record.size, content


def _save_marks(state: StoredState) -> dict[str, str]:
    marks = {name: repr(value) for name, value in _plain_arguments(state, _MARK_ARGUMENTS.split()).items()}
    marks["scheduler"] = repr(state.fields.get("scheduler"))
    marks["FLOP count"] = repr(state.fields.get("flops"))
    return marks


def _plain_arguments(state: StoredState, names: Sequence[str]) -> dict[str, Any]:
    """Return Megatron's arguments as plain values.

    None stands for an argument that is absent, or whose value is an object.
    """
    plain, _ = plain_args({name: getattr(state.fields["args"], name, None) for name in names})
    return {name: getattr(plain, name, None) for name in names}
