"""Starts the actors, brings the faults, and has the root audited after each."""

import contextlib
import json
import logging
import multiprocessing
import os
import random
import select
import signal
import tempfile
import time
import traceback
from collections import Counter, defaultdict

import psutil
import torch

from layerzero_ckpt.errors import Pruned

from . import actors
from .model import RANKS, Model, Save

_PATIENCE = 180  # seconds, for anything that must happen
_fork = multiprocessing.get_context("fork")


def run(store, faults, seed):
    """Bring this many faults, each kind once before any comes again. Returns the counts of what happened."""
    with tempfile.TemporaryDirectory() as scratch:
        director = _Director(store, seed, scratch)
        try:
            return director.run(faults)
        finally:
            director.end_all()


class _Director:
    def __init__(self, store, seed, scratch):
        self._store = store
        self._seed = seed
        self._scratch = scratch
        self._rng = random.Random(seed)
        self._model = Model()
        self._counts = Counter()
        self._from_actors, self._to_director = os.pipe()
        self._unread = b""
        self._processes = []
        self._ranks = {}  # by job
        self._endings = defaultdict(dict)  # by job, then rank
        self._acknowledgements = Counter()  # by job
        self._refusals = Counter()
        self._job = 0  # the newest
        self._bystanders = {}

    def run(self, faults):
        kinds = [
            self.kill_a_rank,
            self.kill_a_starting_job,
            self.freeze_a_rank,
            self.requeue_a_frozen_job,
            self.start_a_second_job,
            self.send_sigterm,
            self.send_ctrl_c,
            self.fill_the_disk,
            self.freeze_a_bystander,
            self.kill_the_pruner,
        ]
        brought = Counter()
        self._start_job()
        self._await_save()
        self._bystanders = {actor: self._start_bystander(actor) for actor in (actors.reader, actors.pruner)}
        for number in range(faults):
            if number % len(kinds) == 0:
                self._rng.shuffle(kinds)
            fault = kinds[number % len(kinds)]
            self._pause(0.15)
            fault()
            brought[fault.__name__.replace("_", " ")] += 1
            self._audit(milestones=2)
            if not self._is_running(self._job):
                self._start_job()
            self._await_save()
        self._audit(milestones=None)
        totals = {"jobs": self._job, "acknowledged saves": len(self._model.acknowledged), **self._counts}
        return {"faults": faults, "by kind": dict(sorted(brought.items())), **totals}

    def kill_a_rank(self):
        victim = self._rng.randrange(RANKS)
        self._ranks[self._job][victim].kill()
        for ending in self._await_end(self._job).values():
            assert f"lost contact with rank {victim}" in ending, ending

    def kill_a_starting_job(self):
        """It dies about when it takes the root, and the older one about when it finds out."""
        older = self._job
        self._start_job()
        self._await(lambda: self._job in self._model.resumed_from, "a resume")
        self._pause(0.03)
        for job in (self._job, older):
            self._signal(self._ranks[job], signal.SIGKILL)
            self._await_end(job)

    def freeze_a_rank(self):
        with self._frozen([self._rng.choice(self._ranks[self._job])]):
            self._pause(0.3)

    def requeue_a_frozen_job(self):
        older = self._job
        with self._frozen(self._rng.sample(self._ranks[older], self._rng.randint(1, RANKS))):
            self._start_job()
            self._await_save()
            self._pause(0.2)
        self._await_superseded(older)

    def start_a_second_job(self):
        self._start_job()
        self._await_superseded(self._job - 1)

    def send_sigterm(self):
        self._preempt(signal.SIGTERM)

    def send_ctrl_c(self):
        self._preempt(signal.SIGINT)

    def fill_the_disk(self):
        before = self._refusals[self._job]
        with self._store.full([process.pid for process in self._ranks[self._job]]):
            # Pruning may give back enough for the next save.
            saves = self._acknowledgements[self._job] + 10
            self._await(
                lambda: self._refusals[self._job] > before or self._acknowledgements[self._job] > saves, "a save"
            )
            self._audit(milestones=2)
        self._counts["full disks that refused a save"] += self._refusals[self._job] > before

    def freeze_a_bystander(self):
        with self._frozen([self._rng.choice(list(self._bystanders.values()))]):
            for _ in range(4):  # enough for what it was reading to be pruned
                self._await_save()

    def kill_the_pruner(self):
        self._bystanders[actors.pruner].kill()
        self._bystanders[actors.pruner] = self._start_bystander(actors.pruner)

    def end_all(self):
        for process in self._processes:
            process.kill()
            process.join()
        os.close(self._from_actors)
        os.close(self._to_director)

    def _preempt(self, number):
        self._signal(self._ranks[self._job], number)
        endings = self._await_end(self._job)
        outcomes = {ending.partition(":")[0] for ending in endings.values()}
        assert len(endings) == RANKS and outcomes in ({"saved"}, {"raised"}), endings
        self._counts[f"last saves that {outcomes.pop()}".replace("saved", "succeeded")] += 1

    def _await_superseded(self, job):
        endings = self._await_end(job)
        assert list(endings.values()) == ["superseded"] * RANKS, endings

    def _audit(self, milestones):
        """With all writers stopped, the root is as a loss of all their nodes would leave it."""

        def audit():
            with contextlib.suppress(Pruned):  # a request that S3 had already received may still take effect
                return self._model.audit(self._store.root, milestones=milestones)
            self._model.audit(self._store.root, milestones=milestones)

        with self._frozen([process for process in self._processes if process.is_alive()]):
            self._listen(0)
            auditor = self._start(audit)
            self._await(lambda: not auditor.is_alive(), "the audit")
            assert auditor.exitcode == 0

    def _start_job(self):
        self._job += 1
        meeting_file = f"{self._scratch}/job{self._job}"
        ranks = [actors.Rank(self._store.root, self._job, rank, self._seed, self._report) for rank in range(RANKS)]
        self._ranks[self._job] = [self._start(rank.run, meeting_file) for rank in ranks]

    def _start_bystander(self, actor):
        return self._start(actor, self._store.root, random.Random(self._rng.random()), self._report)

    def _start(self, function, *arguments):
        def main():
            try:
                os.environ["GLOO_SOCKET_IFNAME"] = "lo"
                torch.set_num_threads(1)
                logging.getLogger("layerzero_ckpt").handlers = [logging.NullHandler()]
                self._store.enter()
                function(*arguments)
            except BaseException:
                self._report("failed", traceback.format_exc()[-3000:])
                os._exit(1)
            os._exit(0)

        self._processes = [process for process in self._processes if process.is_alive()]
        self._processes.append(_fork.Process(target=main))
        self._processes[-1].start()
        return self._processes[-1]

    def _report(self, *event):
        os.write(self._to_director, json.dumps(event).encode() + b"\n")  # a write this short is never split

    def _listen(self, seconds):
        while select.select([self._from_actors], [], [], seconds)[0]:
            seconds = 0
            *lines, self._unread = (self._unread + os.read(self._from_actors, 1 << 16)).split(b"\n")
            for line in lines:
                self._take_note(*json.loads(line))

    def _take_note(self, kind, *details):
        if kind == "begun":
            self._model.begun.add(Save(*details))
        elif kind == "acknowledged" and Save(*details) not in self._model.acknowledged:
            self._model.acknowledged.add(Save(*details))
            self._acknowledgements[Save(*details).job] += 1
        elif kind == "resumed":
            self._model.resumed_from[details[0]] = details[1]
        elif kind == "refused":
            self._refusals[details[0]] += 1
        elif kind == "ended":
            self._endings[details[0]][details[1]] = details[2]
        elif kind == "count":
            self._counts[details[0]] += 1
        elif kind == "failed":
            raise AssertionError(details[0])

    def _await(self, condition, what):
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"waited in vain for {what}: {self._endings[self._job]}"
            self._listen(0.005)
        self._listen(0)

    def _await_save(self):
        """The newest job must always get on."""
        before = self._acknowledgements[self._job]
        self._await(lambda: self._acknowledgements[self._job] > before or self._endings[self._job], "a save")
        assert not self._endings[self._job], self._endings[self._job]

    def _await_end(self, job):
        self._await(lambda: not self._is_running(job), f"the end of job {job}")
        del self._ranks[job]
        return self._endings[job]

    def _is_running(self, job):
        return any(process.is_alive() for process in self._ranks.get(job, ()))

    def _pause(self, at_most):
        end = time.monotonic() + self._rng.uniform(0, at_most)
        self._await(lambda: time.monotonic() >= end, "the clock")

    @contextlib.contextmanager
    def _frozen(self, processes):
        def stand_still():
            alive = [psutil.Process(process.pid) for process in processes if process.is_alive()]
            return all(process.status() == psutil.STATUS_STOPPED for process in alive)

        self._signal(processes, signal.SIGSTOP)
        self._await(stand_still, "a stop")
        yield
        self._signal(processes, signal.SIGCONT)

    def _signal(self, processes, number):
        for pid in [process.pid for process in processes if process.is_alive()]:
            os.kill(pid, number)
