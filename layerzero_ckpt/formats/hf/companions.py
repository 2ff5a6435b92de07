"""The files beside a Hugging Face model's weights that an export takes along: tokenizer, processor and code."""

from __future__ import annotations

import re

from layerzero_ckpt.formats.export_plan import Writer, constant
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.models.mapping.operations import Config

_MOST_BYTES = 128 << 20
_TEMPLATES = "additional_chat_templates"
# Every Python file goes along, since the tokenizer's and the model's code import their neighbours.
_COMPANION = re.compile(
    r"tokenizer.*|.*\.(model|tiktoken|jinja|spm|bpe|codes|py)|merges\.txt|vocab\.(json|txt)|.*(processor|vocab).*\.json"
    r"|(special_tokens_map|added_tokens|generation_config|chat_template|tekken|normalizer)\.json"
)


def has_model_code(config: Config) -> bool:
    """Whether a config's folder brings its own classes for the model, which may compute anything."""
    auto_classes = config.get("auto_map") or ()
    return any(name.startswith("AutoModel") or name == "AutoConfig" for name in auto_classes)


def companion_files(folder: Location) -> dict[str, Writer]:
    """Read the companions in a model's folder, and give a writer for each, by its path in that folder."""
    files: dict[str, Writer] = {}
    for name, entry in folder.entries().items():
        if entry.is_folder and name == _TEMPLATES:
            for inner_name, writer in companion_files(folder / name).items():
                files[f"{name}/{inner_name}"] = writer
        elif not entry.is_folder and not name.startswith("._") and _COMPANION.fullmatch(name):
            files[name] = constant((folder / name).read_all(_MOST_BYTES))
    return files
