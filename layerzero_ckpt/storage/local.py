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
from contextlib import suppress

from ..errors import log
from .locations import Entry, Location
from .sink import DISK_CHUNK, DISK_WORKERS, PAGE, Sink

_WORTH_DIRECT = 1 << 20
_O_DIRECT = getattr(os, "O_DIRECT", 0)
_REFUSED = (errno.EINVAL, errno.EOPNOTSUPP)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)


class LocalPath(Location):
    renames = True

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def at(self, path: str) -> LocalPath:
        return LocalPath(path)

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def stat(self) -> Entry | None:
        with self.doing("look at"):
            try:
                found = os.stat(self.path)
            except (FileNotFoundError, NotADirectoryError):
                return None
        return Entry(stat.S_ISDIR(found.st_mode), found.st_size)

    def entries(self) -> dict[str, Entry]:
        with self.doing("list"):
            try:
                names = os.listdir(self.path)
            except (FileNotFoundError, NotADirectoryError):
                return {}
        return {name: entry for name in names if (entry := (self / name).stat())}

    def read(self, offset: int, size: int, scratch: memoryview | None = None) -> memoryview:
        with self.doing("read"):
            fd = os.open(self.path, os.O_RDONLY)
            try:
                if scratch is None:
                    view = memoryview(bytearray(size))
                elif size >= _WORTH_DIRECT and not _is_cached(fd, offset, size) and self._fill(offset, size, scratch):
                    return scratch[offset % PAGE : offset % PAGE + size]
                else:
                    view = scratch[:size]
                done = 0
                while done < size:
                    if not (count := os.preadv(fd, [view[done:]], offset + done)):
                        raise self._cut_short(offset + size)
                    done += count
                return view
            finally:
                os.close(fd)

    def _read_whole(self) -> bytes:
        with self.doing("read"), open(self.path, "rb") as file:
            return file.read(os.fstat(file.fileno()).st_size)

    def _fill(self, offset: int, size: int, scratch: memoryview) -> bool:
        """Read past the page cache, which is about twice as fast for cold data. False if that is refused."""
        head = offset % PAGE
        try:
            fd = os.open(self.path, os.O_RDONLY | _O_DIRECT)
            try:
                return os.preadv(fd, [scratch[: _round_up(head + size)]], offset - head) >= head + size
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno not in _REFUSED:
                raise
            _report_buffered()
            return False

    def create(self, size_hint: int) -> Sink:
        return Sink(_File(self, size_hint))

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
        with self.doing("create"):
            os.makedirs(self.path, exist_ok=True)
        self.parent.sync_folder()

    def sync_folder(self) -> None:
        with self.doing("sync"):
            fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(fd)
            except OSError as error:
                if error.errno not in _REFUSED:  # some network file systems have no such operation
                    raise
            finally:
                os.close(fd)

    def rename(self, to: Location) -> None:
        with to.doing("publish"):
            os.replace(self.path, to.path)

    def remove(self) -> None:
        with self.doing("delete"), suppress(FileNotFoundError):
            if os.path.isdir(self.path) and not self.is_link():
                shutil.rmtree(self.path)
            else:
                os.unlink(self.path)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)


class _File:
    chunk_size, workers = DISK_CHUNK, DISK_WORKERS

    def __init__(self, path: LocalPath, size_hint: int) -> None:
        self._path, self._direct = path, None
        with path.doing("create"):
            self._buffered = os.open(path.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self._open = [self._buffered]
        if size_hint < _WORTH_DIRECT:
            return
        try:
            self._direct = os.open(path.path, os.O_WRONLY | _O_DIRECT)
            self._open.append(self._direct)
        except OSError:
            _report_buffered()
        # Writes that extend a file take turns. Not posix_fallocate: where it is missing, that writes every block.
        if hasattr(_libc, "fallocate"):
            _libc.fallocate(self._buffered, 0, ctypes.c_int64(0), ctypes.c_int64(size_hint))

    def put(self, number: int, buffer: memoryview, size: int) -> None:
        offset, done = number * self.chunk_size, 0
        with self._path.doing("write"):
            if (direct := self._direct) is not None:
                try:
                    done = os.pwrite(direct, buffer[: _round_up(size)], offset)
                except OSError as error:
                    if error.errno not in _REFUSED:
                        raise
                    self._direct = None
                    _report_buffered()
            while done < size:
                done += os.pwrite(self._buffered, buffer[done:size], offset + done)

    def finish(self, size: int) -> None:
        with self._path.doing("write"):
            os.ftruncate(self._buffered, size)
            os.fsync(self._buffered)
            while self._open:
                os.close(self._open.pop())

    def abandon(self) -> None:
        while self._open:
            with suppress(OSError):
                os.close(self._open.pop())
        with suppress(OSError):
            os.unlink(self._path.path)


def _round_up(size: int) -> int:
    return -(-size // PAGE) * PAGE


def _is_cached(fd: int, offset: int, size: int) -> bool:
    """Whether the page cache has the middle of this range. A wrong guess costs only speed."""
    middle = (offset + size // 2) // mmap.PAGESIZE * mmap.PAGESIZE
    address = ctypes.c_void_p(_libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, fd, middle))
    if address.value == ctypes.c_void_p(-1).value:
        return False
    resident = ctypes.c_ubyte(0)
    _libc.mincore(address, ctypes.c_size_t(1), ctypes.byref(resident))
    _libc.munmap(address, ctypes.c_size_t(1))
    return bool(resident.value & 1)


@functools.cache
def _report_buffered() -> None:
    log.info("The file system refuses direct I/O, so the page cache is used. That is slower, and as safe.")
