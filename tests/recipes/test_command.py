"""`layerzero-ckpt recipes`, and `doctor --script`."""

import json
import os
from pathlib import Path

import pytest

from tests.rigs.plain import cli

EXAMPLE = (Path(__file__).parents[2] / "examples/recipes/pretrain_qwen3.sh").read_text()


def recipe(folder, flags="", name="train.sh"):
    """The example, with further flags."""
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(EXAMPLE.replace("--save-interval 500", f"--save-interval 500 {flags}"))
    return folder / name


def finding_for(script):
    status, report, _ = cli("recipes", script, "--json")
    (finding,) = report["recipes"]
    assert status == (0 if finding["accepted"]["answer"] else 1)
    return finding


@pytest.mark.parametrize(
    ("flags", "answer", "reason"),
    [
        ("", True, ""),
        ("--fp8-param-gather", False, "--fp8-param-gather keeps"),
        ("--compress-optimizer", False, "--no-save-optim --no-load-optim"),
        ("--compress-optimizer --no-save-optim --no-load-optim", True, ""),
        ("--enable-mg2hf-convert --save your save path", True, ""),
        ("--enable-mg2hf-convert --save s3://bucket/run", False, "a local --save"),
        ("--unaligned-linear --tensor-model-parallel-size $(cat tp)", None, "no usable value"),
        ("--non-persistent-ckpt-type=in_memory", False, "must be `global` or `local`"),
        ("--non-persistent-ckpt-type=local", False, "local has no folder"),
    ],
)
def test_flags_are_accepted_as_at_set_up(flags, answer, reason, tmp_path):
    accepted = finding_for(recipe(tmp_path, flags))["accepted"]
    assert accepted["answer"] is answer
    assert reason in accepted["reason"]


@pytest.mark.parametrize(
    ("flags", "answer", "reason"),
    [
        ("--noop-layers 26,27 --no-masked-softmax-fusion --no-rope-fusion", True, ""),
        ("--rotary-percent 0.5", False, "rotary_percent=0.5"),
        ("--rotary-percent 0.5 --rotary-percent 1.0", True, ""),
        ("--enable-dsa-indexer", False, "enable_dsa_indexer=True"),
        ("--lora-target-modules linear_qkv linear_proj --lora-alpha 8", True, ""),
        ("--add-output-layer-bias", False, "output_layer.bias"),
        ("--my-own-flag", None, "--my-own-flag"),
        ("--hidden-size $WIDTH_THAT_IS_NOT_SET", None, "--hidden-size"),
        ("--apply-query-key-layer-scaling", None, "MindSpeed-LLM"),
    ],
)
def test_an_export_is_foreseen(flags, answer, reason, tmp_path):
    exports = finding_for(recipe(tmp_path, flags))["exports"]
    assert exports["answer"] is answer
    assert reason in exports["reason"]


def test_a_script_in_a_checkout_of_mindspeed_llm_gets_its_defaults(tmp_path):
    (tmp_path / "mindspeed_llm").mkdir()
    exports = finding_for(recipe(tmp_path / "examples", "--apply-query-key-layer-scaling"))["exports"]
    assert exports["answer"] is False


@pytest.mark.parametrize(("model_id", "answer"), [("wandit", True), ("vace", True), ("bagel", False)])
def test_mindspeed_mm_has_its_model_in_a_file(model_id, answer, tmp_path):
    (tmp_path / "train.sh").write_text("torchrun pretrain_sora.py --mm-model ./model.json --layerzero")
    assert "model.json" in finding_for(tmp_path / "train.sh")["exports"]["reason"]
    (tmp_path / "model.json").write_text(json.dumps({"predictor": {"model_id": model_id}}), encoding="utf-8-sig")
    finding = finding_for(tmp_path / "train.sh")
    assert (finding["exports"]["answer"], finding["group"]) == (answer, f"{model_id} + LayerZero")


def test_mindspeed_mm_takes_its_flags_from_a_yaml_file_alone(tmp_path):
    (tmp_path / "train.sh").write_text("torchrun pretrain_transformers.py job.yaml --use-custom-fsdp")
    (tmp_path / "job.yaml").write_text("gpt_args: {precision: {fp8_param_gather: true}}\nmodel: {model_id: qwen3_vl}")
    reason = finding_for(tmp_path / "train.sh")["accepted"]["reason"]
    assert "--fp8-param-gather" in reason
    assert "--use-custom-fsdp" not in reason


@pytest.mark.parametrize("encoding", ["utf-8-sig", "gbk"])
def test_a_script_saved_on_windows_reads_the_same(encoding, tmp_path):
    script = recipe(tmp_path, "--rotary-percent 0.5")
    clean = finding_for(script)
    script.write_text(f"{script.read_text()}# 训练\n", encoding=encoding, newline="\r\n")
    assert finding_for(script) == clean


def test_a_script_in_utf_16_is_named_as_such(tmp_path):
    (tmp_path / "train.sh").write_text(EXAMPLE, encoding="utf-16")
    assert "not text in UTF-8" in finding_for(tmp_path / "train.sh")["accepted"]["reason"]


def test_a_folder_gets_a_row_for_each_recipe_and_each_group(tmp_path):
    recipe(tmp_path, name="dense.sh")
    recipe(tmp_path, "--use-custom-fsdp $FLAGS_THAT_ARE_NOT_SET", name="[red]\x1b.sh")
    recipe(tmp_path / "moe", "--num-experts 8 --expert-model-parallel-size 4 --enable-mhc")
    (tmp_path / "convert.sh").write_text("python convert_ckpt_v2.py --save-dir out")
    status, text, _ = cli("recipes", tmp_path)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert status == 1
    assert lines[1].startswith(r"[red]\x1b.sh no yes") and lines[1].endswith("unset: $FLAGS_THAT_ARE_NOT_SET.")
    assert lines[2] == "dense.sh yes yes"
    assert lines[3].startswith("moe/train.sh yes no The model has enable_mhc=True")
    assert lines[6:8] == ["gpt 2 TP 2, packed masters 2", "gpt + experts 1 TP 1, EP 1, packed masters 1"]
    assert "3 recipe(s): 2 accepted, 1 refused, 0 unknown." in lines


@pytest.mark.parametrize(
    ("command", "answer", "reason"),
    [
        ("torchrun posttrain_flux_dancegrpo.py --save out --mm-model m.json", False, "DanceGRPO"),
        ("python3 -m verl.trainer.main_ppo a=b", None, "VERL_USE_EXTERNAL_MODULES"),
        ("accelerate launch run_clm.py", None, "It starts run_clm.py"),
        ("python finetune.py", None, "It starts finetune.py"),
        ("msrun pretrain_gpt.py --ai-framework mindspore", None, "MindSpore"),
        ("bash -c 'torchrun train_fsdp2.py job.yaml'", None, "cannot be read with certainty"),
    ],
)
def test_a_training_script_that_cannot_be_judged_gets_a_row(command, answer, reason, tmp_path):
    recipe(tmp_path, name="a.sh")
    (tmp_path / "b.sh").write_text(f"python prepare_train_data.py\n{command}\n")
    (tmp_path / "c.sh").write_text("torchrun inference.py")
    status, report, _ = cli("recipes", tmp_path, "--json")
    assert status == 1
    assert [finding["accepted"]["answer"] for finding in report["recipes"]] == [True, answer]
    assert reason in report["recipes"][1]["accepted"]["reason"]


def test_a_recipe_of_an_fsdp2_trainer_is_its_yaml_file_with_its_flags_on_top(tmp_path):
    (tmp_path / "job.yaml").write_text("parallel: {ep_size: 4}\ntraining: {no_save_optim: true, no_save_rng: true}")
    (tmp_path / "a.sh").write_text("torchrun train_fsdp2.py job.yaml --optimization.moe_grouped_gemm True")
    (tmp_path / "b.sh").write_text("torchrun train_fsdp2.py job.yaml --parallel.ep_size=1")
    (tmp_path / "c.sh").write_text("torchrun mindspeed_mm/fsdp/train/trainer.py job.yaml --training.save_format hf")
    (tmp_path / "d.sh").write_text("torchrun train_fsdp2.py gone.yaml")
    findings = cli("recipes", tmp_path, "--json")[1]["recipes"]
    assert [(finding["group"], finding["accepted"]["answer"]) for finding in findings] == [
        ("LLM's FSDP2 trainer + EP + grouped GEMM", True),
        ("LLM's FSDP2 trainer", True),
        ("MM's FSDP2 trainer + EP", False),
        ("LLM's FSDP2 trainer", True),
    ]
    assert "not found: gone.yaml" in findings[3]["accepted"]["reason"]


def test_the_attribute_file_that_macos_leaves_is_no_recipe(tmp_path):
    recipe(tmp_path)
    (tmp_path / "._train.sh").write_text("\0\5\x16\7\0\2\0\0Mac OS X")
    assert cli("recipes", tmp_path)[0] == 0


@pytest.mark.parametrize("keyword", ["while n=$((n + 1)); [ $n -le 3 ]", "until n=$((n + 1)); [ $n -gt 3 ]"])
def test_a_retry_loop_that_counts_in_its_condition_is_read(keyword, tmp_path):
    (tmp_path / "train.sh").write_text(f"n=0\n{keyword}; do\ntorchrun pretrain_gpt.py --save out\ndone\n")
    assert finding_for(tmp_path / "train.sh")["accepted"]["answer"] is True


ENDLESS = {
    "a doubled variable": "A=xxxxxxxx\n" + "A=$A$A\n" * 40,
    "a doubled array": "A=(x)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 40,
    "doubled calls": "f0() { :; }\n" + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(30)) + "f30\n",
    "nested loops": "".join(f"A{n}=1; while true; do A{n}=2; " for n in range(25)) + "done; " * 25 + "\n",
    "a pipe": "source pipe\n",
    "a long file": "#" * (3 << 20) + "\n",
}


@pytest.mark.parametrize("kind", ENDLESS)
def test_reading_ends_on_any_script(kind, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "train.sh").write_text(f"{ENDLESS[kind]}torchrun pretrain_gpt.py --save out\n")
    accepted = finding_for(tmp_path / "train.sh")["accepted"]
    assert accepted["answer"] is None
    assert ("no ordinary file" if kind == "a pipe" else "the limit of") in accepted["reason"]


@pytest.mark.parametrize(("name", "cause"), [("absent.sh", "There is no"), (".", "starts a training program")])
def test_a_path_without_a_recipe_is_bad_usage(name, cause, tmp_path):
    status, _, errors = cli("recipes", tmp_path / name)
    assert status == 2
    assert cause in errors


@pytest.mark.parametrize(("flags", "status", "accepted"), [("", 0, "yes"), ("--use-custom-fsdp", 1, "no")])
def test_doctor_reads_a_script_and_still_makes_its_trial(flags, status, accepted, tmp_path):
    found_status, text, _ = cli("doctor", tmp_path, "--size", 1, "--script", recipe(tmp_path, flags))
    assert found_status == status
    assert f"accepted: {accepted} exports: yes" in " ".join(text.split())
    assert flags in text
    assert "bit for bit" in text
