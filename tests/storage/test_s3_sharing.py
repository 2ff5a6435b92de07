"""Two jobs on one S3 root, and the number of requests. The server is moto's, on loopback."""

import contextlib
import gc

import pytest

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, KeepEvery, KeepLast
from layerzero_ckpt.errors import Superseded
from layerzero_ckpt.io import s3
from tests.rigs.stamped import load, save, stamped

s3fs = pytest.importorskip("s3fs")
pytest.importorskip("moto")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3 sharing")]
ANOTHER_JOB = {"storage_options": {"default_cache_type": "none"}}  # with other options it shares nothing with ours


@pytest.fixture
def bucket(s3_server, monkeypatch):
    yield f"s3://{s3_server.new_bucket(monkeypatch)}"
    s3fs.S3FileSystem.clear_instance_cache()


def save_stamp(saver, iteration, stamp):
    saver.save(iteration, stamped(stamp), state={"stamp": stamp})


def stamp_in(root, iteration=None):
    checkpoint = layerzero_ckpt.open(root, iteration)
    stamp = checkpoint.state["stamp"]
    for name, tensor in stamped(stamp).state_dict().items():
        assert checkpoint.read(name).equal(tensor)
    return stamp


@pytest.mark.parametrize(
    ("stalled", "iteration", "newer_saves", "expected", "mode"),
    [
        ("create_multipart_upload model_0.pt", 2, (2,), {None: 72}, "plain"),
        ("put_object manifest.json", 2, (2,), {None: 72}, "plain"),
        ("put_object manifest.json", 1, (3,), {None: 73, 1: 1}, "plain"),
        ("put_object iteration.txt", 2, (3,), {None: 73}, "plain"),
        ("put_object iteration.txt", 2, (3,), {None: 73}, "bare etags"),
        ("delete_object manifest.json", 2, (1,), {None: 71}, "plain"),
    ],
)
def test_a_job_that_stalls_after_its_check_undoes_nothing(
    stalled, iteration, newer_saves, expected, mode, bucket, s3_server, monkeypatch, caplog
):
    def request(path, method, real=s3.request, **arguments):
        stalled_method, ending = stalled.split()
        if method == stalled_method and path.path.endswith(ending):
            monkeypatch.setattr(s3, "request", real)
            with Checkpointer(bucket, **ANOTHER_JOB) as newer:
                newer.load(stamped(-1))
                for each in newer_saves:
                    save_stamp(newer, each, 70 + each)
        return real(path, method, **arguments)

    with s3_server.mode(mode), Checkpointer(bucket, keep=KeepLast(1)) as older:
        save_stamp(older, 1, 1)
        older._run.settle()
        monkeypatch.setattr(s3, "request", request)
        is_in_pruning = stalled.startswith("delete")
        with contextlib.nullcontext() if is_in_pruning else pytest.raises(Superseded):
            save_stamp(older, iteration, 50)
    assert {each: stamp_in(bucket, each) for each in expected} == expected
    assert "does not honour" not in caplog.text


@pytest.mark.parametrize("mode", ["ignores conditions", "rejects conditions", "no etag matches"])
def test_a_store_without_conditions_is_named_and_still_fenced(mode, bucket, s3_server, caplog):
    with s3_server.mode(mode), Checkpointer(bucket, keep=KeepLast(1)) as older:
        save_stamp(older, 1, 1)
        save_stamp(older, 2, 2)
        older._run.settle()
        save(bucket, 3, **ANOTHER_JOB)
        with pytest.raises(Superseded):
            save_stamp(older, 3, 50)
    assert caplog.text.count("does not honour all conditional writes") == 1
    assert stamp_in(bucket) == 3 and not s3fs.S3FileSystem().exists(f"{bucket}/iter_0000001")


@pytest.mark.parametrize("keep", [None, [KeepLast(1), KeepEvery(10)]], ids=["all", "milestones"])
def test_requests_do_not_grow_with_the_old_checkpoints(keep, bucket, s3_server, caplog):
    def requests_of_a_new_job(first):
        """Its first save, and two later ones of which the last prunes."""
        gc.collect()  # else it may inherit what the last one knew of the root
        before = len(s3_server.requests())
        save(bucket, first, first + 1, first + 2, keep=keep)
        return len(s3_server.requests()) - before

    save(bucket, 10, 11, keep=keep)
    few = requests_of_a_new_job(20)
    save(bucket, *range(30, 70, 10), 101, keep=keep)
    assert requests_of_a_new_job(200) == few
    assert stamp_in(bucket, 10) == 10 and not caplog.text


def test_a_root_on_s3_has_a_local_tier(bucket, tmp_path):
    with Checkpointer(bucket, local=tmp_path) as saver:
        for iteration, tier in enumerate(["local", "durable", "local"]):
            saver.save(iteration, stamped(iteration), state={"stamp": iteration}, tier=tier)
    assert [load(bucket, local=local) for local in (tmp_path, tmp_path / "empty")] == [2, 1]
