"""`state=`, RNG streams, EMA modules, bases and LoRA."""

import argparse
import collections
import copy
import dataclasses
import pathlib
import random
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError, PerRank
from layerzero_ckpt.tensors import devices
from tests.rigs.plain import assert_same, job, train
from tests.rigs.ranks import run_ranks

VALUES = {
    "numbers": (1, 2**70, -0.0, float("inf"), 3j, True, None),
    "text": ["中文", "\udc80", b"", b"\x00\xff", bytearray(b"ab")],
    "containers": {(1, "a"): {1, 2}, 3: frozenset("ab"), "range": range(1, 9, 2), "queue": collections.deque([1], 4)},
    "dicts": [collections.Counter("aab"), collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1])],
    "numpy": [np.float32(1.5), np.int64(7), np.bool_(True)],
    "torch": [torch.bfloat16, torch.Size([2, 3]), torch.device("cpu")],
    "config": argparse.Namespace(lr=0.1, data=pathlib.Path("a/b")),
}


def test_values_come_back_as_they_were_and_torch_load_reads_the_file(tmp_path):
    model, _ = job()
    arrays = {"array": np.arange(6, dtype=">i2").reshape(2, 3).T, "tensor": torch.arange(6).reshape(2, 3).T}
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model, state={**VALUES, **arrays})
        state = saver.load(model).state
    assert state["array"].dtype == arrays["array"].dtype and np.array_equal(state.pop("array"), arrays["array"])
    assert torch.equal(state.pop("tensor"), arrays["tensor"])
    assert state == VALUES
    assert [type(v) for key in ("text", "dicts", "numpy") for v in state[key]] == [
        type(v) for key in ("text", "dicts", "numpy") for v in VALUES[key]
    ]
    assert layerzero_ckpt.open(tmp_path).state["config"] == VALUES["config"]
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert_same(torch.load(tmp_path / "iter_0000001/model_0.pt", weights_only=True)["model"], model.state_dict())


@dataclasses.dataclass
class Config:
    lr: float


@pytest.mark.parametrize("value", [Config(1.0), print, np.array([None]), {"deep": [object()]}, {Config: 1}])
def test_what_could_not_be_read_back_is_refused_at_the_save(value, tmp_path):
    with Checkpointer(tmp_path) as saver, pytest.raises(CheckpointError, match=r"state\['bad'\]"):
        saver.save(1, job()[0], state={"bad": value})
    assert not list(tmp_path.iterdir())


def test_scheduler_scaler_and_loader_continue(tmp_path):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")

    def make(seed):
        model, optimizer = job(seed=seed)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)
        loader = loaders.StatefulDataLoader(range(40), batch_size=2, shuffle=True)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        return model, optimizer, {"scheduler": scheduler, "loader": PerRank(loader), "scaler": scaler}

    def steps(model, optimizer, state, batches):
        seen = []
        for _ in range(3):
            batch = next(batches)
            state["scaler"].scale(model(batch % 11).square().mean()).backward()
            state["scaler"].step(optimizer)
            state["scaler"].update()
            optimizer.zero_grad()
            state["scheduler"].step()
            seen.append(
                (batch.tolist(), optimizer.param_groups[0]["lr"], state["scaler"].get_scale(), model.gain.item())
            )
        return seen

    model, optimizer, state = make(0)
    batches = iter(state["loader"].value)
    steps(model, optimizer, state, batches)
    with Checkpointer(tmp_path) as saver:
        saver.save(3, model, optimizer, state={**state, "epoch": 4})
        expected = steps(model, optimizer, state, batches)
        model, optimizer, state = make(1)
        assert saver.load(model, optimizer, state=state).state == {"epoch": 4}
    assert steps(model, optimizer, state, iter(state["loader"].value)) == expected


def draws(generators):
    own = [torch.rand(1, generator=generators[key]).item() for key in ("noise", "unmarked", "shared")]
    return [random.random(), np.random.rand(), torch.rand(1).item(), generators["numpy"].random(), *own]


def streams(root, action):
    rank, (model, _) = dist.get_rank(), job()
    random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
    seeds = {"noise": 10 + rank, "unmarked": 20 + rank, "shared": 30}
    generators = {key: torch.Generator().manual_seed(seed) for key, seed in seeds.items()}
    generators["numpy"] = np.random.default_rng(rank)
    state = {**generators, "noise": PerRank(generators["noise"]), "numpy": PerRank(generators["numpy"])}
    with Checkpointer(root) as saver:
        if action == "save":
            first = draws(generators)
            saver.save(5, model, state={**state, "seen": PerRank(rank), "epoch": 2})
            return first, draws(generators)
        return saver.load(model, state=state).state, draws(generators)


def test_each_rank_gets_its_own_streams_back_or_new_distinct_ones(tmp_path, capfd):
    saved = run_ranks(2, lambda: streams(tmp_path, "save"))
    assert run_ranks(2, lambda: streams(tmp_path, "load")) == [({"seen": r, "epoch": 2}, saved[r][1]) for r in range(2)]

    def moved():
        import logging

        logging.getLogger("layerzero_ckpt").handlers = [logging.StreamHandler(open(2, "w", closefd=False))]  # noqa: SIM115
        return streams(tmp_path, "load")

    capfd.readouterr()
    results = run_ranks(3, moved)
    assert capfd.readouterr().err.count("saved on another layout") == 1
    assert results == run_ranks(3, lambda: streams(tmp_path, "load"))
    assert all(state == {"epoch": 2} and values[-1] == saved[0][1][-1] for state, values in results)
    new = [value for _, values in results for value in values[:-1]]
    assert len(set(new)) == len(new) and not set(new) & {value for rank in saved for each in rank for value in each}


def test_needed_state_that_is_absent_changes_nothing(tmp_path):
    with Checkpointer(tmp_path) as saver:
        saver.save(1, job()[0])
        model, optimizer = job(seed=1)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(CheckpointError, match=r"optimizer's state.*weights_only=True"):
            saver.load(model, optimizer)
        with pytest.raises(CheckpointError, match="no state for noise"):
            saver.load(model, state={"noise": torch.Generator()})
        with pytest.raises(CheckpointError, match=r"gain \(ema\)"):
            saver.load(model, ema=copy.deepcopy(model))
        assert_same(model.state_dict(), before)
        assert saver.load(model, state={"noise": torch.Generator()}, allow_missing=["noise"]).iteration == 1


def test_every_wrong_name_and_shape_is_listed_before_anything_changes(tmp_path):
    with Checkpointer(tmp_path) as saver:
        saver.save(1, nn.ModuleDict({"same": nn.Linear(2, 2), "old": nn.Linear(2, 2), "wide": nn.Linear(2, 2)}))
        model = nn.ModuleDict({"same": nn.Linear(2, 2), "new": nn.Linear(2, 2), "wide": nn.Linear(3, 2)})
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(CheckpointError) as caught:
            saver.load(model)
    for text in ("new.weight", "new.bias", "old.weight", "old.bias", "wide.weight: [2, 2] stored, [2, 3] in the model"):
        assert text in str(caught.value)
    assert_same(model.state_dict(), before)


def test_an_averaged_model_and_its_counter_return(tmp_path):
    model, optimizer = job()
    average = torch.optim.swa_utils.AveragedModel(model)
    for step in range(3):
        train(model, optimizer, 1, step)
        average.update_parameters(model)
    with Checkpointer(tmp_path) as saver:
        saver.save(3, model, optimizer, ema=average)
        other, optimizer = job(seed=1)
        loaded = torch.optim.swa_utils.AveragedModel(other)
        saver.load(other, optimizer, ema=loaded)
    assert_same((loaded.state_dict(), other.state_dict()), (average.state_dict(), model.state_dict()))
    assert_same(layerzero_ckpt.open(tmp_path).read("gain", "ema"), average.module.gain.detach())


class Calibrated(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def test_chunks_extra_state_and_odd_tensors(tmp_path):
    def make():
        first, second = nn.ModuleDict({"a": Calibrated(2, 2)}), nn.ModuleDict({"b": nn.Conv2d(3, 4, 2)})
        for i, dtype in enumerate((torch.bool, torch.uint16, torch.float8_e4m3fn, torch.complex64, torch.bfloat16)):
            first.register_buffer(f"odd{i}", (torch.rand(5) * 9).to(dtype))
        first.register_buffer("empty", torch.empty(0, 3))
        first.scalar = nn.Parameter(torch.rand(()))
        return [first, second.to(memory_format=torch.channels_last)]

    def contents(chunks):
        return {k: v.tolist() if torch.is_tensor(v) else v for chunk in chunks for k, v in chunk.state_dict().items()}

    saved = make()
    saved[0]["a"].note = {"scale": 0.25}
    with Checkpointer(tmp_path) as saver:
        for iteration, save in enumerate((saver.save, saver.save_async)):
            save(iteration, saved)
            saver.load(loaded := make())
            assert contents(loaded) == contents(saved)
        with pytest.raises(CheckpointError, match="same name: bias, weight"):
            saver.save(2, [nn.Linear(2, 2), nn.Linear(2, 2)])


def test_one_call_starts_from_a_base_and_later_resumes(tmp_path):
    pretrained, optimizer = job(seed=7)
    train(pretrained, optimizer, 2)
    with Checkpointer(tmp_path / "base") as saver:
        saver.save(2, pretrained, optimizer)

    def start(**options):
        model, optimizer = job(seed=1)
        with Checkpointer(tmp_path / "run") as saver:
            return model, optimizer, saver.load(model, optimizer, **options)

    assert start()[2] is None
    _, loaded, restored = start(base=tmp_path / "base")
    assert restored.iteration == 2
    assert_same(loaded.state_dict()["state"], optimizer.state_dict()["state"])
    model, optimizer, restored = start(base=tmp_path / "base", weights_only=True)
    assert restored.iteration == 0 and not optimizer.state
    assert_same(model.state_dict(), pretrained.state_dict())
    train(model, optimizer, 1)
    with Checkpointer(tmp_path / "run") as saver:
        saver.save(1, model, optimizer)
    _, loaded, restored = start(base=tmp_path / "base", weights_only=True)
    assert restored.iteration == 1
    assert_same(loaded.state_dict()["state"], optimizer.state_dict()["state"])


def test_lora_is_saved_alone_and_never_resumes_on_random_base_weights(tmp_path):
    def make():
        model = nn.ModuleDict({"base": nn.Linear(300, 300).requires_grad_(False), "lora": nn.Linear(300, 1)})
        return model, torch.optim.AdamW(model.parameters())

    base = nn.ModuleDict({"base": nn.Linear(300, 300)})
    save_file(base.state_dict(), tmp_path / "base.safetensors")
    model, optimizer = make()
    with Checkpointer(tmp_path / "run") as saver:
        with pytest.raises(CheckpointError, match=r"lora.bias\n  lora.weight"):
            saver.load(model, optimizer, base=tmp_path / "base.safetensors", weights_only=True)
        saver.load(model, optimizer, base=tmp_path / "base.safetensors", weights_only=True, allow_missing=["lora.*"])
        model["lora"](model["base"](torch.ones(300))).backward()
        optimizer.step()
        saver.save(1, model, optimizer, only_trainable=True)
        assert layerzero_ckpt.open(tmp_path / "run").names() == ["lora.bias", "lora.weight"]
        other, loaded = make()
        moved = (tmp_path / "base.safetensors").rename(tmp_path / "moved.safetensors")
        with pytest.raises(CheckpointError, match=r"base.bias\n  base.weight"):
            saver.load(other, loaded)
        saver.load(other, loaded, base=moved)
    assert_same(other["base"].state_dict(), base["base"].state_dict())
    assert_same(
        (other.state_dict(), loaded.state_dict()["state"]), (model.state_dict(), optimizer.state_dict()["state"])
    )


def test_the_generators_of_the_models_devices_return_even_if_another_is_current(tmp_path, monkeypatch, caplog):
    """As after model.to("cuda:3") without set_device. Generators on the host stand in for four devices."""
    generators = [torch.Generator().manual_seed(index) for index in range(4)]
    api = types.SimpleNamespace(
        current_device=lambda: 0,
        set_device=lambda device: None,
        synchronize=lambda device: None,
        get_rng_state=lambda device: generators[device.index].get_state(),
        set_rng_state=lambda state, device: generators[device.index].set_state(state),
    )
    used = [torch.device("cuda", 3), torch.device("cuda", 1)]
    monkeypatch.setattr(devices, "api", lambda kind: api)
    monkeypatch.setattr(devices, "in_use", lambda: "cuda")
    monkeypatch.setattr(devices, "working_on", lambda tensors: used)

    def draws():
        return [torch.rand(1, generator=generators[index]).item() for index in (0, 1, 3)]

    model, _ = job()
    with Checkpointer(tmp_path) as saver:
        saver.save(1, model)
        expected, host = draws(), random.random()
        saver.load(model)
        assert draws() == expected and "new RNG state" not in caplog.text
        used.pop()
        saver.load(model)
        assert "new RNG state" in caplog.text
        assert draws()[0] == expected[0] and random.random() == host
