"""moto's S3 on loopback, in a process of its own. It logs each request, and can play other stores."""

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
import urllib.parse
import uuid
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
    """A file in `folder` switches on each mode.

    Modes:
        full, ignores conditions, rejects conditions: As they say.
        strict: Like OBS and OSS, it refuses a bucket in the path, and botocore's checksums.
        old listings: It knows only the first version of the request, and its pages have two entries.
        one page: With the last, it ignores the marker too.
        bare etags: Like Ceph's gateway, it matches no ETag in quotes.
        no etag matches: It refuses every If-Match.
    """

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

    def new_bucket(self, monkeypatch):
        """Point this process's clients at the server and at nothing else, and return an empty bucket's name."""
        import s3fs

        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in self.settings.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        name = uuid.uuid4().hex
        s3fs.S3FileSystem().mkdir(name)
        return name

    def close(self):
        self._process.send_signal(signal.SIGKILL)
        self._process.wait()


def _serve(descriptor, folder):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    moto = create_backend_app("s3")
    one_at_a_time = threading.Lock()  # S3 checks a condition and writes in one move, and moto does not

    def refuse(start_response, status, code):
        start_response(status, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]

    def list_in_the_old_way(request, query, start_response):
        stored = s3_backends[DEFAULT_ACCOUNT_ID]["aws"].get_bucket(request["PATH_INFO"].strip("/")).keys
        prefix, delimiter = query["prefix"], query.get("delimiter") or "\0"
        marker = "" if (folder / "one page").exists() else query.get("marker", "")
        entries = {}
        for key in sorted(key for key in stored if key.startswith(prefix)):
            head, is_group, _ = key.removeprefix(prefix).partition(delimiter)
            path = prefix + head + is_group
            if path > marker and is_group:
                entries[path] = f"<CommonPrefixes><Prefix>{path}</Prefix></CommonPrefixes>"
            elif path > marker:
                facts = f"<ETag>{stored[key].etag}</ETag><Size>{stored[key].size}</Size>"
                entries[path] = f"<Contents><Key>{key}</Key>{facts}</Contents>"
        page = "".join(list(entries.values())[:2]) + f"<IsTruncated>{str(len(entries) > 2).lower()}</IsTruncated>"
        start_response("200 OK", [("Content-Type", "application/xml")])
        return [f"<ListBucketResult>{page}</ListBucketResult>".encode()]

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
            if (folder / "strict").exists():
                bucket, _, host = request["HTTP_HOST"].partition(".")
                if not host.startswith(("obs.", "store.")):
                    return refuse(start_response, "403 Forbidden", "SecondLevelDomainForbidden")
                if any("CHECKSUM" in name or "TRAILER" in name for name in request):
                    return refuse(start_response, "400 Bad Request", "XAmzContentSHA256Mismatch")
                request["HTTP_HOST"] = "127.0.0.1"
                for name in ("PATH_INFO", "RAW_URI", "REQUEST_URI"):
                    request[name] = f"/{bucket}{request[name]}"
            query = dict(urllib.parse.parse_qsl(request["QUERY_STRING"], keep_blank_values=True))
            if (folder / "old listings").exists() and "prefix" in query and "uploads" not in query:
                return list_in_the_old_way(request, query, start_response)
            if "HTTP_IF_MATCH" in request and method != "GET":
                is_quoted = request["HTTP_IF_MATCH"].startswith('"')
                if (folder / "no etag matches").exists() or (is_quoted and (folder / "bare etags").exists()):
                    return refuse(start_response, "412 Precondition Failed", "PreconditionFailed")
                if not is_quoted:
                    request["HTTP_IF_MATCH"] = f'"{request["HTTP_IF_MATCH"]}"'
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
