"""The patched Trainer in one process that has no process group."""

import threading

import peft
import pytest
import torch
import transformers
import transformers.trainer
import transformers.trainer_utils

import layerzero_ckpt
from layerzero_ckpt.errors import RootInUse, StorageError
from layerzero_ckpt.formats.native.commit import InPlaceCommit
from layerzero_ckpt.formats.trainer_names import OURS_FOR_TRAINER
from layerzero_ckpt.trainers import hf_trainer
from tests.rigs.plain import assert_same, cli

SAMPLES = [{"input_ids": torch.arange(4) + number, "labels": number % 2} for number in range(8)]


@pytest.fixture(autouse=True)
def patched(monkeypatch):
    for name in ("train", "save_model", "_save_checkpoint", "_load_from_checkpoint", "_load_best_model"):
        monkeypatch.setattr(transformers.Trainer, name, vars(transformers.Trainer)[name])
    for module in (transformers.trainer, transformers.trainer_utils):
        monkeypatch.setattr(module, "get_last_checkpoint", module.get_last_checkpoint)
    hf_trainer.patch(transformers.trainer)
    yield
    layerzero_ckpt.close()


def bert(kind=transformers.BertForSequenceClassification):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return kind(transformers.BertConfig(vocab_size=16, **sizes))


def trainer_of(output, model=None, kind=transformers.Trainer, **arguments):
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01, **arguments}
    args = transformers.TrainingArguments(str(output), use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    return kind(bert() if model is None else model, args, train_dataset=SAMPLES, eval_dataset=SAMPLES)


def weights_after(trainer, source=None):
    trainer.train(source and str(source))
    return trainer.model.state_dict()


@pytest.mark.parametrize(
    ("pretrained", "labels"), [(transformers.BertForMaskedLM, 2), (transformers.BertForSequenceClassification, 3)]
)
def test_lora_keeps_the_frozen_weights_that_were_drawn_at_random(tmp_path, pretrained, labels):
    bert(pretrained).save_pretrained(tmp_path / "base")

    def classifier(seed):
        torch.manual_seed(seed)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            tmp_path / "base", num_labels=labels, ignore_mismatched_sizes=True
        )
        return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))

    whole = weights_after(trainer_of(tmp_path / "whole", classifier(1)))
    resumed = weights_after(trainer_of(tmp_path / "resumed", classifier(2)), tmp_path / "whole/checkpoint-2")
    assert_same(resumed, whole)
    assert cli("convert", tmp_path / "whole/checkpoint-4", tmp_path / "adapter", "--to", "peft")[0] == 0


def test_a_job_with_push_to_hub_resumes_our_optimizer_and_replaces_our_later_save(tmp_path):
    whole = weights_after(trainer_of(tmp_path))
    pushing = trainer_of(tmp_path)
    pushing.args.push_to_hub = True
    pushing._push_from_checkpoint = lambda folder: None
    assert_same(weights_after(pushing, tmp_path / "checkpoint-2"), whole)
    assert not (tmp_path / "checkpoint-4/manifest.json").exists()
    assert (tmp_path / "checkpoint-4/optimizer.pt").exists()


def test_a_subclass_that_saves_more_with_its_optimizer_still_does(tmp_path):
    class WithNotes(transformers.Trainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)
            torch.save({}, f"{output_dir}/notes.pt")

    trainer_of(tmp_path, kind=WithNotes, max_steps=2).train()
    assert (tmp_path / "checkpoint-2/notes.pt").exists()


@pytest.mark.parametrize("calls_super", [True, False])
def test_a_subclass_with_its_own_load_runs_it_and_gets_the_optimizer(calls_super, tmp_path):
    steps_seen = []

    class WithOwnLoad(transformers.Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            if calls_super:
                super()._load_optimizer_and_scheduler(checkpoint)
            steps_seen.append({int(state["step"]) for state in self.optimizer.state.values()})

    trainer_of(tmp_path, max_steps=2).train()
    resumed = trainer_of(tmp_path, kind=WithOwnLoad, max_steps=3)
    resumed.train(resume_from_checkpoint=True)
    assert steps_seen == [{2} if calls_super else set()]
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {3}


def test_what_a_subclass_or_a_callback_writes_into_a_checkpoint_is_there(tmp_path):
    class WithAverage(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            torch.save({}, f"{output_dir}/average.pt")

    class Averages(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if control.should_save:
                (tmp_path / f"whole/checkpoint-{state.global_step}").mkdir(parents=True)
                (tmp_path / f"whole/checkpoint-{state.global_step}/model_ema.safetensors").touch()

    trainer = trainer_of(tmp_path / "whole", kind=WithAverage)
    trainer.add_callback(Averages())
    whole = weights_after(trainer)
    folder = tmp_path / "whole/checkpoint-2"
    assert {"average.pt", "model_ema.safetensors", "model.safetensors"} <= {path.name for path in folder.iterdir()}
    assert layerzero_ckpt.open(folder).format == "layerzero"
    assert_same(weights_after(trainer_of(tmp_path / "resumed", kind=WithAverage), folder), whole)


def test_a_subclass_that_replaces_the_whole_save_gets_only_its_own(tmp_path):
    class OnlyTheHead(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            torch.save(model.classifier.state_dict(), tmp_path / f"head{self.state.global_step}.pt")

    trainer_of(tmp_path, kind=OnlyTheHead).train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["head2.pt", "head4.pt"]


def test_a_save_before_the_first_step_leaves_the_stock_checkpoint_that_was_resumed(tmp_path):
    class SaveAtOnce(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            resumed._save_checkpoint(resumed.model, None)

    stock = trainer_of(tmp_path, max_steps=2)
    transformers.Trainer.train.__wrapped__(stock)
    resumed = trainer_of(tmp_path)
    resumed.add_callback(SaveAtOnce())
    resumed.train(resume_from_checkpoint=True)
    assert [layerzero_ckpt.open(tmp_path, step).format for step in (2, 4)] == ["hf", "layerzero"]


def test_a_second_run_in_one_folder_needs_the_variable_that_the_error_names(tmp_path, monkeypatch):
    trainer_of(tmp_path).train()
    with pytest.raises(RootInUse, match="LAYERZERO_OVERWRITE=1"):
        trainer_of(tmp_path).train()
    monkeypatch.setenv("LAYERZERO_OVERWRITE", "1")
    second = weights_after(trainer_of(tmp_path, learning_rate=0.1))
    assert_same(layerzero_ckpt.open(tmp_path).read("classifier.bias"), second["classifier.bias"])


def test_lora_on_quantised_weights_is_saved_by_the_trainer(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    model = peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS"))
    quantization.quantize_(model.bert.encoder.layer[0].output, quantization.Int8WeightOnlyConfig())
    trainer_of(tmp_path, model, max_steps=2).train()
    assert (tmp_path / "checkpoint-2/adapter_model.safetensors").exists()


def test_the_private_loads_work_after_a_run_that_was_interrupted(tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                raise KeyboardInterrupt

    trainer = trainer_of(tmp_path)
    trainer.add_callback(Interrupt())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.state.best_model_checkpoint = str(tmp_path / "checkpoint-2")
    for load in (trainer._load_best_model, lambda: trainer._load_from_checkpoint(str(tmp_path / "checkpoint-2"))):
        trainer.model.classifier.bias.data.fill_(7)
        load()
        assert_same(trainer.model.classifier.bias.data, layerzero_ckpt.open(tmp_path).read("classifier.bias"))


def test_resume_only_model_of_ms_swift_takes_the_weights_and_no_moments(tmp_path):
    class AsOfSwift(transformers.Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            pass

        def _load_rng_state(self, checkpoint):
            pass

    first = weights_after(trainer_of(tmp_path, max_steps=2))
    resumed = trainer_of(tmp_path, kind=AsOfSwift, max_steps=3, learning_rate=0.0)
    resumed.args.resume_only_model = True
    assert_same(weights_after(resumed, tmp_path / "checkpoint-2"), first)
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {1}


def test_the_limit_keeps_no_cut_off_save_in_place_of_a_whole_one(tmp_path):
    trainer_of(tmp_path, max_steps=2).train()
    (tmp_path / "checkpoint-9").mkdir()
    (tmp_path / "checkpoint-9" / OURS_FOR_TRAINER).touch()
    trainer_of(tmp_path, save_total_limit=2).train(resume_from_checkpoint=True)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]


def test_a_checkpoint_keeps_its_own_trainer_state_if_the_save_that_replaces_it_fails(tmp_path, monkeypatch):
    def history_after(source, **arguments):
        trainer = trainer_of(tmp_path, logging_steps=1, **arguments)
        trainer.train(source and str(source))
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    def fail(*_):
        raise StorageError("The disk is full.")

    first = history_after(None)
    with monkeypatch.context() as patch:
        patch.setattr(InPlaceCommit, "seal", fail)
        for _ in range(2):
            with pytest.raises(StorageError):
                history_after(tmp_path / "checkpoint-2", label_smoothing_factor=0.5)
    assert history_after(tmp_path / "checkpoint-4", max_steps=5, save_strategy="no")[:4] == first

    second = history_after(tmp_path / "checkpoint-2", label_smoothing_factor=0.5)
    assert second != first
    assert history_after(tmp_path / "checkpoint-4", max_steps=5, save_strategy="no")[:4] == second
    assert len(list(tmp_path.glob("checkpoint-4/*trainer_state*"))) == 1


def test_the_end_of_a_run_deletes_nothing_while_a_save_is_in_flight(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERZERO_ASYNC_SAVE", "1")
    has_ended = threading.Event()
    seal = InPlaceCommit.seal

    def seal_late(*arguments):
        has_ended.wait(0.3)
        return seal(*arguments)

    class StopAfterStep3(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 3

        def on_train_end(self, args, state, control, **_):
            is_whole.append((tmp_path / "checkpoint-2/manifest.json").exists())
            has_ended.set()

    is_whole = []
    monkeypatch.setattr(InPlaceCommit, "seal", seal_late)
    best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "save_total_limit": 1}
    trainer = trainer_of(tmp_path, **best)
    trainer.add_callback(StopAfterStep3())
    trainer.train()
    assert is_whole == [True]


def test_a_compiled_model_resumes(tmp_path):
    def compiled(output):
        return trainer_of(output, torch.compile(bert(), backend="eager"), remove_unused_columns=False)

    with torch.compiler.set_stance("force_eager"):  # only the wrapper matters
        whole = weights_after(compiled(tmp_path / "whole"))
        assert_same(weights_after(compiled(tmp_path / "resumed"), tmp_path / "whole/checkpoint-2"), whole)
