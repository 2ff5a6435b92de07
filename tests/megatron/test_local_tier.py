"""Megatron's own flags for a local tier, without NVIDIA's package. Each rank plays a node, in a folder of its own."""

import functools
import os
import shutil
import threading

import pytest

from tests.megatron.support import DISTOPT, TP2, iterations
from tests.rigs.job import only_setup
from tests.rigs.runs import PARTS, assert_exact_resume, assert_same_parts

LOCAL = "--non-persistent-ckpt-type local --non-persistent-local-ckpt-dir local --non-persistent-save-interval 1"
REPLICAS = "--replication --replication-jump 1 --replication-factor 2"


def be_on_node(folder, nodes, last_step, job):
    """Work on the node's disk, so that relative paths lead there. The job dies in the step after `last_step`."""
    disk = folder / nodes[int(os.environ["RANK"])]
    disk.mkdir(exist_ok=True)
    os.chdir(disk)

    def after_step(step):
        from megatron.training.async_utils import maybe_finalize_async_save

        if step == last_step + 1:
            maybe_finalize_async_save(blocking=True)
            raise SystemExit

    job.after_step = after_step


def train(server, flags, folder, nodes, last_step=6):
    return server.run(flags, len(nodes), hook=functools.partial(be_on_node, folder, nodes, last_step))


@pytest.mark.parametrize("server", ["megatron", pytest.param("older_megatron", marks=pytest.mark.exhaustive)])
def test_the_same_command_resumes_exactly_after_the_first_node_is_lost(server, request, tmp_path):
    server = request.getfixturevalue(server)
    flags = f"{DISTOPT} --save {tmp_path}/root --load {tmp_path}/root --save-interval 2 {LOCAL} {REPLICAS}"
    train(server, flags, tmp_path, "ab", last_step=3)
    assert iterations(tmp_path / "root") == [2]
    resumed = train(server, flags, tmp_path, "xb")
    assert "Taking iteration 3 from the local tier" in resumed.log and "STARTS OVER" not in resumed.log
    assert_exact_resume(resumed, server.trained(DISTOPT, 2).run)


def test_one_node_that_is_left_resumes_on_another_layout_and_ckpt_step_wins(megatron, tmp_path):
    flags = f"--save {tmp_path}/root --load {tmp_path}/root --save-interval 2 --async-save {LOCAL} --replication"
    saved = train(megatron, f"{TP2} {flags}", tmp_path, "ab", last_step=3)
    shutil.rmtree(tmp_path / "a")
    assert_same_parts(train(megatron, flags, tmp_path, "b", last_step=3).state(3), saved.state(3), PARTS)
    assert train(megatron, f"{flags} --ckpt-step 2", tmp_path, "b", last_step=2).start == 2


def test_a_root_on_each_nodes_disk_keeps_replicas_and_changes_layout(megatron, tmp_path):
    flags = f"--save root --load root --save-interval 3 {REPLICAS}"
    saved = train(megatron, f"{TP2} {flags}", tmp_path, "ab", last_step=3)
    assert_same_parts(train(megatron, f"{DISTOPT} {flags}", tmp_path, "xb", 3).state(3), saved.state(3), PARTS)


def die_before_the_last_durable_save(job):
    from megatron.training import training

    real = training.save_checkpoint

    def save_checkpoint(*arguments, **named):
        if named.get("non_persistent_ckpt"):
            return real(*arguments, **named)
        training.maybe_finalize_async_save(blocking=True)
        raise SystemExit

    training.save_checkpoint = save_checkpoint


def test_local_saves_are_not_dropped_silently_end_in_the_root_and_are_no_base(megatron, tmp_path):
    flags = f"--load {tmp_path}/root --save {tmp_path}/root --save-interval 100 {LOCAL}"
    flags += f" --non-persistent-local-ckpt-dir {tmp_path}/local"
    megatron.run(flags, 1, hook=die_before_the_last_durable_save)
    assert "a run that this job does not continue" in megatron.refusal(f"{flags} --finetune", 1)
    assert megatron.run(flags, 1).steps == [6] and iterations(tmp_path / "root") == [6]
    tuned = megatron.run(f"{flags} --finetune --save {tmp_path}/next", 1, hook=only_setup)
    assert f"{tmp_path}/root/iter_0000006" in tuned.log and "from the local tier" not in tuned.log


def test_a_job_without_the_tier_stops_before_it_overtakes_a_local_save(megatron, tmp_path):
    flags = f"--save {tmp_path}/root --load {tmp_path}/root --save-interval 2"
    train(megatron, f"{flags} {LOCAL}", tmp_path, "a", last_step=3)
    assert "iteration 3 into its local tier" in megatron.refusal(flags, 1)
    assert megatron.run(f"{flags} --ckpt-step 2", 1, hook=only_setup).start == 2


def hold_up_the_root(folder, job):
    """The durable save of step 2 is written only in step 4, and is given no time to end before that."""
    from layerzero_ckpt.megatron import job as our_job

    be_on_node(folder, "ab", 6, job)
    our_job._GRACE_SECONDS = 0
    gate, real = threading.Event(), os.pwrite

    def pwrite(fd, *arguments):
        if "/root/.iter_0000002" in os.readlink(f"/proc/self/fd/{fd}"):
            assert gate.wait(60)
        return real(fd, *arguments)

    def after_step(step):
        if step == 4:
            gate.set()
        if step == 5:
            our_job._GRACE_SECONDS = 60

    os.pwrite, job.after_step = pwrite, after_step


def test_a_slow_root_does_not_hold_up_training_and_an_exit_ends_with_a_durable_save(megatron, tmp_path):
    flags = f"--save {tmp_path}/root --save-interval 2 --async-save --exit-interval 5 {LOCAL} {REPLICAS}"
    run = megatron.run(flags, hook=functools.partial(hold_up_the_root, tmp_path))
    assert "Iteration 3 gets no local save" in run.log
    assert iterations(tmp_path / "root") == [2, 4, 5]
