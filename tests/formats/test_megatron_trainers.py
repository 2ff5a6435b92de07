"""The `torch_dist` folders that verl's Megatron engine and ms-swift write with their own code, on real Megatron."""

import argparse
import functools
import json
import shutil
import types

import pytest
import torch

import layerzero_ckpt
from layerzero_ckpt.models.megatron.names import LOCAL, convert_name
from tests.formats.support import assert_same, convert, refused
from tests.formats.trainer_checks import assert_exports, command, listed
from tests.rigs import job as jobs
from tests.rigs import trainer_jobs
from tests.rigs.trainer_jobs import TOKENS
from tests.rigs.trainers import import_swift_saver, import_verl, require_packages, tiny_qwen

FLAGS = """
    --train-iters 2 --num-layers 2 --ffn-hidden-size 48 --swiglu --normalization RMSNorm --norm-epsilon 1e-6
    --position-embedding-type rope --group-query-attention --num-query-groups 2 --disable-bias-linear --add-qkv-bias
"""
LAYOUT = "--untie-embeddings-and-output-weights --tensor-model-parallel-size 2 --use-distributed-optimizer"


def save_as_verl(job, folder, *, named):
    from omegaconf import OmegaConf
    from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager

    engine = {"dist_ckpt_optim_fully_reshardable": named, "distrib_optim_fully_reshardable_mem_efficient": False}
    manager = MegatronCheckpointManager(
        config=OmegaConf.create({"model": {"path": ""}, "megatron": engine}),
        checkpoint_config=OmegaConf.create({"async_save": False}),
        model_config=None,
        transformer_config=job.model[0].config,
        role="actor",
        model=job.model,
        arch="Qwen2ForCausalLM",
        hf_config=None,
        param_dtype=torch.float32,
        share_embeddings_and_output_weights=False,
        processing_class=None,
        optimizer=job.optimizer,
        optimizer_scheduler=job.scheduler,
        use_distributed_optimizer=True,
        use_dist_checkpointing=True,
    )
    manager._save_transformer_config = lambda folder: None  # pretrain()'s config holds objects that verl's does not
    manager.save_checkpoint(str(folder), global_step=2)


def save_as_swift(job, folder, *, named, weights=True):
    saver = import_swift_saver()
    switches = ["no_save_rng", "async_save", "data_parallel_random_init", "dist_ckpt_save_pre_mcore_014"]
    args = argparse.Namespace(**dict.fromkeys(switches, False), no_save_optim=not weights)
    args.dist_ckpt_optim_fully_reshardable = named
    args.distrib_optim_fully_reshardable_mem_efficient = False
    args.tensor_model_parallel_size = 2
    saver.save_mcore_checkpoint(args, job.model if weights else [], job.optimizer, job.scheduler, 2, str(folder))
    (folder / "args.json").write_text(json.dumps({"model_dir": str(folder.parents[1] / "base")}))


def save_all(job, folder):
    def after_step(step):
        if step < 2:
            return
        import_verl()
        for name, named in (("named", True), ("flat", False)):
            save_as_verl(job, folder / f"verl-{name}/global_step_2/actor", named=named)
            save_as_swift(job, folder / f"swift-{name}/checkpoint-2", named=named)
        save_as_swift(job, folder / "swift-export/checkpoint-2", named=False, weights=False)
        job.record.notes["logits"] = jobs.logits(job.model, TOKENS)

    job.after_step = after_step


@pytest.fixture(scope="module")
def saved(megatron, tmp_path_factory):
    require_packages()
    folder = tmp_path_factory.mktemp("megatron-trainers")
    run = megatron.run(f"{FLAGS} {LAYOUT}", 2, patches=False, hook=functools.partial(save_all, folder=folder))
    tiny_qwen(vocab_size=96, intermediate_size=48).config.save_pretrained(folder / "base")
    return types.SimpleNamespace(folder=folder, state=run.state(2), logits=run.ranks[0].notes["logits"])


@pytest.mark.parametrize("name", ["verl-named", "verl-flat", "swift-named", "swift-flat"])
def test_weights_and_moments_are_the_live_ones(saved, tmp_path, name):
    root = saved.folder / name
    assert listed(root) == (2, {2: "complete"})
    command("verify", root)
    command("diff", root, saved.folder / "verl-named/global_step_2")
    assert_exports(root, tmp_path / "out", saved.logits, f"--like {saved.folder / 'base'}" if "verl" in name else "")
    if "flat" in name:
        assert "flat buckets" in refused(root, tmp_path / "out.pt", "--part exp_avg")
        return
    checkpoint = layerzero_ckpt.open(root)
    for part in ("model", "exp_avg", "exp_avg_sq"):
        expected = saved.state[part]
        assert len(checkpoint.names(part)) == len(expected)
        stored = {name: checkpoint.read(name, part) for name in checkpoint.names(part)}
        assert_same({convert_name(name, LOCAL): tensor for name, tensor in stored.items()}, expected)


@pytest.mark.parametrize("name", ["verl-named", "swift-flat"])
def test_a_megatron_job_starts_from_them(megatron, saved, name):
    flags = f"{FLAGS} --untie-embeddings-and-output-weights --pretrained-checkpoint {saved.folder / name}"
    torch.testing.assert_close(megatron.logits(flags, TOKENS, patches=True), saved.logits)


def test_a_megatron_job_starts_from_verls_rank_files(megatron, trainers, tmp_path):
    _, logits = trainers.call(2, trainer_jobs.verl, tmp_path / "run", "fsdp2", True)[0][0]
    flags = f"{FLAGS} --vocab-size 97 --ffn-hidden-size 50 --pretrained-checkpoint {tmp_path / 'run'}"
    torch.testing.assert_close(megatron.logits(flags, TOKENS, patches=True)[..., : logits.shape[-1]], logits)


def test_a_save_without_its_last_file_is_incomplete(saved, tmp_path):
    of_verl = shutil.copytree(saved.folder / "verl-flat", tmp_path / "verl")
    (of_verl / "global_step_2/actor/ckpt_contents.json").unlink()
    assert "did not finish" in refused(of_verl, tmp_path / "out.pt")
    of_swift = shutil.copytree(saved.folder / "swift-flat", tmp_path / "swift")
    (of_swift / "checkpoint-2/iter_0000002/.metadata").unlink()
    assert listed(of_swift, status=1)[1] == {2: "incomplete"}


def test_the_export_is_read_where_the_trainer_keeps_its_weights_there(saved, tmp_path):
    convert(saved.folder / "swift-flat", tmp_path / "export", "--to hf")
    of_swift = shutil.copytree(saved.folder / "swift-export", tmp_path / "swift")
    shutil.copytree(tmp_path / "export", of_swift / "checkpoint-2", dirs_exist_ok=True)
    assert_exports(of_swift, tmp_path / "from-swift", saved.logits)

    actor = shutil.copytree(saved.folder / "verl-flat/global_step_2/actor", tmp_path / "actor")
    shutil.rmtree(actor / "model")
    shutil.copytree(tmp_path / "export", actor / "model/huggingface")
    manifest = json.loads((actor / "ckpt_contents.json").read_text())
    manifest["contents"]["model"] = {"path": "model/huggingface", "format": "huggingface"}
    (actor / "ckpt_contents.json").write_text(json.dumps(manifest))
    assert_exports(actor, tmp_path / "from-verl", saved.logits)
