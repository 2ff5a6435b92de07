"""A run whose weights or moments turn NaN or infinite keeps its way back."""

import pytest
import torch
from torch import nn

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError, KeepLast
from tests.rigs.plain import cli
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import iterations, rank, stamped


def mark_of(root, iteration=None):
    return str(layerzero_ckpt.open(root, iteration).caveats.non_finite)


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_the_last_finite_save_stays_and_is_named(method, tmp_path, caplog):
    model = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())

    def train(steps, poisoned=None, start=None):
        with Checkpointer(tmp_path, keep=KeepLast(2)) as saver:
            saver.load(model, optimizer, iteration=start)
            for step in steps:
                model(torch.full((4,), torch.nan if step == poisoned else 1.0)).sum().backward()
                optimizer.step()
                getattr(saver, method)(step, model, optimizer)

    train(range(1, 6), poisoned=3)
    assert iterations(tmp_path) == [2, 4, 5]
    assert "iter_0000003 has NaN or infinity in weight (model), weight (exp_avg), weight (exp_avg_sq)" in caplog.text
    with pytest.raises(CheckpointError, match=r"finite checkpoint is iteration 2: use it with iteration=2.*=5"):
        train([6])
    train([6], start=5)
    assert cli("prune", tmp_path, "--keep-last", 1, "--json")[1]["kept"] == [2, 6]
    assert [bool(row["non_finite"]) for row in cli("list", tmp_path, "--json")[1]["checkpoints"]] == [False, True]
    status, table, error = cli("list", tmp_path)
    assert (status, table.count("NaN or inf")) == (1, 1) and "a resume stops at this" in table and "finite: 2" in error


@pytest.mark.parametrize("size", [3, 300_001], ids=["small", "large"])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.float8_e5m2]
)
def test_one_bad_element_is_found_and_the_largest_numbers_are_not(dtype, size, tmp_path):
    largest = torch.finfo(dtype).max
    with Checkpointer(tmp_path) as saver:
        for step, value in enumerate([largest, -largest, torch.nan, -torch.nan, torch.inf, -torch.inf]):
            weight = torch.full((size,), -1.0, dtype=torch.float64)
            weight[-1] = value
            saver.save(step, nn.ParameterList([torch.ones(2).to(dtype), weight.to(dtype), torch.ones(2)]))
    assert [mark_of(tmp_path, step) for step in range(6)] == ["", "", *["1 (model)"] * 4]


def test_an_infinite_moment_on_one_rank_marks_the_save(tmp_path):
    def run():
        model = stamped(1)
        optimizer = torch.optim.Adam(model.parameters())
        for param in model.parameters():
            param.grad = torch.full_like(param, 1e30 if rank() and len(param) > 1000 else 1)
        optimizer.step()
        with Checkpointer(tmp_path) as saver:
            saver.save(1, model, optimizer)

    run_ranks(2, run)
    assert mark_of(tmp_path) == "rank1.1 (exp_avg_sq)"


def test_what_is_infinite_by_design_raises_no_alarm_and_hides_none(tmp_path, caplog):
    model = nn.BatchNorm1d(4)
    model.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))
    model.register_buffer("best_loss", torch.tensor(torch.inf))
    model.bound = nn.Parameter(torch.tensor(torch.inf), requires_grad=False)
    model.transitions = nn.Parameter(torch.tensor([0.0, -torch.inf]))
    with Checkpointer(tmp_path, keep=KeepLast(1)) as saver:
        for step in (1, 2):
            saver.save(step, model, state={"best": torch.tensor([torch.inf, torch.nan])})
        assert not caplog.text
        model.running_var[0] = torch.nan
        saver.save(3, model)
    assert (iterations(tmp_path), mark_of(tmp_path)) == ([2, 3], "running_var (model)")


def test_a_resumed_job_tells_a_mask_from_a_weight_that_has_just_overflowed(tmp_path):
    model = nn.Linear(2, 2)
    model.transitions = nn.Parameter(torch.tensor([0.0, -torch.inf]))
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model)
    for step in (2, 3):
        with Checkpointer(tmp_path, keep=KeepLast(1)) as saver:
            saver.load(model)
            model.bias.data[0] = -torch.inf
            saver.save(step, model)
        assert (iterations(tmp_path), mark_of(tmp_path)) == ([1, step], "bias (model)")


def test_the_only_finite_save_is_not_replaced_by_a_diverged_one(tmp_path):
    model = nn.Linear(2, 2)
    with Checkpointer(tmp_path) as saver:
        saver.save(0, model)
        model.bias.data.fill_(torch.nan)
        with pytest.raises(CheckpointError, match="the only finite one"):
            saver.save(0, model)
        saver.load(model)
    assert model.bias.isfinite().all()
