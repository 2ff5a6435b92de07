"""The files of Megatron's `torch` format: mp_rank_<tp>_<pp>_<ep>/model_optim_rng.pt."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from layerzero_ckpt.errors import CorruptCheckpoint, Unsupported
from layerzero_ckpt.formats.discovery import MEGATRON_FOLDER_PREFIX
from layerzero_ckpt.formats.training_state import StoredState
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.megatron import experts
from layerzero_ckpt.models.megatron.arguments import PARALLEL_SIZES, Arguments, parallel_sizes
from layerzero_ckpt.models.megatron.expert_layout import ExpertLayout, ExpertShare
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.tensors import reader

Document = Mapping[str, Any]  # the dict in one file

LAYOUT_KEY = "layerzero_layout"  # in an output of ours without arguments: those that say how its experts are divided

_FILE = "model_optim_rng.pt"
_FOLDER = re.compile(MEGATRON_FOLDER_PREFIX + r"([0-9]{2,4})(?:_([0-9]{3,4}))?(?:_([0-9]{3,4}))?")
_MOST_EXPERT_RANKS = 4096  # damaged arguments may claim any number
# The files carry no id of their save, so these tell one run and moment from another.
_RUN_ARGUMENTS = (
    "seed",
    "world_size",
    "num_layers",
    "hidden_size",
    "consumed_train_samples",
    "lr",
    "save",
    "padded_vocab_size",
)


class FileRank(NamedTuple):
    """The ranks, in tensor, pipeline and expert parallelism, whose share a file has."""

    tp: int = 0
    pp: int = 0
    ep: int = 0


def file_path(rank: FileRank, *, pp: int, ep: int) -> str:
    """Return the path of a rank's file in an iteration's folder.

    It has only the kinds of parallelism that are in use.
    """
    folder = f"{MEGATRON_FOLDER_PREFIX}{rank.tp:02d}"
    if pp > 1:
        folder += f"_{rank.pp:03d}"
    if ep > 1:
        folder += f"_{rank.ep:03d}"
    return f"{folder}/{_FILE}"


@dataclass(frozen=True)
class MegatronFiles:
    """The open files of one save.

    Attributes:
        archives: All files, in the order of their names.
        documents: The dict in each.
        args: The run's arguments. Converters often store none.
        sizes: The size of each kind of parallelism, as from `parallel_sizes`.
    """

    folder: Location
    archives: Sequence[Archive]
    documents: Mapping[FileRank, Document]
    args: Arguments
    sizes: Mapping[str, int]

    @property
    def expert_layout(self) -> ExpertLayout:
        """Return how the experts are divided among the files."""
        return ExpertLayout.of(self.args, self.sizes["tp"], self.sizes["ep"])

    def dense_document(self, tp_rank: int, pp_rank: int) -> Document:
        """Return the dict of any file with this slice of the dense tensors.

        Raises `CorruptCheckpoint` if there is none.
        """
        ep_ranks = range(min(self.sizes["ep"], _MOST_EXPERT_RANKS))
        return self._any_of([FileRank(tp_rank, pp_rank, ep_rank) for ep_rank in ep_ranks])

    def expert_document(self, share: ExpertShare, pp_rank: int) -> Document:
        """Return the dict of any file with this slice of one group of experts. See `dense_document`."""
        holders = self.expert_layout.holders(share)
        return self._any_of([FileRank(tp_rank, pp_rank, ep_rank) for tp_rank, ep_rank in holders])

    def _any_of(self, ranks: Sequence[FileRank]) -> Document:
        for rank in ranks:
            if rank in self.documents:
                return self.documents[rank]
        path = file_path(ranks[0], pp=self.sizes["pp"], ep=self.sizes["ep"])
        raise CorruptCheckpoint(f"{self.folder / path}: the file is missing.")


def open_files(folder: Location) -> MegatronFiles:
    """Open all rank files in an iteration's folder.

    Raises:
        CorruptCheckpoint: A file is damaged, or is of another save than the others.
        Unsupported: The files' names do not tell which slice of the experts each has.
    """
    numbers_by_name = _rank_folders(folder)
    archives = _open_archives(folder, numbers_by_name)
    if len({len(numbers) for numbers in numbers_by_name.values()}) != 1:
        raise CorruptCheckpoint(f"{folder}: its mp_rank folders are not of one layout.")
    _require_one_save(archives)

    args = _arguments_in(archives[0]) or dict(archives[0].document.get(LAYOUT_KEY, {}))
    sizes = parallel_sizes(args)
    if PARALLEL_SIZES["tp"] not in args:
        has_no_stages = len(next(iter(numbers_by_name.values()))) == 2 and _are_expert_ranks(archives[:2])
        kinds = ("tp", "ep") if has_no_stages else FileRank._fields
        for kind, ranks in zip(kinds, zip(*numbers_by_name.values())):
            sizes[kind] = max(ranks) + 1
    documents = {}
    for (name, numbers), archive in zip(numbers_by_name.items(), archives):
        documents[_rank_of(folder / name, numbers, sizes)] = _unnested(archive.document)

    files = MegatronFiles(folder, archives, documents, args, sizes)
    if args.get("num_experts") and sizes["tp"] % files.expert_layout.slices:
        raise Unsupported(
            f"{folder}: its expert TP size does not divide its TP size, so the files' names do not tell which slice "
            "each holds.",
            remedy="Save with --ckpt-format torch_dist.",
        )
    return files


def _are_expert_ranks(archives: Sequence[Archive]) -> bool:
    """Tell expert ranks from pipeline stages, whose folders are named alike: they have the same routers."""
    first, *others = (_unnested(archive.document).get("model", {}) for archive in archives)
    if not others or first.keys() != others[0].keys() or not experts.count_experts(first):
        return False
    routers = [name for name in first if name.endswith(".router.weight")]
    return bool(routers) and all(reader.equal(name, first[name], others[0][name]) for name in routers)


def _rank_folders(folder: Location) -> dict[str, list[int]]:
    """Return the numbers in the name of each rank's folder."""
    numbers_by_name = {}
    for name in sorted(folder.names()):
        match = _FOLDER.fullmatch(name)
        if match:
            numbers_by_name[name] = [int(number) for number in match.groups() if number]
    return numbers_by_name


def _open_archives(folder: Location, rank_folders: Iterable[str]) -> list[Archive]:
    archives = []
    problems = []
    for name in rank_folders:
        try:
            archives.append(Archive(folder / name / _FILE))
        except CorruptCheckpoint as error:
            problems.append(str(error))
    if problems:
        raise CorruptCheckpoint(problems=problems)
    return archives


def _unnested(document: Document) -> Document:
    """Return a file's dict without a second level of nesting.

    `mm-convert layerzero_to_mm` stores the file's whole dict in the place of the weights.
    """
    inner = document.get("model")
    is_nested = isinstance(inner, Mapping) and "checkpoint_version" in inner and "model" in inner
    return inner if inner and is_nested else document


def _arguments_in(archive: Archive) -> Arguments:
    return StoredState.from_document(_unnested(archive.document)).arguments()


def _require_one_save(archives: Sequence[Archive]) -> None:
    """Raise unless all files are of one save. The majority tells which files are foreign."""
    runs = []
    for archive in archives:
        iteration = archive.document.get("iteration")
        args = _arguments_in(archive)
        runs.append(repr([iteration, *(args.get(name) for name in _RUN_ARGUMENTS)]))
    ((usual, _),) = Counter(runs).most_common(1)
    foreign = [archive.file for archive, run in zip(archives, runs) if run != usual]
    if foreign:
        raise CorruptCheckpoint(
            f"{format_list(foreign)}: a foreign file, with another iteration or arguments than the rest."
        )


def _rank_of(rank_folder: Location, numbers: Sequence[int], sizes: Mapping[str, int]) -> FileRank:
    kinds = [kind for kind in FileRank._fields if kind == "tp" or sizes[kind] > 1]
    ranks = dict(zip(kinds, numbers))
    if len(numbers) != len(kinds) or any(rank >= sizes[kind] for kind, rank in ranks.items()):
        layout = ", ".join(f"{kind.upper()} {sizes[kind]}" for kind in kinds)
        raise CorruptCheckpoint(f"{rank_folder}: a foreign folder: the save had {layout}.")
    return FileRank(**ranks)
