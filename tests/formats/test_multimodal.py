"""The video and vision-language families, against what MindSpeed-MM's own models computed: see mm_records.py."""

import argparse
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.formats.folders import needs_transformers_5, rewrite
from tests.formats.multimodal_checks import RECORDS, assert_computes, assert_imports_as, trained, weights_by_rank
from tests.formats.support import assert_same, convert, full, load, refused
from tests.rigs import mm_records, mm_settings, tiny_multimodal
from tests.rigs.mm_settings import CASES
from tests.rigs.tiny_multimodal import strictly_loaded, video_model, vision_language_model

pytest.importorskip("diffusers")
pytest.importorskip("transformers")
DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"


def as_file(weights, folder):
    torch.save(weights, folder / "weights.pt")
    return folder / "weights.pt"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("label", CASES)
def test_the_export_computes_what_the_model_did_and_imports_as_its_state_dict(label, tmp_path):
    convert(tmp_path / "stock", tmp_path / "hf", trained(label, tmp_path))
    assert_computes(label, tmp_path / "hf", RECORDS[label]["output"])
    assert_imports_as(label, tmp_path / "hf", tmp_path / "stock", tmp_path)


@pytest.mark.parametrize(
    ("prefix", "beside"),
    [("predictor", "ae"), ("actor", "reference"), ("base_model.model.predictor", "base_model.model.text_encoder")],
)
def test_the_trained_module_is_found_without_a_prefix(prefix, beside, tmp_path):
    flags = trained("vace", tmp_path)
    weights = full(tmp_path / "stock", tmp_path)
    wrapped = {f"{prefix}.{name}": tensor for name, tensor in weights.items()} | {f"{beside}.weight": torch.ones(1)}
    source = as_file(wrapped, tmp_path)
    convert(source, tmp_path / "hf", flags)
    assert_computes("vace", tmp_path / "hf", RECORDS["vace"]["output"])
    convert(source, tmp_path / "megatron", "--to megatron")
    assert_same(full(tmp_path / "megatron", tmp_path), {**weights, f"{beside}.weight": torch.ones(1)})
    assert_same(full(source, tmp_path), wrapped)


def test_a_predictor_beside_another_model_or_of_no_family_keeps_its_name(tmp_path):
    flags = trained("vace", tmp_path)
    weights = {f"predictor.{name}": tensor for name, tensor in full(tmp_path / "stock", tmp_path).items()}
    for kept in ({"predictor.weight": torch.ones(1)}, {**weights, "critic.weight": torch.ones(1)}):
        convert(as_file(kept, tmp_path), tmp_path / "megatron", "--to megatron --force")
        assert_same(full(tmp_path / "megatron", tmp_path), kept)
    assert "--prefix" in refused(tmp_path / "weights.pt", tmp_path / "hf", "--to hf")
    convert(tmp_path / "weights.pt", tmp_path / "hf", f"{flags} --prefix predictor")


def test_a_model_of_no_family_is_told_the_nearest_and_what_differs(tmp_path):
    trained("hunyuan-i2v", tmp_path)
    weights = full(tmp_path / "stock", tmp_path)
    renamed = {name.replace("time_in.", "clock."): tensor for name, tensor in weights.items()}
    message = refused(as_file(renamed, tmp_path), tmp_path / "hf", "--to hf")
    assert "nearest is hunyuan_video, which has no rule for clock.time_embed.0." in message
    assert "needs time_in.time_embed.0, time_in.time_embed.2" in message


@pytest.mark.parametrize(
    "label", ["wan2.2-ti2v", "vace", "hunyuan-i2v", "hunyuan1.5", "cogvideox", "qwen2.5-vl-tied", "qwen3-vl"]
)
def test_settings_that_nothing_tells_are_asked_for(label, tmp_path):
    trained(label, tmp_path)
    assert "--like" in refused(tmp_path / "stock", tmp_path / "hf", "--to hf")


@pytest.mark.parametrize(
    ("label", "changes", "message"),
    [
        ("vace", {"vace_layers": [0]}, "covers vace_dit.vace_blocks.1."),
        ("hunyuan1.5-t2v", {"task_type": "i2v"}, "task_type is i2v, not t2v"),
        ("qwen2.5-vl-tied", {"intermediate_size": 50}, "intermediate_size is 50, not 48"),
        ("qwen2.5-vl-tied", {"num_key_value_heads": 1}, "settings call for 48 rows"),
        ("qwen2.5-vl-tied", {"tie_word_embeddings": False}, "needs text_decoder.output_layer.weight"),
    ],
)
def test_the_folder_of_another_model_is_refused(label, changes, message, tmp_path):
    flags = trained(label, tmp_path)
    (tmp_path / "like/config.json").write_text(json.dumps(config_of(tmp_path / "like") | changes))
    assert message in refused(tmp_path / "stock", tmp_path / "hf", flags)


def test_the_settings_that_a_run_recorded_win_over_the_folder(tmp_path):
    label = "qwen2.5-vl-tied"
    flags = trained(label, tmp_path)
    sections = mm_settings.vision_language(CASES[label], None)
    (file,) = tmp_path.glob("stock/release/*/*.pt")
    torch.save({**load(file), "args": argparse.Namespace(mm_model="model.json", layerzero_mm_model=sections)}, file)
    other = {"rope_theta": 5.0, "rms_norm_eps": 0.1, "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}}
    (tmp_path / "like/config.json").write_text(json.dumps(config_of(tmp_path / "like") | other))
    assert "rope_theta is 100.0, as in the checkpoint" in convert(tmp_path / "stock", tmp_path / "hf", flags).stderr
    assert_computes(label, tmp_path / "hf", RECORDS[label]["output"])


def test_a_head_with_values_of_its_own_is_kept(tmp_path):
    trained("qwen3-vl", tmp_path)
    tied = mm_records.write_config("qwen3-vl-tied", tmp_path / "tied")
    assert "values of its own" in convert(tmp_path / "stock", tmp_path / "hf", f"--to hf --like {tied}").stderr
    assert_computes("qwen3-vl", tmp_path / "hf", RECORDS["qwen3-vl"]["output"])


def test_a_run_under_fsdp2_moves_to_megatrons_layers(tmp_path):
    convert(tmp_path / "stock", tmp_path / "hf", trained("qwen3-vl-moe-layers", tmp_path))
    convert(tmp_path / "hf", tmp_path / "fsdp2", "--to dcp")
    flags = f"--to megatron --transformer-impl local --like {tmp_path / 'like'}"
    convert(tmp_path / "fsdp2", tmp_path / "layers", flags)
    assert_same(weights_by_rank(tmp_path / "layers"), weights_by_rank(tmp_path / "stock"))


@pytest.mark.parametrize("name", tiny_multimodal.VISION_LANGUAGE)
def test_a_folder_that_the_installed_transformers_saved_goes_there_and_back(name, tmp_path):
    model = vision_language_model(name)
    model.save_pretrained(tmp_path / "hf")
    convert(tmp_path / "hf", tmp_path / "megatron", "--to megatron --tp 2 --pp 2")
    assert "args" not in load(tmp_path / "megatron/release/mp_rank_01_001/model_optim_rng.pt")
    convert(tmp_path / "megatron", tmp_path / "back", "--to hf")
    assert_same(strictly_loaded(name, tmp_path / "back").state_dict(), model.state_dict())
    assert "mrope_section" in config_of(tmp_path / "back")["text_config"]["rope_scaling"]  # where 4.57 looks


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("hunyuan", 8, "the 4 attention heads"),
        ("cogvideox", 8, "the 4 attention heads"),
        ("qwen2.5-vl", 4, "the 2 query groups, the 2 heads of the vision tower"),
        ("vace", 2, "Only --tp 1"),
    ],
)
def test_tensor_parallelism_must_divide_the_heads(name, size, message, tmp_path):
    model = video_model(name) if name in tiny_multimodal.VIDEO else vision_language_model(name)
    model.save_pretrained(tmp_path / "hf")
    assert message in refused(tmp_path / "hf", tmp_path / "out", f"--to megatron --tp {size}")


def test_adapters_are_cut_as_the_layer_that_takes_attention_and_mlp(tmp_path):
    trained("hunyuan-i2v", tmp_path)
    weights = full(tmp_path / "stock", tmp_path)
    layer = "single_blocks.0.linear2"
    weights[f"{layer}.lora_A.default.weight"] = weights[f"{layer}.weight"][:3].clone()
    convert(as_file(weights, tmp_path), tmp_path / "cut", "--to megatron --tp 2 --keep-adapters")
    second = load(tmp_path / "cut/release/mp_rank_01/model_optim_rng.pt")["model"]
    assert torch.equal(second[f"{layer}.lora_A.default.weight"], second[f"{layer}.weight"][:3])


def test_a_cogvideox_without_rope_is_imported_with_a_warning_and_comes_back_as_it_was(tmp_path):
    video_model("cogvideox", use_rotary_positional_embeddings=False).save_pretrained(tmp_path / "hf")
    assert "use_rotary_positional_embeddings" in convert(tmp_path / "hf", tmp_path / "mm", "--to megatron").stderr
    convert(tmp_path / "mm", tmp_path / "back", "--to hf")
    assert config_of(tmp_path / "back")["use_rotary_positional_embeddings"] is False


@pytest.mark.parametrize("changes", [{}, {"use_learned_positional_embeddings": True}])
def test_a_model_under_the_librarys_names_exports_whether_the_rules_cover_it_or_not(changes, tmp_path):
    model = video_model("cogvideox", **changes)
    model.save_pretrained(tmp_path / "hf")
    convert(as_file(model.state_dict(), tmp_path), tmp_path / "out", f"--to hf --like {tmp_path / 'hf'}")
    assert_same(load_file(tmp_path / "out" / DIFFUSERS_FILE), model.state_dict())
    convert(tmp_path / "hf", tmp_path / "copy", "--to hf")
    assert_same(load_file(tmp_path / "copy" / DIFFUSERS_FILE), model.state_dict())
    if changes:
        assert "pos_embedding" in refused(tmp_path / "hf", tmp_path / "mm", "--to megatron")


@needs_transformers_5
@pytest.mark.parametrize("share", [1, 2], ids=["down", "gate and up"])
@pytest.mark.parametrize("release", [4, 5])
def test_square_experts_are_read_and_written_the_right_way_round(release, share, tmp_path):
    width = tiny_multimodal.VISION_LANGUAGE["qwen3-vl-moe"]["text_config"]["hidden_size"]
    model = vision_language_model("qwen3-vl-moe", moe_intermediate_size=width // share)
    model.save_pretrained(tmp_path / "source")
    if release == 4:
        weights = model.state_dict()
        rewrite(tmp_path / "source", weights | {name: weights[name].mT for name in weights if ".experts." in name})
    convert(tmp_path / "source", tmp_path / "megatron", "--to megatron")
    name = "text_decoder.decoder.layers.0.mlp.experts.local_experts.1.linear_fc{}.weight"
    experts = model.model.language_model.layers[0].mlp.experts
    imported = full(tmp_path / "megatron", tmp_path)
    assert torch.equal(imported[name.format(1)], experts.gate_up_proj[1])
    assert torch.equal(imported[name.format(2)], experts.down_proj[1])
    for source in ("source", "megatron"):
        convert(tmp_path / source, tmp_path / "hf", "--to hf --force")
        assert_same(strictly_loaded("qwen3-vl-moe", tmp_path / "hf").state_dict(), model.state_dict())
