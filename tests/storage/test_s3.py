"""Against an S3 server on loopback: MinIO, or the one that S3_TEST_ENDPOINT names in its place, and moto's."""

import os
import signal
import uuid
from pathlib import Path

import pytest
from fsspec.asyn import sync_wrapper
from safetensors.torch import load_file

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError, KeepLast
from layerzero_ckpt.io import remote, s3
from layerzero_ckpt.io.stores import locate
from tests.rigs.bucket import SECRET
from tests.rigs.plain import assert_same, cli
from tests.rigs.ranks import RanksFailed, run_ranks
from tests.rigs.stamped import load, save, stamped

s3fs = pytest.importorskip("s3fs")
pytestmark = pytest.mark.slow


def test_ranks_save_again_prune_and_resume(bucket):
    def run():
        save(bucket.url, 1, 2, 3, keep=[KeepLast(2)])
        with Checkpointer(bucket.url) as saver:
            saver.load(stamped(-1))
            saver.save_async(3, stamped(33), state={"stamp": 33})
        return load(bucket.url), load(bucket.url, iteration=2)

    assert run_ranks(2, run) == [(33, 2)] * 2
    prefix = f"iter_0000003/{layerzero_ckpt.open(bucket.url).metadata.identity.save_id}"
    files = [f"{folder}/model_{rank}.pt" for folder in ("iter_0000002", prefix) for rank in range(2)]
    marks = ["iter_0000002/manifest.json", "iter_0000003/manifest.json", "latest_checkpointed_iteration.txt"]
    assert bucket.objects() == sorted(files + marks)


def test_uploads_are_multipart_and_every_command_takes_a_url(bucket, tmp_path):
    save(bucket.url, 1)
    save(bucket.url, 2, size=5_000_000)
    assert bucket.get("iter_0000002/model_0.pt")["ETag"].strip('"').endswith("-3")
    assert cli("convert", bucket.url, f"{bucket.url}-full/w.safetensors")[0] == 0
    bucket.client.download_file(bucket.name, "my run-full/w.safetensors", str(tmp_path / "w.safetensors"))
    assert_same(load_file(tmp_path / "w.safetensors"), dict(stamped(2, 5_000_000).state_dict()))
    assert cli("diff", bucket.url, tmp_path / "w.safetensors")[0] == cli("verify", bucket.url)[0] == 0
    assert cli("inspect", bucket.url, "--json")[1]["iteration"] == cli("list", bucket.url, "--json")[1]["current"] == 2
    assert cli("copy", bucket.url, f"{bucket.url}-copy", "--iteration", 1)[0] == 0 and load(f"{bucket.url}-copy") == 1
    assert cli("prune", bucket.url, "--keep-last", 1, "--json")[1]["kept"] == [2]
    assert cli("doctor", bucket.url, "--size", 1)[0] == 0
    assert not [key for key in bucket.objects() if "doctor" in key or key.startswith("iter_0000001")]


def test_mindspeeds_files_are_read_from_a_bucket(bucket):
    sample = Path(__file__).parents[1] / "data/mindspeed/q_weights_only"
    for file in sample.glob("iter_*/*"):
        bucket.client.upload_file(str(file), bucket.name, f"my run/{file.relative_to(sample)}")
    assert cli("diff", bucket.url, sample, "*layers.1.*")[0] == 0


def test_listings_are_paged_and_never_cached(bucket):
    root = locate(bucket.url)
    assert root.entries() == {}
    for i in range(1010):
        bucket.client.put_object(Bucket=bucket.name, Key=f"my run/{i}", Body=b"")
    assert len(root.entries()) == 1010


@pytest.mark.parametrize("size", [1, 100 << 30, 4 << 40])
def test_parts_stay_within_s3s_limits(size, bucket):
    upload = s3.Multipart(locate(f"{bucket.url}/file"), size)
    upload.abandon()
    assert 5 << 20 <= upload.chunk_size <= 5 << 30 and 1.05 * size / upload.chunk_size < 10_000
    assert not bucket.uploads()


def interfere(hook, patch=setattr):
    real = s3fs.S3FileSystem._call_s3

    async def call(self, method, *arguments, **options):
        hook(method, options.get("Key", ""))
        return await real(self, method, *arguments, **options)

    patch(s3fs.S3FileSystem, "_call_s3", call)
    patch(s3fs.S3FileSystem, "call_s3", sync_wrapper(call))
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize(
    ("step", "iteration"),
    [
        ("complete_multipart_upload .pt", 2),
        ("put_object .json", 1),
        ("put_object .json", 2),
        ("put_object iteration.txt", 1),
    ],
)
def test_a_kill_leaves_the_last_commit_and_the_next_save_clears_the_rest(step, iteration, bucket):
    def killed():
        method, ending = step.split()
        interfere(
            lambda called, key: called == method and key.endswith(ending) and os.kill(os.getpid(), signal.SIGKILL)
        )
        with Checkpointer(bucket.url) as saver:
            saver.load(stamped(-1))
            saver.save(iteration, stamped(50), state={"stamp": 50})

    run_ranks(1, lambda: save(bucket.url, 1))  # a fork that dropped a client of ours would break its open connections
    with pytest.raises(RanksFailed, match="SIGKILL"):
        run_ranks(1, killed)
    assert load(bucket.url) == (50 if iteration == 1 and "iteration" in step else 1)
    save(bucket.url, 3, keep=[KeepLast(1)], resume=True)
    assert bucket.objects() == [
        "iter_0000003/manifest.json",
        "iter_0000003/model_0.pt",
        "latest_checkpointed_iteration.txt",
    ]
    assert not bucket.uploads()


def test_passing_failures_are_retried_a_bounded_number_of_times(bucket, monkeypatch):
    failures = {"upload_part": 2, "get_object": 2}

    def flaky(method, key):
        if failures.get(method) and key.endswith(".pt"):
            failures[method] -= 1
            raise OSError("Service Unavailable")

    interfere(flaky, monkeypatch.setattr)
    save(bucket.url, 1)
    assert load(bucket.url) == 1 and not any(failures.values())
    failures["upload_part"] = 100
    with pytest.raises(CheckpointError, match=r"cannot write s3://.*model_0\.pt.*Service Unavailable"):
        save(bucket.url, 2)
    assert failures["upload_part"] == 100 - remote.ATTEMPTS and not bucket.uploads() and load(bucket.url) == 1


def test_credentials_reach_no_log_error_or_file(bucket, endpoint, caplog):
    caplog.set_level("INFO", "layerzero_ckpt")
    save(bucket.url, 1, storage_options={"key": "dummy", "secret": SECRET, "endpoint_url": endpoint})
    with pytest.raises(CheckpointError) as caught:
        Checkpointer(f"s3://dummy:{SECRET}@{bucket.name}/run")
    stored = b"".join(bucket.get(key)["Body"].read() for key in bucket.objects())
    assert "Saved iteration 1" in caplog.text and SECRET not in caplog.text + str(caught.value) + str(stored)


@pytest.mark.skipif("S3_TEST_ENDPOINT" in os.environ, reason="some servers create a bucket on its first write")
def test_a_missing_bucket_is_reported_at_the_start(bucket):
    with pytest.raises(CheckpointError, match="cannot be written"):
        Checkpointer(f"s3://{uuid.uuid4().hex}/run")


def test_the_parts_of_a_killed_upload_are_cleared_and_no_others(bucket):
    """MinIO takes the prefix of such a listing for a whole key."""
    for key in ("my run/iter_0000001/model_0.pt", "my run/iter_00000010/model_0.pt"):
        bucket.client.create_multipart_upload(Bucket=bucket.name, Key=key)
    locate(f"{bucket.url}/iter_0000001").abort_uploads()
    assert [upload["Key"] for upload in bucket.uploads()] == ["my run/iter_00000010/model_0.pt"]
