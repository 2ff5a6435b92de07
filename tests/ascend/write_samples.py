"""Has the stock programs write tests/data/programs, which tests/formats/test_program_samples.py reads.

    scripts/ascend --basetemp /tmp/samples tests/ascend/write_samples.py

Each `*.safetensors` holds the tensors of a live model on one rank. The jobs on several ranks start from the same
weights and train at a learning rate of 0, so their checkpoints must hold those tensors too.
"""

import shutil
from pathlib import Path

from safetensors.torch import save_file

from tests.rigs import mm_records, tiny_wan
from tests.rigs.llm_recipes import QWEN3, QWEN3_LORA, TP2
from tests.rigs.program import WEIGHTS_ONLY
from tests.rigs.tiny_wan import DDP, FSDP2, LAYERZERO

SAMPLES = Path(__file__).resolve().parents[1] / "data/programs"
STILL = f"{WEIGHTS_ONLY} --lr 0 --min-lr 0"
NO_LOCAL_PATH = "--prompt-type-path unused"  # its default would put this machine's folders into the files


def keep(folder, name):
    shutil.rmtree(SAMPLES / name, ignore_errors=True)
    shutil.copytree(folder, SAMPLES / name)


def train(program, name, flags, ranks, **options):
    """Gives rank 0's tensors after the one step."""
    folder = program.new_folder("sample")
    flags = f"{flags} --train-iters 1 --save {folder} --no-save-optim --no-save-rng"
    run = program.run(flags, ranks, stock=True, **options)
    assert run.steps == [1]
    if name:
        keep(folder, name)
    return folder, {key.removeprefix("0:"): value for key, value in run.ranks[0].last_weights.items()}


def test_write_those_of_mindspeed_llm(llm):
    layout = "--target-tensor-parallel-size 2"
    keep(llm.converted("qwen3", f"{layout} --target-pipeline-parallel-size 2"), "llm_converted_tp2_pp2")
    _, weights = train(llm, None, f"{QWEN3} {STILL} --load {llm.converted('qwen3')}", 1)
    save_file(weights, SAMPLES / "llm.safetensors")
    train(llm, "llm_tp2", f"{QWEN3} {TP2} {STILL} {NO_LOCAL_PATH} --load {llm.converted('qwen3', layout)}", 2)
    flags = f"{QWEN3_LORA} {WEIGHTS_ONLY} {NO_LOCAL_PATH} --load {llm.converted('qwen3')} --lora-ckpt-filter"
    _, weights = train(llm, "llm_lora", flags, 1)
    save_file({name: value for name, value in weights.items() if "lora_" in name}, SAMPLES / "llm_lora.safetensors")


def test_write_those_of_mindspeed_mm(mm):
    model = {"predictor": {**tiny_wan.PREDICTOR, "hidden_size": 24}}
    first, weights = train(mm, "mm_ddp", DDP, 1, model=model)
    save_file(weights, SAMPLES / "mm.safetensors")
    train(mm, "mm_layerzero", f"{LAYERZERO} {STILL} --load {first}", 2, model=model)
    # The stock FSDP2 cannot load that one. The seed gives both of its jobs the same weights.
    _, weights = train(mm, None, f"{FSDP2} {STILL}", 1, model=model)
    save_file(weights, SAMPLES / "mm_fsdp2.safetensors")
    train(mm, "mm_fsdp2", f"{FSDP2} {STILL}", 2, model=model)


def test_write_what_mindspeed_mms_models_compute(mm):
    records = sorted(mm.model_cases.glob("*/record.json"))
    mm_records.FILE.write_text("".join(file.read_text() + "\n" for file in records))
