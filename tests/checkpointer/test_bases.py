"""Loads through wrappers' names, and saves that leave tensors to a base."""

import copy
import logging

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

from layerzero_ckpt import Checkpointer, CheckpointError
from tests.rigs.plain import Net, assert_same, cli, wrap
from tests.rigs.ranks import run_ranks


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=2, target_modules=["0"], **options))


def trained(model):
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=0.01)
    model(torch.ones(4, 8)).square().sum().backward()
    optimizer.step()
    return model


@pytest.fixture
def base(tmp_path):
    save_file(network().state_dict(), tmp_path / "base.safetensors")
    return tmp_path / "base.safetensors"


WRAPPERS = {
    "none": lambda model: model,
    "predictor": lambda model: nn.ModuleDict({"predictor": model}),
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "ddp's": lambda model: nn.ModuleDict({"module": model}),
}


@pytest.mark.parametrize("live", WRAPPERS)
@pytest.mark.parametrize("stored", WRAPPERS)
def test_wrappers_spellings_resolve_on_both_sides(stored, live, tmp_path):
    torch.save(WRAPPERS[stored](network()).state_dict(), tmp_path / "base.pt")
    model = network(1)
    with Checkpointer(tmp_path / "run") as saver:
        saver.load(WRAPPERS[live](model), base=tmp_path / "base.pt")
    assert_same(model.state_dict(), network().state_dict())


def test_a_predictor_beside_a_module_of_the_same_names_is_no_wrapper(base, tmp_path):
    model = network(1)
    model.predictor = network(2)
    with Checkpointer(tmp_path / "run") as saver:
        with pytest.raises(CheckpointError, match=r"Missing from the checkpoint.*\n  predictor.0.bias"):
            saver.load(model, base=base)
        saver.load(model, base=base, allow_missing="predictor.*")
    assert_same(model.predictor.state_dict(), network(2).state_dict())


def test_two_stored_spellings_of_one_tensor_are_refused(tmp_path):
    torch.save(
        {**network(1).state_dict(prefix="module."), **network().state_dict(prefix="predictor.")}, tmp_path / "b.pt"
    )
    with Checkpointer(tmp_path / "run") as saver, pytest.raises(CheckpointError, match="several wrappers' names"):
        saver.load(network(), base=tmp_path / "b.pt")


def test_a_load_that_matches_nothing_is_an_error_whatever_is_excused(base, tmp_path):
    with Checkpointer(tmp_path / "run") as saver, pytest.raises(CheckpointError, match="nothing would be loaded"):
        saver.load(nn.ModuleDict({"other": network()}), base=base, allow_missing="*")


def test_lora_starts_from_a_plain_base_and_its_new_tensors_are_listed(base, tmp_path, caplog):
    model = with_lora(network(1), modules_to_save=["1"])
    with Checkpointer(tmp_path / "run") as saver, caplog.at_level(logging.INFO, "layerzero_ckpt"):
        saver.load(model, base=base, weights_only=True)
    assert_same(model(torch.ones(8)), network()(torch.ones(8)))
    (line,) = [message for message in caplog.messages if ".lora_" in message]
    assert line.startswith("New adapter tensors") and "lora_A" in line and "lora_B" in line

    with Checkpointer(tmp_path / "run") as saver:
        saver.save(1, trained(model), only_trainable=True)
        saver.load(again := with_lora(network(2), modules_to_save=["1"]), base=base)
    assert_same(again.state_dict(), model.state_dict())


def test_adapters_are_neither_dropped_nor_made_anew_at_a_resume(tmp_path):
    with Checkpointer(tmp_path) as saver:
        saver.save(1, network())
        with pytest.raises(CheckpointError, match=r"Missing from the checkpoint.*\n.*lora_A"):
            saver.load(with_lora(network()))
        saver.save(2, trained(with_lora(network())))
        with pytest.raises(CheckpointError, match=r"not in the model.*\n.*lora_A"):
            saver.load(network(), weights_only=True)


@pytest.mark.parametrize("initialisation", ["pissa", "olora"])
def test_frozen_weights_that_an_adapter_has_changed_are_saved(initialisation, base, tmp_path):
    model, again = (with_lora(network(), init_lora_weights=initialisation) for _ in range(2))
    with Checkpointer(tmp_path / "run") as saver:
        with pytest.raises(CheckpointError, match="load the base before adding them"):
            saver.load(copy.deepcopy(model), base=base, weights_only=True)
        saver.save(1, trained(model), only_trainable=True)
        saver.load(again, base=base)
        assert_same(again.state_dict(), model.state_dict())
        saver.load(other := with_lora(network(1)), base=base)
        assert_same(other.state_dict(), model.state_dict())


def test_dora_starts_only_on_the_weights_that_it_took_its_norms_from(base, tmp_path):
    with Checkpointer(tmp_path / "run") as saver:
        with pytest.raises(CheckpointError, match=r"made for other weights.*\n.*lora_magnitude_vector"):
            saver.load(with_lora(network(1), use_dora=True), base=base)
        saver.load(model := with_lora(network(), use_dora=True), base=base)
    torch.testing.assert_close(model(torch.ones(2, 8)), network()(torch.ones(2, 8)))


@pytest.mark.parametrize("names", [("0.weight", "1.weight"), ("0.weight",)], ids=["torch.save", "safetensors"])
@pytest.mark.parametrize("copied", [None, ["1"]])
def test_a_tied_base_loads_under_peft(names, copied, tmp_path):
    def tied(seed):
        model = network(seed)
        model[1].weight = model[0].weight
        return model

    torch.save({k: v for k, v in tied(0).state_dict().items() if k in names or "bias" in k}, tmp_path / "base.pt")
    with Checkpointer(tmp_path / "run") as saver:
        saver.load(model := with_lora(tied(1), modules_to_save=copied), base=tmp_path / "base.pt")
    assert_same(model(torch.ones(8)), tied(0)(torch.ones(8)))


def test_an_adapter_file_leaves_pefts_frozen_copy_alone(tmp_path):
    first, model = trained(with_lora(network(), modules_to_save=["1"])), with_lora(network(), modules_to_save=["1"])
    first.save_pretrained(tmp_path / "adapter")
    with Checkpointer(tmp_path / "run") as saver:
        saver.load(model, base=tmp_path / "adapter/adapter_model.safetensors", allow_missing="*")
    assert_same(model.state_dict(), first.state_dict())


@pytest.mark.parametrize("name", ["predictor", "prompt_encoder"])
def test_a_new_module_is_not_taken_for_a_wrapper_or_an_adapter(name, tmp_path):
    torch.save(nn.ModuleDict({"body": network(), "fc": network()}).state_dict(), tmp_path / "base.pt")
    model = nn.ModuleDict({"body": network(), name: nn.ModuleDict({"fc": network()})})
    with Checkpointer(tmp_path / "run") as saver, pytest.raises(CheckpointError, match=rf"Missing.*\n  {name}.fc"):
        saver.load(model, base=tmp_path / "base.pt", allow_missing="fc.*")


def frozen_but_the_last(seed):
    model = network(seed)
    model[0].requires_grad_(False)
    return model


def test_another_base_is_refused_before_anything_changes_unless_it_is_allowed(base, tmp_path, caplog):
    model = frozen_but_the_last(2)
    with Checkpointer(tmp_path / "run") as saver:
        saver.save(1, frozen_but_the_last(1), only_trainable=True)
        with pytest.raises(CheckpointError, match=r"allow_other_base=True\):\n  0.bias\n  0.weight"):
            saver.load(model, base=base)
        assert_same(model.state_dict(), network(2).state_dict())
        with pytest.raises(CheckpointError, match=r"Not stored, and unlike those .*\n  0.bias\n  0.weight"):
            saver.load(model, allow_missing="0.*")
        saver.load(model, base=base, allow_other_base=True)
        assert "The base has other values than the run was trained with: 0.weight, 0.bias" in caplog.text
    assert_same((model[0].weight, model[1].weight), (network()[0].weight, network(1)[1].weight))


def test_a_base_in_another_dtype_is_compared_as_the_run_had_it(base, tmp_path):
    with Checkpointer(tmp_path / "run") as saver:
        saver.save(1, frozen_but_the_last(0).bfloat16(), only_trainable=True)
        saver.load(model := frozen_but_the_last(1), base=base)
    assert_same(model[0].weight, network()[0].weight)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [("fsdp2", "ddp"), ("fsdp1", "fsdp2")])
def test_digests_hold_on_another_layout(before, after, tmp_path):
    def make(kind, seed):
        torch.manual_seed(seed)
        model = Net()
        model.blocks.requires_grad_(False)
        return wrap(model, kind)

    def save():
        with Checkpointer(tmp_path / "run") as saver:
            saver.save(1, make(before, 0), only_trainable=True)

    def load():
        with Checkpointer(tmp_path / "run") as saver:
            with pytest.raises(CheckpointError, match=r"other values.*\n  blocks.1.up.weight$"):
                saver.load(make(after, 1), base=tmp_path / "wrong.pt")
            assert saver.load(make(after, 1), base=tmp_path / "right.pt").iteration == 1
        dist.barrier()

    state = make("plain", 0).state_dict()
    torch.save(state, tmp_path / "right.pt")
    state["blocks.1.up.weight"][-1, -1] += 1e-6
    torch.save(state, tmp_path / "wrong.pt")
    run_ranks(2, save)
    run_ranks(3, load)


def test_a_partial_checkpoint_never_converts_as_if_it_were_whole(base, tmp_path):
    model, run = frozen_but_the_last(0), tmp_path / "run"
    model[1].bias.requires_grad_(False)
    with Checkpointer(run) as saver:
        saver.save(1, trained(model), only_trainable=True)
    assert cli("convert", run, tmp_path / "copy", "--to", "layerzero")[0] == 0
    for source in (run, tmp_path / "copy"):
        status, _, error = cli("convert", source, tmp_path / "out", "--to", "megatron")
        assert status and "is partial" in error and "1.bias" in error and not (tmp_path / "out").exists()
    status, _, error = cli("convert", run, tmp_path / "part.safetensors")
    assert status == 0 and "The output is partial" in error and "0.weight" in error
    assert cli("convert", run, tmp_path / "out", "--to", "megatron", "--allow-partial")[0] == 0

    save_file(network(1).state_dict(), tmp_path / "other.safetensors")
    status, _, error = cli("convert", run, tmp_path / "whole.safetensors", "--base", tmp_path / "other.safetensors")
    assert status and "not the base that the run was trained with" in error
    status, _, error = cli("convert", run, tmp_path / "whole.safetensors", "--base", base)
    assert status == 0 and "partial" not in error
    assert_same(load_file(tmp_path / "whole.safetensors"), model.state_dict())
