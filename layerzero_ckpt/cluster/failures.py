"""Turn one rank's exception into a message, and all ranks' messages into the one exception that they raise."""

from __future__ import annotations

import copy
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from layerzero_ckpt.errors import CheckpointError, InternalError, UsageError
from layerzero_ckpt.messages import format_list

_MOST_SHOWN = 32  # different failures in one message
_OUR_PACKAGES = ("layerzero_ckpt", "optim_state")
_SIGNS_OF_A_BUG = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError, ValueError)


class Interrupted(CheckpointError):
    """Say that this rank stopped because another has failed."""


class Failure(NamedTuple):
    """Carry an exception to another rank. It holds no frames, and so none of the job's objects."""

    error: CheckpointError | InternalError
    traceback: str = ""


def failure_of(error: Exception) -> Failure:
    """Describe an exception that was just caught, for the other ranks."""
    text = "".join(traceback.format_exception(error))
    if isinstance(error, CheckpointError | InternalError):
        return Failure(_sendable(error), text)
    message = f"{type(error).__name__}: {error}"
    if _is_our_bug(error):
        return Failure(InternalError(f"{message} (a bug in layerzero-ckpt: please report its traceback)"), text)
    return Failure(CheckpointError(message), text)  # from the job's own code, a library or the machine


def lost_contact(rank: int) -> Failure:
    """Return the failure of a rank whose connection has ended."""
    return Failure(CheckpointError(f"lost contact with rank {rank}: it has died, or skipped this call"))


def broke_off(rank: int) -> Failure:
    """Return the failure of a rank that has left a call before its end."""
    return Failure(CheckpointError(f"rank {rank} has broken off this call: it was interrupted, or gave up waiting"))


def timed_out(rank: int, seconds: float) -> Failure:
    """Return the failure of a rank that shows no progress."""
    summary = f"rank {rank} has shown no progress for {seconds:g} s: it is frozen or stuck, or has skipped this call."
    return Failure(CheckpointError(summary, remedy="Look at its node, or raise the checkpointer's timeout."))


def other_call(rank: int, its_activity: str, own_activity: str) -> Failure:
    """Return the failure of a rank that is doing something else."""
    summary = f"rank {rank} is in {its_activity.lower()}, and rank 0 in {own_activity.lower()}."
    return Failure(UsageError(summary, remedy="All ranks must make the same calls, in the same order."))


def merge(failures: Mapping[int, Failure], *, name_ranks: bool) -> CheckpointError | InternalError:
    """Merge the ranks' failures into one exception. Its class is that of the first, unless any is a bug of ours."""
    causes = {rank: failure for rank, failure in failures.items() if not isinstance(failure.error, Interrupted)}
    if not causes:
        symptoms = [failure.error for failure in failures.values()]
        return CheckpointError(max(symptoms, key=lambda error: bool(getattr(error, "remedy", ""))))
    tracebacks = {rank: failure.traceback for rank, failure in causes.items() if failure.traceback}
    ranks_by_message: dict[str, list[int]] = {}
    for rank, failure in causes.items():
        ranks_by_message.setdefault(str(failure.error), []).append(rank)
    prefixes = {message: _prefix(ranks) if name_ranks else "" for message, ranks in ranks_by_message.items()}

    lines = [prefix + message for message, prefix in prefixes.items()]
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"... and {len(lines) - _MOST_SHOWN} more failures"]
    errors = [failure.error for failure in causes.values() if isinstance(failure.error, CheckpointError)]
    if len(errors) < len(causes):
        return InternalError("\n".join(lines), tracebacks)
    if len(lines) == 1:
        return errors[0].from_ranks(prefixes[str(errors[0])], tracebacks)
    merged = type(errors[0])(problems=lines, rank_tracebacks=tracebacks)
    remedies = dict.fromkeys(error.remedy for error in errors if error.remedy)
    merged.remedy = " ".join(remedies)  # set afterwards, since each line of the message has its own already
    return merged


def _sendable(error: CheckpointError | InternalError) -> CheckpointError | InternalError:
    """Copy an error without its frames. A user's subclass might not pickle, so it becomes the nearest of ours."""
    ours = next(kind for kind in type(error).__mro__ if kind.__module__.partition(".")[0] in _OUR_PACKAGES)
    return copy.copy(error) if type(error) is ours else ours(str(error))


def _prefix(ranks: Sequence[int]) -> str:
    word = "rank" if len(ranks) == 1 else "ranks"
    return f"{word} {format_list(ranks)}: "


def _is_our_bug(error: Exception) -> bool:
    """Tell whether this is a programming error, and the innermost code outside the standard library is ours."""
    if not isinstance(error, _SIGNS_OF_A_BUG):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in sys.stdlib_module_names:
            return package in _OUR_PACKAGES
    return False
