"""What all commands share: results on stdout, progress and warnings on stderr, and no traceback for bad input."""

import functools
import json
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..errors import CheckpointError, UsageError, log

ITERATION_FLAG = "--iteration {}"

Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A save root, one iteration's folder, a file or a URL.")]
Iteration = Annotated[int | None, typer.Option(min=0, help="The iteration to take, if not the current one.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def printable(value: object) -> str:
    """Text from a checkpoint, with everything that a terminal would act on spelt out."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in str(value))


def say(text: object) -> None:
    print(printable(text))


def say_json(result: object) -> None:
    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [strict(item) for item in value]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(strict(result), indent=2, default=str))


def say_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell).replace("\n", "\\n")) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)  # a pipe gets unbroken lines


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar that counts bytes."""
    columns = (bars.TextColumn(description), bars.BarColumn(), bars.DownloadColumn(True), bars.TransferSpeedColumn())
    with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield functools.partial(bar.advance, task)
        bar.update(task, completed=total)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.lower()}: {printable(record.getMessage())}", file=sys.stderr)


def show_warnings() -> None:
    if not any(isinstance(handler, _ToStderr) for handler in log.handlers):
        log.addHandler(_ToStderr(logging.WARNING))


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            command(*arguments, **options)
        except CheckpointError as error:
            print(f"{type(error).__name__}: {printable(error)}", file=sys.stderr)
            if options.get("as_json"):
                say_json({"error": str(error), "kind": type(error).__name__})
            raise SystemExit(2 if isinstance(error, UsageError) else 1) from None

    return run
