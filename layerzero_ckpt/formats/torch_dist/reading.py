"""Reading Megatron's distributed format: DCP files, with layers and experts stacked under one key."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from optim_state.groups import SavedParam, same

from ...errors import CorruptCheckpoint, Unsupported
from ...layout.catalogue import MODEL
from ...layout.stages import split_expert
from ...storage.archives import Archive
from ...storage.locations import Location
from ...storage.manifest import parsing, read_json
from ...storage.stored import Stored, concatenate
from ...storage.values import decode
from ..dcp.files import DcpFiles, unstack
from ..discovery import TORCH_DIST
from ..megatron.names import LOCAL, TE, respell, respell_expert
from ..megatron.state import adopt, arguments_of, place_of, sizes_of
from ..plain import EXTRA_STATE, PlainCheckpoint, is_empty
from ..ranked import part_of

CONFIG, COMMON = "metadata.json", "common.pt"
_COMMON_KEY = "common_state/shard_0_1"
_OPTIMIZER = re.compile(r"(?:chained_[0-9]+\.)?optimizer\.(?:state\.(\w+)\.(.+)|.*)")
_MASTERS = ("param", "fp32_param", "master_param")
_STACKS = (re.compile(r"((?:.*\.)?layers\.)([^0-9].*)"), re.compile(r"(.*\.experts\.experts\.)([^0-9].*)"))
_REMEDY = (
    "To keep it, save with --dist-ckpt-optim-fully-reshardable "
    "(in Megatron 0.12, without --no-ckpt-fully-parallel-save)."
)


class TorchDistCheckpoint(PlainCheckpoint):
    def __init__(self, folder: Location) -> None:
        super().__init__(folder, TORCH_DIST, {})
        with parsing(folder / CONFIG):
            if (backend := read_json(folder / CONFIG, 1 << 20)["sharded_backend"]) != "torch_dist":
                raise Unsupported(f"{folder} has the backend {backend!r}. Save it with --ckpt-format torch_dist.")
        files = self._files = DcpFiles(folder)
        with parsing(folder):
            common = files.object(_COMMON_KEY)[0] if _COMMON_KEY in files.objects else Archive(folder / COMMON).document
            self._args = arguments_of(common)
            states: dict[str, dict[str, Stored]] = defaultdict(dict)
            weights, nameless = {}, False
            for key, stored in files.tensors.items():
                if not (found := _OPTIMIZER.fullmatch(key)):
                    weights[key] = stored
                elif found[1]:
                    states[found[1]][found[2]] = stored
                else:
                    nameless = True
            self.tensors[MODEL] = self._named(weights)
            if not self.tensors[MODEL]:
                raise CorruptCheckpoint(f"{folder} holds no weights.")
            adopt(self, common, sizes_of(self._args))
            self._read_optimizer(states, common, nameless)
            if self._args.get("fp8"):
                self._read_extra_state()

    def _named(self, keyed: Mapping[str, Stored]) -> dict[str, Stored]:
        tensors = dict(keyed)
        for key in [key for key in tensors if key.endswith("_w") and f"{key[:-2]}_v" in tensors]:  # gate and up
            tensors[key[:-2]] = concatenate([tensors.pop(key), tensors.pop(f"{key[:-2]}_v")], 0)
        for stack in _STACKS:
            for key in list(tensors):
                if found := stack.fullmatch(key):
                    tensors.update((f"{found[1]}{i}.{found[2]}", t) for i, t in enumerate(unstack(tensors.pop(key))))
        local = {_local(key): stored for key, stored in tensors.items()}
        if self._args.get("transformer_impl", TE) == LOCAL:
            return local
        grouped = bool(self._args.get("moe_grouped_gemm"))
        return {respell_expert(respell(name, TE, local), grouped=grouped): stored for name, stored in local.items()}

    def _read_optimizer(self, keyed: dict[str, dict[str, Stored]], common: dict[str, Any], nameless: bool) -> None:
        found = defaultdict(list)
        for key, value in _walk(common.get("optimizer")):
            found[key].append(value)
        if found["grad_scaler"]:
            self.saved["grad_scaler"] = found["grad_scaler"][0]
        states, weights = {key: self._named(tensors) for key, tensors in keyed.items()}, self.tensors[MODEL]
        everything = [(name, stored) for tensors in states.values() for name, stored in tensors.items()]
        if nameless:
            self.unavailable = f"Its optimizer state is in flat buckets without names. {_REMEDY}"
        elif states and any(value for name, value in self._args.items() if name.endswith("glu_interleave_size")):
            self.unavailable = "Its optimizer state has interleaved gate rows, unlike its weights."
        elif odd := [
            n for n, t in everything if t.dtype != torch.float32 or getattr(weights.get(n), "shape", 0) != t.shape
        ]:
            self.unavailable = f"Its optimizer state for {odd[0]} is packed or cut otherwise than the weight. {_REMEDY}"
        if self.unavailable or not states:
            return
        for key, tensors in states.items():
            self.tensors.setdefault(MODEL if key in _MASTERS else part_of(key), {}).update(tensors)
        lists = [list(each.values()) if isinstance(each, dict) else each for each in found["param_groups"]]
        groups = decode([group for each in lists for group in each], "the optimizer's groups")
        values = {"step": found["common_step"][0]} if found["common_step"] else {}
        options: dict[tuple[bool, bool], dict[str, Any]] = {}
        for name, stored in everything:
            kind = (not name.endswith(".bias") and len(stored.shape) != 1, split_expert(name) is not None)
            if kind not in options:
                options[kind] = _options(groups, *kind)
            self.trained[name] = SavedParam(values, options[kind], kind)
        self.about["optimizer"] = True

    def _read_extra_state(self) -> None:
        for key in self._files.objects:
            if found := re.fullmatch(rf"(.*{EXTRA_STATE})/shard_([0-9.]+)_[0-9.]+", key):
                name, numbers, value = found[1], found[2].split("."), self._files.object(key)[0]
                for stack in _STACKS:
                    if inner := stack.fullmatch(name):
                        name = f"{inner[1]}{numbers.pop(0)}.{inner[2]}"
                if isinstance(value, Stored) and not is_empty(value) and ".experts." not in name:
                    self.extras[name] = value

    def values(self, *keys: str, rank: int = 0) -> dict[str, Any]:
        found = super().values(*keys)
        key = next((key for key in self._files.objects if key.startswith("rng_state/shard_")), None)
        if "rng_state" in keys and key:
            with parsing(self.location):
                place, layout, shape = place_of(self, rank), self.about["layout"], key.rpartition("_")[2]
                own = [place.pp, place.tp]
                for size in map(int, shape.split(".")[2:]):
                    own.append(place.replica if size == layout["dp"] * layout["cp"] else place.replica // layout["cp"])
                if (key := f"rng_state/shard_{'.'.join(map(str, own))}_{shape}") in self._files.objects:
                    found["rng_state"] = decode(self._files.object(key)[0], "rng_state")
        return found

    def problems(self) -> Iterator[str]:
        return self._files.problems()


def _local(key: str) -> str:
    return respell(key.replace(".experts.experts.", ".experts.local_experts."), LOCAL)


def _walk(value: Any) -> Iterator[tuple[Any, Any]]:
    """Every entry of nested dicts and lists, since chained and wrapped optimizers nest in many ways."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield key, item
        yield from _walk(item)


def _options(groups: list[dict[str, Any]], decayed: bool, expert: bool) -> dict[str, Any]:
    """Groups are stored without their members: keep what all groups that could hold such a parameter agree on."""
    fit = [group for group in groups if (group.get("wd_mult") != 0) == decayed] or groups
    fit = [group for group in fit if bool(group.get("is_expert_parallel")) == expert] or fit
    options = {k: v for group in fit for k, v in group.items() if all(same(v, other.get(k, v)) for other in fit)}
    options.pop("params", None)
    return options
