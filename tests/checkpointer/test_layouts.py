"""Saved under one wrapper and world size, resumed under another."""

import argparse
import os

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError
from tests.rigs.plain import OLD_TORCH, assert_same, job, train, whole
from tests.rigs.ranks import run_ranks

pytestmark = pytest.mark.slow


def require_trainable(*kinds):
    if OLD_TORCH and "hsdp" in kinds:
        pytest.skip("this torch cannot train HSDP on a CPU")


def save_and_go_on(root, kind, dropout=0.0):
    model, optimizer = job(kind, dropout=dropout)
    torch.manual_seed(100 + dist.get_rank())
    train(model, optimizer, 3)
    with torch.no_grad():
        model.eval()(torch.arange(6))  # leaves FSDP's root gathered
    with Checkpointer(root) as saver:
        saver.save(3, model.train(), optimizer)
    return whole(model, optimizer), train(model, optimizer, 3, first=3), whole(model, optimizer)


def resume(root, kind, dropout=0.0):
    model, optimizer = job(kind, seed=1, dropout=dropout)
    with torch.no_grad():
        model.eval()(torch.arange(6))
    with Checkpointer(root) as saver:
        assert saver.load(model.train(), optimizer).iteration == 3
    return whole(model, optimizer), train(model, optimizer, 3, first=3), whole(model, optimizer)


@pytest.mark.parametrize(
    ("kind", "world"),
    [
        ("plain", 1),
        ("ddp", 2),
        ("fsdp1", 2),
        ("fsdp2", 2),
        ("compiled", 1),
        ("fsdp1_flat", 3),
        ("hsdp", 4),
        ("fsdp1_hybrid", 4),
    ],
)
def test_same_layout_resumes_bit_for_bit_with_dropout(kind, world, tmp_path):
    require_trainable(kind)
    unbroken = run_ranks(world, lambda: save_and_go_on(tmp_path, kind, 0.3))
    assert_same(run_ranks(world, lambda: resume(tmp_path, kind, 0.3)), unbroken)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("fsdp1", 2), ("fsdp2", 3)),
        (("fsdp2", 3), ("plain", 1)),
        pytest.param(("plain", 1), ("fsdp1", 3), marks=pytest.mark.exhaustive),
        (("ddp", 2), ("hsdp", 4)),
        (("hsdp", 4), ("fsdp1_flat", 2)),
        (("fsdp1_flat", 3), ("ddp", 2)),
        (("fsdp2_tp", 4), ("fsdp1", 3)),
        (("fsdp2", 2), ("fsdp2_tp", 4)),
        (("fsdp1_hybrid", 4), ("compiled", 1)),
        (("fsdp1", 2), ("fsdp2", 2)),
    ],
    ids=lambda case: f"{case[0]}x{case[1]}",
)
def test_weights_and_moments_move_to_any_wrapper_and_size(before, after, tmp_path):
    require_trainable(before[0], after[0])
    saved, losses, _ = run_ranks(before[1], lambda: save_and_go_on(tmp_path, before[0]))[0]
    with layerzero_ckpt.open(tmp_path) as checkpoint:
        assert checkpoint.names() == sorted(saved["model"])
        assert_same({part: {n: checkpoint.read(n, part) for n in each} for part, each in saved.items()}, saved)
    for loaded, later, _ in run_ranks(after[1], lambda: resume(tmp_path, after[0])):
        assert_same(loaded, saved)
        assert later == pytest.approx(losses, rel=1e-5)


def big_job(kind):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 1500, bias=False) for _ in range(4)))
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


BIG = 4 * 1024 * 1500 * 4


def save_big(root, kind):
    with Checkpointer(root) as saver:
        saver.save(1, big_job(kind))


def test_declared_replicas_are_written_once_and_evenly(tmp_path):
    run_ranks(2, lambda: save_big(tmp_path, "ddp"))
    for rank in range(2):
        assert BIG / 2 < (tmp_path / f"iter_0000001/model_{rank}.pt").stat().st_size < 1.02 * BIG / 2


def test_on_twice_the_ranks_each_reads_little_more_than_it_needs(tmp_path):
    run_ranks(2, lambda: save_big(tmp_path, "fsdp2"))

    def load():
        model, opened, real_open = big_job("fsdp2"), set(), os.open
        with Checkpointer(tmp_path) as saver:
            saver.load(model)  # imports whatever is imported lazily
            os.open = lambda path, *rest: opened.add(os.path.basename(path)) or real_open(path, *rest)
            before = psutil.Process().io_counters().read_chars
            saver.load(model)
            return psutil.Process().io_counters().read_chars - before, opened

    for rank, (count, opened) in enumerate(run_ranks(4, load)):
        assert BIG / 4 <= count <= 1.25 * BIG / 4
        assert {name for name in opened if name.endswith(".pt")} == {f"model_{rank // 2}.pt"}


def test_undeclared_copies_that_differ_are_refused_on_every_rank(tmp_path):
    def save():
        model, _ = job()
        with Checkpointer(tmp_path) as saver:
            saver.save(1, model)
            model.gain.data += dist.get_rank()
            with pytest.raises(CheckpointError, match=r"(?s)gain \(model\) on ranks 0, 1.*names="):
                saver.save(2, model)

    run_ranks(2, save)
    assert sorted(os.listdir(tmp_path)) == ["iter_0000001", "latest_checkpointed_iteration.txt"]


def test_buffers_return_to_their_ranks_or_come_from_the_lowest(tmp_path):
    def run(save):
        model, _ = job()
        model.shift.fill_(dist.get_rank() + 5 if save else 0)
        with Checkpointer(tmp_path) as saver:
            saver.save(1, model) if save else saver.load(model)
        return model.shift[0].item()

    run_ranks(2, lambda: run(True))
    assert run_ranks(2, lambda: run(False)) == [5, 6]
    assert run_ranks(3, lambda: run(False)) == [5, 5, 5]


def test_tables_that_one_rank_owns_are_placed_on_other_ranks(tmp_path):
    def run(owners, save):
        mine = [table for table, owner in enumerate(owners) if owner == dist.get_rank()]
        model = nn.ModuleList(nn.Embedding(5 + table, 3) for table in mine)
        optimizer = torch.optim.Adagrad(model.parameters())
        names = {f"{i}.weight": f"table_{table}" for i, table in enumerate(mine)}
        with Checkpointer(tmp_path) as saver:
            if save:
                sum(table.weight.square().sum() for table in model).backward()
                optimizer.step()
                saver.save(1, model, optimizer, names=names)
            else:
                saver.load(model, optimizer, names=names)
        return {table: (module.weight.detach(), optimizer.state[module.weight]) for table, module in zip(mine, model)}

    saved = run_ranks(2, lambda: run([0, 0, 1, 1], True))
    for owners in ([1, 0, 0, 1], [2, 1, 0, 2]):
        loaded = run_ranks(max(owners) + 1, lambda owners=owners: run(owners, False))
        assert_same({t: v for rank in loaded for t, v in rank.items()}, saved[0] | saved[1])


class Factored(torch.optim.Optimizer):
    """Keeps a second moment for each row of its shard, and one for each column of the whole."""

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            state, squares = self.state[param], param.grad.square()
            state["row_var"] = state.get("row_var", 1) + squares.to_local().mean(-1, keepdim=True)
            state["col_var"] = state.get("col_var", 1) + squares.mean(0).redistribute(placements=[Replicate()])
            param.to_local().sub_(param.grad.to_local() / state["row_var"] / state["col_var"].to_local())


@pytest.mark.skipif(OLD_TORCH, reason="Adafactor on DTensors needs ReduceOp.AVG")
def test_a_factored_moment_returns_on_its_layout_and_is_refused_on_another(tmp_path):
    def run(save):
        torch.manual_seed(int(save))
        model = fully_shard(nn.Linear(6, 8, bias=False), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer = Factored(model.parameters(), {})

        def step():
            model(torch.arange(6.0)[None]).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        with Checkpointer(tmp_path) as saver:
            if save:
                step()
                saver.save(1, model, optimizer)
            else:
                saver.load(model, optimizer)
        step()
        return model.weight.full_tensor().detach()

    unbroken = run_ranks(2, lambda: run(True))
    assert_same(run_ranks(2, lambda: run(False)), unbroken)

    def refused():
        with pytest.raises(CheckpointError, match=r"'row_var', which cannot be re-cut.*\n  weight"):
            run(False)

    run_ranks(1, refused)


def test_a_group_saves_without_the_other_ranks(tmp_path):
    def run():
        group = dist.new_group([1, 2])
        if dist.get_rank():
            model, optimizer = job()
            with Checkpointer(tmp_path, group=group) as saver:
                saver.save(1, model, optimizer)

    run_ranks(3, run)
    assert sorted(os.listdir(tmp_path / "iter_0000001")) == ["manifest.json", "model_0.pt", "model_1.pt"]
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert torch.load(tmp_path / "iter_0000001/model_1.pt")["parallel_state"]["global_rank"] == 1
