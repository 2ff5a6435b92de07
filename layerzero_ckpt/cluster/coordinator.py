"""Steps that all ranks take together, so that one rank's failure is every rank's error and nobody hangs.

A coordinator has connections of its own, from each rank to rank 0, and no process group. So it works beside HCCL or
NCCL, from a background thread, and after the job's groups are destroyed. No rank is sent all the others' metadata.
"""

from __future__ import annotations

import functools
import pickle
import time
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]  # documented, but not in __all__

from layerzero_ckpt.cluster import failures, rendezvous
from layerzero_ckpt.cluster.failures import Failure, Interrupted
from layerzero_ckpt.cluster.link import Link
from layerzero_ckpt.cluster.mailbox import Kind, Mailbox, Position
from layerzero_ckpt.cluster.patience import Patience
from layerzero_ckpt.errors import UsageError
from optim_state import torch_private

Result = TypeVar("Result")  # of one rank's work
Answer = TypeVar("Answer")  # what rank 0 makes of all ranks' results

_POLL_SECONDS = 0.25
_BETWEEN_CALLS = "A step of the checkpointer"
_coordinators_made: Counter[str] = Counter()


class Membership(NamedTuple):
    """A rank's place among those that take steps together."""

    rank: int = 0
    size: int = 1
    store: rendezvous.Store | None = None  # the same on all ranks, and used by nothing else
    job_timeout: float | None = None  # in seconds


def membership_of(group: dist.ProcessGroup | None) -> Membership:
    """This process's place in a process group. All ranks of the group call this together."""
    if not dist.is_available() or not dist.is_initialized():
        return Membership()
    rank = dist.get_rank(group)
    if rank < 0:
        raise UsageError("This process is not in the given group.")
    if dist.get_world_size(group) == 1:
        return Membership()
    group = group or cast(dist.ProcessGroup, dist.group.WORLD)
    members = dist.get_process_group_ranks(group)
    # torchrun's count of restarts is no part of the name: a node that has been replaced counts from 0 again.
    name = f"layerzero_ckpt/{zlib.crc32(repr(members).encode())}"
    _coordinators_made[name] += 1
    store = PrefixStore(f"{name}/{_coordinators_made[name]}", torch_private.default_store())
    return Membership(rank, len(members), store, torch_private.timeout_of(group))


class Coordinator:
    """The ranks of one process group. All of them make one, and call each of its steps together.

    If the work of a step raises on any rank, the step raises the same `CheckpointError` on all, or `InternalError`
    for a bug of ours.

    Args:
        group: The ranks. By default all, or this process alone without torch.distributed.
        timeout: The seconds for which a step waits for a rank that shows no progress.

    Attributes:
        rank: This process's, within the group.
        size: The number of ranks.
        store: A part of the job's store that only this coordinator's ranks use. None for a single process.
    """

    def __init__(self, group: dist.ProcessGroup | Membership | None = None, timeout: float | None = None) -> None:
        self.rank, self.size, store, job_timeout = group if isinstance(group, Membership) else membership_of(group)
        self._patience = Patience(timeout, job_timeout)
        self.store = store
        self._position = Position(call=0, step=0)
        self._activity = _BETWEEN_CALLS
        self._peers = range(1, self.size) if self.is_rank_0 else range(1)
        self._overdue: set[int] = set()
        self._has_sent_stop = False
        self._is_in_step = False
        self._last_poll = 0.0
        self._mailbox: Mailbox | None = None
        if store is not None:
            self._mailbox = Mailbox(self._connect(store))
            weakref.finalize(self, self._mailbox.link.close).atexit = False
            self.barrier()  # if rank 0 ended before all had connected, the others would go on looking for it

    @property
    def is_rank_0(self) -> bool:
        """Whether this is rank 0, which combines the ranks' results and speaks for all."""
        return self.rank == 0

    @property
    def timeout(self) -> float:
        """The seconds for which a step waits for a rank that shows no progress."""
        return self._patience.timeout

    def close(self) -> None:
        """Drop the connections."""
        if self._mailbox:
            self._mailbox.link.close()
        self._mailbox = None

    @contextmanager
    def call(self, activity: str) -> Iterator[None]:
        """Enclose the steps of one save or load. If a rank breaks off, the others fail, and all meet in the next call.

        Another thread may end the call than the one that began it.

        Args:
            activity: What it is, such as "A save". It must be the same on all ranks.

        Raises:
            UsageError: Another call is under way.
        """
        if self._activity != _BETWEEN_CALLS or self._is_in_step:
            raise self._already_busy()
        try:
            self._activity = activity
            self._position = Position(self._position.call + 1, step=0)
            yield
        finally:
            self._position = Position(self._position.call + 1, step=0)
            self._activity = _BETWEEN_CALLS
            if self._mailbox:
                self._mailbox.send(self._position, Kind.ALIVE, b"", self._peers)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Enclose this rank's own work before a collective. If it fails, that collective raises its error on all."""
        try:
            yield
        except Exception as error:
            self.run_on_all(functools.partial(_raise, error))

    def run_on_all(self, work: Callable[[], Result]) -> Result:
        """Every rank works and keeps its result."""
        results: list[Result] = []
        self.all_reduce(lambda: results.append(work()), lambda _: None)
        return results[0]

    def run_on_rank_0(self, work: Callable[[], Answer]) -> Answer:
        """Rank 0 works, and every rank gets its result."""
        return self.all_reduce(lambda: None, lambda _: work())

    def barrier(self) -> None:
        """Wait for every rank."""
        self.run_on_all(lambda: None)

    def gather(self, value: Result) -> list[Result]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        nothing: list[Result] = []
        return self.reduce_scatter(lambda: value, lambda values: [values] + [nothing] * (self.size - 1))

    def all_true(self, flag: bool) -> bool:
        """Whether the flag is true on every rank."""
        return self.all_reduce(lambda: flag, all)

    def all_reduce(self, work: Callable[[], Result], combine: Callable[[list[Result]], Answer]) -> Answer:
        """Every rank works; rank 0 combines the results into one answer for all."""
        return self.reduce_scatter(work, lambda results: [combine(results)] * self.size)

    def reduce_scatter(self, work: Callable[[], Result], combine: Callable[[list[Result]], Sequence[Answer]]) -> Answer:
        """Every rank works; rank 0 combines the results into an answer for each."""
        if self._is_in_step:
            raise self._already_busy()
        try:
            self._is_in_step = True
            return self._take_step(work, combine)
        finally:
            self._is_in_step = False

    def check(self) -> None:
        """Call this during long work. It tells the others of the progress, and raises soon after one has failed."""
        if self._mailbox is None or time.monotonic() - self._last_poll <= _POLL_SECONDS:
            return
        self._last_poll = time.monotonic()
        self._keep_watch(self._mailbox)
        if self._overdue or self._mailbox.is_doomed(self._position):
            raise Interrupted("another rank has reported a failure")

    def _take_step(self, work: Callable[[], Result], combine: Callable[[list[Result]], Sequence[Answer]]) -> Answer:
        self._begin_step()
        causes: list[Exception] = []  # what this rank itself has met in the step
        result: Result | Failure
        try:
            result = work()
        except Exception as error:
            causes.append(error)
            result = failures.failure_of(error)
        answer = self._answer_all(result, combine, causes) if self.is_rank_0 else self._ask_root(result)
        if isinstance(answer, Failure):
            raise answer.error from (causes[0] if causes else None)
        return cast(Answer, answer)

    def _already_busy(self) -> UsageError:
        return UsageError(
            f"{self._activity} is under way, and this call has interrupted it or comes from another thread.",
            remedy="Let a signal handler only set a flag, and save at the end of the training step.",
        )

    def _begin_step(self) -> None:
        if self.size > 1 and self._mailbox is None:
            raise UsageError("The connections to the other ranks are closed.")
        self._position = self._position._replace(step=self._position.step + 1)
        self._last_poll = time.monotonic()
        self._has_sent_stop = False
        self._overdue = set()
        self._patience.restart()
        if self._mailbox:
            self._mailbox.discard_before(self._position)

    def _ask_root(self, result: object) -> object:
        self._send(result, [0])
        return self._receive_from(0)

    def _answer_all(
        self, own_result: object, combine: Callable[[list[Any]], Sequence[object]], causes: list[Exception]
    ) -> object:
        if isinstance(own_result, Failure):
            self._send_stop()
        results = [own_result, *map(self._receive_from, self._peers)]
        failed = {rank: result for rank, result in enumerate(results) if isinstance(result, Failure)}
        answers: Sequence[object]
        if failed:
            answers = [Failure(failures.merge(failed, name_ranks=self.size > 1))] * self.size
        else:
            try:
                answers = combine(results)
            except Exception as error:
                causes.append(error)
                answers = [Failure(failures.merge({0: failures.failure_of(error)}, name_ranks=False))] * self.size
        ranks_by_answer = defaultdict(list)  # by id(), since many ranks may get the same large answer
        for rank in self._peers:
            ranks_by_answer[id(answers[rank])].append(rank)
        for ranks in ranks_by_answer.values():
            self._send(answers[ranks[0]], ranks)
        self._flush()
        return answers[0]

    def _send(self, value: object, ranks: Sequence[int]) -> None:
        assert self._mailbox is not None
        kind = Kind.FAILURE if isinstance(value, Failure) else Kind.VALUE
        self._mailbox.send(self._position, kind, pickle.dumps((self._activity, value)), ranks)

    def _send_stop(self) -> None:
        if self._mailbox and not self._has_sent_stop:
            self._mailbox.send(self._position, Kind.STOP, b"", self._peers)
        self._has_sent_stop = True

    def _flush(self) -> None:
        """The process may end right after a step. A rank that does not read its answer is named in the next."""
        deadline = time.monotonic() + self._patience.interval
        while self._mailbox and self._mailbox.link.is_sending and time.monotonic() < deadline:
            self._mailbox.link.wait(_POLL_SECONDS)

    def _receive_from(self, rank: int) -> object:
        """What a rank sends in this step, or a `Failure` that says why nothing comes."""
        mailbox = self._mailbox
        assert mailbox is not None
        while True:
            self._keep_watch(mailbox)
            body = mailbox.bodies(self._position).get(rank)
            if body is not None:
                activity, value = pickle.loads(body)  # from a rank of this job, never from a file
                is_same_call = activity == self._activity or isinstance(value, Failure)
                return value if is_same_call else failures.other_call(rank, activity, self._activity)
            if rank in mailbox.lost:
                return failures.lost_contact(rank)
            if mailbox.has_left(rank, self._position):
                return failures.broke_off(rank)
            if rank in self._overdue:
                return failures.timed_out(rank, self._patience.timeout)
            mailbox.link.wait(self._patience.interval)

    def _keep_watch(self, mailbox: Mailbox) -> None:
        mailbox.collect()
        if self._patience.is_due():
            mailbox.send(self._position, Kind.ALIVE, b"", self._peers)
            self._overdue |= self._patience.overdue(self._awaited(mailbox), mailbox.heard_at, self._activity)
        if self.is_rank_0 and (self._overdue or mailbox.is_doomed(self._position)):
            self._send_stop()

    def _awaited(self, mailbox: Mailbox) -> list[int]:
        done = mailbox.bodies(self._position).keys() | mailbox.lost
        return [rank for rank in self._peers if rank not in done and not mailbox.has_left(rank, self._position)]

    def _connect(self, store: rendezvous.Store) -> Link:
        if self.is_rank_0:
            return Link(rendezvous.host(store, self.size), self.size)
        return Link(rendezvous.join(store, self.rank, self._await_host), self.size)

    def _await_host(self) -> None:
        if self._patience.is_due() and self._patience.overdue([0], {}, "The set-up of the checkpointer"):
            raise failures.timed_out(0, self._patience.timeout).error


def _raise(error: Exception) -> None:
    raise error
