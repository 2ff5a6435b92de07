"""Flags and checks that the Megatron tests share."""

import torch
from safetensors.torch import load_file

from tests.rigs.megatron import SAMPLES, sample_flags
from tests.rigs.runs import PARTS

TRACKER = "latest_checkpointed_iteration.txt"
TP2, PP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
VPP = f"{PP2} --num-layers-per-virtual-pipeline-stage 1"
DISTOPT = "--use-distributed-optimizer"
UNTIED = "--untie-embeddings-and-output-weights"
MOE = "--num-layers 2 --num-experts 4 --disable-bias-linear --swiglu --moe-token-dispatcher-type alltoall"
EP2 = "--expert-model-parallel-size 2"
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
# Megatron's clipping and weight decay see other parameters under FSDP, so they cannot be compared across wrappers.
COMPARABLE = f"{NO_DROPOUT} --clip-grad 0 --weight-decay 0"
SCHEDULE = "--global-batch-size 24 --train-iters 20 --min-lr 1e-3 --weight-decay 0.1"


def loss_gap(resumed, unbroken):
    assert resumed.steps == [4, 5, 6]
    return max(abs(resumed.losses[step] - unbroken.losses[step]) for step in resumed.steps)


def iterations(root):
    return sorted(int(folder.name[5:]) for folder in root.glob("iter_" + "[0-9]" * 7))


def under_local_names(state):
    """Transformer Engine keeps a layer's norms inside the linear layers that follow them."""

    def local(name):
        name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
        return name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")

    return {part: {local(name): tensor for name, tensor in found.items()} for part, found in state.items()}


def flags_for(sample, root=None):
    return f"{sample_flags(sample)} {SCHEDULE} --load {root or SAMPLES / sample}"


def truth(sample):
    tensors = load_file(SAMPLES / sample / "expected.safetensors")
    parts = {p: {k.partition(".")[2]: t for k, t in tensors.items() if k.startswith(f"{p}.")} for p in PARTS}
    return {part: found for part, found in parts.items() if found}


def stock_weights(root, weights, **more):
    (root / "release/mp_rank_00").mkdir(parents=True)
    (root / TRACKER).write_text("release")
    file = root / "release/mp_rank_00/model_optim_rng.pt"
    torch.save({"model": weights, "checkpoint_version": 3.0, **more}, file)
    return file
