"""From any source to any target: checks the request, plans it, and publishes the output."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import fields

from ..errors import UsageError, log
from ..layout.catalogue import EMA, MODEL
from ..storage.locations import Location
from .checkpoint import Checkpoint
from .dcp.export import export_dcp
from .discovery import DCP, FULL, HF, folders, format_of
from .exporting import Export, Options, Progress
from .full import ENDINGS, export_full
from .hf.export import export_hf
from .layerzero.export import export_layerzero
from .megatron.export import export_megatron
from .opening import advising, open_offline
from .publishing import check_destination, publish
from .torch_dist.export import export_torch_dist

_EXPORTERS: dict[str, Callable[[Checkpoint, Options], Export]] = {
    "megatron": export_megatron,
    "torch-dist": export_torch_dist,
    "dcp": export_dcp,
    "hf": export_hf,
    "layerzero": export_layerzero,
}
_OPTIONS = {
    "full": {"prefix", "dtype"},
    "megatron": {"prefix", "dtype", "tp", "pp", "ep", "release", "transformer_impl", "like", "vocab_size"},
    "torch-dist": {"prefix", "dtype", "release", "transformer_impl", "like", "vocab_size"},
    "dcp": {"prefix", "dtype"},
    "hf": {"prefix", "dtype", "like", "max_shard_size", "vocab_size"},
    "layerzero": set(),
}


def check_request(target: str, destination: Location, options: Options) -> None:
    for option in fields(options):
        if option.name not in ("part", *_OPTIONS[target]) and getattr(options, option.name) != option.default:
            takers = " or ".join(name for name, taken in _OPTIONS.items() if option.name in taken)
            raise UsageError(f"--{option.name.replace('_', '-')} has no meaning for --to {target}, only for {takers}.")
    if target == FULL and not destination.name.endswith(ENDINGS):
        raise UsageError(
            f"{destination}: a full checkpoint's name must end in .safetensors or .pt. For a folder, choose its "
            "format with --to."
        )
    if target != FULL and options.part not in (None, MODEL, EMA):
        raise UsageError(f"--to {target} takes --part model or ema. Only --to full writes {options.part!r} alone.")


def convert(
    source: Location,
    destination: Location,
    target: str,
    options: Options,
    *,
    iteration: int | None,
    flag: str,
    force: bool,
    progress: Callable[[int], AbstractContextManager[Progress]],
    adjust: Callable[[Checkpoint, Options], Options] = lambda _, options: options,
) -> tuple[Checkpoint, Export]:
    """`flag` spells the choice of an iteration in advice. `adjust` settles options that depend on the source."""
    check_request(target, destination, options)
    check_destination(destination, is_file=target == FULL, force=force)
    checkpoint, found = open_offline(source, iteration, flag)
    with advising(found, flag):
        options = adjust(checkpoint, options)
        if target == FULL:
            export = export_full(checkpoint, options, destination.name)
        else:
            export = _EXPORTERS[target](checkpoint, options)
        with progress(export.nbytes) as advance:
            publish(export, destination, checkpoint.location, advance)
    if target in (DCP, HF) and (folders(destination) or format_of(destination) != target):
        log.warning("%s holds another checkpoint too, and layerzero-ckpt reads that one. Move one away.", destination)
    return checkpoint, export
