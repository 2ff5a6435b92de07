"""Object stores and whatever else fsspec reaches. S3 gets parallel multipart uploads."""

from __future__ import annotations

import errno
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from layerzero_ckpt.errors import StorageError, UsageError
from layerzero_ckpt.io import s3, s3_options
from layerzero_ckpt.io.locations import DirectoryEntry, Location, redact
from layerzero_ckpt.io.sink import Sink
from layerzero_ckpt.messages import log

T = TypeVar("T")

ATTEMPTS = 4
# Trying again cannot mend these.
_FINAL_ERRORS = (
    StorageError,
    FileNotFoundError,
    PermissionError,
    NotADirectoryError,
    ValueError,
    TypeError,
    NotImplementedError,
)
_FINAL_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class RemotePath(Location):
    """A path in an fsspec file system. Requests that fail are tried again, `ATTEMPTS` times in all."""

    renames = False

    def __init__(self, fs: Any, scheme: str, path: str) -> None:
        self.fs = fs
        self.scheme = scheme
        self.path = path

    @classmethod
    def connect(cls, url: str, options: Mapping[str, object]) -> RemotePath:
        """Return the location of a URL. `locate` documents the arguments and the errors."""
        import fsspec

        scheme, _, rest = url.partition("://")
        is_s3 = scheme in s3_options.SCHEMES
        if is_s3 and redact(url) != url:
            raise UsageError(f"{redact(url)}: give credentials in the AWS settings or storage_options, not in the URL.")
        try:
            if is_s3:
                options = s3_options.for_store(scheme, options)
            options = {**options, "use_listings_cache": False}  # other ranks write too
            fs, path = fsspec.core.url_to_fs(f"s3://{rest}" if is_s3 else url, **options)
        except UsageError:
            raise
        except ImportError as error:
            if is_s3:
                remedy = 'Run pip install "s3fs".'
            else:
                remedy = str(error)
            summary = f"{redact(url)}: the package for {scheme}:// is not installed."
            raise StorageError(summary, remedy=remedy) from error
        except Exception as error:
            raise StorageError(f"cannot reach {redact(url)}: {redact(str(error))}") from error
        return cls(fs, scheme, path.rstrip("/"))

    def __str__(self) -> str:
        return redact(self.path if "://" in self.path else f"{self.scheme}://{self.path}")

    def at(self, path: str) -> RemotePath:
        return RemotePath(self.fs, self.scheme, path)

    @property
    def _is_s3(self) -> bool:
        return hasattr(self.fs, "call_s3")

    def attempt(self, verb: str, operation: Callable[[], T]) -> T:
        """Run a request that is safe to repeat. This is on top of the client's own bounded retries."""
        with self.translate_os_errors(verb):
            for attempt in range(1, ATTEMPTS):
                try:
                    return operation()
                except Exception as error:
                    if _is_final(error):
                        raise
                    log.warning("Could not %s %s (%s); trying again.", verb, self, redact(str(error)))
                    time.sleep(0.1 * 2**attempt)
            return operation()

    def _unless_missing(self, verb: str, operation: Callable[[], Any]) -> Any:
        """Run a request as `attempt` does, but return None if the path does not exist."""

        def tolerant() -> Any:
            with suppress(FileNotFoundError):
                return operation()

        return self.attempt(verb, tolerant)

    def stat(self) -> DirectoryEntry | None:
        info = self._unless_missing("look at", lambda: self.fs.info(self.path))
        return _entry(info) if info else None

    def entries(self) -> dict[str, DirectoryEntry]:
        if self._is_s3:
            return self._unless_missing("list", lambda: s3.entries(self)) or {}
        listing = self._unless_missing("list", lambda: self.fs.ls(self.path, detail=True)) or []
        entries = {}
        for info in listing:
            path = info["name"].rstrip("/")
            if path != self.path:
                entries[path.rpartition("/")[2]] = _entry(info)
        return entries

    def read(self, offset: int, size: int, scratch: memoryview | None = None) -> memoryview:
        data = b""
        if size:
            data = self.attempt("read", lambda: self.fs.cat_file(self.path, start=offset, end=offset + size))
        if len(data) != size:
            raise self._cut_short(offset + size)
        return memoryview(bytearray(data))  # torch makes tensors only of writable memory

    def _read_whole(self) -> bytes:
        return bytes(self.attempt("read", lambda: self.fs.cat_file(self.path)))

    def create(self, size_hint: int, *, is_new: bool = False) -> Sink:
        if self._is_s3:
            return Sink(s3.Multipart(self, size_hint, is_new=is_new))
        return Sink(_Stream(self))

    def replace_with(self, data: bytes) -> None:
        self.attempt("write", lambda: self.fs.pipe_file(self.path, data))

    def make_folder(self) -> None:
        if not self._is_s3:  # where it would create a bucket
            self.attempt("create", lambda: self.fs.makedirs(self.path, exist_ok=True))

    def sync_folder(self) -> None:
        """Do nothing, since an object is durable once its upload is acknowledged."""

    def rename(self, to: Location) -> None:
        self.attempt("publish", lambda: self.fs.mv(self.path, to.path, recursive=True))

    def remove(self) -> None:
        # Not fs.rm, which would expand wildcards in a name.
        for path in self._etags():
            self._unless_missing("delete", functools.partial(self.fs.rm_file, path))
        self.remove_if_empty()

    def remove_if_empty(self) -> None:
        if not self._is_s3:
            with suppress(OSError):
                self.fs.rmdir(self.path)

    def identity(self) -> str:
        return f"{self} {self.fs.storage_options!r}"

    def survey(self, prefix: str, skipping: str) -> dict[str, str] | None:
        return s3.survey(self, prefix, skipping) if self._is_s3 else None

    def make_mark(self) -> None:
        if self.try_conditions() is None:
            self.replace_with(b"")

    def try_conditions(self) -> dict[str, bool] | None:
        return s3.try_conditions(self) if self._is_s3 else None

    def behind_fence(self, mark: Location, require_mark: Callable[[], None]) -> RemotePath:
        return _GuardedPath(self, require_mark, pinned=None)

    @contextmanager
    def pinned(self) -> Iterator[RemotePath]:
        yield _GuardedPath(self, self._require_right, pinned=self._etags())

    def abort_uploads(self) -> None:
        """Drop the parts that killed uploads left under this folder: they are invisible, and billed."""
        if not self._is_s3:
            return
        try:
            uploads = list(s3.unfinished_uploads(self))
            self._require_right()
            for file, upload_id in uploads:
                with suppress(FileNotFoundError):
                    s3.request(file, "abort_multipart_upload", UploadId=upload_id)
        except OSError as error:  # a right that training jobs often lack
            cause = redact(str(error))
            log.warning("Could not clear unfinished uploads in %s (%s). A lifecycle rule can.", self, cause)

    def _require_right(self) -> None:
        """Raise if this path may no longer be changed."""

    def _etags(self) -> dict[str, str]:
        """Return the ETag of this file, or of each in this folder, by path. It is empty in a store that has none."""
        if self._is_s3:
            return self._unless_missing("list", lambda: s3.etags(self)) or {}
        listing = self._unless_missing("list", lambda: self.fs.find(self.path, detail=True)) or {}
        return {path: info.get("ETag", "") for path, info in listing.items()}


class _GuardedPath(RemotePath):
    """A path that is changed in three moves: note the ETags, check the right, and change only what still has them.

    So a process that stalls after the check cannot undo what another has written meanwhile.

    Args:
        plain: The path.
        require_right: Raises if this process may no longer change it.
        pinned: The ETags of the only files that may be deleted, by path. None for any file.
    """

    def __init__(self, plain: RemotePath, require_right: Callable[[], None], pinned: Mapping[str, str] | None) -> None:
        super().__init__(plain.fs, plain.scheme, plain.path)
        self._check = require_right
        self._pinned = pinned

    def at(self, path: str) -> _GuardedPath:
        return _GuardedPath(super().at(path), self._check, self._pinned)

    def replace_with(self, data: bytes) -> None:
        if not self._is_s3:
            self._check()
            super().replace_with(data)
            return
        for _ in range(ATTEMPTS):
            head = self._unless_missing("look at", lambda: s3.request(self, "head_object"))
            self._check()
            if s3.put_if(self, data, head["ETag"] if head else None):
                return
        raise StorageError(f"cannot write {self}: another program keeps changing it.")

    def remove(self) -> None:
        if self._pinned is None:
            etags = self._etags()
        elif self.path in self._pinned:
            etags = {self.path: self._pinned[self.path]}
        else:
            etags = {}
        self._check()
        for path, etag in etags.items():
            if self._is_s3:
                s3.delete_if(self.at(path), etag)
            else:
                self._unless_missing("delete", functools.partial(self.fs.rm_file, path))
        self.remove_if_empty()

    def _require_right(self) -> None:
        self._check()


def _entry(info: Mapping[str, Any]) -> DirectoryEntry:
    return DirectoryEntry(is_folder=info["type"] == "directory", size=info.get("size") or 0)


def _is_final(error: Exception) -> bool:
    if isinstance(error, _FINAL_ERRORS) or getattr(error, "errno", None) in _FINAL_ERROR_NUMBERS:
        return True
    return "Credential" in type(error).__name__  # botocore's classes, which may not be installed


class _Stream:
    """The `ChunkTarget` of a file in any other store, which takes its chunks in order."""

    chunk_size = s3.DEFAULT_PART_SIZE
    workers = 1

    def __init__(self, path: RemotePath) -> None:
        self._path = path
        self._file = path.attempt("create", lambda: path.fs.open(path.path, "wb"))

    def put(self, number: int, buffer: memoryview, size: int) -> None:
        with self._path.translate_os_errors("write"):
            self._file.write(buffer[:size])

    def finish(self, size: int) -> None:
        with self._path.translate_os_errors("write"):
            self._file.close()

    def abandon(self) -> None:
        with suppress(Exception):
            self._file.close()
        with suppress(StorageError):
            self._path.remove()
