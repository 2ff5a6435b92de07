"""Whether a resume may take the local save that the durable root's record names."""

from __future__ import annotations

from typing import NamedTuple

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint
from layerzero_ckpt.formats.local_record import LocalRecord, RootState
from layerzero_ckpt.formats.metadata import run_of
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.messages import log
from layerzero_ckpt.recovery.nodes import Nodes


class _Sighting(NamedTuple):
    """What one node finds in the root. On a shared file system, all find the same."""

    record: LocalRecord | None
    state: RootState | None  # None if the root cannot be read; the choice of a durable save then says why
    problem: str = ""


def valid_record(nodes: Nodes, root: Location) -> LocalRecord | None:
    """The root's record, unless something in the root has overtaken it. A step of all ranks."""
    return nodes.ask(lambda: _look(root), lambda sightings: _judge(root, list(sightings.values())))


def _look(root: Location) -> _Sighting:
    try:
        state = RootState.of(root)
    except CheckpointError:
        state = None
    try:
        return _Sighting(LocalRecord.read(root), state)
    except CorruptCheckpoint as error:
        return _Sighting(None, state, str(error))


def _judge(root: Location, sightings: list[_Sighting]) -> LocalRecord | None:
    problem = next((sighting.problem for sighting in sightings if sighting.problem), None)
    if problem:
        log.warning("The local tier is passed over: %s", problem)
        return None
    records = [sighting.record for sighting in sightings if sighting.record]
    if not records:
        return None
    if len({run_of(record.save) for record in records}) > 1:
        log.warning("The local tier is passed over: %s names the saves of different runs on different nodes.", root)
        return None
    newest = max(records, key=lambda record: record.number)
    if any(_has_overtaken(sighting, newest) for sighting in sightings):
        log.warning(
            "The local save of iteration %d is passed over: %s has since been saved into, rewound or emptied.",
            newest.save.iteration,
            root,
        )
        return None
    durable_copy = any(sighting.state and sighting.state.save_id == newest.save.save_id for sighting in sightings)
    if durable_copy and (newest.parent is None or newest.parent.save_id != newest.save.save_id):
        return newest._replace(parent=None)  # a kill came before the record could tell: the tracker is right
    return newest


def _has_overtaken(sighting: _Sighting, newest: LocalRecord) -> bool:
    record, state, _ = sighting
    if state is None:
        return True
    if record is None:  # an empty node knows nothing
        return state.current is not None
    return record.save == newest.save and not record.holds_for(state)
