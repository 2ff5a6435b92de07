"""Run collectives, so that one rank's failure is every rank's error and nobody hangs.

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
from layerzero_ckpt.cluster.mailbox import Kind, Mailbox, Position, Watchdog
from layerzero_ckpt.cluster.transport import Transport
from layerzero_ckpt.errors import UsageError
from optim_state import torch_private

Result = TypeVar("Result")  # of one rank's work
Answer = TypeVar("Answer")  # what rank 0 makes of all ranks' results

_POLL_SECONDS = 0.25
_BETWEEN_CALLS = "A collective of the checkpointer"
_coordinators_made: Counter[str] = Counter()


class Membership(NamedTuple):
    """Give a rank's place among those that run collectives together."""

    rank: int = 0
    size: int = 1
    store: rendezvous.Store | None = None  # the same on all ranks, and used by nothing else
    job_timeout: float | None = None  # in seconds


def membership_of(group: dist.ProcessGroup | None) -> Membership:
    """Return this process's place in a process group. All ranks of the group call this together."""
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
    """Run collectives on the ranks of one process group. All of them make one, and call each collective together.

    If the work of a collective raises on any rank, the collective raises the same `CheckpointError` on all, or
    `InternalError` for a bug of ours.

    Args:
        group: The ranks. By default all, or this process alone without torch.distributed.
        timeout: The seconds for which a collective waits for a rank that shows no progress.

    Attributes:
        rank: This process's, within the group.
        size: The number of ranks.
    """

    def __init__(self, group: dist.ProcessGroup | Membership | None = None, timeout: float | None = None) -> None:
        self.rank, self.size, store, job_timeout = group if isinstance(group, Membership) else membership_of(group)
        self._watchdog = Watchdog(timeout, job_timeout)
        self._job_timeout = job_timeout
        self._position = Position(call=0, collective=0)
        self._activity = _BETWEEN_CALLS
        self._peers = range(1, self.size) if self.is_rank_0 else range(1)
        self._overdue: set[int] = set()
        self._has_sent_stop = False
        self._is_in_collective = False
        self._last_poll = 0.0
        self._mailbox: Mailbox | None = None
        if store is not None:
            transport = Transport(store, self.rank, self.size, self._await_host)
            self._mailbox = Mailbox(transport, lane=0)
            weakref.finalize(self, transport.close).atexit = False
            self.barrier()  # if rank 0 ended before all had connected, the others would go on looking for it

    @property
    def is_rank_0(self) -> bool:
        """Tell whether this is rank 0, which combines the ranks' results and speaks for all."""
        return self.rank == 0

    @property
    def timeout(self) -> float:
        """Return the seconds for which a collective waits for a rank that shows no progress."""
        return self._watchdog.timeout

    @property
    def transport(self) -> Transport:
        """Return the connections to the other ranks. A single process has none."""
        if self._mailbox is None:
            raise UsageError("The connections to the other ranks are closed.")
        return self._mailbox.transport

    @property
    def collective_id(self) -> bytes:
        """Return a name for the current or the last collective, which is the same on all ranks."""
        lane = self._mailbox.lane if self._mailbox else 0
        return f"{lane}/{self._position.call}/{self._position.collective}".encode()

    @functools.cached_property
    def second_lane(self) -> Coordinator:
        """Return a coordinator on the same connections, which one thread can use while another uses this one."""
        other = Coordinator(Membership(self.rank, self.size, None, self._job_timeout), self.timeout)
        if self._mailbox:
            other._mailbox = Mailbox(self._mailbox.transport, lane=1)
        return other

    def close(self) -> None:
        """Drop the connections, of both lanes."""
        if self._mailbox:
            self._mailbox.transport.close()
        self._mailbox = None

    @contextmanager
    def call(self, activity: str) -> Iterator[None]:
        """Enclose the collectives of a save or load. If a rank breaks off, the others fail, and all meet in the next.

        Another thread may end the call than the one that began it.

        Args:
            activity: What it is, such as "A save". It must be the same on all ranks.

        Raises:
            UsageError: Another call is under way.
        """
        if self._activity != _BETWEEN_CALLS or self._is_in_collective:
            raise self._already_busy()
        try:
            self._activity = activity
            self._position = Position(self._position.call + 1, collective=0)
            yield
        finally:
            self._position = Position(self._position.call + 1, collective=0)
            self._activity = _BETWEEN_CALLS
            if self._mailbox:
                self._mailbox.send(self._position, Kind.HEARTBEAT, b"", self._peers)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Enclose this rank's own work before a collective. If it fails, that collective raises its error on all."""
        try:
            yield
        except Exception as error:
            self.run_on_all(functools.partial(_raise, error))

    def run_on_all(self, work: Callable[[], Result]) -> Result:
        """Run `work` on every rank, and return this rank's own result."""
        results: list[Result] = []  # they stay here, since they may be large or not pickle
        self.all_reduce(lambda: results.append(work()), lambda _: None)
        return results[0]

    def run_on_rank_0(self, work: Callable[[], Answer]) -> Answer:
        """Run `work` on rank 0, and return its result on every rank."""
        return self.all_reduce(lambda: None, lambda _: work())

    def barrier(self) -> None:
        """Wait for every rank."""
        self.run_on_all(lambda: None)

    def gather(self, value: Result) -> list[Result]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        nothing: list[Result] = []
        return self.reduce_scatter(lambda: value, lambda values: [values] + [nothing] * (self.size - 1))

    def all_true(self, flag: bool) -> bool:
        """Tell whether the flag is true on every rank."""
        return self.all_reduce(lambda: flag, all)

    def all_reduce(self, work: Callable[[], Result], combine: Callable[[list[Result]], Answer]) -> Answer:
        """Run `work` on every rank, and have rank 0 combine the results into one answer for all."""
        return self.reduce_scatter(work, lambda results: [combine(results)] * self.size)

    def reduce_scatter(self, work: Callable[[], Result], combine: Callable[[list[Result]], Sequence[Answer]]) -> Answer:
        """Run `work` on every rank, and have rank 0 combine the results into an answer for each."""
        if self._is_in_collective:
            raise self._already_busy()
        try:
            self._is_in_collective = True
            return self._run_collective(work, combine)
        finally:
            self._is_in_collective = False

    def check(self) -> None:
        """Send a heartbeat if one is due, and raise if another rank has failed. Call this during long work."""
        if self._mailbox is None or time.monotonic() - self._last_poll <= _POLL_SECONDS:
            return
        self._last_poll = time.monotonic()
        self._poll(self._mailbox)
        if self._overdue or self._mailbox.must_fail(self._position):
            raise Interrupted("another rank has reported a failure")

    def _run_collective(
        self, work: Callable[[], Result], combine: Callable[[list[Result]], Sequence[Answer]]
    ) -> Answer:
        self._begin_collective()
        causes: list[Exception] = []  # what this rank itself has met in the collective
        result: Result | Failure
        try:
            result = work()
        except Exception as error:
            causes.append(error)
            result = failures.failure_of(error)
        answer = self._answer_all(result, combine, causes) if self.is_rank_0 else self._ask_rank_0(result)
        if isinstance(answer, Failure):
            raise answer.error from (causes[0] if causes else None)
        return cast(Answer, answer)

    def _already_busy(self) -> UsageError:
        return UsageError(
            f"{self._activity} is under way, and this call has interrupted it or comes from another thread.",
            remedy="Let a signal handler only set a flag, and save at the end of the training step.",
        )

    def _begin_collective(self) -> None:
        if self.size > 1 and self._mailbox is None:
            raise UsageError("The connections to the other ranks are closed.")
        self._position = self._position._replace(collective=self._position.collective + 1)
        self._last_poll = time.monotonic()
        self._has_sent_stop = False
        self._overdue = set()
        self._watchdog.restart()
        if self._mailbox:
            self._mailbox.discard_before(self._position)

    def _ask_rank_0(self, result: object) -> object:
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
        """Wait until the answers have left, since the process may end next. A rank that reads none is named later."""
        deadline = time.monotonic() + self._watchdog.interval
        while self._mailbox and self._mailbox.transport.is_sending and time.monotonic() < deadline:
            self._mailbox.inbox.wait(_POLL_SECONDS)

    def _receive_from(self, rank: int) -> object:
        """Return what a rank sends in this collective, or a `Failure` that says why nothing comes."""
        mailbox = self._mailbox
        assert mailbox is not None
        while True:
            self._poll(mailbox)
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
                return failures.timed_out(rank, self._watchdog.timeout)
            mailbox.inbox.wait(self._watchdog.interval)

    def _poll(self, mailbox: Mailbox) -> None:
        mailbox.collect()
        if self._watchdog.is_due():
            mailbox.send(self._position, Kind.HEARTBEAT, b"", self._peers)
            self._overdue |= self._watchdog.overdue(self._awaited(mailbox), mailbox.heard_at, self._activity)
        if self.is_rank_0 and (self._overdue or mailbox.must_fail(self._position)):
            self._send_stop()

    def _awaited(self, mailbox: Mailbox) -> list[int]:
        done = mailbox.bodies(self._position).keys() | mailbox.lost
        return [rank for rank in self._peers if rank not in done and not mailbox.has_left(rank, self._position)]

    def _await_host(self) -> None:
        if self._watchdog.is_due() and self._watchdog.overdue([0], {}, "The set-up of the checkpointer"):
            raise failures.timed_out(0, self._watchdog.timeout).error


def _raise(error: Exception) -> None:
    raise error
