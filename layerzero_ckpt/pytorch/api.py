"""`save`, `save_async` and `load`: one state dict at one path. They touch no tracker, no retention and no RNG state."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import operator
import os
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch.distributed as dist

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.topology import Nodes, folder_key, nodes_for_writing
from layerzero_ckpt.engine.background import PendingSave
from layerzero_ckpt.engine.load.options import globs_of
from layerzero_ckpt.engine.save.commit import commit, report
from layerzero_ckpt.engine.save.folder import SingleFolder
from layerzero_ckpt.engine.save.overlap import wait_for_copies
from layerzero_ckpt.engine.save.saver import PreparedSave, SaveMode, Saver
from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.metadata import CheckpointMetadata, ParallelLayout, new_save_id
from layerzero_ckpt.io.locations import Location, PathLike
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.pytorch import state_dicts
from layerzero_ckpt.run.finder import Finder


def save(
    state: Mapping[str, Any],
    path: PathLike,
    *,
    overwrite: bool = False,
    iteration: int | None = None,
    as_dcp: bool = False,
    only_trainable: bool = False,
    group: dist.ProcessGroup | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> str:
    """Save a state dict into a folder, and return once it is durable. All ranks of `group` call this together.

    Example:
        layerzero_ckpt.save({"model": model, "optimizer": optimizer, "step": 100}, "ckpt/step-100")

    Args:
        state: A nested dict of tensors, DTensors, modules, optimizers, stateful objects and plain values.
        path: The checkpoint's folder, or its fsspec URL. Other files in it stay.
        overwrite: Replace a checkpoint of ours that is there. A kill leaves either that or the new one.
        iteration: The number that the checkpoint records. By default 0, or N for a folder named `iter_N`.
        as_dcp: Make the folder readable by `torch.distributed.checkpoint.load` too. No tensor is stored twice.
        only_trainable: Leave out the model's frozen parameters. A load checks that its model has the same values.
        group: The process group. By default all ranks; a single process needs none.
        storage_options: For fsspec, if `path` is a URL.

    Returns:
        The checkpoint's folder.

    Raises:
        RootInUse: The folder holds a checkpoint that may not be replaced.
        Unsupported: A tensor or a value could not be loaded again as it is.
        Mismatch: The ranks' shards do not form whole tensors.
        StorageError: The file system or the object store refused.
    """
    session = _session_of(group)
    with session.saver.turn():
        destination, save_id = session.destination(path, storage_options, overwrite=overwrite)
        prepared = session.prepare(
            state, destination, iteration, SaveMode.BLOCKING, as_dcp=as_dcp, only_trainable=only_trainable
        )
        return _commit(prepared, save_id, destination)


def save_async(
    state: Mapping[str, Any],
    path: PathLike,
    *,
    overwrite: bool = False,
    iteration: int | None = None,
    as_dcp: bool = False,
    only_trainable: bool = False,
    group: dist.ProcessGroup | None = None,
    storage_options: Mapping[str, Any] | None = None,
    overlap: bool = False,
) -> PendingSave:
    """Copy a state dict to the host, and write it in the background. Any change after the return is safe.

    It first waits for an earlier background save. The arguments are those of `save`, and:

    Args:
        overlap: Return before the weights and the state of a live optimizer are copied. Its next step waits for that,
            and nothing else may change them meanwhile.

    Returns:
        The save in flight, with `done()` and `result()`. Its error comes from `result()` or from the next call.
    """
    session = _session_of(group)
    with session.saver.turn():
        destination, save_id = session.destination(path, storage_options, overwrite=overwrite)
        prepared = session.prepare(
            state,
            destination,
            iteration,
            SaveMode.in_background(overlap=overlap),
            as_dcp=as_dcp,
            only_trainable=only_trainable,
        )
        return session.saver.in_background(functools.partial(_commit, prepared, save_id, destination))


def load(
    state: Mapping[str, Any],
    path: PathLike,
    *,
    allow_missing: str | Iterable[str] = (),
    take_first_copy: str | Iterable[str] = (),
    allow_change: str | Iterable[str] = (),
    allow_unused: bool = False,
    group: dist.ProcessGroup | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Fill a state dict in place from a checkpoint, on any layout. All ranks of `group` call this together.

    Tensors, modules, optimizers and stateful objects are restored in place. Plain values are replaced in their dicts.
    Entries at the top of the saved state that `state` does not have are left unread.

    Example:
        state = {"model": model, "optimizer": optimizer, "step": 0}
        layerzero_ckpt.load(state, "ckpt/step-100")

    Args:
        state: As for `save`.
        path: A checkpoint in any format.
        allow_missing: Globs of the tensors and values that only one of `state` and the checkpoint need have.
        take_first_copy: Globs of the tensors and values that differed between ranks. The lowest rank's is taken.
        allow_change: Keys of the model's config that may differ from the checkpoint's.
        allow_unused: Go on, with a warning, if the checkpoint has weights that `state` has not.
        group, storage_options: As for `save`.

    Raises:
        Mismatch: There is no checkpoint, or it does not fit. Nothing was changed.
        CorruptCheckpoint: Files are missing or damaged.
    """
    session = _session_of(group)
    session.saver.wait()
    wait_for_copies()
    coordinator = session.saver.coordinator
    finder = Finder(coordinator)
    options = dataclasses.replace(
        state_dicts.OPTIONS,
        allow_missing=globs_of(allow_missing),
        take_first_copy=globs_of(take_first_copy),
        allow_change=globs_of(allow_change),
        allow_unexpected=allow_unused,
    )
    with coordinator.call("A load"), finder.reading():
        with coordinator.sharing_errors():
            source = locate(path, storage_options)
        ref = finder.find(source, None, options.flags.iteration)
        if ref is None:
            raise Mismatch(f"{source} does not exist, or holds no complete checkpoint.")
        state_dicts.load_state_dict(coordinator, state, ref, options)


def close(group: dist.ProcessGroup | None = None) -> None:
    """Wait for a background save of `save_async`, and free its host copy and the connections.

    Raises:
        CheckpointError: That save has failed, and no earlier call has said so.
    """
    session = _sessions.get(_key_of(group))
    if session is None:
        return
    try:
        session.saver.wait()
    finally:
        if not session.saver.is_busy:  # after Ctrl-C the save goes on
            del _sessions[_key_of(group)]
            session.saver.coordinator.close()


class _Session:
    """What the calls of one process group reuse: the connections, the plan, the host copy and the nodes."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.saver = Saver(Coordinator(group))
        self._nodes: dict[str, Nodes] = {}  # by a digest of the places that the ranks see

    def destination(
        self, path: PathLike, storage_options: Mapping[str, Any] | None, *, overwrite: bool
    ) -> tuple[SingleFolder, str]:
        """Return the destination of a save, and its id. Folders with the same parent are probed only once."""
        coordinator = self.saver.coordinator
        with coordinator.sharing_errors():
            folder = locate(path, storage_options)
        place, save_id = coordinator.all_reduce(lambda: _place_of(folder), _digest_and_id)
        nodes = self._nodes.get(place)
        if nodes is None:
            nodes = nodes_for_writing(coordinator, folder)
            place, _ = coordinator.all_reduce(lambda: _place_of(folder), _digest_and_id)  # the parent exists by now
            self._nodes[place] = nodes
        return SingleFolder(folder=folder, fenced=folder, nodes=nodes, overwrite=overwrite), save_id

    def prepare(
        self,
        state: Mapping[str, Any],
        destination: SingleFolder,
        iteration: int | None,
        mode: SaveMode,
        *,
        as_dcp: bool,
        only_trainable: bool,
    ) -> PreparedSave:
        """Collect a state dict, and have the engine prepare its save."""
        coordinator = self.saver.coordinator
        with coordinator.sharing_errors():
            if iteration is None:
                tag = tracker.tag_of(destination.folder.name)
                iteration = tag if isinstance(tag, int) else 0
            iteration = operator.index(iteration)
            collected = state_dicts.collect_state_dict(
                coordinator, state, iteration, as_dcp=as_dcp, only_trainable=only_trainable
            )
        return self.saver.prepare(collected, iteration, [destination.nodes], mode)


class _SingleProcess:
    """The key of the session of a process that is in no group."""


_sessions: weakref.WeakKeyDictionary[object, _Session] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_sessions.clear)


def _key_of(group: dist.ProcessGroup | None) -> object:
    if not dist.is_available() or not dist.is_initialized():
        return _SingleProcess
    return group or dist.group.WORLD


def _session_of(group: dist.ProcessGroup | None) -> _Session:
    key = _key_of(group)
    if not isinstance(key, dist.ProcessGroup | type) or key not in _sessions:
        _sessions[key] = _Session(group)  # it refuses a group that this process is not in
    return _sessions[key]


def _place_of(folder: Location) -> Hashable:
    is_own_place = folder.renames and (folder.is_link() or os.path.ismount(folder.path))
    return folder_key(folder if is_own_place else folder.parent)


def _digest_and_id(places: list[Hashable]) -> tuple[str, str]:
    return hashlib.sha256(repr(places).encode()).hexdigest(), new_save_id(None)


def _commit(prepared: PreparedSave, save_id: str, destination: SingleFolder) -> str:
    metadata = CheckpointMetadata(layout=ParallelLayout(prepared.saver.coordinator.size))
    try:
        committed = commit(prepared, metadata, save_id, [destination])[destination]
    finally:
        destination.close()
    report(prepared, committed)
    return str(committed.folder)
