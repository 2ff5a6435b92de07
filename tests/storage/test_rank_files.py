"""Rank files are ordinary archives for torch.load and zip tools, and released ones open for ever."""

import argparse
import enum
import pathlib
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import layerzero_ckpt
from layerzero_ckpt import Checkpointer
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.serialization.values import plain_args
from tests.rigs.stamped import load, save


def torch_load(folder, **options):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(f"{folder}/model_0.pt", weights_only=True, **options)


def test_pythons_zipfile_agrees_with_every_checksum_and_large_records_are_page_aligned(tmp_path):
    save(tmp_path, 1, size=1_000_001)
    with zipfile.ZipFile(tmp_path / "iter_0000001/model_0.pt") as archive:
        assert archive.testzip() is None
    mapped = torch_load(tmp_path / "iter_0000001", mmap=True)["model"]
    assert [tensor.data_ptr() % 4096 for tensor in mapped.values()] == [0, 0]


@pytest.mark.slow
def test_a_file_of_over_4_gib(tmp_path):
    model = torch.nn.Module()
    model.register_buffer("huge", torch.arange(1025, dtype=torch.int32)[:, None].expand(1025, 1 << 20))
    model.register_buffer("after", torch.arange(5))
    with Checkpointer(tmp_path) as saver:
        folder = saver.save(1, model)
    try:
        assert (tmp_path / "iter_0000001/model_0.pt").stat().st_size > 4 << 30
        loaded = torch_load(folder, mmap=True)["model"]
        assert torch.equal(loaded["huge"][:, :: 1 << 19], model.huge[:, :2]) and torch.equal(
            loaded["after"], model.after
        )
        assert torch.equal(layerzero_ckpt.open(tmp_path).read("after"), model.after)
    finally:
        (tmp_path / "iter_0000001/model_0.pt").unlink()


@pytest.mark.slow
def test_a_file_of_over_65535_records(tmp_path):
    model = torch.nn.Module()
    model._buffers.update((f"b{i}", tensor) for i, tensor in enumerate(torch.arange(66_000)[:, None]))
    with Checkpointer(tmp_path) as saver:
        folder = saver.save(1, model)
    with zipfile.ZipFile(f"{folder}/model_0.pt") as archive:
        assert len(archive.namelist()) > 66_000
    assert torch.equal(torch.cat(list(torch_load(folder)["model"].values())), torch.arange(66_000))


def test_any_fsspec_store_works(tmp_path):
    url = f"memory://{tmp_path.name}"
    save(url, 1, 2, 2, keep=[layerzero_ckpt.KeepLast(1)])
    assert load(url) == 2
    with pytest.raises(layerzero_ckpt.CheckpointError, match="has no iter_0000001"):
        load(url, iteration=1)


def test_args_become_plain_and_lose_their_credentials():
    given = {
        "mode": enum.Enum("Mode", "A B").B,
        "data": [pathlib.Path("a/b"), "https://user:pass@host/data?X-Amz-Signature=abc"],
        "options": {"secret": "s", "endpoint_url": "e"},
        "wandb_api_key": "k",
        "eod_token": "</s>",
        "callback": print,
    }
    kept, dropped = plain_args(given)
    assert vars(kept) == {
        "mode": 2,
        "data": ["a/b", "https://host/data"],
        "options": {"endpoint_url": "e"},
        "eod_token": "</s>",
    }
    assert dropped == ["wandb_api_key", "callback"]


def test_writers_that_run_at_once_and_reuse_their_buffers_keep_their_bytes_apart(tmp_path):
    def write(number):
        data = np.random.default_rng(number).bytes(100_000_000 - 12345 * number)  # longer than the queue
        with locate(tmp_path / str(number)).create(len(data)) as sink:
            sink.write(data)
        return (tmp_path / str(number)).read_bytes() == data

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(write, range(4))) == [True] * 4
