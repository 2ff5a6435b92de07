"""Optimizer state travels by name, and returns in the form that the live optimizer keeps."""

import argparse

import pytest
import torch

import layerzero_ckpt
import optim_state
from layerzero_ckpt import Checkpointer, CheckpointError
from tests.rigs.optimizers import GroupStep
from tests.rigs.plain import Net, assert_same, job, train
from tests.rigs.ranks import run_ranks


class TensorStep(GroupStep):
    def __init__(self, params, **options):
        super().__init__(params, tensor_step=True, **options)


class Ema(GroupStep):
    def __init__(self, params, **options):
        super().__init__(params, ema=True, **options)


def saved(root, optimizer):
    model, optimizer = job(optimizer=optimizer)
    train(model, optimizer, 3)
    with Checkpointer(root) as saver:
        saver.save(3, model, optimizer)
    return model, optimizer


def load(root, model, optimizer, **options):
    with Checkpointer(root) as saver:
        saver.load(model, optimizer, **options)


def momentum(params, **options):
    return torch.optim.SGD(params, momentum=0.9, **options)


NAMES = ["Adam", "SGD", "NAdam", "RAdam", "ASGD", "Adagrad", "Adadelta", "RMSprop", "Rprop", "Adafactor"]
OPTIMIZERS = [getattr(torch.optim, name) for name in NAMES]


@pytest.mark.parametrize("kind", [*OPTIMIZERS, momentum, GroupStep, TensorStep, Ema], ids=lambda kind: kind.__name__)
def test_training_goes_on_bit_for_bit(kind, tmp_path):
    model, optimizer = saved(tmp_path, kind)
    other, fresh = job(seed=1, optimizer=kind)
    load(tmp_path, other, fresh)
    assert train(other, fresh, 3, 3) == train(model, optimizer, 3, 3)
    assert_same(
        (other.state_dict(), fresh.state_dict()["state"]), (model.state_dict(), optimizer.state_dict()["state"])
    )


@pytest.mark.parametrize("after", [torch.optim.AdamW, GroupStep, TensorStep])
@pytest.mark.parametrize("before", [torch.optim.AdamW, GroupStep, TensorStep])
def test_the_step_returns_where_and_how_the_live_optimizer_keeps_it(before, after, tmp_path):
    def steps(optimizer):
        return [repr(each.get("step")) for each in (*optimizer.param_groups, *optimizer.state.values())]

    saved(tmp_path / "ours", before)
    _, native = saved(tmp_path / "native", after)
    model, optimizer = job(seed=1, optimizer=after)
    load(tmp_path / "ours", model, optimizer)
    assert steps(optimizer) == steps(native)


def test_groups_may_be_cut_differently_and_keep_the_options_they_were_split_for(tmp_path, caplog):
    model, optimizer = saved(tmp_path, lambda params, **_: torch.optim.AdamW(params, lr=0.005))
    other = Net()
    params = list(other.parameters())[::-1]
    groups = [
        {"params": [p for p in params if p.ndim == 1], "weight_decay": 0},
        {"params": [p for p in params if p.ndim > 1]},
    ]
    load(tmp_path, other, fresh := torch.optim.AdamW(groups, lr=1.0, weight_decay=0.3))
    assert_same([fresh.state[p] for p in other.parameters()], [optimizer.state[p] for p in model.parameters()])
    assert [(group["lr"], group["weight_decay"]) for group in fresh.param_groups] == [(0.005, 0), (0.005, 0.3)]
    assert "cut differently" in caplog.text and "weight_decay" in caplog.text


@pytest.mark.parametrize("collect", [list, lambda each: dict(enumerate(each))])
def test_one_optimizer_for_each_parameter(collect, tmp_path):
    model, optimizer = saved(tmp_path, torch.optim.AdamW)
    other, _ = job(seed=1)
    many = [torch.optim.AdamW([param], foreach=False) for param in other.parameters()]
    with Checkpointer(tmp_path) as saver:
        saver.load(other, collect(many))
        assert train(other, many, 2, 3) == train(model, optimizer, 2, 3)
        saver.save(5, other, collect(many))
    assert_same(layerzero_ckpt.open(tmp_path).read("gain", "exp_avg"), optimizer.state[model.gain]["exp_avg"])


def test_ema_is_stored_once_and_reaches_a_fresh_optimizer(tmp_path):
    model, optimizer = saved(tmp_path, Ema)
    with torch.serialization.safe_globals([argparse.Namespace]):
        file = torch.load(tmp_path / "iter_0000003/model_0.pt")
    assert file["ema_model"]["gain"].data_ptr() == file["optimizer"]["optimizer"]["state"][0]["ema_params"].data_ptr()
    assert_same(file["ema_model"]["gain"], optimizer.state[model.gain]["ema_params"])
    assert_same(file["model"]["gain"], model.gain.detach())


@pytest.mark.parametrize(
    ("before", "after", "missing"),
    [
        (momentum, torch.optim.Adam, "exp_avg"),
        (torch.optim.SGD, torch.optim.Adam, "exp_avg"),
        (GroupStep, Ema, "ema_params"),
    ],
)
def test_state_that_the_optimizer_needs_and_the_checkpoint_lacks_is_an_error(before, after, missing, tmp_path):
    saved(tmp_path, before)
    with pytest.raises(CheckpointError, match=rf"'{missing}' that the optimizer needs.*weights_only"):
        load(tmp_path, *job(optimizer=after))


def test_a_weights_only_load_survives_a_step_with_lr_0(tmp_path):
    model, _ = saved(tmp_path, torch.optim.AdamW)
    other, optimizer = job(seed=1)
    optimizer.param_groups[0]["lr"] = 0.0
    load(tmp_path, other, optimizer, weights_only=True)
    train(other, optimizer, 1)
    assert_same(other.state_dict(), model.state_dict())


def test_optimizers_whose_state_would_be_lost_are_refused(tmp_path):
    def run():
        model, inner = job()
        outer = torch.optim.SGD(model.parameters())
        outer.inner = inner
        with Checkpointer(tmp_path) as saver:
            with pytest.raises(CheckpointError, match="SGD keeps state in a second optimizer"):
                saver.save(1, model, outer)
            with pytest.raises(CheckpointError, match="not parameters of the model"):
                saver.save(1, model, job()[1])

    run_ranks(2, run)


@pytest.mark.parametrize("kind", ["plain", "ddp", "fsdp1", "fsdp2"])
def test_key_to_fqn_gives_the_unwrapped_names(kind):
    def names():
        model, optimizer = job(kind)
        return optim_state.key_to_fqn(model, optimizer)

    assert run_ranks(2, names)[1] == {key: [name] for key, (name, _) in enumerate(Net().named_parameters())}
