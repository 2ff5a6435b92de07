"""Object stores and whatever else fsspec reaches. S3 gets parallel multipart uploads."""

from __future__ import annotations

import errno
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from layerzero_ckpt.errors import StorageError, UsageError
from layerzero_ckpt.io.locations import DirectoryEntry, Location, redact
from layerzero_ckpt.io.sink import ChunkTarget, Sink
from layerzero_ckpt.messages import log

T = TypeVar("T")

ATTEMPTS = 4
# Trying again cannot mend these.
_FINAL_ERRORS = (FileNotFoundError, PermissionError, NotADirectoryError, ValueError, TypeError, NotImplementedError)
_FINAL_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)

_MIB = 1 << 20
_DEFAULT_PART_SIZE = 16 * _MIB  # S3 wants at least 5 MiB in each part but the last
_MAX_PARTS = 9000  # S3 takes 10,000; the margin is for the metadata that a size hint leaves out
_MAX_UPLOAD_THREADS = 4
_UPLOAD_MEMORY = 160 * _MIB


class RemotePath(Location):
    """A path in an fsspec file system. Requests that fail are tried again, `ATTEMPTS` times in all."""

    renames = False

    def __init__(self, fs: Any, scheme: str, path: str) -> None:
        self.fs = fs
        self.scheme = scheme
        self.path = path

    @classmethod
    def connect(cls, url: str, options: Mapping[str, object]) -> RemotePath:
        """The location of a URL. `locate` documents the arguments and the errors."""
        import fsspec

        scheme = url.partition("://")[0]
        if scheme in ("s3", "s3a") and redact(url) != url:
            raise UsageError(f"{redact(url)}: give credentials in the AWS settings or storage_options, not in the URL.")
        try:
            # Other ranks write too, so a cached listing would be wrong.
            fs, path = fsspec.core.url_to_fs(url, **{**options, "use_listings_cache": False})
        except ImportError as error:
            remedy = 'Run pip install "s3fs".' if scheme.startswith("s3") else str(error)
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
        """Runs a request that is safe to repeat. This is on top of the client's own bounded retries."""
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
        """As `attempt`, but returns None if the path does not exist."""

        def tolerant() -> Any:
            with suppress(FileNotFoundError):
                return operation()

        return self.attempt(verb, tolerant)

    def stat(self) -> DirectoryEntry | None:
        info = self._unless_missing("look at", lambda: self.fs.info(self.path))
        return _entry(info) if info else None

    def entries(self) -> dict[str, DirectoryEntry]:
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

    def create(self, size_hint: int) -> Sink:
        target: ChunkTarget = _Multipart(self, size_hint) if self._is_s3 else _Stream(self)
        return Sink(target)

    def replace_with(self, data: bytes) -> None:
        self.attempt("write", lambda: self.fs.pipe_file(self.path, data))

    def make_folder(self) -> None:
        if not self._is_s3:  # where it would create a bucket
            self.attempt("create", lambda: self.fs.makedirs(self.path, exist_ok=True))

    def sync_folder(self) -> None:
        """An object is durable once its upload is acknowledged."""

    def rename(self, to: Location) -> None:
        self.attempt("publish", lambda: self.fs.mv(self.path, to.path, recursive=True))

    def remove(self) -> None:
        # Not fs.rm, which would expand wildcards in a name.
        for path in self._unless_missing("list", lambda: self.fs.find(self.path)) or []:
            self._unless_missing("delete", functools.partial(self.fs.rm_file, path))
        self.remove_if_empty()

    def remove_if_empty(self) -> None:
        if not self._is_s3:
            with suppress(OSError):
                self.fs.rmdir(self.path)

    def abort_uploads(self) -> None:
        """Drops the parts that killed uploads left under this folder: they are invisible, and billed."""
        if not self._is_s3:
            return
        bucket, key, _ = self.fs.split_path(self.path)
        try:
            for upload in self._unfinished_uploads(bucket, f"{key}/"):
                with suppress(FileNotFoundError):
                    self.fs.call_s3(
                        "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )
        except OSError as error:  # a right that training jobs often lack
            cause = redact(str(error))
            log.warning("Could not clear unfinished uploads in %s (%s). A lifecycle rule can.", self, cause)

    def _unfinished_uploads(self, bucket: str, prefix: str) -> Iterator[Mapping[str, str]]:
        page: dict[str, str] = {}
        while True:
            listing = self.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix, **page)
            yield from listing.get("Uploads", [])
            if not listing.get("IsTruncated"):
                return
            page = {"KeyMarker": listing["NextKeyMarker"], "UploadIdMarker": listing["NextUploadIdMarker"]}


def _entry(info: Mapping[str, Any]) -> DirectoryEntry:
    return DirectoryEntry(is_folder=info["type"] == "directory", size=info.get("size") or 0)


def _is_final(error: Exception) -> bool:
    if isinstance(error, _FINAL_ERRORS) or getattr(error, "errno", None) in _FINAL_ERROR_NUMBERS:
        return True
    return "Credential" in type(error).__name__  # botocore's classes, which may not be installed


def _part_size(file_size: int) -> int:
    bytes_per_part = math.ceil(file_size / _MAX_PARTS)
    whole_mib_above = bytes_per_part // _MIB + 1
    return max(_DEFAULT_PART_SIZE, whole_mib_above * _MIB)


class _Multipart:
    """The `ChunkTarget` of an S3 object: each chunk is a part of a multipart upload."""

    def __init__(self, path: RemotePath, size_hint: int) -> None:
        self.chunk_size = _part_size(size_hint)
        memory_per_thread = 2 * self.chunk_size  # the chunk, and the copy that the client sends
        self.workers = max(1, min(_MAX_UPLOAD_THREADS, _UPLOAD_MEMORY // memory_per_thread))
        self._path = path
        self._etags: dict[int, str] = {}  # by part number
        self._upload: dict[str, str] = {}  # the argument that names the upload, once it exists
        self._upload["UploadId"] = self._call("create_multipart_upload")["UploadId"]

    def _call(self, method: str, **arguments: object) -> Any:
        fs = self._path.fs
        bucket, key, _ = fs.split_path(self._path.path)
        request = functools.partial(fs.call_s3, method, Bucket=bucket, Key=key, **self._upload, **arguments)
        return self._path.attempt("write", request)

    def put(self, number: int, buffer: memoryview, size: int) -> None:
        part_number = number + 1
        response = self._call("upload_part", PartNumber=part_number, Body=bytes(buffer[:size]))
        self._etags[part_number] = response["ETag"]

    def finish(self, size: int) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._etags.items())]
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except StorageError as error:
            if not isinstance(error.__cause__, FileNotFoundError):  # as after a first try whose answer was lost
                raise
        entry = self._path.stat()
        if entry != DirectoryEntry(is_folder=False, size=size):
            raise StorageError(f"cannot write {self._path}: {size} bytes were sent, but the store shows {entry}.")

    def abandon(self) -> None:
        with suppress(StorageError):
            self._call("abort_multipart_upload")


class _Stream:
    """The `ChunkTarget` of a file in any other store, which takes its chunks in order."""

    chunk_size = _DEFAULT_PART_SIZE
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
