"""A process that imports a program once and forks ranks for each launch: the other end of `server.Server`."""

import contextlib
import faulthandler
import gc
import importlib
import io
import os
import pickle
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from tests.rigs.ranks import RanksFailed, run_ranks

_PATCHING = ("layerzero_ckpt.megatron", "layerzero_ckpt.trainers")
_HARMLESS = ("torch.", "transformers", "megatron.core.", "layerzero_ckpt.")


def launch(world, call, timeout, device, *, learn_imports=True):
    with tempfile.TemporaryDirectory(prefix="launch-") as folder:
        log = Path(folder, "log")
        log.touch()

        def rank():
            os.chdir(folder)
            output = os.open(log, os.O_WRONLY | os.O_APPEND)
            os.dup2(output, 1)
            os.dup2(output, 2)
            faulthandler.enable()
            result = io.BytesIO()  # a plain pickle of a tensor would name a function that Megatron puts into torch
            torch.save(pickle.loads(call)(), result, pickle_protocol=4)
            Path(folder, f"modules{os.environ['RANK']}").write_text(" ".join(sys.modules))
            return result.getvalue()

        try:
            results = run_ranks(world, rank, timeout, device)
        except RanksFailed as failure:
            return RanksFailed(failure.errors, log.read_text(errors="replace"), world)
        if learn_imports:
            preload(Path(folder, "modules0").read_text().split())
        return results, log.read_text(errors="replace")


def preload(modules):
    """Import here what a rank imported late, so that the next ranks start with it."""
    for name in modules:
        if name not in sys.modules and name.startswith(_HARMLESS) and not name.startswith(_PATCHING):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    gc.freeze()  # or each rank's first collection copies the whole heap


def main(descriptor, steps):
    """Each step is a module to import, or module:function to call."""
    client = Connection(descriptor)
    for step in steps:
        name, _, function = step.partition(":")
        module = importlib.import_module(name)
        if function:
            getattr(module, function)()
    gc.freeze()
    while True:
        try:
            request = pickle.loads(client.recv_bytes())
        except EOFError:
            return
        client.send_bytes(pickle.dumps(request()))


if __name__ == "__main__":
    steps = sys.argv[2].split(",")
    descriptor = int(sys.argv[1])
    del sys.argv[1:3]  # the rest is for MindSpeed, which reads its flags during its import
    main(descriptor, steps)
