"""However MindSpeed-LLM divides a pipeline, a checkpoint has the layers of the plain model."""

import json
import shutil

import pytest

import layerzero_ckpt
from tests.formats.old_saves import OLD_LAYERS, old_truth
from tests.formats.support import assert_same, convert, full
from tests.rigs.llm_recipes import DUALPIPEV, PP2, QWEN3, QWEN3_FP32, UNTIED
from tests.rigs.program import WEIGHTS_ONLY
from tests.rigs.runs import assert_same_training

LAYER_LIST = f"{QWEN3_FP32} {PP2} --num-layer-list 3,1"
NOOP = f"{QWEN3_FP32} {PP2} --num-layers 6 --noop-layers 0,4"


def assert_continues(resumed, losses):
    """The loss of step 4 depends on the optimizer's state too."""
    assert resumed.losses == pytest.approx({step: losses[step] for step in (3, 4)}, abs=2e-5)


@pytest.mark.parametrize("flags", [LAYER_LIST, NOOP], ids=["layer-list", "noop"])
def test_an_uneven_pipeline_exports_and_resumes_as_the_plain_model(llm, flags, tmp_path):
    base = llm.trained(flags)
    convert(base.halfway, tmp_path / "hf", "--to hf")
    assert llm.logit_error(tmp_path / "hf", base.run, step=3) < 1e-5
    assert_continues(llm.run(f"{QWEN3_FP32} --load {base.halfway}", ranks=1), base.run.losses)


def test_the_plain_model_resumes_with_noop_layers(llm):
    base = llm.trained(QWEN3_FP32, ranks=1)
    assert_continues(llm.run(f"{NOOP} --load {base.halfway}"), base.run.losses)


def test_the_converters_dualpipev_checkpoint_starts_as_in_the_stock_program(llm, tmp_path):
    layout = "--schedules-method dualpipev --noop-layers 0,3,4,7"
    base = llm.converted("qwen3_untied", f"--target-pipeline-parallel-size 2 {layout}")
    assert_same(full(base, tmp_path), full(llm.hugging_face("qwen3_untied"), tmp_path))
    flags = f"{QWEN3} {UNTIED} {DUALPIPEV} {layout} --num-layers 8 --load {base} {WEIGHTS_ONLY} --train-iters 1"
    assert_same_training(llm.run(flags), llm.run(flags, stock=True))


def old_case(name, root):
    """MindSpeed-LLM would take a folder with a safetensors file for a Hugging Face model."""
    shutil.copytree(OLD_LAYERS / name, root, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    case = json.loads((OLD_LAYERS / name / "case.json").read_text())
    return case, {int(step): loss for step, loss in case["losses"].items()}


@pytest.mark.parametrize("name", ["layer_list_3_1_dp2", "noop_dualpipev", "uneven_virtual_stages"])
def test_a_misnumbered_checkpoint_resumes_on_its_own_layout(llm, name, tmp_path):
    case, losses = old_case(name, tmp_path)
    flags = f"{case['model']} {case['layout']} --load {tmp_path} --save {tmp_path} --save-interval 1"
    assert_continues(llm.run(flags, case["ranks"]), losses)
    assert set(layerzero_ckpt.open(tmp_path, iteration=4).names()) == old_truth(name).keys()


@pytest.mark.parametrize(
    ("name", "layout", "ranks"),
    [("layer_list_3_1", f"{PP2} --num-layer-list 3,1", 4), ("noop_dualpipev", "--micro-batch-size 1", 1)],
)
def test_a_misnumbered_checkpoint_resumes_on_another_layout(llm, name, layout, ranks, tmp_path):
    case, losses = old_case(name, tmp_path)
    assert_continues(llm.run(f"{case['model']} {layout} --load {tmp_path}", ranks), losses)
