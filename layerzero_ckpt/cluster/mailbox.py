"""Sort a rank's messages by the collective that they belong to, and notice the ranks that send none."""

from __future__ import annotations

import enum
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from layerzero_ckpt.cluster.transport import Transport
from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.messages import format_list, log

_HEADER = struct.Struct("<QQB")  # the position, and the kind
DEFAULT_TIMEOUT = 2 * 3600.0
_WARNING_SECONDS = 30.0
_MOST_BETWEEN_WARNINGS = 300.0
_HEARTBEATS_PER_WARNING = 4


class Position(NamedTuple):
    """Say how far a rank has come. A call is one save or load, or the time between two."""

    call: int
    collective: int


class Kind(enum.IntEnum):
    """Name what a message says."""

    VALUE = 0  # a rank's result of a collective, or rank 0's answer
    FAILURE = 1  # the same, if it is a `Failure`
    STOP = 2  # from rank 0: some rank has failed in this collective
    HEARTBEAT = 3  # the sender has come this far, and is making progress


class Mailbox:
    """Keep what one rank has heard from the others on one lane.

    Attributes:
        positions: Of each rank, by its last message.
        heard_at: When that message was seen, on the monotonic clock.
        lost: The ranks whose connections have ended.
    """

    def __init__(self, transport: Transport, lane: int) -> None:
        self.transport = transport
        self.lane = lane
        self.inbox = transport.inboxes[lane]
        self.positions: dict[int, Position] = {}
        self.heard_at: dict[int, float] = {}
        self.lost: set[int] = set()
        self._bodies: dict[Position, dict[int, bytes]] = {}
        self._failed: set[Position] = set()
        self._latest_call = 0

    def send(self, position: Position, kind: Kind, body: bytes, ranks: Sequence[int]) -> None:
        """Send the same message to each of these ranks."""
        self.transport.send(self.lane, ranks, _HEADER.pack(*position, kind) + body)

    def collect(self) -> None:
        """Sort the new messages. A message is removed last, so an interrupt loses none."""
        messages = self.inbox.messages
        while messages:
            rank, message = messages[0]
            if message is None:
                self.lost.add(rank)
            else:
                self._sort(rank, message)
            messages.popleft()

    def bodies(self, position: Position) -> dict[int, bytes]:
        """Return the results or the answer that have come for a collective, by sender."""
        return self._bodies.setdefault(position, {})

    def must_fail(self, position: Position) -> bool:
        """Tell whether a collective must fail, since some rank has failed in it, has left its call or has died."""
        return position in self._failed or self._latest_call > position.call or bool(self.lost)

    def has_left(self, rank: int, position: Position) -> bool:
        """Tell whether a rank has gone on to a later call than this collective's."""
        return rank in self.positions and self.positions[rank].call > position.call

    def discard_before(self, position: Position) -> None:
        """Forget the collectives that this rank has passed or given up."""
        self._bodies = {each: bodies for each, bodies in self._bodies.items() if each >= position}
        self._failed = {each for each in self._failed if each >= position}

    def _sort(self, rank: int, message: bytes) -> None:
        call, collective, kind = _HEADER.unpack_from(message)
        position = Position(call, collective)
        if kind in (Kind.VALUE, Kind.FAILURE):
            self.bodies(position)[rank] = message[_HEADER.size :]
        if kind in (Kind.FAILURE, Kind.STOP):
            self._failed.add(position)
        self.positions[rank] = position
        self.heard_at[rank] = time.monotonic()
        self._latest_call = max(self._latest_call, call)


class Watchdog:
    """Warn of ranks that are silent in a collective, and time them out.

    Attributes:
        timeout: The seconds without a heartbeat after which a rank is given up.
        interval: The seconds between a working rank's heartbeats, and between its checks of the others'.
    """

    def __init__(self, timeout: float | None, job_timeout: float | None) -> None:
        """Set the first warning before the job's own timeout, which would end the job without a name."""
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        self.timeout = timeout or DEFAULT_TIMEOUT
        self._first_warning = min(_WARNING_SECONDS, self.timeout / 2, (job_timeout or DEFAULT_TIMEOUT) / 2)
        self.interval = self._first_warning / _HEARTBEATS_PER_WARNING
        self.restart()

    def restart(self) -> None:
        """Start the clock for a new collective."""
        self._since = time.monotonic()
        self._last_check = self._since
        self._next_warning = self._since
        self._between_warnings = self._first_warning

    def is_due(self) -> bool:
        """Tell whether it is time for `overdue` again."""
        return time.monotonic() - self._last_check >= self.interval

    def overdue(self, awaited: Iterable[int], heard_at: Mapping[int, float], activity: str) -> set[int]:
        """Return the awaited ranks that have timed out. Warn of those that have been silent for long."""
        now = time.monotonic()
        if now - self._last_check > self._first_warning + self.interval:
            self._since = (
                now  # this rank was the one that stood still, and may not have read the others' heartbeats yet
            )
        self._last_check = now
        silences = {rank: now - max(heard_at.get(rank, 0.0), self._since) for rank in awaited}
        silent = sorted(rank for rank, seconds in silences.items() if seconds >= self._first_warning)
        if silent and now >= self._next_warning:
            log.warning(
                "%s is waiting for %s %s, silent for %.0f s: frozen, busy, held up by storage, or not yet at this "
                "call. It fails after %g s.",
                activity,
                "rank" if len(silent) == 1 else "ranks",
                format_list(silent),
                max(silences.values()),
                self.timeout,
            )
            self._next_warning = now + self._between_warnings
            self._between_warnings = min(2 * self._between_warnings, _MOST_BETWEEN_WARNINGS)
        return {rank for rank in silent if silences[rank] >= self.timeout}
