"""From a job's live objects to what the engine takes: named shards, and small values.

local_tensor     the result: what one rank holds of a model
model_walk       the walk over the modules that makes it
flat_param       how LayerZeRO3 and FSDP1 cut a parameter
main_params      the fp32 masters that an optimizer keeps
optimizers       which local tensors each of an optimizer's parameters stands for
module_state     what a module's own state_dict() adds
rng, user_state  the small values: RNG states, and the objects in `state=`
"""
