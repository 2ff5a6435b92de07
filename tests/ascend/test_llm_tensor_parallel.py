"""What MindSpeed-LLM cuts for TP besides plain layers: LoRA, latent attention, and the modes that are refused."""

import pytest
import torch

import layerzero_ckpt
from layerzero_ckpt.models.wrapper_names import bare_name
from tests.formats.support import assert_same, convert, full
from tests.rigs.llm_groups import GROUPS
from tests.rigs.llm_recipes import DEEPSEEK, EP2, GROUPED_GEMM, LORA, MTP, QWEN3, QWEN3_MOE, TP2
from tests.rigs.program import WEIGHTS_ONLY
from tests.rigs.program_state import assert_same_logits
from tests.rigs.runs import assert_exact_resume, assert_same_tensors


def trained_group(llm, name, **options):
    group = GROUPS[name]
    return llm.trained(f"{group.model} {group.layout}", group.ranks, **options)


def adapters_in(root):
    checkpoint = layerzero_ckpt.open(root)
    return {bare_name(name): checkpoint.read(name).bfloat16() for name in checkpoint.names() if "lora_" in name}


def train_packed_adapters(record):
    """peft 0.19 freezes the adapters that MindSpeed-LLM has given its packed experts. Earlier releases train them."""
    import peft

    get_peft_model = peft.get_peft_model

    def with_trainable_adapters(*arguments):
        model = get_peft_model(*arguments)
        for name, param in model.named_parameters():
            if "_lora_" in name:
                param.requires_grad_(True)
        return model

    peft.get_peft_model = with_trainable_adapters


def test_our_adapters_at_tp2_are_those_in_the_stock_programs_files(llm):
    ours, stock = (trained_group(llm, "dense-lora", stock=stock) for stock in (False, True))
    assert_same_tensors(adapters_in(ours.root), adapters_in(stock.root))


def test_packed_adapters_are_saved_alone_and_joined_as_gate_and_up(llm, tmp_path):
    base, root = llm.converted("qwen3_moe"), tmp_path / "adapters"
    flags = f"{GROUPS['qwen3-moe-lora'].model} --load {base} --lora-ckpt-filter"
    run = llm.run(f"{flags} {TP2} {WEIGHTS_ONLY} --save {root} --save-interval 2", hook=train_packed_adapters)
    name = "0:base_model.model.decoder.layers.1.mlp.experts.weight1_lora_b"
    by_rank = [rank.last_weights[name].view(4, 4, 2, -1) for rank in run.ranks]
    gate, up = torch.cat(by_rank, dim=-1)[3].unbind(1)
    found = adapters_in(root)["decoder.layers.1.mlp.experts.local_experts.3.linear_fc1.lora_B.weight"]
    assert found.any()
    assert torch.equal(found, torch.cat([gate.T, up.T]))

    # The program does not sum the gradients of the adapters that TP leaves whole, so their copies drift apart.
    options = f"--base {base} --experts separate --take-first-copy *experts*lora_*"
    completed = {bare_name(name): tensor for name, tensor in full(root, tmp_path, options).items()}
    assert_same({name: tensor for name, tensor in completed.items() if "lora_" not in name}, full(base, tmp_path))
    assert_exact_resume(llm.run(f"{flags} {TP2} --lora-load {root} --ckpt-step 2", hook=train_packed_adapters), run)


def train_packed_adapters_in_fp32(record):
    """Megatron's check of the arguments asks for bf16, whose rounding would hide a small fault in a merge."""
    from megatron.training import initialize

    validate_args = initialize.validate_args

    def without_that_check(args, *others):
        args.moe_grouped_gemm = False
        validated = validate_args(args, *others)
        args.moe_grouped_gemm = True
        return validated

    initialize.validate_args = without_that_check
    train_packed_adapters(record)


def test_packed_adapters_merge_to_the_logits_of_the_run(llm, tmp_path):
    like = llm.hugging_face("qwen3_moe")
    flags = f"{QWEN3_MOE.replace('--bf16', '')} {GROUPED_GEMM} {LORA} --lr 0.1 --lora-ckpt-filter"
    trained = llm.trained(f"{flags} --pretrained-checkpoint {like}", 1, hook=train_packed_adapters_in_fp32)
    convert(trained.halfway, tmp_path / "hf", "--to hf --dtype fp32")
    assert llm.logit_error(tmp_path / "hf", trained.run, step=3) < 1e-5
    base, merged = full(like, tmp_path), full(tmp_path / "hf", tmp_path)
    experts = [name for name in base if ".experts." in name]
    assert experts
    assert all((merged[name] - base[name]).abs().max() > 1e-3 for name in experts)


def test_packed_adapters_that_expert_ranks_share_resume_on_any_layout_but_are_never_merged(llm, tmp_path):
    model = f"{GROUPS['deepseek3-lora'].model} --save {tmp_path} --save-interval 1"
    hook = {"hook": train_packed_adapters}
    shared = llm.run(f"{model} {EP2}", **hook)
    resumed = llm.run(f"{model} {EP2} --load {tmp_path} --ckpt-step 2", **hook)
    assert_exact_resume(resumed, shared)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("2")  # confirms a second rewind
    apart = llm.run(f"{model} --load {tmp_path} --ckpt-step 2", 1, **hook)
    assert_same_logits(apart, shared)
    assert apart.losses[3] == pytest.approx(shared.losses[3], abs=1e-3)
    name = "0:base_model.model.decoder.layers.1.mlp.experts.weight2_lora_b"
    assert apart.ranks[0].first_weights[name].any()
    assert torch.equal(
        apart.ranks[0].first_weights[name], torch.cat([rank.first_weights[name] for rank in resumed.ranks])
    )
    message = llm.refusal(f"{model} {EP2} --load {tmp_path}", **hook)
    assert "as expert-parallel" in message
    assert "leave out --use-distributed-optimizer" in message


@pytest.mark.parametrize(
    "flags", [pytest.param("", marks=pytest.mark.exhaustive), "--mla-mm-split"], ids=["plain", "mm-split"]
)
def test_latent_attention_and_mtp_move_between_the_stock_programs_files_and_ours(llm, flags, tmp_path):
    model = f"{DEEPSEEK} {GROUPED_GEMM} {MTP} {flags} {TP2} {EP2}"
    stock = llm.trained(model, stock=True)
    ours = llm.trained(model)
    assert_same(full(ours.root, tmp_path, "--dtype bf16"), full(stock.root, tmp_path, "--dtype bf16"))
    convert(ours.root, tmp_path / "out", "--to megatron --expert-tp 1 --dtype bf16")
    loaded = llm.run(f"{model} --load {tmp_path / 'out'} {WEIGHTS_ONLY} --train-iters 1", stock=True)
    for found, expected in zip(loaded.ranks, stock.run.ranks, strict=True):
        weights = {name: tensor.bfloat16() for name, tensor in expected.last_weights.items()}  # routers' biases too
        assert_same_tensors({name: tensor.bfloat16() for name, tensor in found.first_weights.items()}, weights)


def test_a_router_that_the_program_lets_drift_between_tp_ranks_is_named(llm):
    flags = f"{GROUPS['longcat'].model} {TP2} {EP2}"
    base = llm.trained(flags)
    first, second = (rank.last_weights["0:decoder.layers.0.mlp.router.weight"] for rank in base.run.ranks)
    assert not torch.equal(first, second)
    assert_exact_resume(llm.run(f"{flags} --load {base.halfway}"), base.run)
    message = llm.refusal(f"{GROUPS['longcat'].model} --load {base.halfway}", 1)
    assert "router.weight (model) differs on ranks 0, 1" in message
    assert "--layerzero-take-first-copy" in message


def lend_hot_experts(record):
    """Balanced experts run only on a device. As in their forward pass, each layer is given the one scratch buffer."""
    from mindspeed.core.transformer.moe.moe_feature.balanced_moe.modules.moe_layer import SharedParamsForHotExperts
    from mindspeed_llm.training import training

    step = training.train_step

    def train_step(forward, data, chunks, *arguments):
        result = step(forward, data, chunks, *arguments)
        scratch = SharedParamsForHotExperts((32, 48), (24, 32), (1, 32, 48), (1, 24, 32), device="cpu")
        layers = [module for module in chunks[0].modules() if hasattr(module, "local_expert_indices")]
        for layer in layers:
            layer.hot_experts = torch.nn.Module()
            scratch.register_shared_weight(layer.hot_experts)
        record.notes["lent"] = len(layers)
        return result

    training.train_step = train_step


def test_the_scratch_weights_of_balanced_experts_are_not_saved(llm, tmp_path):
    flags = f"{DEEPSEEK} {GROUPED_GEMM} {EP2} --save {tmp_path} --load {tmp_path}"
    run = llm.run(f"{flags} --exit-interval 1", hook=lend_hot_experts)
    assert run.ranks[0].notes["lent"] == 3
    assert not [name for name in layerzero_ckpt.open(tmp_path).names() if "hot_experts" in name]
    assert llm.run(f"{flags} --exit-interval 2").steps == [2]


def test_two_dimensional_tp_is_refused_by_its_flag(llm, tmp_path):
    flags = f"{QWEN3} --tensor-model-parallel-size 2 --tp-2d --tp-x 2 --tp-y 1 --save {tmp_path}"
    assert "--tp-2d cuts weights" in llm.refusal(flags.replace("--use-fused-rmsnorm", ""))
