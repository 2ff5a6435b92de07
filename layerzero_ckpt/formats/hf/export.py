"""Writing a folder that from_pretrained loads."""

from __future__ import annotations

import functools
import json
import re
from collections import Counter

from ...errors import Mismatch, log, some
from ...layout.catalogue import MODEL
from ...layout.stages import EMBEDDING, OUTPUT
from ...storage import reader
from ...storage.locations import Location
from ...storage.manifest import parsing
from ...storage.stored import Stored
from ..checkpoint import Checkpoint
from ..discovery import HF
from ..exporting import Export, Options, Progress, Writer, constant, payloads, select, size_of
from ..megatron.model import untie, vocabulary
from ..megatron.names import LOCAL, respell
from ..megatron.state import HF_CONFIG
from ..safetensors_file import check_storable, write_safetensors
from .families import FAMILIES, GPT2, WAN, family_of
from .reading import CONFIG, in_our_names, open_native, read_config, require_family
from .rules import Config, Family
from .settings import arguments, complete, guess_family, language_settings, wan_settings, with_tying

_SHARD_BYTES = 5 * 10**9
_WEIGHT_FILES = r"(model|diffusion_pytorch_model|pytorch_model)(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?"
_COMPANIONS = re.compile(
    r"tokenizer.*|.*\.(model|tiktoken|jinja)|merges\.txt|vocab\.(json|txt)|tokenization_\w+\.py"
    r"|(special_tokens_map|added_tokens|generation_config|chat_template|preprocessor_config)\.json"
)
_STALE = ("_name_or_path", "transformers_version", "quantization_config", "auto_map")


def export_hf(checkpoint: Checkpoint, options: Options) -> Export:
    like: Location | None = None
    base: Config = {}
    if options.like or checkpoint.format == HF:
        like, base = read_config(options.like or checkpoint.location)
    elif carried := checkpoint.values(HF_CONFIG).get(HF_CONFIG):
        with parsing(checkpoint.location):
            base = dict(json.loads(carried))
    tensors = select(checkpoint, options, inside_only=True)
    if like and not _has_rules(base):
        config, tensors = dict(base), _unchanged(tensors, like)
    else:
        require_family(checkpoint)
        with parsing(like / CONFIG if like else checkpoint.location):
            config, tensors = _translated(checkpoint, options, tensors, base)
    check_storable(tensors)
    if "_class_name" not in config:
        sizes = Counter[str]()
        for stored in tensors.values():
            sizes[str(stored.dtype).removeprefix("torch.")] += stored.numel * stored.dtype.is_floating_point
        config["torch_dtype"] = config["dtype"] = sizes.most_common(1)[0][0]

    files: dict[str, Writer] = {}
    for name, entry in like.entries().items() if like else ():
        if like and _COMPANIONS.fullmatch(name) and not entry.is_folder:
            files[name] = constant((like / name).read_all(128 << 20))
    stem = "diffusion_pytorch_model" if "_class_name" in config else "model"
    files |= _weight_files(stem, tensors, options.max_shard_size or _SHARD_BYTES)
    files[CONFIG] = _json(config)
    return Export(files, len(tensors), size_of(tensors), _WEIGHT_FILES)


def _has_rules(config: Config) -> bool:
    """Not for another head, such as a classifier's, on a known family."""
    family = family_of(config)
    heads = [name for name in config.get("architectures") or () if "For" in str(name)]
    return family is not None and (not heads or family.architecture in heads)


def _json(value: object) -> Writer:
    return constant(json.dumps(value, indent=2, sort_keys=True).encode() + b"\n")


def _weight_files(stem: str, tensors: dict[str, Stored], limit: int) -> dict[str, Writer]:
    def write(shard: dict[str, Stored], file: Location, progress: Progress) -> None:
        write_safetensors(file, payloads(shard, progress))

    shards: list[dict[str, Stored]] = [{}]
    filled = 0
    for name, stored in tensors.items():
        if shards[-1] and filled + stored.nbytes > limit:
            shards.append({})
            filled = 0
        shards[-1][name] = stored
        filled += stored.nbytes
    if len(shards) == 1:
        return {f"{stem}.safetensors": functools.partial(write, tensors)}
    named = {f"{stem}-{i:05d}-of-{len(shards):05d}.safetensors": shard for i, shard in enumerate(shards, 1)}
    places = {name: file for file, shard in named.items() for name in shard}
    index = _json({"metadata": {"total_size": size_of(tensors)}, "weight_map": places})
    return {
        **{file: functools.partial(write, each) for file, each in named.items()},
        f"{stem}.safetensors.index.json": index,
    }


def _unchanged(tensors: dict[str, Stored], like: Location) -> dict[str, Stored]:
    """For a model of any family that was trained under the library's own names."""
    theirs = open_native(like).tensors[MODEL]
    kept = {name: stored for name, stored in tensors.items() if name in theirs and theirs[name].shape == stored.shape}
    odd = [name for name in theirs if name not in kept]
    for name, stored in tensors.items():
        if name not in theirs and not any(reader.equal(name, stored, other) for other in kept.values()):  # tied
            odd.append(name)
    if odd:
        raise Mismatch(
            f"{like} is no model that has rules ({some(family.name for family in FAMILIES)}), so the source must have "
            f"the same names and shapes. They differ in {some(odd)}."
        )
    return kept


def _translated(
    checkpoint: Checkpoint, options: Options, tensors: dict[str, Stored], base: Config
) -> tuple[Config, dict[str, Stored]]:
    args = dict(vars(checkpoint.args)) if checkpoint.args else {}
    tensors = {respell(name, LOCAL): stored for name, stored in tensors.items()}
    guessed = guess_family(tensors, args)
    if family := family_of(base):
        base = {key: value for key, value in complete(family, base).items() if key not in _STALE}
        if guessed is None:  # trained under the library's own names
            base, tensors = in_our_names(family, base, tensors)
            args = {}
        if "num_attention_heads" not in args:
            args = vars(arguments(family, base)[0])
    elif (family := guessed) is None:
        tops = some(dict.fromkeys(name.partition(".")[0] for name in tensors))
        raise Mismatch(
            f"{checkpoint.location} is no model of a known family ({some(each.name for each in FAMILIES)}). Its names "
            f"start with {tops}: remove a wrapper's prefix with --prefix, or name the model's folder with --like."
        )
    elif family is not WAN and "num_attention_heads" not in args:
        raise Mismatch(f"{checkpoint.location} does not record the model's settings. Name its folder with --like.")

    try:
        if family is WAN:
            shape, behaviour = wan_settings(tensors, base), Config()
        else:
            untie(tensors, args)
            shape, behaviour = language_settings(family, tensors, args)
    except KeyError as error:
        raise Mismatch(f"{checkpoint.location} is no {family.name} model: it lacks {error}.") from None
    config = _merged(family, base, shape, behaviour)
    if family is WAN:
        config.update(_class_name=family.architecture)
    else:
        if args.get("rope_scaling_type") and not config.get("rope_scaling"):
            raise Mismatch(f"The model has {args['rope_scaling_type']} RoPE scaling. Give its settings with --like.")
        size = config["vocab_size"] = _vocabulary(args, options, tensors[EMBEDDING].shape[0], base)
        tensors.update((name, tensors[name].with_rows(size)) for name in (EMBEDDING, OUTPUT) if name in tensors)
        config.update(model_type=family.name, architectures=[family.architecture])
        if not base:  # the library's defaults name tokens of another vocabulary
            config.update(bos_token_id=None, eos_token_id=None)
    return config, family.to_theirs(with_tying(config), tensors)


def _merged(family: Family, base: Config, shape: Config, behaviour: Config) -> Config:
    """What the checkpoint knows wins over `base`, since that is what was trained."""
    if odd := [
        f"{key} is {base[key]}, not {value}" for key, value in shape.items() if base.get(key) not in (None, value)
    ]:
        raise Mismatch(f"--like describes another model than the source: its {some(odd)}.")
    if family is not GPT2 and "max_position_embeddings" in base:  # with RoPE, no more than a training length
        behaviour.pop("max_position_embeddings", None)
    if behaviour.get("activation_function") == "gelu_new" and base.get("activation_function") not in (None, "gelu"):
        del behaviour["activation_function"]  # another name for the same function, or one that Megatron lacks
    for key, value in behaviour.items():
        if base.get(key, value) != value:
            log.warning("%s is %s, as in the checkpoint, and not %s.", key, value, base[key])
    return {**family.defaults, **base, **shape, **behaviour}


def _vocabulary(args: Config, options: Options, rows: int, base: Config) -> int:
    """Never fewer rows than the run had tokens."""
    real = vocabulary(args, options, rows)
    if options.vocab_size or (real and real > base.get("vocab_size", 0)):
        return options.vocab_size or real or rows
    if "vocab_size" not in base:
        log.warning(
            "The source does not record its tokenizer's size, so all %d rows are kept, with any padding. Pass --like "
            "or --vocab-size to trim it.",
            rows,
        )
    elif base["vocab_size"] > rows:
        log.warning("The vocabulary is padded with zeros from %d rows to the %d of --like.", rows, base["vocab_size"])
    return int(base.get("vocab_size", rows))
