"""A checkpoint of another writer, whose few values besides tensors are known once it is open."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from layerzero_ckpt.errors import CorruptCheckpoint
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.training_state import StoredState, TrainingState
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.serialization.values import decode
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors.lazy import StridedLazyTensor
from layerzero_ckpt.tensors.reader import scratch_buffer
from optim_state.groups import SavedParam


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ForeignCheckpoint(Checkpoint):
    """What the reader of a format other than ours returns. Tensors in any field are read when they are asked for.

    Attributes:
        common_state: The training state that all ranks share.
        rng_states_of: Gives the stored RNG states of a rank, or None.
        user_values_of: Gives a rank's entries of `state`, for a format that has them for each rank.
        stored_extra_state: The modules' extra state, by name.
        trained: The optimizer's entries, by the parameter's name.
        archives: The torch.save files that it consists of, if it does.
        find_damage: Lists all damage, for a format that consists of other files with checksums.
        file_names: The paths in the folder of the files that `find_damage` reads.
    """

    common_state: StoredState = field(default_factory=StoredState)
    rng_states_of: Callable[[int], object] | None = None
    user_values_of: Callable[[int], object] | None = None
    stored_extra_state: Mapping[str, object] = field(default_factory=dict)
    trained: Mapping[str, SavedParam] = field(default_factory=dict)
    archives: Sequence[Archive] = ()
    find_damage: Callable[[], Iterator[str]] | None = None
    file_names: Collection[str] | None = None

    def checked_files(self) -> Collection[str] | None:
        return self.file_names

    def stored_state(self, rank: int) -> StoredState:
        return self.common_state

    def training_state(self, *fields: str, rank: int = 0) -> TrainingState:
        stored = self.common_state
        if "rng_states" in fields and self.rng_states_of:  # only on request, since it may open another file
            stored = stored.with_fields(rng_states=self.rng_states_of(rank))
        if "user_values" in fields and self.user_values_of:
            stored = stored.with_fields(user_values=self.user_values_of(rank))
        return stored.read(*fields)

    @property
    def extra_state_names(self) -> Collection[str]:
        return self.stored_extra_state.keys()

    def extra_state(self, names: Collection[str] | None = None) -> dict[str, Any]:
        stored = self.stored_extra_state
        return {name: decode(stored[name], name) for name in stored if names is None or name in names}

    def read_saved_params(self, wanted: Mapping[str, Shard]) -> dict[str, SavedParam]:
        params = {}
        for name, shard in wanted.items():
            saved = self.trained.get(name)
            if saved is None:
                continue
            values, group = decode([saved.values, saved.group], f"the optimizer's state of {name}")
            is_whole = shard.numel == self.lazy_tensor(name).numel
            params[name] = saved._replace(values=values, group=group, same_shard=is_whole)
        return params

    def with_checks(self, *checks: Callable[[], Iterator[str]]) -> ForeignCheckpoint:
        """Return the checkpoint with further files to verify. Each function lists the damage in some of them."""

        def find_damage() -> Iterator[str]:
            for check in (self.problems, *checks):
                yield from check()

        return dataclasses.replace(self, find_damage=find_damage)

    def problems(self) -> Iterator[str]:
        if self.find_damage:
            yield from self.find_damage()
        elif self.archives:
            for archive in self.archives:
                yield from archive_problems(archive)
        else:
            yield from super().problems()


def archive_problems(archive: Archive, label: str | None = None, *, unlabelled: str = "record {}") -> Iterator[str]:
    """Verify every record of a torch.save file, and list the damage.

    Args:
        archive: The open file.
        label: What to call every record. By default each is called after its tensor: see `label_records`.
        unlabelled: What to call a record that belongs to no named tensor, with `{}` for its key.
    """
    with scratch_buffer() as scratch:
        for key, record in archive.records.items():
            own_label = record.labels[0] if record.labels else unlabelled.format(key)
            try:
                record.verify(label or own_label, scratch)
            except CorruptCheckpoint as error:
                yield str(error)


def label_records(state_dict: Mapping[str, object]) -> None:
    """Name the records of a file after their tensors, so that damage is reported by tensor."""
    for name, value in state_dict.items():
        if isinstance(value, StridedLazyTensor) and value.extent.record:
            value.extent.record.labels += (name,)
