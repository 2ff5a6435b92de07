"""Starts the actors, brings the faults, and has the root audited after each."""

import contextlib
import json
import logging
import multiprocessing
import os
import random
import select
import shutil
import signal
import tempfile
import time
import traceback
from collections import Counter, defaultdict, deque

import psutil
import torch

from layerzero_ckpt.errors import Pruned

from . import actors
from .actors import Start
from .model import RANKS, Model, Save

_PATIENCE = 180  # seconds, for anything that must happen
_fork = multiprocessing.get_context("fork")


def run(store, faults, seed, *, tier=False):
    """Bring this many faults, each kind once before any comes again. Returns the counts of what happened."""
    with tempfile.TemporaryDirectory() as scratch:
        director = _Director(store, seed, scratch, tier)
        try:
            return director.run(faults)
        except AssertionError as error:
            raise AssertionError(
                "\n".join([str(director.counts), "The last events:", *director.last_events])
            ) from error
        finally:
            director.end_all()


class _Director:
    def __init__(self, store, seed, scratch, tier):
        self._store = store
        self._seed = seed
        self._scratch = scratch
        self._nodes = [f"{scratch}/node{rank}" if tier else None for rank in range(RANKS)]
        self._lost_node = None  # until the next save
        self._rng = random.Random(seed)
        self._model = Model()
        self.counts = Counter()
        self._from_actors, self._to_director = os.pipe()
        self._unread = b""
        self._processes = []
        self._ranks = {}  # by job
        self._endings = defaultdict(dict)  # by job, then rank
        self._acknowledgements = Counter()  # by job
        self._refusals = Counter()
        self._jobs_started = 0
        self._job = 0  # the one that must get on
        self._bystanders = {}
        self.last_events = deque(maxlen=100)  # a seed does not repeat the timing, so a failure must explain itself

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
            self.wake_a_stalled_job,
            self.start_the_run_over,
        ]
        if hasattr(self._store, "unmount"):
            kinds.append(self.unmount_the_root)
        if self._nodes[0]:
            kinds += [self.lose_a_node, self.share_a_node_with_another_run]
        brought = Counter()
        self._start_job()
        self._await_save()
        self._bystanders = {actor: self._start_bystander(actor) for actor in (actors.reader, actors.pruner)}
        for number in range(faults):
            if number % len(kinds) == 0:
                self._rng.shuffle(kinds)
            fault = kinds[number % len(kinds)]
            self._pause(0.15)
            self.last_events.append(fault.__name__)
            fault()
            brought[fault.__name__.replace("_", " ")] += 1
            self._audit(milestones=2)
            if not self._is_running(self._job):
                self._start_job()
            self._await_save()
            self._lost_node = None
        self._audit(milestones=None)
        totals = {"jobs": self._jobs_started, "acknowledged saves": len(self._model.acknowledged), **self.counts}
        return {"faults": faults, "by kind": dict(sorted(brought.items())), **totals}

    def kill_a_rank(self):
        victim = self._rng.randrange(RANKS)
        self._ranks[self._job][victim].kill()
        for ending in self._await_end(self._job).values():
            assert f"lost contact with rank {victim}" in ending, ending

    def kill_a_starting_job(self):
        """It dies about when it takes the root, and the older one about when it finds out."""
        older = self._job
        self._start_job(Start.OVERTAKES)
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
            self._start_job(Start.OVERTAKES)
            self._await_save()
            self._pause(0.2)
        self._await_superseded(older)

    def start_a_second_job(self):
        older = self._job
        self._start_job(Start.OVERTAKES)
        self._await_superseded(older)

    def wake_a_stalled_job(self):
        running = self._job
        self._start_job(Start.STALLS)
        stalled, self._job = self._job, running
        self._await(lambda: stalled in self._model.resumed_from and _stand_still(self._ranks[stalled]), "a stall")
        behind = next(save for save in self._model.begun if save.serial == self._model.resumed_from[stalled])
        self._await(lambda: max(self._model.acknowledged).iteration > behind.iteration + 2, "progress")
        self._signal(self._ranks[stalled], signal.SIGCONT)
        self._await_superseded(stalled)
        self._model.forget(stalled)

    def start_the_run_over(self):
        running = self._job
        self._await(lambda: max(self._model.acknowledged).iteration >= 2, "progress")
        self._start_job(Start.STARTS_OVER)
        second_run, self._job = self._job, running
        endings = self._await_end(second_run)
        assert list(endings.values()) == ["root in use"] * RANKS, endings
        self._model.forget(second_run)

    def unmount_the_root(self):
        ranks = self._ranks[self._job]
        with self._frozen(list(self._bystanders.values())):
            with self._frozen(ranks):
                self._store.unmount()
            before = self._refusals[self._job]
            self._await(lambda: self._refusals[self._job] > before + RANKS or self._endings[self._job], "a refusal")
            with self._frozen(ranks):
                self._store.mount()
        self._await_save()

    def lose_a_node(self):
        self._signal(self._ranks[self._job], signal.SIGKILL)
        self._await_end(self._job)
        self._lost_node = self._rng.choice(self._nodes)
        shutil.rmtree(self._lost_node)

    def share_a_node_with_another_run(self):
        root = tempfile.mkdtemp(dir=self._scratch)
        node = self._rng.choice(self._nodes)
        for _ in range(2):
            self._run_to_end("the other run", actors.neighbour, root, node)
            self._await_save()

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
        self.counts["full disks that refused a save"] += self._refusals[self._job] > before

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
        self.counts[f"last saves that {outcomes.pop()}".replace("saved", "succeeded")] += 1

    def _await_superseded(self, job):
        endings = self._await_end(job)
        assert list(endings.values()) == ["superseded"] * RANKS, endings

    def _audit(self, milestones):
        """With all writers stopped, the root is as a kill would leave it. One node must be enough."""
        local = self._rng.choice([node for node in self._nodes if node != self._lost_node] or [None])

        def audit():
            with contextlib.suppress(Pruned):  # a request that S3 had already received may still take effect
                return self._model.audit(self._store.root, milestones=milestones, local=local)
            self._model.audit(self._store.root, milestones=milestones, local=local)

        with self._frozen([process for process in self._processes if process.is_alive()]):
            self._listen(0)
            self._run_to_end("the audit", audit)

    def _run_to_end(self, what, function, *arguments):
        process = self._start(function, *arguments)
        self._await(lambda: not process.is_alive(), what)
        assert process.exitcode == 0

    def _start_job(self, start=Start.RESUMES):
        self._jobs_started += 1
        self._job = self._jobs_started
        meeting_file = f"{self._scratch}/job{self._job}"
        ranks = []
        for rank, local in enumerate(self._nodes):
            ranks.append(actors.Rank(self._store.root, local, self._job, rank, start, self._seed, self._report))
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
        event = f"{kind} {details}"
        if kind not in ("count", "failed") and event not in self.last_events:  # each rank reports it
            self.last_events.append(event)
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
            self.counts[details[0]] += 1
        elif kind == "failed":
            raise AssertionError(details[0])

    def _await(self, condition, what):
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"waited in vain for {what}: {self._endings[self._jobs_started]}"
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
        self._signal(processes, signal.SIGSTOP)
        self._await(lambda: _stand_still(processes), "a stop")
        yield
        self._signal(processes, signal.SIGCONT)

    def _signal(self, processes, number):
        for pid in [process.pid for process in processes if process.is_alive()]:
            os.kill(pid, number)


def _stand_still(processes):
    alive = [psutil.Process(process.pid) for process in processes if process.is_alive()]
    return all(process.status() == psutil.STATUS_STOPPED for process in alive)
