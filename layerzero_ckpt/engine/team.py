"""Steps that all ranks take together, so that one rank's failure is every rank's error and nobody hangs.

A team has gloo connections of its own. So it works beside HCCL or NCCL, from a background thread, and after the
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
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from .. import errors
from ..errors import CheckpointError, UsageError, some

T = TypeVar("T")
R = TypeVar("R")

_TIMEOUT = datetime.timedelta(hours=2)  # the slowest rank's write; a rank that dies is noticed at once
_POLL_SECONDS = 1.0
_made: Counter[str] = Counter()


class _Failure(NamedTuple):
    kind: str
    text: str


class _Interrupted(CheckpointError):
    """This rank stopped because another has failed."""


class Team:
    def __init__(self, group: Any = None) -> None:
        self.rank, self.size, self._step, self._polled = 0, 1, 0, 0.0
        self._link: Any = None
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise UsageError("This process is not in the given group.")
        if self.size > 1:
            members = dist.get_process_group_ranks(group or dist.group.WORLD)
            c10d: Any = dist.distributed_c10d
            # torchrun keeps one store over restarts, so keys of an earlier attempt must not be met again.
            name = f"layerzero_ckpt/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{zlib.crc32(repr(members).encode())}"
            _made[name] += 1
            self._store = c10d.PrefixStore(f"{name}/{_made[name]}", c10d._get_default_store())
            self._link = dist.ProcessGroupGloo(self._store, self.rank, self.size, _TIMEOUT)

    def close(self) -> None:
        self._link = None

    def each(self, work: Callable[[], T]) -> T:
        """Every rank works and keeps its result."""
        results: list[T] = []
        self.decide(lambda: results.append(work()), lambda _: None)
        return results[0]

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 works, and every rank gets its result."""
        return self.decide(lambda: None, lambda _: work())

    def decide(self, work: Callable[[], T], combine: Callable[[list[T]], R]) -> R:
        """Every rank works; rank 0 combines the results into one answer for all."""
        return self.deal(work, lambda results: [combine(results)] * self.size)

    def deal(self, work: Callable[[], T], combine: Callable[[list[T]], Sequence[R]]) -> R:
        """Every rank works; rank 0 combines the results into an answer for each."""
        self._step += 1
        self._polled = time.monotonic()
        cause, answer = None, None
        try:
            result: Any = work()
        except Exception as error:
            cause, result = error, _failure(error)
            self._signal_failure()
        if self.rank:
            try:
                self._send(0, pickle.dumps(result))
                answer = self._receive(0)
            except RuntimeError as error:
                cause, answer = cause or error, _lost(0, error)
        else:
            results = [result, *map(self._receive_or_mourn, range(1, self.size))]
            try:
                failure = self._merge(results)
                answers: Sequence[Any] = [failure] * self.size if failure else combine(results)
            except Exception as error:
                cause, answers = error, [_failure(error)] * self.size
            packed = {key: pickle.dumps(each) for key, each in {id(each): each for each in answers[1:]}.items()}
            for rank in range(1, self.size):
                with suppress(RuntimeError):  # a rank that has just died fails the next step
                    self._send(rank, packed[id(answers[rank])])
            answer = answers[0]
        if isinstance(answer, _Failure):
            raise getattr(errors, answer.kind, CheckpointError)(answer.text) from cause
        return cast(R, answer)

    def check(self) -> None:
        """Call this during long work: it raises soon after another rank has failed in the same step."""
        if self._link is not None and time.monotonic() - self._polled > _POLL_SECONDS:
            self._polled = time.monotonic()
            with suppress(RuntimeError):
                if self._store.check([f"failed/{self._step}"]):
                    raise _Interrupted("another rank has reported a failure")

    def everyone(self, flag: bool) -> bool:
        """Whether the flag is true on every rank. Cheap enough for each training step."""
        votes = torch.tensor([int(flag)], device="cpu")
        if self.size > 1:
            self._link.allreduce([votes]).wait()
        return int(votes) == self.size

    def _signal_failure(self) -> None:
        if self._link is not None:
            with suppress(RuntimeError):
                self._store.set(f"failed/{self._step}", "1")

    def _merge(self, results: list[Any]) -> _Failure | None:
        ranks: dict[_Failure, list[int]] = {}
        for rank, result in enumerate(results):
            if isinstance(result, _Failure) and result.kind != _Interrupted.__name__:
                ranks.setdefault(result, []).append(rank)
        if not ranks:
            return next((result for result in results if isinstance(result, _Failure)), None)
        lines = [
            failure.text if self.size == 1 else f"rank{'s' * (len(who) > 1)} {some(who)}: {failure.text}"
            for failure, who in ranks.items()
        ]
        more = [f"... and {len(lines) - 32} more failures"] * (len(lines) > 32)
        return _Failure(next(iter(ranks)).kind, "\n".join(lines[:32] + more))

    def _send(self, rank: int, data: bytes) -> None:
        for message in (torch.tensor([len(data)], device="cpu"), torch.frombuffer(bytearray(data), dtype=torch.uint8)):
            self._link.send([message], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._link.recv([size], rank, 0).wait()
        data = bytearray(int(size))
        self._link.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
        return pickle.loads(data)  # from a rank of this job, never from a file

    def _receive_or_mourn(self, rank: int) -> Any:
        try:
            return self._receive(rank)
        except RuntimeError as error:
            self._signal_failure()
            return _lost(rank, error)


def _failure(error: Exception) -> _Failure:
    if isinstance(error, CheckpointError):
        return _Failure(type(error).__name__, str(error))
    return _Failure(CheckpointError.__name__, f"{type(error).__name__}: {error}")


def _lost(rank: int, error: Exception) -> _Failure:
    return _Failure(
        CheckpointError.__name__, f"lost contact with rank {rank}: it has died, or skipped this call ({error})"
    )
