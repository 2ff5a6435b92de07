"""What is written once for several ranks is first shown to be the same on all of them."""

import logging

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError
from tests.rigs.plain import assert_same, cli
from tests.rigs.ranks import run_ranks

pytestmark = pytest.mark.slow
both_saves = pytest.mark.parametrize("method", ["save", "save_async"])


class OwnerMomentum(torch.optim.Optimizer):
    """As distributed Muon: only a parameter's owner keeps its momentum up. With `eager`, all ranks allocate it."""

    def __init__(self, params, eager):
        super().__init__(params, {"lr": 0.05})
        for param in self.param_groups[0]["params"] if eager else ():
            self.state[param]["momentum_buffer"] = torch.zeros_like(param)

    @torch.no_grad()
    def step(self):
        for number, param in enumerate(self.param_groups[0]["params"]):
            owner = number % dist.get_world_size()
            if owner == dist.get_rank():
                momentum = self.state[param].setdefault("momentum_buffer", torch.zeros_like(param))
                param.sub_(momentum.lerp_(param.grad, 0.1), alpha=0.05)
            dist.broadcast(param, owner)


def layers(width=8):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(4)))


def muon_job(eager=True):
    model = nn.parallel.DistributedDataParallel(layers())
    torch.manual_seed(dist.get_rank())
    return model, OwnerMomentum(model.parameters(), eager)


def train(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().sum().backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@both_saves
@pytest.mark.parametrize("eager", [False, True])
def test_momentum_that_only_its_owner_keeps_resumes_exactly(eager, method, tmp_path):
    def run():
        job = muon_job(eager)
        with Checkpointer(tmp_path) as saver:
            saver.save(0, *job)  # while the copies still agree
            train(*job)
            getattr(saver, method)(3, *job)
            unbroken, job = train(*job), muon_job(eager)
            saver.load(*job)
        assert_same(train(*job), unbroken)

    run_ranks(2, run)


def test_differing_momentum_is_refused_on_another_layout_and_spares_the_weights(tmp_path):
    def save():
        job = muon_job()
        weights = train(*job)
        with Checkpointer(tmp_path / "run") as saver:
            saver.save(3, *job)
        return weights, [state["momentum_buffer"] for state in job[1].state.values()]

    (weights, first), _ = run_ranks(2, save)
    model = layers()
    optimizer = OwnerMomentum(model.parameters(), eager=True)
    with Checkpointer(tmp_path / "run") as saver:
        with pytest.raises(
            CheckpointError, match=r"take_first_copy.*\n  0.weight \(momentum_buffer\) differs on ranks"
        ):
            saver.load(model, optimizer)
        assert_same(model.state_dict(), layers().state_dict())
        saver.load(model, weights_only=True)
        assert_same(nn.utils.parameters_to_vector(model.parameters()).detach(), weights)
        saver.load(model, optimizer, take_first_copy="*")
    assert_same([state["momentum_buffer"] for state in optimizer.state.values()], first)
    assert cli("convert", tmp_path / "run", tmp_path / "model.safetensors")[0] == 0
    status, _, error = cli("convert", tmp_path / "run", tmp_path / "dcp", "--to", "dcp")
    assert status and "0.weight (momentum_buffer)" in error


def save_unequal_weights(root, method, change, *, first, width=64):
    model = nn.parallel.DistributedDataParallel(layers(width))
    with Checkpointer(root) as saver:
        if not first:
            getattr(saver, method)(1, model)
        if dist.get_rank():
            change(model.module[2].weight.data)
        getattr(saver, method)(2, model)
        again = nn.parallel.DistributedDataParallel(layers(width))
        again.module[2].weight.data.zero_()
        saver.load(again)
    assert_same(again.state_dict(), model.state_dict())


@both_saves
@pytest.mark.parametrize("first", [True, False])
def test_every_save_finds_a_single_differing_bit(method, first, tmp_path):
    def flip(weight):
        weight.view(torch.int32)[37, 11] ^= 1

    run_ranks(2, lambda: save_unequal_weights(tmp_path, method, flip, first=first, width=512))
    assert layerzero_ckpt.open(tmp_path).caveats.diverged == {"model": {"2.weight": "differs on ranks 0, 1"}}
    assert first or not layerzero_ckpt.open(tmp_path, iteration=1).caveats.diverged


def test_differing_weights_are_converted_only_when_the_user_chooses_a_copy(tmp_path, caplog):
    run_ranks(2, lambda: save_unequal_weights(tmp_path / "run", "save", torch.Tensor.neg_, first=True))
    assert cli("convert", tmp_path / "run", tmp_path / "kept", "--to", "layerzero")[0] == 0
    for source in ("run", "kept"):
        status, _, error = cli("convert", tmp_path / source, tmp_path / "out.safetensors")
        assert status and "2.weight (model) differs on ranks 0, 1" in error and "--take-first-copy" in error
    assert cli("convert", tmp_path / "run", tmp_path / "out.safetensors", "--take-first-copy", "2.*")[0] == 0
    assert_same(load_file(tmp_path / "out.safetensors"), layers(64).state_dict())
    caplog.clear()
    layerzero_ckpt.open(tmp_path / "run").read("2.weight")
    assert "this is the first copy" in caplog.text


def test_another_wrapper_on_the_same_ranks_does_not_mix_differing_copies(tmp_path):
    def run():
        save_unequal_weights(tmp_path, "save", torch.Tensor.neg_, first=True)
        model = fully_shard(layers(64), mesh=init_device_mesh("cpu", (2,)))
        with Checkpointer(tmp_path) as saver:
            with pytest.raises(CheckpointError, match=r"2.weight \(model\) differs"):
                saver.load(model)
            saver.load(model, take_first_copy=["2.weight"])
        assert_same(model[2].weight.full_tensor(), layers(64)[2].weight)

    run_ranks(2, run)


def test_an_average_that_only_rank_0_keeps_up_is_not_mixed_with_the_others(tmp_path):
    def run():
        model, ema, again = nn.parallel.DistributedDataParallel(layers()), layers(), layers()
        for param in ema.parameters() if dist.get_rank() == 0 else ():
            param.data.mul_(0.5)
        with Checkpointer(tmp_path) as saver:
            saver.save(1, model, ema=ema)
            saver.load(model, ema=again)
        assert_same(again.state_dict(), ema.state_dict())

    run_ranks(2, run)
    status, _, error = cli("convert", tmp_path, tmp_path / "ema.pt", "--part", "ema")
    assert status and "0.weight (ema)" in error


@pytest.mark.parametrize("key", ["factor", "factors", "shared"])
def test_other_optimizer_state_that_differs_is_refused_on_another_layout(key, tmp_path):
    def make(model):
        return model, torch.optim.SGD(model.parameters())

    def save():
        model, optimizer = make(nn.parallel.DistributedDataParallel(layers()))
        holder = optimizer.state if key == "shared" else optimizer.state[model.module[0].weight]
        value = torch.full((3,), float(dist.get_rank()))
        holder[key] = [value] if key == "factors" else value
        with Checkpointer(tmp_path) as saver:
            saver.save(1, model, optimizer)

    run_ranks(2, save)
    with Checkpointer(tmp_path) as saver, pytest.raises(CheckpointError, match="differs on ranks 0, 1"):
        saver.load(*make(layers()))


def test_a_difference_between_nodes_is_found(tmp_path):
    def run():
        logging.disable()
        model = nn.parallel.DistributedDataParallel(layers(512))
        with Checkpointer(tmp_path / str(dist.get_rank() // 2)) as saver:
            saver.save(1, model)
            model.module[1].weight.data[3, 3] += dist.get_rank() // 2
            saver.save(2, model)
            expected = model.module[1].weight.detach().clone()
            model.module[1].weight.data.zero_()
            saver.load(model)
        assert_same(model.module[1].weight.detach(), expected)

    run_ranks(4, run)
    assert '"1.weight":"differs on ranks' in (tmp_path / "0/iter_0000002/manifest.json").read_text()
