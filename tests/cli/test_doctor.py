"""What `doctor` finds, and its report. Its runs under torchrun and on a device are with those tests."""

import json
import os
import threading

import pytest

from layerzero_ckpt.cli import hardware
from layerzero_ckpt.engine.save import file_copies
from layerzero_ckpt.errors import StorageError
from tests.rigs.plain import cli
from tests.rigs.ranks import run_ranks

SECRET = "dummy-secret-4711"


def test_the_cores_of_our_threads_stand_beside_the_main_threads(tmp_path, monkeypatch):
    def cores(pid):
        return {5} if threading.current_thread() is threading.main_thread() else {0, 1, 2, 4, 6, 7}

    monkeypatch.setattr(hardware, "os", type("os", (), {"sched_getaffinity": cores}))
    monkeypatch.setenv("CPU_AFFINITY_CONF", "2")
    monkeypatch.setenv("HF_TOKEN", SECRET)
    status, text, _ = cli("doctor", tmp_path / "ckpt", "--size", 1, "--report", tmp_path / "report")
    assert status == 0 and "5 for training, 0-2,4,6-7 for our threads" in text and "not tried" in text
    report = json.loads((tmp_path / "report").read_text())
    assert report["hardware"][0]["cores"] == {"main_at_start": "5", "main": "5", "background": "0-2,4,6-7"}
    assert report["settings"]["CPU_AFFINITY_CONF"] == "2" and SECRET not in str(report)
    assert report["error"] is None and os.listdir(tmp_path) == ["report"]


def test_the_report_of_a_failure_tells_how_far_it_came_and_holds_no_secret(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise StorageError(f"key {SECRET} is refused at https://user:password@store.localhost/b?Signature=abc")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setattr("layerzero_ckpt.pytorch.checkpointer.Checkpointer.save_async", fail)
    assert cli("doctor", tmp_path, "--size", 1, "--report", tmp_path / "report")[0] == 1
    report = json.loads((tmp_path / "report").read_text())
    assert report["error"] == "StorageError: key $AWS_SECRET_ACCESS_KEY is refused at https://store.localhost/b"
    assert list(report["seconds"]) == ["save", "load"]


def test_replicas_that_are_never_written_are_found_out(tmp_path):
    def doctor():
        file_copies.FileCopier.copy = lambda *arguments: None
        return cli("doctor", tmp_path, "--size", 1, "--replica-folder", tmp_path)

    for status, _, errors in run_ranks(2, doctor, timeout=60):
        assert status == 1 and "The local save is lost" in errors
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "expected"), [("bare etags", [True, True, True]), ("no etag matches", [True, False, True])]
)
def test_the_conditions_that_a_store_honours(mode, expected, s3_server, monkeypatch, tmp_path):
    bucket = s3_server.new_bucket(monkeypatch)
    monkeypatch.setattr("layerzero_ckpt.cli.trial._Trial.save_and_load", lambda *arguments: None)
    with s3_server.mode(mode):
        status, result, _ = cli("doctor", f"s3://{bucket}", "--size", 1, "--json", "--report", tmp_path / "report")
    assert status == 0 and result["conditions"] == dict(zip(["create", "replace", "delete"], expected))
    assert len(json.loads((tmp_path / "report").read_text())["warnings"]) == (not all(expected))
