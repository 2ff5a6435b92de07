"""moto's S3 on loopback, in a process of its own. It logs each request, and can play a full or an older store."""

import contextlib
import io
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

DUMMY_SETTINGS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
}
_CONDITIONS = ("HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH")


class S3Server:
    """A file in `folder` switches on each mode: `full`, `ignores conditions` or `rejects conditions`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        (self.folder / "requests").touch()
        with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
            self.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
            command = [sys.executable, __file__, str(listener.fileno()), str(folder)]
            environment = {**os.environ, **DUMMY_SETTINGS}
            self._process = subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()])
        deadline = time.monotonic() + 120
        while not (self.folder / "ready").exists():
            assert self._process.poll() is None and time.monotonic() < deadline, "the S3 server did not start"
            time.sleep(0.05)

    @property
    def settings(self):
        """The environment of a client."""
        return {**DUMMY_SETTINGS, "AWS_ENDPOINT_URL": self.endpoint, "AWS_ENDPOINT_URL_S3": self.endpoint}

    def requests(self):
        return (self.folder / "requests").read_text().splitlines()

    @contextlib.contextmanager
    def mode(self, name):
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    def close(self):
        self._process.send_signal(signal.SIGKILL)
        self._process.wait()


def _serve(descriptor, folder):
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    moto = create_backend_app("s3")
    one_at_a_time = threading.Lock()  # S3 checks a condition and writes in one move, and moto does not

    def refuse(start_response, status, code):
        start_response(status, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]

    def application(request, start_response):
        size = int(request.get("CONTENT_LENGTH") or 0)
        body = request["wsgi.input"].read(size)
        if len(body) < size:  # the client was killed
            return refuse(start_response, "400 Bad Request", "IncompleteBody")
        request["wsgi.input"] = io.BytesIO(body)
        method = request["REQUEST_METHOD"]
        with one_at_a_time:
            with open(folder / "requests", "a") as log:
                log.write(f"{method} {request['PATH_INFO']}\n")
            if method in ("PUT", "POST") and (folder / "full").exists():
                return refuse(start_response, "403 Forbidden", "QuotaExceeded")
            if method != "GET" and any(name in request for name in _CONDITIONS):
                if (folder / "rejects conditions").exists():
                    return refuse(start_response, "501 Not Implemented", "NotImplemented")
                if (folder / "ignores conditions").exists():
                    request = {name: value for name, value in request.items() if name not in _CONDITIONS}
            return list(moto(request, start_response))

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, application, threaded=True, fd=descriptor)
    (folder / "ready").touch()
    server.serve_forever()


if __name__ == "__main__":
    sys.path.pop(0)  # this folder's modules have the names of packages
    _serve(int(sys.argv[1]), Path(sys.argv[2]))
