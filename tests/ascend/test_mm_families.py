"""The video and vision-language families, with MindSpeed-MM's own models and converters as the judges."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.formats.support import assert_same, convert, full, load
from tests.rigs import mm_converters, mm_settings, tiny_multimodal, tiny_vlms
from tests.rigs.mm_settings import CASES, LIBRARY_MODULES
from tests.rigs.tiny_multimodal import VIDEO, VISION_LANGUAGE, library_output, strictly_loaded

SCRIPT = Path(mm_settings.__file__).with_name("mm_models.py")


@pytest.fixture(scope="module")
def cases(mm):
    """A folder for each case, with the library's config in `like`, and what mm_models.py has written."""
    root = mm.new_folder("cases")
    for label, case in CASES.items():
        like = root / label / "like"
        like.mkdir(parents=True)
        if case.model in VIDEO:
            tiny_multimodal.video_model(case.model).save_config(like)
        else:
            (like / "config.json").write_text(json.dumps(VISION_LANGUAGE[case.model]))
    flags = f"{tiny_vlms.FLAGS} --attention-mask-type general --ckpt-format torch --use-cpu-initialization"
    mm.run(flags, environment={"CASES": str(root)}, script=SCRIPT, model=tiny_vlms.qwen2_5vl(), data=tiny_vlms.DATA)
    return root


def assert_computes_the_same(label, folder, export):
    expected = torch.load(folder / "output.pt")
    found = library_output(CASES[label].model, strictly_loaded(CASES[label].model, export))
    assert expected.std() > 0.1
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def weights_by_rank(root):
    weights = {}
    for file in root.glob("release/*/model_optim_rng.pt"):
        for name, tensor in load(file)["model"].items():
            if not name.endswith("_extra_state"):
                weights[f"{file.parent.name}:{name}"] = tensor
    return weights


@pytest.mark.parametrize("label", CASES)
def test_the_export_computes_what_the_model_does_and_imports_as_its_state_dict(cases, label, tmp_path):
    case, folder = CASES[label], cases / label
    convert(folder / "stock", tmp_path / "hf", f"--to hf --like {folder / 'like'}")
    assert_computes_the_same(label, folder, tmp_path / "hf")

    if case.form == LIBRARY_MODULES:
        convert(tmp_path / "hf", tmp_path / "back.pt")
        imported = {f"mp_rank_00:{name}": tensor for name, tensor in torch.load(tmp_path / "back.pt").items()}
        assert_same(imported, weights_by_rank(folder / "stock"))
    elif case.form == mm_settings.MEGATRON_LAYERS:
        convert(tmp_path / "hf", tmp_path / "back", f"--to megatron --tp {case.tp}")
        imported = weights_by_rank(tmp_path / "back")
        if label == "hunyuan1.5-t2v":  # Diffusers has an image embedder for it too
            imported = {name: tensor for name, tensor in imported.items() if ":vision_in." not in name}
        assert_same(imported, weights_by_rank(folder / "stock"))


@pytest.mark.parametrize("label", [label for label, case in CASES.items() if case.is_saved])
def test_our_own_save_under_tensor_parallelism_exports_too(cases, label, tmp_path):
    folder = cases / label
    convert(folder / "ours", tmp_path / "hf", f"--to hf --like {folder / 'like'}")
    assert_computes_the_same(label, folder, tmp_path / "hf")
    convert(folder / "ours", tmp_path / "megatron", "--to megatron --release")
    assert_same(weights_by_rank(tmp_path / "megatron"), weights_by_rank(folder / "stock"))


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
