"""A plain job's RNG state and `state=`: exact on the same layout, and derived or said to be lost on another."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping

import torch

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.load.options import LoadOptions
from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.formats.training_state import RngState, TrainingState
from layerzero_ckpt.messages import format_list, log
from layerzero_ckpt.serialization.values import transform
from layerzero_ckpt.state import rng, user_state
from layerzero_ckpt.tensors import devices

_FIELDS = ("user_values", "user_objects", "per_rank_keys", "seed", "device_type")


class RunStateLoad:
    """The load of a plain job's training state. Making one reads and checks it; `restore` then changes the job."""

    def __init__(
        self,
        coordinator: Coordinator,
        checkpoint: Checkpoint,
        entries: Mapping[str, object],
        options: LoadOptions,
        *,
        same_layout: bool,
    ) -> None:
        """Prepare to restore the RNG states and `entries`, which are those of `state=`. All ranks call it."""
        self._coordinator = coordinator
        self._checkpoint = checkpoint
        self._entries = entries
        self._options = options
        if same_layout:
            saved = coordinator.run_on_all(self._read_own)
        else:
            saved = coordinator.run_on_rank_0(self._read_for_any_rank)
        if saved.user_objects is None:
            foreign = saved
            saved = coordinator.run_on_all(lambda: self._with_objects_marked(foreign))
        self._saved = saved
        self._values = saved.user_values or {}
        self._object_keys = saved.user_objects or []
        self._per_rank_keys = saved.per_rank_keys or []
        self._lost_keys = frozenset(() if same_layout else self._per_rank_keys)
        coordinator.run_on_all(self._check)

    def require_all_claimed(self) -> None:
        """Raise `Mismatch` for stored objects that the job has not passed. Its next save would lose them."""
        unclaimed = [key for key in self._object_keys if key not in self._entries and not self._options.excuses(key)]
        if unclaimed:
            raise Mismatch(
                f"{self._checkpoint.location} has state for {', '.join(unclaimed)}, which the job has not passed. "
                "Nothing was changed.",
                remedy=f"Pass the objects in state=, or to go on without them, allow_missing={unclaimed}.",
            )

    def plain_values(self) -> dict[str, object]:
        """Return the values of `state=` that are no objects, and that are this rank's."""
        left_out = self._lost_keys.union(self._object_keys)
        return {key: value for key, value in self._values.items() if key not in left_out}

    def restore(self, model_devices: list[torch.device], *, with_rng: bool) -> None:
        """Restore the job's objects, and its RNG states if `with_rng`."""
        not_restored = self._lost_keys | self._restore_objects()
        rng_states = self._saved.rng_states
        same_device = (self._saved.device_type or "cpu") == devices.in_use()
        new_seed = self._derived_seed(self._coordinator.rank)
        gets_new_rng_state = False
        if with_rng and rng_states is not None and same_device:
            _restore_rng_state(rng_states[0], model_devices, new_seed)
        elif with_rng and self._checkpoint.iteration is not None:
            rng.seed_host(new_seed)
            gets_new_rng_state = True
        if self._coordinator.is_rank_0 and (not_restored or gets_new_rng_state):
            self._warn_of_other_layout(not_restored, gets_new_rng_state)

    def _read_own(self) -> TrainingState:
        return self._checkpoint.training_state(*_FIELDS, "rng_states", rank=self._coordinator.rank)

    def _read_for_any_rank(self) -> TrainingState:
        """Read rank 0's state for use on any rank.

        An object that differed on rank 1 was each rank's own, marked so or not.
        """
        saved = self._checkpoint.training_state(*_FIELDS)
        marked = saved.per_rank_keys or []
        unmarked = [key for key in saved.user_objects or () if key not in marked]
        layout = self._checkpoint.metadata.layout
        if not unmarked or layout is None or layout.world_size == 1:
            return saved
        of_rank_0 = saved.user_values or {}
        of_rank_1 = self._checkpoint.training_state("user_values", rank=1).user_values or {}
        differing = [key for key in unmarked if _content(of_rank_0[key]) != _content(of_rank_1.get(key))]
        return dataclasses.replace(saved, per_rank_keys=[*marked, *differing])

    def _with_objects_marked(self, saved: TrainingState) -> TrainingState:
        """Return the saved state with its stateful objects marked.

        Other formats do not tell objects from plain values, so the job's own entries do.
        """
        values = dict(saved.user_values or {})
        object_keys = [key for key, entry in self._entries.items() if key in values and user_state.is_object(entry)]
        for key in object_keys:
            values[key] = user_state.with_keys_of(self._entries[key], values[key])
        return dataclasses.replace(saved, user_values=values, user_objects=object_keys, per_rank_keys=[])

    def _check(self) -> None:
        location = self._checkpoint.location
        missing = [key for key in self._entries if key not in self._values and not self._options.excuses(key)]
        if missing:
            raise Mismatch(
                f"{location} has no state for {', '.join(missing)}. Nothing was changed.",
                remedy=f"To go on without it, pass allow_missing={missing}; "
                "to take only the weights, weights_only=True.",
            )
        for key, entry in self._entries.items():
            if key not in self._values or key in self._lost_keys:
                continue
            reason = user_state.why_unloadable(entry, self._values[key])
            if reason:
                raise Mismatch(
                    f"{location}: state[{key!r}] does not fit: {reason}. Nothing was changed.",
                    remedy="Correct the object, or leave it out of state=.",
                )

    def _restore_objects(self) -> set[str]:
        """Restore the job's stateful objects, and return the keys of the generators that had to be seeded anew."""
        reseeded = set()
        restored_generators = []
        for key, entry in self._entries.items():
            if key not in self._values or not user_state.is_object(entry):
                continue
            saved = self._values[key]
            if key not in self._lost_keys and not user_state.is_from_another_device(entry, saved):
                user_state.restore(entry, saved)
                if user_state.is_generator(entry):
                    restored_generators.append((entry, saved))
            elif user_state.is_generator(entry):
                rank = self._coordinator.rank if key in self._per_rank_keys else None
                user_state.reseed(entry, self._derived_seed(key, rank, _content(saved)))
                reseeded.add(key)
        for generator, saved in restored_generators:  # a data loader may have drawn from them as it started
            user_state.restore(generator, saved)
        return reseeded

    def _derived_seed(self, *words: object) -> int:
        return rng.derived_seed(self._saved.seed or 0, self._checkpoint.iteration, self._coordinator.size, *words)

    def _warn_of_other_layout(self, not_restored: frozenset[str], gets_new_rng_state: bool) -> None:
        sentences = [f"{self._checkpoint.location} was saved on another layout or kind of device."]
        if gets_new_rng_state:
            sentences.append("Each rank gets a new RNG state, which follows from the seed and the iteration.")
        if not_restored:
            keys = ", ".join(sorted(not_restored))
            sentences.append(f"Per-rank state is not restored (generators are seeded anew): {keys}.")
        log.warning("%s", " ".join(sentences))


def _restore_rng_state(rng_state: RngState, model_devices: list[torch.device], new_seed: int) -> None:
    of_current_device = [] if rng_state.current_device is None else [rng_state.current_device]
    of_model_devices = rng_state.model_devices
    if of_model_devices is None:  # older files have the current device's alone
        of_model_devices = of_current_device if devices.current() and model_devices == devices.current() else []
    if len(of_model_devices) != len(model_devices):
        log.warning(
            "This rank's model was saved from other devices than %s, so they get a new RNG state.",
            format_list(model_devices),
        )
        torch.manual_seed(new_seed)  # on every device
        of_model_devices = []
    rng.restore_host(rng_state)
    devices.set_rng_states(devices.current(), of_current_device)
    devices.set_rng_states(model_devices, of_model_devices)


def _content(state: object) -> bytes:
    """Return bytes that are equal for equal states, in any process."""

    def digest(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):  # may be a whole module's, far too large for a list
            data = leaf.to_dense().flatten().view(torch.uint8).numpy().data
            return leaf.shape, hashlib.sha256(data).digest()
        return leaf.tolist() if hasattr(leaf, "tolist") else leaf

    return repr(transform(state, digest)).encode()
