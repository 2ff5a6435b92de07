"""What holds for every conversion: usage, overwriting, whole outputs, URLs and memory."""

import argparse
import functools
import json
import math
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import sys
import time

import fsspec
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from layerzero_ckpt import convert_to_megatron
from layerzero_ckpt.io.local import LocalPath
from tests.formats.support import assert_same, convert, flip, full, load, refused, sample, truth
from tests.rigs.ranks import run_ranks

FOLDERS = ["megatron", "torch-dist", "dcp", "hf", "layerzero"]
HOOKS = {"out.pt": "full", "out.safetensors": "full", **{target: target for target in FOLDERS}}

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("out", "", "must end in .safetensors or .pt"),
        ("out.pt", "--tp 2", "--tp has no meaning for --to full, only for megatron"),
        ("out.pt", "--dtype int3", "not one of bf16"),
        ("out", "--to hf --max-shard-size big", "not a size"),
        ("out", "--to megatron --part exp_avg", "takes --part model or ema"),
        ("out", "--to megatron --vocab-size 65", "more than the 64 rows"),
    ],
)
def test_bad_usage_exits_with_2(name, flags, message, tmp_path):
    assert message in refused(sample("a"), tmp_path / name, flags, status=2)


def test_json_describes_the_result(tmp_path):
    result = json.loads(convert(sample("a"), tmp_path / "out.pt", "--json").stdout)
    assert (result["format"], result["iteration"], result["tensors"]) == ("mindspeed", 3, len(truth("a")))
    assert result["bytes"] == sum(tensor.nbytes for tensor in truth("a").values())


def flags_for(name):
    """Sample e has pipeline stages of Megatron 0.12, which would mix up the optimizer's groups."""
    return f"--to {HOOKS[name]}" + " --pp 1" * (name == "torch-dist")


@pytest.mark.parametrize("name", HOOKS)
def test_an_output_is_replaced_only_with_force(name, tmp_path):
    output, to = tmp_path / name, flags_for(name)
    convert(sample("a"), output, to + " --max-shard-size 9KB" * (name == "hf"))
    assert "--force" in refused(sample("e"), output, to, status=2)
    if name in FOLDERS:
        (output / "notes.txt").write_text("mine")
    convert(sample("e"), output, f"{to} --force")
    assert_same(full(output, tmp_path), truth("e"))
    if name in FOLDERS:
        assert (output / "notes.txt").read_text() == "mine"
        assert not [*output.glob("model-0*"), *output.glob(".converting*")]


def test_the_source_is_never_overwritten(tmp_path):
    root = shutil.copytree(sample("a"), tmp_path / "root")
    (tmp_path / "link").symlink_to(root)
    assert "would overwrite the source" in refused(root, tmp_path / "link", "--to megatron --force", status=2)
    convert(root, tmp_path / "ours", "--to layerzero")
    for source in (root, tmp_path / "ours"):
        for destination, flags in ((source / "iter_0000003/model_0.pt", ""), (source, "--to megatron --release")):
            assert "would overwrite the source" in refused(source, destination, f"{flags} --force", status=2)
        assert_same(full(source, tmp_path), truth("a"))
    for _ in range(2):
        convert(root, root / "iter_0000003/model.safetensors", "--force")
    assert "holds another checkpoint too" not in convert(root, tmp_path / "hf", "--to hf").stderr
    assert "would overwrite the source" in refused(tmp_path / "hf", tmp_path / "hf/model.safetensors", "--force", 2)
    assert "holds another checkpoint too" in convert(root, tmp_path / "ours", "--to hf --force").stderr


@pytest.mark.parametrize("name", HOOKS)
def test_damage_leaves_no_output_and_names_an_earlier_good_iteration(name, tmp_path):
    root = shutil.copytree(sample("a"), tmp_path / "root")
    shutil.copytree(root / "iter_0000003", root / "iter_0000002")
    flip(root / "iter_0000003/model_0.pt", truth("a")["embedding.word_embeddings.weight"][0].numpy().tobytes())
    message = refused(root, tmp_path / name, f"--to {HOOKS[name]}")
    assert "model_0.pt: checksum mismatch" in message
    assert "--iteration 2" in message


def test_a_write_that_fails_leaves_the_earlier_output_whole(tmp_path):
    convert(sample("a"), tmp_path / "out", "--to hf")

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        return convert(sample("e"), tmp_path / "out", "--to hf --force", status=1).stderr

    assert "limits the size of a file" in run_ranks(1, limited)[0]
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert_same(full(tmp_path / "out", tmp_path), truth("a"))


@pytest.mark.parametrize("name", HOOKS)
def test_urls_serve_as_source_and_destination(name, tmp_path):
    url, to = f"memory://{tmp_path.name}/{name}", flags_for(name)
    try:
        convert(sample("a"), url, to)
        convert(sample("e"), url, f"{to} --force")
        assert_same(full(url, tmp_path), truth("e"))
    finally:
        fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


def test_s3_serves_as_source_and_destination(tmp_path, monkeypatch):
    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}
    for name, value in {**settings, "DEFAULT_REGION": "us-east-1"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    pytest.importorskip("s3fs")
    pytest.importorskip("moto.server")

    def run():  # in a fork, so that no client or thread outlives the test
        from moto.server import ThreadedMotoServer

        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL_S3"] = endpoint
        fsspec.config.conf["s3"] = {"endpoint_url": endpoint}
        store = fsspec.filesystem("s3", use_listings_cache=False)
        store.mkdir("bucket")
        for name in ("out.pt", "megatron"):
            convert(sample("a"), f"s3://bucket/{name}", f"--to {HOOKS[name]}")
            convert(sample("e"), f"s3://bucket/{name}", f"--to {HOOKS[name]} --force")
            assert_same(full(f"s3://bucket/{name}", tmp_path), truth("e"))
        return store.find("bucket")

    assert len(run_ranks(1, run)[0]) == 6  # out.pt, four ranks' files and the tracker


def test_bytes_that_are_not_needed_are_not_read(tmp_path, monkeypatch):
    convert(sample("g"), tmp_path / "root", "--to dcp")
    read, sizes = LocalPath.read, []
    monkeypatch.setattr(
        LocalPath, "read", lambda self, at, size, *rest: sizes.append((at, size)) or read(self, at, size, *rest)
    )
    convert(tmp_path / "root", tmp_path / "out.pt")
    data = (tmp_path / "root/__0_0.distcp").read_bytes()
    for part, wanted in (("model", True), ("exp_avg", False)):
        place = data.index(truth("g", part)["embedding.word_embeddings.weight"].numpy().tobytes())
        assert any(at <= place < at + size for at, size in sizes if at) == wanted


def large_model(folder):
    """A GPT-2 whose embedding is 1 GiB, in a sparse file."""
    convert(sample("a"), folder, "--to hf")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": 1 << 24}))
    small = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items() if "wte" not in name}
    (folder / "model.safetensors").unlink()
    save_file(small, folder / "small.safetensors")
    entry = {"dtype": "F32", "shape": [1 << 24, 16], "data_offsets": [0, 1 << 30]}
    header = json.dumps({"transformer.wte.weight": entry}).encode().ljust(248)
    with (folder / "large.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(256 + (1 << 30))
    places = {**dict.fromkeys(small, "small.safetensors"), "transformer.wte.weight": "large.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def kilobytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


def many_experts(folder):
    """Qwen3-235B's 94 layers of 128 experts, with tiny weights."""
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "tie_word_embeddings": False}
    config |= {"vocab_size": 128, "hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 4}
    config |= {"num_hidden_layers": 94, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 16}
    layer = {"input_layernorm": [16], "post_attention_layernorm": [16], "mlp.gate": [128, 16]}
    layer |= {"self_attn.q_norm": [4], "self_attn.k_norm": [4]}
    matrices = [f"self_attn.{name}" for name in "qkvo"]
    matrices += [f"mlp.experts.{expert}.{name}" for expert in range(128) for name in ("gate", "up", "down")]
    layer |= {f"{name}_proj": [16, 16] for name in matrices}
    shapes = {"model.embed_tokens": [128, 16], "lm_head": [128, 16], "model.norm": [16]}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(94) for name, shape in layer.items()}
    folder.mkdir()
    save_file({f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("target", ["layerzero", "megatron", "torch-dist"])
def test_memory_stays_bounded_with_94_layers_of_128_experts(target, tmp_path):
    def peak(source, destination, to):
        before = kilobytes("VmRSS")
        convert(tmp_path / source, tmp_path / destination, f"--to {to}")
        return (kilobytes("VmHWM") - before) >> 10

    run_ranks(1, lambda: many_experts(tmp_path / "source"))
    for step in (("source", "there", target), ("there", "back", "hf")):
        assert run_ranks(1, functools.partial(peak, *step), timeout=200)[0] < 256


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_bounded_through_every_format_with_a_tensor_of_1_gib(tmp_path):
    chain = {"a": "megatron --tp 2", "b": "torch-dist", "c": "layerzero", "d": "hf", "e": "dcp", "f.pt": "full"}

    def run():
        source, before = large_model(tmp_path / "source"), kilobytes("VmRSS")
        for name, target in chain.items():
            convert(source, tmp_path / name, f"--to {target}")
            shutil.rmtree(source)
            source = tmp_path / name
        convert(source, tmp_path / "g.safetensors", "--dtype bf16")
        source.unlink()
        return kilobytes("VmHWM") - before

    assert run_ranks(1, run, timeout=200)[0] < 256 << 10
    assert (tmp_path / "g.safetensors").stat().st_size > 1 << 29
    (tmp_path / "g.safetensors").unlink()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_conversion_publishes_nothing_and_the_next_clears_its_litter(number, tmp_path):
    source, output = large_model(tmp_path / "source"), tmp_path / "outputs/out.pt"
    with subprocess.Popen([sys.executable, "-m", "layerzero_ckpt", "convert", source, output]) as process:
        deadline = time.monotonic() + 60
        while not list(output.parent.glob(".*")) and time.monotonic() < deadline and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(number)
    assert not output.exists()
    assert len(os.listdir(output.parent)) == (number == signal.SIGKILL)
    convert(sample("a"), output)
    assert os.listdir(output.parent) == ["out.pt"]


def test_mindspeeds_command_line_gives_what_mm_inference_loads(tmp_path):
    command = [sys.executable, "-m", "layerzero_ckpt.convert_to_megatron", "--for_release"]
    folders = ["--input_folder", sample("r") / "iter_0000003", "--output_folder", tmp_path]
    subprocess.run([*command, *folders], check=True, timeout=60)
    saved = load(tmp_path / "release/mp_rank_00/model_optim_rng.pt")
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "release"
    assert (saved["iteration"], saved["args"].consumed_train_samples) == (0, 0)
    weights = {name: tensor for name, tensor in saved["model"].items() if isinstance(tensor, torch.Tensor)}
    assert_same(weights, {name.removeprefix("predictor."): tensor for name, tensor in truth("r").items()})


@pytest.mark.parametrize(
    ("letter", "flags", "part", "files"),
    [
        ("e", "", "model", 1),
        ("g", "--ema_model --target_pp 2", "ema", 2),
        ("r", "--target_tp 2 --target_pp 2", "model", 4),
    ],
)
def test_mindspeeds_flags_give_right_results(letter, flags, part, files, tmp_path, capsys):
    argv = f"--input_folder {sample(letter)} --output_folder {tmp_path}/out {flags}".split()
    convert_to_megatron.main(argv)
    assert len(os.listdir(tmp_path / "out/iter_0000003")) == files
    expected = {name.removeprefix("predictor."): t for name, t in {**truth(letter), **truth(letter, part)}.items()}
    assert_same(full(tmp_path / "out", tmp_path), expected)
    with pytest.raises(SystemExit, match="2"):
        convert_to_megatron.main(argv)
    assert "--force" in capsys.readouterr().err


def sparse_llama(folder, mlp_dtype):
    """A Llama of zeros whose MLP has matrices of 2**27 elements, in a sparse file. Those in FP8 have scales."""
    hidden, inner = 4096, 32768
    layer = "model.layers.0."
    shapes = {"model.embed_tokens": [128, hidden], "model.norm": [hidden]}
    shapes |= {f"{layer}{name}_layernorm": [hidden] for name in ("input", "post_attention")}
    shapes |= {f"{layer}self_attn.{name}_proj": [8, hidden] for name in "qkv"} | {
        f"{layer}self_attn.o_proj": [hidden, 8]
    }
    entries = {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()}
    for name, shape in {"gate": [inner, hidden], "up": [inner, hidden], "down": [hidden, inner]}.items():
        entries[f"{layer}mlp.{name}_proj.weight"] = (mlp_dtype, shape)
        if mlp_dtype == "F8_E4M3":
            entries[f"{layer}mlp.{name}_proj.weight_scale_inv"] = ("F32", [size // 128 for size in shape])
    header, end = {}, 0
    for name, (dtype, shape) in entries.items():
        start, end = end, end + math.prod(shape) * {"F8_E4M3": 1, "BF16": 2, "F32": 4}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write((4088).to_bytes(8, "little") + json.dumps(header).encode().ljust(4088))
        file.truncate(4096 + end)
    config = {"model_type": "llama", "vocab_size": 128, "hidden_size": hidden, "intermediate_size": inner}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8, "tie_word_embeddings": True}
    config |= {"quantization_config": {"weight_block_size": [128, 128]}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def adapters_for_sparse_llama(root):
    """As a stock program saves them."""
    mlp = "decoder.layers.0.mlp."
    shapes = {"fc1.lora_A": (64, 4096), "fc1.lora_B": (65536, 64), "fc2.lora_A": (64, 32768), "fc2.lora_B": (4096, 64)}
    weights = {f"{mlp}linear_{name}.default.weight": torch.ones(shape).bfloat16() for name, shape in shapes.items()}
    (root / "release/mp_rank_00").mkdir(parents=True)
    (root / "latest_checkpointed_iteration.txt").write_text("release")
    document = {"model": weights, "args": argparse.Namespace(lora_alpha=128), "checkpoint_version": 3.0}
    torch.save(document, root / "release/mp_rank_00/model_optim_rng.pt")
    return root


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("work", "value"), [("dequantising", 0), ("merging", 128)])
def test_memory_stays_bounded_while_values_are_computed(work, value, tmp_path):
    if work == "merging":
        base = sparse_llama(tmp_path / "base", "BF16")
        source, flags = adapters_for_sparse_llama(tmp_path / "source"), f"--base {base} --like {base}"
    else:
        source, flags = sparse_llama(tmp_path / "source", "F8_E4M3"), ""

    def run():
        before = kilobytes("VmRSS")
        convert(source, tmp_path / "out", f"--to hf {flags}")
        return kilobytes("VmHWM") - before

    (peak,) = run_ranks(1, run, timeout=200)
    print(f"{work}: {peak >> 10} MiB")
    assert peak < 256 << 10
    with safe_open(tmp_path / "out/model.safetensors", "pt") as file:
        assert file.get_slice("model.layers.0.mlp.down_proj.weight")[-1:].unique().tolist() == [value]
    shutil.rmtree(tmp_path / "out")


def test_a_terminal_shows_the_bytes_and_the_time_left(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "layerzero_ckpt", "convert", sample("a"), tmp_path / "out.pt"]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "NO_COLOR": "1"}
    subprocess.run(command, stderr=theirs, env=environment, check=True, timeout=60)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert re.search(r"Converting .* 0\.0/[0-9.]+ KiB .*-:--:--", shown)
    assert re.search(r"([0-9.]+)/\1 KiB .*0:00:00", shown)
