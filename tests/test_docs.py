"""The manual's commands and Python examples work, and its links lead somewhere.

A command that takes long or needs the Ascend stack is only parsed here. tests/ascend/test_manual.py runs the training
commands, and test_example.py, test_demo.py and test_packaging.py run what their names say.
"""

import copy
import dataclasses
import inspect
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import typer
from safetensors.torch import save_file
from torch.distributed.run import parse_args as parse_torchrun

import layerzero_ckpt
from benchmarks.options import parse_options as parse_benchmark
from layerzero_ckpt import Checkpointer, convert_to_megatron, errors
from layerzero_ckpt.cli import build
from layerzero_ckpt.models.families.registry import FAMILIES
from layerzero_ckpt.trainers.settings import Settings
from tests.rigs import manual
from tests.rigs.manual import PAGES, ROOT
from tests.rigs.plain import assert_same, cli

# What the README's training commands leave behind, as the stock programs wrote it.
SAMPLES = {"wan_ckpt": "tests/data/programs/mm_layerzero", "qwen_ckpt": "tests/data/programs/llm_tp2"}
REFERENCE = "docs/reference.md"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The current folder is a new one, with the repository's samples and scripts in their places."""
    for name in ("tests", "examples", "scripts", ".ci"):
        (tmp_path / name).symlink_to(ROOT / name)
    for name, sample in SAMPLES.items():
        (tmp_path / name).symlink_to(ROOT / sample)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def run_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr


def run_command(words):
    while re.fullmatch(r"[A-Z_]+=.*", words[0]):
        words = words[1:]
    match words:
        case ["layerzero-ckpt", *arguments]:
            status, _, message = cli(*arguments)
            assert status == 0, message
        case ["python", "-m", "layerzero_ckpt.convert_to_megatron", *arguments]:
            convert_to_megatron.main(arguments)
        case ["python", "-m", "benchmarks.soak", *_]:
            run_python(*words[1:])
        case ["torchrun", *arguments]:
            launched = parse_torchrun(arguments).training_script
            if launched == "layerzero_ckpt":
                run_python(*manual.on_loopback(words))
            else:
                assert launched in ("patches", "examples/fsdp2.py")
        case ["scripts/benchmark", *arguments]:
            assert os.access("scripts/benchmark", os.X_OK)
            parse_benchmark(arguments)
        case ["python", "-m", "pytest", *arguments]:
            assert_paths_exist(arguments)
        case [script, *arguments] if script.startswith(("scripts/", ".ci/")):
            assert os.access(script, os.X_OK)
            assert_paths_exist(arguments)
        case ["pip", "install", requirement]:
            for extra in re.findall(r"\[(\w+)\]", requirement):
                assert f"\n{extra} = [" in manual.text_of("pyproject.toml")
        case _:
            pytest.fail(f"Teach this test to run {words}.")


def assert_paths_exist(arguments):
    for argument in arguments:
        assert "/" not in argument or os.path.exists(argument)


@pytest.mark.slow
@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("page", [page for page in PAGES if manual.commands(page)])
def test_the_commands_run(page):
    for words in manual.commands(page):
        run_command(words)


def test_both_readmes_have_the_same_commands():
    assert manual.commands("README.md") == manual.commands("README.zh.md")


def run_examples(page, names):
    """Runs a page's Python blocks one after another, with `names` as what they take for given."""
    for code in manual.blocks(page, "python"):
        exec(compile(code, page, "exec"), names)


def test_only_these_pages_have_python_examples():
    pages = {page for page in PAGES if manual.blocks(page, "python")}
    assert pages == {"docs/architecture.md", "docs/converting.md", "docs/format.md", "docs/pytorch.md"}


def small_job(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    return model, torch.optim.AdamW(model.parameters())


def train_one_step(model, optimizer):
    model(torch.rand(3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


class Loader:
    def state_dict(self):
        return {"position": 0}

    def load_state_dict(self, state):
        assert state == self.state_dict()


@pytest.mark.slow
@pytest.mark.usefixtures("checkout")
def test_the_examples_for_plain_pytorch_start_and_resume():
    peft = pytest.importorskip("peft")
    base, _ = small_job(seed=0)
    save_file(base.state_dict(), "base.safetensors")

    def run_page(last_step):
        model, optimizer = small_job(seed=last_step)
        names = {
            "torch": torch,
            "model": model,
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 10),
            "loader": Loader(),
            "last_step": last_step,
            "lora_config": peft.LoraConfig(r=1, target_modules=["0"]),
        }
        names["train_one_step"] = lambda: train_one_step(names["model"], names["optimizer"])
        run_examples("docs/pytorch.md", names)
        return names

    assert run_page(last_step=100)["steps_done"] == 0
    resumed = run_page(last_step=200)
    assert resumed["steps_done"] == 100
    assert_same(resumed["model"].base_model.model[0].base_layer.weight, base[0].weight)
    assert all("lora_" in name for name in layerzero_ckpt.open("adapters").names())


@pytest.mark.usefixtures("checkout")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_example_loads_a_dcp_export():
    saved_model, saved_optimizer = small_job(seed=0)
    train_one_step(saved_model, saved_optimizer)
    with Checkpointer("ckpt") as checkpointer:
        checkpointer.save(1, saved_model, saved_optimizer)
    run_command(["layerzero-ckpt", "convert", "ckpt", "out/fsdp2", "--to", "dcp"])
    model, optimizer = small_job(seed=1)
    run_examples("docs/converting.md", {"model": model, "optimizer": optimizer})
    assert_same(model.state_dict(), saved_model.state_dict())
    assert_same(optimizer.state_dict()["state"], saved_optimizer.state_dict()["state"])


@pytest.mark.usefixtures("checkout")
def test_the_example_opens_a_rank_file_with_torch_alone():
    names = {}
    run_examples("docs/format.md", names)
    assert names["content"]["iteration"] == 3


@pytest.mark.usefixtures("checkout")
def test_the_example_of_a_client_resumes_a_trainer():
    client = {}
    run_examples("docs/architecture.md", client)
    model, optimizer = small_job(seed=0)
    train_one_step(model, optimizer)
    client["save_checkpoint"](SimpleNamespace(model=model, optimizer=optimizer, step=7), "step-7")
    next_draw = torch.rand(3)

    new_model, new_optimizer = small_job(seed=1)
    trainer = SimpleNamespace(model=new_model, optimizer=new_optimizer, step=0)
    client["load_checkpoint"](trainer, "step-7")
    layerzero_ckpt.close()
    assert trainer.step == 7
    assert_same(torch.rand(3), next_draw)
    assert_same(new_model.state_dict(), model.state_dict())
    assert_same(new_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def rows_of_decision_table():
    rows = re.findall(r"^\| ((?:no|yes) \| (?:none|given) \|.*) \|$", manual.text_of("docs/pytorch.md"), re.MULTILINE)
    assert len(rows) == 6
    return [row.split(" | ") for row in rows]


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("row", rows_of_decision_table(), ids=lambda row: "-".join(row[:3]))
def test_a_load_follows_the_table_of_base_and_weights_only(row):
    has_root, base, weights_only, weights_from, optimizer_from, iteration = row
    jobs = {"nowhere": small_job(seed=0), "the base": small_job(seed=1), "the root": small_job(seed=2)}
    for job in jobs.values():
        train_one_step(*job)
    with Checkpointer("base") as checkpointer:
        checkpointer.save(5, *jobs["the base"])
    iterations = {"`load` returns `None`": None, "0": 0, "the base's": 5, "the root's": 7}
    choices = {"`True`": [True], "`False`": [False], "either": [True, False]}
    with Checkpointer("root") as checkpointer:
        if has_root == "yes":
            checkpointer.save(7, *jobs["the root"])
        for choice in choices[weights_only]:
            model, optimizer = copy.deepcopy(jobs["nowhere"])
            restored = checkpointer.load(
                model, optimizer, base="base" if base == "given" else None, weights_only=choice
            )
            expected_model, _ = jobs[weights_from.partition(";")[0]]
            _, expected_optimizer = jobs[optimizer_from]
            assert_same(model.state_dict(), expected_model.state_dict())
            assert_same(optimizer.state_dict()["state"], expected_optimizer.state_dict()["state"])
            assert (restored.iteration if restored else None) == iterations[iteration]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("save", layerzero_ckpt.save),
        ("load", layerzero_ckpt.load),
        ("close", layerzero_ckpt.close),
        ("open", layerzero_ckpt.open),
        ("Checkpointer", Checkpointer),
        (".save", Checkpointer.save),
        (".load", Checkpointer.load),
        (".find", Checkpointer.find),
        (".check_save", Checkpointer.check_save),
    ],
)
def test_the_reference_has_the_signature_of_each_call(name, call):
    signature = inspect.signature(call)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    expected = str(inspect.Signature(parameters)).replace("'", '"')
    assert f"`{name}{expected}`" in manual.text_of(REFERENCE)


def test_the_reference_has_every_export_exception_and_variable():
    exceptions = [
        name for name, value in vars(errors).items() if inspect.isclass(value) and issubclass(value, Exception)
    ]
    variables = [f"LAYERZERO_{field.name.upper()}" for field in dataclasses.fields(Settings)]
    shown = set(re.findall(r"`(\w+)", manual.text_of(REFERENCE)))
    assert {*layerzero_ckpt.__all__, *exceptions, *variables} - shown == set()


def test_every_option_of_the_command_line_is_in_the_reference():
    text = manual.text_of(REFERENCE)
    for command in typer.main.get_command(build()).commands.values():
        options = [option for parameter in command.params for option in parameter.opts if option.startswith("--")]
        assert [option for option in options if option not in text] == []


def test_the_table_of_families_is_that_of_the_family_files():
    classes = re.findall(
        r"^\| [^|]+ \| `(\w+(?:LM|Model|Generation))` \|", manual.text_of("docs/families.md"), re.MULTILINE
    )
    assert classes == [family.architecture for family in FAMILIES]


def test_the_manual_has_all_of_our_megatron_flags_and_no_other():
    source = "".join(path.read_text() for path in ROOT.glob("layerzero_ckpt/megatron/*.py"))
    flags = set(re.findall(r'"(--layerzero-[a-z-]+)"', source))
    assert flags <= set(re.findall(r"--[a-z-]+", manual.text_of(REFERENCE)))
    for page in PAGES:
        assert set(re.findall(r"--layerzero-[a-z-]+", manual.text_of(page))) <= flags


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for link in manual.links(page):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(target), link


def test_the_architecture_names_only_files_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = set(re.findall(r"`([\w/]+(?:/|\.py))`", text)) - {"__init__.py"}
    assert len(paths) > 50
    homes = (ROOT, ROOT / "layerzero_ckpt")
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []
