"""`Checkpointer`: saves and loads for any PyTorch job."""

from __future__ import annotations

import dataclasses
import functools
import operator
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex

import torch
import torch.distributed as dist
from torch import nn

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.engine.background import PendingSave
from layerzero_ckpt.engine.load.options import globs_of
from layerzero_ckpt.engine.save.file_copies import FileCopies
from layerzero_ckpt.engine.save.frozen import FrozenWeights
from layerzero_ckpt.engine.save.overlap import wait_for_copies
from layerzero_ckpt.engine.save.saver import SaveMode
from layerzero_ckpt.errors import CheckpointError, InternalError, StorageError, UsageError
from layerzero_ckpt.formats import discovery, local_record, registry, save_roots, tracker
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.metadata import CheckpointMetadata, ParallelLayout
from layerzero_ckpt.formats.tracker import RELEASE
from layerzero_ckpt.io.locations import Location, PathLike
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.messages import log
from layerzero_ckpt.pytorch import models
from layerzero_ckpt.pytorch.base import FLAGS, NO_ORIGIN, WeightsOrigin
from layerzero_ckpt.pytorch.load import PlainLoadRequest, PlainLoadResult, load_plain_job
from layerzero_ckpt.pytorch.save import collect_state
from layerzero_ckpt.run.finder import Finder
from layerzero_ckpt.run.local_tier import locate_local
from layerzero_ckpt.run.retention import Policy
from layerzero_ckpt.run.run import Run, SaveRequest
from layerzero_ckpt.state import unsaved_buffers
from layerzero_ckpt.state.plain import Models, Names, chunks_of
from layerzero_ckpt.state.rank_state import DcpView, RankState
from optim_state.protocols import OptimizerLike

Tier = Literal["durable", "local"]
FolderPrefix = Literal["iter_", "global_step_"]
_WAYS_TO_GO_ON = (
    "To continue that run, resume it with `load` first. For a new one, use another root, or move this away."
)


@dataclass(frozen=True)
class Restored:
    """What a load gives back.

    Attributes:
        iteration: The checkpoint's. 0 for a start from a base with `weights_only`.
        state: The plain values of the save's `state`. Its objects have been restored in place.
    """

    iteration: int
    state: dict[str, Any]


@dataclass(frozen=True)
class Summary:
    """What `Checkpointer.find` tells of a checkpoint.

    Attributes:
        iteration: None if it records none, or is a `release` that starts a new run.
        world_size: The number of ranks that saved it, if it tells.
        has_optimizer: Whether it has the optimizer's state.
        has_rng_states: Whether it has each rank's RNG states, as our saves do.
    """

    iteration: int | None
    world_size: int | None
    has_optimizer: bool
    has_rng_states: bool


class Checkpointer:
    """Saves into, and loads from, one folder or URL. All ranks of `group` make it and call its methods together.

    An error on any rank is raised on all. Use it in a `with` block, or call `close` at the end.
    Its first save takes `root` over from any other job, unless that would destroy the other's work.

    Args:
        root: A path or an fsspec URL.
        keep: Which checkpoints stay, such as `[KeepLast(3), KeepEvery(1000)]`. By default all.
        group: The process group. By default all ranks; a single process needs none.
        storage_options: For fsspec, if `root` is a URL.
        timeout: The seconds for which a call waits for a rank that shows no progress. By default two hours.
        local: A folder on each node's own disk or in /dev/shm, for saves with `tier="local"`.
        replicas: How many other nodes keep a copy of each file that is on a node's own disk, in `local` or in `root`.
            By default 1 with `local`, and else 0.
        folder_prefix: Whether an iteration's folder is named like `iter_0000100` or like `global_step_100`.

    Raises:
        StorageError: Some rank cannot write into `root`. If that holds a checkpoint to load, this is a warning.
        UsageError: `keep` holds no policies, `root` is a URL that lost a slash, or this process is not in `group`.
    """

    def __init__(
        self,
        root: PathLike,
        keep: Policy | Iterable[Policy] | None = None,
        group: dist.ProcessGroup | None = None,
        storage_options: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        local: PathLike | None = None,
        replicas: int | None = None,
        folder_prefix: FolderPrefix = "iter_",
    ) -> None:
        policies = _policies(keep)
        replication = _replication(replicas, has_local=local is not None)
        self._storage_options = storage_options
        self._is_closed = False
        self._pretrained: str | None = None  # the Hugging Face folder that a load had for its base
        self._origin: WeightsOrigin | None = None  # of the model in the last save that left frozen weights out
        self._coordinator = Coordinator(group, timeout)
        self._root = self._coordinator.run_on_all(lambda: locate(root, storage_options))
        if folder_prefix != tracker.FOLDER_PREFIX and (folder_prefix != tracker.STEP_PREFIX or not self._root.renames):
            raise UsageError(
                f'folder_prefix must be "iter_", or on a file system "global_step_", not {folder_prefix!r}.'
            )
        self._local = None if local is None else self._coordinator.run_on_all(lambda: locate_local(local))
        self._finder = Finder(self._coordinator)
        self._run = Run(
            self._root,
            self._coordinator,
            policies,
            remedy=_WAYS_TO_GO_ON,
            local=self._local,
            replication=replication,
            folder_prefix=folder_prefix,
        )
        try:
            self._run.probe()
        except StorageError as error:
            if not self._coordinator.run_on_rank_0(self._holds_a_checkpoint):
                raise
            if self._coordinator.is_rank_0:
                log.warning("%s Loading works; a save will fail.", error)

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except (CheckpointError, InternalError) as failure:
            if error is None:
                raise
            log.error("The last background save failed: %s", failure)

    def close(self) -> None:
        """Wait for a background save and for pruning, and free the host copy.

        Raises:
            CheckpointError: A background save has failed, and no earlier call has said so.
        """
        self._is_closed = True
        models.forget_trained(self)
        try:
            self._run.close()
        finally:
            if not self._run.saver.is_busy:  # after Ctrl-C the save goes on, and needs the other ranks
                self._coordinator.close()

    def save(
        self,
        iteration: int,
        model: Models,
        optimizer: OptimizerLike | None = None,
        *,
        ema: Models | None = None,
        state: Mapping[str, Any] | None = None,
        names: Names = None,
        only_trainable: bool = False,
        tier: Tier = "durable",
        dtype: torch.dtype | None = None,
        dcp_view: DcpView | None = None,
    ) -> str:
        """Save a checkpoint, and return once it is durable. Nothing in the job is changed.

        Args:
            iteration: A whole number of at least 0. The run's earlier save of it is replaced.
            model: A module or a list of chunks, under any wrappers.
            optimizer: One optimizer, or a list or dict of them.
            ema: A second module with the model's names, or an `AveragedModel`.
            state: Plain values, random generators, and objects with `state_dict` and `load_state_dict`.
            names: From local to global names, of tensors or modules that one rank owns whole.
            only_trainable: Leave out the frozen parameters that a resume can get from the base or the script.
            tier: "local" saves into the local tier alone. "durable" saves into the root, and into that tier too.
            dtype: The dtype to store floating-point weights in. By default their own.
            dcp_view: Makes the folder a checkpoint of torch.distributed.checkpoint too.

        Returns:
            The checkpoint's folder.

        Raises:
            Unsupported: A tensor or a value could not be loaded again as it is.
            Mismatch: The ranks' shards do not form whole tensors, or tensors of one name differ.
            StorageError: The file system or the object store refused. Earlier checkpoints are intact.
            Superseded: Another job has taken the root, or has got further there. It is a `StorageError`.
            RootInUse: The job has not resumed the root's run, and would write over it. It is a `UsageError`.
            UsageError: An argument cannot work.
        """
        self._require_tier(tier)
        with self._run.turn():
            collected, request = self._collect(iteration, model, optimizer, ema, state, names, only_trainable, tier)
            return self._run.save(dataclasses.replace(collected, dtype=dtype, dcp_view=dcp_view), request)

    def save_async(
        self,
        iteration: int,
        model: Models,
        optimizer: OptimizerLike | None = None,
        *,
        ema: Models | None = None,
        state: Mapping[str, Any] | None = None,
        names: Names = None,
        only_trainable: bool = False,
        tier: Tier = "durable",
        dtype: torch.dtype | None = None,
        dcp_view: DcpView | None = None,
        overlap: bool = False,
    ) -> PendingSave:
        """Copy the job's state to the host, and write it in the background. Any change after the return is safe.

        It first waits for an earlier background save. The arguments are those of `save`, and:

        Args:
            overlap: Return before the weights and the optimizer's state are copied. The optimizer's next step waits
                for that, and nothing else may change them meanwhile.

        Returns:
            The save in flight, with `done()` and `result()`.

        Raises:
            CheckpointError: As for `save`. An error of the write comes from `result()`, the next call or `close()`.
        """
        self._require_tier(tier)
        with self._run.turn():
            collected, request = self._collect(iteration, model, optimizer, ema, state, names, only_trainable, tier)
            collected = dataclasses.replace(collected, dtype=dtype, dcp_view=dcp_view)
            return self._run.start_save(collected, request._replace(mode=SaveMode.in_background(overlap=overlap)))

    def load(
        self,
        model: Models,
        optimizer: OptimizerLike | None = None,
        *,
        ema: Models | None = None,
        state: Mapping[str, Any] | None = None,
        names: Names = None,
        iteration: int | None = None,
        base: PathLike | None = None,
        weights_only: bool = False,
        allow_missing: str | Iterable[str] = (),
        take_first_copy: str | Iterable[str] = (),
        allow_other_base: bool = False,
        allow_change: str | Iterable[str] = (),
        base_only: bool = False,
        source: PathLike | None = None,
        allow_unused: bool = False,
        restore_rng: bool = True,
    ) -> Restored | None:
        """Load the latest checkpoint in place, on any layout. Every byte is verified.

        Args:
            model, optimizer, ema, state, names: As for `save`. The objects in `state` are restored in place.
            iteration: The checkpoint to take, if not the latest.
            base: A checkpoint in any format. It gives everything to a new run, and later the weights that the
                run's own checkpoints lack.
            weights_only: Leave the optimizer, `state` and the RNG state alone. With `base` this applies only to
                a new run, so that the same call resumes fully once the run has a checkpoint.
            allow_missing: Globs of tensors and keys of `state` that only one of the job and the checkpoint need have.
            take_first_copy: Globs of tensors whose replicas differed at the save. The lowest rank's is taken.
            allow_other_base: Go on, with a warning, if `base` has other values than the run was trained with.
            allow_change: Keys of the model's config, such as `rope_theta`, that may differ from the checkpoint's,
                and globs of non-persistent buffers that may.
            base_only: Take the weights of `base` and nothing else, whatever the root holds, as for a reference model.
            source: The checkpoint or the root to resume from, whatever this one holds.
            allow_unused: Go on, with a warning, if the checkpoint has weights that the model has not.
            restore_rng: Whether a resume sets the process's RNG states.

        Returns:
            The iteration and the plain values of `state`. None if there is no checkpoint yet, and no `base`.

        Raises:
            Mismatch: The checkpoint does not fit the job. Nothing was changed.
            CorruptCheckpoint: Files are missing or damaged. The remedy names the newest good checkpoint.
            Unsupported: The model, the optimizer or the checkpoint is of a kind that cannot be served.
            UsageError: An argument cannot work.
        """
        self._require_open()
        self._run.settle()
        wait_for_copies()  # another Checkpointer may be saving the same model
        if isinstance(iteration, SupportsIndex):
            iteration = operator.index(iteration)
        elif iteration is not None and str(iteration) != RELEASE:
            raise UsageError(f"The iteration must be a whole number, not {iteration!r}.")
        if base_only and (base is None or iteration is not None):
            raise UsageError("base_only=True needs a base, and takes no iteration.")
        if source is not None and (base is not None or iteration is not None):
            raise UsageError("source names the whole checkpoint, and takes no base and no iteration.")
        with self._coordinator.call("A load"), self._finder.reading():
            if source is not None:
                base, iteration = self._resolve(source)
            is_second_model = self._coordinator.all_reduce(lambda: _look_at(model), all)
            is_beside_run = is_second_model and self._coordinator.all_true(models.is_second_model(model, self._root))
            own = None
            if not base_only and (source is None or base is None):
                own = self._finder.find(self._root, iteration, FLAGS.iteration, self._local)
            if (optimizer is not None or state) and (base is not None or not weights_only):
                self._finder.require_no_lost_local_save(own, FLAGS.iteration, "local=FOLDER")
            if not base_only and not (is_second_model and optimizer is None):
                self._run.lineage.note_look(self._finder.seen_in(self._root))
            if optimizer is not None:
                self._coordinator.run_on_all(lambda: models.require_no_moved_reference(self._root, model))
                models.note_trained(self, self._root, model)
            if own is None and base is None:
                if self._coordinator.is_rank_0:
                    log.info("%s holds no checkpoint: this is a new run.", self._root)
                return None

            request = PlainLoadRequest(
                model=model,
                optimizer=optimizer,
                ema=ema,
                state=state,
                names=names,
                iteration=iteration,
                own=own,
                locate_base=None if base is None else functools.partial(self._locate_base, base),
                weights_only=weights_only or base_only,
                allow_missing=globs_of(allow_missing),
                take_first_copy=globs_of(take_first_copy),
                allow_other_base=allow_other_base,
                allow_change=globs_of(allow_change),
                allow_unused=allow_unused,
                restore_rng=restore_rng,
                is_second_model=is_second_model,
                is_beside_run=is_beside_run,
            )
            result = load_plain_job(self._coordinator, request)
        self._note_load(request, result)
        return Restored(result.iteration, result.values)

    def find(self, source: PathLike | None = None) -> Summary | None:
        """Describe the checkpoint that `load` would take, from this root or from `source`. None if there is none."""
        self._require_open()
        self._run.settle()
        with self._coordinator.call("A search"), self._finder.reading():
            elsewhere, iteration = (None, None) if source is None else self._resolve(source)
            if elsewhere is None:
                ref = self._finder.find(self._root, iteration, FLAGS.iteration, self._local)
            else:
                ref = self._finder.find(self._locate_base(elsewhere), None, FLAGS.iteration)
            return None if ref is None else self._coordinator.run_on_rank_0(lambda: _summary_of(ref))

    def check_save(self, iteration: int) -> None:
        """Raise now the `RootInUse` that a first save of this iteration would raise. Call it after the load."""
        self._require_open()
        self._run.settle()
        with self._coordinator.call("A check"):
            self._run.require_claim(iteration)

    def _resolve(self, source: PathLike) -> tuple[PathLike | None, int | None]:
        """Return `source` as a base if it is outside the root, and else as an iteration. None stands for the newest."""

        def resolve() -> tuple[bool, int | None]:
            location = self._locate_base(source)
            tag = tracker.tag_of(location.name)
            if not isinstance(tag, int) or location.parent.identity() != self._root.identity():
                return location.identity() == self._root.identity(), None
            is_newest = tag == tracker.read_tracker(self._root) and not (self._root / local_record.NAME).stat()
            return True, None if is_newest else tag

        is_in_root, iteration = self._coordinator.run_on_rank_0(resolve)
        return None if is_in_root else source, iteration

    def _note_load(self, request: PlainLoadRequest, result: PlainLoadResult) -> None:
        models.note_origin(request.model, result.origin)
        base = result.origin.base
        is_pretrained = base and discovery.is_hf_folder(base)
        if base and is_pretrained and (request.has_run_state or not request.is_second_model):
            self._pretrained = str(base.location)
        if result.is_from_base:
            return
        chosen = request.iteration if isinstance(request.iteration, int) else None
        modules = weakref.WeakSet(models.modules_of(request.model))
        ancestor = self._finder.ancestor(result.iteration, result.checkpoint.metadata.identity, chosen=chosen)
        is_behind = self._finder.passed_over_for(request.own) is not None
        ancestor = ancestor._replace(
            may_replace=result.has_all and not request.takes_only_weights and not is_behind,
            is_same_run=result.has_all,
            modules=None if request.is_resume else modules,
        )
        self._run.lineage.note_load(ancestor, is_resume=request.is_resume)
        self._run.lineage.note_model(modules)
        if request.locate_base and not (request.has_run_state or request.is_beside_run or chosen is not None):
            models.note_given_trained_weights(self._root, request.model)

    def _require_tier(self, tier: Tier) -> None:
        self._require_open()
        if tier not in ("durable", "local"):
            raise UsageError(f'tier must be "durable" or "local", not {tier!r}.')
        if tier == "local" and self._local is None:
            raise UsageError("This Checkpointer has no local tier.", remedy="Make it with local=FOLDER.")

    def _collect(
        self,
        iteration: int,
        model: Models,
        optimizer: OptimizerLike | None,
        ema: Models | None,
        state: Mapping[str, object] | None,
        names: Names,
        only_trainable: bool,
        tier: Tier,
    ) -> tuple[RankState, SaveRequest]:
        coordinator = self._coordinator
        if isinstance(iteration, SupportsIndex):  # such as NumPy's integers; the save refuses any other kind
            iteration = operator.index(iteration)
        origin = self._reliable_origin(model, iteration) if only_trainable else None
        with coordinator.sharing_errors():
            collected = collect_state(
                coordinator,
                iteration,
                model,
                optimizer,
                ema=ema,
                state=state,
                names=names,
                only_trainable=only_trainable,
                pretrained=self._pretrained,
                once_trainable=() if origin else models.once_trainable(self._root),
            )
        models.note_trained(self, self._root, model)
        self._run.lineage.note_model(models.modules_of(model))
        metadata = CheckpointMetadata(layout=ParallelLayout(coordinator.size))
        request = SaveRequest(iteration, metadata, is_local=tier == "local")
        if origin:
            find = functools.partial(origin.find_supplied, coordinator, None if names else model, collected.model)
            request = request._replace(base=origin.base.location if origin.base else None, find_supplied=find)
        return collected, request

    def _reliable_origin(self, model: Models, iteration: int) -> WeightsOrigin | None:
        """Return where a resume can get the model's frozen weights. None if only the script has ever set them."""
        origin = models.origin_of(model)
        base = origin.base.location if origin and origin.base else None
        if base and type(iteration) is int and not self._run.can_rely_on(base, iteration):
            origin = NO_ORIGIN
        if origin is not self._origin:
            self._origin = origin
            self._run.saver.frozen = FrozenWeights()
        return origin

    def _holds_a_checkpoint(self) -> bool:
        has_local_save = (self._root / local_record.NAME).stat() is not None
        return has_local_save or save_roots.find(self._root, None, FLAGS.iteration) is not None

    def _locate_base(self, base: PathLike) -> Location:
        """Locate a base. The root's storage options serve the base too, unless the root is in another kind of store."""
        root_scheme, is_url, _ = str(self._root).partition("://")
        is_other_store = bool(is_url) and not str(base).startswith(f"{root_scheme}://")
        return locate(base, None if is_other_store else self._storage_options)

    def _require_open(self) -> None:
        if self._is_closed:
            raise UsageError("This Checkpointer is closed.", remedy="Make a new one.")


def _summary_of(ref: CheckpointRef) -> Summary:
    with registry.with_recovery_hint(ref, FLAGS.iteration):
        checkpoint = registry.open_ref(ref)
        has_rng_states = "rng_states" in checkpoint.stored_state(0).fields
    metadata = checkpoint.metadata
    return Summary(
        iteration=None if ref.tag == RELEASE else metadata.iteration,
        world_size=metadata.layout.world_size if metadata.layout else None,
        has_optimizer=metadata.has_optimizer or metadata.optimizer_unavailable_reason is not None,
        has_rng_states=has_rng_states,
    )


def _look_at(model: Models) -> bool:
    """Note the first values of the model's non-persistent buffers, and tell whether it is a second model."""
    unsaved_buffers.observe(chunk for chunk in chunks_of(model) if isinstance(chunk, nn.Module))
    return models.is_second_model(model)


def _policies(keep: Policy | Iterable[Policy] | None) -> list[Policy]:
    if keep is None:
        return []
    policies = list(keep) if isinstance(keep, Iterable) else [keep]
    if not all(hasattr(policy, "select") for policy in policies):
        raise UsageError(f"keep takes policies such as KeepLast(3) and KeepEvery(1000), not {keep!r}.")
    return policies


def _replication(replicas: int | None, *, has_local: bool) -> FileCopies:
    if replicas is None:
        return FileCopies(copies=1 if has_local else 0)
    if type(replicas) is not int or replicas < 0:
        raise UsageError(f"replicas must be a whole number of at least 0, not {replicas!r}.")
    return FileCopies(replicas)
