"""A real MinIO server on loopback, without its console, its search for updates and its calls home."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

PROGRAM = shutil.which("minio", path=Path(__file__).parents[2] / ".cache/minio/bin") or shutil.which("minio")


@contextlib.contextmanager
def serving(folder, user, password):
    """Yield the endpoint of a server that keeps its objects in `folder`."""
    if not PROGRAM:
        pytest.skip("needs minio, which scripts/test installs")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_ROOT_USER": user,
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = [PROGRAM, "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder / "data")]
    server = subprocess.Popen(command, env=environment)
    try:
        deadline = time.monotonic() + 60
        while not _is_ready(port):
            assert server.poll() is None and time.monotonic() < deadline, "MinIO did not start"
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def _is_ready(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False
