"""What MindSpeed's two FSDP2 trainers have in common: each saves a model, an optimizer and an `extra_state`."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from layerzero_ckpt import Checkpointer, CheckpointError, DcpView, Summary
from layerzero_ckpt.errors import Mismatch, RootInUse
from layerzero_ckpt.formats.dcp.trainers import EXTRA_STATE, extra_state_path
from layerzero_ckpt.trainers.rng import seed_all_ranks_alike
from layerzero_ckpt.trainers.settings import PREFIX, Settings, naming_variables

_BATCH = "batch_size"  # beside `extra_state`: the size of a batch that the position in the data is counted in
_TORCH_RNG = "torch_rng_state"
_SCHEDULER = "lr_scheduler"
_PROGRESS_OF_SCHEDULER = ("last_epoch", "_step_count")


class TrainersWords(NamedTuple):
    """What a trainer's user sets to resume, and to start the optimizer afresh."""

    resume: str
    no_optimizer: str


class Resumed(NamedTuple):
    """What a resume gives the trainer.

    Attributes:
        extra_state: The trainer's own state, made to fit this job.
        has_other_ranks: Whether the save had another number of ranks, so that `extra_state` is rank 0's.
        batch_size: What `Fsdp2Job.save` was told. None for a checkpoint of the stock trainer.
    """

    extra_state: dict[str, Any]
    has_other_ranks: bool
    batch_size: int | None


class Fsdp2Job:
    """The saves and the resume of one training run.

    Args:
        root: The folder of the run's checkpoints.
        folder_prefix: How the trainer names an iteration's folder.
        interval: The trainer's own interval between saves.
        limit: The trainer's own limit on their number.
        words: For the remedies in errors.

    Attributes:
        interval: The interval at which the trainer is to call its save.
    """

    def __init__(
        self,
        root: str,
        folder_prefix: Literal["iter_", "global_step_"],
        interval: int,
        limit: int | None,
        words: TrainersWords,
    ) -> None:
        self._settings = settings = Settings.from_environment()
        self.interval = settings.save_interval(interval)
        self._durable_interval = interval
        self._root = root
        self._words = words
        self._last_durable: int | None = None
        self._has_only_weights = False  # whether it has started from weights in its own root
        self._checkpointer = Checkpointer(
            root,
            settings.retention(limit),
            timeout=settings.timeout,
            local=settings.local_dir,
            folder_prefix=folder_prefix,
        )

    def __enter__(self) -> Fsdp2Job:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._checkpointer.__exit__(kind, error, traceback)

    def find(self, source: str) -> Summary:
        """Describe the checkpoint that the trainer is told to load. Raise `Mismatch` if there is none."""
        with self._in_trainers_words():
            summary = self._checkpointer.find(source)
        if summary is None:
            raise Mismatch(f"{source} holds no checkpoint.", remedy=f"Correct {self._words.resume}, or drop it.")
        return summary

    def load_weights(self, source: str, model: nn.Module, also_missing: Sequence[str] = ()) -> None:
        """Start a new run from the weights in a checkpoint. It may have more, and lack those of these globs."""
        self._load(source, model, None, also_missing, weights_only=True, allow_unused=True)
        self._has_only_weights = Path(source).resolve().is_relative_to(Path(self._root).resolve())

    def resume(
        self,
        source: str,
        summary: Summary,
        model: nn.Module,
        optimizer: Any,
        scheduler: Any,
        *,
        with_rng: bool,
        also_missing: Sequence[str] = (),
    ) -> Resumed:
        """Restore the model, the optimizer unless it is None, and the RNG states. Return the trainer's own state."""
        has_other_ranks = summary.world_size != dist.get_world_size()
        is_exact = summary.has_rng_states and not has_other_ranks
        restore_rng = with_rng and is_exact
        state = self._load(source, model, optimizer, also_missing, state={EXTRA_STATE: None}, restore_rng=restore_rng)
        extra_state = state[EXTRA_STATE]
        if with_rng and not is_exact:
            seed_all_ranks_alike(source, summary.iteration)
        if _TORCH_RNG in extra_state and has_other_ranks:
            extra_state[_TORCH_RNG] = torch.get_rng_state()
        extra_state[_SCHEDULER] = _for_scheduler(scheduler, extra_state[_SCHEDULER])
        return Resumed(extra_state, has_other_ranks, state.get(_BATCH))

    def check_first_save(self, start: int) -> None:
        """Stop a job, before it trains, whose saves would replace those of a run that it does not continue."""
        with self._in_trainers_words():
            self._checkpointer.check_save(start + 1)

    def is_local(self, iteration: int, *, is_last: bool) -> bool:
        """Tell whether the save of this iteration is between two of the trainer's own."""
        is_due = self._durable_interval > 0 and iteration % self._durable_interval == 0
        return bool(self._settings.local_every) and not is_due and not is_last

    def save(
        self,
        iteration: int,
        model: nn.Module,
        optimizer: Any,
        extra_state: Mapping[str, Any] | None,
        dcp_state: Mapping[str, object],
        *,
        batch_size: int,
        in_background: bool,
        is_last: bool,
        dtype: torch.dtype | None = None,
        with_extra_state_files: bool = True,
    ) -> None:
        """Make the save that the trainer asks for, or a local one if it is between two of the trainer's own.

        Args:
            iteration, model, optimizer, dtype: As for `Checkpointer.save`.
            extra_state: The trainer's own state, or None.
            dcp_state: What the trainer would pass to `dcp.save`. Empty if DCP is not to read the save.
            batch_size: Comes back in `Resumed`.
            in_background: Whether the trainer's own setting asks for a background save.
            is_last: Whether it ends the run or an epoch, and so must be durable.
            with_extra_state_files: Whether the stock trainer is to be able to resume from it.
        """
        if iteration == self._last_durable:  # MindSpeed-MM saves the last step twice
            return
        is_local = self.is_local(iteration, is_last=is_last)
        files = {}
        if extra_state is not None and with_extra_state_files:
            files[extra_state_path(dist.get_rank())] = _as_torch_saves(extra_state)
        options: dict[str, Any] = {
            "state": None if extra_state is None else {EXTRA_STATE: extra_state, _BATCH: batch_size},
            "tier": "local" if is_local else "durable",
            "dtype": dtype,
            "dcp_view": DcpView(dcp_state, files) if dcp_state else None,
        }
        with self._in_trainers_words():
            if in_background or is_local or self._settings.async_save or self._settings.overlap:
                self._checkpointer.save_async(iteration, model, optimizer, overlap=self._settings.overlap, **options)
            else:
                self._checkpointer.save(iteration, model, optimizer, **options)
        if not is_local:
            self._last_durable = iteration

    def _load(
        self, source: str, model: nn.Module, optimizer: Any, also_missing: Sequence[str], **options: Any
    ) -> dict[str, Any]:
        with self._in_trainers_words():
            restored = self._checkpointer.load(
                model,
                optimizer,
                source=source,
                **self._settings.for_loads(also_missing),
                **options,
            )
        assert restored is not None, "find() comes first"
        return restored.state

    @contextmanager
    def _in_trainers_words(self) -> Iterator[None]:
        """Add to an error how this trainer's user gives what `Checkpointer` takes as arguments."""
        try:
            with naming_variables():
                yield
        except CheckpointError as error:
            hints = []
            if "local=FOLDER" in str(error):
                hints.append(f"For local, set the environment variable {PREFIX}LOCAL_DIR.")
            elif isinstance(error, RootInUse) and self._has_only_weights:
                hints.append("What this job has loaded has only weights, so it starts a new run, in a new folder.")
            elif isinstance(error, RootInUse):
                hints.append(f"In this trainer, to continue that run, name {self._root} in {self._words.resume}.")
            if "iteration=" in str(error):
                hints.append(f"To choose an iteration, name its folder in {self._words.resume}.")
            if "weights_only=" in str(error):
                hints.append(f"In this trainer, to start the optimizer afresh, set {self._words.no_optimizer}.")
            if not hints:
                raise
            raise error.with_remedy(" ".join(hints)) from error


def _as_torch_saves(value: object) -> bytes:
    data = io.BytesIO()
    torch.save(value, data)
    return data.getvalue()


def _for_scheduler(scheduler: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored state in the form of the job's scheduler. Under expert parallelism that is a dict of several."""
    is_several = isinstance(scheduler, dict)
    were_several = "last_epoch" not in stored
    if is_several == were_several and (not is_several or scheduler.keys() == stored.keys()):
        return stored
    progress = next(iter(stored.values())) if were_several else stored
    if is_several:
        return {name: _at_progress(each, progress) for name, each in scheduler.items()}
    return _at_progress(scheduler, progress)


def _at_progress(scheduler: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    groups = scheduler.optimizer.param_groups  # the load has restored their rates by parameter name
    return {
        **scheduler.state_dict(),
        **{key: stored[key] for key in _PROGRESS_OF_SCHEDULER},
        "base_lrs": [group["initial_lr"] for group in groups],
        "_last_lr": [group["lr"] for group in groups],
    }
