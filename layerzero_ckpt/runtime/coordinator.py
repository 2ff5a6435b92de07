"""Steps that all ranks take together, so that one rank's failure is every rank's error and nobody hangs.

A coordinator has gloo connections of its own. So it works beside HCCL or NCCL, from a background thread, and after the
job's process groups are destroyed. Messages go through rank 0 only: no rank is sent all the others' metadata.
"""

from __future__ import annotations

import datetime
import os
import pickle
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]  # documented, but not in __all__

from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.runtime import failures
from layerzero_ckpt.runtime.failures import Failure, Interrupted
from optim_state import torch_private

Result = TypeVar("Result")  # of one rank's work
Answer = TypeVar("Answer")  # what rank 0 makes of all ranks' results

_TIMEOUT = datetime.timedelta(hours=2)  # the slowest rank's write; a rank that dies is noticed at once
_POLL_SECONDS = 1.0
_links_made: Counter[str] = Counter()


class Coordinator:
    """The ranks of one process group. All of them make one, and call each of its steps together.

    If the work of a step raises on any rank, the step raises the same `CheckpointError` on all, or `InternalError`
    for a bug of ours.

    Attributes:
        rank: This process's, within the group. 0 without torch.distributed.
        size: The number of ranks.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.rank = 0
        self.size = 1
        if dist.is_available() and dist.is_initialized():
            self.rank = dist.get_rank(group)
            self.size = dist.get_world_size(group)
        if self.rank < 0:
            raise UsageError("This process is not in the given group.")
        self._link = _Link(group, self.rank, self.size) if self.size > 1 else None
        self._step = 0
        self._last_poll = 0.0

    @property
    def is_root(self) -> bool:
        """Whether this is rank 0, which combines the ranks' results and speaks for all."""
        return self.rank == 0

    def close(self) -> None:
        """Drop the connections."""
        self._link = None

    def run_on_all(self, work: Callable[[], Result]) -> Result:
        """Every rank works and keeps its result."""
        results: list[Result] = []
        self.all_reduce(lambda: results.append(work()), lambda _: None)
        return results[0]

    def run_on_root(self, work: Callable[[], Answer]) -> Answer:
        """Rank 0 works, and every rank gets its result."""
        return self.all_reduce(lambda: None, lambda _: work())

    def barrier(self) -> None:
        """Wait for every rank."""
        self.run_on_all(lambda: None)

    def all_reduce(self, work: Callable[[], Result], combine: Callable[[list[Result]], Answer]) -> Answer:
        """Every rank works; rank 0 combines the results into one answer for all."""
        return self.reduce_scatter(work, lambda results: [combine(results)] * self.size)

    def reduce_scatter(self, work: Callable[[], Result], combine: Callable[[list[Result]], Sequence[Answer]]) -> Answer:
        """Every rank works; rank 0 combines the results into an answer for each."""
        self._step += 1
        self._last_poll = time.monotonic()
        causes: list[Exception] = []  # what this rank itself has met in the step
        result: Result | Failure
        try:
            result = work()
        except Exception as error:
            causes.append(error)
            result = failures.failure_of(error)
            self._signal_failure()
        answer = self._answer_all(result, combine, causes) if self.is_root else self._ask_root(result, causes)
        if isinstance(answer, Failure):
            raise answer.error from (causes[0] if causes else None)
        return cast(Answer, answer)

    def check(self) -> None:
        """Raise soon after another rank has failed in the same step. Call this during long work."""
        if self._link is None or time.monotonic() - self._last_poll <= _POLL_SECONDS:
            return
        self._last_poll = time.monotonic()
        if self._link.has_flag(f"failed/{self._step}"):
            raise Interrupted("another rank has reported a failure")

    def all_true(self, flag: bool) -> bool:
        """Whether the flag is true on every rank. Cheap enough for each training step."""
        if self.size == 1:
            return flag
        return self._open_link().count(flag) == self.size

    def _ask_root(self, result: object, causes: list[Exception]) -> object:
        link = self._open_link()
        try:
            link.send(0, pickle.dumps(result))
            return link.receive(0)
        except RuntimeError as error:
            causes.append(error)
            return failures.lost_contact(0, error)

    def _answer_all(
        self, own_result: object, combine: Callable[[list[Any]], Sequence[object]], causes: list[Exception]
    ) -> object:
        results = [own_result, *map(self._result_of, range(1, self.size))]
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
        pickles: dict[int, bytes] = {}  # by id(), since many ranks may get the same large answer
        for rank in range(1, self.size):
            answer = answers[rank]
            if id(answer) not in pickles:
                pickles[id(answer)] = pickle.dumps(answer)
            with suppress(RuntimeError):  # a rank that has just died fails the next step
                self._open_link().send(rank, pickles[id(answer)])
        return answers[0]

    def _result_of(self, rank: int) -> object:
        try:
            return self._open_link().receive(rank)
        except RuntimeError as error:
            self._signal_failure()
            return failures.lost_contact(rank, error)

    def _signal_failure(self) -> None:
        if self._link is not None:
            self._link.set_flag(f"failed/{self._step}")

    def _open_link(self) -> _Link:
        if self._link is None:
            raise UsageError("The connections to the other ranks are closed.")
        return self._link


class _Link:
    """Gloo connections between the ranks of a group, and a corner of the job's key-value store."""

    def __init__(self, group: dist.ProcessGroup | None, rank: int, size: int) -> None:
        members = dist.get_process_group_ranks(group or cast(dist.ProcessGroup, dist.group.WORLD))
        # torchrun keeps one store over restarts, so keys of an earlier attempt must not be met again.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        name = f"layerzero_ckpt/{attempt}/{zlib.crc32(repr(members).encode())}"
        _links_made[name] += 1
        self._store = PrefixStore(f"{name}/{_links_made[name]}", torch_private.default_store())
        self._gloo: Any = dist.ProcessGroupGloo(self._store, rank, size, _TIMEOUT)

    def send(self, rank: int, data: bytes) -> None:
        self._gloo.send([torch.tensor([len(data)], device="cpu")], rank, 0).wait()
        self._gloo.send([torch.frombuffer(bytearray(data), dtype=torch.uint8)], rank, 0).wait()

    def receive(self, rank: int) -> object:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._gloo.recv([size], rank, 0).wait()
        data = bytearray(int(size))
        self._gloo.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
        return pickle.loads(data)  # from a rank of this job, never from a file

    def count(self, flag: bool) -> int:
        """The number of ranks on which the flag is true."""
        votes = torch.tensor([int(flag)], device="cpu")
        self._gloo.allreduce([votes]).wait()
        return int(votes)

    def set_flag(self, name: str) -> None:
        with suppress(RuntimeError):  # the store may have gone with a rank, which the next message then shows
            self._store.set(name, "1")

    def has_flag(self, name: str) -> bool:
        try:
            return self._store.check([name])
        except RuntimeError:
            return False
