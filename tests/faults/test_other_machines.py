"""What other kernels, devices and networks do: large pages, NPUs that saturate, closed ports and few descriptors."""

import contextlib
import errno
import resource
import socket
import subprocess
import sys
import types

import pytest
import torch

from benchmarks import many_ranks
from layerzero_ckpt import Checkpointer, CheckpointError
from layerzero_ckpt.cluster import rendezvous
from layerzero_ckpt.cluster.channels import ChannelGroup
from layerzero_ckpt.cluster.transport import Transport
from layerzero_ckpt.engine.save import file_copies
from layerzero_ckpt.errors import CorruptCheckpoint
from layerzero_ckpt.io.stores import locate
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import rank, save

ON_LARGE_PAGES = """
import fcntl, mmap, os, sys
mmap.PAGESIZE = 1 << 16
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.serialization import zip_writer

def write(fd, data, offset, real=os.pwrite):
    if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
        print(len(data))
    return real(fd, data, offset)

os.pwrite = write
with locate(sys.argv[1]).create(1 << 20) as sink:
    sink.write(bytes((1 << 20) + 1))
assert zip_writer._PAGE == 4096
"""


def test_direct_writes_are_whole_pages_of_the_machine(tmp_path):
    command = [sys.executable, "-c", ON_LARGE_PAGES, tmp_path / "file"]
    sizes = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    if not sizes:
        pytest.skip("this file system has no direct I/O")
    assert sizes == [str((1 << 20) + (1 << 16))]
    assert (tmp_path / "file").stat().st_size == (1 << 20) + 1


@pytest.mark.parametrize("saturates", [False, True])
def test_an_npu_that_saturates_is_warned_of_once(saturates, tmp_path, monkeypatch, caplog):
    utilities = types.SimpleNamespace(is_support_inf_nan=lambda: not saturates)
    monkeypatch.setitem(sys.modules, "torch_npu.npu.utils", utilities)
    monkeypatch.setattr("layerzero_ckpt.engine.save.finiteness.devices", types.SimpleNamespace(in_use=lambda: "npu"))
    save(tmp_path, 1, 2)
    assert caplog.text.count("This NPU saturates") == saturates


def marks_on_a_saturating_device():
    from layerzero_ckpt.megatron.load_watch import _Mark

    real_copy = torch.Tensor.copy_
    torch.Tensor.copy_ = lambda self, values: real_copy(self, values.nan_to_num(torch.finfo(values.dtype).max))
    outcomes = []
    for filled, dtype in [(4, torch.float16), (2, torch.float16), (2, torch.float32)]:
        weight = torch.nn.Parameter(torch.ones(4, dtype=torch.float16))
        mark = _Mark(weight)
        weight.data = weight.data.to(dtype)
        weight.data[:filled] = 7
        outcomes.append((mark.remove(), weight.tolist()))
    return outcomes


@pytest.mark.slow
def test_what_a_load_leaves_unfilled_is_found_on_an_npu_that_saturates(megatron):
    (outcomes,), _ = megatron.call(1, marks_on_a_saturating_device)
    assert outcomes == [(True, [7, 7, 7, 7]), (False, [7, 7, 1, 1]), (False, [7, 7, 1, 1])]


@pytest.mark.parametrize("is_local", [True, False], ids=["local tier", "a root on each node"])
def test_a_keeper_that_cannot_be_reached_stops_the_job_at_set_up(is_local, tmp_path):
    def refuse(*arguments):
        raise ConnectionRefusedError("refused by the firewall")

    def start():
        if rank() == 1:
            Transport.call_peer = refuse
        disk = tmp_path / f"node{rank()}"
        with pytest.raises(CheckpointError, match=r"connection to rank 0 has failed: refused.*LAYERZERO_CKPT_PORTS"):
            Checkpointer(tmp_path / "root", local=disk, replicas=1) if is_local else Checkpointer(disk, replicas=1)

    run_ranks(2, start, timeout=60)


def test_a_peer_cannot_name_a_file_outside_the_save(tmp_path):
    channel = types.SimpleNamespace(receive_json=lambda: [0, ["../escaped", 0, 0, 0, 0, 0, 0]])
    with pytest.raises(CorruptCheckpoint, match="leads outside"):
        file_copies._receive(types.SimpleNamespace(accept=lambda: channel), locate(tmp_path / "save"), "id")


def test_every_rank_with_many_peers_raises_its_limit_of_descriptors():
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        transport = types.SimpleNamespace(callers=lambda topic: None)
        ChannelGroup(types.SimpleNamespace(transport=transport, timeout=1, collective_id=b"", size=200), accepts=False)
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    assert run_ranks(1, limit)[0] > 4 * 200


def test_rank_0_outlasts_a_lack_of_descriptors_and_its_connections_are_kept_alive(monkeypatch):
    failures = [OSError(errno.EMFILE, "Too many open files")] * 3

    def accept(server, real=socket.socket.accept):
        if failures:
            raise failures.pop()
        return real(server)

    monkeypatch.setattr(socket.socket, "accept", accept)
    store = many_ranks.SmallStore()
    with contextlib.closing(Transport(store, 0, 2, list)), rendezvous.join(store, 1, list)[0] as connection:
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert not failures
