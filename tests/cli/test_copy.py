"""`copy`. Each expected byte comes from the source's files, and each resume from a real load."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from layerzero_ckpt import Checkpointer, KeepLast
from layerzero_ckpt.io import local
from layerzero_ckpt.run import folder_copy
from tests.rigs.plain import cli
from tests.rigs.ranks import RanksFailed, run_ranks
from tests.rigs.stamped import iterations, load, save, stamped

DATA = Path(__file__).parents[1] / "data"
TRACKER = "latest_checkpointed_iteration.txt"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 3] ^= 1
    file.write_bytes(data)


@pytest.fixture
def run(tmp_path):
    save(tmp_path / "run", 1, 2, 3)
    return tmp_path / "run"


@pytest.mark.parametrize(
    "sample", ["format_1/pytorch", "format_2/pytorch", "programs/llm_tp2", "programs/mm_fsdp2", "programs/mm_layerzero"]
)
def test_a_root_of_any_format_arrives_byte_for_byte(sample, tmp_path):
    assert cli("copy", DATA / sample, tmp_path / "copy")[0] == 0
    expected = contents(DATA / sample)
    expected.setdefault(TRACKER, b"1")
    assert contents(tmp_path / "copy") == expected
    assert not list(tmp_path.rglob(".[wcu]*"))


def test_a_file_and_a_folder_that_are_no_iterations(run, tmp_path):
    file = DATA / "format_2/base.safetensors"
    assert cli("copy", file, tmp_path / "new/w.safetensors")[0] == 0
    assert contents(tmp_path / "new") == {"w.safetensors": file.read_bytes()}
    (run / "iter_0000002").rename(tmp_path / "best")
    (tmp_path / "empty").mkdir()
    assert cli("copy", tmp_path / "best", tmp_path / "empty")[0] == 0
    assert contents(tmp_path / "empty") == contents(tmp_path / "best")
    status, _, errors = cli("copy", tmp_path / "best", tmp_path / "new")
    assert status == 2 and "no good copy" in errors and os.listdir(tmp_path / "new") == ["w.safetensors"]


def test_the_tracker_follows_the_source_and_never_goes_back(run, tmp_path):
    copy = tmp_path / "copy"
    assert cli("copy", run, copy, "--iteration", 2)[0] == 0 and iterations(copy) == [2]
    status, _, errors = cli("copy", run / "iter_0000001", copy)
    assert status == 0 and "still takes iteration 2" in errors and load(copy) == 2
    (run / "notes.txt").write_text("kept")
    status, result, _ = cli("copy", run, copy, "--json")
    assert {Path(each["path"]).name for each in result["copies"] if each["written"]} == {"iter_0000003", "notes.txt"}
    assert status == 0 and contents(copy) == contents(run)

    (run / TRACKER).write_text("1")
    assert cli("copy", run, copy)[0] == cli("copy", run, tmp_path / "rewound")[0] == 0
    assert (load(copy), load(tmp_path / "rewound")) == (3, 1)
    (copy / TRACKER).unlink()  # then the highest counts
    assert cli("copy", run, copy)[0] == 0 and load(copy) == 3


def test_a_kill_at_any_rename_leaves_no_half_checkpoint_and_the_same_command_goes_on(tmp_path):
    run = tmp_path / "run"
    run_ranks(2, lambda: save(run, 1))
    sizes = [len(data) for path, data in sorted(contents(run).items(), reverse=True) if path != TRACKER]

    def killed_at(number, copy):
        renames = []

        def replace(source, target, real=os.replace):
            if len(renames) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            renames.append(real(source, target))

        os.replace = replace
        cli("copy", run, copy)

    # The mark, two rank files, the manifest and the tracker.
    for number, left in enumerate([sum(sizes), sum(sizes), sizes[0] + sizes[2], sizes[2], 0]):
        copy = tmp_path / f"copy{number}"
        with pytest.raises(RanksFailed, match="SIGKILL"):
            run_ranks(1, lambda: killed_at(number, copy))  # noqa: B023
        assert cli("list", copy, "--json")[1]["current"] == (None if left else 1)
        status, result, _ = cli("copy", run, copy, "--json")
        assert (status, result["copies"][0]["written"]) == (0, left)
        assert contents(copy) == contents(run) and sorted(os.listdir(copy)) == sorted(os.listdir(run))


@pytest.mark.parametrize("sample", ["format_2/pytorch", "programs/llm_tp2"])
def test_a_disk_that_stores_other_bytes_is_found_out(sample, tmp_path, monkeypatch):
    def put(self, number, buffer, size, real=local._LocalFile.put):
        if size > 1000:
            buffer[size // 3] ^= 1
        real(self, number, buffer, size)

    monkeypatch.setattr(local._LocalFile, "put", put)
    status, _, errors = cli("copy", DATA / sample, tmp_path)
    assert status == 1 and "has come back different" in errors
    assert cli("list", tmp_path, "--json")[1]["current"] is None
    monkeypatch.undo()
    notes = next(tmp_path.iterdir()) / "notes.txt"
    notes.touch()
    assert "which the source lacks" in cli("copy", DATA / sample, tmp_path)[1] and notes.exists()


def test_a_damaged_source_is_reported_and_the_others_are_copied(run, tmp_path):
    flip_a_bit(run / "iter_0000003/model_0.pt")
    status, text, _ = cli("copy", run, tmp_path / "copy")
    assert status == 1 and f"NOT copied: {run}/iter_0000003/model_0.pt" in text
    assert load(tmp_path / "copy") == 2

    shutil.copytree(DATA / "programs/llm_tp2", tmp_path / "stock")
    flip_a_bit(tmp_path / "stock/iter_0000001/mp_rank_01/model_optim_rng.pt")
    assert cli("copy", tmp_path / "stock", tmp_path / "stock copy")[0] == 1 and not contents(tmp_path / "stock copy")


def test_nothing_in_the_destination_is_replaced_or_taken_on_trust(run, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(run, copy)
    flip_a_bit(copy / "iter_0000001/model_0.pt")
    save(run, 3, resume=True)
    before = contents(copy)
    status, result, _ = cli("copy", run, copy, "--json")
    problems = {Path(each["path"]).name: each["problem"] for each in result["copies"]}
    assert status == 1 and contents(copy) == before and problems["iter_0000002"] is None
    assert "checksum mismatch" in problems["iter_0000001"] and "another save" in problems["iter_0000003"]


def test_the_source_another_run_and_a_running_job_are_refused(run, tmp_path):
    (tmp_path / "link").symlink_to(run)
    for destination in (tmp_path / "link", run / "iter_0000003/inner"):
        assert "is the source, or lies in it" in cli("copy", run, destination)[2]
    assert "Name the root" in cli("copy", run, tmp_path / "copy/iter_0000003")[2]
    with Checkpointer(tmp_path / "other") as other:
        other.save(0, torch.nn.Linear(2, 2))
        assert "A job is saving" in cli("copy", run, tmp_path / "other")[2]
        other.save(1, torch.nn.Linear(2, 2))
    before = contents(tmp_path / "other")
    status, _, errors = cli("copy", run, tmp_path / "other")
    assert status == 2 and "another run" in errors and contents(tmp_path / "other") == before


def before_each_write(monkeypatch, action):
    def write(file, target, progress, real=folder_copy._write):
        action(file.location)
        real(file, target, progress)

    monkeypatch.setattr(folder_copy, "_write", write)


def test_a_job_that_starts_in_the_destination_keeps_its_tracker(run, tmp_path, monkeypatch):
    copy = tmp_path / "copy"
    cli("copy", run, copy, "--iteration", 1)
    before_each_write(monkeypatch, lambda file: file.name == "manifest.json" and save(copy, 9, resume=True))
    status, _, errors = cli("copy", run, copy, "--iteration", 2)
    assert status == 1 and "A newer job" in errors and load(copy) == 9


def test_the_sources_job_may_prune_and_replace_meanwhile(run, tmp_path, monkeypatch):
    def go_on(file):
        if file.parent.name == "iter_0000001":
            save(run, 4, resume=True, keep=[KeepLast(3)])
        elif file.parent.name == "iter_0000004" and file.name == "manifest.json":
            save(run, 4, resume=True)

    before_each_write(monkeypatch, go_on)
    assert cli("copy", run, tmp_path / "copy")[0] == 0 and load(tmp_path / "copy") == 3
    assert cli("copy", run, tmp_path / "copy")[0] == 1 and load(tmp_path / "copy") == 3
    assert cli("copy", run, tmp_path / "copy", "--iteration", 3)[0] == cli("verify", tmp_path / "copy", "--all")[0] == 0


def test_a_base_in_the_root_goes_along(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    with Checkpointer(tmp_path / "run") as saver:
        saver.save(1, model)
        model[0].requires_grad_(False)
        saver.load(model)
        saver.save(2, model, only_trainable=True)
    assert cli("copy", tmp_path / "run", tmp_path / "copy", "--iteration", 2)[0] == 0
    assert contents(tmp_path / "copy") == contents(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    again = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 2))
    with Checkpointer(tmp_path / "copy") as saver:
        assert saver.load(again).iteration == 2
    assert again[0].weight.equal(model[0].weight)


@pytest.mark.slow
def test_to_a_bucket_and_back_with_a_break(s3_server, tmp_path, monkeypatch):
    def interrupt(file):
        if file.name == "manifest.json":
            raise KeyboardInterrupt

    run, url = tmp_path / "run", f"s3://{s3_server.new_bucket(monkeypatch)}/run"
    save(run, 1)
    with monkeypatch.context() as patches:
        before_each_write(patches, interrupt)
        assert cli("copy", run, url)[0] != 0
    assert load(url) is None
    status, result, _ = cli("copy", run, url, "--json")
    assert (status, result["copies"][0]["written"]) == (0, (run / "iter_0000001/manifest.json").stat().st_size)
    with Checkpointer(url) as saver:  # a save that replaces another lies in a subfolder
        saver.load(stamped(-1))
        saver.save(1, stamped(7), state={"stamp": 7})
    assert cli("copy", url, tmp_path / "back")[0] == 0 and load(tmp_path / "back") == 7
