"""Megatron's two formats, with stock Megatron as the reader of what we write and the writer of what we read."""

import functools
import shutil

import pytest
import torch

import layerzero_ckpt
from tests.formats.support import WEIGHTS_ONLY, assert_same, case, convert, flip, full, load, refused, sample, truth
from tests.rigs.job import only_logits
from tests.rigs.megatron import sample_flags

TP2, PP2, EP2 = (f"--{kind}-model-parallel-size 2" for kind in ("tensor", "pipeline", "expert"))
MOE = "--num-experts 4 --disable-bias-linear --swiglu --moe-token-dispatcher-type alltoall"
VIRTUAL = f"{PP2} --num-layers-per-virtual-pipeline-stage 1"
NAMED = "--use-distributed-optimizer --bf16 --dist-ckpt-optim-fully-reshardable"
RANK_0 = "iter_0000003/mp_rank_00/model_optim_rng.pt"


def stock_run(megatron, folder, flags, world):
    run = megatron.run(f"{flags} --save {folder} --save-interval 3", world, patches=False)
    (folder / "latest_checkpointed_iteration.txt").write_text("3")
    (folder / "latest_train_state.pt").unlink(missing_ok=True)
    return run


def weights_in(files):
    """Runs where Megatron is imported, whose classes its files name."""
    documents = [torch.load(file, weights_only=False) for file in files]
    return [
        {
            key: {n: t for n, t in chunk.items() if t is not None}
            for key, chunk in each.items()
            if key.startswith("model")
        }
        for each in documents
    ]


def stock_logits(megatron, flags, input_ids, world=1):
    hook = functools.partial(only_logits, input_ids=input_ids)
    run = megatron.run(f"{flags} {WEIGHTS_ONLY}", world, patches=False, hook=hook)
    assert "successfully loaded checkpoint" in run.log
    assert "load_return" not in run.log  # what Megatron prints when it falls back from a strict load
    return run.ranks[-1].notes["logits"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("letter", "options", "layout", "world"),
    [
        ("a", "--to megatron --tp 2", TP2, 2),
        ("a", "--to megatron --pp 2 --release", PP2, 2),
        ("j", "--to megatron --tp 1", "", 1),
        ("e", "--to megatron", f"{TP2} {PP2}", 4),
        ("d", "--to megatron", PP2, 2),
        ("k", "--to megatron --ep 2", EP2, 2),
        ("a", "--to torch-dist", PP2, 2),
        ("j", "--to torch-dist --release", TP2, 2),
        ("k", "--to torch-dist", EP2, 2),
    ],
)
def test_stock_megatron_loads_our_output_strictly_and_gives_the_samples_logits(
    megatron, letter, options, layout, world, tmp_path
):
    convert(sample(letter), tmp_path, options)
    probe, words = truth(letter, "probe"), case(letter)["vocab_size"]
    kind = "torch" if "megatron" in options else "torch_dist"
    flags = f"{sample_flags(sample(letter).name)} {layout} --load {tmp_path} --ckpt-format {kind}"
    flags += " --no-bias-gelu-fusion"  # as in the samples: the fused kernel approximates
    logits = stock_logits(megatron, flags, probe["input_ids"], world)
    torch.testing.assert_close(logits[..., :words], probe["logits"][..., :words], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "world"),
    [(f"{TP2} {PP2} --swiglu", 4), (VIRTUAL, 2), (f"{MOE} {EP2}", 2)],
)
def test_stock_torch_files_give_the_runs_weights_and_go_back_unchanged(megatron, flags, world, tmp_path):
    run = stock_run(megatron, tmp_path / "run", f"{flags} --ckpt-format torch", world)
    assert_same(full(tmp_path / "run", tmp_path), run.state(3)["model"])
    assert "--ckpt-format torch_dist" in refused(tmp_path / "run", tmp_path / "out.pt", "--part exp_avg")
    convert(tmp_path / "run", tmp_path / "again", "--to megatron")
    files = list((tmp_path / "run").glob("iter_0000003/mp_rank_*/model_optim_rng.pt"))
    (stock,), _ = megatron.call(1, weights_in, files)
    for file, chunks in zip(files, stock, strict=True):
        ours = load(tmp_path / "again" / file.relative_to(tmp_path / "run"))
        assert ours["args"].consumed_train_samples == 24
        for key, chunk in chunks.items():
            assert_same({name: value for name, value in ours[key].items() if value is not None}, chunk)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [f"{TP2} --swiglu --bf16", f"{MOE} {EP2} {NAMED}", f"{PP2} {NAMED}"])
def test_stock_torch_dist_files_give_masters_and_moments_by_name(megatron, flags, tmp_path):
    run = stock_run(megatron, tmp_path / "run", flags, 2)
    for part in ("model", "exp_avg", "exp_avg_sq"):
        assert_same(full(tmp_path / "run", tmp_path, f"--part {part}"), run.state(3)[part])
    with layerzero_ckpt.open(tmp_path / "run") as checkpoint:
        assert (checkpoint.iteration, checkpoint.args.consumed_train_samples) == (3, 24)
        assert checkpoint.state["opt_param_scheduler"]["num_steps"] == 24
        assert len(checkpoint.training_state("rng_states", rank=1).rng_states) == 1
        assert not list(checkpoint.problems())


@pytest.mark.slow
def test_moments_without_names_are_refused_with_the_flag_that_names_them(megatron, tmp_path):
    run = stock_run(megatron, tmp_path / "run", "--use-distributed-optimizer", 2)
    assert_same(full(tmp_path / "run", tmp_path), run.state(3)["model"])
    assert "--dist-ckpt-optim-fully-reshardable" in refused(tmp_path / "run", tmp_path / "out.pt", "--part exp_avg")


def claim_packed_masters(job):
    """MindSpeed's own torch_dist save under this flag does not finish on a CPU."""
    from megatron.training import get_args

    job.after_setup = lambda: setattr(get_args(), "reuse_fp32_param", True)


@pytest.mark.slow
def test_packed_masters_are_not_taken_for_weights(megatron, tmp_path):
    flags = f"{NAMED} --save {tmp_path}/run --save-interval 3 --exit-interval 3"
    run = megatron.run(flags, 1, patches=False, hook=claim_packed_masters)
    weights = {name: master.bfloat16() for name, master in run.state(3)["model"].items()}
    assert_same(full(tmp_path / "run", tmp_path), weights)
    assert "--reuse-fp32-param" in refused(tmp_path / "run", tmp_path / "out.pt", "--part exp_avg")


@pytest.mark.slow
def test_we_resume_from_a_stock_torch_dist_save_with_the_losses_of_the_unbroken_run(megatron, tmp_path):
    run = stock_run(megatron, tmp_path / "run", NAMED, 2)
    resumed = megatron.run(f"{NAMED} --load {tmp_path}/run", 2)
    assert resumed.losses == {step: run.losses[step] for step in (4, 5, 6)}


@pytest.mark.slow
def test_our_own_reader_resumes_a_torch_dist_save_on_another_layout(megatron, tmp_path):
    """Megatron's loader gets no folder of one iteration, and none in our format."""
    calm = "--hidden-dropout 0 --attention-dropout 0"
    run = stock_run(megatron, tmp_path / "run", f"{calm} {TP2}", 2)
    convert(tmp_path / "run", tmp_path / "ours", "--to layerzero")
    for source in ("run/iter_0000003", "ours"):
        resumed = megatron.run(f"{calm} --load {tmp_path}/{source} --no-load-rng", 1)
        assert resumed.losses == pytest.approx({step: run.losses[step] for step in (4, 5, 6)}, rel=1e-5)


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_each_rank_gets_its_gate_rows_and_its_up_rows_of_weight_and_bias(tp, tmp_path):
    mlp = "decoder.layers.0.mlp."
    whole = {f"{mlp}linear_fc1.weight": torch.randn(16, 3), f"{mlp}linear_fc1.bias": torch.randn(16)}
    whole |= {f"{mlp}linear_fc2.weight": torch.randn(3, 8)}
    torch.save(whole, tmp_path / "in.pt")
    convert(tmp_path / "in.pt", tmp_path / "out", f"--to megatron --tp {tp}")
    for rank in range(tp):
        own = load(tmp_path / f"out/release/mp_rank_{rank:02d}/model_optim_rng.pt")["model"]
        for name in (f"{mlp}linear_fc1.weight", f"{mlp}linear_fc1.bias"):
            assert torch.equal(own[name], torch.cat([half.chunk(tp)[rank] for half in whole[name].chunk(2)]))
    assert_same(full(tmp_path / "out", tmp_path), whole)


def test_a_tied_model_has_equal_copies_on_the_first_and_last_stage_only(tmp_path):
    convert(sample("a"), tmp_path, "--to megatron --pp 4")
    stages = [load(tmp_path / f"iter_0000003/mp_rank_00_{n:03d}/model_optim_rng.pt")["model"] for n in range(4)]
    copies = [[name for name in stage if "word_embeddings" in name or "output_layer" in name] for stage in stages]
    assert copies == [["embedding.word_embeddings.weight"], [], [], ["output_layer.weight"]]
    assert torch.equal(stages[0][copies[0][0]], stages[3][copies[3][0]])


@pytest.mark.parametrize(("tp", "rows"), [(1, 72), (2, 80), (4, 96)])
def test_the_vocabulary_is_padded_and_the_arguments_are_corrected_for_the_target(tp, rows, tmp_path):
    convert(sample("j"), tmp_path, f"--to megatron --tp {tp}")
    saved = load(tmp_path / RANK_0)
    assert (saved["args"].padded_vocab_size, saved["args"].tensor_model_parallel_size) == (rows, tp)
    assert (saved["iteration"], saved["args"].consumed_train_samples, saved["args"].ckpt_format) == (3, 72, "torch")
    assert saved["model"]["output_layer.weight"].shape[0] == rows // tp


def test_names_are_respelt_for_transformer_engine_and_back(tmp_path):
    convert(sample("p"), tmp_path / "local", "--to megatron --tp 1 --transformer-impl local")
    assert "decoder.layers.0.pre_mlp_layernorm.weight" in load(tmp_path / "local" / RANK_0)["model"]
    convert(tmp_path / "local", tmp_path / "te", "--to megatron --transformer-impl transformer_engine")
    assert_same(full(tmp_path / "te", tmp_path), truth("p"))

    convert(sample("k"), tmp_path / "moe", "--to megatron --transformer-impl transformer_engine")
    names = load(tmp_path / "moe" / RANK_0)["model"]
    assert "decoder.layers.0.pre_mlp_layernorm.weight" in names
    assert "decoder.layers.0.self_attention.linear_qkv.layer_norm_weight" in names


def test_ema_weights_become_the_model(tmp_path):
    convert(sample("g"), tmp_path / "out", "--to megatron --part ema --tp 2")
    assert_same(full(tmp_path / "out", tmp_path), {**truth("g"), **truth("g", "ema")})


@pytest.mark.parametrize(
    ("letter", "options", "message"),
    [
        ("a", "--tp 3", "does not divide the 4 attention heads"),
        ("e", "--tp 4", "the 2 query groups. These values of --tp would work: 1, 2."),
        ("j", "--pp 2", "These values of --pp would work: 1, 3."),
        ("k", "--ep 3", "These values of --ep would work: 1, 2, 4."),
        ("a", "--ep 2", "Only --ep 1 would work"),
        ("a", "--part ema", "has no part 'ema'"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_values_that_would_work(letter, options, message, tmp_path):
    assert message in refused(sample(letter), tmp_path / "out", f"--to megatron {options}")


def test_a_model_of_unknown_structure_is_never_split(tmp_path):
    names = ("double_blocks.0.weight", "double_blocks.1.weight", "single_blocks.0.weight", "single_blocks.1.weight")
    torch.save({name: torch.ones(4, 4) for name in names}, tmp_path / "in.pt")
    assert "cannot be told apart" in refused(tmp_path / "in.pt", tmp_path / "out", "--to megatron --pp 2")
    assert "Only --tp 1" in refused(tmp_path / "in.pt", tmp_path / "out", "--to megatron --tp 2")


def test_missing_foreign_and_damaged_rank_files_are_named(tmp_path):
    root, out = tmp_path / "root", tmp_path / "out.pt"
    convert(sample("a"), root, "--to megatron --tp 2 --pp 2")
    convert(sample("a"), tmp_path / "other", "--to megatron --tp 2 --pp 2 --release")
    last = root / "iter_0000003/mp_rank_01_001"
    flip(last / "model_optim_rng.pt", truth("a")["decoder.layers.3.mlp.linear_fc1.bias"][16:].numpy().tobytes())
    assert "checksum mismatch in decoder.layers.3.mlp.linear_fc1.bias" in refused(root, out)
    shutil.copy(tmp_path / "other/release/mp_rank_01_001/model_optim_rng.pt", last)
    assert "mp_rank_01_001/model_optim_rng.pt: a foreign file" in refused(root, out)
    shutil.rmtree(last)
    assert "mp_rank_01_001/model_optim_rng.pt: the file is missing" in refused(root, out)
