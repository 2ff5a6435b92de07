"""Layer numbers in stored files: Megatron's own, and those that format version 1 got wrong."""

import json
import re
import shutil
import zipfile

import pytest
import torch
from typer.testing import CliRunner

import layerzero_ckpt
from layerzero_ckpt.cli import build
from layerzero_ckpt.errors import CorruptCheckpoint
from layerzero_ckpt.formats.native.reader import open_native
from layerzero_ckpt.io.stores import locate
from layerzero_ckpt.sharding.shards import Shard
from layerzero_ckpt.tensors import reader
from tests.formats.old_saves import OLD_LAYERS, old_truth
from tests.formats.support import assert_same, convert, full, load, refused, sample, truth

OLD_CASES = [
    "layer_list_3_1",
    "layer_list_3_1_dp2",
    "layer_list_1_3",
    "noop_dualpipev",
    "uneven_virtual_stages",
    "multimodal_stages",
]


def verify(path):
    return CliRunner().invoke(build(), ["verify", str(path)], catch_exceptions=False)


@pytest.mark.parametrize("case", OLD_CASES)
def test_a_misnumbered_checkpoint_opens_whole_under_the_right_names(case, tmp_path):
    assert_same(full(OLD_LAYERS / case, tmp_path), old_truth(case))
    moments = old_truth(case, "exp_avg")
    if moments:
        assert_same(full(OLD_LAYERS / case, tmp_path, "--part exp_avg"), moments)
    assert verify(OLD_LAYERS / case).exit_code == 0


@pytest.mark.parametrize("case", OLD_CASES)
def test_a_copy_of_a_misnumbered_checkpoint_needs_no_repair(case, tmp_path):
    assert "wrong numbers" in convert(OLD_LAYERS / case, tmp_path / "copy", "--to layerzero").stderr
    assert "wrong numbers" not in convert(tmp_path / "copy", tmp_path / "copy.pt").stderr
    assert_same(load(tmp_path / "copy.pt"), old_truth(case))
    assert_same(
        full(tmp_path / "copy", tmp_path, "--part exp_avg"), full(OLD_LAYERS / case, tmp_path, "--part exp_avg")
    )
    with layerzero_ckpt.open(tmp_path / "copy") as copy:
        wanted = {name: Shard.whole(copy.info(name).shape) for name in copy.names()}
        assert copy.saved_params(wanted).keys() == old_truth(case).keys()
    assert verify(tmp_path / "copy").exit_code == 0


def test_a_node_with_only_its_own_files_reads_its_own_layers_and_no_others(tmp_path):
    case, last, third = "layer_list_3_1_dp2", "decoder.layers.3.mlp.linear_fc1.weight", "decoder.layers.2."
    for node, absent in (("first", (2, 3)), ("second", (0, 1))):
        shutil.copytree(OLD_LAYERS / case / "iter_0000002", tmp_path / node)
        for rank in absent:
            (tmp_path / node / f"model_{rank}.pt").unlink()
    first, second = (open_native(locate(tmp_path / node)) for node in ("first", "second"))
    assert first.names() == second.names()
    assert set(first.names()) == old_truth(case).keys()
    assert torch.equal(second.read(last), old_truth(case)[last])
    hidden_by_collision = last.replace("decoder.layers.3.", third)
    assert torch.equal(first.read(hidden_by_collision), old_truth(case)[hidden_by_collision])
    with pytest.raises(CorruptCheckpoint, match=r"model_2\.pt"):
        reader.read(last, first.lazy_tensor(last))


def test_an_old_run_with_noop_layers_exports_as_the_plain_model(tmp_path):
    source = OLD_LAYERS / "noop_dualpipev"
    assert layerzero_ckpt.open(source).args.noop_layers == [0, 3, 4, 7]
    for target, flags in (("megatron", ""), ("torch-dist", "--pp 1")):
        convert(source, tmp_path / target, f"--to {target} {flags}")
        args = layerzero_ckpt.open(tmp_path / target).args
        assert (args.num_layers, args.noop_layers, args.schedules_method) == (4, None, None)
        assert_same(full(tmp_path / target, tmp_path), old_truth("noop_dualpipev"))
    convert(source, tmp_path / "hf", "--to hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["num_hidden_layers"] == 4


def test_noop_layers_stay_where_only_they_make_the_stages_even(tmp_path):
    said = convert(OLD_LAYERS / "noop_dualpipev", tmp_path / "out", "--to megatron --pp 8").stderr
    assert "--num-layers 8 --noop-layers 0,3,4,7" in said
    stages = [load(file)["model"] for file in sorted((tmp_path / "out").glob("iter_*/*/*.pt"))]
    assert [any(".layers.0." in name for name in stage) for stage in stages] == [n in (1, 2, 5, 6) for n in range(8)]
    assert_same(full(tmp_path / "out", tmp_path), old_truth("noop_dualpipev"))


WHOLE = "layer_list_1_3"


def write_stages(root, ranks, **arguments):
    """Megatron's `torch` format. For each rank and chunk, `ranks` lists the layers: None is one without tensors."""
    weights = old_truth(WHOLE)
    args = layerzero_ckpt.open(OLD_LAYERS / WHOLE).args
    vars(args).update({"num_layer_list": None, "pipeline_model_parallel_size": len(ranks), **arguments})
    last = max(layer or 0 for chunks in ranks for layers in chunks for layer in layers)
    for rank, chunks in enumerate(ranks):
        document = {"args": args, "iteration": 2}
        for number, layers in enumerate(chunks):
            state = document["model" if len(chunks) == 1 else f"model{number}"] = {}
            for name, tensor in weights.items():
                found = re.match(r"decoder\.layers\.([0-9]+)", name)
                if found and int(found[1]) in layers:
                    state[name.replace(found[0], f"decoder.layers.{layers.index(int(found[1]))}")] = tensor
                elif not found and (0 if name.startswith("embedding") else last) in layers:
                    state[name] = tensor
        folder = root / "iter_0000002" / (f"mp_rank_00_{rank:03d}" if len(ranks) > 1 else "mp_rank_00")
        folder.mkdir(parents=True)
        torch.save(document, folder / "model_optim_rng.pt")
    (root / "latest_checkpointed_iteration.txt").write_text("2")
    return root


@pytest.mark.parametrize(
    ("ranks", "arguments"),
    [
        ([[[0], [2]], [[1], [3]]], {}),
        ([[[0], [3]], [[1], [2]]], {"schedules_method": "dualpipev"}),
        ([[[0], [3]], [[1], [2]]], {}),
        ([[[0, 1, 2]], [[3]]], {"num_layer_list": "3,1"}),
        ([[[0], []], [[1, 2], [3]]], {"pipeline_num_transformer_layers": [[1, 0], [2, 1]]}),
        ([[[None, 0, 1]], [[2, 3, None]]], {"num_layers": 6, "noop_layers": {0, 5}}),
        ([[[0, None, None]], [[1, 2, 3]]], {"num_layers": 6, "noop_layers": "1,2"}),
        ([[[0, None, 1, 2, 3]]], {"num_layers": 5, "noop_layers": {1}}),
        (
            [[[None, 0], [3, None]], [[1, None], [None, 2]]],
            {"num_layers": 8, "noop_layers": {0, 3, 4, 7}, "schedules_method": "dualpipev"},
        ),
    ],
)
def test_megatrons_stages_are_read_in_the_order_of_the_schedule(ranks, arguments, tmp_path):
    source = write_stages(tmp_path / "source", ranks, **arguments)
    assert_same(full(source, tmp_path), old_truth(WHOLE))
    assert verify(source).exit_code == 0
    convert(source, tmp_path / "again", "--to megatron")
    assert_same(full(tmp_path / "again", tmp_path), old_truth(WHOLE))


@pytest.mark.parametrize(("ranks", "lacking"), [([[[0, None]], [[2, 3]]], 1), ([[[0, 1]], [[2, None]]], 3)])
def test_a_layer_that_the_arguments_promise_is_missed(ranks, lacking, tmp_path):
    source = write_stages(tmp_path / "source", ranks)
    result = verify(source)
    assert result.exit_code == 1
    assert f"promise 4 layers, but it has 3 of them: it lacks decoder.layers.{lacking}" in result.stdout
    for target in ("hf", "megatron", "torch-dist", "dcp", "full"):
        assert f"lacks decoder.layers.{lacking}" in refused(source, tmp_path / "out.pt", f"--to {target}")
    kept = {name: t for name, t in old_truth(WHOLE).items() if f"layers.{lacking}." not in name}
    assert_same(full(source, tmp_path, "--allow-partial"), kept)


def test_uneven_stages_that_do_not_add_up_are_refused(tmp_path):
    source = write_stages(tmp_path / "source", [[[0, 1, None]], [[3]]], num_layer_list="3,1")
    assert "promise 4 layers, but its stages hold 2, 1" in refused(source, tmp_path / "out.pt")


def test_copies_that_differ_between_tp_ranks_of_megatrons_files_are_not_exported(tmp_path):
    name = "decoder.layers.0.input_layernorm.weight"
    convert(sample("e"), tmp_path / "source", "--to megatron --tp 2 --pp 2")
    assert not layerzero_ckpt.open(tmp_path / "source").caveats.diverged
    file = tmp_path / "source/iter_0000003/mp_rank_01_001/model_optim_rng.pt"
    document = load(file)
    document["model"][name] += 1
    torch.save(document, file)
    layers = len({key.split(".")[2] for key in truth("e") if ".layers." in key})
    whole_name = name.replace(".0.", f".{layers // 2}.")
    assert list(layerzero_ckpt.open(tmp_path / "source").caveats.diverged["model"]) == [whole_name]
    assert whole_name in refused(tmp_path / "source", tmp_path / "out.pt")


def test_noop_layers_get_no_number_under_pefts_prefix_either(tmp_path):
    source = write_stages(tmp_path / "source", [[[0, None, 1]], [[None, 2, 3]]], num_layers=6, noop_layers={1, 3})
    for file in source.glob("iter_*/*/*.pt"):
        document = torch.load(file, weights_only=False)
        document["model"] = {f"base_model.model.{name}": tensor for name, tensor in document["model"].items()}
        torch.save(document, file)
    assert_same(full(source, tmp_path, "--prefix base_model.model"), old_truth(WHOLE))


def test_copies_that_differ_between_tp_ranks_of_mindspeeds_files_are_not_exported(tmp_path):
    name = "decoder.layers.1.mlp.linear_fc2.bias"
    shutil.copytree(sample("c"), tmp_path / "source")
    assert not layerzero_ckpt.open(tmp_path / "source").find_diverged()
    value = truth("c")[name][0]
    for rank in (1, 3):  # the second tensor-parallel rank of each replica
        replace_in_archive(tmp_path / f"source/iter_0000003/model_{rank}.pt", value, value + 1)
    assert layerzero_ckpt.open(tmp_path / "source").find_diverged()["model"].keys() == {name}
    assert f"{name} (model) differs between tensor-parallel" in refused(tmp_path / "source", tmp_path / "out.pt")


def replace_in_archive(file, old, new):
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, data.replace(old.numpy().tobytes(), new.numpy().tobytes()))
