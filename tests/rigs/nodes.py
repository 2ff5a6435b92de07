"""Forked ranks that play nodes: each has a folder of its own for a disk, and is never told another's."""

import logging
import shutil
import socket
from typing import Any, NamedTuple

from layerzero_ckpt import Checkpointer, CheckpointError
from tests.rigs.plain import job, train, whole
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import rank


class Outcome(NamedTuple):
    start: Any  # the iteration that the job resumed from; None for a new run, or the message of an error
    state: Any  # the whole model and optimizer at the end
    log: str


class Cluster:
    """`nodes` names each rank's node, such as "aabb". With `shared`, the nodes' disks are the local tier."""

    def __init__(self, folder, *, shared=True, kind="fsdp2", **options):
        self.folder, self.shared, self.kind, self.options = folder, shared, kind, options
        self.root = folder / "root"

    def disk(self, node):
        return self.folder / f"node_{node}"

    def wipe(self, node):
        shutil.rmtree(self.disk(node))

    def files(self, node, pattern="model_*.pt"):
        return sorted(self.disk(node).glob(f"**/iter_*/{pattern}"))

    def checkpointer(self, nodes):
        disk = self.disk(nodes[rank()])
        return (
            Checkpointer(self.root, local=disk, **self.options) if self.shared else Checkpointer(disk, **self.options)
        )

    def run(self, nodes, saves=(), *, iteration=None, method="save", before_saves=None):
        """Resume, and then train up to each of `saves`: an iteration, or a string such as "3L" for the local tier."""

        def each_rank():
            lines = Lines()
            socket.gethostname = lambda: nodes[rank()]  # so that a shared root is seen from several hosts
            model, optimizer = job(self.kind, seed=len(saves))
            with self.checkpointer(nodes) as checkpointer:
                try:
                    restored = checkpointer.load(model, optimizer, iteration=iteration)
                except CheckpointError as error:
                    return Outcome(f"{type(error).__name__}: {error}", None, lines.text)
                step = restored.iteration if restored else 0
                if before_saves:
                    before_saves()
                for save in map(str, saves):
                    target = int(save.rstrip("L"))
                    train(model, optimizer, target - step, step)
                    step = target
                    tier = "local" if save.endswith("L") else "durable"
                    getattr(checkpointer, method)(step, model, optimizer, tier=tier)
            return Outcome(restored and restored.iteration, whole(model, optimizer), lines.text)

        outcomes = run_ranks(len(nodes), each_rank, timeout=60)
        assert len({outcome.start for outcome in outcomes}) == 1, outcomes
        return outcomes[0]


class Lines(logging.Handler):
    """Collects our log lines in a forked rank."""

    def __init__(self):
        super().__init__()
        self.text = ""
        logging.getLogger("layerzero_ckpt").addHandler(self)
        logging.getLogger("layerzero_ckpt").setLevel(logging.INFO)

    def emit(self, record):
        self.text += record.getMessage() + "\n"
