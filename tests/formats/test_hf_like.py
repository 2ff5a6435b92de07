"""What an export takes from the folder of --like, and that it drops nothing of the source."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from layerzero_ckpt import Checkpointer
from layerzero_ckpt.models.families.registry import FAMILIES
from layerzero_ckpt.models.mapping.language import LanguageFamily
from tests.formats.support import convert, load, refused

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.3}
LANGUAGE_FAMILIES = [family for family in FAMILIES if isinstance(family, LanguageFamily)]
TOKENS = torch.arange(40)[None]


def saved_model(kind, folder, edits=None):
    """In `edits` to its config.json, None removes a key."""
    config = transformers.AutoConfig.for_model(kind, **SIZES)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    file = folder / "config.json"
    stored = {**json.loads(file.read_text()), **(edits or {})}
    removed = [key for key, value in (edits or {}).items() if value is None]
    file.write_text(json.dumps({key: value for key, value in stored.items() if key not in removed}))
    return from_folder(folder)


def from_folder(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def save_run(model, root):
    with Checkpointer(root) as checkpointer:
        checkpointer.save(1, model)
    return root


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
ONE_WINDOW = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}
VARIANTS = {
    "yarn, new spelling": ("qwen2", {"rope_parameters": {**YARN, "rope_theta": 5e5}}),
    "yarn, old spelling": ("qwen2", {"rope_parameters": None, "rope_theta": 5e5, "rope_scaling": YARN}),
    "yarn added to a new file": ("qwen2", {"rope_scaling": YARN}),
    "linear added to a new file": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "theta added to a new file": ("llama", {"rope_theta": 5e5}),
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 16}),
    "llama3": ("llama", {"rope_parameters": {**LLAMA3, "original_max_position_embeddings": 8192, "rope_theta": 5e5}}),
    "window on one layer": ("qwen2", ONE_WINDOW),
    "mistral window": ("mistral", {"sliding_window": 4}),
    "gelu": ("llama", {"hidden_act": "gelu"}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_way_through_megatron_keeps_the_logits_however_the_config_is_spelt(variant, tmp_path):
    kind, edits = VARIANTS[variant]
    model = saved_model(kind, tmp_path / "base", edits)
    saved_model(kind, tmp_path / "plain")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    convert(tmp_path / "base", tmp_path / "from_folder", "--to megatron")
    convert(tmp_path / "state.pt", tmp_path / "from_file", f"--to megatron --like {tmp_path}/base")
    ways_back = [("from_folder", ""), ("from_file", ""), ("from_folder", f"--like {tmp_path}/plain")]
    for number, (source, flags) in enumerate(ways_back):
        convert(tmp_path / source, tmp_path / f"back{number}", f"--to hf {flags}")
        assert torch.equal(from_folder(tmp_path / f"back{number}")(TOKENS).logits, model(TOKENS).logits), number


@pytest.mark.parametrize("through_megatron", [False, True])
def test_rows_of_added_tokens_are_kept(through_megatron, tmp_path):
    model = saved_model("llama", tmp_path / "base")
    model.resize_token_embeddings(67, mean_resizing=False)
    source, like = save_run(model, tmp_path / "run"), f"--like {tmp_path}/base"
    if through_megatron:
        convert(source, tmp_path / "megatron", f"--to megatron {like}")
        source = tmp_path / "megatron"
    convert(source, tmp_path / "out", f"--to hf {like}")
    assert torch.equal(from_folder(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)
    convert(source, tmp_path / "trimmed", f"--to hf {like} --vocab-size 64")
    assert from_folder(tmp_path / "trimmed").config.vocab_size == 64


CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
from .gains import GAIN

class OwnConfig(LlamaConfig):
    model_type = "{kind}"

class Own(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * GAIN
        return output
"""
COMPARE = """
import sys, torch, transformers
for base, out in zip(sys.argv[1::2], sys.argv[2::2]):
    one, other = (transformers.AutoModelForCausalLM.from_pretrained(x, trust_remote_code=True) for x in (base, out))
    assert type(other).__name__ == "Own", out
    assert torch.equal(one(torch.arange(8)[None]).logits, other(torch.arange(8)[None]).logits), out
"""


def test_a_folders_own_code_goes_along(tmp_path):
    pairs = []
    for kind in ("own", "llama"):
        base = tmp_path / kind
        model = saved_model("llama", base)
        (base / "modeling_own.py").write_text(CODE.format(kind=kind))
        (base / "gains.py").write_text("GAIN = 3\n")
        classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.Own"}
        config = json.loads((base / "config.json").read_text())
        (base / "config.json").write_text(json.dumps({**config, "model_type": kind, "auto_map": classes}))
        convert(save_run(model, tmp_path / f"{kind}_run"), tmp_path / f"{kind}_out", f"--to hf --like {base}")
        pairs += [base, tmp_path / f"{kind}_out"]

    convert(base, tmp_path / "megatron", "--to megatron")
    convert(tmp_path / "megatron", tmp_path / "kept_code", "--to hf")
    (file,) = tmp_path.glob("megatron/*/*/*.pt")
    torch.save({key: value for key, value in load(file).items() if "model_files" not in key}, file)
    assert "code of its own" in refused(tmp_path / "megatron", tmp_path / "no_code", "--to hf")
    convert(tmp_path / "megatron", tmp_path / "back", f"--to hf --like {base}")
    pairs += [base, tmp_path / "back", base, tmp_path / "kept_code"]
    environment = {**os.environ, "HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", COMPARE, *pairs], env=environment, check=True, timeout=120)


def test_code_that_the_folder_never_had_is_not_asked_for(tmp_path):
    """The hub's cache is like this once transformers' own class has loaded a model."""
    model = saved_model("llama", tmp_path / "base")
    config = json.loads((tmp_path / "base/config.json").read_text())
    (tmp_path / "base/config.json").write_text(json.dumps({**config, "auto_map": {"AutoConfig": "absent.Config"}}))
    convert(save_run(from_folder(tmp_path / "base"), tmp_path / "run"), tmp_path / "out", "--to hf")
    assert "auto_map" not in (tmp_path / "out/config.json").read_text()
    assert torch.equal(from_folder(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)


def test_companion_files_go_along_and_training_leftovers_do_not(tmp_path):
    model = saved_model("llama", tmp_path / "base")
    wanted = ["tekken.json", "processor_config.json", "source.spm", "additional_chat_templates/tools.jinja"]
    unwanted = ["adapter_config.json", "trainer_state.json", "optimizer.pt"]
    (tmp_path / "base/additional_chat_templates").mkdir()
    for name in wanted + unwanted:
        (tmp_path / "base" / name).write_text(name)
    convert(save_run(model, tmp_path / "run"), tmp_path / "out", f"--to hf --like {tmp_path}/base")
    assert [(tmp_path / "out" / name).read_text() for name in wanted] == wanted
    assert not any((tmp_path / "out" / name).exists() for name in unwanted)


def bert(folder):
    sizes = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, intermediate_size=8))
    model.save_pretrained(folder)
    return model


def test_an_extra_tensor_is_refused_even_if_it_equals_another(tmp_path):
    model = bert(tmp_path / "base")
    model.register_parameter("gate", torch.nn.Parameter(torch.ones(8)))
    source = save_run(model, tmp_path / "run")
    assert "differ in gate" in refused(source, tmp_path / "out", f"--to hf --like {tmp_path}/base")


def test_a_tied_tensor_is_left_out_silently_only_if_the_tie_is_on_record(tmp_path):
    model, flags = bert(tmp_path / "base"), f"--to hf --like {tmp_path}/base"
    assert "count as tied" not in convert(save_run(model, tmp_path / "run"), tmp_path / "recorded", flags).stderr
    torch.save({name: tensor.clone() for name, tensor in model.state_dict().items()}, tmp_path / "copies.pt")
    assert "count as tied" in convert(tmp_path / "copies.pt", tmp_path / "equal", flags).stderr
    for out in ("recorded", "equal"):
        assert (
            load_file(tmp_path / out / "model.safetensors").keys()
            == load_file(tmp_path / "base/model.safetensors").keys()
        )


def test_extra_state_that_a_target_cannot_hold_is_named(tmp_path):
    model = saved_model("llama", tmp_path / "base")
    torch.save({**model.state_dict(), "model.norm._extra_state": torch.ones(2)}, tmp_path / "state.pt")
    for target in ("hf", "megatron", "torch-dist"):
        result = convert(tmp_path / "state.pt", tmp_path / target, f"--to {target} --like {tmp_path}/base")
        assert "no place for model.norm._extra_state" in result.stderr


@pytest.mark.parametrize(
    "family", [family for family in LANGUAGE_FAMILIES if family.is_in_transformers], ids=lambda family: family.name
)
def test_a_familys_defaults_are_those_of_transformers(family):
    config = transformers.AutoConfig.for_model(family.name)
    theirs = config.to_dict()
    theirs.update(theirs.get("rope_parameters") or {})
    theirs.update({alias: theirs[key] for alias, key in config.attribute_map.items() if key in theirs})
    assert family.defaults == {key: theirs[key] for key in family.defaults}
