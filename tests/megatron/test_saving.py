"""Background saves, ways of stopping, and retention."""

import functools
import os
import signal

import pytest
import torch

import layerzero_ckpt
from tests.megatron.support import DISTOPT, TRACKER, iterations
from tests.rigs.ranks import RanksFailed
from tests.rigs.runs import PARTS, assert_exact_resume, assert_same_parts


def assert_stored(root, step, run):
    with layerzero_ckpt.open(root, step) as checkpoint:
        assert checkpoint.args.consumed_train_samples == 8 * step
        stored = {part: {n: checkpoint.read(n, part) for n in checkpoint.names(part)} for part in checkpoint.parts}
    assert_same_parts(stored, run.state(step), PARTS)


@pytest.mark.parametrize("flags", [f"--bf16 {DISTOPT}", "--fsdp 1 --ema"])
def test_background_saves_hold_their_own_step_and_resume_bit_for_bit(megatron, unbroken, tmp_path, flags):
    base = unbroken(flags).run
    run = megatron.run(f"{flags} --async-save --save {tmp_path} --save-interval 1")
    assert run.losses == base.losses
    assert run.log.count("Saved iteration") == 6
    for step in (1, 3, 6):
        assert_stored(tmp_path, step, base)
    assert_exact_resume(megatron.run(f"{flags} --async-save --load {tmp_path} --ckpt-step 3"), base)


def hold_the_writer(job, root):
    """The disk takes until step 5 has run, so that step's look at the tracker cannot race with the save."""
    import threading

    released, real = threading.Event(), os.fsync

    def fsync(descriptor):
        assert threading.current_thread() is threading.main_thread() or released.wait(60)
        real(descriptor)

    def after_step(step):
        job.record.notes[step] = (root / TRACKER).exists()
        if step == 3:
            os.fsync = fsync
        if step == 5:
            released.set()

    job.after_step = after_step


def test_training_goes_on_while_a_background_save_is_written(megatron, unbroken, tmp_path):
    hook = functools.partial(hold_the_writer, root=tmp_path)
    run = megatron.run(f"--async-save --save {tmp_path} --save-interval 3", hook=hook)
    assert [run.ranks[0].notes[step] for step in (4, 5)] == [False, False]
    assert_stored(tmp_path, 3, unbroken().run)


def terminate_one_rank(job):
    job.after_step = lambda step: step == 3 and torch.distributed.get_rank() and os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("mode", ["", "--async-save"])
@pytest.mark.parametrize(("stop", "hook"), [("--exit-interval 3", None), ("--exit-signal-handler", terminate_one_rank)])
def test_a_stopped_job_leaves_a_durable_save(megatron, unbroken, tmp_path, mode, stop, hook):
    """The rig's ranks end with os._exit, so no exit handler can finish the save."""
    run = megatron.run(f"{mode} {stop} --save {tmp_path} --save-interval 2", hook=hook)
    assert run.steps == [1, 2, 3]
    assert (tmp_path / TRACKER).read_text().strip() == "3"
    assert_stored(tmp_path, 3, unbroken().run)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", [1, 2, 3, 4, 5, 6]),
        ("--layerzero-keep-last 2", [5, 6]),
        ("--layerzero-keep-last 2 --layerzero-keep-every 2 --async-save", [2, 4, 5, 6]),
        ("--layerzero-keep-every 4", [4, 6]),
        ("--save-retain-interval 4", [4, 6]),
    ],
)
def test_retention(megatron, tmp_path, flags, kept):
    megatron.run(f"--num-layers 1 --save {tmp_path} --save-interval 1 {flags}")
    assert iterations(tmp_path) == kept


def test_only_the_newest_non_persistent_save_is_kept_and_a_resume_takes_it(megatron, unbroken, tmp_path):
    flags = f"--save {tmp_path} --load {tmp_path} --save-interval 2"
    flags += " --non-persistent-save-interval 1 --non-persistent-ckpt-type global"
    megatron.run(f"{flags} --exit-interval 5")
    assert (iterations(tmp_path), iterations(tmp_path / "non_persistent")) == ([2, 4], [5])
    assert_exact_resume(megatron.run(flags), unbroken().run, start=5)
    assert megatron.run(flags).start == 6


def count_staged_bytes(job):
    from layerzero_ckpt.tensors import devices

    def host_buffer(size, **options):
        job.record.notes["staged"] = job.record.notes.get("staged", 0) + size
        return real(size, **options)

    real, devices.host_buffer = devices.host_buffer, host_buffer


def test_background_saves_into_two_roots_share_one_copy(megatron, tmp_path):
    flags = f"--async-save --save {tmp_path} --save-interval 2"
    one_root = megatron.run(flags, 1, hook=count_staged_bytes)
    flags = f"--async-save --save {tmp_path}/two --save-interval 2 --exit-interval 5"
    flags += " --non-persistent-save-interval 1 --non-persistent-ckpt-type global"
    two_roots = megatron.run(flags, 1, hook=count_staged_bytes)
    assert two_roots.ranks[0].notes["staged"] == one_root.ranks[0].notes["staged"]
    assert_stored(tmp_path / "two", 4, two_roots)
    assert_stored(tmp_path / "two/non_persistent", 5, two_roots)


def test_a_save_folder_that_cannot_be_written_is_reported_at_the_start(megatron, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert str(tmp_path / "file") in megatron.refusal(f"--save {tmp_path}/file/ckpt --save-interval 3")


def test_a_retention_flag_that_cannot_work_is_reported_at_the_start(megatron, tmp_path):
    run = megatron.run(f"--save {tmp_path} --save-interval 3 --layerzero-keep-last 0")
    assert (run.steps, run.ranks[0].exit_status) == ([], 2)
    assert "at least 1" in run.log


def limit_file_size_on_one_rank(job):
    import resource

    def limit(step):
        if step == 3 and torch.distributed.get_rank():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    job.after_step = limit


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_a_failed_write_on_one_rank_stops_all_and_keeps_the_last_checkpoint(megatron, unbroken, tmp_path, mode):
    with pytest.raises(RanksFailed) as caught:
        megatron.run(f"{mode} --save {tmp_path} --save-interval 2", hook=limit_file_size_on_one_rank)
    assert ["model_1.pt" in text for text in caught.value.errors.values()] == [True, True], caught.value
    assert (tmp_path / TRACKER).read_text().strip() == "2"
    assert_stored(tmp_path, 2, unbroken().run)


def terminate_one_rank_while_it_writes(job):
    def pwrite(*arguments, real=os.pwrite):
        os.pwrite = real
        os.kill(os.getpid(), signal.SIGTERM)
        return real(*arguments)

    job.after_step = lambda step: step == 2 and torch.distributed.get_rank() and setattr(os, "pwrite", pwrite)


def test_a_job_that_is_preempted_in_a_save_ends_it_and_resumes_exactly(megatron, unbroken, tmp_path):
    flags = f"--exit-signal-handler --save {tmp_path} --load {tmp_path} --save-interval 2"
    run = megatron.run(flags, hook=terminate_one_rank_while_it_writes)
    assert (run.steps, iterations(tmp_path)) == ([1, 2, 3], [2, 3])
    assert_exact_resume(megatron.run(flags), unbroken().run)


def hold_up_one_rank(job):
    import time

    def pwrite(*arguments, real=os.pwrite):
        os.pwrite = real
        time.sleep(6)
        return real(*arguments)

    job.after_setup = lambda: torch.distributed.get_rank() and setattr(os, "pwrite", pwrite)


def test_a_stuck_rank_is_named_and_given_up_after_the_timeout(megatron, tmp_path):
    with pytest.raises(RanksFailed, match="rank 1 has shown no progress for 4 s") as caught:
        megatron.run(f"--save {tmp_path} --save-interval 1 --layerzero-timeout 4", hook=hold_up_one_rank)
    assert "A save is waiting for rank 1" in caught.value.log


def claim_to_run_on_an_npu(job):
    from layerzero_ckpt.tensors import devices

    devices.in_use = lambda: "npu"
    devices.current = list


def test_streams_of_another_kind_of_device_are_not_restored_though_they_fit(megatron, unbroken):
    run = megatron.run(f"--load {unbroken().halfway} --exit-interval 4", hook=claim_to_run_on_an_npu)
    assert "Each rank gets a new one" in run.log
