"""The processes that work on the root. Each tells the director what happens through `report`."""

import contextlib
import datetime
import enum
import io
import itertools
import os
import random
import signal
import time

import torch.distributed as dist

from layerzero_ckpt import Checkpointer, CheckpointError, KeepEvery, KeepLast
from layerzero_ckpt.errors import Pruned, RootInUse, RootVanished, StorageError, Superseded, Unsupported
from tests.rigs.plain import cli

from .model import KEEP_EVERY, KEEP_LAST, RANKS, SAVES_PER_JOB, Save, content, read_whole, require_content

_NO_SPACE = ("disk is full", "File too large", "QuotaExceeded")
# On S3, an older job's last upload can land first where the newer job is about to put its own.
_PLACE_TAKEN = "taken its place"
_LEAD = 1000  # iterations


class Start(enum.Enum):
    """How a job begins."""

    RESUMES = enum.auto()
    OVERTAKES = enum.auto()  # it resumes, and its first save is beyond all that a job which is still alive has made
    STALLS = enum.auto()  # it resumes, and stops itself until the director wakes it
    STARTS_OVER = enum.auto()  # it loads nothing


class Rank:
    """One rank of a job, which resumes and then saves until something ends it."""

    def __init__(self, root, local, job, rank, start, seed, report):
        self._root = root
        self._local = local
        self._start = start
        self._job = job
        self._rank = rank
        self._rng = random.Random(f"{seed} {job}")  # the same on both ranks
        self._report = report
        self._iteration = 0

    def run(self, meeting_file):
        store = dist.FileStore(meeting_file, RANKS)
        patience = datetime.timedelta(minutes=10)
        dist.init_process_group("gloo", store=store, rank=self._rank, world_size=RANKS, timeout=patience)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, self._save_and_exit)
        try:
            try:
                keep = [KeepLast(KEEP_LAST), KeepEvery(KEEP_EVERY)]
                self._saver = Checkpointer(self._root, keep=keep, local=self._local)
                if self._start is Start.STARTS_OVER:
                    self._report("resumed", self._job, 0)
                else:
                    self._resume()
                self._train()
            except KeyboardInterrupt:
                self._save_and_exit()
        except Superseded:
            self._exit("superseded")
        except RootInUse:
            self._exit("root in use")
        except CheckpointError as error:
            self._exit(f"raised: {error}")

    def _resume(self):
        model = content(Save(0, 0, True), self._rank)
        while True:
            try:
                restored = self._saver.load(model)
                break
            except Pruned:  # by the older job, which is still saving
                self._report("count", "loads told of pruning")
        save = Save(*restored.state["save"]) if restored else Save(0, 0, True)
        require_content(save, self._rank, model.state_dict().get)
        self._iteration = save.iteration // 2 * 2
        self._report("resumed", self._job, save.serial)
        if self._start is Start.OVERTAKES:
            self._iteration += _LEAD
        if self._start is Start.STALLS:
            os.kill(os.getpid(), signal.SIGSTOP)

    def _train(self):
        diverged_until = 0
        for count in itertools.count(1):
            if count > 1 and self._rng.random() < 0.03:
                diverged_until = count + 2 * KEEP_LAST
            is_finite = count > diverged_until
            if self._rng.random() < 0.7 or not is_finite:  # otherwise the same iteration is saved again
                self._iteration += 2
            is_local = self._rng.random() < 0.5 and self._local is not None and self._job + count > 2
            save = Save(self._job * SAVES_PER_JOB + count, self._iteration, is_finite, is_local)
            try:
                self._save(save, in_background=self._rng.random() < 0.5)
            except (StorageError, Unsupported) as error:
                if not isinstance(error, RootVanished) and not any(
                    text in str(error) for text in (*_NO_SPACE, _PLACE_TAKEN, "the only finite one")
                ):
                    raise
                self._report("refused", self._job)
                time.sleep(0.02)

    def _save(self, save, *, in_background):
        self._report("begun", *save)
        model = content(save, self._rank)
        options = {"state": {"save": tuple(save)}, "tier": "local" if save.is_local else "durable"}
        if in_background:
            self._saver.save_async(save.iteration, model, **options).result()
        else:
            self._saver.save(save.iteration, model, **options)
        self._report("acknowledged", *save)

    def _save_and_exit(self, *_):
        """Its iteration is odd, and the loop's are even, so that the two are never taken for one save."""
        last = Save((self._job + 1) * SAVES_PER_JOB - 1, self._iteration + 1, True)
        try:
            self._save(last, in_background=False)
        except CheckpointError as error:
            self._exit(f"raised: {error}")
        self._exit("saved")

    def _exit(self, ending):
        self._report("ended", self._job, self._rank, ending[:1000])
        os._exit(0)


def neighbour(root, local):
    """Another run on one of the nodes, which resumes from its own last local save and makes the next."""
    model = content(Save(0, 0, True), 0)
    with Checkpointer(root, local=local, replicas=0) as saver:
        restored = saver.load(model)
        last = restored.iteration if restored else 0
        require_content(Save(last, last, True), 0, model.state_dict().get)
        saver.save(last + 1, content(Save(last + 1, last + 1, True), 0), tier="local")


def reader(root, rng, report):
    """Each read must finish with the right values, or say that its checkpoint was pruned."""
    commands = (("list", root), ("verify", root), ("inspect", root), ("diff", root, root, "rank0.1"))
    while True:
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # it warns of each save in progress
                read_whole(root)
            report("count", "reads finished")
        except Pruned:
            report("count", "reads told of pruning")
        _run_command(rng.choice(commands), report)
        time.sleep(rng.uniform(0, 0.2))


def pruner(root, rng, report):
    while True:
        _run_command(("prune", root, "--keep-last", KEEP_LAST, "--keep-every", KEEP_EVERY), report)
        time.sleep(rng.uniform(0, 0.3))


def _run_command(command, report):
    status, output, errors = cli(*command)
    was_pruned = "Pruned: " in errors
    saw_two_saves = command[0] == "diff" and "tensors differ" in output
    has_diverged = command[0] == "list" and "so a job must name the one to take" in errors
    assert status == 0 or was_pruned or saw_two_saves or has_diverged, f"{command}: {output}{errors}"
    assert "is damaged, so" not in errors, errors
    report("count", "commands told of pruning" if was_pruned else "commands finished")
