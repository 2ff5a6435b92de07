"""Shards the model with PyTorch's FSDP in place of Megatron's DDP, much as MindSpeed does with LayerZeRO3."""

from megatron.core import mpu
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.training import training
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy


def flat_parameters(chunk, use_orig_params=True):
    return FullyShardedDataParallel(
        chunk,
        process_group=mpu.get_data_parallel_group(),
        device_id=next(chunk.parameters()).device,
        use_orig_params=use_orig_params,
        auto_wrap_policy=ModuleWrapPolicy({TransformerLayer}),
    )


def dtensors(chunk):
    mesh = DeviceMesh.from_group(mpu.get_data_parallel_group(), next(chunk.parameters()).device.type)
    for layer in chunk.decoder.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(chunk, mesh=mesh)


def use(wrap):
    real = training.get_model

    def get_model(*args, **kwargs):
        chunks = [wrap(chunk) for chunk in real(*args, **{**kwargs, "wrap_with_ddp": False})]
        for chunk in chunks:  # what the training loop expects of Megatron's DDP
            chunk.zero_grad_buffer = lambda: None
            chunk.ddp_config = DistributedDataParallelConfig()
        return chunks

    training.get_model = get_model
    training.finalize_model_grads = lambda *args, **kwargs: None  # FSDP has reduced the gradients already
