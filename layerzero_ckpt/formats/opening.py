"""From a path to an open Checkpoint, and the advice that goes with a damaged one."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import CheckpointError, CorruptCheckpoint, Mismatch, log
from ..storage.locations import Location, PathLike, locate
from . import discovery
from .checkpoint import Checkpoint
from .dcp.reading import DcpCheckpoint
from .discovery import Found
from .full import open_full
from .hf.reading import open_hf
from .layerzero.reading import LayerZeroCheckpoint
from .megatron.reading import MegatronCheckpoint
from .mindspeed.reading import open_mindspeed
from .torch_dist.reading import TorchDistCheckpoint

_READERS: dict[str, Callable[[Location], Checkpoint]] = {
    discovery.OURS: LayerZeroCheckpoint,
    discovery.MINDSPEED: open_mindspeed,
    discovery.MEGATRON: MegatronCheckpoint,
    discovery.TORCH_DIST: TorchDistCheckpoint,
    discovery.DCP: DcpCheckpoint,
    discovery.HF: open_hf,
    discovery.FULL: open_full,
}
_SEARCH_SECONDS = 10  # an error should come soon, even if the earlier checkpoints are terabytes


def open_found(found: Found) -> Checkpoint:
    discovery.require_readable(found)
    return _READERS[found.format](found.location)


def require(source: Location, iteration: int | None, flag: str) -> Found:
    if (found := discovery.find(source, iteration, flag)) is None:
        raise Mismatch(f"{source} {'holds no complete checkpoint' if source.stat() else 'does not exist'}.")
    return found


def check_iteration(checkpoint: Checkpoint, found: Found, iteration: int | None) -> None:
    if found.root is None and iteration is not None and checkpoint.iteration != iteration:
        raise Mismatch(f"{found.location} is iteration {checkpoint.iteration}, not {iteration}. Pass the save root.")


def open_checkpoint(
    source: PathLike | Location, iteration: int | None = None, storage_options: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Open a save root, one iteration's folder or a full checkpoint file, in any format. Tensors are read on demand."""
    return open_offline(locate(source, storage_options), iteration, "iteration={}")[0]


def open_offline(source: Location, iteration: int | None, flag: str) -> tuple[Checkpoint, Found]:
    found = require(source, iteration, flag)
    with advising(found, flag):
        checkpoint = open_found(found)
        if isinstance(checkpoint, LayerZeroCheckpoint):
            checkpoint.check_files(range(len(checkpoint.disks)))
    check_iteration(checkpoint, found, iteration)
    for warning in checkpoint.warnings:
        log.warning("%s: %s", checkpoint.location, warning)
    return checkpoint, found


@contextmanager
def advising(found: Found, flag: str) -> Iterator[None]:
    try:
        yield
    except CorruptCheckpoint as error:
        raise CorruptCheckpoint(f"{error}\n{advice(found, flag)}") from error


def advice(found: Found, flag: str) -> str:
    """What to do about a damaged checkpoint. We never step back unasked: that would silently lose work."""
    if found.root is None or not isinstance(found.tag, int):
        return "Restore the files from a copy, or use another checkpoint."
    deadline = time.monotonic() + _SEARCH_SECONDS
    for tag, folder in reversed(discovery.folders(found.root).items()):
        if isinstance(tag, int) and tag < found.tag:
            try:
                good = _is_good(open_found(Found(folder, discovery.format_of(folder))), deadline)
            except CheckpointError:
                continue
            if good is not False:
                which = "good checkpoint" if good else "earlier checkpoint (`layerzero-ckpt verify` checks it)"
                return f"The newest {which} is iteration {tag}: use it with {flag.format(tag)}."
    return "There is no earlier good checkpoint: restore the files from a copy."


def _is_good(checkpoint: Checkpoint, deadline: float) -> bool | None:
    """None if it would take too long to tell, or the files are on other nodes."""
    if isinstance(checkpoint, LayerZeroCheckpoint):
        if len(set(checkpoint.disks)) > 1:
            return None
        checkpoint.check_files(range(len(checkpoint.disks)))
    size = sum(stored.nbytes for tensors in checkpoint.tensors.values() for stored in tensors.values())
    if size > 500e6 * (deadline - time.monotonic()):
        return None
    return next(checkpoint.problems(), None) is None
