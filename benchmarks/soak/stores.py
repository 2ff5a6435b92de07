"""The places that are tortured, and how each runs out of space."""

import contextlib
import os
import resource
import shutil

from tests.rigs.s3_server import S3Server

_SMALL_DISK = 256 << 20


class Folder:
    def __init__(self, folder):
        self.root = str(folder / "mount/run")
        self._folder = folder

    def enter(self):
        """Prepare a new process for the store."""

    @contextlib.contextmanager
    def full(self, pids):
        """A small disk is really filled. On a large one, these processes may no longer write a file of any size."""
        if shutil.disk_usage(self._folder).free < _SMALL_DISK:
            ballast = self._folder / "ballast"
            with contextlib.suppress(OSError), open(ballast, "wb", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 16))
            yield
            ballast.unlink(missing_ok=True)
            return
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (1 << 16, resource.RLIM_INFINITY))
        yield
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

    def unmount(self):
        """Leave an empty folder in place of the one above the root, as `umount` does."""
        (self._folder / "mount").rename(self._folder / "away")
        (self._folder / "mount").mkdir()

    def mount(self):
        (self._folder / "mount").rmdir()  # it fails if a job has written under the mount point
        (self._folder / "away").rename(self._folder / "mount")

    def close(self):
        pass


class Bucket:
    root = "s3://torture/run"

    def __init__(self, folder):
        import s3fs  # noqa: F401  # once, and not in each fork

        self._server = S3Server(folder)

    def enter(self):
        """Each process makes its own client, since one does not survive a fork."""
        import fsspec

        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(self._server.settings)
        fsspec.filesystem("s3", use_listings_cache=False).makedirs("torture", exist_ok=True)

    def full(self, pids):
        return self._server.mode("full")

    def close(self):
        self._server.close()
