"""layerzero-ckpt convert"""

import enum
import functools
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from ..errors import UsageError, human_size
from .output import ITERATION_FLAG, Iteration, Json, Source, progress, say, say_json

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_MEGATRON, _HF = "For --to megatron", "For --to hf"


class Target(str, enum.Enum):
    FULL = "full"
    MEGATRON = "megatron"
    TORCH_DIST = "torch-dist"
    DCP = "dcp"
    HF = "hf"
    LAYERZERO = "layerzero"


class Impl(str, enum.Enum):
    LOCAL = "local"
    TE = "transformer_engine"


def _degree(kind: str) -> object:
    return typer.Option(min=1, help=f"The {kind}-parallel size; by default the source's.", rich_help_panel=_MEGATRON)


def run(
    source: Source,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A .safetensors or .pt file, or a folder.")],
    to: Annotated[Target, typer.Option(help="The format to write.")] = Target.FULL,
    part: Annotated[str | None, typer.Option(help="model, ema, or an optimizer state such as exp_avg.")] = None,
    iteration: Iteration = None,
    prefix: Annotated[str | None, typer.Option(help="Remove this prefix from the names.")] = None,
    dtype: Annotated[str | None, typer.Option(help="bf16, fp16, fp32 or fp64; by default as stored.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite an earlier output.")] = False,
    tp: Annotated[int | None, _degree("tensor")] = None,
    pp: Annotated[int | None, _degree("pipeline")] = None,
    ep: Annotated[int | None, _degree("expert")] = None,
    release: Annotated[
        bool, typer.Option("--release", help="Write release/, which starts a new run.", rich_help_panel=_MEGATRON)
    ] = False,
    transformer_impl: Annotated[
        Impl | None, typer.Option(help="How to spell names; by default as the source.", rich_help_panel=_MEGATRON)
    ] = None,
    like: Annotated[
        str | None, typer.Option(metavar="DIR", help="A Hugging Face folder to take settings and tokenizer files from.")
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most in one file; by default 5GB.", rich_help_panel=_HF)
    ] = None,
    vocab_size: Annotated[
        int | None, typer.Option(min=1, help="The tokenizer's size, where the source does not record it.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a checkpoint in another format or layout, in one process and bounded memory."""
    if dtype is not None and dtype not in (*_DTYPES, *_DTYPES.values()):
        raise UsageError(f"--dtype {dtype} is not one of {', '.join(_DTYPES)}.")
    shard_size = None if max_shard_size is None else _size(max_shard_size)

    import torch

    from ..formats.converting import convert
    from ..formats.exporting import Options
    from ..storage.locations import locate

    options = Options(
        part=part,
        prefix=(prefix or "").rstrip(".") or None,
        dtype=getattr(torch, _DTYPES.get(dtype, dtype)) if dtype else None,
        tp=tp,
        pp=pp,
        ep=ep,
        release=release,
        transformer_impl=transformer_impl.value if transformer_impl else None,
        like=None if like is None else locate(like),
        max_shard_size=shard_size,
        vocab_size=vocab_size,
    )
    output, bar = locate(destination), functools.partial(progress, "Converting")
    with unwinding_on_sigterm():
        checkpoint, export = convert(
            locate(source),
            output,
            to.value,
            options,
            iteration=iteration,
            flag=ITERATION_FLAG,
            force=force,
            progress=bar,
        )
    if as_json:
        origin = {"source": str(checkpoint.location), "format": checkpoint.format, "iteration": checkpoint.iteration}
        written = {"tensors": export.tensors, "bytes": export.nbytes, "files": [p or output.name for p in export.files]}
        say_json({**origin, "destination": str(output), "to": to.value, **written})
    else:
        say(f"Wrote {output}: {export.tensors} tensors, {human_size(export.nbytes)}, from {checkpoint.location}.")


def _size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([KMGT])(I?))?B?", text.strip().upper())
    size = int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " ")) if found else 0
    if size < 1:
        raise UsageError(f"--max-shard-size {text} is not a size. Write it like 5GB, 500MB or 2GiB.")
    return size


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """A scheduler's time limit then leaves no half-written output behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
