"""The search for a run's own checkpoint: in the local tier, then in the root, on whichever nodes have its files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from layerzero_ckpt.errors import CorruptCheckpoint
from layerzero_ckpt.formats import discovery
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.local_record import LocalRecord, Sighting, judge
from layerzero_ckpt.formats.metadata import SaveIdentity
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.load.choice import find_together
from layerzero_ckpt.messages import log
from layerzero_ckpt.recovery.nodes import Nodes
from layerzero_ckpt.recovery.peer_files import Exchange
from layerzero_ckpt.recovery.sources import folder_of_save, gather
from layerzero_ckpt.recovery.spread_root import SpreadSave, choose_spread
from layerzero_ckpt.runtime.coordinator import Coordinator


class Finder:
    """Finds checkpoints for a job's loads. All ranks make one, and call its methods together."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._exchanges: list[Exchange] = []
        self._depth = 0
        self._durable_parents: dict[str, SaveIdentity | None] = {}  # of the local saves that were found, by id

    @contextmanager
    def reading(self) -> Iterator[None]:
        """What `find` gives can be read until the outermost of these blocks ends."""
        self._depth += 1
        try:
            yield
            if self._depth == 1 and self._exchanges:
                self._coordinator.barrier()
        finally:
            self._depth -= 1
            while self._depth == 0 and self._exchanges:
                self._exchanges.pop().close()

    def find(
        self, root: Location, iteration: int | None, flag: str, local: Location | None = None
    ) -> CheckpointRef | None:
        """As `find_together`. Steps of all ranks, inside `reading`.

        Args:
            root, iteration, flag: As for `discovery.find`.
            local: This node's folder of the local tier, if the job has one.
        """
        nodes = Nodes(self._coordinator, root)
        record = _valid_record(nodes, root) if local else None
        if local and record:
            ref = self._find_local(root, local, record, iteration, flag)
            if ref:
                return ref
            # After a rewind that only local saves have followed, the tracker still names the abandoned line.
            parent = record.parent
            if iteration is None and parent and parent.save_id != record.root.save_id:
                iteration = parent.iteration
        spread = choose_spread(nodes, root, iteration, flag)
        if spread is None:
            return find_together(self._coordinator, root, iteration, flag)
        return self._find_spread(nodes, root, spread, flag)

    def durable_save_behind(self, identity: SaveIdentity | None) -> SaveIdentity | None:
        """For a local save that `find` has given, the last durable save of its line. Any other stands for itself."""
        return self._durable_parents.get(identity.save_id, identity) if identity else None

    def _find_local(
        self, root: Location, local: Location, record: LocalRecord, iteration: int | None, flag: str
    ) -> CheckpointRef | None:
        named = (save for save in (record.save, record.last_finite) if save and iteration in (None, save.iteration))
        save = next(named, None)
        if save is None:
            return None
        is_root = self._coordinator.is_root
        run_folder = local / record.folder
        folder = folder_of_save(run_folder, save.iteration, save.save_id)
        try:
            folder = self._gather(Nodes(self._coordinator, run_folder), folder, save, has_fallback=True)
        except CorruptCheckpoint as error:
            if is_root:
                log.warning("The local save is lost. %s Falling back to %s.", " ".join(error.lines), root)
            return None
        if is_root:
            log.info("Taking iteration %d from the local tier.", save.iteration)
        if is_root and record.last_finite and record.last_finite != save:
            log.warning("The last finite local save is taken with %s.", flag.format(record.last_finite.iteration))
        self._durable_parents[save.save_id] = record.parent
        return CheckpointRef(folder, discovery.OURS, save.iteration, root, save.save_id)

    def _find_spread(self, nodes: Nodes, source: Location, save: SpreadSave, flag: str) -> CheckpointRef:
        identity, tag, is_in_root = save
        folder = folder_of_save(source, tag, identity.save_id) if is_in_root and tag is not None else source
        try:
            folder = self._gather(nodes, folder, identity, has_fallback=False)
        except CorruptCheckpoint as error:
            remedy = (
                "Each node has a disk of its own. Start the job on the nodes that have those files, "
                f"or choose an earlier save with {flag.format('N')}."
            )
            raise error.with_remedy(remedy) from None
        return CheckpointRef(folder, discovery.OURS, tag, source if is_in_root else None, identity.save_id)

    def _gather(self, nodes: Nodes, folder: Location, save: SaveIdentity, *, has_fallback: bool) -> Location:
        assert self._depth, "reading() comes first"
        gathered = gather(nodes, folder, save.save_id, has_fallback=has_fallback)
        if gathered.exchange:
            self._exchanges.append(gathered.exchange)
        return gathered.folder


def _valid_record(nodes: Nodes, root: Location) -> LocalRecord | None:
    record, objection = nodes.ask(lambda: Sighting.of(root), lambda by_node: judge(root, list(by_node.values())))
    if objection and nodes.coordinator.is_root:
        log.warning("%s", objection)
    return record
