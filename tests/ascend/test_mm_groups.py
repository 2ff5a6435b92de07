"""A tiny version of each group of MindSpeed-MM's recipes trains, resumes bit for bit, and resumes on another layout."""

import functools
import json
import math
import shutil

import pytest
import torch

import layerzero_ckpt
from tests.formats.support import assert_same, convert, full
from tests.rigs import mm_groups, tiny_multimodal, tiny_wan
from tests.rigs.exhaustive import cases
from tests.rigs.program import WEIGHTS_ONLY
from tests.rigs.program_state import assert_same_logits, assert_same_state, assert_stores_the_state_of
from tests.rigs.runs import assert_exact_resume, assert_same_tensors, assert_same_training

GROUPS = {
    "wandit + DPO": mm_groups.video_dpo,
    "vace + FSDP2": mm_groups.vace,
    "hunyuanvideo15dit + FSDP2": mm_groups.hunyuan_video,
    "bagel + FSDP2": mm_groups.bagel,
    "qwen2_5vl + FSDP2": mm_groups.qwen2_5vl_fsdp2,
    "qwen3_vl + FSDP2": functools.partial(mm_groups.from_transformers, model_id="qwen3_vl"),
    "qwen3_vl_moe + FSDP2": functools.partial(mm_groups.from_transformers, model_id="qwen3_vl_moe"),
    "mistral3 + FSDP2, LoRA": functools.partial(mm_groups.from_transformers, model_id="mistral3", lora=True),
    "glm4v_moe + FSDP2": functools.partial(mm_groups.from_transformers, model_id="glm4v_moe"),
    "qwen3_omni_moe + FSDP2": functools.partial(mm_groups.from_transformers, model_id="qwen3_omni_moe"),
}
# The others are wrapped and started as one of these is.
ALWAYS = ("wandit + DPO", "mistral3 + FSDP2, LoRA")
# For each group of a family: the model in tiny_multimodal.py that has its class, and the module that is exported.
EXPORTS = {
    "wandit + DPO": ("wan2.2-i2v", "actor."),
    "vace + FSDP2": ("vace", "predictor."),
    "hunyuanvideo15dit + FSDP2": ("hunyuan1.5", "predictor."),
    "qwen2_5vl + FSDP2": ("qwen2.5-vl", ""),
    "qwen3_vl + FSDP2": ("qwen3-vl", ""),
    "qwen3_vl_moe + FSDP2": ("qwen3-vl-moe", ""),
}


def like_flag(settings, folder):
    """For what the tensors of a model with this model.json do not tell."""
    if "init_from_hf_path" in settings:
        return ""  # the save has that folder's files
    if settings.get("model_id") == "qwen2_5vl":
        config = tiny_multimodal.VISION_LANGUAGE["qwen2.5-vl"] | {"num_attention_heads": 2}
        config["vision_config"] = config["vision_config"] | {"hidden_size": 32, "intermediate_size": 48}
    elif "rope_dim_list" in settings.get("predictor", {}):
        config = {"_class_name": "HunyuanVideo15Transformer3DModel", "num_layers": 2, "rope_axes_dim": [4, 6, 6]}
        config["task_type"] = "t2v"
    else:
        return ""
    (folder / "config.json").write_text(json.dumps(config))
    return f"--like {folder}"


def assert_exports(root, options, name, module, folder):
    """The library loads the export, and it has the trained weights. test_mm_families.py has the proof of the rules."""
    convert(root, folder / "hf", f"--to hf {like_flag(options['model'], folder)}")
    tiny_multimodal.strictly_loaded(name, folder / "hf")
    saved = full(root, folder)
    trained = {key.removeprefix(module): tensor for key, tensor in saved.items() if key.startswith(module)}
    exported = {key: tensor for key, tensor in full(folder / "hf", folder).items() if "vision_in." not in key}
    assert_same(exported, trained)


def whole_weights(run, like):
    """Two data-parallel ranks each have all of a weight, or under FSDP2 half of its rows."""
    first, second = (rank.first_weights for rank in run.ranks)
    is_cut = {name: weight.shape != like[name].shape for name, weight in first.items()}
    return {name: torch.cat([first[name], second[name]]) if is_cut[name] else first[name] for name in first}


@pytest.mark.parametrize("group", cases(GROUPS, exhaustive=GROUPS.keys() - ALWAYS))
def test_a_group_resumes_exactly_and_on_one_rank(mm, group, tmp_path):
    flags, options, start = GROUPS[group](mm)
    base = mm.trained(f"{flags} {start}", **options)
    assert all(map(math.isfinite, base.run.losses.values()))
    assert_stores_the_state_of(base.run, layerzero_ckpt.open(base.halfway))
    if group in EXPORTS:
        assert_exports(base.root, options, *EXPORTS[group], tmp_path)
    if "LoRA" in group:  # on the meta device the stock program leaves lora_B random, and so starts unlike its base
        stock = mm.run(f"{flags} {start} --exit-interval 1", stock=True, **options).ranks[0].first_weights
        expected = {name: value * 0 if "lora_B" in name else value for name, value in stock.items()}
        assert any(value.any() for name, value in stock.items() if "lora_B" in name)
        torch.testing.assert_close(base.run.ranks[0].first_weights, expected, rtol=0, atol=0)

    resumed = mm.run(f"{flags} --load {base.halfway}", **options)
    assert_exact_resume(resumed, base.run)

    moved = mm.run(f"{flags} --load {base.halfway}", ranks=1, **options)
    assert moved.steps == [3, 4]
    weights = moved.ranks[0].first_weights
    assert_same_tensors(weights, whole_weights(resumed, weights))
    assert_same_state(moved, base.run)


def test_qwen2_5vl_resumes_exactly_on_two_stages_and_moves_to_two_tp_ranks(mm, tmp_path):
    flags, options, _ = mm_groups.qwen2_5vl(mm, stages=2)
    processor = tmp_path / "processor"
    processor.mkdir()
    like_flag(options["model"], processor)
    small_files = {"tokenizer.json": "{}", "preprocessor_config.json": '{"patch_size": 2}', "chat_template.jinja": "hi"}
    for name, content in small_files.items():
        (processor / name).write_text(content)
    dataset = {"basic_parameters": {}, "preprocess_parameters": {"model_name_or_path": str(processor)}}
    options = {**options, "data": {**options["data"], "dataset_param": dataset}}
    base = mm.trained(flags, **options)
    shutil.rmtree(processor)
    assert_exact_resume(mm.run(f"{flags} --load {base.halfway}", **options), base.run)
    assert_exports(base.root, options, "qwen2.5-vl", "", tmp_path)
    convert(base.root, tmp_path / "served", "--to hf")
    tiny_multimodal.strictly_loaded("qwen2.5-vl", tmp_path / "served")
    assert {name: (tmp_path / "served" / name).read_text() for name in small_files} == small_files

    flags, options, _ = mm_groups.qwen2_5vl(mm, layout="--tensor-model-parallel-size 2")
    moved = mm.run(f"{flags} --load {base.halfway}", **options)
    assert_same_state(moved, base.run)
    assert_same_logits(moved, base.run)
    assert moved.losses == pytest.approx({step: base.run.losses[step] for step in (3, 4)}, abs=0.002)


@pytest.mark.exhaustive
def test_qwen2_5vl_starts_from_its_folder_as_the_stock_program_does_from_our_import(mm, tmp_path):
    flags, options, _ = mm_groups.qwen2_5vl(mm, stages=2)
    convert(mm.trained(flags, **options).root, tmp_path / "hf", f"--to hf {like_flag(options['model'], tmp_path)}")
    convert(tmp_path / "hf", tmp_path / "import", "--to megatron --tp 2 --pp 2")
    flags += f" --tensor-model-parallel-size 2 --train-iters 1 {WEIGHTS_ONLY}"
    stock = mm.run(f"{flags} --load {tmp_path / 'import'}", ranks=4, stock=True, **options)
    assert_same_training(mm.run(f"{flags} --load {tmp_path / 'hf'}", ranks=4, **options), stock)


@pytest.mark.exhaustive
def test_qwen3_vl_with_lora_exports_with_the_adapters_merged(mm, tmp_path):
    flags, options, start = mm_groups.from_transformers(mm, "qwen3_vl_moe", lora=True)
    flags += " --lora-target-parameters experts.gate_up_proj experts.down_proj"
    trained = mm.trained(f"{flags} {start} --lr 0.1 --min-lr 0.1", **options)
    assert_stores_the_state_of(trained.run, layerzero_ckpt.open(trained.halfway))
    assert "no LoRA on a weight" not in trained.run.log  # set-up foresees the export
    root = trained.root
    like = options["model"]["init_from_hf_path"]
    convert(root, tmp_path / "hf", f"--to hf --like {like} --dtype fp32")
    base, merged = (
        tiny_multimodal.strictly_loaded("qwen3-vl-moe", each).state_dict() for each in (like, tmp_path / "hf")
    )
    adapters = full(root, tmp_path)
    assert len(adapters) == 16
    # peft nests the layers of a module's parameters, the first innermost. MindSpeed-MM has the experts in one matrix.
    parameters = {"experts.base_layer": "experts.gate_up_proj", "experts": "experts.down_proj"}
    for name in [name for name in adapters if ".lora_A." in name]:
        layer = name.removeprefix("base_model.model.model.").partition(".lora_A.")[0]
        change = 2 * adapters[name.replace("lora_A", "lora_B")] @ adapters[name]
        assert change.abs().max() > 0.001
        block, _, module = layer.partition(".mlp.")
        weight = base[f"{block}.mlp.{parameters[module]}" if module else f"{layer}.weight"]
        weight += change.view_as(weight)
    torch.testing.assert_close(merged, base)


def test_qwen3_5_resumes_exactly_under_tp_and_ep_and_moves_to_neither(mm):
    flags, options, _ = mm_groups.qwen3_5(mm, tp=2, ep=2)
    base = mm.trained(flags, ranks=4, **options)
    assert_exact_resume(mm.run(f"{flags} --load {base.halfway}", ranks=4, **options), base.run)

    flags, options, _ = mm_groups.qwen3_5(mm)
    flags += " --layerzero-take-first-copy *.out_norm.weight"  # the program does not sum its gradient over TP ranks
    moved = mm.run(f"{flags} --load {base.halfway}", **options)
    assert_same_state(moved, base.run)
    # Linear attention blows up the rounding at a few tokens, and so in the loss.
    expected = torch.cat([rank.logits[3] for rank in base.run.ranks[:2]], dim=-1).float()
    errors = (moved.ranks[0].logits[3] - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.05


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (tiny_wan.LAYERZERO, tiny_wan.FSDP2),
        (tiny_wan.FSDP2, tiny_wan.DDP),
        pytest.param(tiny_wan.DDP, tiny_wan.FSDP2, marks=pytest.mark.exhaustive),
    ],
    ids=["layerzero-to-fsdp2", "fsdp2-to-ddp", "ddp-to-fsdp2"],
)
def test_wan_moves_to_one_rank_and_another_wrapper(mm, before, after):
    base = mm.trained(before)
    moved = mm.run(f"{after} --load {base.halfway}", ranks=1)
    assert_same_state(moved, base.run)


def test_a_resume_at_the_end_of_an_epoch_is_exact_too(mm):
    """There, and only there, an unbroken run starts its loader anew. That draws from the stream of the timesteps."""
    flags, options, start = mm_groups.video_dpo(mm)
    flags += f" --micro-batch-size 1 --global-batch-size {tiny_wan.SAMPLES // 2}"
    base = mm.trained(f"{flags} {start}", ranks=1, **options)
    assert_exact_resume(mm.run(f"{flags} --load {base.halfway}", ranks=1, **options), base.run)
