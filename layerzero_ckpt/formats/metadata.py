"""What is known of a checkpoint as soon as it is open, and the codec of the manifest's `about`."""

from __future__ import annotations

import dataclasses
import datetime
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

TP_PP_DP = "tp-pp-dp"  # the order of ranks under --use-tp-pp-dp-mapping
_RUN_DIGITS = 8


class SaveIdentity(NamedTuple):
    """What tells one save from all others. The names of the fields are keys in the manifest."""

    save_id: str  # random, but for the start, which all saves of a run share
    iteration: int
    sequence: int  # counts the saves in one root


def run_of(save: SaveIdentity | str) -> str:
    """Return the id of the run that a save, or the save with this id, belongs to."""
    save_id = save if isinstance(save, str) else save.save_id
    return save_id[:_RUN_DIGITS]


def new_save_id(run: str | None) -> str:
    """Make an id for a save of this run, or for the first save of a new one."""
    save_id = uuid.uuid4().hex
    if run and re.fullmatch("[0-9a-f]{8}", run):  # it is read from a file, and becomes part of a path
        return run + save_id[_RUN_DIGITS:]
    return save_id


@dataclass(frozen=True)
class ParallelLayout:
    """How many ranks a job had, and how it divided them. The field names are JSON keys.

    Attributes:
        dp: The size of data parallelism. None for a plain PyTorch job, of which only `world_size` is known.
        vp: The number of virtual pipeline stages on each rank.
        order: `TP_PP_DP`, or None for Megatron's usual order of ranks.
    """

    world_size: int
    tp: int = 1
    pp: int = 1
    dp: int | None = None
    cp: int = 1
    ep: int = 1
    vp: int = 1
    order: str | None = None

    def has_same_ranks_as(self, other: ParallelLayout | None) -> bool:
        """Return whether each rank of one job can take up the state of the same rank of the other."""
        return other is not None and dataclasses.replace(self, dp=None) == dataclasses.replace(other, dp=None)

    def to_json(self) -> dict[str, object]:
        """Return the layout as the manifest and the command line's JSON output have it."""
        if self.dp is None:
            return {"world_size": self.world_size}
        return {key: value for key, value in vars(self).items() if value is not None}

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> ParallelLayout:
        """Decode what `to_json` gave. Keys that a later release has added are passed over."""
        known = (field.name for field in dataclasses.fields(cls))
        return cls(**{key: body[key] for key in known if key in body})


@dataclass(frozen=True, kw_only=True)
class CheckpointMetadata:
    """The facts of a checkpoint that need no tensor to be read. None stands for "the format does not tell".

    Attributes:
        identity: Which save of ours it is.
        samples: The training samples consumed so far.
        created: The time of the save, in ISO 8601.
        seconds: From the call of the save until all ranks had written their files.
        pause: The seconds of those for which training waited on rank 0.
        versions: The versions of the packages that wrote it, by name.
        base: The place of the checkpoint that a save of adapters has left the frozen weights to.
        base_in_root: The name of that checkpoint's folder, if it is in the same root and so moves with it.
        origin: The place of the checkpoint that the run's first start loaded. Empty if it began from scratch.
        reference: The place of the checkpoint that the run's reference model was first loaded from, or "".
        chosen_start: The iteration that the saving job was told to start from.
        is_converted: Whether a conversion wrote it, and not a training job.
        has_optimizer: Whether it has optimizer state that can be read by name.
        optimizer_unavailable_reason: Why optimizer state that the files do hold cannot be read by name.
        ema_in_optimizer: Whether the EMA weights were the optimizer's state, and not a module of their own.
        transformer_impl: Which of Megatron's two spellings the tensors' names have.
        unmapped_reason: Why the tensors of a Hugging Face model cannot be given Megatron's names.
        saved_buffer_prefix: The writer is known to have left out the buffers whose names do not start with this.
        warnings: Harm that the writer did, to be shown to whoever opens the checkpoint.
    """

    iteration: int | None = None
    identity: SaveIdentity | None = None
    layout: ParallelLayout | None = None
    samples: int | None = None
    created: str | None = None
    seconds: float | None = None
    pause: float | None = None
    versions: Mapping[str, str] | None = None
    base: str | None = None
    base_in_root: str | None = None
    origin: str | None = None
    reference: str | None = None
    chosen_start: int | None = None
    is_converted: bool = False
    has_optimizer: bool = False
    optimizer_unavailable_reason: str | None = None
    ema_in_optimizer: bool | None = None
    transformer_impl: str | None = None
    unmapped_reason: str | None = None
    saved_buffer_prefix: str = ""
    warnings: tuple[str, ...] = ()

    def to_about(self) -> dict[str, object]:
        """Return the manifest's `about`: those of these facts that a save records."""
        about = {
            "layout": self.layout.to_json() if self.layout else None,
            "samples": self.samples,
            "created": self.created,
            "seconds": self.seconds,
            "pause": self.pause,
            "versions": self.versions,
            "base": self.base,
            "base_in_root": self.base_in_root,
            "origin": self.origin,
            "reference": self.reference,
            "chosen_start": self.chosen_start,
            "converted": self.is_converted or None,
            "optimizer": self.has_optimizer,
            "ema_in_optimizer": self.ema_in_optimizer,
            "transformer_impl": self.transformer_impl,
        }
        return {key: value for key, value in about.items() if value is not None}

    @classmethod
    def from_about(cls, about: Mapping[str, Any], identity: SaveIdentity) -> CheckpointMetadata:
        """Decode what `to_about` gave. Call it inside `treat_as_corrupt`."""
        layout = about.get("layout")
        return cls(
            iteration=identity.iteration,
            identity=identity,
            layout=ParallelLayout.from_json(layout) if layout else None,
            samples=about.get("samples"),
            created=about.get("created"),
            seconds=_seconds_in(about, "seconds"),
            pause=_seconds_in(about, "pause"),
            versions=about.get("versions"),
            base=_text_in(about, "base"),
            base_in_root=_text_in(about, "base_in_root"),
            origin=_text_in(about, "origin"),
            reference=_text_in(about, "reference"),
            chosen_start=about.get("chosen_start"),
            is_converted=bool(about.get("converted")),
            has_optimizer=bool(about.get("optimizer")),
            ema_in_optimizer=about.get("ema_in_optimizer"),
            transformer_impl=about.get("transformer_impl"),
        )


def _text_in(about: Mapping[str, Any], key: str) -> str | None:
    return None if about.get(key) is None else str(about[key])


def _seconds_in(about: Mapping[str, Any], key: str) -> float | None:
    return None if about.get(key) is None else float(about[key])


def current_time() -> str:
    """Return the present moment, in the form of `CheckpointMetadata.created`."""
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
