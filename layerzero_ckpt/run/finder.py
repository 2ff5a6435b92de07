"""A job's search for a checkpoint: the nodes report, `catalogue.choose` decides, and the files are gathered."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.peer_files import Exchange
from layerzero_ckpt.cluster.topology import Nodes, nodes_for_reading
from layerzero_ckpt.engine.load.sources import gather
from layerzero_ckpt.errors import CorruptCheckpoint, Pruned, RootInUse
from layerzero_ckpt.formats import catalogue, discovery, local_record, save_roots, tracker
from layerzero_ckpt.formats.catalogue import Choice, Head, Query, RootReport
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.metadata import SaveIdentity
from layerzero_ckpt.io.locations import Location, is_in_another_store, is_url
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.messages import log
from layerzero_ckpt.run.lineage import Ancestor

_LOOKS_AT_LIVE_ROOT = 5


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
        """Keep what `find` gives readable until the outermost of these blocks ends."""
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
        """Find the checkpoint to resume from, on whichever nodes have its files. Call it inside `reading`.

        Args:
            root, iteration, flag: As in `catalogue.Query`.
            local: This node's folder of the local tier, if the job has one.

        Returns:
            The checkpoint, or None for a new run.
        """
        nodes = nodes_for_reading(self._coordinator, root)
        query = Query(root, iteration, flag, has_tier=local is not None)
        choice = self._choose(nodes, query)
        for _ in range(_LOOKS_AT_LIVE_ROOT):
            if local is None or choice.local is None:
                return self._gather_durable(nodes, query, choice)
            try:
                return self._gather_local(root, local, choice)
            except CorruptCheckpoint as error:
                again = self._choose(nodes, query)
                if again.record == choice.record:  # or else a job that is still alive has replaced the save
                    again = self._choose(nodes, query._replace(local_loss=" ".join(error.lines)))
                choice = again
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
        """Return the root's newest saves as the last `find` saw them. Without one, this takes collectives."""
        if str(root) not in self._seen:
            nodes = nodes_for_reading(self._coordinator, root)
            self._seen[str(root)] = nodes.ask(lambda: RootReport.of(root), _heads_in)
        return self._seen[str(root)]

    def ancestor(self, iteration: int, identity: SaveIdentity | None, *, chosen: int | None) -> Ancestor:
        """Describe a checkpoint that `find` has given, for the lineage of the job's next save."""
        durable = self._durable_parents.get(identity.save_id, identity) if identity else None
        return Ancestor(iteration, identity, durable, chosen=chosen)

    def _choose(self, nodes: Nodes, query: Query) -> Choice:
        def plan_second_look(reports: dict[int, RootReport]) -> tuple[int | None, bool]:
            return catalogue.durable_iteration(reports, query), catalogue.needs_history(reports, query)

        def choose(reports: dict[int, RootReport]) -> tuple[Choice, frozenset[Head]]:
            return catalogue.choose(reports, query), _heads_in(reports)

        report = functools.partial(RootReport.of, query.source, query.iteration, query.flag)
        if len(nodes) > 1:
            iteration, with_history = nodes.ask(report, plan_second_look)
            report = functools.partial(RootReport.of, query.source, iteration, query.flag, with_history=with_history)
        choice, self._seen[str(query.source)] = nodes.ask(report, choose)
        return choice

    def _gather_local(self, root: Location, local: Location, choice: Choice) -> CheckpointRef:
        save = choice.local
        assert save and choice.record
        folder = local_record.folder_on_node(local, choice.record, save)
        folder = self._gather(nodes_for_reading(self._coordinator, local), folder, save, has_fallback=True)
        if self._coordinator.is_rank_0:
            log.info("Taking iteration %d from the local tier.", save.iteration)
        self._durable_parents[save.save_id] = choice.record.parent
        return CheckpointRef(folder, discovery.OURS, save.iteration, root, save.save_id)

    def _gather_durable(self, nodes: Nodes, query: Query, choice: Choice) -> CheckpointRef | None:
        self._coordinator.run_on_rank_0(lambda: catalogue.log_warnings(choice, query))
        if choice.durable is None:
            return None
        ref = choice.durable.within(query.source)
        save = choice.durable.identity
        if save:  # the nodes hold its files between them
            folder = ref.location
            if ref.root and ref.tag is not None:
                folder = save_roots.folder_of_save(ref.root, ref.tag, save.save_id)
            try:
                ref = ref._replace(location=self._gather(nodes, folder, save, has_fallback=False))
            except CorruptCheckpoint as error:
                remedy = (
                    "Each node has a disk of its own. Start the job on the nodes that have those files, "
                    f"or choose an earlier save with {query.flag.format('N')}."
                )
                raise error.with_remedy(remedy) from None
        self._passed_over[str(ref.location)] = choice.passed_over
        return ref

    def _gather(self, nodes: Nodes, folder: Location, save: SaveIdentity, *, has_fallback: bool) -> Location:
        assert self._depth, "reading() comes first"
        gathered = gather(nodes, folder, save.save_id, has_fallback=has_fallback)
        if gathered.exchange:
            self._exchanges.append(gathered.exchange)
        return gathered.folder


def find_base(
    coordinator: Coordinator, source: Location, iteration: int | None, flag: str, *, warn: bool = True
) -> CheckpointRef | None:
    """Find a checkpoint that a job starts from, and that every node sees whole. None if there is none.

    Another run's local tier does not last, so no base is taken from there.
    """
    query = Query(source, iteration, flag)

    def choose(reports: dict[int, RootReport]) -> Choice:
        choice = catalogue.choose(reports, query)
        if warn:
            catalogue.log_warnings(choice, query)
        return choice

    nodes = nodes_for_reading(coordinator, source)
    found = nodes.ask(lambda: RootReport.of(source, iteration, flag), choose).durable
    return found.within(source) if found else None


def find_recorded(coordinator: Coordinator, place: str | None, seen_from: Location) -> CheckpointRef | None:
    """Find the checkpoint at a place that the save in `seen_from` has recorded. Steps of all ranks.

    Returns:
        None if it is gone, or is in another kind of store: a file cannot send us there.
    """
    if place is None or is_in_another_store(place, seen_from):
        return None
    # In the same store, the save's own credentials serve.
    location = seen_from.at(place.partition("://")[2]) if is_url(place) else locate(place)
    if not coordinator.run_on_rank_0(lambda: location.stat() is not None):
        return None
    ref = find_base(coordinator, location, None, "{}", warn=False)
    if ref and ref.root is None and tracker.is_usual_name(location.name):
        return ref._replace(root=location.parent)  # Megatron's loader takes only a root
    return ref


def find_base_of(
    coordinator: Coordinator, save: Location, place: str | None, named: Location | None, flag: str
) -> CheckpointRef | None:
    """Find the base that a save has left its frozen weights to: the one that the job names, or else the recorded one.

    Args:
        coordinator: The ranks.
        save: The save's folder.
        place: Where the save says that its base was.
        named: The base that the job names.
        flag: How messages tell the user to name an iteration of that.
    """
    # A base that is named by its root may have gone on since, while the save needs the iteration that it had.
    is_root_of_recorded = place is not None and str(named) == place.rpartition("/")[0]
    if named is None or is_root_of_recorded:
        recorded = find_recorded(coordinator, place, save)
        if recorded or named is None:
            return recorded
    return find_base(coordinator, named, None, flag)


def _heads_in(reports: dict[int, RootReport]) -> frozenset[Head]:
    heads: frozenset[Head] = frozenset()
    for report in reports.values():
        heads |= report.heads()
    return heads
