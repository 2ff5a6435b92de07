"""MindSpeed-LLM's second checkpoints, DPO's reference model and --lora-load, with the stock program as the oracle."""

import sys

import pytest

from tests.formats.support import convert
from tests.rigs.llm_recipes import DEEPSEEK, DPO, DROPOUT, GROUPED_GEMM, MTP, PP2, QWEN3, QWEN3_LORA
from tests.rigs.program import WEIGHTS_ONLY
from tests.rigs.program_job import weights_of
from tests.rigs.runs import assert_exact_resume, assert_same_tensors, assert_same_training

ONE_STEP = f"{WEIGHTS_ONLY} --train-iters 1"


def test_a_dpo_run_resumes_at_its_own_iteration_and_not_its_references(llm):
    reference = llm.trained(QWEN3).root  # of iteration 4
    flags = f"{QWEN3} {DPO} {DROPOUT} --ref-model {reference}"
    base = llm.trained(f"{flags} --pretrained-checkpoint {reference}", ranks=1)
    assert_exact_resume(llm.run(f"{flags} --load {base.root} --ckpt-step 2", ranks=1), base.run)


@pytest.fixture(scope="module")
def stock_lora(llm):
    """The stock program trains adapters, and saves only those."""
    flags = f"{QWEN3_LORA} --load {llm.converted('qwen3')} {WEIGHTS_ONLY} --lora-ckpt-filter"
    return llm.trained(flags, ranks=1, stock=True)


@pytest.fixture(scope="module")
def our_lora(llm):
    """The same with our format for the base and the saves."""
    base = llm.new_folder("base") / "ours"
    convert(llm.converted("qwen3"), base, "--to layerzero")
    return llm.trained(f"{QWEN3_LORA} --load {base} {WEIGHTS_ONLY} --lora-ckpt-filter", ranks=1)


def test_lora_on_a_base_of_ours_trains_as_on_the_stock_one(our_lora, stock_lora):
    assert_same_training(our_lora.run, stock_lora.run)
    assert our_lora.run.log.count("New adapter tensors") == 1


def test_lora_load_resumes_a_stock_run_at_the_iteration_of_its_adapters(llm, stock_lora):
    run = llm.run(f"{QWEN3_LORA} --load {llm.converted('qwen3')} --lora-load {stock_lora.halfway}", ranks=1)
    assert_exact_resume(run, stock_lora.run)


def test_lora_load_resumes_our_run_on_a_stock_base(llm, our_lora):
    flags = f"--load {llm.converted('qwen3')} --lora-load {our_lora.root} --ckpt-step 2"
    assert_exact_resume(llm.run(f"{QWEN3_LORA} {flags}", ranks=1), our_lora.run)


def test_lora_load_puts_stock_adapters_on_a_base_of_ours(llm, stock_lora):
    base = llm.trained(QWEN3)
    run = llm.run(f"{QWEN3_LORA} --load {base.root} --lora-load {stock_lora.root} {ONE_STEP}", ranks=1)
    loaded = run.ranks[0].first_weights
    adapters = {name: value for name, value in stock_lora.run.ranks[0].last_weights.items() if "lora_" in name}
    assert_same_tensors({name: loaded.pop(name) for name in adapters}, adapters)
    plain = {name.replace("base_model.model.", "").replace(".base_layer", ""): value for name, value in loaded.items()}
    assert_same_tensors(plain, base.run.ranks[0].last_weights)


def test_adapters_without_their_base_are_refused(llm, stock_lora):
    message = llm.refusal(f"{QWEN3_LORA} --load {stock_lora.root} {ONE_STEP} --load-checkpoint-loosely", ranks=1)
    assert "embedding.word_embeddings.weight" in message


def test_dpo_with_a_stock_reference_trains_as_in_the_stock_program(llm):
    base = llm.converted("qwen3")
    flags = f"{QWEN3} {DPO} --load {base} --ref-model {base} {WEIGHTS_ONLY} --train-iters 2"
    assert_same_training(llm.run(flags, ranks=1), llm.run(flags, ranks=1, stock=True))


def test_a_stock_run_with_experts_and_multi_token_prediction_moves_over_bit_for_bit(llm):
    flags = f"{DEEPSEEK} {GROUPED_GEMM} {MTP} {PP2}"
    base = llm.trained(flags, stock=True)
    resumed = llm.run(f"{flags} --load {base.halfway}")
    assert resumed.losses == {step: base.run.losses[step] for step in (3, 4)}
    assert "[layerzero-ckpt] WARNING" not in resumed.log


def train_the_final_norm_too(record):
    import peft

    def get_peft_model(model, config):
        wrapped = real(model, config)
        model.decoder.final_layernorm.requires_grad_(True)
        return wrapped

    real, peft.get_peft_model = peft.get_peft_model, get_peft_model


def test_a_resume_does_not_take_a_trained_tensor_from_the_base(llm, stock_lora):
    flags = f"{QWEN3_LORA} --load {llm.converted('qwen3')} --lora-load {stock_lora.halfway} --no-load-optim"
    assert "final_layernorm.weight" in llm.refusal(flags, ranks=1, hook=train_the_final_norm_too)


def test_a_loose_load_passes_over_surplus_tensors(llm):
    base = llm.trained(QWEN3)
    flags = f"{QWEN3} --num-layers 3 --load {base.root} {ONE_STEP}"
    assert "decoder.layers.3." in llm.refusal(flags, ranks=1)
    loaded = llm.run(f"{flags} --load-checkpoint-loosely", ranks=1).ranks[0].first_weights
    trained = base.run.ranks[0].last_weights
    assert_same_tensors(loaded, {name: value for name, value in trained.items() if ".layers.3." not in name})


def stop_once_the_model_is_loaded(record):
    """Generating text needs further kernels of the NPU's."""
    from megatron.training import get_args
    from mindspeed_llm.tasks.inference.module import MegatronModuleForCausalLM

    def from_pretrained(**options):
        real(**options)
        record.first_weights = weights_of(get_args().model)
        sys.exit()

    real, MegatronModuleForCausalLM.from_pretrained = MegatronModuleForCausalLM.from_pretrained, from_pretrained


def weights_loaded_by(llm, script, flags):
    run = llm.launch(script, [*flags.split(), *llm._tokenizer_flags()], 1, hook=stop_once_the_model_is_loaded)
    return run.ranks[0].first_weights


def test_inference_loads_our_checkpoint(llm):
    trained = llm.trained(QWEN3)
    loaded = weights_loaded_by(llm, "inference.py", f"{QWEN3} --load {trained.root}")
    assert_same_tensors(loaded, trained.run.ranks[0].last_weights)


def test_evaluation_loads_our_adapters_onto_a_stock_base(llm, our_lora):
    flags = f"{QWEN3_LORA} --load {llm.converted('qwen3')} --lora-load {our_lora.root}"
    assert_same_tensors(weights_loaded_by(llm, "evaluation.py", flags), our_lora.run.ranks[0].last_weights)
