"""What a load gives a Megatron job besides tensors: its progress, scheduler, loss scale and RNG state."""

from __future__ import annotations

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.native.ranked import RankedCheckpoint
from layerzero_ckpt.formats.registry import OpenedCheckpoint
from layerzero_ckpt.formats.training_state import CHECKPOINT_VERSION, TrainingState
from layerzero_ckpt.megatron import loop_state, mindspeed_mm, versions
from layerzero_ckpt.megatron.job import Job
from layerzero_ckpt.megatron.model_files import note_loaded
from layerzero_ckpt.megatron.model_settings import SavedModel, require_same_settings
from layerzero_ckpt.megatron.objects import Progress, TrainingObjects
from layerzero_ckpt.megatron.request import LoadRequest
from layerzero_ckpt.messages import log
from layerzero_ckpt.models.megatron.arguments import SAMPLE_COUNTERS
from layerzero_ckpt.tensors import devices

_FIELDS = ("args", "scheduler", "grad_scaler", "rng_states", "rerun_state", "flops", "device_type")


class MegatronStateLoad:
    """The load of a job's state besides its tensors.

    All ranks make one together, which reads and checks the state and changes nothing. `restore` then sets it.

    Attributes:
        saved: This rank's own state on the layout of the save, and otherwise rank 0's.
    """

    def __init__(
        self, job: Job, request: LoadRequest, source: OpenedCheckpoint, objects: TrainingObjects, *, same_layout: bool
    ) -> None:
        """Read the state.

        Raises:
            Mismatch: It lacks what the request asks for, or was trained with arguments that may not change.
        """
        self._job = job
        self._request = request
        self._checkpoint = source.checkpoint
        self._objects = objects
        self._same_layout = same_layout
        self._is_rank_0 = job.coordinator.is_rank_0
        if same_layout:
            run = job.coordinator.run_on_all
        else:
            run = job.coordinator.run_on_rank_0
        self.saved: TrainingState = run(self._read)

    def restore(self) -> Progress:
        """Set the state, and return the iteration and the FLOP count. All ranks must call this."""
        progress = Progress(self._iteration(), self.saved.flops or 0)
        self._job.coordinator.run_on_all(lambda: self._restore(progress))
        if versions.notify("get_checkpoint_version") is None:
            versions.notify("set_checkpoint_version", CHECKPOINT_VERSION)
        if self._request.is_resume:
            self._note_resume(progress)
            self._warn_of_data_order()
        return progress

    def _read(self) -> TrainingState:
        rank = self._job.coordinator.rank if self._same_layout else 0
        saved = self._checkpoint.training_state(*_FIELDS, rank=rank)
        self._check_nothing_is_absent(saved)
        if self._request.wants_optimizer and self._objects.scheduler is not None:
            loop_state.check_scheduler(self._objects.scheduler, saved.scheduler or {})
        if self._is_rank_0:
            require_same_settings(SavedModel.of(self._checkpoint), self._request, self._objects.chunks)
            note_loaded(self._objects.chunks, self._checkpoint)
        return saved

    def _check_nothing_is_absent(self, saved: TrainingState) -> None:
        request = self._request
        metadata = self._checkpoint.metadata
        absent = {}  # with the flag that does without it
        if request.wants_optimizer and self._objects.optimizer is not None and not metadata.has_optimizer:
            absent["optimizer state"] = "--no-load-optim"
        elif request.wants_optimizer and self._objects.scheduler is not None and saved.scheduler is None:
            absent["scheduler state"] = "--no-load-optim"
        if request.wants_rng and isinstance(self._checkpoint, RankedCheckpoint) and saved.rng_states is None:
            absent["RNG state"] = "--no-load-rng"
        if not absent:
            return
        summary = f"{self._checkpoint.location} has no {' and no '.join(absent)}."
        if metadata.optimizer_unavailable_reason:
            summary += f" {metadata.optimizer_unavailable_reason}"
        remedy = f"Pass {' '.join(absent.values())} to go on without, or --finetune to take only the weights."
        raise Mismatch(summary, remedy=remedy)

    def _iteration(self) -> int:
        request = self._request
        if request.is_resume and request.flags.override_ckpt_iteration is not None:
            return request.flags.override_ckpt_iteration
        if request.is_fresh:
            return 0
        return self._checkpoint.iteration or 0

    def _restore(self, progress: Progress) -> None:
        request = self._request
        if request.is_resume:
            versions.set_progress(progress.iteration, progress.flops, self._counters())
        if request.wants_optimizer:
            self._restore_scalers()
            if self._objects.scheduler is not None:
                loop_state.restore_scheduler(self._objects.scheduler, self.saved.scheduler or {})
        if request.is_resume and not request.is_fresh and self._same_layout and self.saved.rerun_state:
            loop_state.restore_rerun(self.saved.rerun_state)
        if request.wants_rng:
            self._restore_rng(progress.iteration)

    def _counters(self) -> dict[str, int]:
        counters = {}
        if not self._request.is_fresh:
            counters = {name: getattr(self.saved.args, name, 0) or 0 for name in SAMPLE_COUNTERS}
        iteration = self._request.flags.override_ckpt_iteration
        if iteration is not None:
            samples = iteration * versions.get_args().global_batch_size
            counters.update(consumed_train_samples=samples, skipped_train_samples=0)
        return counters

    def _restore_scalers(self) -> None:
        for scaler in loop_state.scalers(self._objects.optimizer):
            if self.saved.grad_scaler:
                loop_state.restore_scaler(scaler, self.saved.grad_scaler)
            elif scaler.state_dict() and self._is_rank_0:
                log.warning("The checkpoint was not trained with a dynamic loss scale, so the scale starts afresh.")

    def _restore_rng(self, iteration: int) -> None:
        saved = self.saved.rng_states
        # An NPU's state and a GPU's have the same size. Files that do not name their device are trusted.
        is_same_device = self.saved.device_type in (None, devices.in_use())
        rng_state = None
        if saved and self._same_layout and is_same_device:
            rng_state = loop_state.own_rng(saved)
        if rng_state:
            loop_state.restore_rng(rng_state)
            self._job.note_resumed_rng(rng_state)
            return
        loop_state.derive_rng(iteration)
        if self._is_rank_0:
            log.warning(
                "%s was saved on another layout, kind of device or format, so its RNG state and per-rank state "
                "cannot be restored. Each rank gets a new one, which follows from the seed and the iteration.",
                self._checkpoint.location,
            )

    def _warn_of_data_order(self) -> None:
        """Warn if the data-parallel size has changed and the job's sampler shuffles by it."""
        args = versions.get_args()
        shuffles_by_rank = mindspeed_mm.is_running() or getattr(args, "dataloader_type", None) == "cyclic"
        then = getattr(self.saved.args, "data_parallel_size", None)
        now = args.data_parallel_size
        if self._is_rank_0 and shuffles_by_rank and not self._request.is_fresh and then not in (None, now):
            log.warning(
                "The data-parallel size was %s, and is now %s. The order of the data may change with it, so that "
                "this epoch repeats some samples and skips others.",
                then,
                now,
            )

    def _note_resume(self, progress: Progress) -> None:
        versions.notify("set_loaded_iteration", self._checkpoint.iteration or 0)
        if progress.iteration:
            versions.notify("ft_integration.on_checkpoint_loaded", is_local_chkpt=False)
