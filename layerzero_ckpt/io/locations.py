"""A path on a local file system or in an object store, with the few operations that checkpoints need."""

from __future__ import annotations

import errno
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, TypeVar

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, StorageError
from layerzero_ckpt.io.sink import Sink

_Self = TypeVar("_Self", bound="Location")
PathLike = str | os.PathLike[str]

_REMEDIES = {
    errno.ENOSPC: "The disk is full: free some space, or keep fewer checkpoints.",
    errno.EDQUOT: "The disk quota is used up: free some space, or keep fewer checkpoints.",
    errno.EFBIG: "The file system or `ulimit -f` limits the size of a file: lift that, or use another folder.",
    errno.EACCES: "Check the permissions, or use another folder.",
    errno.EPERM: "Check the permissions, or use another folder.",
    errno.EROFS: "Use a folder that can be written.",
    errno.ENOTDIR: "A part of the path is a file: use another folder.",
    errno.EEXIST: "A file is in the way: move it, or use another folder.",
}
# An empty, "." or ".." component; a backslash or a NUL; a URL's scheme; fsspec's mark for chained URLs.
_ESCAPE_FROM_FOLDER = re.compile(r"(^|/)\.{0,2}(/|$)|[\\\0]|://|::")
_URL_PASSWORD = re.compile(r"://[^\s:@/]*:[^\s@]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")
_REMOTE_SCHEME = re.compile(r"(?!file://)[A-Za-z][\w+.-]+://")


class DirectoryEntry(NamedTuple):
    """What is at a path."""

    is_folder: bool
    size: int  # in bytes


class Location(ABC):
    """A file or folder in some store. A refused operation raises StorageError, naming the path and the cause."""

    path: str
    renames: bool  # whether a folder can be renamed atomically

    @abstractmethod
    def at(self: _Self, path: str) -> _Self:
        """Return another path in the same store."""

    @abstractmethod
    def stat(self) -> DirectoryEntry | None:
        """Return what is at this path, or None if nothing is."""

    @abstractmethod
    def entries(self) -> dict[str, DirectoryEntry]:
        """Return a fresh listing of this folder; empty if there is none.

        What cannot be looked at counts as an empty file.
        """

    def names(self) -> list[str]:
        """Return the names in this folder. On a file system this is cheaper than `entries`, which looks at each."""
        return list(self.entries())

    @abstractmethod
    def read(self, offset: int, size: int, scratch: memoryview | None = None) -> memoryview:
        """Read a range of this file.

        Args:
            offset: Where the range starts.
            size: Its number of bytes.
            scratch: A page-aligned buffer, two pages larger than `size`, of which the result may be a part.

        Returns:
            Exactly `size` bytes, in writable memory.

        Raises:
            CorruptCheckpoint: The file is missing, or ends before the range does.
        """

    @contextmanager
    def kept_open(self, *, through_cache: bool = False) -> Iterator[Location]:
        """Return this file for one thread's many reads. `through_cache` keeps their bytes for other processes."""
        yield self

    @abstractmethod
    def create(self, size_hint: int, *, is_new: bool = False) -> Sink:
        """Return a writer of this file, whose content is durable once it is closed.

        Args:
            size_hint: About its final size.
            is_new: No such file should exist. S3 then refuses to replace one that another writer has put there.
        """

    @abstractmethod
    def replace_with(self, data: bytes) -> None:
        """Set a small file's content atomically and durably."""

    @abstractmethod
    def make_folder(self) -> None:
        """Create this folder and its parents, unless they exist."""

    @abstractmethod
    def sync_folder(self) -> None:
        """Make the names that were added to this folder, or removed from it, durable."""

    @abstractmethod
    def rename(self, to: Location) -> None:
        """Move this file or folder within its store. That is atomic only if `renames` is true."""

    @abstractmethod
    def remove(self) -> None:
        """Delete this file, link, or folder with all in it. Absence is no error."""

    @abstractmethod
    def remove_if_empty(self) -> None:
        """Delete this folder if nothing is in it. It never raises."""

    @abstractmethod
    def identity(self) -> str:
        """Return a text that is equal for all spellings of one path. It may hold credentials, so never show it."""

    @abstractmethod
    def make_mark(self) -> None:
        """Create the entry that `behind_fence` takes as its mark."""

    @abstractmethod
    def behind_fence(self, mark: Location, require_mark: Callable[[], None]) -> Location:
        """Return this folder, in a form through which nothing can be changed once `mark` has been removed.

        Args:
            mark: An entry of this folder.
            require_mark: Raises if the mark is gone.
        """

    @abstractmethod
    def pinned(self) -> AbstractContextManager[Location]:
        """Return a view of this folder that deletes only its present files, and none that replace them later."""

    def survey(self, prefix: str, skipping: str) -> dict[str, str] | None:
        """Return the ETags that `s3.survey` lists, or None for any other store."""
        return None

    def try_conditions(self) -> dict[str, bool] | None:
        """On S3: put an empty object here, and tell which conditions the store honours. Elsewhere return None."""
        return None

    def is_link(self) -> bool:
        """Return whether this path is a symbolic link."""
        return False

    def refuse_dead_link(self) -> None:  # noqa: B027
        """Raise CorruptCheckpoint if this path is absent because a link in it leads to something that is gone."""

    def __truediv__(self: _Self, name: str) -> _Self:
        return self.at(posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        """Return the last component of the path."""
        return posixpath.basename(self.path)

    @property
    def parent(self: _Self) -> _Self:
        """Return the folder that holds this path."""
        return self.at(posixpath.dirname(self.path))

    def inside(self: _Self, relative: object, source: object) -> _Self:
        """Return the location of a path that a stored file gives, and that therefore is not trusted.

        Args:
            relative: The path, relative to this folder.
            source: The file that gives it, for the error message.

        Raises:
            CorruptCheckpoint: The path is no string, or leads out of this folder.
        """
        if not isinstance(relative, str) or _ESCAPE_FROM_FOLDER.search(relative):
            raise CorruptCheckpoint(f"{source}: the path {relative!r} leads outside the checkpoint's folder.")
        return self / relative

    def size(self) -> int:
        """Return the size of this file in bytes. Raise CorruptCheckpoint if the file is missing."""
        entry = self.stat()
        if entry is None or entry.is_folder:
            raise CorruptCheckpoint(f"{self}: the file is missing.")
        return entry.size

    def read_all(self, limit: int) -> bytes:
        """Return the content of this file.

        Raise CorruptCheckpoint if the file is missing, or has over `limit` bytes.
        """
        size = self.size()
        if size > limit:
            raise CorruptCheckpoint(f"{self}: {size} bytes, over the limit of {limit} for such a file.")
        return self._read_whole()

    @abstractmethod
    def _read_whole(self) -> bytes:
        """Read the file in one request, so that one which is being replaced comes whole, old or new."""

    def _cut_short(self, end: int) -> CorruptCheckpoint:
        return CorruptCheckpoint(f"{self}: the file is cut short: it ends before byte {end}.")

    @contextmanager
    def translate_os_errors(self, verb: str) -> Iterator[None]:
        """Turn an error of the store into a StorageError that says "cannot <verb> <this path>", with a remedy.

        With the verb "read", a missing file is a CorruptCheckpoint.
        """
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:  # object store clients raise their own classes
            if isinstance(error, FileNotFoundError) and verb == "read":
                raise CorruptCheckpoint(f"{self}: the file is missing.") from error
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            summary = f"cannot {verb} {self}: {redact(str(cause)).rstrip('.')}."
            error_number = getattr(error, "errno", None) or 0
            raise StorageError(summary, remedy=_REMEDIES.get(error_number, "")) from error


def redact(text: str) -> str:
    """Return the text without the passwords and signatures that a URL in it can carry."""
    text = _URL_PASSWORD.sub("://", text)
    return _URL_QUERY.sub(r"\1", text)


def is_in_another_store(path: str, seen_from: Location) -> bool:
    """Return whether a path that a file names is the URL of another kind of store than the file's own."""
    return is_url(path) and not str(seen_from).startswith(f"{path.partition('://')[0]}://")


def is_url(path: PathLike) -> bool:
    """Return whether a path is the URL of a remote store. A file:// URL is not."""
    return bool(_REMOTE_SCHEME.match(os.fspath(path)))
