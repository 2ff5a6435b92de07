"""One rank file that MindSpeed wrote, under its stage's own names."""

from __future__ import annotations

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from optim_state.habits import EMA_KEY
from optim_state.names import clean

from ...errors import CorruptCheckpoint, Mismatch
from ...layout.boxes import Shape, is_dense
from ...layout.catalogue import EMA, MODEL
from ...storage.archives import Archive
from ...storage.builders import Inert, checked_shape
from ...storage.locations import Location
from ...storage.manifest import parsing
from ...storage.rank_file import SECTION
from ...storage.reader import scratch_buffer
from ...storage.stored import Extent, Strided
from ...storage.values import plain_args
from ..ranked import part_of

RNG_KEYS = ("random_rng_state", "np_rng_state", "torch_rng_state", "cuda_rng_state", "rng_tracker_states")
_UNIT = "_zero3_wrapped_module."
# The files carry no id of their save, so these tell one run and moment from another.
_RUN = (
    *("world_size", "seed", "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "padded_vocab_size"),
    *("consumed_train_samples", "global_batch_size", "lr", "train_iters", "params_dtype", "save", "load", "data_path"),
    *("optimizer_selection", "no_save_optim", "no_save_rng", "swiglu", "num_experts", "weight_decay", "iteration"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size", "hidden_dropout"),
)
_LAYOUT = (
    *("world_size", "num_layers", "context_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size"),
    *("untie_embeddings_and_output_weights", "consumed_train_samples", "noop_layers", "num_experts"),
)


class Local(NamedTuple):
    """One rank's share of one of its stage's tensors."""

    shape: Shape  # on one TP rank
    start: int
    stop: int
    dim: int | None  # along which TP cuts it
    stride: int
    dtypes: dict[str, str]  # by part
    is_buffer: bool = False


class Summary(NamedTuple):
    """What the other ranks need to know of a file."""

    path: str
    parallel: dict[str, int]
    iteration: int
    run: dict[str, str]
    args: dict[str, Any]
    tensors: dict[str, Local]
    twins: dict[str, list[str]]  # an entry without a shard info -> the parameters that it may be a second name of
    extra_state: list[str]
    scope: str
    lost: list[str]
    gathered: list[str]
    unmatched: list[str]
    strided: list[str]
    has_optimizer: bool


class MindSpeedFile:
    def __init__(self, file: Location) -> None:
        self.file, self._archive = file, Archive(file)
        self.document: dict[str, Any] = self._archive.document
        if not isinstance(self.document, dict) or not {"shard_state_dict", "parallel_state"} <= self.document.keys():
            raise CorruptCheckpoint(f"{file}: a foreign file: it is not a LayerZero rank file.")
        if SECTION in self.document:
            raise CorruptCheckpoint(f"{file}: a foreign file: layerzero-ckpt wrote it, and MindSpeed the others.")
        self.extents: dict[tuple[str, str], Extent] = {}
        self.strided: dict[str, Strided] = {}  # buffers that are not contiguous
        self.extra_state: dict[str, Any] = {}
        self.optimizer_keys: dict[int, str] = {}
        with parsing(file):
            self._modernise()
            self.summary = self._summarise()
        sharing = defaultdict(list)
        for (name, part), extent in self.extents.items():
            sharing[extent.record].append(f"{name} ({part})")
        for record, labels in sharing.items():
            assert record
            record.labels = tuple(labels)

    def _modernise(self) -> None:
        document = self.document
        if "lr_scheduler" in document:
            document["opt_param_scheduler"] = document.pop("lr_scheduler")
        if "rng_state" not in document and RNG_KEYS[0] in document:
            document["rng_state"] = [{key: document.pop(key) for key in RNG_KEYS if key in document}]
        if "optimizer_state_dict" in document.get("optimizer", ()):
            document["optimizer"]["optimizer"] = document["optimizer"].pop("optimizer_state_dict")

    def _summarise(self) -> Summary:
        document = self.document
        infos = {clean(name): _fields(info) for name, info in document["shard_state_dict"].items()}
        scope, model = self._weights(infos)
        tensors, gathered, loose = {}, [], {}
        for name, value in model.items():
            if name.endswith("_extra_state"):
                if value is not None and getattr(value, "numel", None) != 0 and not isinstance(value, Inert):
                    self.extra_state[name] = value
            elif name in infos:
                local = tensors[name] = _local(infos[name])
                is_slice = value.shape == (local.stop - local.start,) and value.dtype == torch.float32
                if not is_slice and value.shape == local.shape:  # an evaluation pass left its unit gathered
                    gathered.append(name)
                    self._keep(name, MODEL, value, local.start, local)
                else:
                    self._keep(name, MODEL, value, 0, local, exact=True)
                local.dtypes[MODEL] = "float32"
            elif isinstance(value, Strided):
                loose[name] = value
        alike = defaultdict(list)
        for name in tensors:
            alike[_fingerprint(model[name])].append(name)
        for name, value in loose.items():
            tensors[name] = Local(value.shape, 0, value.numel, None, 1, {}, is_buffer=True)
            self._keep(name, MODEL, value, 0, tensors[name], exact=True)
        twins = {name: alike[mark] for name, value in loose.items() if (mark := _fingerprint(value)) in alike}

        # A 1-D fp32 parameter that this rank holds whole looks the same when gathered: its unit tells.
        units = {scope + clean(key): key.rpartition(_UNIT)[0] for key in document["model"]}
        open_units = {units[name] for name in gathered}
        gathered = [
            name
            for name, local in tensors.items()
            if name in infos and units[name] in open_units and model[name].shape == local.shape
        ]
        unmatched = self._optimizer(tensors, gathered) if "optimizer" in document else []
        if not any(part == EMA for _, part in self.extents):
            for key, value in (document.get("ema_model") or {}).items():
                if (name := scope + clean(key)) in infos and name not in gathered:
                    self._keep(name, EMA, value, 0, tensors[name], exact=True)
        args = vars(plain_args({key: getattr(document["args"], key, None) for key in {*_RUN, *_LAYOUT}})[0])
        run = {key: repr(args.get(key)) for key in _RUN}
        run["scheduler"] = repr(document.get("opt_param_scheduler"))
        run["FLOP count"] = repr(document.get("num_floating_point_operations_so_far"))
        return Summary(
            path=str(self.file),
            parallel={key: int(value) for key, value in document["parallel_state"].items()},
            iteration=int(document.get("iteration", 0)),
            run=run,
            args={key: args.get(key) for key in _LAYOUT},
            tensors=tensors,
            twins=twins,
            extra_state=list(self.extra_state),
            scope=scope,
            lost=[name for name in infos if name not in model],
            gathered=gathered,
            unmatched=unmatched,
            strided=list(self.strided),
            has_optimizer="optimizer" in document,
        )

    def _weights(self, infos: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """`model` under the shard map's names. A parent that overrides state_dict drops its child's prefix."""
        keys = list(self.document["model"])
        names, scope = {clean(key) for key in keys}, ""
        if not all(key.startswith(_UNIT) for key in keys):
            scopes = dict.fromkeys(
                name[: i + 1] for name in infos for i in range(-1, len(name)) if i < 0 or name[i] == "."
            )
            shallow = [scope for scope in scopes if scope.count(".") <= 3]
            scope = max(shallow, key=lambda scope: sum(scope + name in infos for name in names), default="")
        if not any(scope + name in infos for name in names):
            raise Mismatch(
                f"{self.file} holds no weights: its `model` is empty, because the model's own state_dict() returned "
                "nothing (MindSpeed-MM 2.3 does so). They cannot be recovered; train with `import patches` from now on."
            )
        return scope, {scope + clean(key): value for key, value in self.document["model"].items()}

    def _keep(self, name: str, part: str, value: Strided, skip: int, local: Local, *, exact: bool = False) -> None:
        if exact and value.numel != local.stop - local.start:
            raise ValueError(
                f"{name} ({part}) has {value.numel} elements, but its shard info says {local.stop - local.start}"
            )
        if value.numel and not is_dense(value.shape, value.strides):
            if not local.is_buffer:
                raise ValueError(f"the shard of {name} is not contiguous")
            self.strided[name] = value
        local.dtypes[part] = str(value.dtype).removeprefix("torch.")
        if local.stop > local.start:
            self.extents[name, part] = value.extent._replace(at=value.extent.at + skip)

    def _optimizer(self, tensors: dict[str, Local], gathered: list[str]) -> list[str]:
        """Returns the gathered parameters whose moments could not be told apart."""
        saved, unmatched = self.document["optimizer"]["optimizer"], []
        keys = {key: clean(names[0]) for key, names in self.document.get("optimizer_param_key_to_fqn", {}).items()}
        nameless = [name for name in gathered if name not in set(keys.values())]
        for group in saved["param_groups"]:
            if missing := [key for key in group["params"] if key not in keys]:
                # Groups list parameters in module order, and biases and 1-D parameters have no weight decay.
                undecayed = group.get("wd_mult") == 0
                fit = [n for n in nameless if (n.endswith(".bias") or len(tensors[n].shape) == 1) == undecayed]
                sizes = [[v.numel for v in saved["state"].get(key, {}).values() if _is_flat(v)] for key in missing]
                shares = [tensors[name].stop - tensors[name].start for name in fit]
                if len(fit) == len(missing) and all(set(found) <= {share} for found, share in zip(sizes, shares)):
                    keys.update(zip(missing, fit))
                else:
                    unmatched += fit or [f"optimizer key {key}" for key in missing]
        self.optimizer_keys = {key: name for key, name in keys.items() if name in tensors}
        for key, name in self.optimizer_keys.items():
            for state_key, value in saved["state"].get(key, {}).items():
                if _is_flat(value) and state_key != "step" and (state_key == EMA_KEY or not unmatched):
                    self._keep(name, part_of(state_key), value, 0, tensors[name], exact=True)
        return unmatched

    def problems(self) -> Iterator[str]:
        with scratch_buffer() as scratch:
            for key, record in self._archive.records.items():
                try:
                    record.verify(record.labels[0] if record.labels else f"training state (record {key})", scratch)
                except CorruptCheckpoint as error:
                    yield str(error)


def _fields(info: Inert | argparse.Namespace) -> dict[str, Any]:
    return dict(info.state if isinstance(info, Inert) else vars(info))


def _local(info: dict[str, Any]) -> Local:
    start, stop = (info["intra_param_start_idx"], info["intra_param_end_idx"] + 1) if info["in_shard"] else (0, 0)
    shape = checked_shape(info["shape"])
    if not 0 <= start <= stop <= math.prod(shape):
        raise ValueError("a shard lies outside its parameter")
    if not info["tensor_model_parallel"]:
        return Local(shape, start, stop, None, 1, {})
    return Local(shape, start, stop, int(info["partition_dim"]), int(info["partition_stride"]), {})


def _is_flat(value: object) -> bool:
    return isinstance(value, Strided) and len(value.shape) == 1


def _fingerprint(value: Strided) -> tuple[Any, ...]:
    """Equal for two views of the same data, also after torch_npu has copied each."""
    record, at, dtype = value.extent
    assert record
    return (
        (value.shape, at, dtype, record.size, record.crcs[-1] if record.crcs else id(record))
        if value.numel
        else value.shape
    )
