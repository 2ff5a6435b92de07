"""What users are told: the exceptions, the logger, and the wording of lists and sizes."""

import logging
from collections.abc import Iterable

log = logging.getLogger("layerzero_ckpt")


class CheckpointError(Exception):
    """A save, load or conversion failed. The message names the cause and the remedy."""


class CorruptCheckpoint(CheckpointError):
    """Stored files are missing, cut, foreign or damaged."""


class Mismatch(CheckpointError):
    """The checkpoint is whole, but lacks what was asked for or does not fit the job."""


class Unsupported(CheckpointError):
    """A model, optimizer, value or format that cannot be served without risk of a wrong result."""


class StorageError(CheckpointError):
    """The file system or the object store refused an operation."""


class UsageError(CheckpointError, ValueError):
    """An argument that cannot work, whatever the files hold."""


def some(items: Iterable[object], limit: int = 8) -> str:
    """A list for a one-line message."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def human_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} TiB"


def throughput(size: int, seconds: float) -> str:
    return f"{human_size(size)} in {seconds:.2f} s ({human_size(size / seconds)}/s)"
