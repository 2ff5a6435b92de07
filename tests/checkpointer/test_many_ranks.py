"""Nothing costs the square of the ranks, and the ranks need no process group of ours."""

import contextlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

from benchmarks import many_ranks
from layerzero_ckpt import Checkpointer, CheckpointError, KeepLast
from layerzero_ckpt.cluster import rendezvous
from layerzero_ckpt.cluster.channels import ChannelGroup
from layerzero_ckpt.cluster.coordinator import Coordinator, Membership
from layerzero_ckpt.cluster.topology import nodes_for_writing
from layerzero_ckpt.cluster.transport import Transport
from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.io.stores import locate
from optim_state import torch_private
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import iterations, load, rank, save

pytestmark = pytest.mark.slow


def test_file_operations_and_sockets_grow_with_the_ranks_and_not_their_square():
    few, many = (many_ranks.count(size, timeout=120) for size in (32, 128))
    assert (few["set-up: connections"], many["set-up: connections"]) == (31, 127)
    assert few.keys() == many.keys() and len(few) == 7
    for what in few:
        assert many[what] <= 6 * few[what], what


def test_32_real_ranks_save_prune_and_resume_with_one_socket_each(tmp_path):
    def sockets():
        return sum(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections())

    def run():
        dist.barrier()
        before = sockets()
        with Checkpointer(tmp_path / "run"):
            added = sockets() - before
            dist.barrier()
        save(tmp_path / "run", 1, 2, keep=KeepLast(1))
        disks = list(nodes_for_writing(Coordinator(), locate(tmp_path / f"node{rank() % 20}")).of_rank)
        return added, load(tmp_path / "run"), disks

    disks = [each % 20 for each in range(32)]
    assert run_ranks(32, run, timeout=300) == [(31, 2, disks), *[(1, 2, disks)] * 31]
    assert iterations(tmp_path / "run") == [2] and not list(tmp_path.glob("*/.*"))


def test_no_gloo_group_is_made_and_the_store_needs_no_check(tmp_path):
    class LikeTorchNpus(dist.Store):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def set(self, key, value):
            self.inner.set(key, value)

        def get(self, key):
            return self.inner.get(key)

        def add(self, key, amount):
            return self.inner.add(key, amount)

        def check(self, keys):
            raise RuntimeError("unsupported check operation.")

    def run():
        store = LikeTorchNpus(torch_private.default_store())
        torch_private.default_store = lambda: store
        dist.ProcessGroupGloo = dist.new_group = None
        save(tmp_path, 1)
        coordinator = Coordinator()

        def work():
            while rank() == 2:  # only the news of rank 1's failure ends this
                coordinator.check()
            return 1 / (1 - rank())

        with pytest.raises(CheckpointError, match=r"^rank 1: ZeroDivisionError"):
            coordinator.run_on_all(work)
        return load(tmp_path)

    assert run_ranks(3, run, timeout=60) == [1, 1, 1]


def test_large_messages_arrive_whole():
    def run():
        own = os.urandom(20 << 20)
        return Coordinator().reduce_scatter(lambda: own, list) == own

    assert run_ranks(3, run, timeout=60) == [True] * 3


def rank_0_of(store):
    return Transport(store, 0, 2, list)


def addresses_in(store):
    return [tuple(address) for address in json.loads(store["address"])["addresses"]]


def test_a_connection_without_the_secret_is_closed():
    store = many_ranks.SmallStore()
    with contextlib.closing(rank_0_of(store)):
        (address,) = addresses_in(store)
        assert address[0] == "127.0.0.1"
        with socket.create_connection(address, timeout=10) as stranger:
            stranger.sendall(rendezvous.GREETING.pack(b"another job", 1, b""))
            assert stranger.recv(1) == b""


def test_an_address_that_cannot_be_reached_is_reported(monkeypatch):
    store = many_ranks.SmallStore()
    rank_0_of(store).close()
    monkeypatch.setattr(rendezvous, "_REFUSED_SECONDS", 0.05)
    with pytest.raises(CheckpointError, match=r"cannot reach rank 0 at 127\.0\.0\.1.*GLOO_SOCKET_IFNAME"):
        Coordinator(Membership(1, 2, store))


def test_without_an_interface_rank_0_listens_at_the_masters_address(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.2")
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.0.3")
    store = many_ranks.SmallStore()
    with contextlib.closing(rank_0_of(store)), rendezvous.join(store, 1, list)[0] as connection:
        assert connection.getpeername()[0] == "127.0.0.2"
    assert [address for address, _ in addresses_in(store)] == ["127.0.0.2", "127.0.0.3", "127.0.0.1"]


def test_connections_that_send_nothing_are_dropped_and_keep_no_rank_out(monkeypatch):
    monkeypatch.setattr("layerzero_ckpt.cluster.transport._SPARE_GREETINGS", 0)
    store = many_ranks.SmallStore()
    with contextlib.closing(rank_0_of(store)), contextlib.ExitStack() as stack:
        (address,) = addresses_in(store)
        silent = [stack.enter_context(socket.create_connection(address, timeout=10)) for _ in range(3)]
        assert silent[0].recv(1) == b""
        rendezvous.join(store, 1, list)[0].close()


@contextlib.contextmanager
def two_ranks():
    """Yield the coordinators of a job whose two ranks are in this process."""
    store = many_ranks.SmallStore()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rank: Coordinator(Membership(rank, 2, store), timeout=20), range(2))
    with contextlib.closing(first), contextlib.closing(second):
        yield first, second


def listening_ports():
    return {each.laddr.port for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def test_the_second_lane_works_while_the_first_waits_and_needs_no_socket():
    with two_ranks() as (first, second), ThreadPoolExecutor(2) as pool:
        descriptors = psutil.Process().num_fds()
        waiting = pool.submit(second.all_reduce, lambda: 1, sum)
        polling = pool.submit(second.second_lane.all_reduce, lambda: 10, sum)
        assert first.second_lane.all_reduce(lambda: 20, sum) == polling.result() == 30
        assert first.all_reduce(lambda: 2, sum) == waiting.result() == 3
        assert psutil.Process().num_fds() <= descriptors
        second.close()
        with pytest.raises(CheckpointError, match="lost contact with rank 1"):
            first.second_lane.barrier()


def test_a_peer_listens_only_for_bytes_and_closing_its_group_wakes_a_blocked_thread():
    before = listening_ports()
    with two_ranks() as (first, second), ThreadPoolExecutor(1) as pool:
        calling = ChannelGroup(first, accepts=False)
        assert listening_ports() <= before
        called = ChannelGroup(second, accepts=True)
        calling.connect(1).send_json("hello")
        channel = called.accept()
        assert channel.receive_json() == "hello"
        blocked = pool.submit(channel.receive_json)
        called.close()
        with pytest.raises(CheckpointError, match="the connection to rank 0 has failed"):
            blocked.result(timeout=10)
        second.close()
        with pytest.raises(CheckpointError, match=r"the connection to rank 1 has failed.*refused"):
            calling.connect(1)
        calling.close()


def test_the_ports_can_be_fixed(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("LAYERZERO_CKPT_PORTS", str(port))
        with pytest.raises(CheckpointError, match=f"No port is free.*LAYERZERO_CKPT_PORTS={port}"):
            rank_0_of(many_ranks.SmallStore())
        monkeypatch.setenv("LAYERZERO_CKPT_PORTS", f"{port}-{port + 20}")
        before = listening_ports()
        with two_ranks() as ranks:
            for coordinator in ranks:
                ChannelGroup(coordinator, accepts=True)
            opened = listening_ports() - before
        assert len(opened) == 2 and opened <= set(range(port + 1, port + 21))
    monkeypatch.setenv("LAYERZERO_CKPT_PORTS", str(port))
    store = many_ranks.SmallStore()
    rank_0_of(store).close()
    assert addresses_in(store) == [("127.0.0.1", port)]


@pytest.mark.parametrize("ports", ["any", "0", "30000-29000", "70000"])
def test_ports_that_cannot_work_are_refused(ports, monkeypatch):
    monkeypatch.setenv("LAYERZERO_CKPT_PORTS", ports)
    with pytest.raises(UsageError, match="must be a port or a range"):
        rank_0_of(many_ranks.SmallStore())
