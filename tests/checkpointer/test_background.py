"""Background saves."""

import argparse
import gc
import os
import signal
import threading
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

from layerzero_ckpt import Checkpointer, CheckpointError, KeepLast
from layerzero_ckpt.engine.save import staging
from layerzero_ckpt.tensors import devices
from tests.rigs.plain import Gate, assert_same, job, train, whole
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import iterations, load, stamped


def test_any_change_right_after_the_call_is_safe(tmp_path):
    def run():
        model, optimizer = job("fsdp2")
        train(model, optimizer, 2)
        expected, state = whole(model, optimizer), {"seen": [1], "counter": torch.tensor(2)}
        with Checkpointer(tmp_path) as saver:
            gate = Gate()
            pending = saver.save_async(2, model, optimizer, state=state)
            draw = torch.rand(1)
            train(model, optimizer, 2, 2)  # with collectives on the training group, while the save is in flight
            state["seen"].append(2), state["counter"].add_(1)
            optimizer.param_groups[0]["lr"] = 5.0
            assert not pending.done()
            gate.open.set()
            assert saver.load(model, optimizer).state == {"seen": [1], "counter": 2}
        assert_same((whole(model, optimizer), torch.rand(1)), (expected, draw))
        assert optimizer.param_groups[0]["lr"] == 1e-2 and optimizer.state[model.gain]["step"] == 2

    run_ranks(2, run)


def test_it_is_published_when_durable_and_only_then_is_anything_pruned(tmp_path, monkeypatch):
    with Checkpointer(tmp_path, keep=[KeepLast(1)]) as saver:
        saver.save(1, stamped(1), state={"stamp": 1})
        gate = Gate(monkeypatch.setattr)
        first = saver.save_async(2, stamped(2), state={"stamp": 2})
        with pytest.raises(TimeoutError):
            first.result(timeout=0.2)
        assert iterations(tmp_path) == [1]
        threading.Timer(0.1, gate.open.set).start()
        second = saver.save_async(3, stamped(3), state={"stamp": 3})
        assert first.done()
        assert second.result() == str(tmp_path / "iter_0000003")
        assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "3"
    assert iterations(tmp_path) == [3] and load(tmp_path) == 3


def test_it_ends_well_after_the_process_groups_are_destroyed(tmp_path):
    def run():
        with Checkpointer(tmp_path) as saver:
            gate = Gate()
            saver.save_async(1, stamped(1), state={"stamp": 1})
            dist.destroy_process_group()
            gate.open.set()

    run_ranks(2, run)
    assert run_ranks(2, lambda: load(tmp_path)) == [1, 1]


@pytest.mark.slow
def test_extra_memory_is_one_copy_for_background_saves_and_bounded_for_plain_ones(tmp_path):
    def peak_above(action):
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        before = psutil.Process().memory_info().rss
        action()
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) << 10 for line in file if line.startswith("VmHWM")) - before

    def run():
        model = torch.nn.ParameterList([torch.ones(100 << 20), torch.ones(10 << 10, 10 << 10).T])
        with Checkpointer(tmp_path, keep=[KeepLast(1)]) as saver:
            plain = peak_above(lambda: saver.save(1, model))
            return plain, peak_above(lambda: [saver.save_async(i, model).result() for i in (2, 3)])

    ((plain, background),) = run_ranks(1, run)
    assert plain < 256 << 20 and 700 << 20 < background < (800 + 128) << 20


def ctrl_c():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    return pytest.raises(KeyboardInterrupt)


def test_after_ctrl_c_during_close_the_save_and_the_pruning_still_end(tmp_path):
    def run():
        saver = Checkpointer(tmp_path, keep=[KeepLast(1)])
        saver.save(1, stamped(1), state={"stamp": 1})
        gate, may_delete, real = Gate(), threading.Event(), os.unlink
        pending = saver.save_async(2, stamped(2), state={"stamp": 2})
        os.unlink = lambda *arguments, **named: may_delete.wait(60) and real(*arguments, **named)
        with ctrl_c():
            saver.close()
        gate.open.set()
        pending.result()
        if not dist.get_rank():
            with ctrl_c():
                saver.close()
            threading.Timer(0.2, may_delete.set).start()
            saver.close()
            assert iterations(tmp_path) == [2]

    run_ranks(2, run)


def test_a_device_that_fails_during_the_copy_is_every_ranks_error(tmp_path):
    def run():
        with Checkpointer(tmp_path) as saver:
            if dist.get_rank():
                devices.SideStreams.wait = lambda self: 1 / 0
            pending = saver.save_async(1, stamped(1))
            with pytest.raises(CheckpointError, match="rank 1: ZeroDivisionError"):
                pending.result()

    run_ranks(2, run, timeout=30)


def test_a_failed_save_does_not_keep_the_model_alive(tmp_path, monkeypatch):
    model, saver = stamped(1), Checkpointer(tmp_path)
    weight = weakref.ref(next(model.parameters()))
    monkeypatch.setattr(os, "pwrite", lambda *arguments: 1 / 0)
    saver.save_async(1, model)
    with pytest.raises(CheckpointError):
        saver.close()
    del model
    gc.collect()
    assert weight() is None


def test_after_ctrl_c_during_a_wait_the_save_in_flight_is_still_waited_for(tmp_path):
    def run():
        with Checkpointer(tmp_path) as saver:
            gate = Gate()
            first = saver.save_async(1, stamped(1), state={"stamp": 1})
            with ctrl_c():
                saver.save_async(2, stamped(2), state={"stamp": 2})
            assert not first.done()
            threading.Timer(0.2, gate.open.set).start()
            saver.save_async(3, stamped(3), state={"stamp": 3})
            assert first.done()

    run_ranks(1, run)
    assert iterations(tmp_path) == [1, 3]
    assert [load(tmp_path, iteration=1), load(tmp_path)] == [1, 3]


@pytest.mark.parametrize("change", ["values", "strides", "dtype", "order", "fewer", "more"])
def test_each_background_save_holds_its_own_tensors_whatever_the_last_one_copied(tmp_path, change, monkeypatch):
    """Copying starts by the last plan, and may have started in a save that then failed."""
    monkeypatch.setattr(staging, "_PART", 24)  # so that the strides decide how a tensor is cut
    model = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))
    optimizer = torch.optim.SGD(model.parameters())
    with Checkpointer(tmp_path) as saver:
        saver.save_async(1, model)
        optimizer.param_groups[0]["note"] = object()
        with pytest.raises(CheckpointError, match="note"):
            saver.save_async(2, model, optimizer)
        model[0].weight.data.add_(1)
        if change == "strides":
            model[1].weight.data = model[1].weight.data.T
        model[1].to(torch.bfloat16 if change == "dtype" else torch.float32)
        layers = {"order": model[::-1], "fewer": model[:2], "more": [*model, torch.nn.Linear(4, 4)]}.get(change, model)
        model = torch.nn.ModuleList(layers)
        saver.save_async(3, model)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert_same(torch.load(tmp_path / "iter_0000003/model_0.pt")["model"], model.state_dict())
