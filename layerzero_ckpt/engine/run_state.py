"""A plain job's random streams and `state=`: exact on the same layout, and derived or said to be lost on another."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import Mismatch, log, some
from ..formats.checkpoint import Checkpoint
from ..storage.rank_file import SECTION
from ..storage.values import transform
from . import devices, randomness, user_state
from .matching import Rules
from .team import Team

_KEYS = ("state", "objects", "per_rank", "seed", "device")
_MODEL_RNG = "model_rng_states"


def capture_run(state: Mapping[str, Any] | None, rank: int, world: int, used: list[torch.device]) -> dict[str, Any]:
    """Under the keys that MindSpeed's files have. `used` are the model's accelerators."""
    section = {**user_state.capture(state), "seed": torch.initial_seed(), "device": devices.in_use()}
    own = next(iter(devices.get_rng_states(devices.current())), None)
    streams = {**randomness.capture_host(), "cuda_rng_state": own, "rng_tracker_states": {}}
    if used:  # not the current one, after model.to("cuda:3") without set_device
        streams[_MODEL_RNG] = devices.get_rng_states(used)
    parallel = {"tp_rank": 0, "pp_rank": 0, "dp_rank": rank, "tp_degree": 1, "pp_degree": 1, "dp_degree": world}
    return {"rng_state": [streams], "parallel_state": {**parallel, "global_rank": rank}, SECTION: section}


class RunState:
    """Read and checked by all ranks together; `restore` then changes the job."""

    def __init__(
        self, team: Team, checkpoint: Checkpoint, own_rank: int | None, state: dict[str, Any], rules: Rules
    ) -> None:
        self._team, self._checkpoint, self._state, self._same = team, checkpoint, state, own_rank is not None
        if own_rank is None:
            self._saved = team.first(self._shared)
        else:
            self._saved = team.each(lambda: checkpoint.values(*_KEYS, "rng_state", rank=own_rank))
        team.each(lambda: self._check(rules))

    def _shared(self) -> dict[str, Any]:
        """Rank 0's. An entry that differed on rank 1 was each rank's own, marked so or not."""
        saved = self._checkpoint.values(*_KEYS)
        unmarked = [key for key in saved.get("objects", ()) if key not in saved["per_rank"]]
        if unmarked and self._checkpoint.about["layout"]["world_size"] > 1:
            other = self._checkpoint.values("state", rank=1)["state"]
            saved["per_rank"] += [key for key in unmarked if _content(saved["state"][key]) != _content(other.get(key))]
        return saved

    def _check(self, rules: Rules) -> None:
        stored = self._saved.get("state", {})
        if missing := [key for key in self._state if key not in stored and not rules.excuses(key)]:
            raise Mismatch(
                f"{self._checkpoint.location} has no state for {', '.join(missing)}. Nothing was changed. To go on "
                f"without it, pass allow_missing={missing}; to take only the weights, weights_only=True."
            )

    def warn_of_unclaimed(self, rules: Rules) -> None:
        unclaimed = [key for key in self._saved.get("objects", ()) if key not in self._state and not rules.excuses(key)]
        if unclaimed and not self._team.rank:
            log.warning(
                "%s has state for %s, which is not restored: pass the objects in state=.",
                self._checkpoint.location,
                ", ".join(unclaimed),
            )

    def restore(self, used: list[torch.device]) -> dict[str, Any]:
        saved, rank = self._saved, self._team.rank
        origin = (saved.get("seed", 0), self._checkpoint.iteration, self._team.size)
        lost = set() if self._same else set(saved.get("per_rank", ()))
        stored = saved.get("state", {})
        for key, value in self._state.items():
            if (
                key in stored
                and key not in lost
                and user_state.is_object(value)
                and user_state.fits(value, stored[key])
            ):
                user_state.restore(value, stored[key])
            elif key in stored and user_state.is_generator(value):
                own = rank if key in saved["per_rank"] else None
                user_state.reseed(value, randomness.derived_seed(*origin, key, own, _content(stored[key])))
                lost.add(key)

        exact = "rng_state" in saved and saved.get("device", "cpu") == devices.in_use()
        if exact:
            _restore_streams(saved["rng_state"][0], used, randomness.derived_seed(*origin, rank))
        elif self._checkpoint.iteration is not None:
            randomness.seed_host(randomness.derived_seed(*origin, rank))
        if not rank and (lost or (not exact and self._checkpoint.iteration is not None)):
            streams = "" if exact else " Each rank gets new RNG streams, which follow from the seed and the iteration."
            entries = (
                f" Per-rank state is not restored (generators are seeded anew): {', '.join(sorted(lost))}." * bool(lost)
            )
            log.warning(
                "%s was saved on another layout or kind of device.%s%s", self._checkpoint.location, streams, entries
            )
        return {key: value for key, value in stored.items() if key not in lost and key not in saved["objects"]}


def _restore_streams(streams: dict[str, Any], used: list[torch.device], seed: int) -> None:
    own = [streams["cuda_rng_state"]] if devices.current() else []
    models = streams.get(_MODEL_RNG, own if used == devices.current() else [])
    if len(models) != len(used):
        log.warning("This rank's model was saved from other devices than %s, so they get new RNG streams.", some(used))
        torch.manual_seed(seed)  # on every device
        models = []
    randomness.restore_host(streams)
    devices.set_rng_states(devices.current(), own)
    devices.set_rng_states(used, models)


def _content(value: Any) -> bytes:
    """Equal for equal states, in any process."""

    def digest(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):  # may be a whole module's, far too large for a list
            return leaf.shape, hashlib.sha256(leaf.flatten().view(torch.uint8).numpy().data).digest()
        return leaf.tolist() if hasattr(leaf, "tolist") else leaf

    return repr(transform(value, digest)).encode()
