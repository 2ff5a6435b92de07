"""Local and network file systems: direct I/O where they take it, and fsync."""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from layerzero_ckpt.errors import StorageError
from layerzero_ckpt.io import paths
from layerzero_ckpt.io.locations import DirectoryEntry, Location
from layerzero_ckpt.io.sink import DISK_CHUNK, DISK_WORKERS, PAGE, Sink
from layerzero_ckpt.messages import log

_DIRECT_FROM_BYTES = 1 << 20  # for less, direct I/O does not pay
_O_DIRECT = getattr(os, "O_DIRECT", 0)
_NOT_SUPPORTED = (errno.EINVAL, errno.EOPNOTSUPP)
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)


class LocalPath(Location):
    """An absolute path on a mounted file system."""

    renames = True
    open_file: _OpenFile | None = None  # within `kept_open`

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def at(self, path: str) -> LocalPath:
        return LocalPath(path)

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def refuse_dead_link(self) -> None:
        paths.refuse_dead_link(self.path)

    def identity(self) -> str:
        return os.path.realpath(self.path)

    def stat(self) -> DirectoryEntry | None:
        with self.translate_os_errors("look at"):
            try:
                status = os.stat(self.path)
            except (FileNotFoundError, NotADirectoryError):
                return None
        return DirectoryEntry(stat.S_ISDIR(status.st_mode), status.st_size)

    def names(self) -> list[str]:
        with self.translate_os_errors("list"):
            try:
                return os.listdir(self.path)
            except (FileNotFoundError, NotADirectoryError):
                return []

    def entries(self) -> dict[str, DirectoryEntry]:
        entries = {}
        for name in self.names():
            try:
                entry = (self / name).stat()
            except StorageError:  # such as a loop of links; whoever needs this entry gets the error
                entry = DirectoryEntry(is_folder=False, size=0)
            if entry:
                entries[name] = entry
        return entries

    def read(self, offset: int, size: int, scratch: memoryview | None = None) -> memoryview:
        file = self.open_file or _OpenFile(self.path, through_cache=False)
        with self.translate_os_errors("read"):
            try:
                if scratch is None:
                    return self._read_buffered(file.buffered, offset, memoryview(bytearray(size)))
                data = file.read_direct(offset, size, scratch)
                return self._read_buffered(file.buffered, offset, scratch[:size]) if data is None else data
            finally:
                if file is not self.open_file:
                    file.close()

    @contextmanager
    def kept_open(self, *, through_cache: bool = False) -> Iterator[LocalPath]:
        path = self.at(self.path)
        path.open_file = _OpenFile(self.path, through_cache=through_cache)
        with closing(path.open_file):
            yield path

    def _read_buffered(self, fd: int, offset: int, buffer: memoryview) -> memoryview:
        done = 0
        while done < len(buffer):
            count = os.preadv(fd, [buffer[done:]], offset + done)
            if not count:
                raise self._cut_short(offset + len(buffer))
            done += count
        return buffer

    def _read_whole(self) -> bytes:
        with self.translate_os_errors("read"), open(self.path, "rb") as file:
            return file.read(os.fstat(file.fileno()).st_size)

    def create(self, size_hint: int, *, is_new: bool = False) -> Sink:
        return Sink(_LocalFile(self, size_hint))

    def replace_with(self, data: bytes) -> None:
        temporary = self.parent / f".{self.name}.{secrets.token_hex(8)}.tmp"
        with temporary.create(len(data)) as sink:
            sink.write(data)
        temporary.rename(self)
        self.parent.sync_folder()

    def make_folder(self) -> None:
        if os.path.isdir(self.path):
            return
        if not os.path.lexists(self.parent.path):
            self.parent.make_folder()
        with self.translate_os_errors("create"):
            os.makedirs(self.path, exist_ok=True)
        self.parent.sync_folder()

    def sync_folder(self) -> None:
        with self.translate_os_errors("sync"):
            fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(fd)
            except OSError as error:
                if error.errno not in _NOT_SUPPORTED:  # some network file systems have no such operation
                    raise
            finally:
                os.close(fd)

    def rename(self, to: Location) -> None:
        with to.translate_os_errors("publish"):
            os.replace(self.path, to.path)

    def remove(self) -> None:
        with self.translate_os_errors("delete"), suppress(FileNotFoundError):
            if os.path.isdir(self.path) and not self.is_link():
                shutil.rmtree(self.path)
            else:
                os.unlink(self.path)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def make_mark(self) -> None:
        with self.translate_os_errors("create"):
            os.mkdir(self.path)

    def behind_fence(self, mark: Location, require_mark: Callable[[], None]) -> LocalPath:
        # The kernel walks into the mark and out again in every call, so no stall can come between check and change.
        through_mark = f"{mark.path}/.."
        return _Detour(through_mark, start=through_mark, usual_start=str(self))

    @contextmanager
    def pinned(self) -> Iterator[LocalPath]:
        with self.translate_os_errors("open"):
            fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            by_descriptor = f"/proc/self/fd/{fd}"
            if os.path.isdir(by_descriptor):
                yield _Detour(by_descriptor, start=by_descriptor, usual_start=str(self))
            else:
                yield self
        finally:
            os.close(fd)


class _Detour(LocalPath):
    """A path that reaches a folder by another way than the usual one. Messages show the usual one."""

    def __init__(self, path: str, start: str, usual_start: str) -> None:
        super().__init__(path)
        self._start = start
        self._usual_start = usual_start

    def __str__(self) -> str:
        return self._usual_start + self.path.removeprefix(self._start)

    def at(self, path: str) -> _Detour:
        return _Detour(path, self._start, self._usual_start)

    def make_folder(self) -> None:
        """Create this folder but not its parents, which would reopen a way that a fence has closed."""
        with self.translate_os_errors("create"), suppress(FileExistsError):
            os.mkdir(self.path)
        self.parent.sync_folder()


class _OpenFile:
    """The descriptors of a file that is being read. Each is opened at its first use, since NFS asks its server."""

    def __init__(self, path: str, *, through_cache: bool) -> None:
        self._path = path
        self._tries_direct = not through_cache
        self._descriptors: dict[int, int] = {}  # by the flags beside O_RDONLY

    @property
    def buffered(self) -> int:
        """Return the descriptor for reads through the page cache."""
        return self._open(0)

    def read_direct(self, offset: int, size: int, scratch: memoryview) -> memoryview | None:
        """Read cold data past the page cache, which is about twice as fast. Return None where that is not for it."""
        if not self._tries_direct or size < _DIRECT_FROM_BYTES or _is_cached(self.buffered, offset, size):
            return None
        start_in_page = offset % PAGE
        stop = start_in_page + size
        try:
            count = os.preadv(self._open(_O_DIRECT), [scratch[: _round_up_to_page(stop)]], offset - start_in_page)
        except OSError as error:
            if error.errno not in _NOT_SUPPORTED:
                raise
            self._tries_direct = False
            _report_buffered()
            return None
        return scratch[start_in_page:stop] if count >= stop else None

    def close(self) -> None:
        """Close the descriptors."""
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _open(self, flags: int) -> int:
        if flags not in self._descriptors:
            self._descriptors[flags] = os.open(self._path, os.O_RDONLY | flags)
        return self._descriptors[flags]


class _LocalFile:
    """The `ChunkTarget` of a local file. It is opened twice, so that it can fall back from direct I/O at any time."""

    chunk_size = DISK_CHUNK
    workers = DISK_WORKERS

    def __init__(self, path: LocalPath, size_hint: int) -> None:
        self._path = path
        self._direct: int | None = None
        with path.translate_os_errors("create"):
            self._buffered = os.open(path.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self._open_fds = [self._buffered]
        if size_hint < _DIRECT_FROM_BYTES:
            return
        try:
            self._direct = os.open(path.path, os.O_WRONLY | _O_DIRECT)
            self._open_fds.append(self._direct)
        except OSError:
            _report_buffered()
        # Writes that extend a file take turns. Not posix_fallocate: where it is missing, that writes every block.
        if hasattr(_libc, "fallocate"):
            _libc.fallocate(self._buffered, 0, ctypes.c_int64(0), ctypes.c_int64(size_hint))

    def put(self, number: int, buffer: memoryview, size: int) -> None:
        offset = number * self.chunk_size
        done = 0
        with self._path.translate_os_errors("write"):
            direct = self._direct  # another thread may give it up meanwhile
            if direct is not None:
                try:
                    done = os.pwrite(direct, buffer[: _round_up_to_page(size)], offset)
                except OSError as error:
                    if error.errno not in _NOT_SUPPORTED:
                        raise
                    self._direct = None
                    _report_buffered()
            while done < size:
                done += os.pwrite(self._buffered, buffer[done:size], offset + done)

    def finish(self, size: int) -> None:
        with self._path.translate_os_errors("write"):
            os.ftruncate(self._buffered, size)
            os.fsync(self._buffered)
            while self._open_fds:
                os.close(self._open_fds.pop())

    def abandon(self) -> None:
        while self._open_fds:
            with suppress(OSError):
                os.close(self._open_fds.pop())
        with suppress(OSError):
            os.unlink(self._path.path)


def _round_up_to_page(size: int) -> int:
    padding = -size % PAGE
    return size + padding


def _is_cached(fd: int, offset: int, size: int) -> bool:
    """Return whether the page cache has the middle of this range. A wrong guess costs only speed."""
    middle = offset + size // 2
    page_start = middle - middle % mmap.PAGESIZE
    address = ctypes.c_void_p(_libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, fd, page_start))
    if address.value == _MAP_FAILED:
        return False
    resident = ctypes.c_ubyte(0)
    _libc.mincore(address, ctypes.c_size_t(1), ctypes.byref(resident))
    _libc.munmap(address, ctypes.c_size_t(1))
    return bool(resident.value & 1)


@functools.cache
def _report_buffered() -> None:
    log.info("The file system refuses direct I/O, so the page cache is used. That is slower, and as safe.")
