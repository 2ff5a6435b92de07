"""Recognising what often stands in for a file that was never really copied."""

from layerzero_ckpt.errors import CorruptCheckpoint
from layerzero_ckpt.io.locations import Location

HEAD_BYTES = 64  # enough of a file's start to tell what it is


def refuse_stub(file: Location, head: bytes) -> None:
    """Raise CorruptCheckpoint if a file that starts with `head` is empty, or is a Git LFS pointer."""
    if not head:
        raise CorruptCheckpoint(f"{file}: the file is empty.", remedy="Copy it again.")
    if head.startswith(b"version https://git-lfs"):
        raise CorruptCheckpoint(
            f"{file}: this is a Git LFS pointer, not the file itself.", remedy="Run `git lfs pull`."
        )
