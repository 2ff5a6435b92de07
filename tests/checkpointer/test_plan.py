"""Later saves use the first one's plan and file layout. Nothing of an earlier save may get into their files."""

import argparse
import gc
import io
import os
import pickle
import pickletools
import sys
import threading
import uuid
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from layerzero_ckpt import Checkpointer, CheckpointError
from layerzero_ckpt.engine.save import plan, staging
from layerzero_ckpt.serialization.pickler import Pickled, Placeholder
from layerzero_ckpt.tensors import devices
from tests.rigs.plain import assert_same, cli, job, train
from tests.rigs.ranks import run_ranks

both_saves = pytest.mark.parametrize("method", ["save", "save_async"])


class Noted(nn.Module):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def stored(folder, iteration):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(folder / f"iter_{iteration:07}/model_0.pt", weights_only=True)


def state_of(run):
    return run["optimizer"].state[run["model"].gain]


def swap_blocks(run):
    blocks = run["model"].blocks
    blocks[0], blocks[1] = blocks[1], blocks[0]


def freeze(run):
    run["model"].gain = nn.Parameter(run["model"].gain.detach(), requires_grad=False)  # one that was never trained
    run.update(optimizer=None, only_trainable=True)


CHANGES = {
    "nothing": lambda run: None,
    "a step": lambda run: train(run["model"], run["optimizer"], 1, 1),
    "the rate": lambda run: run["optimizer"].param_groups[0].update(lr=torch.tensor(0.5)),
    "a new option": lambda run: run["optimizer"].param_groups[0].update(initial_lr=0.25),
    "a plain counter": lambda run: state_of(run).update(count=2),
    "a counter's type": lambda run: state_of(run).update(count=True),
    "a counter into a tensor": lambda run: state_of(run).update(count=torch.tensor(1)),
    "a tensor into a counter": lambda run: state_of(run).update(step=1),
    "a tensor's dtype": lambda run: state_of(run).update(step=torch.tensor(1, dtype=torch.int32)),
    "a tensor's shape": lambda run: state_of(run).update(factor=torch.ones(3, 2)),
    "a lazily negated view": lambda run: state_of(run).update(step=torch.tensor(1 - 2j).conj().imag),
    "a list of tensors": lambda run: state_of(run).update(history=[torch.ones(70_000), torch.zeros(2)]),
    "a state's key": lambda run: state_of(run).update(other=state_of(run).pop("history")),
    "the parameters' order": lambda run: run["optimizer"].param_groups[0]["params"].reverse(),
    "the modules' order": swap_blocks,
    "a second name": lambda run: setattr(run["model"], "also", run["model"].gain),
    "names": lambda run: run.update(names={"blocks.0": "blocks.7"}),
    "a parallel mark": lambda run: setattr(run["model"].gain, "partition_dim", 0),
    "a buffer's shape": lambda run: setattr(run["model"], "shift", run["model"].shift.view(1, 7)),
    "extra state": lambda run: setattr(run["model"].noted, "note", {"scale": torch.ones(3)}),
    "state": lambda run: run.update(state={"seen": [torch.arange(9), "gain", "storage"] * 300}),
    "an average": lambda run: run.update(ema=job(seed=1)[0]),
    "no optimizer": lambda run: run.update(optimizer=None),
    "frozen": freeze,
}


@both_saves
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_save_has_the_bytes_of_a_first_one(change, method, tmp_path, monkeypatch):
    monkeypatch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=1))
    model, optimizer = job()
    train(model, optimizer, 1)
    model.noted, run = Noted(), {"model": model, "optimizer": optimizer, "state": {"seen": []}}
    state_of(run).update(count=1, factor=torch.arange(6.0).view(2, 3), history=[])
    with Checkpointer(tmp_path / "later") as saver:
        getattr(saver, method)(1, **run)
        CHANGES[change](run)
        getattr(saver, method)(2, **run)
    with Checkpointer(tmp_path / "first") as saver:
        saver.save(2, **run)
    later, first = (tmp_path / root / "iter_0000002/model_0.pt" for root in ("later", "first"))
    assert later.read_bytes() == first.read_bytes()

    assert cli("verify", tmp_path / "later")[0] == 0
    with zipfile.ZipFile(later) as archive:
        assert archive.testzip() is None
        pickletools.dis(archive.read("archive/data.pkl"), io.StringIO())  # checks the stack and the memo
    found = stored(tmp_path / "later", 2)
    assert repr(found["layerzero_ckpt"]["state"]) == repr(run["state"])
    if run["optimizer"]:
        saved, expected = found["optimizer"]["optimizer"], optimizer.state_dict()
        assert_same(saved["state"], expected["state"])
        assert repr(saved["param_groups"]) == repr([{**saved["param_groups"][0], **expected["param_groups"][0]}])


@pytest.mark.parametrize("kind", ["ddp", "fsdp1_flat", "fsdp2"])
def test_so_it_has_after_a_change_or_a_failure_on_one_rank(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=1))

    def run():
        (model, optimizer), rank = job(kind), dist.get_rank()
        with Checkpointer(tmp_path / "later") as saver:
            for step in range(4):
                train(model, optimizer, 1, step)
                state = next(iter(optimizer.state.values()))
                if step == 1 and rank:
                    state["own"] = torch.zeros(3, 3, 3)
                if step > 1:
                    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="rank 1"):
                        if rank and step == 2:
                            patch.setattr(os, "pwrite", lambda *arguments: 1 / 0)
                        saver.save_async(step, model, optimizer, state={"odd": rank and step == 3 and run}).result()
                with Checkpointer(tmp_path / str(step)) as fresh:
                    first = fresh.save(step, model, optimizer)
                pending = saver.save_async(step, model, optimizer)
                state.get("own", state["step"]).add_(1)
                later, first = (Path(folder, f"model_{rank}.pt") for folder in (pending.result(), first))
                assert later.read_bytes() == first.read_bytes()

    run_ranks(2, run)


def test_a_value_that_occurs_many_times_is_stored_once(tmp_path):
    """As the RNG state is, for each data-parallel rank, under --data-parallel-random-init."""
    shared = {"key": list(range(1000)), "state": torch.ones(1000)}
    pickled = Pickled({"first": Placeholder(0), "fixed": ["name", "name"], "second": Placeholder(1), "again": "name"})
    (once, _, _), (often, tensors, _) = (pickled.fill({0: [shared] * count, 1: shared}) for count in (1, 1001))
    assert len(tensors) == 1 and len(often) - len(once) < 6 * 1000
    found = pickle.loads(pickled.fill({0: [shared["key"]] * 2, 1: shared["key"]})[0])
    assert found == {"first": [shared["key"]] * 2, "fixed": ["name", "name"], "second": shared["key"], "again": "name"}


def test_a_tensor_that_changes_its_form_keeps_the_buffers_of_the_others(tmp_path, monkeypatch):
    sizes, real = [], devices.host_buffer
    monkeypatch.setattr(staging, "_SLAB", 8192)
    monkeypatch.setattr(devices, "host_buffer", lambda size, pinned: sizes.append(size) or real(size, pinned=pinned))
    model = nn.ParameterList(torch.rand(2048) for _ in range(4))
    with Checkpointer(tmp_path) as saver:
        for step, last in enumerate([torch.rand(4, 4), torch.rand(4, 4).T, torch.rand(2000), torch.rand(1)]):
            model[3] = last
            saver.save_async(step, model).result()
            assert_same(stored(tmp_path, step)["model"], model.state_dict())
    assert sizes == [8192, 8192, 8192, 64, 8000]


def test_the_plan_and_the_layout_are_made_once_and_again_only_when_tensors_change(tmp_path, monkeypatch):
    made = []
    for name in ("assign", "RankFileWriter"):
        real = getattr(plan, name)
        monkeypatch.setattr(plan, name, lambda *given, name=name, real=real: made.append(name) or real(*given))
    model, optimizer = job()
    with Checkpointer(tmp_path) as saver:
        for step in range(4):  # the optimizer has no state at first
            saver.save_async(step, model, optimizer, state={"seen": [torch.ones(step)] * step})
            train(model, optimizer, 1)
            optimizer.state[model.gain]["count"] = step
    assert made == ["assign", "RankFileWriter"] * 2


def test_copies_that_come_to_differ_under_a_plan_are_refused(tmp_path):
    def run():
        model = nn.ParameterList(torch.ones(4) for _ in range(3))
        with Checkpointer(tmp_path) as saver:
            saver.save(1, model)
            model[1].data += dist.get_rank()
            with pytest.raises(CheckpointError, match=r":\n  1 \(model\) on ranks 0, 1\nKeep them .* names=\.$"):
                saver.save(2, model)

    run_ranks(2, run)


def many(count):
    model = nn.ParameterList(torch.ones(4) for _ in range(count))
    optimizer = torch.optim.AdamW(model.parameters())
    sum(model).sum().backward()
    optimizer.step()
    return model, optimizer


def test_the_writer_of_a_later_save_makes_few_python_calls_for_a_tensor(tmp_path):
    """Each holds the GIL, which training needs."""

    def calls(count):
        model, optimizer, seen = *many(count), []
        with Checkpointer(tmp_path / str(count)) as saver:
            saver.save_async(1, model, optimizer).result()
            threading.setprofile(lambda frame, event, _: event == "call" and seen.append(1))
            saver.save_async(2, model, optimizer).result()
        threading.setprofile(sys.getprofile())
        return len(seen)

    ((few, more),) = run_ranks(1, lambda: (calls(10), calls(260)))
    assert 1 < (more - few) / (250 * 4) < 10


@pytest.mark.parametrize("collecting", [True, False])
def test_later_background_saves_set_off_no_garbage_collection_of_old_objects(collecting, tmp_path):
    def run():
        (model, optimizer), generations = many(1000), []
        with Checkpointer(tmp_path) as saver:
            saver.save_async(1, model, optimizer).result()
            gc.collect()
            gc.callbacks.append(lambda phase, info: generations.append(info["generation"]))
            (gc.enable if collecting else gc.disable)()
            saver.save_async(2, model, optimizer).result()
            assert not any(generations)
            with pytest.raises(CheckpointError):
                saver.save_async(3, model, state={"odd": object()})
        assert gc.isenabled() == collecting

    run_ranks(1, run)
