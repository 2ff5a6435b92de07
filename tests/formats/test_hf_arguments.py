"""An export accounts for every argument of the run. Megatron's own model is the judge of the logits."""

import argparse
import functools
import json
from pathlib import Path

import pytest
import torch

from layerzero_ckpt.models.megatron.known_arguments import HARMLESS, MAPPED, NEUTRAL, is_known
from tests.formats.argument_scan import names_in
from tests.formats.support import convert, full, load, refused, sample
from tests.rigs import oracle
from tests.rigs.megatron import wheel_server

TOKENS = torch.arange(32).reshape(2, 16) * 7 % 90


def run_with(folder, **arguments):
    """A Llama that MindSpeed trained on Megatron 0.12, in Megatron's format and with these further arguments."""
    convert(sample("e"), folder / "source", "--to megatron --tp 1 --pp 1")
    (file,) = (folder / "source").glob("iter_*/*/*.pt")
    document = load(file)
    vars(document["args"]).update(arguments)
    torch.save(document, file)
    return folder / "source"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_an_unknown_argument_stops_the_export_until_the_user_passes_over_it(tmp_path):
    source = run_with(tmp_path, logit_gain=3.0, my_data="corpus", left_off=False)
    message = refused(source, tmp_path / "out", "--to hf")
    assert "logit_gain=3.0, my_data='corpus'" in message
    assert "--ignore-argument logit_gain,my_data." in message
    assert "my_data" in refused(source, tmp_path / "out", "--to hf --ignore-argument logit-gain")
    assert "passes over" in convert(source, tmp_path / "out", "--to hf --ignore-argument logit_gain,my_data").stderr
    assert "hf or peft" in refused(source, tmp_path / "no", "--to megatron --ignore-argument my_data", status=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("query_pre_attn_scalar", 64),
        ("partial_rotary_factor", 0.5),
        ("rotary_percent", 0.0),
        ("input_embeds_norm", True),
        ("swiglu_limit", 7.0),
        ("rope_scaling_type", "longrope"),
        ("spec", ["my.own_spec", "layer_spec"]),
        ("window_size", (4, 4)),
        ("geglu", True),
    ],
)
def test_an_argument_that_the_family_cannot_express_is_refused(name, value, tmp_path):
    source = run_with(tmp_path, **{name: value})
    assert f"{name}={value!r}" in refused(source, tmp_path / "out", "--to hf")
    convert(source, tmp_path / "out", f"--to hf --ignore-argument {name}")


@pytest.mark.parametrize(
    ("arguments", "factor"),
    [
        ({"use_rope_scaling": True, "rope_scaling_factor": 32.0}, 8),
        ({"use_rope_scaling": True, "rope_scaling_factor": 32.0, "logit_dtype": None}, 32),  # Megatron 0.20
        ({"rotary_seq_len_interpolation_factor": 4}, None),
        ({"rotary_seq_len_interpolation_factor": 4, "mtp_detach_heads": False}, 4),  # Megatron 0.19
    ],
)
def test_a_rope_flag_counts_from_the_release_whose_script_passes_it_on(arguments, factor, tmp_path):
    source = run_with(tmp_path, **arguments)
    remedy = ""
    if factor not in arguments.values():  # only the script can have passed it
        remedy = f"--ignore-argument {list(arguments)[-1]}"
        assert remedy in refused(source, tmp_path / "out", "--to hf")
    convert(source, tmp_path / "out", f"--to hf {remedy}")
    assert (config_of(tmp_path / "out")["rope_scaling"] or {}).get("factor") == factor


def test_like_adds_no_behaviour_that_the_run_did_not_have(tmp_path):
    convert(sample("e"), tmp_path / "like", "--to hf")
    trained = config_of(tmp_path / "like")
    edits = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "hidden_act": "gelu", "partial_rotary_factor": 0.5}
    (tmp_path / "like/config.json").write_text(json.dumps({**trained, **edits}))
    said = convert(sample("e"), tmp_path / "out", f"--to hf --like {tmp_path}/like").stderr
    assert config_of(tmp_path / "out") == trained
    assert "rope_scaling is None, as in the checkpoint" in said


@pytest.mark.parametrize("like_size", [20, 60, 80])
def test_like_neither_drops_rows_that_may_be_tokens_nor_makes_any_up(like_size, tmp_path):
    source = run_with(tmp_path, tokenizer_type="HuggingFaceTokenizer", layerzero_vocab_size=None)
    (file,) = source.glob("iter_*/*/*.pt")
    document = load(file)
    document["args"].make_vocab_size_divisible_by = 16
    for name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        document["model"][name] = torch.randn(64, document["args"].hidden_size)
    torch.save(document, file)
    convert(source, tmp_path / "like", "--to hf")
    (tmp_path / "like/config.json").write_text(json.dumps({**config_of(tmp_path / "like"), "vocab_size": like_size}))
    assert "--vocab-size" in convert(source, tmp_path / "out", f"--to hf --like {tmp_path}/like").stderr
    assert config_of(tmp_path / "out")["vocab_size"] == 64
    convert(source, tmp_path / "megatron", f"--to megatron --like {tmp_path}/like")
    for output in ("out", "megatron"):
        assert torch.equal(
            full(tmp_path / output, tmp_path)["output_layer.weight"], document["model"]["output_layer.weight"]
        )


def test_the_converters_arguments_do_not_tell_the_rope_scaling(tmp_path):
    """MindSpeed-LLM's converter stores a config's plain values as `args`, and so loses any RoPE scaling."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4)
    config.rope_parameters["rope_theta"] = 500.0
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "hf")
    convert(tmp_path / "hf", tmp_path / "source", "--to megatron")
    (file,) = (tmp_path / "source").glob("release/*/*.pt")
    plain = {key: value for key, value in config_of(tmp_path / "hf").items() if not isinstance(value, dict | None)}
    plain.update(hf_path="llama", rope_theta=500.0, transformers_version="4.31.0")
    torch.save({"model": load(file)["model"], "args": argparse.Namespace(**plain)}, file)
    assert "--like" in refused(tmp_path / "source", tmp_path / "out", "--to hf")
    convert(tmp_path / "source", tmp_path / "out", f"--to hf --like {tmp_path / 'hf'}")
    assert torch.equal(type(model).from_pretrained(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)


def test_a_window_on_some_layers_becomes_qwens_layer_types(tmp_path):
    source = run_with(tmp_path, window_size=(3, 0), window_attn_skip_freq=2)
    assert "window_attn_skip_freq=2" in refused(source, tmp_path / "out", "--to hf")
    (file,) = source.glob("iter_*/*/*.pt")
    document = load(file)
    for name, tensor in list(document["model"].items()):
        if name.endswith("linear_qkv.weight"):
            document["model"][name.replace("weight", "bias")] = torch.zeros(len(tensor))
    torch.save(document, file)
    convert(source, tmp_path / "out", "--to hf")
    config = config_of(tmp_path / "out")
    assert (config["model_type"], config["sliding_window"]) == ("qwen2", 4)
    assert config["layer_types"][:2] == ["sliding_attention", "full_attention"]


def build_with(job, options, input_ids=None):
    """A script that passes the model these options, whatever its flags say."""
    import tiny_gpt

    from tests.rigs.job import only_logits

    tiny_gpt.GPTModel = functools.partial(tiny_gpt.GPTModel, **options)
    oracle.Places, oracle.snapshot = lambda _: None, lambda *_: []
    if input_ids is not None:
        only_logits(job, input_ids)


LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --init-method-std 0.3"
SCALED = "--rotary-base 500000 --use-rope-scaling --rope-scaling-factor 32"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (SCALED, {"rotary_base": 500000, "rope_scaling": True}),
        (SCALED, {"rotary_base": 500000, "rope_scaling": True, "rope_scaling_factor": 32}),
        (f"{SCALED} --rotary-seq-len-interpolation-factor 4", {}),
        ("--rotary-seq-len-interpolation-factor 4", {"seq_len_interpolation_factor": 4}),
    ],
)
def test_the_export_has_the_rope_that_the_script_gave_the_model(megatron, tmp_path, flags, options):
    transformers = pytest.importorskip("transformers")
    flags = f"{LLAMA} {flags} --train-iters 1 --save-interval 1 --load {tmp_path}/run"
    megatron.run(f"{flags} --save {tmp_path}/run", 1, hook=functools.partial(build_with, options=options))
    hook = functools.partial(build_with, options=options, input_ids=TOKENS)
    expected = megatron.run(flags, 1, hook=hook).ranks[0].notes["logits"]
    convert(tmp_path / "run", tmp_path / "hf", "--to hf")
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(TOKENS).logits
    torch.testing.assert_close(found, expected[..., : found.shape[-1]], atol=1e-4, rtol=1e-4)
    if options.get("rope_scaling"):  # 16 tokens are too few for the logits to show the factor
        assert config_of(tmp_path / "hf")["rope_scaling"]["factor"] == options.get("rope_scaling_factor", 8)


@pytest.mark.slow
def test_rope_that_no_flag_describes_is_refused(megatron, tmp_path):
    flags = f"{LLAMA} --train-iters 1 --save-interval 1 --save {tmp_path}/run"
    megatron.run(flags, 1, hook=functools.partial(build_with, options={"rotary_base": 77}))
    assert "RoPE frequencies are not those" in refused(tmp_path / "run", tmp_path / "hf", "--to hf")


def test_no_argument_is_on_two_lists():
    assert len(MAPPED | NEUTRAL.keys() | HARMLESS) == len(MAPPED) + len(NEUTRAL) + len(HARMLESS)


def megatrons_arguments():
    """On a rank. Newer releases make their flags from dataclasses, so only the parser itself knows them."""
    import sys

    from megatron.training import arguments

    sys.argv[1:] = []
    return sorted(vars(arguments.parse_args())), Path(arguments.__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("version", [None, "0.18.2"])
def test_every_argument_of_megatron_is_known(megatron, version):
    server = wheel_server(version) if version else megatron
    try:
        ((parsed, folder),), _ = server.call(1, megatrons_arguments)
    finally:
        if version:
            server.close()
    names = {*parsed, *names_in([folder])}
    assert len(names) > 450
    assert sorted(name for name in names if not is_known(name)) == []
