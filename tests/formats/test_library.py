"""Any model of transformers in plain PyTorch: `base=` gives what from_pretrained does, and `--to hf` what it loads."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from layerzero_ckpt import Checkpointer
from layerzero_ckpt.errors import Mismatch, Unsupported
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.computed import computed
from layerzero_ckpt.tensors.traced import TracedTensor
from tests.formats.support import assert_same, convert, refused
from tests.rigs.library_models import MODELS, new_model
from tests.rigs.ranks import run_ranks

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def started_from(folder, model, root, **options):
    with Checkpointer(root) as checkpointer:
        checkpointer.load(model, base=folder, weights_only=True, **options)
    return model


def saved(model, root):
    with Checkpointer(root) as checkpointer:
        checkpointer.save(1, model)
    return root


def loaded_by_the_library(folder):
    (class_name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, class_name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("class_name", MODELS)
def test_a_folder_fills_its_class(class_name, tmp_path):
    model = new_model(class_name)
    model.save_pretrained(tmp_path / "base")
    started = started_from(tmp_path / "base", new_model(class_name), tmp_path / "run")
    assert_same(started.state_dict(), model.state_dict())


@pytest.mark.parametrize("source", ["our save", "our save with --like", "a state dict with --like", "the folder"])
@pytest.mark.parametrize("class_name", MODELS)
def test_an_export_has_the_class_and_the_files_of_save_pretrained(class_name, source, tmp_path):
    model = new_model(class_name)
    model.save_pretrained(tmp_path / "theirs")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    sources = {"our": saved(model, tmp_path / "run"), "a": tmp_path / "state.pt", "the": tmp_path / "theirs"}
    like = f"--like {tmp_path / 'theirs'}" if "--like" in source else ""
    convert(sources[source.split()[0]], tmp_path / "ours", f"--to hf {like}")
    assert_same(*(load_file(tmp_path / folder / "model.safetensors") for folder in ("ours", "theirs")))
    again = loaded_by_the_library(tmp_path / "ours")
    assert type(again) is type(model)
    assert_same(again.state_dict(), model.state_dict())


def test_old_names_a_bare_models_names_and_constants_load_as_in_the_library(tmp_path):
    new_model("BertModel").save_pretrained(tmp_path / "base")
    file = tmp_path / "base/model.safetensors"
    old = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor for name, tensor in load_file(file).items()}
    save_file(old, file, {"format": "pt"})
    model = new_model("BertForSequenceClassification")
    with pytest.raises(Mismatch, match=r"classifier\.weight"):
        started_from(tmp_path / "base", model, tmp_path / "run")
    started_from(tmp_path / "base", model, tmp_path / "run", allow_missing=["classifier.*"])
    assert_same(model.bert.state_dict(), transformers.BertModel.from_pretrained(tmp_path / "base").state_dict())


def test_a_new_head_is_trained_on_another_ones_base_and_keeps_its_class(tmp_path, caplog):
    base = new_model("BertForPreTraining")
    base.save_pretrained(tmp_path / "base")
    (tmp_path / "base/vocab.txt").write_text("word")
    model = new_model("BertForSequenceClassification", id2label={0: "no", 1: "yes", 2: "perhaps"})
    started_from(tmp_path / "base", model, tmp_path / "run", allow_missing=["classifier.*"])
    assert "cls.predictions.bias" in caplog.text
    assert_same(model.bert.state_dict(), base.bert.state_dict())

    convert(saved(model, tmp_path / "run"), tmp_path / "out", f"--to hf --like {tmp_path / 'base'}")
    again = loaded_by_the_library(tmp_path / "out")
    assert (type(again), again.config.id2label[2]) == (type(model), "perhaps")
    assert_same(again.state_dict(), model.state_dict())
    assert (tmp_path / "out/vocab.txt").exists()


def test_a_layer_that_the_model_lacks_is_still_an_error(tmp_path):
    new_model("MixtralForCausalLM", num_hidden_layers=2).save_pretrained(tmp_path / "base")
    with pytest.raises(Mismatch, match=r"model\.layers\.1\."):
        started_from(tmp_path / "base", new_model("MixtralForCausalLM"), tmp_path / "run")


def test_a_head_that_has_come_untied_is_kept(tmp_path):
    model = new_model("GPTNeoXForCausalLM", tie_word_embeddings=True)
    model.get_output_embeddings().weight = torch.nn.Parameter(torch.zeros(32, 16))
    convert(saved(model, tmp_path / "run"), tmp_path / "out", "--to hf")
    assert_same(loaded_by_the_library(tmp_path / "out").state_dict(), model.state_dict())


def test_a_config_may_hold_an_infinity(tmp_path):
    model = new_model("Mamba2ForCausalLM", num_heads=4, head_dim=8, n_groups=1, state_size=4)
    convert(saved(model, tmp_path / "run"), tmp_path / "out", "--to hf")
    again = loaded_by_the_library(tmp_path / "out")
    assert_same(again.state_dict(), model.state_dict())
    assert again.config.time_step_limit[1] == float("inf")


def test_tied_weights_must_be_equal_where_the_tie_also_scales_the_output(tmp_path):
    model = new_model("T5ForConditionalGeneration")
    model.get_output_embeddings().weight = torch.nn.Parameter(torch.zeros(32, 16))
    assert "tie_word_embeddings" in refused(saved(model, tmp_path / "run"), tmp_path / "out", "--to hf")


def test_like_describes_a_model_that_the_job_has_changed(tmp_path):
    model = new_model("BertForSequenceClassification")
    model.classifier = torch.nn.Linear(16, 5)
    assert "classifier.weight" in refused(saved(model, tmp_path / "run"), tmp_path / "out", "--to hf")
    new_model("BertForSequenceClassification", num_labels=5).save_pretrained(tmp_path / "like")
    convert(tmp_path / "run", tmp_path / "out", f"--to hf --like {tmp_path / 'like'}")
    assert_same(loaded_by_the_library(tmp_path / "out").state_dict(), model.state_dict())


def test_the_recorded_settings_win_with_a_warning_but_for_the_tokenizers(tmp_path):
    new_model("GPTNeoXForCausalLM", eos_token_id=9, hidden_act="relu").save_pretrained(tmp_path / "like")
    run = saved(new_model("GPTNeoXForCausalLM"), tmp_path / "run")
    assert "hidden_act" in convert(run, tmp_path / "out", f"--to hf --like {tmp_path / 'like'}").stderr
    config = loaded_by_the_library(tmp_path / "out").config
    assert (config.eos_token_id, config.hidden_act) == (9, "gelu")


def test_a_config_that_cannot_be_recorded_stops_no_save(tmp_path, caplog):
    model = new_model("LlamaModel")
    model.config.note = model.norm.weight * 2
    model.peft_config = {"r": 4}
    saved(model, tmp_path / "run")
    assert "cannot be recorded" in caplog.text


def start_sharded(folder, root):
    from torch.distributed.fsdp import fully_shard

    model = new_model("MixtralForCausalLM")
    fully_shard(model.model.layers[0])
    saved(started_from(folder, fully_shard(model), root), root)


def test_a_sharded_model_starts_from_a_folder_and_leaves_as_one(tmp_path):
    new_model("MixtralForCausalLM").save_pretrained(tmp_path / "base")
    run_ranks(2, lambda: start_sharded(tmp_path / "base", tmp_path / "run"))
    convert(tmp_path / "run", tmp_path / "out", "--to hf")
    assert_same(*(load_file(tmp_path / folder / "model.safetensors") for folder in ("out", "base")))
    assert type(loaded_by_the_library(tmp_path / "out")) is transformers.MixtralForCausalLM


MOVES = {
    "interleave": lambda x: x.reshape(2, 3, 4).transpose(0, 1).reshape(6, 4).contiguous(),
    "stack": lambda x: torch.stack(x.chunk(3, dim=0), dim=-1).permute(2, 0, 1),
    "split": lambda x: torch.cat(x.split([1, 3], dim=-1)[::-1], dim=1).t(),
    "slices": lambda x: torch.cat([x[::2], x[-1].unsqueeze(0), x.view(-1, 1, 4)[1:3].squeeze(1)]),
}


@pytest.mark.parametrize("move", MOVES)
def test_traced_operations_move_elements_as_torch_does(move):
    values = torch.arange(24.0).reshape(6, 4)
    lazy = computed("x", values.dtype, (6, 4), lambda first, count: values[first : first + count])
    assert torch.equal(reader.read("x", MOVES[move](TracedTensor(lazy)).lazy), MOVES[move](values))
    with pytest.raises(Unsupported, match="mul"):
        TracedTensor(lazy) * 2
