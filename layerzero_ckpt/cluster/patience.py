"""How long a rank waits for others that show no progress, and what it says meanwhile."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping

from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.messages import format_list, log

DEFAULT_TIMEOUT = 2 * 3600.0
_WARNING_SECONDS = 30.0
_MOST_BETWEEN_WARNINGS = 300.0
_SIGNS_PER_WARNING = 4


class Patience:
    """One rank's watch over a step.

    Attributes:
        timeout: The seconds without a sign of progress after which a rank is given up.
        interval: The seconds between the signs that a working rank gives, and between looks at the others'.
    """

    def __init__(self, timeout: float | None, job_timeout: float | None) -> None:
        """A warning comes before the job's own timeout, which would end the job without a name."""
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        self.timeout = timeout or DEFAULT_TIMEOUT
        self._first_warning = min(_WARNING_SECONDS, self.timeout / 2, (job_timeout or DEFAULT_TIMEOUT) / 2)
        self.interval = self._first_warning / _SIGNS_PER_WARNING
        self.restart()

    def restart(self) -> None:
        """A step begins."""
        self._since = time.monotonic()
        self._last_look = self._since
        self._next_warning = self._since
        self._between_warnings = self._first_warning

    def is_due(self) -> bool:
        """Whether it is time for `overdue` again."""
        return time.monotonic() - self._last_look >= self.interval

    def overdue(self, awaited: Iterable[int], heard_at: Mapping[int, float], activity: str) -> set[int]:
        """Those of the awaited ranks that are to be given up. Warns of those that have been silent for long."""
        now = time.monotonic()
        if now - self._last_look > self._first_warning + self.interval:
            self._since = now  # this rank was the one that stood still, and may not have read the others' signs yet
        self._last_look = now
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
