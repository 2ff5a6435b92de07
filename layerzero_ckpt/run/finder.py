"""The search for a run's own checkpoint: in the local tier, then in the root, on whichever nodes have its files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.peer_files import Exchange
from layerzero_ckpt.cluster.topology import Nodes
from layerzero_ckpt.engine.load.choice import find_together
from layerzero_ckpt.engine.load.sources import gather
from layerzero_ckpt.errors import CorruptCheckpoint, Pruned, RootInUse
from layerzero_ckpt.formats import discovery, local_record
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.local_record import Head, LocalRecord, Sighting, judge
from layerzero_ckpt.formats.metadata import SaveIdentity, run_of
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.run.lineage import Ancestor
from layerzero_ckpt.run.spread_root import SpreadSave, choose_spread

_LOOKS_AT_LIVE_ROOT = 5


class _Look(NamedTuple):
    """What the nodes find in a root together."""

    record: LocalRecord | None  # the one that a resume goes by
    objection: str  # why it does not go by one that is there
    heads: frozenset[Head]


class Finder:
    """Finds checkpoints for a job's loads. All ranks make one, and call its methods together."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._exchanges: list[Exchange] = []
        self._depth = 0
        self._seen: dict[str, frozenset[Head]] = {}  # by root
        self._durable_parents: dict[str, SaveIdentity | None] = {}  # of the local saves that were found, by id
        self._passed_over: dict[str, SaveIdentity | None] = {}  # for want of a tier, by the folder that stood in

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

        Raises:
            CorruptCheckpoint: The root's record names a local save that cannot be had, and there is no other.
        """
        nodes = Nodes(self._coordinator, root)
        for _ in range(_LOOKS_AT_LIVE_ROOT):
            look = self._look(nodes, root)
            record = look.record if local else None
            if local is None or record is None:
                return self._find_durable(nodes, root, iteration, flag, look, lost=None, has_tier=local is not None)
            try:
                ref = self._find_local(root, local, record, iteration)
            except CorruptCheckpoint as error:
                if self._look(nodes, root).record != record:  # a job that is still alive has replaced it
                    continue
                return self._find_durable(nodes, root, iteration, flag, look, lost=error, has_tier=True)
            return ref or self._find_durable(nodes, root, iteration, flag, look, lost=None, has_tier=True)
        raise Pruned(f"Each local save of {root} was replaced before it could be read.", remedy="Try again.")

    def passed_over_for(self, ref: CheckpointRef | None) -> SaveIdentity | None:
        """Return the local save of another iteration that `find` would have given, had the job had its tier."""
        save = self._passed_over.get(str(ref.location)) if ref else None
        return save if ref and save and save.iteration != ref.tag else None

    def require_no_lost_local_save(self, ref: CheckpointRef | None, flag: str, tier_flag: str) -> None:
        """Stop a job that would train on from what `find` gave in place of a local save, only for want of the tier.

        Its next save would overtake the local one, which no job could then resume from.

        Args:
            ref: What `find` has given.
            flag: As for `find`.
            tier_flag: How the user gives a job its local tier.
        """
        save = self.passed_over_for(ref)
        if ref is None or save is None:
            return
        raise RootInUse(
            f"The run in {ref.root} has saved iteration {save.iteration} into its local tier, and this job has none. "
            f"Training on from {ref.location.name} would give that save up, so nothing was changed.",
            remedy=f"Give the job the run's local folder with {tier_flag}. "
            f"To go back on purpose, name the iteration with {flag.format(ref.tag)}.",
        )

    def seen_in(self, root: Location) -> frozenset[Head]:
        """Return the root's newest saves as the last `find` saw them. Without one, this is a step of all ranks."""
        if str(root) not in self._seen:
            self._look(Nodes(self._coordinator, root), root)
        return self._seen[str(root)]

    def ancestor(self, iteration: int, identity: SaveIdentity | None, *, chosen: int | None) -> Ancestor:
        """Describe a checkpoint that `find` has given, for the lineage of the job's next save."""
        durable = self._durable_parents.get(identity.save_id, identity) if identity else None
        return Ancestor(iteration, identity, durable, chosen=chosen)

    def _look(self, nodes: Nodes, root: Location) -> _Look:
        look = nodes.ask(lambda: Sighting.of(root), _combine)
        self._seen[str(root)] = look.heads
        return look

    def _find_durable(
        self,
        nodes: Nodes,
        root: Location,
        iteration: int | None,
        flag: str,
        look: _Look,
        *,
        lost: CorruptCheckpoint | None,
        has_tier: bool,
    ) -> CheckpointRef | None:
        record = look.record
        lacks_tier = not has_tier and iteration is None
        # After a rewind that only local saves have followed, the tracker still names the abandoned line.
        if iteration is None and record and record.parent and record.parent.save_id != record.root.save_id:
            iteration = record.parent.iteration
        spread = choose_spread(nodes, root, iteration, flag)
        if spread is None:
            ref = find_together(self._coordinator, root, iteration, flag)
        else:
            ref = self._find_spread(nodes, root, spread, flag)

        is_in_root = record is None or (ref is not None and ref.save_id == record.save.save_id)
        passed_over = record.save if record and lacks_tier and not is_in_root else None
        if ref:
            self._passed_over[str(ref.location)] = passed_over

        why = look.objection
        if lost:
            why = f"The local save is lost. {' '.join(lost.lines)}"
        elif passed_over:
            why = f"This job has no local tier, so the local save of iteration {passed_over.iteration} is passed over."
        if why and not _stands_in(ref, record):
            raise CorruptCheckpoint(
                f"{why} {root} has no other checkpoint of that run.",
                remedy="Start the job with its local tier, on nodes that have the save and with their disks mounted. "
                f"To give that run up, delete {root / local_record.NAME}.",
            )
        if why and self._coordinator.is_rank_0:
            log.warning("%s Falling back to %s.", why, root)
        return ref

    def _find_local(
        self, root: Location, local: Location, record: LocalRecord, iteration: int | None
    ) -> CheckpointRef | None:
        """Return None if the record names no such iteration. Raise `CorruptCheckpoint` if its files are gone."""
        save = record.save
        if iteration is not None and record.last_finite and record.last_finite.iteration == iteration:
            save = record.last_finite
        if iteration not in (None, save.iteration):
            return None
        folder = local_record.folder_on_node(local, record, save)
        folder = self._gather(Nodes(self._coordinator, local), folder, save, has_fallback=True)
        if self._coordinator.is_rank_0:
            log.info("Taking iteration %d from the local tier.", save.iteration)
        self._durable_parents[save.save_id] = record.parent
        return CheckpointRef(folder, discovery.OURS, save.iteration, root, save.save_id)

    def _find_spread(self, nodes: Nodes, source: Location, save: SpreadSave, flag: str) -> CheckpointRef:
        identity, tag, is_in_root = save
        folder = discovery.folder_of_save(source, tag, identity.save_id) if is_in_root and tag is not None else source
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


def _combine(by_node: dict[int, Sighting]) -> _Look:
    heads: frozenset[Head] = frozenset()
    for sighting in by_node.values():
        heads |= sighting.heads()
    return _Look(*judge(list(by_node.values())), heads)


def _stands_in(ref: CheckpointRef | None, record: LocalRecord | None) -> bool:
    """Tell whether the root's checkpoint is of the run whose local save is not taken."""
    if ref is None:
        return False
    if record is None or record.parent or ref.save_id is None:
        return True
    return run_of(ref.save_id) == run_of(record.save)
