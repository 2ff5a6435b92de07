"""The logger, and the wording of lists and sizes in messages."""

import functools
import logging
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from layerzero_ckpt.errors import printable

log = logging.getLogger("layerzero_ckpt")


def _escape_control_characters(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    escaped = printable(message)
    if escaped != message:
        record.msg = escaped
        record.args = ()
    return True


log.addFilter(_escape_control_characters)


@contextmanager
def without_log() -> Iterator[None]:
    """Drop the lines that this thread logs within the block."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        log.removeFilter(is_of_another_thread)


def format_list(items: Iterable[object], limit: int = 8) -> str:
    """Format a list for a one-line message: the first `limit` items, and the number of the others."""
    texts = [str(item) for item in items]
    shown = ", ".join(texts[:limit])
    if len(texts) > limit:
        return f"{shown} and {len(texts) - limit} more"
    return shown


def natural_sort_key(name: str) -> list[str | tuple[int, str]]:
    """Return a sort key that puts layer 2 before layer 10."""
    key: list[str | tuple[int, str]] = []
    for position, piece in enumerate(re.split(r"([0-9]+)", name)):
        is_number = position % 2 == 1
        key.append((len(piece), piece) if is_number else piece)
    return key


def human_size(count: float) -> str:
    """Format a number of bytes in the largest unit that suits it."""
    if count < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        count /= 1024
        if count < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.2f} TiB"


def throughput(size: int, seconds: float) -> str:
    """Format a size, the time that it took, and the rate."""
    return f"{human_size(size)} in {seconds:.2f} s ({human_size(size / seconds)}/s)"


@functools.cache
def warn_once(message: str) -> None:
    """Warn of something that every save would meet again."""
    log.warning("%s", message)
