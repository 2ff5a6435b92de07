"""Fill a rank's live tensors, on any device. Bytes that several ranks of a host need leave the storage once.

On a file system, such bytes go through the page cache. From an object store, the ranks take turns to fetch them, and
pass them on.
"""

from __future__ import annotations

import array
import functools
import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch

from layerzero_ckpt.cluster.channels import Channel, ChannelGroup, run_watched
from layerzero_ckpt.cluster.coordinator import Coordinator
from layerzero_ckpt.cluster.topology import host_key
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.tensors import devices, reader
from layerzero_ckpt.tensors.read_plan import ReadJob, Request, can_fill, job_bytes, job_range, plan_jobs

_LANES = 6  # each is a thread, with a channel to each other rank of the host
_TEMPORARY_BYTES = 16 << 20


class _Needs(NamedTuple):
    """What a rank tells rank 0: its host, and a digest of the file and the range of each of its reads."""

    host: Hashable
    digests: array.array[int]


class _SharedRead(NamedTuple):
    """A read that several ranks of a host have. All of them get the same `position`, and the same ranks."""

    position: int
    ranks: tuple[int, ...]

    @property
    def fetcher(self) -> int:
        """Return the rank that reads the bytes from an object store. The ranks take turns within each lane."""
        return self.ranks[self.position // _LANES % len(self.ranks)]


_Lane = list[tuple[ReadJob, _SharedRead]]


def fill_on_all_ranks(coordinator: Coordinator, make_requests: Callable[[], list[Request]]) -> int:
    """Read each rank's requests into their targets, and return the bytes of all ranks. This takes two collectives."""
    with coordinator.sharing_errors():
        requests = make_requests()
        accelerators = devices.working_on(request.target for request in requests)
        devices.synchronize(accelerators)
        direct = []
        indirect = []
        for request in requests:
            if can_fill(request.target, request.shard) and not devices.is_tiled(request.target):
                direct.append(request)
            else:
                indirect.append(request)
        jobs = plan_jobs(direct)
    shared = coordinator.reduce_scatter(lambda: _Needs(host_key(), array.array("Q", map(_digest, jobs))), _find_shared)
    turn = threading.Lock()

    def report_progress(_: int) -> None:
        with turn:  # two reading threads in the coordinator at once would lose a message
            coordinator.check()

    def read() -> int:
        passed_on = {number: each for number, each in shared.items() if _is_from_object_store(jobs[number])}
        _exchange(coordinator, [(jobs[number], each) for number, each in passed_on.items()])
        own = [number for number in range(len(jobs)) if number not in passed_on]
        through_cache = {position for position, number in enumerate(own) if number in shared}
        reader.run_jobs([jobs[number] for number in own], report_progress, through_cache)
        size = sum(map(job_bytes, jobs))
        for batch in _batches(indirect):
            size += _fill_through_temporaries(batch, report_progress)
        devices.synchronize(accelerators)
        # So that autograd notices a load between a forward and a backward pass.
        torch.autograd.graph.increment_version([request.target for request in requests])
        return size

    return coordinator.all_reduce(read, lambda sizes: sum(sizes))


def _batches(requests: Sequence[Request]) -> Iterator[list[Request]]:
    batch: list[Request] = []
    size = 0
    for request in requests:
        if batch and size + request.target.nbytes > _TEMPORARY_BYTES:
            yield batch
            batch = []
            size = 0
        batch.append(request)
        size += request.target.nbytes
    if batch:
        yield batch


@torch.inference_mode()  # the only mode in which any tensor can be written
def _fill_through_temporaries(requests: Sequence[Request], on_progress: Callable[[int], None]) -> int:
    """Fill targets that cannot be written in parts, each from a plain tensor on its own device."""
    plain = []
    for request in requests:
        target = request.target
        plain.append(request._replace(target=torch.empty(target.shape, dtype=target.dtype, device=target.device)))
    # The reading threads use another stream if the caller has chosen one, and may get memory that this one has freed.
    devices.synchronize(devices.working_on(request.target for request in plain))
    size = reader.fill(plain, on_progress)
    for request, filled in zip(requests, plain):
        request.target.detach().copy_(filled.target)
    return size


def _digest(job: ReadJob) -> int:
    """Return a number that stands for a job's bytes, or 0 if they are computed and not stored."""
    file = job[0].record.file
    if not isinstance(file, Location):
        return 0
    text = repr((str(file), job_range(job)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def _find_shared(by_rank: list[_Needs]) -> list[dict[int, _SharedRead]]:
    """On rank 0: return each rank's shared reads, by their numbers among its own."""
    hosts = defaultdict(list)
    for rank, needs in enumerate(by_rank):
        hosts[needs.host].append(rank)
    answers: list[dict[int, _SharedRead]] = [{} for _ in by_rank]
    for ranks in hosts.values():
        numbers: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by digest, then rank
        for rank in ranks if len(ranks) > 1 else ():
            for number, digest in enumerate(by_rank[rank].digests):
                numbers[digest][rank] = number
        numbers.pop(0, None)
        wanted_by_several = (of_ranks for of_ranks in numbers.values() if len(of_ranks) > 1)
        for position, of_ranks in enumerate(wanted_by_several):
            shared = _SharedRead(position, tuple(of_ranks))
            for rank, number in of_ranks.items():
                answers[rank][number] = shared
    return answers


def _is_from_object_store(job: ReadJob) -> bool:
    file = job[0].record.file
    return isinstance(file, Location) and not file.renames


def _exchange(coordinator: Coordinator, reads: _Lane) -> None:
    """Do these reads together with the other ranks that have them."""
    if not reads:
        return
    lanes: defaultdict[int, _Lane] = defaultdict(list)
    for job, shared in sorted(reads, key=lambda read: read[1].position):
        lanes[shared.position % _LANES].append((job, shared))
    with closing(ChannelGroup(coordinator, accepts=True)) as group:
        (channels,) = run_watched(coordinator, [lambda: _connect(coordinator.rank, group, lanes)])
        tasks = [functools.partial(_run_lane, coordinator.rank, lanes[lane], channels[lane]) for lane in lanes]
        run_watched(coordinator, tasks, group)


def _connect(rank: int, group: ChannelGroup, lanes: dict[int, _Lane]) -> dict[int, dict[int, Channel]]:
    """Return each lane's channels, by the peer. Of two ranks, the higher one calls."""
    channels: dict[int, dict[int, Channel]] = {lane: {} for lane in lanes}
    callers = 0
    for lane, reads in lanes.items():
        for peer in set().union(*(shared.ranks for _, shared in reads)):
            if peer < rank:
                channels[lane][peer] = group.connect(peer)
                channels[lane][peer].send_json([lane, rank])
            callers += peer > rank
    for _ in range(callers):
        channel = group.accept()
        lane, peer = channel.receive_json()
        channels[lane][peer] = channel
    return channels


def _run_lane(rank: int, reads: _Lane, channels: dict[int, Channel]) -> None:
    """Go through a lane's reads, in the order that all ranks have. Each fetches its next one ahead of its turn."""
    with reader.Worker() as worker, reader.scratch_buffer() as received:
        own = (worker.fetch(job) for job, shared in reads if shared.fetcher == rank)
        fetched = next(own, None)
        for job, shared in reads:
            if shared.fetcher == rank:
                assert fetched is not None
                for peer in shared.ranks:
                    if peer != rank:
                        channels[peer].send(fetched)
                worker.deliver(job, fetched)
                fetched = next(own, None)
            else:
                reader.learn_block_crcs(job, job[0].record.file, received)
                start, stop = job_range(job)
                channels[shared.fetcher].receive_into(received[: stop - start])
                worker.deliver(job, received[: stop - start])
