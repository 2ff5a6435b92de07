"""Where the shards in MindSpeed's files belong, worked out from the shard maps and `args`."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import CorruptCheckpoint, Mismatch, Unsupported, some
from ...layout import stages
from ...layout.assignment import Copies, Holding, Report, assign
from ...layout.catalogue import Catalogue
from ...layout.shards import Shard, tensor_parallel
from ...layout.stages import EMBEDDING, OUTPUT
from ...storage.builders import DTYPES
from .files import Local, Summary


@dataclass
class Survey:
    catalogue: Catalogue
    about: dict[str, Any]
    iteration: int
    scope: str
    stage_of: list[int]  # by rank
    local_names: list[dict[str, str]]  # for each stage: global name -> its own
    warnings: list[str] = field(default_factory=list)
    unavailable: str | None = None
    strided: set[str] = field(default_factory=set)  # buffers that are not contiguous


def check_files(files: Sequence[Summary]) -> None:
    """That they are one save's, each once. The majority tells which are not."""
    runs = Counter(tuple({**file.run, "iteration number": str(file.iteration)}.items()) for file in files)
    usual, problems = dict(runs.most_common(1)[0][0]), []
    reference = next(file for file in files if all(usual[key] == value for key, value in file.run.items()))
    for rank, file in enumerate(files):
        own = {**file.run, "iteration number": str(file.iteration)}
        if odd := [f"{key} is {value}, not {usual[key]}" for key, value in own.items() if value != usual[key]]:
            problems.append(f"{file.path}: a foreign file, not of the same save as {reference.path}: {some(odd, 2)}.")
        elif file.parallel["global_rank"] != rank:
            problems.append(
                f"{file.path}: a duplicate of model_{file.parallel['global_rank']}.pt, not rank {rank}'s file."
            )
    if problems:
        raise CorruptCheckpoint("\n".join(problems))


def survey(files: Sequence[Summary]) -> Survey:
    check_files(files)
    first = files[0]
    tp, pp, dp = (first.parallel[f"{kind}_degree"] for kind in ("tp", "pp", "dp"))
    members = [[file for file in files if file.parallel["pp_rank"] == stage] for stage in range(min(pp, len(files)))]
    if any(len(stage) * pp != len(files) for stage in members):
        raise CorruptCheckpoint(f"{first.path}: {len(files)} files cannot form {pp} pipeline stages.")
    offsets = _layer_offsets(members)
    placer = _Placer(len(files), first.args, tp)
    local_names = [placer.place_stage(stage, each, offsets[stage]) for stage, each in enumerate(members)]
    try:
        catalogue, _ = assign([Report.of(held) for held in placer.holdings], [0] * len(files))
    except Mismatch as error:
        raise CorruptCheckpoint(
            f"{first.path} and the files beside it do not fit together:{str(error).partition(chr(10))[2]}"
        ) from None

    catalogue.aliases = placer.aliases
    for rank, file in reversed(list(enumerate(files))):
        shift = offsets[file.parallel["pp_rank"]]
        catalogue.extra_state.update((stages.shift_layer(name, shift), rank) for name in file.extra_state)
        local_names[file.parallel["pp_rank"]].update((stages.shift_layer(n, shift), n) for n in file.extra_state)
    if pp > 1 and not first.args["untie_embeddings_and_output_weights"]:
        for name in local_names[-1]:
            if name.endswith(OUTPUT) and (original := name.removesuffix(OUTPUT) + EMBEDDING) in local_names[0]:
                catalogue.ties[name] = original

    layout = {"world_size": len(files), "tp": tp, "pp": pp, "dp": dp, "cp": len(files) // (tp * pp * dp)}
    layout.update(ep=first.args["expert_model_parallel_size"] or 1, vp=1)
    about = {"layout": layout, "samples": first.args["consumed_train_samples"], "optimizer": first.has_optimizer}
    stage_of = [file.parallel["pp_rank"] for file in files]
    found = Survey(catalogue, about, first.iteration, first.scope, stage_of, local_names)
    found.strided = {
        stages.shift_layer(n, offsets[stage]) for stage, each in enumerate(members) for n in each[0].strided
    }

    def listed(kind: str) -> str:
        names = (stages.shift_layer(n, offsets[f.parallel["pp_rank"]]) for f in files for n in getattr(f, kind))
        return ", ".join(dict.fromkeys(names))

    harms = {
        "saved whole in the compute dtype after an evaluation pass, so their fp32 masters are lost; the weights are "
        "taken as stored, and moments are matched by position": listed("gathered"),
        "cut across tensor- or expert-parallel ranks when the model was wrapped, so the run trained with equal "
        "slices of them, and that is what is read": ", ".join(placer.patchwork),
        "left out of the files by the model's own state_dict()": listed("lost"),
        "held by several pipeline stages; the first stage's copy is read": ", ".join(placer.repeated),
    }
    found.warnings = [f"these tensors were {harm}: {names}" for harm, names in harms.items() if names]
    if unmatched := listed("unmatched"):
        found.unavailable = f"Its moments have no names, and cannot be matched by position, for: {unmatched}."
        found.about["optimizer"] = False
        catalogue.tensors = {part: each for part, each in catalogue.tensors.items() if part == "model"}
    return found


def _layer_offsets(members: list[list[Summary]]) -> list[Counter[str]]:
    counts = [stages.count_layers(n for n, t in stage[0].tensors.items() if not t.is_buffer) for stage in members]
    args = members[0][0].args
    if args["noop_layers"] and len(members) > 1:  # such layers have no parameters, so they cannot be counted
        return [
            Counter(dict.fromkeys(each, stage * args["num_layers"] // len(members)))
            for stage, each in enumerate(counts)
        ]
    return stages.layer_offsets(counts)


class _Placer:
    def __init__(self, world: int, args: dict[str, Any], tp: int) -> None:
        self.holdings: list[list[tuple[str, Holding]]] = [[] for _ in range(world)]
        self.aliases: dict[str, str] = {}
        self.patchwork: dict[str, None] = {}
        self.repeated: dict[str, None] = {}
        self._seen: set[str] = set()
        self._tp, self._ep = tp, args["expert_model_parallel_size"] or 1
        self._expert_tp = args["expert_tensor_parallel_size"] or tp
        self._local_experts = (args["num_experts"] or 0) // self._ep

    def place_stage(self, stage: int, files: list[Summary], offsets: Counter[str]) -> dict[str, str]:
        tensors, names = files[0].tensors, {}
        for file in files:
            if odd := file.tensors.keys() ^ tensors.keys():
                raise CorruptCheckpoint(
                    f"{file.path}: a foreign file: it and {files[0].path} differ in {some(sorted(odd))}."
                )
        for name, local in tensors.items():
            shifted = stages.shift_layer(name, offsets)
            if local.is_buffer and (original := _second_name(name, files)):
                self.aliases[shifted] = stages.shift_layer(original, offsets)
                continue
            if shifted in self._seen and not local.is_buffer:
                if re.search(r"\.[0-9]+\.[^.]+\.", name):
                    raise Unsupported(
                        f"{files[0].path}: several stages have {name}, and their layers cannot be told apart."
                    )
                self.repeated[shifted] = None
            self._seen.add(shifted)
            names.update(dict.fromkeys(self._place(stage, files, name, shifted), name))
        return names

    def _place(self, stage: int, files: list[Summary], name: str, shifted: str) -> Iterator[str]:
        """Every rank trains with the tensor that its ZeRO group gathers, whatever its own TP or EP rank."""
        local, is_expert = files[0].tensors[name], stages.split_expert(name) is not None
        if re.search(r"experts\.weight[12]$", name) and self._tp * self._ep > 1:
            raise Unsupported(
                f"{files[0].path}: {name} packs several experts, which cannot be placed at TP or EP above 1."
            )
        size = (self._expert_tp if is_expert else self._tp) if local.dim is not None else 1
        total = sum(file.tensors[name].stop - file.tensors[name].start for file in files)
        groups: dict[int, list[tuple[int, Summary]]] = defaultdict(list)
        for position, file in enumerate(files):
            in_tp_unit = total == self._tp * math.prod(local.shape)
            groups[position if local.is_buffer else file.parallel["tp_rank"] * in_tp_unit].append((position, file))

        copies: Counter[tuple[int, int]] = Counter()
        for group in groups.values():
            roles = {self._role(position, file, size, is_expert) for position, file in group}
            if len(roles) > 1:
                self.patchwork[shifted] = None
            for slice_rank, expert_rank in sorted(roles):
                target = stages.shift_expert(shifted, expert_rank * self._local_experts)
                shape, region = tensor_parallel(local.shape, local.dim or 0, slice_rank, size, _stride(name, files[0]))
                copy = stage * len(files) + copies[slice_rank, expert_rank]  # the first copy is the one listed
                copies[slice_rank, expert_rank] += 1
                for _, file in group:
                    self._hold(file, target, file.tensors[name], shape, region, copy)
                yield target

    def _role(self, position: int, file: Summary, size: int, is_expert: bool) -> tuple[int, int]:
        if is_expert:
            return position % size, position // self._expert_tp % self._ep
        return file.parallel["tp_rank"] % size, 0

    def _hold(self, file: Summary, name: str, local: Local, shape: tuple[int, ...], region: Shard, copy: int) -> None:
        copies = Copies.INDEPENDENT if local.is_buffer else Copies.SHOULD_AGREE
        for part, dtype in local.dtypes.items():
            shard = region.narrow(local.start, local.stop)
            holding = Holding(part, dtype, DTYPES[dtype].itemsize, shape, shard, None, copies, copy)
            self.holdings[file.parallel["global_rank"]].append((name, holding))


def _stride(name: str, file: Summary) -> int:
    """A gated linear_fc1 holds [gate; up] on each TP rank, yet reports stride 1. It is twice as wide as linear_fc2."""
    local = file.tensors[name]
    if found := re.fullmatch(r"(.*)linear_fc1\.(?:weight|bias)([0-9]*)", name):
        second = file.tensors.get(f"{found[1]}linear_fc2.weight{found[2]}")
        if second and local.dim == 0 and local.shape[0] == 2 * second.shape[-1]:
            return 2
    return local.stride


def _second_name(name: str, files: list[Summary]) -> str | None:
    """The parameter that an entry without a shard info repeats on every rank, if any."""
    candidates = [c for c in files[0].twins.get(name, ()) if all(c in file.twins.get(name, ()) for file in files)]
    return candidates[0] if candidates and (len(files) > 1 or len(files[0].tensors[candidates[0]].shape) > 1) else None
