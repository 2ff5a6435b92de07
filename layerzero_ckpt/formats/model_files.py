"""The small files that make weights a model to serve: tokenizer, chat template, processor and generation settings.

A save holds them in rank 0's file. So they are verified, copied, pruned and uploaded with it.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from layerzero_ckpt.errors import CheckpointError, treat_as_corrupt
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.io.local import LocalPath
from layerzero_ckpt.io.locations import Location, is_url
from layerzero_ckpt.serialization.json_files import parse_json, require
from layerzero_ckpt.tensors.memory import as_bytes

GENERATION = "generation_config.json"
SOURCE_CONFIG = "config.json"  # of the folder that the files came from
HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")

_MOST_BYTES = 128 << 20
_FOLDER_FORMAT = "hf"  # as `discovery` names it
_RUN = "layerzero_run.json"
_TEMPLATES = "additional_chat_templates"
_VOCABULARY = (
    r"tokenizer\.json|.*\.(model|tiktoken|spm|bpe)|tokenizer\.model\..*|vocab\.txt|.*vocab.*\.json|tekken\.json"
)
_OF_TOKENIZER = re.compile(
    rf"{_VOCABULARY}|tokenizer.*|.*\.(jinja|codes)|merges\.txt"
    r"|(special_tokens_map|added_tokens|chat_template|normalizer)\.json"
)
# Every Python file goes along, since the tokenizer's and the model's code import their neighbours.
# DeepSpeed's converters do not.
_OTHERS = re.compile(r"(?!zero_to_).*\.py|.*processor.*\.json|(generation_)?config\.json")
_TOKENIZER_ARGUMENTS = ("tokenizer_name_or_path", "tokenizer_model")
_BASE_ARGUMENTS = ("pretrained_checkpoint", "load")


@dataclass(frozen=True)
class ModelFiles:
    """A model's small files, and what its run did with them.

    Attributes:
        files: Their contents, by the path in a model's folder.
        base: The Hugging Face folder that the run's weights came from.
        tokens: The special tokens of the run's tokenizer, as config.json names them.
        generation: The generation settings of the run's model, if it had any.
        has_own_tokenizer: Whether the run changed its tokenizer, so that no other folder's will do.
    """

    files: Mapping[str, bytes] = field(default_factory=dict)
    base: str | None = None
    tokens: Mapping[str, int] = field(default_factory=dict)
    generation: Mapping[str, Any] | None = None
    has_own_tokenizer: bool = False

    @property
    def has_tokenizer(self) -> bool:
        """Tell whether the files have a vocabulary, or the config of a tokenizer that needs none."""
        return any(re.fullmatch(_VOCABULARY, name) or name == "tokenizer_config.json" for name in self.files)

    def settings_in(self, name: str) -> dict[str, Any]:
        """Parse one of the JSON files. The result is empty if there is none."""
        with treat_as_corrupt(name):
            return dict(parse_json(self.files[name])) if name in self.files else {}

    def overlaid(self, files: Mapping[str, bytes]) -> ModelFiles:
        """Return the record with these files on top. The files of two tokenizers are never mixed."""
        own = dict(self.files)
        if ModelFiles(files).has_tokenizer and self.has_own_tokenizer:
            files = without_tokenizer(files)
        elif ModelFiles(files).has_tokenizer:
            own = without_tokenizer(own)
        return ModelFiles({**own, **files}, self.base, self.tokens, self.generation, self.has_own_tokenizer)

    def pack(self) -> dict[str, torch.Tensor] | None:
        """Return the form that a checkpoint stores, or None if there is nothing to keep."""
        run = {key: value for key, value in vars(self).items() if value and key != "files"}
        files = {**self.files, _RUN: json.dumps(run).encode()} if run else self.files
        packed = {}
        for name, content in files.items():
            packed[name] = torch.frombuffer(bytearray(zlib.compress(content, level=1)), dtype=torch.uint8)
        return packed or None

    @classmethod
    def unpack(cls, packed: Mapping[str, torch.Tensor]) -> ModelFiles:
        """Undo `pack`. Call it inside `treat_as_corrupt`. Files that a later release has added are passed over."""
        files = {}
        for name, tensor in packed.items():
            if name == _RUN or is_model_file(name):
                files[name] = _inflated(name, tensor)
        run = parse_json(files.pop(_RUN, b"{}"))
        tokens = dict(run.get("tokens", {}))
        return cls(files, run.get("base"), tokens, run.get("generation"), bool(run.get("has_own_tokenizer")))


def is_model_file(path: str) -> bool:
    """Tell whether a path in a model's folder is that of a small file which goes along with the weights."""
    name = path.removeprefix(f"{_TEMPLATES}/")
    if "/" in name or name.startswith("."):  # macOS keeps a file's attributes in ._NAME
        return False
    return bool(_OF_TOKENIZER.fullmatch(name) or _OTHERS.fullmatch(name))


def without_tokenizer(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the files that do not belong to the tokenizer or its chat templates."""
    return {name: content for name, content in files.items() if not _OF_TOKENIZER.fullmatch(name)}


def read_files(folder: Location) -> dict[str, bytes]:
    """Read the small files in a model's folder."""
    paths = []
    for name, entry in folder.entries().items():
        if not entry.is_folder:
            paths.append(name)
        elif name == _TEMPLATES:
            paths += [f"{name}/{inner}" for inner in (folder / name).names()]
    return {path: bytes((folder / path).read_all(_MOST_BYTES)) for path in paths if is_model_file(path)}


def files_of(checkpoint: Checkpoint) -> ModelFiles:
    """Find a checkpoint's files: in it, beside its weights, or else in the folders that its run named.

    Raises:
        CorruptCheckpoint: Those that it holds are damaged.
    """
    stored = stored_files(checkpoint)
    if stored is not None:
        return stored
    args = vars(checkpoint.args) if checkpoint.args else {}
    return files_named_by(args, [checkpoint.metadata.base, checkpoint.metadata.origin])


def stored_files(checkpoint: Checkpoint) -> ModelFiles | None:
    """Read the files that a checkpoint holds itself, if any."""
    if checkpoint.format == _FOLDER_FORMAT:
        return ModelFiles(read_files(checkpoint.location), str(checkpoint.location))
    packed = checkpoint.training_state("model_files").model_files
    if checkpoint.model_folder and not packed:
        return ModelFiles(read_files(checkpoint.model_folder))
    with treat_as_corrupt(checkpoint.location):
        return ModelFiles.unpack(packed) if packed else None


def files_named_by(args: Mapping[str, Any], bases: Iterable[object] = ()) -> ModelFiles:
    """Read the files in the base and in the tokenizer's folder that a run's arguments name, where those still are."""
    found = ModelFiles()
    for folder in filter(None, map(local_folder, [*bases, *map(args.get, _BASE_ARGUMENTS)])):
        if (folder / SOURCE_CONFIG).stat():
            found = ModelFiles(_readable_files(folder), str(folder))
            break
    folder_of_tokenizer = tokenizer_folder(args)
    return found.overlaid(_readable_files(folder_of_tokenizer)) if folder_of_tokenizer else found


def tokenizer_folder(args: Mapping[str, Any]) -> Location | None:
    """Find the Hugging Face folder of a run's tokenizer. An argument may name one file in it."""
    for place in map(args.get, _TOKENIZER_ARGUMENTS):
        is_file = isinstance(place, str) and os.path.isfile(place)
        folder = local_folder(os.path.dirname(os.path.abspath(str(place))) if is_file else place)
        if folder and any((folder / name).stat() for name in ("tokenizer_config.json", "tokenizer.json")):
            return folder
    return None


def local_folder(place: object, revision: str | None = None) -> Location | None:
    """Find a model's folder by its path, or by its name in the hub's cache. Nothing is downloaded."""
    if not isinstance(place, str | os.PathLike) or not str(place) or is_url(str(place)):
        return None
    if os.path.isdir(place):
        return LocalPath(os.path.abspath(place)) if os.access(place, os.R_OK | os.X_OK) else None
    may_be_name = HUB_NAME.fullmatch(str(place)) or "/" not in str(place)
    if not may_be_name or importlib.util.find_spec("huggingface_hub") is None:
        return None
    from huggingface_hub import try_to_load_from_cache

    for name in (SOURCE_CONFIG, "tokenizer_config.json"):
        with suppress(ValueError):  # no name that the hub allows
            file = try_to_load_from_cache(str(place), name, revision=revision)
            if isinstance(file, str):
                return LocalPath(os.path.dirname(file))
    return None


def _readable_files(folder: Location) -> dict[str, bytes]:
    """Read a folder that nobody has asked for by name. If that fails, the export says what it lacks."""
    try:
        return read_files(folder)
    except CheckpointError:
        return {}


def _inflated(name: str, tensor: torch.Tensor) -> bytes:
    stream = zlib.decompressobj()
    try:
        content = stream.decompress(as_bytes(tensor), _MOST_BYTES)
    except zlib.error as error:
        raise ValueError(f"{name}: {error}") from None
    require(stream.eof, name)
    return content
