"""What all commands share: results on stdout, progress and warnings on stderr, and no traceback for bad input."""

import fnmatch
import functools
import json
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, ParamSpec

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn
from rich.table import Table
from rich.text import Text

from layerzero_ckpt.errors import CheckpointError, UsageError, printable
from layerzero_ckpt.messages import log

# How an error message tells the user to choose another iteration.
ITERATION_FLAG = "--iteration {}"

Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A save root, one iteration's folder, a file or a URL.")]
Iteration = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="The iteration to take, if not the current one.")
]
Pattern = Annotated[str, typer.Argument(metavar="[GLOB]", help="Only the tensors whose names match.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_PIPE_WIDTH = 1000  # so wide that a table's lines stay unbroken
_Parameters = ParamSpec("_Parameters")


def matches(name: str, pattern: str) -> bool:
    """Return whether a tensor's name fits a `Pattern`. A name with brackets in it fits itself too."""
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def say(text: object) -> None:
    """Print a result on stdout, with control characters escaped."""
    print(printable(text))


def say_json(result: object) -> None:
    """Print a result on stdout as standard JSON. NaN, infinities and values of other types become strings."""
    print(json.dumps(_to_standard_json(result), indent=2, default=str))


def _to_standard_json(value: object) -> object:
    if isinstance(value, dict):
        return {str(key): _to_standard_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_standard_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def say_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table on stdout. A cell that is a rich `Text` keeps its style, and any other is escaped."""
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*map(_table_cell, row))
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    Console(width=width).print(table)


def _table_cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    return Text(printable(value).replace("\n", "\\n"))


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar of `total` bytes on stderr, and yield a function that advances it by a number of bytes."""
    figures = (DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn())
    columns = (TextColumn(description), BarColumn(), *figures)
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield functools.partial(bar.advance, task)
        bar.update(task, completed=total)


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.lower()}: {record.getMessage()}", file=sys.stderr)


def show_warnings() -> None:
    """Send the package's logged warnings and errors to stderr. A second call changes nothing."""
    if not any(isinstance(handler, _StderrHandler) for handler in log.handlers):
        log.addHandler(_StderrHandler(logging.WARNING))


def guarded(command: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """Wrap a command so that a `CheckpointError` ends it with a message and no traceback.

    The exit status is 2 for a `UsageError` and 1 for the others. If the command was given `as_json`, the error is
    printed as JSON too. Any other exception, `InternalError` included, is a bug and keeps its traceback.
    """

    @functools.wraps(command)
    def run(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> None:
        try:
            command(*arguments, **options)
        except CheckpointError as error:
            kind = type(error).__name__
            print(f"{kind}: {error}", file=sys.stderr)
            if options.get("as_json"):
                say_json({"error": str(error), "kind": kind})
            status = 2 if isinstance(error, UsageError) else 1
            raise SystemExit(status) from None

    return run
