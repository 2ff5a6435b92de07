"""Real Megatron for tests. The CPU stand-in patches torch globally, so it all happens in a server process.

Tests take the `megatron` fixture:

    run = megatron.run(f"--fsdp 1 --save {folder} --save-interval 3", world=2)
    run.losses[4], run.state(3)["exp_avg"]["decoder.final_layernorm.weight"], run.log
    logits = megatron.logits(f"{sample_flags('a_dp2')} --load {folder}", input_ids)    # stock Megatron
    results, log = megatron.call(2, module_level_function, argument)

The default flags and the options `--fsdp 1|2` and `--ema` are those of examples/megatron_cpu/tiny_gpt.py.
"""

import functools
import json
import os
import shlex
from importlib import metadata

import pytest

from tests.rigs import job, oracle
from tests.rigs.job_server import JobServer
from tests.rigs.runs import Run
from tests.rigs.server import ROOT

SAMPLES = ROOT / "tests/data/mindspeed"
BOOT_WHEEL = "tests.rigs.job:boot_wheel"


class TinyGpt(JobServer):
    halfway_step = 3

    def __init__(self, version, boot, path=(), argv=(), environment=None):
        super().__init__(boot, path, argv, environment)
        self.version = tuple(int(number) for number in version.split(".")[:2])

    def run(self, flags="", world=2, *, patches=True, hook=None, timeout=120):
        """Run pretrain(). `hook`, a picklable callable, gets each rank's `job.Job` before it starts."""
        records, log = self.call(world, job.pretrain, shlex.split(flags), patches, hook, timeout=timeout)
        return Run(records, log, self.halfway_step, oracle.merge)

    def logits(self, flags, input_ids, world=1, *, patches=False):
        """What the model answers after set-up and loading, over the padded vocabulary."""
        hook = functools.partial(job.only_logits, input_ids=input_ids)
        return self.run(flags, world, patches=patches, hook=hook).ranks[-1].notes["logits"]


def wheel_server(version=None, boot=(BOOT_WHEEL,), make=TinyGpt):
    """A server for that megatron-core wheel; by default the one that MEGATRON_VERSION names, or the installed one."""
    version = version or os.environ.get("MEGATRON_VERSION")
    try:
        installed = metadata.version("megatron-core")
    except metadata.PackageNotFoundError:
        pytest.skip("needs the megatron-core wheel")
    if version in (None, installed):
        return make(installed, boot)
    folder = ROOT / ".cache/megatron" / version
    if not folder.is_dir():
        pytest.fail(f"megatron-core {version} is not in {folder}: scripts/test and scripts/versions install it")
    return make(version, boot, path=[folder])


def sample_flags(name):
    """The flags that give the model of a MindSpeed sample, in fp32 and without any parallelism."""
    case = json.loads((SAMPLES / name / "case.json").read_text())
    model = case["model"]
    valued = ["num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "normalization"]
    valued += ["position_embedding_type", *(["num_experts"] if model["num_experts"] else [])]
    flags = [f"--{key.replace('_', '-')} {model[key]}" for key in valued]
    switches = ("swiglu", "add_qkv_bias", "untie_embeddings_and_output_weights", "group_query_attention")
    flags += [f"--{key.replace('_', '-')}" for key in switches if model[key]]
    flags += [f"--num-query-groups {model['num_query_groups']}"] * model["group_query_attention"]
    flags += ["--disable-bias-linear"] * (not model["add_bias_linear"])
    flags += ["--moe-router-topk 2 --moe-token-dispatcher-type alltoall"] * bool(model["num_experts"])
    return " ".join([*flags, f"--vocab-size {case['vocab_size'] - 1}"])
