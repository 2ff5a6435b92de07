"""Reading a Hugging Face folder. One of a known family opens under Megatron's names."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from ...errors import CorruptCheckpoint, Mismatch, Unsupported, some
from ...layout.catalogue import MODEL
from ...storage import reader
from ...storage.archives import Archive
from ...storage.locations import Location
from ...storage.manifest import parsing, read_json
from ...storage.stored import Stored
from ..checkpoint import Checkpoint
from ..discovery import HF
from ..megatron.names import LOCAL, impl_of
from ..megatron.state import HF_CONFIG
from ..plain import PlainCheckpoint, label_records
from ..safetensors_file import read_safetensors
from .families import FAMILIES, WAN, family_of
from .rules import Config, Family
from .settings import arguments, complete, guess_family, with_tying

CONFIG = "config.json"
_HEAD = "lm_head.weight"
_JSON_BYTES = 64 << 20
# In the order in which the libraries look for them.
_WEIGHTS = [
    name + index
    for name in ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]


def read_config(folder: Location) -> tuple[Location, Config]:
    """Of a Diffusers pipeline, its transformer's."""
    file = next((f for f in (folder / CONFIG, folder / "transformer" / CONFIG) if f.stat()), None)
    if file is None:
        raise Mismatch(f"{folder} has no {CONFIG}. Name a Hugging Face model's folder.")
    if not isinstance(config := read_json(file, _JSON_BYTES), dict):
        raise CorruptCheckpoint(f"{file}: not a model's configuration.")
    return file.parent, config


def as_described(like: Location, tensors: dict[str, Stored]) -> tuple[Config, dict[str, Stored]]:
    """Megatron's arguments for the model in a folder, and the tensors under its names if they have the library's."""
    folder, config = read_config(like)
    if (family := family_of(config)) is None:
        raise Unsupported(f"{folder}: {_unknown(config)}")
    with parsing(folder / CONFIG):
        config = complete(family, config)
        if guess_family(tensors, {}) is None and impl_of(tensors) is None:
            config, tensors = in_our_names(family, config, tensors)
        return vars(arguments(family, config)[0]), tensors


def require_family(checkpoint: Checkpoint) -> None:
    if why := checkpoint.about.get("unmapped"):
        raise Unsupported(f"{checkpoint.location} cannot be given Megatron's names: {why}")


def _unknown(config: Config) -> str:
    kind = config.get("model_type") or config.get("_class_name")
    return f"its family, {kind!r}, is none of {some(family.name for family in FAMILIES)}."


def open_native(folder: Location) -> PlainCheckpoint:
    checkpoint, entries = PlainCheckpoint(folder, HF, {}), folder.entries()
    lone = [name for name in entries if name.endswith(".safetensors") and "-of-" not in name]
    if (entry := next((name for name in _WEIGHTS if name in entries), lone[0] if len(lone) == 1 else None)) is None:
        raise CorruptCheckpoint(f"{folder} has none of {some(_WEIGHTS[:4])}. Copy or download it again.")
    listed: dict[str, str] = {}
    with parsing(folder / entry):
        if entry.endswith(".json"):
            listed = dict(read_json(folder / entry, _JSON_BYTES)["weight_map"])
        files = [folder.inside(name, folder / entry) for name in dict.fromkeys(listed.values())] or [folder / entry]
    tensors, problems = checkpoint.tensors[MODEL], []
    for file in files:
        try:
            found = _read_weights(checkpoint, file)
        except CorruptCheckpoint as error:
            problems.append(str(error))
            continue
        if twice := [name for name in found if name in tensors]:
            problems.append(f"{file}: a foreign file: another shard has {some(twice)} too.")
        tensors.update(found)
    if not problems and (missing := [name for name in listed if name not in tensors]):
        problems.append(f"{folder / entry} lists {some(missing)}, which its files lack.")
    if problems:
        raise CorruptCheckpoint("\n".join(problems))
    return checkpoint


def _read_weights(checkpoint: PlainCheckpoint, file: Location) -> dict[str, Stored]:
    if file.name.endswith(".safetensors"):
        return read_safetensors(file)
    checkpoint.archives.append(archive := Archive(file))
    with parsing(file):
        label_records(archive.document)
        return {name: value for name, value in archive.document.items() if isinstance(value, Stored)}


def in_our_names(family: Family, config: Config, tensors: Mapping[str, Stored]) -> tuple[Config, dict[str, Stored]]:
    """Also the configuration, corrected if a head that it calls tied has values of its own."""
    own = {name: stored for name, stored in tensors.items() if not re.fullmatch(family.derived, name)}
    if not any(name.startswith(family.base) for name in own):
        own = {name if name == _HEAD else family.base + name: stored for name, stored in own.items()}
    if config.get("tie_word_embeddings") and _HEAD in own:
        embedding = f"{family.rules[0].theirs[0]}.weight"
        if reader.equal(_HEAD, own[_HEAD], own.setdefault(embedding, own[_HEAD])):
            del own[_HEAD]
        else:
            config = {**config, "tie_word_embeddings": False}
    return config, family.to_ours(with_tying(config), own)


def open_hf(folder: Location) -> Checkpoint:
    native, (_, stored) = open_native(folder), read_config(folder)
    saved: dict[str, Any] = {HF_CONFIG: json.dumps(stored)}
    checkpoint = PlainCheckpoint(folder, HF, native.tensors)
    checkpoint.native, checkpoint.archives, checkpoint.saved = native, native.archives, saved
    if (family := family_of(stored)) is None:
        checkpoint.about["unmapped"] = _unknown(stored)
        return checkpoint
    with parsing(folder / CONFIG):
        try:
            config, tensors = in_our_names(family, complete(family, stored), native.tensors[MODEL])
        except Mismatch as error:  # such as a classifier's head: still good for a plain PyTorch job
            checkpoint.about["unmapped"] = str(error)
            checkpoint.warnings.append(f"it is read under its own names, since {error}")
            return checkpoint
        saved["args"], lost = arguments(family, config)
    checkpoint.tensors = {MODEL: tensors}
    checkpoint.about["family"] = family.name
    if family is not WAN:
        checkpoint.about["transformer_impl"] = LOCAL
    if lost:
        checkpoint.warnings.append(f"Megatron's arguments cannot express its {some(lost)}: set up the model to match")
    return checkpoint
