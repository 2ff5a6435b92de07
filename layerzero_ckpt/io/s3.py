"""The requests that S3 has beyond other stores: multipart uploads, conditions, and a listing of many folders."""

from __future__ import annotations

import functools
import math
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from layerzero_ckpt.errors import StorageError
from layerzero_ckpt.io.locations import DirectoryEntry
from layerzero_ckpt.messages import log

_Self = TypeVar("_Self", bound="S3Path")
_Result = TypeVar("_Result")

_MIB = 1 << 20
DEFAULT_PART_SIZE = 16 * _MIB  # S3 wants at least 5 MiB in each part but the last
_MAX_PARTS = 9000  # S3 takes 10,000; the margin is for the metadata that a size hint leaves out
_MAX_UPLOAD_THREADS = 4
_UPLOAD_MEMORY = 160 * _MIB

_CONDITION_FAILED = ("PreconditionFailed", "412", "ConditionalRequestConflict")
_NOT_UNDERSTOOD = ("NotImplemented", "501", "InvalidArgument", "InvalidRequest", "ParamValidationError")
_IF_ABSENT = {"IfNoneMatch": "*"}
_TOKEN_KEY = "layerzero-upload"


class S3Path(Protocol):
    """What these requests need of a path. `RemotePath` documents it."""

    fs: Any
    path: str

    def at(self: _Self, path: str) -> _Self: ...

    def attempt(self, verb: str, operation: Callable[[], _Result]) -> _Result: ...

    def stat(self) -> DirectoryEntry | None: ...

    def replace_with(self, data: bytes) -> None: ...


def request(path: S3Path, method: str, **arguments: object) -> Any:
    """Send one request about an object, and return the answer."""
    bucket, key, _ = path.fs.split_path(path.path)
    return path.fs.call_s3(method, Bucket=bucket, Key=key, **arguments)


def put_if(path: S3Path, data: bytes, etag: str | None) -> bool:
    """Put an object if it still has this ETag, or with None if it is still absent. Return whether it was put."""
    condition = _IF_ABSENT if etag is None else {"IfMatch": etag}
    try:
        return _request_if(path, "write", "put_object", condition, Body=data)
    except StorageError as error:
        if etag is not None and isinstance(error.__cause__, FileNotFoundError):
            return False
        raise


def delete_if(path: S3Path, etag: str) -> None:
    """Delete an object if it still has this ETag."""
    try:
        _request_if(path, "delete", "delete_object", {"IfMatch": etag})
    except StorageError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise


def try_conditions(scratch: S3Path) -> None:
    """Warn if the store ignores conditions. `scratch` is an empty object of ours, and still is afterwards."""
    other_etag = f'"{"0" * 32}"'
    was_overwritten = put_if(scratch, b"", None) or put_if(scratch, b"", other_etag)
    delete_if(scratch, other_etag)
    was_deleted = scratch.stat() is None
    if was_deleted:
        scratch.replace_with(b"")
    if was_overwritten or was_deleted:
        _warn_of_no_conditions(scratch.path.partition("/")[0])


def _request_if(path: S3Path, verb: str, method: str, condition: Mapping[str, str], **arguments: object) -> bool:
    def send() -> bool:
        try:
            request(path, method, **condition, **arguments)
        except Exception as error:
            if _code_of(error) in _CONDITION_FAILED:
                return False
            if _code_of(error) not in _NOT_UNDERSTOOD:
                raise
            request(path, method, **arguments)
            _warn_of_no_conditions(path.path.partition("/")[0])
        return True

    return path.attempt(verb, send)


def _code_of(error: Exception) -> str:
    """Return S3's name for an error. s3fs raises an OSError from the client's own."""
    response = getattr(error.__cause__, "response", None) or {}
    return str(response.get("Error", {}).get("Code", type(error).__name__))


@functools.cache
def _warn_of_no_conditions(bucket: str) -> None:
    log.warning(
        "s3://%s does not honour all conditional writes and deletes, or s3fs is too old to send them. A job still "
        "checks before each change that no newer one has taken over, but cannot if it stalls right after the check.",
        bucket,
    )


def survey(folder: S3Path, prefix: str, skipping: str) -> dict[str, str] | None:
    """Return the ETag of each object under a folder, by relative path, or None if the store cannot list in this way.

    Args:
        folder: The folder.
        prefix: Only relative paths that begin with this are listed.
        skipping: Paths that have this in them are left out by the server, so they take up no page.
    """
    bucket, key, _ = folder.fs.split_path(folder.path)
    start = f"{key}/" if key else ""

    def list_all() -> dict[str, str] | None:
        etags = {}
        page: dict[str, str] = {}
        while True:
            try:
                listing = folder.fs.call_s3(
                    "list_objects_v2", Bucket=bucket, Prefix=start + prefix, Delimiter=skipping, **page
                )
            except OSError as error:
                if _code_of(error) in _NOT_UNDERSTOOD:
                    return None
                raise
            if any(not group["Prefix"].endswith(skipping) for group in listing.get("CommonPrefixes", ())):
                return None  # it has grouped by "/", as some stores always do
            for item in listing.get("Contents", ()):
                etags[item["Key"].removeprefix(start)] = item["ETag"]
            if not listing.get("IsTruncated"):
                return etags
            page = {"ContinuationToken": listing["NextContinuationToken"]}

    return folder.attempt("list", list_all)


def unfinished_uploads(folder: S3Path) -> Iterator[tuple[S3Path, str]]:
    """Yield the object and the id of each multipart upload under a folder."""
    bucket, key, _ = folder.fs.split_path(folder.path)
    start = f"{key}/"
    prefix = start
    page: dict[str, str] = {}
    while True:
        listing = folder.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix, **page)
        server = listing["ResponseMetadata"].get("HTTPHeaders", {}).get("server", "")
        if prefix and server.startswith("MinIO"):  # it takes a prefix for a whole key, but can list the whole bucket
            prefix = ""
            continue
        for upload in listing.get("Uploads", []):
            if upload["Key"].startswith(start):
                yield folder.at(f"{bucket}/{upload['Key']}"), upload["UploadId"]
        if not listing.get("IsTruncated"):
            return
        page = {"KeyMarker": listing["NextKeyMarker"], "UploadIdMarker": listing["NextUploadIdMarker"]}


def _part_size(file_size: int) -> int:
    bytes_per_part = math.ceil(file_size / _MAX_PARTS)
    whole_mib_above = bytes_per_part // _MIB + 1
    return max(DEFAULT_PART_SIZE, whole_mib_above * _MIB)


class Multipart:
    """The `ChunkTarget` of an S3 object: each chunk is a part of a multipart upload."""

    def __init__(self, path: S3Path, size_hint: int, *, is_new: bool = False) -> None:
        self.chunk_size = _part_size(size_hint)
        memory_per_thread = 2 * self.chunk_size  # the chunk, and the copy that the client sends
        self.workers = max(1, min(_MAX_UPLOAD_THREADS, _UPLOAD_MEMORY // memory_per_thread))
        self._path = path
        self._condition = _IF_ABSENT if is_new else {}
        self._etags: dict[int, str] = {}  # by part number
        self._token = uuid.uuid4().hex  # goes into the object's metadata, to tell it from another writer's
        metadata = {**path.fs.s3_additional_kwargs.get("Metadata", {}), _TOKEN_KEY: self._token}
        self._upload_id = self._call("create_multipart_upload", Metadata=metadata)["UploadId"]

    def _call(self, method: str, **arguments: object) -> Any:
        return self._path.attempt("write", lambda: request(self._path, method, **arguments))

    def put(self, number: int, buffer: memoryview, size: int) -> None:
        part_number = number + 1
        response = self._call(
            "upload_part", UploadId=self._upload_id, PartNumber=part_number, Body=bytes(buffer[:size])
        )
        self._etags[part_number] = response["ETag"]

    def finish(self, size: int) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._etags.items())]
        upload = {"UploadId": self._upload_id, "MultipartUpload": {"Parts": parts}}
        try:
            is_complete = _request_if(self._path, "write", "complete_multipart_upload", self._condition, **upload)
        except StorageError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            is_complete = False
        # A first try whose answer was lost makes the second fail.
        if not is_complete and not self._is_stored():
            raise StorageError(f"cannot write {self._path}: another writer has cleared the upload or taken its place.")
        entry = self._path.stat()
        if entry != DirectoryEntry(is_folder=False, size=size):
            raise StorageError(f"cannot write {self._path}: {size} bytes were sent, but the store shows {entry}.")

    def _is_stored(self) -> bool:
        """Return whether the object at the path is the one of this upload."""
        if self._path.stat() is None:
            return False
        metadata = self._call("head_object").get("Metadata", {})
        return self._token in metadata.values()

    def abandon(self) -> None:
        with suppress(StorageError):
            self._call("abort_multipart_upload", UploadId=self._upload_id)
