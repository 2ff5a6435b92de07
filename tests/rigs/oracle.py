"""Whole weights and optimizer states of a live Megatron job, worked out without any of the product's code.

Every wrapper here gives the ranks of a group consecutive stretches of a flattened parameter, so joining what the ranks
hold, in order, gives the local tensor with no shard map. Megatron's sharded_state_dict() says where that belongs.
"""

import dataclasses
import re
from collections import defaultdict

import numpy
import torch
import torch.distributed as dist

_PARTS = {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq", "ema_params": "ema"}
_WRAPPERS = re.compile(r"^(module\.)+|_(fsdp|zero3|checkpoint)_wrapped_module\.")
_HEAD, _EMBEDDING = "output_layer.weight", "embedding.word_embeddings.weight"


class Places:
    """Local name -> (global name, local shape, global shape, boxes) of one model chunk, taken before it is wrapped."""

    def __init__(self, chunk):
        if not hasattr(chunk, "sharded_state_dict"):  # every rank has all of it
            self.found = {n: (n, tuple(p.shape), tuple(p.shape), [...]) for n, p in chunk.named_parameters()}
            return
        entries = chunk.sharded_state_dict(metadata={"dp_cp_group": _data_parallel_group()})
        modules = dict(chunk.named_modules())
        self.found = {}
        for name, param in chunk.named_parameters():
            entry = entries[name]
            parts = dataclasses.replace(entry, data=param.detach()).build() if hasattr(entry, "build") else [entry]
            skip = parts[0].prepend_axis_num
            boxes = [tuple(slice(a, a + n) for a, n in zip(p.global_offset[skip:], p.local_shape)) for p in parts]
            self.found[name] = (_global_name(name, modules), tuple(param.shape), parts[0].global_shape[skip:], boxes)


def _data_parallel_group():
    from megatron.core import mpu

    return mpu.get_data_parallel_group(with_context_parallel=True)


def _global_name(name, modules):
    words = name.split(".")
    renamed = list(words)
    for at, word in enumerate(words):
        if word.isdigit() and words[at - 1] == "layers":
            renamed[at] = str(modules[".".join(words[: at + 1])].layer_number - 1)
        elif word.isdigit() and words[at - 1] == "local_experts":
            renamed[at] = str(modules[".".join(words[: at - 2])].local_expert_indices[int(word)])
    return ".".join(renamed)


def optimizers(optimizer):
    chain = getattr(optimizer, "chained_optimizers", [optimizer] if optimizer else [])
    return [each for each in chain if each.optimizer is not None]


def snapshot(places, model, optimizer):
    """This rank's (part, place, group of ranks, flat values). The part `compute` is what the forward pass uses."""
    masters, groups, states = {}, {}, {}
    for each in optimizers(optimizer):
        states.update(each.optimizer.state)
        for low, high in zip(getattr(each, "float16_groups", []), getattr(each, "fp32_from_float16_groups", [])):
            masters.update(zip(low, high))
        for param, (group, index) in getattr(each, "model_param_group_index_map", {}).items():
            masters[param] = each.optimizer.param_groups[group]["params"][index]
        for buffer in getattr(each, "buffers", []):
            groups.update(dict.fromkeys(buffer.params, each.data_parallel_group))
    pieces = []
    for chunk, chunk_places in zip(model, places[-len(model) :]):
        wrapped = _wrapper_groups(chunk)
        for name, param in chunk.named_parameters():
            place = chunk_places.found[_WRAPPERS.sub("", name)]
            group = wrapped.get(param) or groups.get(param)
            ranks = tuple(dist.get_process_group_ranks(group)) if group else (dist.get_rank(),)
            if param not in wrapped and not _gathers_late(chunk):
                pieces.append(("compute", place, (dist.get_rank(),), _flat(param)))
            if param in masters or param not in groups:
                master = masters.get(param, param)
                state = {_PARTS[key]: value for key, value in states.get(master, {}).items() if key in _PARTS}
                pieces += [(part, place, ranks, _flat(value)) for part, value in {"model": master, **state}.items()]
    return pieces


def _gathers_late(chunk):
    return getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False)


def _wrapper_groups(chunk):
    found = {p: p.device_mesh.get_group() for p in chunk.parameters() if hasattr(p, "device_mesh")}
    for unit in chunk.modules():
        if handle := vars(unit).get("_handle"):
            group = getattr(handle, "zero1_process_group", None) or handle.process_group
            found.update(dict.fromkeys(handle.flat_param._params, group))
    return found


def _flat(tensor):
    tensor = tensor.detach()
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).float().cpu().numpy().flatten()


def merge(snapshots):
    """Part -> global name -> whole tensor. Replicas must agree, and no element may be missing."""
    regions, places = defaultdict(list), {}
    for pieces in snapshots:
        for part, place, ranks, values in pieces:
            if values.size:
                regions[part, place[0], ranks].append(values)
                places[part, place[0], ranks] = place
    merged = defaultdict(dict)
    for key, values in regions.items():
        name, local_shape, shape, boxes = places[key]
        whole = merged[key[0]].setdefault(name, torch.full(shape, torch.nan))
        local = torch.from_numpy(numpy.concatenate(values)).view(local_shape)
        for box, data in zip(boxes, local.chunk(len(boxes))):
            assert (whole[box].isnan() | (whole[box] == data)).all(), f"replicas of {name} ({key[0]}) differ"
            whole[box] = data
    for part, tensors in merged.items():
        assert not [name for name, tensor in tensors.items() if tensor.isnan().any()], f"gaps or NaN in {part}"
        if _HEAD in tensors and _EMBEDDING in tensors and _same_and_not_zero(tensors[_HEAD], tensors[_EMBEDDING]):
            del tensors[_HEAD]  # the last stage's copy of a tied embedding
    return dict(merged)


def _same_and_not_zero(first, second):
    return torch.equal(first, second) and bool(first.any())
