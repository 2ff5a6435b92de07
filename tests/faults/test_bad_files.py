"""Damage is reported with the file and the tensor, by load, convert and verify. So are things as people type them."""

import os
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError, CorruptCheckpoint
from tests.rigs.plain import assert_same, cli, flip_bit, job, train
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import load, save

SAMPLES = Path(__file__).parents[1] / "data/mindspeed"
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    root = tmp_path_factory.mktemp("ours")

    def run():
        model, optimizer = job("fsdp2")
        with Checkpointer(root) as saver:
            for step in (1, 2, 3):
                train(model, optimizer, 1)
                saver.save(step, model, optimizer)

    run_ranks(2, run)
    return root


def model_like(checkpoint):
    root = nn.Module()
    for name in checkpoint.names():
        *path, leaf = name.split(".")
        module = root
        for piece in path:
            module = module._modules.setdefault(piece, nn.Module())
        module.register_parameter(leaf, nn.Parameter(torch.zeros(checkpoint.info(name).shape)))
    return root


DAMAGE = {
    "missing": (lambda file, _: file.unlink(), "the file is missing"),
    "empty": (lambda file, _: file.write_bytes(b""), "the file is empty"),
    "cut": (lambda file, _: os.truncate(file, file.stat().st_size // 2), "cut short"),
    "duplicated": (lambda file, _: shutil.copy(file.with_name("model_0.pt"), file), "duplicate of model_0.pt"),
    "foreign": (lambda file, other: shutil.copy(other, file), "foreign file"),
    "unrelated": (lambda file, _: torch.save({"a": torch.ones(3)}, file), "foreign file"),
    "lfs": (lambda file, _: file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n"), "Git LFS"),
}


@pytest.mark.parametrize("damage", [*DAMAGE, "bit"])
@pytest.mark.parametrize("writer", ["ours", "mindspeed"])
def test_load_convert_and_verify_name_the_file(writer, damage, ours, tmp_path):
    source = ours if writer == "ours" else SAMPLES / "a_dp2"
    other = ours / "iter_0000002/model_1.pt" if writer == "ours" else SAMPLES / "h_fp16/iter_0000003/model_1.pt"
    root = Path(shutil.copytree(source, tmp_path / "run"))
    file, checkpoint = root / "iter_0000003/model_1.pt", layerzero_ckpt.open(source)
    if damage == "bit":
        expected = "blocks.1.down.weight" if writer == "ours" else "decoder.layers.2.mlp.linear_fc2.weight"
        flip_bit(file, checkpoint.read(expected)[-1])
    else:
        harm, expected = DAMAGE[damage]
        harm(file, other)

    with Checkpointer(root) as saver, pytest.raises(CorruptCheckpoint) as caught:
        saver.load(model_like(checkpoint), weights_only=True)
    converted, verified = cli("convert", root, tmp_path / "out.safetensors"), cli("verify", root)
    assert converted[0] == verified[0] == 1 and os.listdir(tmp_path) == ["run"]
    for message, flag in (
        (str(caught.value), "iteration=2"),
        (converted[2], "--iteration 2"),
        (verified[1], "--iteration 2"),
    ):
        assert "model_1.pt" in message and expected in message
        assert (flag if writer == "ours" else "no earlier good checkpoint") in message


def test_verify_lists_every_problem_and_the_advice_skips_a_damaged_predecessor(ours, tmp_path):
    root = Path(shutil.copytree(ours, tmp_path / "run"))
    (root / "iter_0000003/model_0.pt").unlink()
    for iteration, name, part in (
        (3, "patch.weight", "model"),
        (3, "embed.weight", "exp_avg"),
        (2, "patch.weight", "model"),
    ):
        flip_bit(root / f"iter_000000{iteration}/model_1.pt", layerzero_ckpt.open(ours, iteration).read(name, part)[-1])
    status, report, _ = cli("verify", root, "--json")
    assert status == 1 and len(report["problems"]) == 3 and "--iteration 1" in report["advice"]
    assert "patch.weight (model)" in report["problems"][1] and "embed.weight (exp_avg)" in report["problems"][2]


@pytest.mark.parametrize("name", ["model_0.pt", "manifest.json"])
def test_verify_notices_any_bit_and_a_load_never_gives_a_wrong_value(name, tmp_path):
    save(tmp_path, 1, size=50)
    file, rng = tmp_path / "iter_0000001" / name, random.Random(0)
    good = file.read_bytes()
    for at in rng.sample(range(len(good) - 1), 60):
        file.write_bytes(good[:at] + bytes([good[at] ^ 1 << rng.randrange(8)]) + good[at + 1 :])
        assert cli("verify", tmp_path)[0] == 1
        try:
            assert load(tmp_path, 50) == 1  # only padding between the tensors may go unread
        except CheckpointError as error:
            assert name in str(error)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_a_file_runs_and_unknown_classes_become_inert(tmp_path):
    root = Path(shutil.copytree(SAMPLES / "q_weights_only", tmp_path / "run"))
    torch.save({"weight": torch.ones(2), "trap": Trap(tmp_path / "ran")}, tmp_path / "full.pt")
    pickle.loads(pickle.dumps(Trap(tmp_path / "control")))
    assert layerzero_ckpt.open(tmp_path / "full.pt").names() == ["weight"]
    assert repr(layerzero_ckpt.open(root).args.model_type) == "megatron.core.enums.ModelType(1)"
    assert (tmp_path / "control").exists() and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("path", ["../iter_0000001/model_0.pt", "/etc/hostname", "a/../../x", "memory://x", ""])
def test_a_path_in_a_manifest_cannot_leave_the_folder(path, tmp_path):
    save(tmp_path, 1, 2)
    manifest = tmp_path / "iter_0000002/manifest.json"
    manifest.write_text(manifest.read_text().replace('"model_0.pt"', f'"{path}"'))
    with pytest.raises(CorruptCheckpoint, match="leads outside"):
        layerzero_ckpt.open(tmp_path)


def test_a_later_format_version_asks_for_an_upgrade(tmp_path):
    save(tmp_path, 1)
    manifest = tmp_path / "iter_0000001/manifest.json"
    manifest.write_text(manifest.read_text().replace('"version":2', '"version":3'))
    with pytest.raises(CheckpointError, match=r"version 3.*Upgrade"):
        load(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        b"100\r\n",
        b"\xef\xbb\xbf100",
        b"  100 \n\n",
        b"0000100",
        b"iter_0000100",
        b"iter_0000100/\n",
        "100\r\n".encode("utf-16"),
        "\uff11\uff10\uff10".encode(),
    ],
)
def test_a_tracker_as_people_type_it(text, tmp_path, caplog):
    save(tmp_path, 100, 200)
    (tmp_path / TRACKER).write_bytes(text)
    assert load(tmp_path) == 100
    assert "iter_0000200 is later" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("300", "iter_0000300, which is gone"),
        ("release", "release, which is gone"),
        ("", "not an iteration"),
        ("1e2", "not an iteration"),
        ("-1", "not an iteration"),
    ],
)
def test_a_tracker_that_cannot_be_followed_is_an_error(text, cause, tmp_path):
    save(tmp_path, 100)
    (tmp_path / TRACKER).write_text(text)
    with pytest.raises(CheckpointError, match=cause):
        load(tmp_path)
    assert load(tmp_path, iteration=100) == 100


def test_paths_as_people_type_and_copy_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save("~/检查点 [1] run/", 100, 200)
    root = (tmp_path / "检查点 [1] run").rename(tmp_path / "renamed *")
    shutil.copytree(root / "iter_0000200", root / "iter_0000300.bak")
    for stray in (
        "iter_0000400",
        "notes.txt",
        "iter_0000200/.DS_Store",
        "iter_0000200/model_0.pt.bak",
        "iter_0000200/._model_0.pt",
    ):
        (root / stray).write_text("stray")
    (root / "iter_0000200/model_0.pt").rename(tmp_path / "blob")
    (root / "iter_0000200/model_0.pt").symlink_to("../../blob")
    (tmp_path / "link").symlink_to(root)
    assert [load(path) for path in (f"{root}/", "~/link", f"file://{root}", root / "iter_0000300.bak")] == [200] * 4
    (root / TRACKER).unlink()
    assert load(root) == 200
    (root / "iter_0000100").rename(root / "release")
    (root / TRACKER).write_text("release\n")
    assert load(root) == 100
    save(root, 200, resume=True)
    assert (root / "iter_0000200/.DS_Store").exists() and (tmp_path / "blob").exists()


@pytest.mark.parametrize("content", ["iter_0000005/weights.bin", "global_step5/mp_rank_00.pt", "last.ckpt"])
def test_a_checkpoint_that_cannot_be_read_never_starts_a_new_run(content, tmp_path):
    (tmp_path / "train.log").touch()
    assert load(tmp_path) is None
    (tmp_path / content).parent.mkdir(exist_ok=True)
    (tmp_path / content).write_text("?")
    with pytest.raises(CheckpointError, match=content.partition("/")[0]):
        load(tmp_path)


def test_an_incomplete_newest_mindspeed_folder_is_an_error_that_names_the_one_before(tmp_path):
    for name in ("iter_0000003", "iter_0000006"):
        shutil.copytree(SAMPLES / "a_dp2/iter_0000003", tmp_path / name)
    (tmp_path / "iter_0000006/model_1.pt").unlink()
    with pytest.raises(CorruptCheckpoint, match="iteration=3"):
        layerzero_ckpt.open(tmp_path)
    name = "decoder.final_layernorm.weight"
    assert_same(
        layerzero_ckpt.open(tmp_path, 3).read(name), load_file(SAMPLES / "a_dp2/expected.safetensors")[f"model.{name}"]
    )
