"""A path on a local file system or in an object store, with the few operations that checkpoints need."""

from __future__ import annotations

import errno
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from ..errors import CheckpointError, CorruptCheckpoint, StorageError, UsageError
from .sink import Sink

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


class Entry(NamedTuple):
    is_folder: bool
    size: int


class Location(ABC):
    """Operations raise StorageError, naming the path and the cause."""

    path: str
    renames: bool  # whether a folder can be renamed atomically

    @abstractmethod
    def at(self: _Self, path: str) -> _Self:
        """Another path in the same store."""

    @abstractmethod
    def stat(self) -> Entry | None:
        """None if nothing is there."""

    @abstractmethod
    def entries(self) -> dict[str, Entry]:
        """A fresh listing; empty if the folder does not exist."""

    @abstractmethod
    def read(self, offset: int, size: int, scratch: memoryview | None = None) -> memoryview:
        """Exactly these bytes. They may land in `scratch`, a page-aligned buffer two pages larger than `size`."""

    @abstractmethod
    def create(self, size_hint: int) -> Sink:
        """A writer whose content is durable once it is closed."""

    @abstractmethod
    def replace_with(self, data: bytes) -> None:
        """Set a small file's content atomically and durably."""

    @abstractmethod
    def make_folder(self) -> None: ...

    @abstractmethod
    def sync_folder(self) -> None: ...

    @abstractmethod
    def rename(self, to: Location) -> None: ...

    @abstractmethod
    def remove(self) -> None:
        """Delete a file, a link, or a folder with all in it. Absence is no error."""

    @abstractmethod
    def remove_if_empty(self) -> None: ...

    def is_link(self) -> bool:
        return False

    def __truediv__(self: _Self, name: str) -> _Self:
        return self.at(posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self: _Self) -> _Self:
        return self.at(posixpath.dirname(self.path))

    def inside(self: _Self, relative: object, source: object) -> _Self:
        """A path that a stored file gives, which must not lead out of this folder."""
        if not isinstance(relative, str) or re.search(r"(^|/)\.{0,2}(/|$)|[\\\0]|://|::", relative):
            raise CorruptCheckpoint(f"{source}: the path {relative!r} leads outside the checkpoint's folder.")
        return self / relative

    def size(self) -> int:
        entry = self.stat()
        if entry is None or entry.is_folder:
            raise CorruptCheckpoint(f"{self}: the file is missing.")
        return entry.size

    def read_all(self, limit: int) -> bytes:
        if (size := self.size()) > limit:
            raise CorruptCheckpoint(f"{self}: {size} bytes, over the limit of {limit} for such a file.")
        return self._read_whole()

    @abstractmethod
    def _read_whole(self) -> bytes:
        """In one request, so that a file which is being replaced comes whole, old or new."""

    def _cut_short(self, end: int) -> CorruptCheckpoint:
        return CorruptCheckpoint(f"{self}: the file is cut short: it ends before byte {end}.")

    @contextmanager
    def doing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:  # object store clients raise their own classes
            if isinstance(error, FileNotFoundError) and verb == "read":
                raise CorruptCheckpoint(f"{self}: the file is missing.") from error
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            remedy = _REMEDIES.get(getattr(error, "errno", None) or 0, "")
            raise StorageError(f"cannot {verb} {self}: {redact(str(cause)).rstrip('.')}. {remedy}".strip()) from error


def redact(text: str) -> str:
    """Text without the passwords and signatures that a URL can carry."""
    text = re.sub(r"://[^\s:@/]*:[^\s@]*@", "://", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def is_url(path: PathLike) -> bool:
    return bool(re.match(r"(?!file://)[A-Za-z][\w+.-]+://", os.fspath(path)))


def locate(path: PathLike | Location, storage_options: Mapping[str, Any] | None = None) -> Location:
    """The location that a user's path or URL names."""
    from .local import LocalPath
    from .remote import RemotePath

    if isinstance(path, Location):
        return path
    text = os.fspath(path)
    if not text:
        raise UsageError("The path is empty: name a folder or a URL.")
    if is_url(text):
        return RemotePath.connect(text, storage_options or {})
    return LocalPath(os.path.abspath(os.path.expanduser(text.removeprefix("file://"))))
