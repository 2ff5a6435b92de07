"""Parts of MindSpeed-MM's FSDP2 trainer around small models of our own, for cases that the tiny recipes do not have."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from layerzero_ckpt import Checkpointer, DcpView, trainers
from layerzero_ckpt.errors import Unsupported


def _checkpointer_module(*, stock):
    from mindspeed_mm.fsdp.checkpoint import dcp_checkpointer

    dcp_checkpointer.get_parallel_state = lambda: None
    if not stock:
        trainers.install()
    return dcp_checkpointer


def load_container(path):
    """Load a container with a frozen part, as inference does. Return the bias of its trained part."""
    from mindspeed_mm.fsdp.models.model_container import ModelContainer

    model = ModelContainer({"predictor": nn.Linear(2, 2), "ae": nn.Linear(2, 2).requires_grad_(False)})
    _checkpointer_module(stock=False).DistributedCheckpointer.load(path=str(path), state={"model": model})
    return model.predictor.bias.data


def resume_through_subclass(path):
    """Return whether a subclass of the checkpointer takes a run's save for a release, and the state that it finds."""
    subclass = type("Own", (_checkpointer_module(stock=False).DistributedCheckpointer,), {})
    state = {"model": nn.Linear(2, 2), "extra_state": {}}
    return subclass.load(path=str(path), state=state), state["extra_state"]


def refusal_of_swap():
    """Return the error of an engine that is to save `adamw_swap`, which itself needs a device to start."""
    from mindspeed_mm.fsdp.train import train_engine

    checkpointer = _checkpointer_module(stock=False).DistributedCheckpointer
    args = mock.Mock(training=mock.Mock(optimizer="adamw_swap", no_save_optim=False, save="run", save_format="dcp"))
    with pytest.raises(Unsupported) as refusal:
        train_engine.TrainEngine(args, None, None, None, None, checkpointer=checkpointer)
    return str(refusal.value)


def _sharded(seed, wrap=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(6, 1, bias=False))
    if wrap:
        model[0].weight = nn.Parameter(wrap(model[0].weight.data))
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def _values(model):
    return {name: param.data.to_local().float() + 0 for name, param in model.named_parameters()}


def broadcast_one_row(root):
    """Save a weight with one row, and load it with the stock `load_rank0_and_broadcast`. Return both models' shards."""
    module = _checkpointer_module(stock=True)
    saved, loaded = _sharded(0), _sharded(1)
    with Checkpointer(root) as saver:
        saver.save(1, saved, dcp_view=DcpView({"model": module.ModelState(saved)}))
    module.DistributedCheckpointer.load(path=str(root), state={"model": loaded}, load_rank0_and_broadcast=True)
    return _values(saved), _values(loaded)


def resume_plain_moments(folder):
    """Save and load moments that are plain shards, of which one is empty. Return both optimizers' moments."""

    def job(seed):
        model = _sharded(seed)
        return model, torch.optim.AdamW(model.parameters())

    def moments(model, optimizer):
        return {name: optimizer.state[param]["exp_avg"] for name, param in model.named_parameters()}

    (model, optimizer), resumed = job(0), job(1)
    for param in model.parameters():
        shard = param.data.to_local()
        optimizer.state[param] = {"step": torch.tensor(1.0), "exp_avg": shard + 1, "exp_avg_sq": shard**2}
    with Checkpointer(folder) as saver:
        saver.save(1, model, optimizer, dcp_view=DcpView({"moments": moments(model, optimizer)}))
        saver.load(*resumed)
    return moments(model, optimizer), moments(*resumed)


def resume_fp8_weights(folder):
    """Step, save and resume weights in MindSpeed's wrapper for FP8. Return both jobs' shards after one more step."""
    torch.ops.npu._npu_dtype_cast = mock.Mock()  # the wrapper's module lists this kernel
    from mindspeed.fsdp.quantization.core.pre_quant_weight import PreQuantWeight

    def job(seed):
        model = _sharded(seed, lambda weight: PreQuantWeight(weight, None, None, torch.float32))
        assert type(model[0].weight.to_local()) is PreQuantWeight
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1, foreach=False)}

    def step(state):
        for param in state["model"].parameters():
            param.grad = torch.ones_like(param) * param.detach()
        state["optimizer"].step()

    whole, resumed = job(0), job(1)
    step(whole)
    view = DcpView({"model": _checkpointer_module(stock=True).ModelState(whole["model"])})
    with Checkpointer(folder) as saver:
        saver.save(1, whole["model"], whole["optimizer"], dcp_view=view)
        saver.load(resumed["model"], resumed["optimizer"])
    step(whole)
    step(resumed)
    return _values(whole["model"]), _values(resumed["model"])
