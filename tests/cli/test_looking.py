"""list, inspect, diff, doctor and --help."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from layerzero_ckpt import Checkpointer
from layerzero_ckpt.engine.save import commit
from layerzero_ckpt.engine.save.saver import Saver
from tests.rigs.plain import cli, job
from tests.rigs.stamped import save, stamped

SAMPLES = Path(__file__).parents[1] / "data/mindspeed"
TP2 = SAMPLES / "j_tp2_dp2_swiglu"


def truth():
    return {name[6:]: t for name, t in load_file(TP2 / "expected.safetensors").items() if name.startswith("model.")}


def test_list_shows_each_state_and_what_a_resume_takes(tmp_path):
    save(tmp_path, 1, 5, 2)
    (tmp_path / "iter_0000005/model_0.pt").unlink()
    shutil.copytree(TP2 / "iter_0000003", tmp_path / "iter_0000003")
    status, report, _ = cli("list", tmp_path, "--json")
    rows = [(row["iteration"], row["state"], row["format"], row["samples"]) for row in report["checkpoints"]]
    assert (status, report["current"]) == (0, 2)
    assert rows[1:] == [
        (2, "complete", "layerzero", None),
        (3, "complete", "mindspeed", 72),
        (5, "incomplete", "layerzero", None),
    ]
    assert report["checkpoints"][2]["size"] == sum(file.stat().st_size for file in (TP2 / "iter_0000003").iterdir())
    lines = cli("list", tmp_path)[1].splitlines()
    assert "a resume takes this" in lines[2] and "MindSpeed's" in lines[3] and "4 ranks tp2 dp2" in lines[3]


def test_inspect_filters_measures_and_draws():
    _, report, _ = cli("inspect", TP2, "*.0.mlp.*", "--stats", "--json")
    assert report["layout"]["tp"] == 2 and list(report["parts"]) == ["model", "exp_avg", "exp_avg_sq"]
    expected = {name: tensor for name, tensor in truth().items() if ".0.mlp." in name}
    assert {row["name"]: (row["shape"], row["norm"]) for row in report["tensors"]} == {
        name: (list(tensor.shape), pytest.approx(float(tensor.norm()))) for name, tensor in expected.items()
    }
    picture = cli("inspect", TP2, "decoder.layers.0.mlp.linear_fc2.weight", "--picture")[1]
    assert "0" * 20 + "1" * 20 in picture and "2" * 20 + "3" * 20 in picture


def test_text_from_a_checkpoint_is_printed_as_text(tmp_path):
    name = "[bold red]w[/]\x1b[2J\x9b1m"
    save_file({name: torch.tensor([math.nan, math.inf, -math.inf, 3.0, 4.0])}, file := tmp_path / "w.safetensors")
    assert "[bold red]w[/]\\x1b[2J\\x9b1m" in cli("inspect", file)[1]
    (row,) = cli("inspect", file, "--stats", "--json")[1]["tensors"]
    assert (row["name"], row["norm"], row["nan"], row["inf"]) == (name, 5.0, 1, 2)


def test_diff_across_layouts_and_formats(tmp_path):
    weights, name = truth(), "decoder.layers.1.mlp.linear_fc1.weight"
    save_file(weights, file := tmp_path / "w.safetensors")
    assert cli("diff", TP2, file)[0] == 0
    weights[name][41, 3] += 0.25
    save_file(weights, file)
    status, report, _ = cli("diff", TP2, file, "--json")
    assert status == 1 and [(r["name"], r["max_abs_diff"]) for r in report["tensors"] if not r["equal"]] == [
        (name, pytest.approx(0.25))
    ]
    assert cli("diff", TP2, file, "--tolerance", 0.3)[0] == 0
    for change in ({name: weights[name] * math.nan}, {name: weights[name][:3]}, {"more": torch.ones(1)}):
        save_file(weights | change, file)
        assert cli("diff", TP2, file, "--tolerance", 1e9)[0] == 1


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("list nowhere", 1),
        ("inspect nowhere", 1),
        ("verify .", 1),
        ("diff a b", 1),
        ("prune .", 2),
        ("prune . --keep-every x", 2),
        ("verify", 2),
        ("verify what://x", 1),
    ],
)
def test_bad_input_gets_a_message_and_a_status(arguments, status, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found, out, err = cli(*arguments.split())
    assert (found, out) == (status, "") and err and "Traceback" not in err


def test_help_imports_neither_torch_nor_megatron():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "layerzero_ckpt", "--help"],
        capture_output=True,
        text=True,
        timeout=60,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "convert" in done.stdout and "typer" in imported and not imported & {"torch", "numpy", "megatron"}


@pytest.mark.slow
def test_doctor_under_torchrun(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [
        *launcher,
        "-m",
        "layerzero_ckpt",
        "doctor",
        tmp_path,
        "--size",
        "24",
        "--replica-folder",
        tmp_path,
        "--json",
    ]
    report = json.loads(subprocess.run(command, capture_output=True, timeout=200, check=True).stdout)
    assert (report["ranks"], report["bytes"], report["versions"]["torch"][:3]) == (2, 48 << 20, torch.__version__[:3])
    assert set(report["seconds"]) == {
        "save",
        "load",
        "first_pause",
        "later_pause",
        "overlap_pause",
        "replicated_save",
        "replica_load",
    }
    assert len(report["hardware"]) == 2 and not list(tmp_path.iterdir())


def test_diff_takes_a_hugging_face_folder_under_either_set_of_names(tmp_path):
    source = SAMPLES / "e_tp2_pp2_dp2_llama"
    assert cli("convert", source, tmp_path, "--to", "hf")[0] == 0
    for other, count in ((source, 27), (tmp_path / "model.safetensors", 39)):
        status, result, _ = cli("diff", tmp_path, other, "--json")
        assert (status, result["compared"]) == (0, count)


@pytest.mark.parametrize("value", ["1e-5", math.nan, -1])
def test_a_setting_that_is_no_number_is_named(value, tmp_path):
    assert cli("convert", SAMPLES / "e_tp2_pp2_dp2_llama", tmp_path, "--to", "hf")[0] == 0
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "rms_norm_eps": value}))
    status, _, error = cli("inspect", tmp_path)
    assert status == 1
    assert f"rms_norm_eps is {value!r}, not a positive number" in error


def test_prune_says_so_if_the_path_is_no_save_root(tmp_path):
    status, _, error = cli("prune", TP2 / "iter_0000003", "--keep-last", "1")
    assert status == 2
    assert "one checkpoint, not a save root" in error


def test_diff_compares_a_tied_name_with_the_one_that_the_other_side_has(tmp_path):
    model, _ = job()
    with Checkpointer(tmp_path / "root") as saver:
        saver.save(1, model)
    save_file({n: t for n, t in model.state_dict().items() if n != "head.weight"}, tmp_path / "full.safetensors")
    status, result, _ = cli("diff", tmp_path / "root", tmp_path / "full.safetensors", "--json")
    assert (status, result["compared"]) == (0, len(model.state_dict()))


def test_verify_checks_every_iteration_of_a_root(tmp_path):
    save(tmp_path, 1, 2, 3, 4)
    (tmp_path / "iter_0000005").mkdir()
    (tmp_path / "iter_0000005/.unfinished").touch()
    status, text, _ = cli("verify", tmp_path, "--all")
    assert (status, text.count(": OK")) == (0, 4)
    file = tmp_path / "iter_0000001/model_0.pt"
    file.write_bytes(file.read_bytes()[:2000] + b"damage" + file.read_bytes()[2006:])
    (tmp_path / "iter_0000003/manifest.json").unlink()
    assert cli("verify", tmp_path)[0] == 0
    status, result, _ = cli("verify", tmp_path, "--all", "--json")
    assert status == 1 and [each["ok"] for each in result["checkpoints"]] == [False, True, False, True]
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("9")
    checked = cli("verify", tmp_path, "--all", "--json")[1]["checkpoints"]
    assert "which is gone" in checked[0]["problems"][0] and len(checked) == 5
    assert cli("verify", tmp_path / "iter_0000001", "--all")[0] == 1
    assert cli("verify", tmp_path / "nothing", "--all")[0] == 1
    assert cli("verify", tmp_path, "--all", "--iteration", 2)[0] == 2


def test_list_shows_what_each_save_cost(tmp_path, monkeypatch):
    """The clock stands still, but for 2 s as the tensors are collected, and 5 s as the file is written."""
    now = [0.0]

    def taking(seconds, function):
        def slow(*arguments, **options):
            now[0] += seconds
            return function(*arguments, **options)

        return slow

    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr(Saver, "_snapshot", taking(2, Saver._snapshot))
    monkeypatch.setattr(commit._Write, "write_file", taking(5, commit._Write.write_file))
    with Checkpointer(tmp_path / "run") as saver:
        saver.save(1, stamped(1))
        saver.save_async(2, stamped(2))
    rows = cli("list", tmp_path / "run", "--json")[1]["checkpoints"]
    assert [(row["seconds"], row["pause"]) for row in rows] == [(7, 7), (7, 2)]
    assert "7.00 s  2.00 s" in cli("list", tmp_path / "run")[1]
    monkeypatch.undo()
    cli("convert", tmp_path / "run", tmp_path / "converted", "--to", "layerzero")
    for root in (tmp_path / "converted", SAMPLES.parent / "format_2/pytorch"):
        assert cli("list", root, "--json")[1]["checkpoints"][0]["seconds"] is None
