"""Calls functions on ranks that are forked from a server process.

The stand-ins and the programs patch torch for the whole process, and take long to import. A server keeps them out of
pytest's process, and imports them once.
"""

import contextlib
import functools
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from pathlib import Path

import torch

from tests.rigs import server_process
from tests.rigs.ranks import RanksFailed

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/megatron_cpu"


class Server:
    """Started at the first launch."""

    device = "cpu"
    has_driver = False  # an import may start it, and no fork could use it after that

    def __init__(self, boot, path=(), argv=(), environment=None):
        """`boot` lists modules to import and module:function to call. None in `environment` removes a variable."""
        self._boot, self._path, self._argv = boot, path, argv
        self._environment = environment or {}
        self._process = None

    def call(self, world, function, *args, timeout=120):
        """Call an importable function on every rank; return the results and all ranks' output, or raise RanksFailed."""
        call = pickle.dumps(functools.partial(function, *args))
        launch = functools.partial(
            server_process.launch, world, call, timeout, self.device, learn_imports=not self.has_driver
        )
        return self._ask(launch, timeout)

    def _ask(self, request, timeout):
        """Have the server call `request`, which answers as `server_process.launch` does."""
        if self._process is None:
            self._start()
        try:
            self._connection.send_bytes(pickle.dumps(request))
            if not self._connection.poll(timeout + 120):
                raise EOFError
            answer = pickle.loads(self._connection.recv_bytes())
        except BaseException as error:  # whatever interrupted us, the next answer would belong to this request
            output = Path(self._folder.name, "log").read_text(errors="replace")
            self.close()
            if isinstance(error, EOFError | ConnectionError):
                raise RuntimeError(f"the server stopped answering:\n{output[-4000:]}") from None
            raise
        if isinstance(answer, RanksFailed):
            raise answer
        results, log = answer
        return [torch.load(io.BytesIO(result), weights_only=False) for result in results], log

    def close(self):
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # its own session: the server and its ranks
            self._process.wait()
            self._connection.close()
            self._folder.cleanup()
            self._process = None

    def _start(self):
        self._folder = tempfile.TemporaryDirectory(prefix="server-")
        self._connection, theirs = Pipe()
        environment = {
            **os.environ,
            **self._environment,
            "PYTHONPATH": os.pathsep.join(map(str, (ROOT, EXAMPLE, *self._path))),
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": self._folder.name,
            "TORCH_EXTENSIONS_DIR": f"{self._folder.name}/extensions",  # MindSpeed may delete this folder
        }
        command = [
            sys.executable,
            "-m",
            "tests.rigs.server_process",
            str(theirs.fileno()),
            ",".join(self._boot),
            *self._argv,
        ]
        with theirs, Path(self._folder.name, "log").open("w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=self._folder.name,
                env={key: value for key, value in environment.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
