"""Real Megatron for tests. The CPU stand-in patches torch globally, so it all happens in a server process.

Tests take the `megatron` fixture:

    run = megatron.pretrain(f"--fsdp 1 --save {folder} --save-interval 3", world=2)
    run.losses[4], run.state(3)["exp_avg"]["decoder.final_layernorm.weight"], run.log
    logits = megatron.logits(f"{sample_flags('a_dp2')} --load {folder}", input_ids)    # stock Megatron
    results, log = megatron.call(2, module_level_function, argument)

The default flags and the options `--fsdp 1|2` and `--ema` are those of examples/megatron_cpu/tiny_gpt.py.
"""

import contextlib
import functools
import io
import json
import os
import pickle
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from multiprocessing import Pipe
from pathlib import Path

import pytest
import torch

from tests.rigs import job, oracle, server
from tests.rigs.ranks import RanksFailed

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/megatron_cpu"
SAMPLES = ROOT / "tests/data/mindspeed"
BOOT_WHEEL = "tests.rigs.server:boot_wheel"


@dataclass
class Run:
    ranks: list[job.Record]
    log: str

    @property
    def steps(self):
        """The steps that really ran, counted from 1."""
        return sorted({step for rank in self.ranks for step in rank.losses})

    @property
    def losses(self):
        """Step -> the mean over micro-batches and ranks."""
        return {s: statistics.fmean(x for rank in self.ranks for x in rank.losses.get(s, [])) for s in self.steps}

    def state(self, step):
        """Part -> name -> whole tensor after that step; for the step that the job started from, after set-up."""
        return oracle.merge([rank.snapshots[step] for rank in self.ranks])

    @property
    def start(self):
        """The iteration that the job started from."""
        (iteration,) = {min(rank.snapshots) for rank in self.ranks}
        return iteration


class Server:
    """Started at the first launch. `boot` lists modules to import and module:function to call, in order."""

    device = "cpu"
    has_driver = False  # an import may start it, and no fork could use it after that

    def __init__(self, version, boot=(BOOT_WHEEL,), path=(), argv=()):
        self.version = tuple(int(number) for number in version.split(".")[:2])
        self._boot, self._path, self._argv = (*boot, *["tiny_gpt"] * (not self.has_driver)), path, argv
        self._environment = {}  # None removes a variable
        self._process = None

    def pretrain(self, flags="", world=2, *, patches=True, hook=None, timeout=120):
        """Run pretrain(). `hook`, a picklable callable, gets each rank's `job.Job` before it starts."""
        return Run(*self.call(world, job.pretrain, shlex.split(flags), patches, hook, timeout=timeout))

    def logits(self, flags, input_ids, world=1, *, patches=False):
        """What the model answers after set-up and loading, over the padded vocabulary."""
        hook = functools.partial(job.only_logits, input_ids=input_ids)
        return self.pretrain(flags, world, patches=patches, hook=hook).ranks[-1].notes["logits"]

    def call(self, world, function, *args, timeout=120):
        """Call an importable function on every rank; return the results and all ranks' output, or raise RanksFailed."""
        call = pickle.dumps(functools.partial(function, *args))
        launch = functools.partial(server.launch, world, call, timeout, self.device, learn_imports=not self.has_driver)
        return self._ask(launch, timeout)

    def _ask(self, request, timeout):
        """Have the server call `request`, which answers as `server.launch` does."""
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
                raise RuntimeError(f"the Megatron server stopped answering:\n{output[-4000:]}") from None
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
        command = [sys.executable, "-m", "tests.rigs.server", str(theirs.fileno()), ",".join(self._boot), *self._argv]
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


def wheel_server(version=None, boot=(BOOT_WHEEL,), make=Server):
    """A server for that megatron-core wheel; by default the one that MEGATRON_VERSION names, or the installed one."""
    version = version or os.environ.get("MEGATRON_VERSION")
    try:
        installed = metadata.version("megatron-core")
    except metadata.PackageNotFoundError:
        pytest.skip("needs the megatron-core wheel")
    if version in (None, installed):
        return make(installed, boot)
    folder = ROOT / ".cache/megatron" / version
    if not folder.is_dir():
        pytest.fail(f"megatron-core {version} is not in {folder}: scripts/test and scripts/versions install it")
    return make(version, boot, path=[folder])


def sample_flags(name):
    """The flags that give the model of a MindSpeed sample, in fp32 and without any parallelism."""
    case = json.loads((SAMPLES / name / "case.json").read_text())
    model = case["model"]
    valued = ["num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "normalization"]
    valued += ["position_embedding_type", *(["num_experts"] if model["num_experts"] else [])]
    flags = [f"--{key.replace('_', '-')} {model[key]}" for key in valued]
    switches = ("swiglu", "add_qkv_bias", "untie_embeddings_and_output_weights", "group_query_attention")
    flags += [f"--{key.replace('_', '-')}" for key in switches if model[key]]
    flags += [f"--num-query-groups {model['num_query_groups']}"] * model["group_query_attention"]
    flags += ["--disable-bias-linear"] * (not model["add_bias_linear"])
    flags += ["--moe-router-topk 2 --moe-token-dispatcher-type alltoall"] * bool(model["num_experts"])
    return " ".join([*flags, f"--vocab-size {case['vocab_size'] - 1}"])
