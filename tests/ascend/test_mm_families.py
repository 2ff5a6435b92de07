"""The video and vision-language families, with MindSpeed-MM's own models and converters as the judges."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.formats.multimodal_checks import assert_computes, assert_imports_as, weights_by_rank
from tests.formats.support import assert_same, convert, full
from tests.rigs import mm_converters, mm_records, tiny_multimodal, tiny_vlms
from tests.rigs.mm_settings import CASES
from tests.rigs.plain import cli
from tests.rigs.tiny_multimodal import VIDEO


def record_in(folder):
    return json.loads((folder / "record.json").read_text())


@pytest.mark.parametrize("label", CASES)
def test_the_export_computes_what_the_model_does_and_imports_as_its_state_dict(mm, label, tmp_path):
    folder = mm.model_cases / label
    convert(folder / "stock", tmp_path / "hf", f"--to hf --like {folder / 'like'}")
    assert_computes(label, tmp_path / "hf", record_in(folder)["output"])
    assert_imports_as(label, tmp_path / "hf", folder / "stock", tmp_path)


def test_the_records_are_those_of_these_models(mm):
    for label, record in mm_records.recorded().items():
        live = record_in(mm.model_cases / label)
        torch.testing.assert_close(*(torch.tensor(each.pop("output")) for each in (live, record)), rtol=0, atol=5e-5)
        assert live == record


@pytest.mark.parametrize("label", [label for label, case in CASES.items() if case.is_saved])
def test_our_own_save_under_tensor_parallelism_exports_too(mm, label, tmp_path):
    folder = mm.model_cases / label
    convert(folder / "ours", tmp_path / "hf", f"--to hf --like {folder / 'like'}")
    assert_computes(label, tmp_path / "hf", record_in(folder)["output"])
    convert(folder / "ours", tmp_path / "megatron", "--to megatron --release")
    assert_same(weights_by_rank(tmp_path / "megatron"), weights_by_rank(folder / "stock"))

    expected = full(folder / "stock", tmp_path)
    for source, target in [("ours", "layerzero"), ("stock", "layerzero"), ("ours", "torch-dist")]:
        convert(folder / source, tmp_path / f"{source}-{target}", f"--to {target}")
        assert_same(full(tmp_path / f"{source}-{target}", tmp_path), expected)


@pytest.fixture(scope="module")
def video_saves(mm):
    root = mm.new_folder("video")
    flags = f"{tiny_vlms.FLAGS} --attention-mask-type general --ckpt-format torch --use-cpu-initialization"
    script = Path(__file__).with_name("mm_video_saves.py")
    mm.run(flags, script=script, model=tiny_vlms.qwen2_5vl(), data=tiny_vlms.DATA, environment={"CASES": str(root)})
    return root


@pytest.mark.parametrize("name", ["hunyuan", "cogvideox1.5"])
def test_a_job_on_another_tp_size_computes_what_the_saved_model_did(mm, video_saves, name):
    outputs = torch.load(video_saves / name / "outputs.pt")
    for way in ("from TP 2 to 1", "from TP 1 to 2"):
        torch.testing.assert_close(outputs[way], outputs["saved"], rtol=0, atol=1e-4)
    assert cli("diff", video_saves / name / "tp1", video_saves / name / "tp2")[0] == 0


@pytest.mark.parametrize("label", [label for label, case in CASES.items() if case.model in VIDEO])
def test_our_save_of_a_video_model_exports_without_a_folder(mm, video_saves, label, tmp_path):
    folder = video_saves / CASES[label].model
    convert(folder / "tp1", tmp_path / "hf", "--to hf")
    assert_computes(label, tmp_path / "hf", record_in(mm.model_cases / label)["output"])


def saved(model, folder):
    model.save_pretrained(folder, max_shard_size="50KB")  # one converter wants an index
    return folder


def files_of(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize(
    ("name", "converter", "layout"),
    [
        ("wan2.2-i2v", mm_converters.wan, ""),
        ("vace", mm_converters.vace, ""),
        ("cogvideox", mm_converters.cogvideox, "--tp 2 --pp 2"),
        ("qwen2.5-vl", mm_converters.qwen2_5_vl, "--tp 2 --pp 2"),
        ("qwen2.5-vl-tied", mm_converters.qwen2_5_vl, "--tp 2 --pp 2"),
        ("qwen3-vl", mm_converters.qwen3_vl, "--tp 2 --pp 2"),
        ("qwen3-vl-moe", mm_converters.qwen3_vl, "--tp 2 --pp 2"),
    ],
)
def test_an_import_is_the_converters_and_the_converters_files_export(mm, name, converter, layout, tmp_path):
    if name in VIDEO:
        model = tiny_multimodal.video_model(name, num_layers=42 if name == "cogvideox" else 3)
    else:
        model = tiny_multimodal.vision_language_model(name)
    source = saved(model, tmp_path / "hf")
    mm.compute(converter, source, tmp_path / "theirs")
    convert(source, tmp_path / "ours", f"--to megatron {layout}")
    assert_same(weights_by_rank(tmp_path / "ours"), weights_by_rank(tmp_path / "theirs"))

    convert(tmp_path / "theirs", tmp_path / "back", f"--to hf --like {source}")
    assert_same(files_of(tmp_path / "back"), files_of(source))


def test_hunyuan_video_is_cut_as_the_converter_cuts_it(mm, tmp_path):
    source = saved(tiny_multimodal.video_model("hunyuan", num_layers=20, num_single_layers=40), tmp_path / "hf")
    convert(source, tmp_path / "whole", "--to megatron")
    mm.compute(mm_converters.cut_hunyuan, tmp_path / "whole", tmp_path / "theirs", 32)
    convert(source, tmp_path / "ours", "--to megatron --tp 2")
    assert_same(weights_by_rank(tmp_path / "ours"), weights_by_rank(tmp_path / "theirs"))


def test_qwen3_vl_has_the_converters_tensors_for_fsdp2(mm, tmp_path):
    source = saved(tiny_multimodal.vision_language_model("qwen3-vl-moe"), tmp_path / "hf")
    mm.compute(mm_converters.qwen3_vl_for_fsdp2, source, tmp_path / "theirs")
    assert_same(full(source, tmp_path), full(tmp_path / "theirs", tmp_path))
