"""A job stops, by the flag's name, if its model would compute something else than the checkpoint that it loads."""

import functools

import pytest
import torch

from tests.megatron.support import NO_DROPOUT, PP2, UNTIED
from tests.rigs.job import only_logits, only_setup
from tests.rigs.runs import assert_same_parts

transformers = pytest.importorskip("transformers")

LLAMA = f"""
    --position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear --num-layers 2
    --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --vocab-size 127 --rotary-base 500
    --norm-epsilon 1e-4 {UNTIED}
"""
OTHER = "--rotary-base 70000 --norm-epsilon 1e-2"
TOKENS = torch.arange(16).view(1, 16)


def pass_rope_flags(job, then=None):
    """The example's script, unlike pretrain_gpt.py, gives its model none of them."""
    import tiny_gpt

    def build(*arguments, **named):
        args = tiny_gpt.get_args()
        return model_class(*arguments, **named, rotary_base=args.rotary_base, rotary_percent=args.rotary_percent)

    model_class, tiny_gpt.GPTModel = tiny_gpt.GPTModel, build
    if then:
        then(job)


@pytest.fixture(scope="module")
def saved(megatron):
    return megatron.train_unbroken(LLAMA, 1, hook=pass_rope_flags)


def assert_names_both(message):
    assert "--rotary-base is 500 in the checkpoint, and 70000 in this job" in message
    assert "--norm-epsilon is 0.0001 in the checkpoint, and 0.01 in this job" in message
    assert "--layerzero-allow-change norm-epsilon rotary-base" in message


def test_a_resume_stops_until_each_change_is_named(megatron, saved):
    flags = f"{LLAMA} {OTHER} --load {saved.halfway}"
    assert_names_both(megatron.refusal(f"{flags} {PP2}", hook=pass_rope_flags))
    message = megatron.refusal(f"{flags} --finetune --layerzero-allow-change rotary-base", 1, hook=pass_rope_flags)
    assert "--norm-epsilon is" in message
    assert "--rotary-base is" not in message

    hook = functools.partial(pass_rope_flags, then=only_setup)
    run = megatron.run(f"{flags} --layerzero-allow-change rotary_base norm-epsilon", 1, hook=hook)
    assert_same_parts(run.state(3), saved.run.state(3))


def set_other_frequencies(job):
    pass_rope_flags(job)
    build = job.build_model

    def build_model(*arguments, **named):
        model = build(*arguments, **named)
        model.rotary_pos_emb.inv_freq /= 2
        return model

    job.build_model = build_model


def test_frequencies_that_the_script_sets_are_compared_too(megatron, saved):
    flags = f"{LLAMA} --load {saved.halfway}"
    assert "rope-frequencies is 1.0 in the checkpoint" in megatron.refusal(flags, 1, hook=set_other_frequencies)


@pytest.mark.parametrize("form", ["torch", "torch_dist"])
def test_megatrons_own_loader_is_not_given_a_checkpoint_of_other_settings(megatron, tmp_path, form):
    flags = f"{LLAMA} --ckpt-format {form}"
    megatron.run(f"{flags} --save {tmp_path} --save-interval 1 --exit-interval 1", 1, patches=False)
    assert_names_both(megatron.refusal(f"{flags} {OTHER} --load {tmp_path}", 1))


def test_a_hugging_face_base_is_taken_by_the_flags_that_give_its_logits(megatron, tmp_path):
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, rope_theta=500.0, rms_norm_eps=1e-4, initializer_range=0.3
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(tmp_path)
    flags = f"{LLAMA} {NO_DROPOUT} --pretrained-checkpoint {tmp_path}"
    hook = functools.partial(pass_rope_flags, then=functools.partial(only_logits, input_ids=TOKENS))
    logits = megatron.run(flags, 1, hook=hook).ranks[0].notes["logits"]
    torch.testing.assert_close(logits, model(TOKENS).logits.detach(), rtol=0, atol=1e-4)

    message = megatron.refusal(f"{flags} {OTHER} --rotary-percent 0.5 --rotary-interleaved", 1, hook=pass_rope_flags)
    for flag in ("--rotary-base", "--norm-epsilon", "--rotary-percent", "--rotary-interleaved"):
        assert f"{flag} is " in message
    assert "script does not pass its flags for that on to the model" in megatron.refusal(flags, 1)
