"""MindSpeed-LLM's conversions before and after training, with the stock program as the oracle."""

import shutil

import pytest
from safetensors.torch import load_file

from tests.formats.support import convert
from tests.rigs.llm_recipes import EP2, QWEN3, QWEN3_MOE, TP2
from tests.rigs.runs import assert_same_tensors, assert_same_training

NO_STATE = "--no-load-optim --no-load-rng"  # as in the recipes, which then start at iteration 1


def exported(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def files_in(folder):
    """The rig's ranks end with os._exit, which leaves the writer's mark."""
    return {file.name for file in folder.iterdir() if not file.name.startswith(".writer.")}


def copy_of_model(llm, name):
    """The program converts into the model's own folder."""
    return shutil.copytree(llm.hugging_face(name), llm.new_folder("model") / name)


def tell_the_converter_of_grouped_queries(record):
    """By itself, the stock program cannot export such a model."""
    from mindspeed_llm.training import training

    def train(*arguments):
        training.get_args().num_key_value_heads = 2
        return real(*arguments)

    real, training.train = training.train, train


@pytest.fixture(scope="module")
def from_hugging_face(llm):
    """Our run and the stock one, each with its --save. For such a --load, the program turns on both conversions."""
    flags = f"{QWEN3} {TP2} {NO_STATE} --load {copy_of_model(llm, 'qwen3')} --model-type-hf qwen3 --save-interval 2"
    ours, stock = llm.new_folder("ours"), llm.new_folder("stock")
    oracle = llm.run(f"{flags} --save {stock}", stock=True, hook=tell_the_converter_of_grouped_queries)
    return llm.run(f"{flags} --save {ours}"), ours, oracle, stock


def test_hf2mg_trains_as_in_the_stock_program(from_hugging_face):
    run, _, oracle, _ = from_hugging_face
    assert run.steps == oracle.steps == [2, 3, 4]
    assert_same_training(run, oracle)


def test_mg2hf_exports_each_save_as_the_stock_program_does(from_hugging_face):
    _, ours, _, stock = from_hugging_face
    assert files_in(ours) == files_in(stock)
    for export in ("mg2hf_iteration2", "mg2hf_iteration4"):
        assert files_in(ours / export) == files_in(stock / export)
        assert_same_tensors(exported(ours / export), exported(stock / export))


def test_our_own_export_of_that_run_is_the_same(llm, from_hugging_face, tmp_path):
    _, ours, _, _ = from_hugging_face
    convert(ours, tmp_path, f"--to hf --dtype bf16 --like {llm.hugging_face('qwen3')}")
    theirs = exported(ours / "mg2hf_iteration4")
    assert_same_tensors(exported(tmp_path), {name: value for name, value in theirs.items() if name != "lm_head.weight"})


def test_mg2hf_exports_experts_beside_a_background_save(llm, tmp_path):
    flags = f"""
        {QWEN3_MOE.replace("--bf16", "")} {EP2} --train-iters 3 --save {tmp_path / "run"} --save-interval 2
        --async-save --enable-mg2hf-convert --model-type-hf qwen3-moe --hf-save-dir {tmp_path / "exports"}
        --hf-cfg-dir {llm.hugging_face("qwen3_moe")}
    """
    run = llm.run(flags)
    assert files_in(tmp_path / "exports") == {"mg2hf_iteration2"}
    assert llm.logit_error(tmp_path / "exports/mg2hf_iteration2", run, step=3) < 1e-5
