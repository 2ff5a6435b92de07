"""Drawn GPTs and layouts under Megatron's pretrain(). Each weight encodes its global name and position.

PROPERTY_SEEDS=50 draws more.
"""

import random

import pytest
import torch
from safetensors.torch import load_file

from tests.megatron.support import DISTOPT, EP2, MOE, PP2, TP2, UNTIED
from tests.rigs import oracle
from tests.rigs.exhaustive import seeds
from tests.rigs.job import only_setup
from tests.rigs.plain import assert_same, cli
from tests.rigs.runs import assert_same_parts
from tests.rigs.stamped import encoded

# The weights stay as they are, while the moments get values of their own.
FROZEN = "--lr 0 --min-lr 0 --weight-decay 0 --train-iters 1 --save-interval 1"


def draw_model(rng):
    layers = rng.choice([2, 4, 6])
    flags = [rng.choice(["", "--swiglu", MOE]), f"--num-layers {layers}", rng.choice(["", UNTIED])]
    flags.append(f"--hidden-size {rng.choice([16, 32, 48])} --ffn-hidden-size {rng.choice([8, 20, 64])}")
    flags.append(rng.choice(["", "--group-query-attention --num-query-groups 2"]))
    return " ".join(flags), layers


def draw_layout(rng, model, layers):
    """Flags, and the number of ranks."""
    has_experts = MOE in model
    pipelines = [PP2, f"{PP2} --decoder-first-pipeline-num-layers {rng.randint(1, layers - 1)}"]
    if layers > 2:
        pipelines.append(f"{PP2} --num-layers-per-virtual-pipeline-stage 1")
    cuts = rng.sample([EP2 if has_experts else TP2, rng.choice(pipelines)], rng.randint(0, 2))
    wrapper = rng.choice(["", DISTOPT] if cuts or has_experts else ["", DISTOPT, "--fsdp 1", "--fsdp 2"])
    replicas = 2 if "fsdp" in wrapper else rng.randint(1, 2 if len(cuts) < 2 else 1)
    return " ".join([*cuts, wrapper]), 2 ** len(cuts) * replicas


def encode_weights(job):
    build_model = job.build_model

    def build(*arguments, **options):
        chunk = build_model(*arguments, **options)
        places = oracle.Places(chunk).found
        for local_name, param in chunk.named_parameters():
            name, _, shape, boxes = places[local_name]
            if name == "output_layer.weight" and chunk.share_embeddings_and_output_weights:
                name = "embedding.word_embeddings.weight"
            param.data.copy_(torch.cat([encoded(name, shape)[box] for box in boxes]))
        return chunk

    job.build_model = build


@pytest.mark.parametrize("seed", seeds(in_ci=3, exhaustive=6))
def test_every_value_reaches_its_place_on_another_layout_and_in_an_export(megatron, seed, tmp_path):
    rng = random.Random(seed)
    model, layers = draw_model(rng)
    (before, saved_world), (after, world) = draw_layout(rng, model, layers), draw_layout(rng, model, layers)
    print(model, before, saved_world, after, world, sep="\n")

    saved = megatron.run(f"{model} {before} {FROZEN} --save {tmp_path}/run", saved_world, hook=encode_weights)
    resumed = megatron.run(f"{model} {after} {FROZEN} --load {tmp_path}/run", world, hook=only_setup)
    expected = {name: encoded(name, tensor.shape) for name, tensor in saved.state(1)["model"].items()}
    assert f"decoder.layers.{layers - 1}.self_attention.linear_qkv.weight" in expected
    assert_same(resumed.state(1)["model"], expected)
    assert_same_parts(resumed.state(1), saved.state(1), ["exp_avg", "exp_avg_sq"])

    assert cli("convert", tmp_path / "run", tmp_path / "model.safetensors")[0] == 0
    assert_same(load_file(tmp_path / "model.safetensors"), expected)
