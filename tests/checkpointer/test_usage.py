"""Less common uses of PyTorch, in which something could be lost without a word."""

import copy
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim.swa_utils import AveragedModel

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError
from layerzero_ckpt.pytorch.checkpointer import Restored
from tests.rigs.optimizers import GroupStep
from tests.rigs.plain import assert_same, job, train
from tests.rigs.ranks import run_ranks


def step(module, optimizer):
    optimizer.zero_grad()
    module(torch.ones(3, 4)).square().sum().backward()
    optimizer.step()


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))


@pytest.mark.parametrize("inside", [True, False])
def test_a_nested_averaged_model_keeps_its_counter(inside, tmp_path):
    def make():
        model = nn.ModuleDict({"net": two_layers()})
        average = AveragedModel(model.net)
        if inside:
            model["average"] = average
        return model, average, None if inside else nn.ModuleDict({"net": average})

    model, average, ema = make()
    for _ in range(3):
        average.update_parameters(model.net)
    other, other_average, other_ema = make()
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model, ema=ema)
        saver.load(other, ema=other_ema)
    assert other_average.n_averaged == 3
    assert_same(other_average.state_dict(), average.state_dict())
    assert set(layerzero_ckpt.open(tmp_path).names()) == set(model.state_dict())


def test_an_average_that_may_be_missing_starts_from_the_stored_weights(tmp_path):
    model, ema = two_layers(), two_layers()
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model)
        with pytest.raises(CheckpointError, match=r"0\.weight \(ema\)"):
            saver.load(two_layers(), ema=ema)
        saver.load(two_layers(), ema=ema, allow_missing="*")
    assert_same(ema.state_dict(), model.state_dict())


def test_only_trainable_keeps_what_was_trained_and_then_frozen(tmp_path):
    base = two_layers()
    torch.save(base.state_dict(), tmp_path / "base.pt")
    model, other = copy.deepcopy(base), two_layers()
    model[0].bias.requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    model[1].requires_grad_(False)
    with Checkpointer(tmp_path / "run") as saver:
        saver.save(1, model, optimizer, only_trainable=True)
        with pytest.raises(CheckpointError, match="base="):
            saver.load(other)
        saver.load(other, base=tmp_path / "base.pt")
    assert_same(other.state_dict(), model.state_dict())
    assert "0.bias" not in layerzero_ckpt.open(tmp_path / "run").names()


def test_a_factored_moment_with_its_parameters_shape_returns(tmp_path):
    model, other = two_layers(), two_layers()
    optimizer, fresh = (torch.optim.Adafactor(each.parameters()) for each in (model, other))
    step(model, optimizer)
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model, optimizer)
        saver.load(other, fresh)
    assert_same(fresh.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("kind", [GroupStep, torch.optim.Adagrad, torch.optim.AdamW])
def test_going_back_to_before_the_first_step_repeats_the_run(kind, tmp_path):
    model, optimizer = job(optimizer=kind)
    with Checkpointer(tmp_path) as saver:
        saver.save(0, model, optimizer)
        losses = train(model, optimizer, 3)
        saver.load(model, optimizer)
    assert train(model, optimizer, 3) == losses


def test_a_flat_parameter_is_refused_if_only_some_of_its_members_have_state(tmp_path):
    model = two_layers()
    optimizer = torch.optim.Adam(model.parameters())
    step(model[1], optimizer)
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model, optimizer)

    def load():
        flat = FullyShardedDataParallel(two_layers(), device_id=torch.device("cpu"))
        with (
            Checkpointer(tmp_path) as saver,
            pytest.raises(CheckpointError, match=r"use_orig_params=True\):\n  0.bias"),
        ):
            saver.load(flat, torch.optim.Adam(flat.parameters()))

    run_ranks(1, load, 30)


def test_ignored_parameters_that_are_not_loaded_must_be_the_runs(tmp_path):
    def run():
        model = two_layers()
        model[0].requires_grad_(False)
        options = {"device_id": torch.device("cpu"), "use_orig_params": True, "ignored_modules": [model[0]]}
        model = FullyShardedDataParallel(model, **options)
        with Checkpointer(tmp_path) as saver:
            saver.save(1, model, only_trainable=True)
            saver.load(model)
            model.module[0].bias.data[0] += 1
            with pytest.raises(CheckpointError, match=r"unlike those that the run was trained with.*\n  0.bias$"):
                saver.load(model)

    run_ranks(1, run, 30)


def test_groups_of_different_ranks_keep_their_own_options(tmp_path):
    def save():
        table, rank = nn.Linear(4, 1), dist.get_rank()
        with Checkpointer(tmp_path) as saver:
            saver.save(1, table, torch.optim.SGD(table.parameters(), lr=rank + 1.0), names={"": str(rank)})

    run_ranks(2, save, 30)
    tables = nn.ModuleList(nn.Linear(4, 1) for _ in range(2))
    optimizers = {i: torch.optim.SGD(table.parameters(), lr=10.0 + i) for i, table in enumerate(tables)}
    with Checkpointer(tmp_path) as saver:
        saver.load(tables, optimizers.values())
    assert [each.param_groups[0]["lr"] for each in optimizers.values()] == [1.0, 2.0]


def test_calls_under_inference_mode_do_not_break_later_ones(tmp_path):
    (model, optimizer), (other, fresh) = job(), job(seed=1)
    train(model, optimizer, 1)
    with Checkpointer(tmp_path) as saver:
        with torch.inference_mode():
            saver.save_async(1, model, optimizer)
        saver.save_async(2, model, optimizer)
        with torch.inference_mode():
            saver.load(other, fresh)
    assert train(other, fresh, 2) == train(model, optimizer, 2)


def test_a_saved_object_that_is_not_passed_is_named(tmp_path, caplog):
    model, optimizer = job()
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model, optimizer, state={"schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1)})
        saver.load(model)
        with pytest.raises(CheckpointError, match="has state for schedule, which the job has not passed"):
            saver.load(model, optimizer)
        saver.load(model, optimizer, allow_missing="schedule")
    assert not caplog.text


def test_a_base_may_have_been_saved_under_a_wrapper(tmp_path):
    model = two_layers()
    for prefix, names in (("_orig_mod.", None), ("module.", {"": "module"})):
        torch.save(model.state_dict(prefix=prefix), tmp_path / "base.pt")
        with Checkpointer(tmp_path / "run") as saver:
            saver.load(other := two_layers(), base=tmp_path / "base.pt", names=names)
        assert_same(other.state_dict(), model.state_dict())


def test_a_zero_redundancy_optimizer_resumes_on_any_layout(tmp_path):
    def zero(params, **options):
        return ZeroRedundancyOptimizer(params, torch.optim.AdamW, **options)

    def save():
        model, optimizer = job("ddp", optimizer=zero)
        train(model, optimizer, 2)
        optimizer.param_groups[0]["lr"] = 0.03  # as a scheduler does, after the step
        with Checkpointer(tmp_path) as saver:
            saver.save(2, model, optimizer)
        return train(model, optimizer, 3), resume("ddp", zero)

    def resume(wrapper, kind):
        model, optimizer = job(wrapper, seed=1, optimizer=kind)
        with Checkpointer(tmp_path) as saver:
            saver.load(model, optimizer)
        return train(model, optimizer, 3), len(getattr(optimizer, "optim", optimizer).state)

    (losses, (first, held)), (_, (second, others)) = run_ranks(2, save, 60)
    plain, count = resume("plain", torch.optim.AdamW)
    assert first == second == losses
    assert plain == pytest.approx(losses, abs=1e-6)
    assert held + others == count


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda saver: saver.save(1, nn.LazyLinear(2)), "Run one forward pass first"),
        (lambda saver: saver.save(1, two_layers(), ema={}), "other kinds of EMA go into state="),
        (lambda saver: saver.save(1, two_layers(), 3), "The optimizer must be"),
        (lambda saver: saver.load(two_layers(), iteration="1"), "whole number, not '1'"),
    ],
)
def test_misuse_is_explained(call, message, tmp_path):
    with Checkpointer(tmp_path) as saver, pytest.raises(CheckpointError, match=message):
        call(saver)


def test_a_head_of_another_shape_is_replaced_under_another_name(tmp_path):
    base, model = two_layers(), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 5))
    torch.save(base.state_dict(), tmp_path / "base.pt")
    head = model[1].weight.clone()
    with Checkpointer(tmp_path / "run") as saver:
        saver.load(model, base=tmp_path / "base.pt", names={"1": "new"}, allow_missing=["1.*", "new.*"])
    assert_same([model[0].weight, model[1].weight], [base[0].weight, head])


def test_checkpointers_that_are_never_closed_do_not_disturb_each_other(tmp_path, caplog):
    model = two_layers()
    for iteration in range(40):
        Checkpointer(tmp_path).save(iteration, model, state={"torch": torch.__version__})
    assert Checkpointer(tmp_path).load(model) == Restored(39, {"torch": torch.__version__})
    assert not caplog.text


def test_tidying_spares_the_marks_of_a_starting_job_and_clears_old_ones(tmp_path):
    starting, abandoned = tmp_path / f".probe.{int(time.time())}.{'b' * 32}", tmp_path / f".probe.1700000000.{'a' * 32}"
    for folder in (starting, abandoned):
        folder.mkdir()
        (folder / "0").touch()
    with Checkpointer(tmp_path) as saver:
        saver.save(1, two_layers())
    assert (starting / "0").exists()
    assert not abandoned.exists()


def test_a_new_run_beside_a_renamed_checkpoint_names_it(tmp_path, caplog):
    with Checkpointer(tmp_path / "old") as saver:
        Path(saver.save(1, two_layers())).rename(tmp_path / "best")
    with Checkpointer(tmp_path) as saver:
        assert saver.load(two_layers()) is None
    assert "To use the checkpoint in best, old, name that folder" in caplog.text
