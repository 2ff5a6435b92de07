"""What all conversions share: the options, the choice of tensors, and the plan that an exporter returns."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from ..errors import Mismatch, log, some
from ..layout.catalogue import MODEL
from ..storage import reader, tracker
from ..storage.locations import Location
from ..storage.pickling import Payload
from ..storage.stored import Stored
from .checkpoint import Checkpoint

T = TypeVar("T")
Progress = Callable[[int], None]
Writer = Callable[[Location, Progress], None]

_CASTABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Options:
    """None stands for "as in the source"."""

    part: str | None = None
    prefix: str | None = None
    dtype: torch.dtype | None = None
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    release: bool = False
    transformer_impl: str | None = None
    like: Location | None = None
    max_shard_size: int | None = None
    vocab_size: int | None = None


class Export(NamedTuple):
    """A conversion that has been checked, and of which nothing is written yet."""

    files: dict[str, Writer]  # by path inside the destination; the last marks it as whole. "" is the destination itself
    tensors: int
    nbytes: int
    supersedes: str = ""  # a pattern for entries of an earlier output that must not stay beside this one


def constant(data: bytes) -> Writer:
    def write(file: Location, _: Progress) -> None:
        with file.create(len(data)) as sink:
            sink.write(data)

    return write


def as_save_root(tag: tracker.Tag, files: Mapping[str, Writer], tensors: int, nbytes: int) -> Export:
    """An iteration's folder and the tracker. Megatron 0.21 would believe an old latest_train_state.pt over that."""
    inside = {f"{tracker.folder_name(tag)}/{path}": writer for path, writer in files.items()}
    tracked = {**inside, tracker.NAME: constant(str(tag).encode())}
    return Export(tracked, tensors, nbytes, re.escape("latest_train_state.pt"))


def payloads(tensors: Mapping[str, Stored], progress: Progress) -> dict[str, Payload]:
    """A tensor with two names is one payload."""
    made: dict[int, Payload] = {}
    return {name: made.setdefault(id(t), Payload.of_stored(name, t, progress)) for name, t in tensors.items()}


def size_of(tensors: Mapping[str, Stored]) -> int:
    return sum(stored.nbytes for stored in tensors.values())


def unprefixed(prefix: str | None, named: Mapping[str, T]) -> dict[str, T]:
    """Names outside the prefix stay as they are."""
    head = f"{prefix}." if prefix else ""
    if clashes := [name for name in named if name.startswith(head) and head and name.removeprefix(head) in named]:
        raise Mismatch(f"Without the prefix {prefix!r}, {some(clashes)} would take the names of other tensors.")
    return {name.removeprefix(head): value for name, value in named.items()}


def select(checkpoint: Checkpoint, options: Options, *, inside_only: bool = False) -> dict[str, Stored]:
    """The state dict that --part, --prefix and --dtype ask for."""
    chosen = checkpoint.state_dict(options.part or MODEL)
    outside = [name for name in chosen if options.prefix and not name.startswith(f"{options.prefix}.")]
    if len(outside) == len(chosen):
        tops = some(dict.fromkeys(name.partition(".")[0] for name in outside))
        why = f"no tensor under the prefix {options.prefix!r}. Its names start with {tops}" if tops else "no tensors"
        raise Mismatch(f"{checkpoint.location} has {why}.")
    if outside and inside_only:
        log.warning("These tensors are outside --prefix %s, and are left out: %s", options.prefix, some(outside))
        for name in outside:
            del chosen[name]
    return cast(unprefixed(options.prefix, chosen), options.dtype)


def cast(tensors: Mapping[str, Stored], dtype: torch.dtype | None) -> dict[str, Stored]:
    """Integers, booleans and 8-bit floats keep their type."""
    made: dict[int, Stored] = {}
    for name, stored in tensors.items():
        if dtype and stored.dtype in _CASTABLE and id(stored) not in made:
            _check_range(name, stored, dtype)
            made[id(stored)] = stored.cast(dtype)
    return {name: made.get(id(stored), stored) for name, stored in tensors.items()}


def _check_range(name: str, stored: Stored, dtype: torch.dtype) -> None:
    """Costs a pass over the tensor, so only where the range shrinks by more than rounding."""
    if torch.finfo(stored.dtype).max < 2 * torch.finfo(dtype).max:
        return
    for slab in reader.slabs(name, stored, 1 << 20):
        if (lost := slab.to(dtype).isinf() & slab.isfinite()).any():
            raise Mismatch(
                f"{name} holds {slab[lost][0].item():g}, which is infinite in {dtype}. Choose a wider --dtype, such as "
                f"{'bf16' if stored.dtype != torch.float64 else 'fp64'}."
            )
