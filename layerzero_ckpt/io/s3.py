"""The requests that S3 has beyond other stores: multipart uploads, conditions, and listings."""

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

_CONDITION_FAILED = ("PreconditionFailed", "412")
_CONFLICT = "ConditionalRequestConflict"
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


def try_conditions(scratch: S3Path) -> dict[str, bool]:
    """Put an empty object, and return whether the store honours each kind of condition on it. Warn if not."""
    etag = scratch.attempt("write", lambda: request(scratch, "put_object", Body=b""))["ETag"]
    other = {"IfMatch": f'"{"0" * 32}"'}

    def send(method: str, condition: Mapping[str, str], **arguments: object) -> bool | None:
        def unless_removed() -> bool | None:
            try:
                return _send_if(scratch, method, condition, **arguments)
            except FileNotFoundError:  # a newer job has removed this mark
                return condition is not other

        return scratch.attempt("write", unless_removed)

    honoured = {
        "create": send("put_object", _IF_ABSENT, Body=b"") is False,
        "replace": send("put_object", other, Body=b"") is False
        and send("put_object", {"IfMatch": etag}, Body=b"") is True,
        "delete": send("delete_object", other) is False,
    }
    if scratch.stat() is None:
        scratch.replace_with(b"")
    if not all(honoured.values()):
        _warn_of_no_conditions(scratch.path.partition("/")[0])
    return honoured


def _request_if(path: S3Path, verb: str, method: str, condition: Mapping[str, str], **arguments: object) -> bool:
    """Send a request, without its condition if the store cannot take that. Return false if the condition failed."""

    def send() -> bool:
        is_done = _send_if(path, method, condition, **arguments)
        if is_done is not None:
            return is_done
        request(path, method, **arguments)
        _warn_of_no_conditions(path.path.partition("/")[0])
        return True

    return path.attempt(verb, send)


def _send_if(path: S3Path, method: str, condition: Mapping[str, str], **arguments: object) -> bool | None:
    """Send a request. Return whether its condition held, or None if the store cannot take that condition."""
    etag = condition.get("IfMatch")
    spellings = [condition]
    if etag:
        spellings.append({"IfMatch": etag.strip('"')})  # Ceph's gateway takes the quotes for a part of the ETag
    for spelling in spellings:
        try:
            request(path, method, **spelling, **arguments)
            return True
        except Exception as error:
            if _code_of(error) == _CONFLICT:
                return False
            if _code_of(error) in _NOT_UNDERSTOOD:
                return None if spelling is condition else False
            if _code_of(error) not in _CONDITION_FAILED:
                raise
    if etag and request(path, "head_object")["ETag"] == etag:  # it refuses even the right one
        return None
    return False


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

    def list_all() -> dict[str, str] | None:
        try:
            objects, groups = _list(folder, prefix, delimiter=skipping)
        except OSError as error:
            if _code_of(error) in _NOT_UNDERSTOOD:
                return None
            raise
        if any(not group.endswith(skipping) for group in groups):
            return None  # it has grouped by "/", as some stores always do
        return {path: item["ETag"] for path, item in objects.items()}

    return folder.attempt("list", list_all)


def entries(folder: S3Path) -> dict[str, DirectoryEntry]:
    """Return the objects and folders in a folder, by name."""
    objects, groups = _list(folder, delimiter="/")
    found = {}
    for name, item in objects.items():
        found[name.rstrip("/")] = DirectoryEntry(is_folder=name.endswith("/"), size=item["Size"])
    for group in groups:
        found[group.rstrip("/")] = DirectoryEntry(is_folder=True, size=0)
    found.pop("", None)  # the empty object with which some tools mark the folder itself
    return dict(sorted(found.items()))


def etags(path: S3Path) -> dict[str, str]:
    """Return the ETag of each object under a folder, or else of the object at this path, by whole path."""
    objects, _ = _list(path)
    if not objects:
        return {path.path: request(path, "head_object")["ETag"]}
    return {f"{path.path}/{relative}": item["ETag"] for relative, item in objects.items()}


def _list(folder: S3Path, prefix: str = "", delimiter: str = "") -> tuple[dict[str, Any], list[str]]:
    """Return the objects under a folder and the groups that the delimiter makes, both by relative path.

    Some stores, such as OBS's parallel file systems, know only the first version of the request. They give no token
    for the next page, at which s3fs fails, or ends the listing without a word.
    """
    bucket, key, _ = folder.fs.split_path(folder.path)
    start = f"{key}/" if key else ""
    query = {"Bucket": bucket, "Prefix": start + prefix, **folder.fs.req_kw}
    if delimiter:
        query["Delimiter"] = delimiter
    objects = {}
    groups = []
    method = "list_objects_v2"
    page: dict[str, str] = {}
    while True:
        listing = folder.fs.call_s3(method, **query, **page)
        paths = []
        for item in listing.get("Contents", ()):
            objects[item["Key"].removeprefix(start)] = item
            paths.append(item["Key"])
        for group in listing.get("CommonPrefixes", ()):
            groups.append(group["Prefix"].removeprefix(start))
            paths.append(group["Prefix"])
        if not listing.get("IsTruncated"):
            return objects, groups
        if listing.get("NextContinuationToken"):
            next_page = {"ContinuationToken": listing["NextContinuationToken"]}
        elif method == "list_objects_v2":
            method = "list_objects"
            page = {}
            continue
        else:
            next_page = {"Marker": listing.get("NextMarker") or max(paths, default="")}
        if next_page == page:
            raise StorageError(
                f"cannot list {folder}: the store gives only the first page.",
                remedy="Use a bucket of plain object storage, or mount this one.",
            )
        page = next_page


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
