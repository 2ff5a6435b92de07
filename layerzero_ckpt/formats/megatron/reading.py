"""Reading the weights in Megatron's `torch` format: mp_rank_*/model_optim_rng.pt."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from typing import Any

from ...errors import CorruptCheckpoint, Mismatch, Unsupported, some
from ...layout import stages
from ...layout.catalogue import EMA, MODEL
from ...layout.stages import EMBEDDING, OUTPUT
from ...storage import reader
from ...storage.archives import Archive
from ...storage.locations import Location
from ...storage.manifest import parsing
from ...storage.stored import Stored
from ...storage.values import decode
from ..discovery import MEGATRON
from ..plain import EXTRA_STATE, PlainCheckpoint, is_empty, label_records
from .layout import rank_folder, split_of
from .state import adopt, arguments_of, place_of, sizes_of

FILE = "model_optim_rng.pt"
_FOLDER = re.compile(r"mp_rank_([0-9]{2,4})(?:_([0-9]{3,4}))?(?:_([0-9]{3,4}))?")
_PACKED = re.compile(r"experts\.(weight[12]|linear_fc[12]\.weight)$")
_RUN = ("seed", "world_size", "num_layers", "hidden_size", "consumed_train_samples", "lr", "save", "padded_vocab_size")
_Rank = tuple[int, int, int]  # tp, pp, ep


class MegatronCheckpoint(PlainCheckpoint):
    def __init__(self, folder: Location) -> None:
        super().__init__(folder, MEGATRON, {})
        with parsing(folder):
            self._open_files()
            first = self._documents[0, 0, 0]
            self._read_part(MODEL, "model")
            if any(key.startswith("ema_model") for key in first):
                self._read_part(EMA, "ema_model")
            adopt(self, first, self._sizes)
        if "optimizer" in first:
            self.unavailable = (
                "Megatron's torch format stores optimizer state without names. To keep it, save with --ckpt-format "
                "torch_dist, and with --dist-ckpt-optim-fully-reshardable if the optimizer is distributed."
            )

    def values(self, *keys: str, rank: int = 0) -> dict[str, Any]:
        found = super().values(*keys)
        tp_rank, pp_rank, _ = place_of(self, rank)
        own = self._documents.get((tp_rank, pp_rank, 0), {})
        if "rng_state" in keys and "rng_state" in own and self._sizes["ep"] == 1:  # expert ranks have their own
            found["rng_state"] = decode(own["rng_state"], "rng_state")
        return found

    def _open_files(self) -> None:
        listed = {
            name: [int(number) for number in found.groups() if number]
            for name in sorted(self.location.entries())
            if (found := _FOLDER.fullmatch(name))
        }
        opened, problems = {}, []
        for name in listed:
            try:
                opened[name] = Archive(self.location / name / FILE)
            except CorruptCheckpoint as error:
                problems.append(str(error))
        if problems or len({len(numbers) for numbers in listed.values()}) != 1:
            raise CorruptCheckpoint(
                "\n".join(problems) or f"{self.location}: its mp_rank folders are not of one layout."
            )
        self.archives = list(opened.values())
        self._check_one_save()
        self._args, numbers = arguments_of(self.archives[0].document), list(listed.values())
        sizes = self._sizes = sizes_of(self._args)
        if "tensor_model_parallel_size" not in self._args:  # converters often store no arguments
            sizes.update(zip(("tp", "pp", "ep"), (max(column) + 1 for column in zip(*numbers))))
        kinds = [kind for kind in ("tp", "pp", "ep") if kind == "tp" or sizes[kind] > 1]
        self._documents: dict[_Rank, dict[str, Any]] = {}
        for name, place in listed.items():
            if len(place) != len(kinds) or any(rank >= sizes[kind] for kind, rank in zip(kinds, place)):
                layout = ", ".join(f"{kind.upper()} {sizes[kind]}" for kind in kinds)
                raise CorruptCheckpoint(f"{self.location / name}: a foreign folder: the save had {layout}.")
            at = dict(zip(kinds, place))
            self._documents[at["tp"], at.get("pp", 0), at.get("ep", 0)] = opened[name].document
        self._expert_tp = int(self._args.get("expert_tensor_parallel_size") or sizes["tp"])
        if self._args.get("num_experts") and sizes["tp"] % self._expert_tp:
            raise Unsupported(
                f"{self.location}: its expert TP size does not divide its TP size, so the files' names do not tell "
                "which slice each holds. Save with --ckpt-format torch_dist."
            )
        self._document(0, 0, 0)

    def _check_one_save(self) -> None:
        """The files carry no id of their save."""
        runs = [
            repr([each.document.get("iteration"), *map(arguments_of(each.document).get, _RUN)])
            for each in self.archives
        ]
        usual = Counter(runs).most_common(1)[0][0]
        if odd := [each.file for each, run in zip(self.archives, runs) if run != usual]:
            raise CorruptCheckpoint(f"{some(odd)}: a foreign file, with another iteration or arguments than the rest.")

    def _document(self, tp_rank: int, pp_rank: int, ep_rank: int | None) -> dict[str, Any]:
        """A file with this slice of the dense tensors, or with this slice of one expert rank's."""
        tp, pp, ep = (self._sizes[kind] for kind in ("tp", "pp", "ep"))
        if ep_rank is None:
            places = [(tp_rank, pp_rank, rank) for rank in range(min(ep, 4096))]
        else:
            places = [(rank, pp_rank, ep_rank) for rank in range(tp_rank, tp, self._expert_tp)]
        if (found := next((self._documents[at] for at in places if at in self._documents), None)) is None:
            folder = rank_folder(tp_rank, pp_rank if pp > 1 else None, (ep_rank or 0) if ep > 1 else None)
            raise CorruptCheckpoint(f"{self.location / folder / FILE}: the file is missing.")
        return found

    def _chunk(self, document: dict[str, Any], key: str) -> dict[str, Any]:
        chunk: dict[str, Any] = document[key]
        if any(isinstance(value, dict) and not name.endswith(EXTRA_STATE) for name, value in chunk.items()):
            raise Unsupported(
                f"{self.location} holds Megatron's legacy model classes. Convert it to Megatron Core first, with "
                "Megatron's tools/checkpoint/convert.py."
            )
        return chunk

    def _read_part(self, part: str, key: str) -> None:
        first = self._documents[0, 0, 0]
        keys = (
            [key] if key in first else list(itertools.takewhile(first.__contains__, (f"{key}{i}" for i in range(999))))
        )
        if not keys:
            raise CorruptCheckpoint(f"{self.archives[0].file} holds no weights: it has no {key!r}.")
        self._sizes["vp"] = len(keys)
        for document, each in itertools.product(self._documents.values(), keys):
            label_records(self._chunk(document, each))
        order = [(each, stage) for each in keys for stage in range(min(self._sizes["pp"], len(self._documents) + 1))]
        counts = [stages.count_layers(self._document(0, stage, None)[each]) for each, stage in order]
        offsets = stages.layer_offsets(counts)
        if self._args.get("noop_layers"):  # MindSpeed's; they have no parameters, so they cannot be counted
            step = self._args["num_layers"] // len(order)
            offsets = [Counter(dict.fromkeys(count, number * step)) for number, count in enumerate(counts)]
        tensors = self.tensors.setdefault(part, {})
        tied = not self._args.get("untie_embeddings_and_output_weights", True)
        for (each, stage), shift in zip(order, offsets):
            held = self._stage(each, stage)
            if tied and self._args.get("mtp_num_layers") and EMBEDDING in held:
                held.pop(OUTPUT, None)  # never trained: the stage's copy of the embedding serves as the head
            for local, stored in held.items():
                name = stages.shift_layer(local, shift)
                if name in tensors and not reader.equal(name, stored, tensors[name]):
                    raise Unsupported(f"{self.location}: stages have different {name}, and cannot be told apart.")
                tensors[name] = stored
            if part == MODEL and self._args.get("fp8"):
                for name, value in self._document(0, stage, None)[each].items():
                    if name.endswith(EXTRA_STATE) and isinstance(value, Stored) and not is_empty(value):
                        self.extras[stages.shift_layer(name, shift)] = value
        if tied:
            for name in tensors:
                if name.endswith(OUTPUT) and (original := name.removesuffix(OUTPUT) + EMBEDDING) in tensors:
                    self.ties[name] = original

    def _stage(self, key: str, stage: int) -> dict[str, Stored]:
        """One stage's whole tensors, under its own layer numbers."""
        tp, ep = self._sizes["tp"], self._sizes["ep"]
        found = self._joined([self._document(rank, stage, None)[key] for rank in range(tp)], experts=False)
        names = list(self._document(0, stage, None)[key])
        if tp * ep > 1 and (packed := [name for name in names if _PACKED.search(name) and "shared_" not in name]):
            raise Unsupported(
                f"{self.location}: {packed[0]} packs several experts. Save with --ckpt-format torch_dist."
            )
        if local := max((each[1] + 1 for each in map(stages.split_expert, names) if each), default=0):
            for ep_rank in range(ep):
                chunks = [self._document(rank, stage, ep_rank)[key] for rank in range(self._expert_tp)]
                joined = self._joined(chunks, experts=True)
                found.update((stages.shift_expert(name, ep_rank * local), each) for name, each in joined.items())
        return found

    def _joined(self, chunks: list[dict[str, Any]], *, experts: bool) -> dict[str, Stored]:
        slices: dict[str, list[Stored]] = defaultdict(list)
        for name, value in (item for chunk in chunks for item in chunk.items()):
            is_tensor = isinstance(value, Stored) and not name.endswith(EXTRA_STATE)
            if is_tensor and bool(stages.split_expert(name)) == experts:
                slices[name].append(value)
        if odd := [n for n, each in slices.items() if [t.shape for t in each] != [each[0].shape] * len(chunks)]:
            raise CorruptCheckpoint(f"{self.location}: the tensor-parallel ranks' files differ in {some(odd)}.")
        joined, unknown = {}, []
        for name, each in slices.items():
            split = split_of(name, chunks[0])
            if (split is None or split.dim is None) and not all(reader.equal(name, each[0], t) for t in each[1:]):
                if split is None:
                    unknown.append(name)
                else:
                    self.warnings.append(f"{name} differs between tensor-parallel ranks; the first rank's is read")
            try:
                joined[name] = split.join(each) if split else each[0]
            except Mismatch as error:
                raise CorruptCheckpoint(f"{self.location}: {name}: {error}.") from None
        if unknown:
            raise Unsupported(
                f"{self.location}: the files do not say how these tensors were cut for tensor parallelism: "
                f"{some(unknown)}. Save with --ckpt-format torch_dist, or with `import patches`."
            )
        return joined
