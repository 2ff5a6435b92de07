"""From live models and optimizers to local tensors.

local_tensor     the result: what one rank holds of a model
model_walk       the walk over the modules that makes it
plain, megatron  where a module's tensor belongs in the whole model (megatron_regions: under tensor parallelism)
flat_param       LayerZeRO3's and FSDP1's further cut
dtensor          FSDP2's, and any other DTensor's
main_params      the fp32 masters that an optimizer keeps
optimizers       which local tensors each of an optimizer's parameters stands for
module_state     what a module's own state_dict() adds
composite_state  optimizer state that is no plain tensor
"""
