"""Nothing costs the square of the ranks, and the ranks need no process group of ours."""

import contextlib
import json
import os
import socket

import psutil
import pytest
import torch.distributed as dist

from benchmarks import many_ranks
from layerzero_ckpt import Checkpointer, CheckpointError, KeepLast
from layerzero_ckpt.cluster import rendezvous
from layerzero_ckpt.cluster.coordinator import Coordinator, Membership
from layerzero_ckpt.cluster.link import Link
from layerzero_ckpt.cluster.topology import nodes_for_writing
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


def addresses_in(store):
    return [tuple(address) for address in json.loads(store["address"])["addresses"]]


def test_a_connection_without_the_secret_is_closed():
    store = many_ranks.SmallStore()
    with contextlib.closing(Link(rendezvous.host(store, 2), 2)):
        (address,) = addresses_in(store)
        assert address[0] == "127.0.0.1"
        with socket.create_connection(address, timeout=10) as stranger:
            stranger.sendall(rendezvous.GREETING.pack(b"another job", 1))
            assert stranger.recv(1) == b""


def test_an_address_that_cannot_be_reached_is_reported(monkeypatch):
    store = many_ranks.SmallStore()
    Link(rendezvous.host(store, 2), 2).close()
    monkeypatch.setattr(rendezvous, "_REFUSED_SECONDS", 0.05)
    with pytest.raises(CheckpointError, match=r"cannot reach rank 0 at 127\.0\.0\.1.*GLOO_SOCKET_IFNAME"):
        Coordinator(Membership(1, 2, store))


def test_without_an_interface_rank_0_listens_at_the_masters_address(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.2")
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.0.3")
    store = many_ranks.SmallStore()
    with contextlib.closing(Link(rendezvous.host(store, 2), 2)), rendezvous.join(store, 1, lambda: None) as connection:
        assert connection.getpeername()[0] == "127.0.0.2"
    assert [address for address, _ in addresses_in(store)] == ["127.0.0.2", "127.0.0.3", "127.0.0.1"]
