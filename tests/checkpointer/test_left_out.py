"""What a save leaves out is safe: frozen weights and their base, and non-persistent buffers."""

import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import layerzero_ckpt
from layerzero_ckpt import Checkpointer, CheckpointError, KeepLast
from tests.rigs.plain import Net, assert_same, cli, whole, wrap
from tests.rigs.ranks import run_ranks
from tests.rigs.stamped import iterations


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5000, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    model[:2].requires_grad_(False)
    return model, torch.optim.AdamW(model[2].parameters())


def resumed(root, seed=9, **options):
    model, optimizer = build(seed)
    with Checkpointer(root) as saver:
        saver.load(model, optimizer, **options)
    return model.state_dict()


def names_in(root):
    return layerzero_ckpt.open(root).names()


@pytest.fixture
def base(tmp_path):
    save_file(build(0)[0].state_dict(), tmp_path / "base.safetensors")
    return tmp_path / "base.safetensors"


@pytest.mark.parametrize("method", ["save", "save_async"])
@pytest.mark.parametrize("source", ["base", "script"])
def test_a_frozen_tensor_that_has_changed_is_saved_from_then_on(source, method, base, tmp_path):
    options = {"base": base, "weights_only": True} if source == "base" else {}
    for first in (1, 3):
        model, optimizer = build(first if source == "base" else 0)
        with Checkpointer(tmp_path / "run") as saver:
            saver.load(model, optimizer, **options)
            getattr(saver, method)(first, model, optimizer, only_trainable=True)
            if first == 1:
                model[0].weight.data[4001, 3] = 7
            getattr(saver, method)(first + 1, model, optimizer, only_trainable=True)
        assert names_in(tmp_path / "run") == ["0.weight", "2.bias", "2.weight"]
        assert model[0].weight[4001, 3] == 7
        assert_same(resumed(tmp_path / "run", seed=9 if source == "base" else 0), model.state_dict())
    assert layerzero_ckpt.open(tmp_path / "run", 1).names() == ["2.bias", "2.weight"]


def test_so_is_one_that_changes_before_the_first_save_or_that_the_base_lacks(tmp_path):
    save_file(
        {name: value for name, value in build(0)[0].state_dict().items() if name != "1.bias"},
        tmp_path / "b.safetensors",
    )
    model, optimizer = build(1)
    with Checkpointer(tmp_path / "run") as saver:
        saver.load(model, optimizer, base=tmp_path / "b.safetensors", weights_only=True, allow_missing="1.bias")
        model[1].weight.add_(0.5)
        saver.save(1, model, optimizer, only_trainable=True)
    assert names_in(tmp_path / "run") == ["1.bias", "1.weight", "2.bias", "2.weight"]
    assert_same(resumed(tmp_path / "run"), model.state_dict())


@pytest.mark.slow
def test_a_change_on_one_rank_saves_all_shards(tmp_path):
    def make(kind, seed):
        torch.manual_seed(seed)
        model = Net()
        model.blocks.requires_grad_(False)
        return wrap(model, kind)

    def train():
        model = make("fsdp2", 1)
        with Checkpointer(tmp_path / "run") as saver:
            saver.load(model, base=tmp_path / "base.pt", weights_only=True)
            saver.save_async(1, model, only_trainable=True)
            if dist.get_rank() == 1:
                model.blocks[1].up.weight.to_local().data[0, 0] += 1
            saver.save_async(2, model, only_trainable=True)
        return whole(model, torch.optim.SGD(model.parameters()))["model"]

    torch.save(make("plain", 0).state_dict(), tmp_path / "base.pt")
    expected = run_ranks(2, train, timeout=60)[0]
    assert [name for name in names_in(tmp_path / "run") if "blocks" in name] == ["blocks.1.up.weight"]
    with Checkpointer(tmp_path / "run") as saver:
        saver.load(model := make("plain", 2))
    assert_same(dict(model.state_dict()), dict(expected))


def test_saves_are_whole_once_the_base_is_gone(base, tmp_path):
    model, optimizer = build(1)
    with Checkpointer(tmp_path / "run") as saver:
        saver.load(model, optimizer, base=base.as_uri(), weights_only=True)
        saver.save(1, model, optimizer, only_trainable=True)
        base.unlink()
        saver.save(2, model, optimizer, only_trainable=True)
    assert_same(resumed(tmp_path / "run"), model.state_dict())
    with pytest.raises(CheckpointError, match=r"Missing from the checkpoint.*\n  0.weight"):
        resumed(tmp_path / "run", iteration=1)


def test_a_base_in_the_root_stays_while_a_kept_save_needs_it_and_moves_with_it(tmp_path):
    root, expected = tmp_path / "run", build(0)[0].state_dict()
    with Checkpointer(root) as saver:
        saver.save(100, build(0)[0])
    model, optimizer = build(1)
    with Checkpointer(root, keep=KeepLast(2)) as saver:
        saver.load(model, weights_only=True)
        for iteration in (101, 102, 103):
            saver.save(iteration, model, optimizer, only_trainable=True)
    assert cli("prune", root, "--keep-last", 1)[0] == 0
    assert (iterations(root), names_in(root)) == ([100, 103], ["2.bias", "2.weight"])

    root = root.rename(tmp_path / "moved")
    model, optimizer = build(2)
    with Checkpointer(root, keep=KeepLast(1)) as saver:
        saver.load(model, optimizer)
        assert_same(model.state_dict(), expected)
        saver.save(104, model, optimizer)
        saver.save(105, model, optimizer, only_trainable=True)  # the base has gone with the last save that needed it
    assert iterations(root) == [105]
    assert_same(resumed(root), expected)


def test_a_save_that_replaces_its_own_base_is_whole(tmp_path):
    model, optimizer = build(0)
    with Checkpointer(tmp_path) as saver:
        saver.save(5, model, optimizer)
        saver.load(model, optimizer)
        saver.save(5, model, optimizer, only_trainable=True)
    assert_same(resumed(tmp_path), model.state_dict())


def test_a_base_in_another_root_outlasts_that_runs_retention(tmp_path):
    pretrained, tuned = build(0)[0], build(1)
    expected = {name: value.clone() for name, value in pretrained.state_dict().items()}
    with Checkpointer(tmp_path / "pretraining", keep=KeepLast(1)) as pretraining:
        pretraining.save(1, pretrained)
        with Checkpointer(tmp_path / "tuning") as tuning:
            tuning.load(*tuned, base=tmp_path / "pretraining", weights_only=True)
            tuning.save(1, *tuned, only_trainable=True)
        pretrained[0].weight.add_(1)
        pretraining.save(2, pretrained)
        pretraining.save(3, pretrained)
    assert iterations(tmp_path / "pretraining") == [1, 3]
    assert_same(resumed(tmp_path / "tuning", base=tmp_path / "pretraining", weights_only=True), expected)


def test_a_base_in_the_local_tier_is_not_relied_on(tmp_path):
    model, optimizer = build(0)
    with Checkpointer(tmp_path / "run", local=tmp_path / "local", replicas=0) as saver:
        saver.save(1, model, optimizer, tier="local")
        saver.load(model, optimizer)
        saver.save(2, model, optimizer, only_trainable=True)
    shutil.rmtree(tmp_path / "local")
    assert_same(resumed(tmp_path / "run"), model.state_dict())


def test_adapters_that_to_empty_has_left_unset_are_refused(tmp_path):
    peft = pytest.importorskip("peft")
    save_file(nn.Sequential(nn.Linear(8, 8)).state_dict(), tmp_path / "base.safetensors")
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8)), peft.LoraConfig(r=2, target_modules=["0"]))
    for name, value, reason in (("lora_B", 0.3, "made for other weights"), ("lora_A", 0.0, "could never learn")):
        for param in (param for key, param in model.named_parameters() if name in key):
            param.data.fill_(value)
        with Checkpointer(tmp_path / "run") as saver, pytest.raises(CheckpointError, match=rf"{reason}.*\n.*{name}"):
            saver.load(model, base=tmp_path / "base.safetensors", weights_only=True)


def llama(device="cpu", garbage=None):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    with torch.device(device):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.5)
        )
    if garbage is not None:
        for buffer in model.to_empty(device="cpu").buffers():
            buffer.fill_(garbage)
    return model.eval()


@pytest.mark.parametrize("source", ["save", "folder"])
def test_buffers_that_to_empty_has_left_unset_come_back_or_stop_the_load(source, tmp_path):
    saved, tokens = llama(), torch.arange(16)[None]
    options = {"base": tmp_path / "folder", "weights_only": True} if source == "folder" else {}
    saved.save_pretrained(tmp_path / "folder")
    with Checkpointer(tmp_path / "run") as saver:
        if source == "save":
            saver.save(1, saved)
        saver.load(llama().bfloat16(), **options)
        with pytest.raises(CheckpointError, match=r"to_empty\(\).*non-persistent buffers"):
            saver.load(llama("meta"), **options)
        with pytest.raises(CheckpointError, match=r"Non-persistent buffers .*\n  model.rotary_emb.inv_freq"):
            saver.load(llama("meta", garbage=0.37), **options)
        saver.load(model := llama("meta", garbage=0), **options)
    torch.testing.assert_close(model(tokens).logits, saved(tokens).logits, rtol=0, atol=1e-5)


def with_buffers(**buffers):
    model = nn.Linear(2, 2)
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer, persistent=False)
    return model


def test_a_large_buffer_is_compared_in_all_its_parts_and_may_be_changed_by_name(tmp_path):
    mask = torch.ones(300, 300).tril()
    other = mask.clone()
    other.view(-1)[1:300] = 1
    with Checkpointer(tmp_path) as saver:
        saver.save(1, with_buffers(mask=mask))
        saver.load(with_buffers(mask=mask.bfloat16()))
        with pytest.raises(CheckpointError, match=r"Non-persistent buffers .*\n  mask"):
            saver.load(with_buffers(mask=other))
        saver.load(model := with_buffers(mask=other.clone()), allow_change="mask")
    assert_same(model.mask, other)


def test_a_buffer_that_the_run_itself_changes_resumes(tmp_path):
    for expected in (1.0, 2.0, 4.0):
        model = with_buffers(scale=torch.ones(3), cache=torch.ones(9000))
        with Checkpointer(tmp_path) as saver:
            saver.load(model)
            assert model.scale.tolist() == [expected] * 3
            model.scale *= 2
            model.cache *= 3
            saver.save(int(expected), model)
