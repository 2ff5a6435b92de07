"""Parameters that Megatron's sharded_state_dict() calls whole, though TP ranks or pipeline stages differ in them."""

import functools

import pytest
import torch

import layerzero_ckpt
from tests.megatron.support import DISTOPT, NO_DROPOUT, PP2, TP2
from tests.rigs import oracle
from tests.rigs.plain import assert_same, cli
from tests.rigs.ranks import RanksFailed

NAME = "decoder.layers.1.self_attention.sink"


def add_sink(job, marked, heads=None):
    """Scales each head's output. The rig's oracle believes sharded_state_dict(), so the values go into the notes."""
    from megatron.core import tensor_parallel

    build_model = job.build_model
    job._observe = lambda: job.record.notes.update({job.step: job.sink.detach().clone()})

    def scale_heads(module, inputs):
        (context,) = inputs
        return (context.unflatten(-1, (len(job.sink), -1)) * job.sink[:, None]).flatten(-2)

    def build(*arguments, **options):
        chunk = build_model(*arguments, **options)
        attention = chunk.decoder.layers[1].self_attention
        job.sink = attention.sink = torch.nn.Parameter(torch.ones(heads or attention.num_attention_heads_per_partition))
        if marked:
            tensor_parallel.set_tensor_model_parallel_attributes(attention.sink, True, 0, 1)
        attention.linear_proj.register_forward_pre_hook(scale_heads)
        return chunk

    job.build_model = build


def train_with_sinks(megatron, root, marked):
    """Gives each TP rank's sink at the save, after checking that the same layout resumes exactly."""
    flags, hook = f"{NO_DROPOUT} {TP2} {DISTOPT}", functools.partial(add_sink, marked=marked)
    unbroken = megatron.run(f"{flags} --save {root} --save-interval 3", hook=hook)
    resumed = megatron.run(f"{flags} --load {root} --ckpt-step 3", hook=hook)
    assert resumed.steps == [4, 5, 6]
    for found, expected in zip(resumed.ranks, unbroken.ranks):
        assert found.losses == {step: expected.losses[step] for step in resumed.steps}
        assert_same(found.notes[6], expected.notes[6])
    sinks = [rank.notes[3] for rank in unbroken.ranks]
    assert not torch.equal(*sinks)
    return sinks


def test_with_megatrons_marks_it_is_joined(megatron, tmp_path):
    sinks = train_with_sinks(megatron, tmp_path, marked=True)
    assert_same(layerzero_ckpt.open(tmp_path, 3).read(NAME), torch.cat(sinks))
    moved = megatron.run(f"--load {tmp_path} --ckpt-step 3", 1, hook=functools.partial(add_sink, marked=True))
    assert_same(moved.ranks[0].notes[3], torch.cat(sinks))


def test_without_marks_each_copy_is_kept_and_another_layout_is_refused(megatron, tmp_path):
    sinks = train_with_sinks(megatron, tmp_path / "run", marked=False)
    flags, hook = f"--load {tmp_path}/run --ckpt-step 3", functools.partial(add_sink, marked=False, heads=2)
    with pytest.raises(RanksFailed, match=rf"--layerzero-take-first-copy GLOB\):\n  {NAME} \(exp_avg\) differs"):
        megatron.run(flags, 1, hook=hook)
    moved = megatron.run(f"{flags} --layerzero-take-first-copy '*.sink'", 1, hook=hook)
    assert_same(moved.ranks[0].notes[3], sinks[0])
    status, _, error = cli("convert", tmp_path / "run", tmp_path / "model.safetensors")
    assert status and NAME in error


def add_a_table_to_each_stage(job, differs):
    """The distributed optimizer cuts it at another element in each stage."""
    from megatron.core import mpu

    build_model = job.build_model
    oracle.Places, oracle.snapshot = lambda _: None, lambda *_: []  # it would refuse copies that differ

    def build(*arguments, **options):
        chunk = build_model(*arguments, **options)
        chunk.table = torch.nn.Parameter(torch.linspace(0, 1, 200_000))
        chunk.table.data[150_000] += differs * mpu.get_pipeline_model_parallel_rank()
        return chunk

    job.build_model = build


@pytest.mark.parametrize("differs", [False, True])
def test_copies_that_the_stages_cut_differently_are_compared(megatron, differs, tmp_path):
    hook = functools.partial(add_a_table_to_each_stage, differs=differs)
    megatron.run(f"{PP2} {DISTOPT} --save {tmp_path} --save-interval 1 --exit-interval 1", 4, hook=hook)
    diverged = layerzero_ckpt.open(tmp_path).caveats.diverged
    assert diverged == ({"model": {"table": "differs on the stages of ranks 0, 2"}} if differs else {})
