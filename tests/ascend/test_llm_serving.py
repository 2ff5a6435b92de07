"""The export of a MindSpeed-LLM run, made without flags, chats and stops by itself."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.formats.hf_models import download
from tests.formats.support import assert_same, convert
from tests.rigs.llm_recipes import COMMON, QWEN3, SFT

SMOLLM2 = f"""
    {COMMON} --num-layers 30 --hidden-size 576 --ffn-hidden-size 1536 --num-attention-heads 9 --rotary-base 100000
    --group-query-attention --num-query-groups 3 --norm-epsilon 1e-5 --max-position-embeddings 8192
    --padded-vocab-size 49152 --train-iters 1 --micro-batch-size 1 --global-batch-size 1 --lr 1e-6 --min-lr 1e-6
    --no-save-optim
"""


def answer(folder, question):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=40)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


def end_tokens(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return tokenizer.eos_token, tokenizer.eos_token_id, model.generation_config.eos_token_id


@pytest.mark.exhaustive
def test_smollm2_chats_after_a_step(llm, tmp_path):
    base = shutil.copytree(download("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "base")
    folders = f"--pretrained-checkpoint {base} --tokenizer-name-or-path {base} --save {tmp_path / 'run'}"
    llm.run(f"{SMOLLM2} {folders}", ranks=1)
    shutil.rmtree(base)
    assert "warning" not in convert(tmp_path / "run", tmp_path / "out", "--to hf").stderr
    reply = llm.compute(answer, tmp_path / "out", "What is the capital of France?")
    assert "Paris" in reply
    assert reply.endswith("<|im_end|>")
    assert reply.count("<|im_end|>") == 1


def test_a_job_starts_from_fp8_and_refuses_int8(llm, tmp_path):
    folder = shutil.copytree(llm.hugging_face("qwen3"), tmp_path / "quantised")
    plain = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    names = [name for name in plain if name.endswith("_proj.weight")]
    scales = {f"{name}_scale": torch.tensor(2.0**-8) for name in names}
    flags = f"{QWEN3} --train-iters 1 --lr 0 --min-lr 0 --pretrained-checkpoint {folder} --save {tmp_path / 'run'}"
    save_file(
        plain | scales | {name: (plain[name] * 256).to(torch.int8) for name in names}, folder / "model.safetensors"
    )
    assert "is quantised" in llm.refusal(flags, ranks=1)

    narrow = {name: (plain[name] * 256).to(torch.float8_e4m3fn) for name in names}
    save_file(plain | scales | narrow, folder / "model.safetensors")
    llm.run(flags, ranks=1)
    convert(tmp_path / "run", tmp_path / "out", "--to hf")
    found = load_file(tmp_path / "out/model.safetensors")
    assert_same({name: found[name] for name in names}, {name: narrow[name].float() / 256 for name in names})


def test_the_end_token_of_a_prompt_type_wins_over_the_folders(llm, tmp_path):
    folder = shutil.copytree(llm.tokenizer, tmp_path / "tokenizer")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "eos_token": "<|endoftext|>"}))
    llm.run(f"{QWEN3} {SFT} --train-iters 1 --tokenizer-name-or-path {folder} --save {tmp_path / 'run'}", ranks=1)
    shutil.copy(llm.hugging_face("qwen3") / "config.json", folder)
    convert(tmp_path / "run", tmp_path / "like", f"--to hf --like {folder}")
    shutil.rmtree(folder)
    convert(tmp_path / "run", tmp_path / "alone", "--to hf")
    for export in ("like", "alone"):
        text, number, stops = llm.compute(end_tokens, tmp_path / export)
        assert text == "<|im_end|>"
        assert number in (stops if isinstance(stops, list) else [stops])
