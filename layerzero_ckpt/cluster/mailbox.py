"""Messages sorted by the step that they belong to, so that none can be taken for another step's."""

from __future__ import annotations

import enum
import struct
import time
from collections.abc import Iterable
from typing import NamedTuple

from layerzero_ckpt.cluster.link import Link

_HEADER = struct.Struct("<QQB")  # the position, and the kind


class Position(NamedTuple):
    """How far a rank has come. A call is one save or load, or the time between two."""

    call: int
    step: int


class Kind(enum.IntEnum):
    """What a message says."""

    VALUE = 0  # a rank's result of a step, or rank 0's answer
    FAILURE = 1  # the same, if it is a `Failure`
    STOP = 2  # from rank 0: some rank has failed in this step
    ALIVE = 3  # the sender has come this far, and is making progress


class Mailbox:
    """What one rank has heard from the others.

    Attributes:
        positions: Of each rank, by its last message.
        heard_at: When that message was seen, on the monotonic clock.
        lost: The ranks whose connections have ended.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self.positions: dict[int, Position] = {}
        self.heard_at: dict[int, float] = {}
        self.lost: set[int] = set()
        self._bodies: dict[Position, dict[int, bytes]] = {}
        self._failed: set[Position] = set()
        self._latest_call = 0

    def send(self, position: Position, kind: Kind, body: bytes, ranks: Iterable[int]) -> None:
        """Send the same message to each of these ranks."""
        message = _HEADER.pack(*position, kind) + body
        self.link.send([(rank, message) for rank in ranks])

    def collect(self) -> None:
        """Sort what has come in. A message is removed last, so an interrupt loses none."""
        inbox = self.link.inbox
        while inbox:
            rank, message = inbox[0]
            if message is None:
                self.lost.add(rank)
            else:
                self._sort(rank, message)
            inbox.popleft()

    def bodies(self, position: Position) -> dict[int, bytes]:
        """The results or the answer that have come for a step, by sender."""
        return self._bodies.setdefault(position, {})

    def is_doomed(self, position: Position) -> bool:
        """Whether a step is known to fail, since some rank has failed in it, has left its call or has died."""
        return position in self._failed or self._latest_call > position.call or bool(self.lost)

    def has_left(self, rank: int, position: Position) -> bool:
        """Whether a rank has gone on to a later call than this step's."""
        return rank in self.positions and self.positions[rank].call > position.call

    def discard_before(self, position: Position) -> None:
        """Forget the steps that this rank has passed or given up."""
        self._bodies = {step: bodies for step, bodies in self._bodies.items() if step >= position}
        self._failed = {step for step in self._failed if step >= position}

    def _sort(self, rank: int, message: bytes) -> None:
        call, step, kind = _HEADER.unpack_from(message)
        position = Position(call, step)
        if kind in (Kind.VALUE, Kind.FAILURE):
            self.bodies(position)[rank] = message[_HEADER.size :]
        if kind in (Kind.FAILURE, Kind.STOP):
            self._failed.add(position)
        self.positions[rank] = position
        self.heard_at[rank] = time.monotonic()
        self._latest_call = max(self._latest_call, call)
