"""A model in the style of the video recipes: not a GPT, with `predictor.blocks.N`, 5-D weights and a frozen part."""

import pytest

import layerzero_ckpt
from tests.megatron.hooks import use_video_model
from tests.megatron.support import COMPARABLE, DISTOPT, NO_DROPOUT, PP2, loss_gap
from tests.rigs import oracle
from tests.rigs.runs import PARTS, assert_exact_resume, assert_same_parts


def test_it_resumes_bit_for_bit_with_its_buffers(megatron):
    base = megatron.train_unbroken("--fsdp 1", 2, hook=use_video_model)
    flags = f"--fsdp 1 --load {base.halfway} --save {base.halfway} --save-interval 3"
    assert_exact_resume(megatron.run(flags, hook=use_video_model), base.run)
    with layerzero_ckpt.open(base.halfway) as checkpoint:
        assert checkpoint.read("batches_seen") == 12
        assert checkpoint.read("predictor.patch.weight").shape == (5, 4, 1, 3, 3)


def test_it_resumes_on_another_layout(megatron):
    base = megatron.train_unbroken(f"{COMPARABLE} --fsdp 1", 2, hook=use_video_model)
    resumed = megatron.run(f"{COMPARABLE} {DISTOPT} --load {base.halfway}", 4, hook=use_video_model)
    assert_same_parts(resumed.state(3), base.run.state(3), PARTS)
    assert loss_gap(resumed, base.run) < 1e-5


def predict_two_tokens(job):
    import tiny_gpt
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
    from megatron.core.transformer import multi_token_prediction

    def with_mtp(config, spec, **options):
        block = get_gpt_mtp_block_spec(config, spec, False, vp_stage=options.get("vp_stage"))
        return real(config, spec, mtp_block_spec=block, **options)

    real, tiny_gpt.GPTModel = tiny_gpt.GPTModel, with_mtp
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False  # it needs Transformer Engine
    oracle.Places, oracle.snapshot = lambda _: None, lambda *_: []  # it knows no embedding on a later stage


@pytest.mark.parametrize("patches", [True, False], ids=["ours", "stock"])
def test_the_head_that_multi_token_prediction_leaves_untrained_is_never_loaded(megatron, tmp_path, patches):
    if megatron.version < (0, 21):
        pytest.skip("multi-token prediction runs without Transformer Engine only from 0.21")
    model = f"{NO_DROPOUT} --position-embedding-type rope --ckpt-format torch"
    flags = f"{model} {PP2} --mtp-num-layers 1 --load {tmp_path}"
    whole = megatron.run(f"{flags} --save {tmp_path} --save-interval 3", patches=patches, hook=predict_two_tokens)
    resumed = megatron.run(f"{flags} --ckpt-step 3", hook=predict_two_tokens)
    assert resumed.losses == {step: whole.losses[step] for step in (4, 5, 6)}
    with layerzero_ckpt.open(tmp_path) as checkpoint:
        assert "output_layer.weight" not in checkpoint.names()
    if patches:
        flags = f"{model} --load {tmp_path} --finetune --exit-interval 1 --layerzero-allow-missing 'mtp.*'"
        assert megatron.run(f"{flags} {PP2}").losses == pytest.approx(megatron.run(flags, 1).losses)
