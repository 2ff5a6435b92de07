"""Megatron's own checkpoints still load under --load, and a run can move over from them in the same folder."""

import functools
import os
import pickle
import shutil

import pytest
import torch

from tests.megatron.support import DISTOPT, TP2, TRACKER, iterations, stock_weights
from tests.rigs.job import only_setup
from tests.rigs.runs import PARTS, assert_exact_resume, assert_same_parts


@pytest.fixture(scope="module", params=["torch", "torch_dist"])
def stock(request, megatron, tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")
    flags = f"--ckpt-format {request.param}"
    megatron.run(f"{flags} --save {root} --save-interval 3 --exit-interval 3", patches=False)
    assert not (root / "iter_0000003/model_0.pt").exists()
    return root, flags


def test_a_stock_run_moves_over_and_then_resumes_from_our_files(megatron, unbroken, stock, tmp_path):
    root = shutil.copytree(stock[0], tmp_path / "root")
    flags = f"{stock[1]} --load {root} --save {root} --save-interval 100"
    first = megatron.run(f"{flags} --exit-interval 4")
    assert first.losses == {4: unbroken().run.losses[4]}
    assert (root / "iter_0000004/model_0.pt").exists()
    assert_exact_resume(megatron.run(f"{flags} --layerzero-keep-last 1"), unbroken().run, start=4)
    assert iterations(root) == [3, 6]  # what Megatron wrote is never pruned

    (root / TRACKER).write_text("3")
    rewound = megatron.run(flags, hook=only_setup)
    assert_same_parts(rewound.state(3), unbroken().run.state(3), PARTS)


@pytest.mark.parametrize("wrapper", ["--fsdp 1", "--fsdp 2"])
def test_a_sharded_job_starts_from_stock_weights(megatron, unbroken, stock, wrapper):
    root, flags = stock
    run = megatron.run(f"{wrapper} {flags} --load {root} --finetune", hook=only_setup)
    assert_same_parts(run.state(0), unbroken().run.state(3), ["model"])


@pytest.mark.parametrize("layout", ["", "--data-parallel-random-init"])
@pytest.mark.parametrize("form", ["torch", "torch_dist"])
def test_a_sharded_job_takes_over_the_random_streams_of_a_stock_run(megatron, tmp_path, form, layout):
    flags = f"--ckpt-format {form} {layout}"
    saved = megatron.run(f"{flags} --save {tmp_path} --save-interval 3 --exit-interval 3", patches=False)
    resumed = megatron.run(f"--fsdp 1 {flags} --load {tmp_path} --no-load-optim", hook=only_setup)
    assert [rank.draws[3] for rank in resumed.ranks] == [rank.draws[3] for rank in saved.ranks]


def test_the_samples_of_a_stock_run_that_was_itself_resumed_carry_over(megatron, stock, tmp_path):
    root = shutil.copytree(stock[0], tmp_path / "root")
    flags = f"{stock[1]} --load {root}"
    megatron.run(f"{flags} --save {root} --save-interval 4 --exit-interval 4", patches=False)
    run = megatron.run(f"--fsdp 1 {flags} --no-load-optim", hook=only_setup)
    assert run.ranks[0].facts[4]["train_samples"] == 4 * 8


def test_a_stock_checkpoint_as_the_pretrained_one(megatron, unbroken, stock, tmp_path):
    root, flags = stock
    layout = TP2 if "torch_dist" in flags else ""
    run = megatron.run(f"{layout} {flags} --load {tmp_path} --pretrained-checkpoint {root}", hook=only_setup)
    assert_same_parts(run.state(0), unbroken().run.state(3), ["model"])


def set_home(job, folder):
    os.environ["HOME"] = str(folder)


@pytest.mark.parametrize("how", ["--load ~/{name}", "--load file://{root}", "--pretrained-checkpoint ~/{name}/"])
def test_megatron_is_given_the_folder_that_the_path_means(megatron, unbroken, stock, how):
    root, flags = stock
    flags += f" {how.format(name=root.name, root=root)} --finetune --exit-interval 1"
    run = megatron.run(flags, 1, hook=functools.partial(set_home, folder=root.parent))
    assert_same_parts(run.state(0), unbroken().run.state(3), ["model"])


def test_ckpt_step_also_chooses_the_distributed_optimizers_file(older_megatron, tmp_path):
    flags = f"--ckpt-format torch --bf16 {DISTOPT}"
    saved = older_megatron.run(f"{flags} --save {tmp_path} --save-interval 3", 1, patches=False)
    resumed = older_megatron.run(f"{flags} --load {tmp_path} --ckpt-step 3", 1, hook=only_setup)
    assert_same_parts(resumed.state(3), saved.state(3))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_the_pickled_code_of_a_stock_file_does_not_run(megatron, unbroken, tmp_path):
    weights = unbroken().run.state(6)["model"]
    stock_weights(tmp_path, weights, note=MakesAFolder(tmp_path / "ran"))
    run = megatron.run(f"--ckpt-format torch --load {tmp_path}", hook=only_setup)
    assert_same_parts(run.state(0), {"model": weights}, ["model"])
    assert not (tmp_path / "ran").exists()


def test_the_pickled_code_of_a_torch_dist_checkpoint_does_not_run(older_megatron, tmp_path):
    flags = f"--ckpt-format torch_dist --load {tmp_path}"
    saved = older_megatron.run(f"{flags} --save {tmp_path} --save-interval 1 --exit-interval 1", 1, patches=False)
    note = MakesAFolder(tmp_path / "ran")
    metadata = tmp_path / "iter_0000001/.metadata"
    document = pickle.loads(metadata.read_bytes())
    document.note = note
    metadata.write_bytes(pickle.dumps(document))
    older_megatron.call(1, add_to_a_torch_file, tmp_path / "iter_0000001/common.pt", str(note.path))
    assert_same_parts(older_megatron.run(flags, 1, hook=only_setup).state(1), saved.state(1), PARTS)
    assert not note.path.exists()


def add_to_a_torch_file(file, path):
    torch.save({**torch.load(file, weights_only=False), "note": MakesAFolder(path)}, file)


def test_a_flipped_bit_in_a_stock_file_is_an_error(megatron, unbroken, tmp_path):
    weights = unbroken().run.state(6)["model"]
    file = stock_weights(tmp_path, weights)
    data = bytearray(file.read_bytes())
    data[data.index(weights["decoder.final_layernorm.weight"].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    assert "model_optim_rng.pt" in megatron.refusal(f"--ckpt-format torch --load {tmp_path}")


def test_a_stock_file_that_lacks_a_weight_is_an_error(megatron, unbroken, tmp_path):
    weights = unbroken().run.state(6)["model"]
    del weights["decoder.final_layernorm.weight"]
    stock_weights(tmp_path, weights)
    flags = f"--ckpt-format torch --load {tmp_path}"
    assert "decoder.final_layernorm.weight" in megatron.refusal(flags)
    run = megatron.run(f"{flags} --layerzero-allow-missing '*.final_layernorm.*'", hook=only_setup)
    assert_same_parts(run.state(0), {"model": {**weights, "decoder.final_layernorm.weight": torch.ones(32)}}, ["model"])


def add_a_tensor_of_unknown_cut(root):
    for rank, file in enumerate(sorted(root.glob("iter_0000003/*/model_optim_rng.pt"))):
        stored = torch.load(file, weights_only=False)
        stored["model"]["own_module.weight"] = torch.full((2, 2), float(rank))
        torch.save(stored, file)


def test_files_that_only_megatron_reads_are_refused_on_another_layout(megatron, tmp_path):
    megatron.run(f"{TP2} --ckpt-format torch --save {tmp_path} --save-interval 3 --exit-interval 3", patches=False)
    megatron.call(1, add_a_tensor_of_unknown_cut, tmp_path)
    assert "only Megatron's loader reads it" in megatron.refusal(f"--ckpt-format torch --load {tmp_path}")
