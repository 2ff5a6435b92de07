"""Seeded fuzzing of the parsers: any input gives a result or a CheckpointError. FUZZ_ROUNDS makes it longer."""

import contextlib
import json
import os
import pickle
import random
import resource
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from zlib_ng.zlib_ng import crc32

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError, CorruptCheckpoint
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.serialization.unpickler import unpickle
from tests.rigs.plain import job, train
from tests.rigs.ranks import run_ranks

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
SAMPLE = Path(__file__).parents[1] / "data/mindspeed/m_npu27_pickle/iter_0000003"
ODD = [None, True, -1, 0, 1, 7, 2**31, 2**70, 0.5, "", "x", "../x", [], [0], [[]], [[0], [1]], {}, {"a": 1}]

pytestmark = pytest.mark.slow


def mutated(data, rng, start=0):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(start, len(data) - 1), len(data))
        other = rng.randrange(len(data))
        size, new = rng.choice(
            [(1, rng.randbytes(1))] * 4 + [(4, b"\xff" * 4), (4, bytes(4)), (3, b""), (0, data[other : other + 9])]
        )
        data[at : at + size] = new
    return bytes(data)


def use(source):
    with contextlib.suppress(CheckpointError):
        checkpoint = layerzero_ckpt.open(source)
        _ = checkpoint.args, checkpoint.state
        for part in checkpoint.parts:
            for name in checkpoint.names(part)[:4]:
                checkpoint.read(name, part)
        return True
    return False


def test_manifest_with_a_valid_checksum(tmp_path):
    model, optimizer = job()
    train(model, optimizer, 1)
    with Checkpointer(tmp_path) as saver:
        file = Path(saver.save(1, model, optimizer)) / "manifest.json"
    good, outcomes = file.read_text(), set()
    for seed in range(ROUNDS):
        rng, body = random.Random(seed), json.loads(good)
        del body["crc"]
        node, key = body, rng.choice([*body, *["contents"] * 12])
        while isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85:
            node = node[key]
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        node[key] = rng.choice(ODD)
        file.write_text(json.dumps({**body, "crc": crc32(json.dumps(body, separators=(",", ":")).encode())}))
        outcomes.add(use(tmp_path))
    assert outcomes == {True, False}


def test_zip_directory(tmp_path):
    tensors = {f"w{i}": torch.arange(5.0) + i for i in range(4)}
    torch.save(tensors, tmp_path / "f.pt")
    good, refused = (tmp_path / "f.pt").read_bytes(), 0
    for seed in range(3 * ROUNDS):
        (tmp_path / "f.pt").write_bytes(mutated(good, random.Random(seed), good.index(b"PK\1\2") * (seed % 3 > 0)))
        try:
            checkpoint = layerzero_ckpt.open(tmp_path / "f.pt")
            found = {name: checkpoint.read(name) for name in checkpoint.names()}
        except CheckpointError:
            refused += 1
        else:
            torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert refused > ROUNDS


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_unpickler(protocol):
    shared = [1.5, "é"]
    value = {
        "a": [shared, shared, (), (1,), (1, 2, 3, 4)],
        (1, 2): {3, -(2**70)},
        "b": b"\xff",
        "c": frozenset([None, True]),
    }
    good = pickle.dumps({**value, "numpy": np.float32(2), "size": torch.Size([2])}, protocol)
    assert unpickle(good, "f") == pickle.loads(good)
    for seed in range(10 * ROUNDS):
        with contextlib.suppress(CorruptCheckpoint):
            repr(unpickle(mutated(good, random.Random(seed)), "f"))


def test_mindspeeds_pickle_with_a_valid_checksum(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "run")
    with zipfile.ZipFile(SAMPLE / "model_0.pt") as original:
        records = {name: original.read(name) for name in original.namelist()}
    outcomes = set()
    for seed in range(ROUNDS // 2):
        with zipfile.ZipFile(tmp_path / "run/model_0.pt", "w") as archive:
            for name, data in records.items():
                start = data.find(b"checkpoint_version") * (seed % 4 > 0)
                archive.writestr(name, mutated(data, random.Random(seed), start) if name.endswith(".pkl") else data)
        outcomes.add(use(tmp_path / "run"))
    assert outcomes == {True, False}


BOMBS = {
    "huge string": b"\x80\x04\x8d" + struct.pack("<Q", 1 << 60),
    "huge bytearray": b"\x80\x05\x96" + struct.pack("<Q", 1 << 36),
    "deep list": b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".",
    "deep key": b"\x80\x02})" + b"\x85" * 500_000 + b"Ns.",
    "open marks": b"\x80\x02" + b"(" * 10_000_000,
    "doubling": b"\x80\x02]" + b"q\x00h\x00\x86" * 60 + b".",
    "doubling key": b"\x80\x02})" + b"q\x00h\x00\x86" * 60 + b"Ns.",
    "cycle": b"\x80\x02]q\x00h\x00a.",
    "many sets": b"\x80\x04]" + b"\x8fa" * 20_000_000 + b".",
    "call for memory": b"\x80\x02c__builtin__\nbytes\n\x8a\x05\x00\x00\x00\x00\x10\x85R.",
}


def test_bombs_are_refused_under_a_memory_cap(tmp_path):
    def run():
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30),) * 2)
        for name, bomb in BOMBS.items():
            with pytest.raises(CorruptCheckpoint, match=r"limit|cut short|positional") as caught:
                unpickle(bomb, name)
            assert "MemoryError" not in repr(caught.value.__context__)
        assert unpickle(b"\x80\x02K\x07r\xff\xff\xff\xff.", "huge memo index") == 7

        torch.save({}, tmp_path / "model_0.pt")
        data = bytearray((tmp_path / "model_0.pt").read_bytes())
        struct.pack_into("<3Q", data, data.index(b"PK\6\6") + 24, *[1 << 40] * 3)
        (tmp_path / "model_0.pt").write_bytes(data)
        with pytest.raises(CorruptCheckpoint, match="over the limit"):
            Archive(locate(tmp_path / "model_0.pt"))
        for content in ("[" * 1_000_000, '{"a":' * 500_000, "[" + "[]," * 10_000_000):
            (tmp_path / "manifest.json").write_text(content)
            with pytest.raises(CorruptCheckpoint, match=r"limit|recursion"):
                layerzero_ckpt.open(tmp_path)
        os.truncate(tmp_path / "manifest.json", 1 << 36)
        with pytest.raises(CorruptCheckpoint, match="over the limit"):
            layerzero_ckpt.open(tmp_path)

    run_ranks(1, run)
