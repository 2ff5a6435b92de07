"""Where a live Megatron model's tensors are placed."""

import pytest
import torch

import layerzero_ckpt
from tests.formats.support import assert_same, full
from tests.rigs import oracle
from tests.rigs.ranks import RanksFailed

pytestmark = pytest.mark.slow
ONE_STEP = "--train-iters 1 --save-interval 1"
PP2 = "--pipeline-model-parallel-size 2"


def after_building(job, change):
    import tiny_gpt

    def build(*args, **kwargs):
        model = real(*args, **kwargs)
        change(model)
        return model

    real = tiny_gpt.GPTModel
    tiny_gpt.GPTModel = build
    oracle.Places, oracle.snapshot = lambda _: None, lambda *_: []  # it relies on what these tests change


def stamp_layers_and_spoil_their_numbers(job):
    def change(model):
        for layer in model.decoder.layers:
            layer.stamp = torch.nn.Parameter(torch.tensor([float(layer.layer_number - 1)]), requires_grad=False)
            layer.layer_number = 1

    after_building(job, change)


@pytest.mark.parametrize(
    "layout",
    [
        "--decoder-first-pipeline-num-layers 3",
        "--pipeline-model-parallel-layout 'Et|tt||tL'",
        "--num-layers-per-virtual-pipeline-stage 1",
    ],
)
def test_layers_are_numbered_by_their_order_and_not_by_their_own_word(megatron, tmp_path, layout):
    flags = f"{ONE_STEP} {PP2} {layout} --save {tmp_path}"
    megatron.run(flags, hook=stamp_layers_and_spoil_their_numbers)
    with layerzero_ckpt.open(tmp_path) as checkpoint:
        stamps = {name: checkpoint.read(name).item() for name in checkpoint.names() if name.endswith("stamp")}
    assert stamps == {f"decoder.layers.{number}.stamp": number for number in range(4)}


def test_megatrons_own_files_with_an_uneven_layout_have_the_same_names(megatron, tmp_path):
    flags = f"{ONE_STEP} {PP2} --pipeline-model-parallel-layout 'Et|tt||tL' --ckpt-format torch"
    megatron.run(f"{flags} --save {tmp_path / 'ours'}")
    megatron.run(f"{flags} --save {tmp_path / 'stock'}", patches=False)
    assert_same(full(tmp_path / "stock", tmp_path), full(tmp_path / "ours", tmp_path))


def drop_a_layer_of_the_first_stage(job):
    def change(model):
        if model.pre_process:
            del model.decoder.layers[1]

    after_building(job, change)


def run_the_stages_backwards(job):
    def change(model):
        block = model.decoder
        block.pre_process, block.post_process = block.post_process, block.pre_process

    after_building(job, change)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (drop_a_layer_of_the_first_stage, "promise 4 layers, but the pipeline's stages hold 1, 2"),
        (run_the_stages_backwards, "do not run in the interleaved order"),
    ],
)
def test_layers_that_cannot_be_numbered_stop_the_job_at_set_up(megatron, tmp_path, hook, message):
    with pytest.raises(RanksFailed, match=message):
        megatron.run(f"{ONE_STEP} {PP2} --save {tmp_path}", hook=hook)


def add_a_sink_for_each_head(job):
    from megatron.core import mpu

    def change(model):
        heads = 4 // mpu.get_tensor_model_parallel_world_size()
        first = heads * mpu.get_tensor_model_parallel_rank()
        attention = model.decoder.layers[0].self_attention
        attention.sink = torch.nn.Parameter(torch.arange(first, first + heads).float(), requires_grad=False)
        attention.sink.tensor_model_parallel = True
        attention.sink.partition_dim, attention.sink.partition_stride = 0, 1

    after_building(job, change)


def test_a_modules_own_parameter_is_placed_by_its_marks(megatron, tmp_path):
    flags = f"{ONE_STEP} --tensor-model-parallel-size 2 --save {tmp_path}"
    megatron.run(flags, hook=add_a_sink_for_each_head)
    with layerzero_ckpt.open(tmp_path) as checkpoint:
        assert checkpoint.read("decoder.layers.0.self_attention.sink").tolist() == [0, 1, 2, 3]
