"""An export without flags is a folder that can be served, wherever the run's own folders have gone."""

import argparse
import json
import os
import shutil
import zlib

import fsspec
import pytest
import torch

from layerzero_ckpt import Checkpointer
from layerzero_ckpt.formats.model_files import ModelFiles
from tests.formats.folders import config_in, loaded, saved, small, transformers
from tests.formats.hf_models import download
from tests.formats.multimodal_checks import RECORDS, assert_computes, trained
from tests.formats.support import convert, flip, load, refused
from tests.rigs.mm_settings import CASES
from tests.rigs.ranks import run_ranks

tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "w30 w31"}]


def write_base(folder, kind="qwen3", end=2, words="w"):
    model = small(kind, eos_token_id=end)
    model.generation_config.update(eos_token_id=[end, 11], do_sample=True, temperature=0.6)
    model.save_pretrained(folder)
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"{words}{i}": i for i in range(96)}, f"{words}0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=f"{words}{end}")
    tokenizer.chat_template = "w1 {% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


def assert_served(folder, ends=(2, 11)):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert tokenizer(tokenizer.apply_chat_template(CHAT, tokenize=False)).input_ids == [1, 30, 31]
    settings = loaded(folder).generation_config
    assert (settings.eos_token_id, settings.temperature) == (list(ends), 0.6)


@pytest.mark.parametrize("way", ["from_pretrained", "base="])
def test_the_files_outlive_their_folder_a_restart_and_pruning(way, tmp_path):
    base = write_base(tmp_path / "base")
    model = loaded(base) if way == "from_pretrained" else small("qwen3")
    with Checkpointer(tmp_path / "run") as checkpointer:
        if way == "base=":
            checkpointer.load(model, base=base, weights_only=True)
        checkpointer.save(1, model)
    shutil.rmtree(base)
    with Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.load(model := small("qwen3"))
        checkpointer.save(2, model)
    shutil.rmtree(tmp_path / "run/iter_0000001")
    assert "warning" not in convert(tmp_path / "run", tmp_path / "out", "--to hf").stderr
    assert_served(tmp_path / "out")


@pytest.mark.parametrize("target", ["megatron --tp 2", "torch-dist", "layerzero"])
def test_the_files_travel_through_other_formats(target, tmp_path):
    convert(write_base(tmp_path / "base"), tmp_path / "between", f"--to {target}")
    shutil.rmtree(tmp_path / "base")
    convert(tmp_path / "between", tmp_path / "out", "--to hf")
    assert_served(tmp_path / "out")


def test_an_average_of_saves_has_their_files(tmp_path):
    model = loaded(write_base(tmp_path / "base"))
    first, second = (saved(model, tmp_path / name) for name in ("first", "second"))
    shutil.rmtree(tmp_path / "base")
    convert(first, tmp_path / "out", f"--to hf --average-with {second}")
    assert_served(tmp_path / "out")


def test_the_bases_tokenizer_is_not_given_to_a_run_that_added_tokens(tmp_path):
    model = loaded(write_base(tmp_path / "base"))
    model.resize_token_embeddings(100, mean_resizing=False)
    assert "changed the size" in convert(saved(model, tmp_path / "run"), tmp_path / "out", "--to hf").stderr
    assert not list((tmp_path / "out").glob("tokenizer*"))


def test_the_files_are_kept_on_s3(tmp_path, monkeypatch):
    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}
    for name, value in {**settings, "DEFAULT_REGION": "us-east-1"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server")
    model = loaded(write_base(tmp_path / "base"))

    def run():  # in a fork, so that no client or thread outlives the test
        server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL_S3"] = endpoint
        fsspec.config.conf["s3"] = {"endpoint_url": endpoint}
        fsspec.filesystem("s3").mkdir("bucket")
        saved(model, "s3://bucket/run")
        shutil.rmtree(tmp_path / "base")
        convert("s3://bucket/run", tmp_path / "out", "--to hf")

    run_ranks(1, run, timeout=60)
    assert_served(tmp_path / "out")


def test_damage_to_the_files_is_found(tmp_path):
    base = write_base(tmp_path / "base")
    run = saved(loaded(base), tmp_path / "run")
    flip(run / "iter_0000001/model_0.pt", zlib.compress((base / "tokenizer.json").read_bytes(), level=1))
    assert "CorruptCheckpoint" in refused(run, tmp_path / "out", "--to hf")


def test_a_stored_name_cannot_leave_the_folder():
    packed = ModelFiles({"../tokenizer.json": b"{}", "tokenizer/../../a.py": b"", "vocab.txt": b"a"}).pack()
    assert ModelFiles.unpack(packed).files == {"vocab.txt": b"a"}


@pytest.mark.parametrize("kind", ["qwen3", "granite"])
def test_what_the_run_changed_wins_over_like_and_like_over_the_rest(kind, tmp_path):
    model = loaded(write_base(tmp_path / "base", kind))
    like = write_base(tmp_path / "like", kind, end=5, words="other")
    convert(saved(model, tmp_path / "unchanged"), tmp_path / "inherited", f"--to hf --like {like}")
    assert (tmp_path / "inherited/tokenizer.json").read_bytes() == (like / "tokenizer.json").read_bytes()
    assert config_in(tmp_path / "inherited")["eos_token_id"] == 5
    assert loaded(tmp_path / "inherited").generation_config.eos_token_id == [5, 11]

    model.config.eos_token_id = model.generation_config.eos_token_id = 7
    model.generation_config.update(do_sample=False, temperature=None)
    model.save_pretrained(tmp_path / "oracle")
    convert(saved(model, tmp_path / "run"), tmp_path / "out", f"--to hf --like {like}")
    found, expected = loaded(tmp_path / "out"), loaded(tmp_path / "oracle")
    assert found.config.eos_token_id == 7
    assert found.generation_config.to_diff_dict() == expected.generation_config.to_diff_dict()


def test_an_older_save_is_followed_to_its_tokenizer_or_says_what_it_lacks(tmp_path):
    base = write_base(tmp_path / "base")
    convert(base, tmp_path / "old", "--to megatron")
    file = tmp_path / "old/release/mp_rank_00/model_optim_rng.pt"
    document = {key: value for key, value in load(file).items() if key not in ("hf_config", "layerzero_model_files")}
    document["args"] = argparse.Namespace(**vars(document["args"]), tokenizer_name_or_path=str(base))
    torch.save(document, file)
    convert(tmp_path / "old", tmp_path / "out", "--to hf")
    assert_served(tmp_path / "out")

    for name in ("config.json", "generation_config.json"):
        (base / name).unlink()
    convert(tmp_path / "old", tmp_path / "bare", "--to hf")
    assert loaded(tmp_path / "bare").generation_config.eos_token_id == 2
    shutil.rmtree(base)
    assert "no tokenizer and no end token" in convert(tmp_path / "old", tmp_path / "alone", "--to hf").stderr


def test_a_vision_language_run_takes_its_config_from_beside_its_processor(tmp_path):
    label = next(label for label, case in CASES.items() if case.model == "qwen2.5-vl" and case.tp == 1)
    trained(label, tmp_path)
    files = {"config.json": (tmp_path / "like/config.json").read_bytes(), "preprocessor_config.json": b"{}"}
    for file in (tmp_path / "stock").glob("*/*/*.pt"):
        kept = {"args": argparse.Namespace(mm_model="model.json"), "layerzero_model_files": ModelFiles(files).pack()}
        torch.save({**load(file), **kept}, file)
    convert(tmp_path / "stock", tmp_path / "out", "--to hf")
    assert_computes(label, tmp_path / "out", RECORDS[label]["output"])
    assert (tmp_path / "out/preprocessor_config.json").exists()


def test_like_takes_a_hub_name(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = download(name)
    convert(saved(small("granite"), tmp_path / "run"), tmp_path / "out", f"--to hf --like {name}")
    found, expected = (transformers.AutoTokenizer.from_pretrained(each) for each in (tmp_path / "out", folder))
    assert found.apply_chat_template(CHAT) == expected.apply_chat_template(CHAT)
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == expected.eos_token_id
