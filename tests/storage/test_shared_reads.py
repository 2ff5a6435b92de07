"""Four data-parallel ranks of one host read each byte from the storage once."""

import os
import sys
import uuid
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from layerzero_ckpt import Checkpointer, CheckpointError
from layerzero_ckpt.io.remote import RemotePath
from tests.rigs.plain import assert_same
from tests.rigs.ranks import run_ranks
from tests.rigs.s3_server import S3Server

SIZE = 64 << 20


def model_of(seed):
    torch.manual_seed(seed)
    return nn.ParameterList(torch.randn(SIZE // 4 // 4) for _ in range(4))


def save(root):
    with Checkpointer(root) as saver:
        saver.save(1, model_of(0))


def load(root, count):
    """Return by how much `count()` grows during a load."""
    model = model_of(1)
    with Checkpointer(root) as saver:
        before = count()
        saver.load(model, weights_only=True)
        grown = count() - before
    assert_same(model.state_dict(), model_of(0).state_dict())
    return grown


def bytes_from_the_disk():
    return int(Path("/proc/self/io").read_text().partition("\nread_bytes:")[2].split()[0])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the kernel does not count")
def test_from_a_file_system(tmp_path):
    def cold_load(ranks):
        with open(tmp_path / "iter_0000001/model_0.pt") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return sum(run_ranks(ranks, lambda: load(tmp_path, bytes_from_the_disk)))

    run_ranks(1, lambda: save(tmp_path))
    if cold_load(1) < SIZE:
        pytest.skip("this file system has no disk")
    assert cold_load(4) <= 1.1 * SIZE


def test_a_file_stays_open_while_it_is_read(tmp_path):
    def count_opens():
        opened = []
        sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
        from layerzero_ckpt.tensors import reader

        reader._THREADS = 1
        return load(tmp_path, lambda: sum(path.endswith("model_0.pt") for path in opened))

    run_ranks(1, lambda: save(tmp_path))
    assert 0 < run_ranks(1, count_opens)[0] < 12  # 16 reads, and the few of the file's description


@pytest.fixture
def url(tmp_path, monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    server = S3Server(tmp_path)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server.settings.items():
        monkeypatch.setenv(name, value)
    bucket = uuid.uuid4().hex
    run_ranks(1, lambda: s3fs.S3FileSystem().mkdir(bucket))
    yield f"s3://{bucket}/run"
    server.close()


@pytest.mark.slow
def test_from_an_object_store_and_a_failed_read_stops_every_rank(url):
    read = RemotePath.read

    def counted_load():
        sizes = []
        RemotePath.read = lambda path, at, size, *rest: sizes.append(size) or read(path, at, size, *rest)
        return load(url, lambda: sum(sizes))

    def load_with_a_flipped_bit():
        def flipping(path, at, size, *rest):
            data = read(path, at, size, *rest)
            data[-1] ^= size > 1 << 20 and dist.get_rank() == 1
            return data

        RemotePath.read = flipping
        with pytest.raises(CheckpointError, match="checksum mismatch"):
            load(url, int)

    run_ranks(1, lambda: save(url))
    by_rank = run_ranks(4, counted_load)
    assert SIZE <= sum(by_rank) <= 1.1 * SIZE
    assert max(by_rank) < SIZE / 2
    run_ranks(4, load_with_a_flipped_bit)
