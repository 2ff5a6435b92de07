"""Megatron's optimizers that train the model's bf16 shards, and keep the masters themselves."""

import sys
import types

import torch

import layerzero_ckpt
from tests.megatron.support import DISTOPT
from tests.rigs.offloading import pretend_to_have_a_device
from tests.rigs.runs import assert_exact_resume, assert_same_parts

PRECISION_AWARE = f"--bf16 {DISTOPT} --use-precision-aware-optimizer"
OFFLOAD = f"{PRECISION_AWARE} --optimizer-cpu-offload --optimizer-offload-fraction 0.5"


def test_an_offloading_optimizer_resumes_exactly(megatron):
    unbroken = megatron.train_unbroken(OFFLOAD, 2, hook=pretend_to_have_a_device)
    resumed = megatron.run(f"{OFFLOAD} --load {unbroken.halfway}", 2, hook=pretend_to_have_a_device)
    assert_exact_resume(resumed, unbroken.run)
    master = layerzero_ckpt.open(unbroken.root).read("decoder.layers.0.mlp.linear_fc1.weight")
    assert not master.equal(master.bfloat16().float())


def use_a_stand_in_for_transformer_engine(job):
    import cpu_adam

    class FusedAdam(cpu_adam.AdamW):
        """It makes its masters at its first step, as Transformer Engine's does. The update itself is plain SGD."""

        def __init__(
            self,
            params,
            master_weight_dtype=None,
            exp_avg_dtype=None,
            exp_avg_sq_dtype=None,
            use_decoupled_grad=None,
            **rest,
        ):
            super().__init__(params, **rest)

        @torch.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                for param in group["params"]:
                    master = self.state[param].setdefault("master_param", param.float())
                    param.copy_(master.sub_(param.decoupled_grad, alpha=0.1))

    use_adam = cpu_adam.use
    cpu_adam.use = lambda _: use_adam(FusedAdam)
    sys.modules["transformer_engine.pytorch.optimizers"] = types.SimpleNamespace(FusedAdam=FusedAdam)


def test_a_precision_aware_optimizer_serves_a_job_that_saves_and_loads_only_weights(megatron):
    flags = f"{PRECISION_AWARE} --no-save-optim --no-load-optim"
    hook = use_a_stand_in_for_transformer_engine
    unbroken = megatron.train_unbroken(flags, 2, hook=hook)
    resumed = megatron.run(f"{flags} --load {unbroken.halfway}", 2, hook=hook)
    assert_same_parts(resumed.state(3), unbroken.run.state(3), ["compute"])
    assert resumed.losses[4] == unbroken.run.losses[4]
