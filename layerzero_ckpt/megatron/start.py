"""What a job has started from, which decides what its saves follow and what they record of the run's first start."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from layerzero_ckpt.errors import CheckpointError
from layerzero_ckpt.formats import discovery, registry
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.metadata import CheckpointMetadata
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.formats.native.reader import metadata_of
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.megatron import versions
from layerzero_ckpt.megatron.versions import CheckpointFlags


class Start(NamedTuple):
    """The checkpoint that gave a job its state.

    Attributes:
        ref: None for a job that has loaded nothing.
        iteration: The one that the job goes on from.
        is_own: Whether the job resumes from a root that it saves into.
        origin: The place of the checkpoint that the run's first start loaded. Empty if it began from scratch, and
            None if an older save does not tell.
        reference: As in `CheckpointMetadata`. Empty if the run has none, and None if an older save does not tell.
    """

    ref: CheckpointRef | None = None
    iteration: int = 0
    is_own: bool = False
    origin: str | None = None
    reference: str | None = ""


def own_roots(flags: CheckpointFlags) -> list[str]:
    """List the roots that a job saves into: --save, and that of its non-persistent checkpoints."""
    roots = [flags.save]
    if flags.save and flags.non_persistent_ckpt_type == "global":
        roots.append(flags.non_persistent_root(flags.save))
    return [root for root in roots if root]


def is_in(ref: CheckpointRef, root: str) -> bool:
    """Return whether a checkpoint is one of this root's, however the two were named."""
    return ref.tag is not None and (ref.root or ref.location.parent).identity() == locate(root).identity()


def metadata_in(ref: CheckpointRef) -> CheckpointMetadata:
    """Read the metadata in a save's manifest. For another tool's checkpoint, return empty metadata."""
    if ref.format != discovery.OURS:
        return CheckpointMetadata()
    return metadata_of(Manifest.read(ref.location), ref.location)


def flags_of_saver(ref: CheckpointRef) -> CheckpointFlags | None:
    """Read the flags of the job that saved a checkpoint, or return None if they cannot be read."""
    with suppress(CheckpointError):  # a load reports the damage, or leaves the file to Megatron's loader
        args = registry.open_ref(ref).args
        return versions.checkpoint_flags(args=args) if args else None
    return None
