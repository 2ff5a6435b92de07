"""Checkpointer on the simulated NPU: its formats, its devices and its memory."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError
from layerzero_ckpt.engine.save import overlap
from layerzero_ckpt.tensors import devices
from tests.rigs.npu import on_npu
from tests.rigs.plain import assert_same

SAVES = {
    "save": Checkpointer.save,
    "save_async": Checkpointer.save_async,
    "overlap": functools.partial(Checkpointer.save_async, overlap=True),
}
each_save = pytest.mark.parametrize("method", SAVES)


def values(*holders):
    """Return host copies of all tensors of these modules and optimizers."""
    tensors = []
    for holder in holders:
        if isinstance(holder, nn.Module):
            tensors += holder.state_dict().values()
            continue
        for param in holder.param_groups[0]["params"]:
            tensors += [value for _, value in sorted(holder.state.get(param, {}).items())]
    return [tensor.to("cpu", copy=True) for tensor in tensors]


def network(seed, dtype=torch.float32, device="npu"):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Dropout(0.2), nn.Linear(288, 64), nn.Linear(64, 2)
    return nn.Sequential(*layers).to(device, dtype)


def job(seed, model=None, **options):
    model = model or network(seed)
    return model, torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], **options)


def train(model, optimizer, shape=(4, 3, 8, 8)):
    """Take two steps. The last one's work is still queued on return."""
    like = next(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(shape, dtype=like.dtype, device=like.device)).square().mean().backward()
        optimizer.step()


def assert_resumes(folder, save, make_job, train=train, **options):
    """Training goes on during the second save, and a new job repeats that from the checkpoint."""
    first = make_job(0)
    with Checkpointer(folder, **options) as saver:
        for iteration in (1, 2):
            train(*first)
            save(saver, iteration, *first)
        train(*first)
    second = make_job(1)
    with Checkpointer(folder, **options) as loader:
        assert loader.load(*second).iteration == 2
    train(*second)
    assert_same(values(*second), values(*first))
    return second


def tiled(tensor):
    import torch_npu

    return torch_npu.npu_format_cast(tensor, torch_npu.FRACTAL_Z_3D)


def tiled_job(seed):
    torch.manual_seed(seed)
    model = nn.Conv3d(256, 256, 3).to("npu")  # more than one read
    model.weight.data = tiled(model.weight.data)
    return job(seed, model)


def assert_tiled_weights_resume(folder, save):
    return assert_resumes(folder, save, tiled_job, functools.partial(train, shape=(1, 256, 3, 3, 3)))


@each_save
@on_npu()
def test_a_resume_is_exact_with_each_dtype_memory_format_and_kind_of_step(method, tmp_path):
    jobs = [
        functools.partial(job, fused=True),
        lambda seed: job(seed, network(seed, torch.bfloat16), foreach=True, amsgrad=True),
        lambda seed: job(seed, network(seed).to(memory_format=torch.channels_last)),
    ]
    for number, make_job in enumerate(jobs):
        assert_resumes(tmp_path / str(number), SAVES[method], make_job)


@each_save
@on_npu()
def test_tiled_weights_resume_and_keep_their_format(method, tmp_path):
    import torch_npu

    model, _ = assert_tiled_weights_resume(tmp_path, SAVES[method])
    assert torch_npu.get_npu_format(model.weight) == torch_npu.FRACTAL_Z_3D


@each_save
@on_npu(2)
def test_replicas_are_compared_and_each_rank_keeps_to_its_device(method, tmp_path):
    import torch_npu

    def replica(seed):
        model = nn.parallel.DistributedDataParallel(network(seed))
        torch.npu.manual_seed(seed + 10 * dist.get_rank())
        return job(seed, model)

    model, optimizer = assert_resumes(tmp_path, SAVES[method], replica)
    other = replica(2)
    with Checkpointer(tmp_path) as saver:
        saver.load(model, optimizer)
        saver.save(3, model, optimizer)
        model.module[4].weight.data[60, 200].add_(dist.get_rank())
        SAVES[method](saver, 4, model, optimizer)
        saver.load(*other)
    assert_same(values(*other), values(model, optimizer))
    assert not layerzero_ckpt.open(tmp_path, 3).caveats.diverged
    assert list(layerzero_ckpt.open(tmp_path, 4).caveats.diverged["model"]) == ["4.weight"]
    assert torch_npu.opened_devices() == [dist.get_rank()]


@on_npu(2)
def test_a_replica_on_the_host_equals_one_on_a_device(tmp_path):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(1024, 1024))
    if dist.get_rank():
        model.to("npu")
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model)
    assert sum(file.stat().st_size for file in tmp_path.glob("iter_*/*.pt")) < 1.1 * model.module.weight.nbytes


@on_npu()
def test_a_load_may_cast_and_change_the_device(tmp_path):
    with Checkpointer(tmp_path / "single") as saver:
        saver.save(1, network(0))
        for dtype, device in itertools.product((torch.bfloat16, torch.float16, torch.float32), ("npu", "cpu")):
            other = network(1, dtype, device)
            saver.load(other, weights_only=True)
            assert_same(values(other), values(network(0, dtype, "cpu")))
    model = network(0)
    with Checkpointer(tmp_path / "double") as saver:
        saver.save(1, network(2, torch.float64, "cpu"))
        saver.load(model)
    assert_same(values(model), values(network(2)))


@on_npu()
def test_an_average_and_a_generator_of_the_device_resume(tmp_path):
    def parts(seed):
        model, optimizer = job(seed)
        state = {"generator": torch.Generator("npu:0").manual_seed(seed), "seen": torch.full((), seed, device="npu")}
        return model, optimizer, torch.optim.swa_utils.AveragedModel(model), state

    def go_on(model, optimizer, ema, state):
        train(model, optimizer)
        ema.update_parameters(model)
        return torch.rand(3, device="npu", generator=state["generator"]).cpu(), values(model, optimizer, ema)

    model, optimizer, ema, state = parts(5)
    go_on(model, optimizer, ema, state)
    with Checkpointer(tmp_path) as saver:
        saver.save_async(1, model, optimizer, ema=ema, state=state, overlap=True)
        expected = go_on(model, optimizer, ema, state)
        model, optimizer, ema, state = parts(6)
        assert saver.load(model, optimizer, ema=ema, state=state).state["seen"] == 5
    assert_same(go_on(model, optimizer, ema, state), expected)


@on_npu()
def test_frozen_weights_come_from_their_base_and_no_other(tmp_path):
    def partly_frozen(seed):
        model = network(seed, torch.bfloat16)
        model[4].requires_grad_(False)
        return job(seed, model)

    for seed in (7, 8):
        with Checkpointer(tmp_path / f"base{seed}") as saver:
            saver.save(0, network(seed))
    first = partly_frozen(0)
    second = partly_frozen(1)
    with Checkpointer(tmp_path / "run") as saver:
        saver.load(*first, base=tmp_path / "base7", weights_only=True)
        train(*first)
        saver.save(1, *first, only_trainable=True)
        with pytest.raises(CheckpointError, match=r"4\.weight"):
            saver.load(*second, base=tmp_path / "base8")
        saver.load(*second, base=tmp_path / "base7")
    assert_same(values(*second), values(*first))


@each_save
@on_npu()
def test_nan_is_marked(method, tmp_path):
    model, optimizer = job(0)
    train(model, optimizer)
    with Checkpointer(tmp_path) as saver:
        SAVES[method](saver, 1, model, optimizer)
        train(model, optimizer)
        optimizer.state[model[4].weight]["exp_avg"][3, 5:6].fill_(float("nan"))
        SAVES[method](saver, 2, model, optimizer)
    assert not layerzero_ckpt.open(tmp_path, 1).caveats.non_finite.tensors
    assert "4.weight (exp_avg)" in str(layerzero_ckpt.open(tmp_path, 2).caveats.non_finite)


@on_npu()
def test_the_local_tier_resumes(tmp_path):
    assert_resumes(tmp_path / "root", functools.partial(SAVES["overlap"], tier="local"), job, local=tmp_path / "local")
    assert not list((tmp_path / "root").glob("iter_*"))


@pytest.mark.parametrize("breakage", ["side stream", "step", "formats", "generator"])
@on_npu()
def test_these_checks_fail_without_each_precaution(breakage, tmp_path):
    def save_and_finish(saver, iteration, *job):
        if iteration == 2:  # an earlier save's copy would come late enough to pass for this one's
            saver.save_async(iteration, *job).result()

    owner, name, broken, save = {
        "side stream": (devices.SideStreams, "wait", lambda self: None, save_and_finish),
        "step": (overlap, "_add_step_hook", lambda optimizer: None, SAVES["overlap"]),
        "formats": (devices, "_NPU_PLAIN_FORMATS", range(99), SAVES["save"]),
        "generator": (torch.npu, "set_rng_state", lambda *_: None, SAVES["save"]),
    }[breakage]
    setattr(owner, name, broken)
    with pytest.raises((AssertionError, CheckpointError)):
        assert_tiled_weights_resume(tmp_path, save)
