"""A load accounts for every tensor, whoever reads the files and however lenient the caller or the model is."""

import functools
import pickle
import sys
import threading

import pytest
import torch

from tests.megatron.support import DISTOPT, MOE, PP2, stock_weights
from tests.rigs.job import only_setup
from tests.rigs.runs import assert_same_parts

LOST = "decoder.layers.1.mlp.linear_fc2.weight"


def skip_what_does_not_fit(model, state_dict, strict=True):
    """Silent about gaps."""
    torch.nn.Module.load_state_dict(model, state_dict, strict=False)


def update_own_state(model, state_dict, strict=True):
    """Copies every tensor, but some onto themselves, so that torch finds none missing."""
    own = model.state_dict()
    own.update({name: value for name, value in state_dict.items() if name in own})
    return torch.nn.Module.load_state_dict(model, own)


def copy_by_hand(model, state_dict, strict=True):
    """Never calls torch's loader."""
    for name, parameter in model.named_parameters():
        if name in state_dict:
            parameter.data.copy_(state_dict[name])


def give_the_model_a_loader(job, loader):
    from megatron.core.models.gpt import GPTModel

    GPTModel.load_state_dict = loader
    only_setup(job)


def force_strict_false(job):
    from megatron.training import training

    training.load_checkpoint = functools.partial(training.load_checkpoint, strict=False)
    only_setup(job)


@pytest.fixture
def weights(unbroken):
    return unbroken().run.state(6)["model"]


def as_a_stock_file(root, weights):
    stock_weights(root, weights)
    return f"--ckpt-format torch --load {root}"


def as_a_plain_file(root, weights):
    torch.save(weights, root / "model.pt")
    return f"--load {root / 'model.pt'}"


@pytest.mark.parametrize("loader", [skip_what_does_not_fit, update_own_state, copy_by_hand])
def test_a_models_own_loader_cannot_leave_a_weight_random(megatron, weights, tmp_path, loader):
    del weights[LOST]
    hook = functools.partial(give_the_model_a_loader, loader=loader)
    assert LOST in megatron.refusal(as_a_stock_file(tmp_path, weights), 1, hook=hook)


def copy_only_the_outer_rows(model, state_dict, strict=True):
    parameter = model.get_parameter(LOST)
    parameter.data[[0, -1]] = state_dict[LOST][[0, -1]]
    copy_by_hand(model, {name: value for name, value in state_dict.items() if name != LOST})


def test_a_weight_that_is_filled_in_part_is_not_taken_for_loaded(megatron, weights, tmp_path):
    hook = functools.partial(give_the_model_a_loader, loader=copy_only_the_outer_rows)
    run = megatron.run(as_a_stock_file(tmp_path, weights), 1, hook=hook)  # our own reader takes over
    assert_same_parts(run.state(0), {"model": weights}, ["model"])


def note_the_loaded_weight(job):
    def note():
        job.record.notes["weight"] = next(p for n, p in job.model[0].named_parameters() if n.endswith(LOST)).data.cpu()
        sys.exit()

    give_the_model_a_loader(job, drop_old_prefix)
    job.after_setup = note


def test_a_stored_nan_is_not_taken_for_a_missing_weight(megatron, weights, tmp_path):
    weights[LOST] = weights[LOST].clone()
    weights[LOST][0, 0] = torch.nan
    flags = as_a_stock_file(tmp_path, {f"old.{name}": value for name, value in weights.items()})
    loaded = megatron.run(flags, 1, hook=note_the_loaded_weight).ranks[0].notes["weight"]
    torch.testing.assert_close(loaded, weights[LOST], rtol=0, atol=0, equal_nan=True)


def drop_from_file(file, name):
    """Runs where Megatron is, since the file has its classes."""
    document = torch.load(file, weights_only=False)
    del document["model"][name]
    torch.save(document, file)


def test_a_glob_names_the_whole_models_layers_under_megatrons_loader(megatron, tmp_path):
    flags = f"--ckpt-format torch {PP2} --load {tmp_path}"
    megatron.run(f"{flags} --save {tmp_path} --save-interval 1 --exit-interval 1", patches=False)
    (file,) = tmp_path.glob("iter_*/mp_rank_00_001/model_optim_rng.pt")
    megatron.call(1, drop_from_file, file, "decoder.layers.0.mlp.linear_fc2.weight")  # the second stage's first
    excusing = f"{flags} --finetune --layerzero-allow-missing"
    assert "decoder.layers.2.mlp.linear_fc2.weight" in megatron.refusal(f"{excusing} 'decoder.layers.0.*'")
    assert megatron.run(f"{excusing} 'decoder.layers.2.*' --exit-interval 1").steps == [1]


def test_a_models_own_loader_is_honoured(megatron, weights, tmp_path):
    flags = as_a_stock_file(tmp_path, {f"old.{name}": value for name, value in weights.items()})
    run = megatron.run(flags, 1, hook=functools.partial(give_the_model_a_loader, loader=drop_old_prefix))
    assert_same_parts(run.state(0), {"model": weights}, ["model"])


def drop_old_prefix(model, state_dict, strict=True):
    copy_by_hand(model, {name.removeprefix("old."): value for name, value in state_dict.items()})


@pytest.mark.parametrize("store", [as_a_stock_file, as_a_plain_file])
def test_strict_false_does_not_leave_a_weight_random(megatron, weights, tmp_path, store):
    del weights[LOST]
    assert LOST in megatron.refusal(store(tmp_path, weights), 1, hook=force_strict_false)


@pytest.mark.parametrize("store", [as_a_stock_file, as_a_plain_file])
def test_only_strict_false_lets_a_stored_tensor_go(megatron, weights, tmp_path, store):
    flags = store(tmp_path, {**weights, "value_head.weight": torch.ones(3)})
    assert "value_head.weight" in megatron.refusal(flags, 1)
    run = megatron.run(flags, 1, hook=force_strict_false)
    assert_same_parts(run.state(0), {"model": weights}, ["model"])
    assert "no place in the model, and are left out: value_head.weight" in run.log


def test_a_stock_file_that_matches_nothing_is_an_error_whatever_is_excused(megatron, weights, tmp_path):
    flags = as_a_stock_file(tmp_path, {f"other.{name}": value for name, value in weights.items()})
    assert "nothing would be loaded" in megatron.refusal(f"{flags} --layerzero-allow-missing '*'", 1)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "predictor.", "base_model.model."])
def test_a_wrappers_spelling_in_a_stock_file_is_resolved(megatron, weights, tmp_path, prefix):
    flags = as_a_stock_file(tmp_path, {prefix + name: value for name, value in weights.items()})
    run = megatron.run(flags, 1, hook=only_setup)
    assert_same_parts(run.state(0), {"model": weights}, ["model"])


@pytest.mark.parametrize("precision", ["--bf16", f"--bf16 {DISTOPT}"])
def test_an_excused_weight_and_its_master_keep_their_initial_values(megatron, weights, tmp_path, precision):
    initial = megatron.run(precision, hook=only_setup).state(0)["model"][LOST]
    del weights[LOST]
    flags = f"{precision} {as_a_stock_file(tmp_path, weights)} --layerzero-allow-missing {LOST} --exit-interval 1"
    run = megatron.run(flags)
    assert torch.equal(run.state(0)["model"][LOST], initial)
    assert run.state(1)["model"][LOST].isfinite().all()


def test_a_stored_weight_that_equals_the_initial_one_counts_as_loaded(megatron, tmp_path):
    initial = megatron.run("", 1, hook=only_setup).state(0)["model"]
    hook = functools.partial(give_the_model_a_loader, loader=drop_old_prefix)
    flags = as_a_stock_file(tmp_path, {f"old.{name}": value for name, value in initial.items()})
    assert_same_parts(megatron.run(flags, 1, hook=hook).state(0), {"model": initial}, ["model"])


def test_what_a_torch_dist_checkpoint_holds_beyond_the_model_is_refused(megatron, tmp_path):
    # Layers of one kind would be stacked into one tensor, whose shape Megatron checks itself.
    flags = f"{MOE} --num-layers 4 --moe-layer-freq 2 --ckpt-format torch_dist --load {tmp_path}"
    megatron.run(f"{flags} --add-qkv-bias --save {tmp_path} --save-interval 1 --exit-interval 1", 1, patches=False)

    megatron.run(f"{flags} --finetune --add-qkv-bias {PP2}", 2, hook=only_setup)
    shallower = f"{flags} --finetune --add-qkv-bias --num-layers 2"
    assert "decoder.layers.2." in megatron.refusal(shallower, 1)
    megatron.run(f"{shallower} --layerzero-allow-missing decoder.layers.[23].*", 1, hook=only_setup)
    assert "decoder.layers.0.self_attention.linear_qkv.bias" in megatron.refusal(f"{flags} --finetune", 1)


def look_around_during_the_load(job):
    from megatron.core.models.gpt import GPTModel
    from megatron.training import checkpointing

    def functions():
        return torch.load, pickle.load, torch.nn.Module.load_state_dict

    def look_from_another_thread():
        job.record.notes["other thread"] = checkpointing.torch.load is before[0]

    def load_state_dict(model, state_dict, strict=True):
        job.record.notes["untouched"] = functions() == before
        thread = threading.Thread(target=look_from_another_thread)
        thread.start()
        thread.join()
        return torch.nn.Module.load_state_dict(model, state_dict, strict)

    def afterwards():
        job.record.notes["restored"] = checkpointing.torch is torch
        sys.exit()

    before = functions()
    GPTModel.load_state_dict, job.after_setup = load_state_dict, afterwards


def test_torch_and_pickle_are_not_patched_while_megatron_loads(megatron, weights, tmp_path):
    run = megatron.run(as_a_stock_file(tmp_path, weights), 1, hook=look_around_during_the_load)
    assert run.ranks[0].notes == {"untouched": True, "other thread": True, "restored": True}


def test_megatrons_loader_cannot_end_the_job_with_status_0(megatron, weights, tmp_path):
    (tmp_path / "iter_0000005").mkdir()
    file = stock_weights(tmp_path / "base", weights)  # it records no iteration
    file.parent.rename(tmp_path / "iter_0000005/mp_rank_00")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
    assert "gave up" in megatron.refusal(f"--ckpt-format torch --load {tmp_path}", 1)
