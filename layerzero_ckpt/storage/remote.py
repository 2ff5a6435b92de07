"""Object stores and whatever else fsspec reaches. S3 gets parallel multipart uploads."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from ..errors import StorageError, UsageError, log
from .locations import Entry, Location, redact
from .sink import Sink, Target

T = TypeVar("T")

ATTEMPTS = 4
_FINAL = (FileNotFoundError, PermissionError, NotADirectoryError, ValueError, TypeError, NotImplementedError)
# S3 takes at most 10,000 parts, each but the last of at least 5 MiB. A size hint leaves metadata out, hence the margin.
_PART, _MOST_PARTS = 16 << 20, 9000
_UPLOAD_MEMORY = 160 << 20


class RemotePath(Location):
    renames = False

    def __init__(self, fs: Any, scheme: str, path: str) -> None:
        self.fs, self.scheme, self.path = fs, scheme, path

    @classmethod
    def connect(cls, url: str, options: Mapping[str, Any]) -> RemotePath:
        import fsspec

        scheme = url.partition("://")[0]
        if scheme in ("s3", "s3a") and redact(url) != url:
            raise UsageError(f"{redact(url)}: give credentials in the AWS settings or storage_options, not in the URL.")
        try:
            # Other ranks write too, so a cached listing would be wrong.
            fs, path = fsspec.core.url_to_fs(url, **{**options, "use_listings_cache": False})
        except ImportError as error:
            remedy = 'Run pip install "s3fs".' if scheme.startswith("s3") else str(error)
            raise StorageError(f"{redact(url)}: the package for {scheme}:// is not installed. {remedy}") from error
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
        with self.doing(verb):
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
        def tolerant() -> Any:
            with suppress(FileNotFoundError):
                return operation()

        return self.attempt(verb, tolerant)

    def stat(self) -> Entry | None:
        info = self._unless_missing("look at", lambda: self.fs.info(self.path))
        return _entry(info) if info else None

    def entries(self) -> dict[str, Entry]:
        listed = self._unless_missing("list", lambda: self.fs.ls(self.path, detail=True)) or []
        named = ((info["name"].rstrip("/"), info) for info in listed)
        return {path.rpartition("/")[2]: _entry(info) for path, info in named if path != self.path}

    def read(self, offset: int, size: int, scratch: memoryview | None = None) -> memoryview:
        data = (
            self.attempt("read", lambda: self.fs.cat_file(self.path, start=offset, end=offset + size)) if size else b""
        )
        if len(data) != size:
            raise self._cut_short(offset + size)
        return memoryview(bytearray(data))  # torch makes tensors only of writable memory

    def _read_whole(self) -> bytes:
        return bytes(self.attempt("read", lambda: self.fs.cat_file(self.path)))

    def create(self, size_hint: int) -> Sink:
        target: Target = _Multipart(self, size_hint) if self._is_s3 else _Stream(self)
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
            self._unless_missing("delete", lambda path=path: self.fs.rm_file(path))  # type: ignore[misc]
        self.remove_if_empty()

    def remove_if_empty(self) -> None:
        if not self._is_s3:
            with suppress(OSError):
                self.fs.rmdir(self.path)

    def abort_uploads(self) -> None:
        """Drop the parts that killed uploads left under this folder: they are invisible, and billed."""
        if not self._is_s3:
            return
        bucket, key, _ = self.fs.split_path(self.path)
        page: dict[str, str] = {}
        try:
            while True:
                listing = self.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/", **page)
                for upload in listing.get("Uploads", []):
                    with suppress(FileNotFoundError):
                        self.fs.call_s3(
                            "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                        )
                if not listing.get("IsTruncated"):
                    return
                page = {"KeyMarker": listing["NextKeyMarker"], "UploadIdMarker": listing["NextUploadIdMarker"]}
        except OSError as error:  # a right that training jobs often lack
            log.warning(
                "Could not clear unfinished uploads in %s (%s). A lifecycle rule can.", self, redact(str(error))
            )


def _entry(info: Mapping[str, Any]) -> Entry:
    return Entry(info["type"] == "directory", info.get("size") or 0)


def _is_final(error: Exception) -> bool:
    lasting = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
    return lasting or isinstance(error, _FINAL) or "Credential" in type(error).__name__


class _Multipart:
    def __init__(self, path: RemotePath, size_hint: int) -> None:
        self.chunk_size = max(_PART, -(-size_hint // _MOST_PARTS >> 20) + 1 << 20)
        self.workers = max(1, min(4, _UPLOAD_MEMORY // (2 * self.chunk_size)))
        self._path = path
        self._tags: dict[int, str] = {}
        self._upload: dict[str, str] = {}
        self._upload["UploadId"] = self._call("create_multipart_upload")["UploadId"]

    def _call(self, method: str, **arguments: Any) -> Any:
        fs = self._path.fs
        bucket, key, _ = fs.split_path(self._path.path)
        return self._path.attempt(
            "write", lambda: fs.call_s3(method, Bucket=bucket, Key=key, **self._upload, **arguments)
        )

    def put(self, number: int, buffer: memoryview, size: int) -> None:
        self._tags[number + 1] = self._call("upload_part", PartNumber=number + 1, Body=bytes(buffer[:size]))["ETag"]

    def finish(self, size: int) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except StorageError as error:
            if not isinstance(error.__cause__, FileNotFoundError):  # as after a first try whose answer was lost
                raise
        if (found := self._path.stat()) != Entry(False, size):
            raise StorageError(f"cannot write {self._path}: {size} bytes were sent, but the store shows {found}.")

    def abandon(self) -> None:
        with suppress(StorageError):
            self._call("abort_multipart_upload")


class _Stream:
    chunk_size, workers = _PART, 1

    def __init__(self, path: RemotePath) -> None:
        self._path = path
        self._file = path.attempt("create", lambda: path.fs.open(path.path, "wb"))

    def put(self, number: int, buffer: memoryview, size: int) -> None:
        with self._path.doing("write"):
            self._file.write(buffer[:size])

    def finish(self, size: int) -> None:
        with self._path.doing("write"):
            self._file.close()

    def abandon(self) -> None:
        with suppress(Exception):
            self._file.close()
        with suppress(StorageError):
            self._path.remove()
