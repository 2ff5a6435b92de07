"""layerzero-ckpt convert: write a checkpoint in another format or layout."""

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

from layerzero_ckpt.cli.averaging import AverageLast, AverageWith, Weights, choose_sources
from layerzero_ckpt.cli.output import ITERATION_FLAG, Iteration, Json, Source, progress, say, say_json
from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.messages import human_size

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_SIZE = re.compile(r"(?P<number>[0-9]{1,18}(?:\.[0-9]+)?) ?(?:(?P<prefix>[KMGT])(?P<binary>I?))?B?")
_SIZE_EXPONENTS = {None: 0, "K": 1, "M": 2, "G": 3, "T": 4}


class OutputFormat(str, enum.Enum):
    """The values of --to."""

    FULL = "full"
    MEGATRON = "megatron"
    TORCH_DIST = "torch-dist"
    DCP = "dcp"
    HF = "hf"
    PEFT = "peft"
    LAYERZERO = "layerzero"


class TransformerImpl(str, enum.Enum):
    """The values of --transformer-impl: Megatron's two sets of layer names."""

    LOCAL = "local"
    TRANSFORMER_ENGINE = "transformer_engine"


class ExpertForm(str, enum.Enum):
    """The values of --experts."""

    SEPARATE = "separate"
    PACKED = "packed"
    TP_EXTEND_EP = "tp-extend-ep"


class Trainer(str, enum.Enum):
    """The values of --trainer."""

    MINDSPEED_MM = "mindspeed-mm"
    MINDSPEED_LLM = "mindspeed-llm"
    PYTORCH = "pytorch"


def _parallel_size_option(kind: str) -> object:
    return typer.Option(
        min=1, metavar="N", help=f"For megatron and torch-dist: the {kind}-parallel size; by default the source's."
    )


def run(
    source: Source,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A .safetensors or .pt file, or a folder.")],
    to: Annotated[OutputFormat, typer.Option(help="The format to write; see the list below.")] = OutputFormat.FULL,
    part: Annotated[
        str | None, typer.Option(metavar="NAME", help="model, ema, or an optimizer state such as exp_avg.")
    ] = None,
    iteration: Iteration = None,
    prefix: Annotated[str | None, typer.Option(metavar="NAME", help="Remove this prefix from the names.")] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="bf16, fp16, fp32 or fp64; by default as stored.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite an earlier output.")] = False,
    tp: Annotated[int | None, _parallel_size_option("tensor")] = None,
    pp: Annotated[int | None, _parallel_size_option("pipeline")] = None,
    ep: Annotated[int | None, _parallel_size_option("expert")] = None,
    expert_tp: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="For megatron: the experts' TP size; by default --tp.")
    ] = None,
    experts: Annotated[
        ExpertForm | None,
        typer.Option(help="For megatron, full and dcp: packed is for --moe-grouped-gemm; by default the source's."),
    ] = None,
    release: Annotated[
        bool,
        typer.Option("--release", help="For megatron, torch-dist and dcp: write release/, which starts a new run."),
    ] = False,
    transformer_impl: Annotated[
        TransformerImpl | None,
        typer.Option(help="For megatron and torch-dist: whose layer names to write; by default the source's."),
    ] = None,
    megatron_core: Annotated[
        bool,
        typer.Option("--megatron-core", help="For torch-dist: latent attention and MTP as Megatron Core names them."),
    ] = False,
    trainer: Annotated[
        Trainer | None,
        typer.Option(
            help="For dcp from a Hugging Face folder: the job that will load it; by default the model's usual."
        ),
    ] = None,
    like: Annotated[
        str | None, typer.Option(metavar="DIR", help="A Hugging Face folder or hub name, for settings and a tokenizer.")
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For hf: the most in one file; by default 5GB.")
    ] = None,
    vocab_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The tokenizer's size, where the source does not record it.")
    ] = None,
    ignore_argument: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="For hf, peft and torch-dist: pass over these arguments of the run."),
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="PATH", help="The base model that has what a partial checkpoint left out.")
    ] = None,
    allow_other_base: Annotated[
        bool,
        typer.Option(
            "--allow-other-base", help="For another program's save of adapters: --base need not be the run's."
        ),
    ] = False,
    keep_adapters: Annotated[
        bool, typer.Option("--keep-adapters", help="For megatron and torch-dist: do not merge LoRA into its base.")
    ] = False,
    allow_partial: Annotated[
        bool, typer.Option("--allow-partial", help="Write a partial checkpoint without its base.")
    ] = False,
    take_first_copy: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Where ranks saved different copies of these tensors, take the first."),
    ] = None,
    allow_nan: Annotated[bool, typer.Option("--allow-nan", help="Write tensors that hold NaN as they are.")] = False,
    average_last: AverageLast = None,
    average_with: AverageWith = None,
    weights: Weights = None,
    as_json: Json = False,
) -> None:
    """Write a checkpoint in another format or layout. It takes one process and bounded memory."""
    if dtype is not None and dtype not in (*_DTYPES, *_DTYPES.values()):
        raise UsageError(f"--dtype {dtype} is not one of {', '.join(_DTYPES)}.")
    shard_size = None if max_shard_size is None else _parse_size(max_shard_size)

    import torch

    from layerzero_ckpt.convert.completeness import Remedies
    from layerzero_ckpt.convert.conversion import convert
    from layerzero_ckpt.formats.export_plan import ExportOptions
    from layerzero_ckpt.formats.hf.hub import locate_model
    from layerzero_ckpt.io.stores import locate

    torch_dtype = None
    if dtype:
        torch_dtype = getattr(torch, _DTYPES.get(dtype, dtype))
    options = ExportOptions(
        part=part,
        prefix=None if prefix is None else prefix.rstrip("."),
        dtype=torch_dtype,
        tp=tp,
        pp=pp,
        ep=ep,
        keep_adapters=keep_adapters,
        expert_tp=expert_tp,
        experts=experts.value if experts else None,
        release=release,
        trainer=trainer.value if trainer else None,
        megatron_core=megatron_core,
        transformer_impl=transformer_impl.value if transformer_impl else None,
        like=None if like is None else locate_model(like),
        max_shard_size=shard_size,
        vocab_size=vocab_size,
        ignore_argument=_argument_names(ignore_argument or []),
    )
    output = locate(destination)
    base_location = None if base is None else locate(base)
    iteration, averaging = choose_sources(locate(source), iteration, average_last, average_with, weights)
    with unwinding_on_sigterm():
        checkpoint, export = convert(
            locate(source),
            output,
            to.value,
            options,
            iteration=iteration,
            flag=ITERATION_FLAG,
            force=force,
            averaging=averaging,
            progress=functools.partial(progress, "Converting"),
            remedies=Remedies(base_location, allow_partial, take_first_copy or (), allow_nan, allow_other_base),
        )
    if as_json:
        say_json(
            {
                "source": str(checkpoint.location),
                "format": checkpoint.format,
                "iteration": checkpoint.iteration,
                "destination": str(output),
                "to": to.value,
                "tensors": export.tensors,
                "bytes": export.nbytes,
                "files": [path or output.name for path in export.files],
            }
        )
    else:
        say(f"Wrote {output}: {export.tensors} tensors, {human_size(export.nbytes)}, from {checkpoint.location}.")


def _argument_names(option_values: list[str]) -> tuple[str, ...]:
    """Split the values of --ignore-argument into names as `args` spell them: `--my-flag` becomes `my_flag`."""
    words = ",".join(option_values).split(",")
    names = (word.strip().removeprefix("--").replace("-", "_") for word in words)
    return tuple(name for name in names if name)


def _parse_size(text: str) -> int:
    """Return the number of bytes in a size such as 5GB or 2GiB."""
    match = _SIZE.fullmatch(text.strip().upper())
    size = 0
    if match:
        base = 1024 if match["binary"] else 1000
        unit = base ** _SIZE_EXPONENTS[match["prefix"]]
        size = int(float(match["number"]) * unit)
    if size < 1:
        raise UsageError(f"--max-shard-size {text} is not a size.", remedy="Write it like 5GB, 500MB or 2GiB.")
    return size


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`, so that a scheduler's time limit leaves no half-written output behind."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread may set a handler
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
