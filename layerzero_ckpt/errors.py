"""The exceptions. All but `InternalError` are `CheckpointError`s."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from optim_state.errors import CheckpointError as CheckpointError
from optim_state.errors import Unsupported as Unsupported
from optim_state.errors import UsageError as UsageError
from optim_state.errors import printable


class CorruptCheckpoint(CheckpointError):
    """Stored files are missing, cut, foreign or damaged."""


class Mismatch(CheckpointError):
    """The checkpoint is whole, but lacks what was asked for or does not fit the job."""


class StorageError(CheckpointError):
    """The file system or the object store refused an operation."""


class Pruned(CorruptCheckpoint):
    """The checkpoint was pruned or replaced while it was being read. Nothing is damaged."""


class Superseded(StorageError):
    """Another job has taken the root, or has got further there, so this one may no longer save."""


class RootVanished(StorageError):
    """The root is no longer where the job had it, as when its file system is unmounted."""


class RootInUse(UsageError):
    """The root holds the work of a run that this job does not continue, and would write over."""


class InternalError(RuntimeError):
    """A bug in layerzero-ckpt, met by some rank and raised on all, so that none waits for the others.

    It is no `CheckpointError`: nothing in the job or in its files is known to be wrong.

    Attributes:
        rank_tracebacks: The traceback of each rank that met the bug.
    """

    def __init__(self, message: str, rank_tracebacks: Mapping[int, str] | None = None) -> None:
        super().__init__(printable(message))
        self.rank_tracebacks = dict(rank_tracebacks or {})


@contextmanager
def treat_as_corrupt(file: object) -> Iterator[None]:
    """Report whatever goes wrong while stored metadata is taken apart as damage to that file."""
    try:
        yield
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CorruptCheckpoint(f"{file}: the metadata is damaged or malformed ({cause}).") from error
