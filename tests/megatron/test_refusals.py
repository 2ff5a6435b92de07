"""What cannot be served stops the job at set-up, with the reason, and not hours later at the first save."""

import functools

import pytest
import torch

from tests.megatron.support import DISTOPT, TP2


def saving(folder):
    return f"--save {folder} --save-interval 3"


def pretend_version(job, version):
    from megatron.core import package_info

    package_info.__version__ = version


@pytest.mark.parametrize("version", ["0.8.0", "0.99.0"])
def test_a_megatron_outside_the_supported_range(megatron, tmp_path, version):
    message = megatron.refusal(saving(tmp_path), hook=functools.partial(pretend_version, version=version))
    assert f"Megatron {version.rpartition('.')[0]} is not supported" in message


def add_flag(job, name):
    """For flags that only MindSpeed defines, or that need a GPU to get past Megatron's own checks."""
    from megatron.training import get_args, training

    real = training.setup_model_and_optimizer

    def setup(*args, **kwargs):
        setattr(get_args(), name, True)
        return real(*args, **kwargs)

    training.setup_model_and_optimizer = setup


def cut_unevenly(job):
    from megatron.training import get_args, training

    real = training.setup_model_and_optimizer

    def setup(*args, **kwargs):
        vars(get_args()).update(unaligned_linear=True, ffn_hidden_size=get_args().ffn_hidden_size + 1)
        return real(*args, **kwargs)

    training.setup_model_and_optimizer = setup


def test_slices_of_unequal_sizes(megatron, tmp_path):
    assert "--unaligned-linear gives" in megatron.refusal(f"{TP2} {saving(tmp_path)}", hook=cut_unevenly)


@pytest.mark.parametrize("flag", ["--compress-optimizer", "--fp8-param-gather", "--use-precision-aware-optimizer"])
def test_an_optimizer_whose_state_cannot_be_read(megatron, tmp_path, flag):
    hook = functools.partial(add_flag, name=flag[2:].replace("-", "_"))
    assert flag in megatron.refusal(f"--bf16 {DISTOPT} {saving(tmp_path)}", hook=hook)


def test_weights_that_are_quantised_as_they_load(megatron, tmp_path):
    assert "--qlora replaces" in megatron.refusal(
        saving(tmp_path), world=1, hook=functools.partial(add_flag, name="qlora")
    )


def train_a_stranger(job):
    from megatron.training import training

    real = training.get_optimizer_param_scheduler

    def scheduler(optimizer):
        optimizer.param_groups[0]["params"].append(torch.nn.Parameter(torch.zeros(7, 3)))
        return real(optimizer)

    training.get_optimizer_param_scheduler = scheduler


def test_an_optimizer_that_trains_a_tensor_outside_the_model(megatron, tmp_path):
    assert "[7, 3]" in megatron.refusal(saving(tmp_path), hook=train_a_stranger)


def shard_across_tp_ranks(job):
    import fsdp_wrapping

    def wrap(chunk):
        device = next(chunk.parameters()).device
        return fsdp_wrapping.FullyShardedDataParallel(chunk, device_id=device, use_orig_params=True)

    fsdp_wrapping.use(wrap)


def test_a_sharding_that_loses_part_of_a_tensor(megatron, tmp_path):
    message = megatron.refusal(f"{TP2} --num-layers 1 {saving(tmp_path)}", hook=shard_across_tp_ranks)
    assert "linear_" in message
    assert "rank" in message
