"""The further stand-ins that MindSpeed-MM's models other than Wan need: kernels, and the device's name."""

import importlib.abc
import importlib.machinery
import itertools
import sys
import types
from unittest import mock

import cpu_stand_in
import torch
import torch.distributed as dist
import wrapt
from torch.nn.functional import scaled_dot_product_attention

_NAMING_THE_NPU = (
    "mindspeed_mm.models.diffusion.hunyuan_video_15_scheduler",
    "mindspeed_mm.models.predictor.dits.hunyuan_video_15_dit",
    "mindspeed_mm.models.predictor.dits.hunyuan_video_dit",
)
# Qwen3.5 imports these compiled kernels even where it is told to use its own torch versions.
_UNUSED_KERNELS = (
    "mindspeed_mm.fsdp.models.qwen3_5.causal_conv1d",
    "mindspeed_mm.fsdp.ops.gdn.causal_conv1d_ascendc",
    "mindspeed_mm.fsdp.ops.gdn.chunk_gated_delta_rule",
    "mindspeed_mm.fsdp.ops.gdn.flash_gated_delta_rule",
    "mindspeed_mm.fsdp.ops.gdn.triton_core.causal_conv1d",
)


def install(torch_npu):
    """Call after the other stand-ins are in place."""
    _collectives()
    sys.meta_path.insert(0, _NpuAsCpuFinder())
    for name in _NAMING_THE_NPU:
        wrapt.register_post_import_hook(_read_npu_as_cpu, name)
    wrapt.register_post_import_hook(lambda _: _offer_kernels(torch_npu), "mindspeed_mm")


def _collectives():
    real_all_gather = dist.all_gather

    def reduce_scatter(output, input_list, group=None):
        total = torch.cat(input_list).detach()
        dist.all_reduce(total, group=group)
        output.detach().copy_(total.split([len(each) for each in input_list])[dist.get_rank(group)])

    def all_gather(tensor_list, tensor, group=None, async_op=False):
        if all(each.shape == tensor.shape for each in tensor_list):
            return real_all_gather(tensor_list, tensor, group, async_op)
        tensor_list[dist.get_rank(group)].detach().copy_(tensor.detach())  # gloo gathers only equal sizes
        for rank, each in zip(dist.get_process_group_ranks(group), tensor_list):
            dist.broadcast(each, rank, group)
        return None

    dist.all_gather = all_gather
    dist.reduce_scatter = reduce_scatter


def _on_cpu(device):
    return cpu_stand_in.CPU


class _NpuAsCpuFinder(importlib.abc.MetaPathFinder):
    """One module has `torch.device("npu")` as a default argument. Registering that name would change all of torch."""

    def find_spec(self, name, path=None, target=None):
        if name != "mindspeed_mm.models.vision.vlm_attentionmask_for_llm":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader.exec_module = mock.patch("torch.device", _on_cpu)(spec.loader.exec_module)
        return spec


def _read_npu_as_cpu(module):
    changed = {
        "device": _on_cpu,
        "autocast": lambda device_type, dtype: torch.autocast("cpu", dtype),
        "zeros": lambda *shape, device=None, **options: torch.zeros(*shape, **options),
    }
    module.torch = types.SimpleNamespace(**{**vars(torch), **changed})


def _offer_kernels(torch_npu):
    for name in _UNUSED_KERNELS:
        sys.modules[name] = getattr(torch_npu, name)  # a placeholder, which fails if it is called
    torch.accelerator.current_device_index = lambda: 0
    attend = torch_npu.npu_fusion_attention

    def attention(q, k, v, *arguments, actual_seq_qlen=None, **options):
        """Adds the layouts BSND, with any mask, and TND, in which several sequences are packed."""
        heads = arguments[0] if arguments else options.pop("head_num")
        layout = arguments[1] if len(arguments) > 1 else options.pop("input_layout")
        if layout == "BSND":
            heads_first = (each.transpose(1, 2) for each in (q, k, v))
            result = scaled_dot_product_attention(*heads_first, ~options["atten_mask"], scale=options["scale"])
            return result.transpose(1, 2).contiguous(), None, None
        if layout != "TND":
            return attend(q, k, v, heads, layout, **options)
        results = []
        for start, stop in itertools.pairwise([0, *(int(end) for end in actual_seq_qlen if end)]):
            sequence = [each[start:stop].transpose(0, 1)[None] for each in (q, k, v)]
            results.append(attend(*sequence, heads, "BNSD", **options)[0][0].transpose(0, 1))
        return torch.cat(results), None, None

    torch_npu.npu_fusion_attention = attention
    torch_npu.npu_moe_token_permute = _sort_by_expert
    torch_npu.npu_moe_token_unpermute = _mix_experts
    torch_npu.npu_grouped_matmul = _grouped_matmul


def _sort_by_expert(tokens, experts, num_out_tokens=None):
    """A copy of each token for each of its experts, in the experts' order, and where each copy went."""
    order = experts.flatten().argsort(stable=True)
    return tokens[order // (experts.numel() // len(tokens))], order.argsort()


def _mix_experts(rows, places, probs=None, restore_shape=None):
    if probs is None:
        return rows[places]
    by_token = rows[places].unflatten(0, probs.shape)
    return (by_token * probs[..., None]).sum(1).to(rows.dtype)


def _grouped_matmul(lefts, rights, *, group_list, group_type, **unused):
    """`group_list` has each expert's number of tokens. Type 2 sums over those, as for a weight's gradient."""
    (left,), (right,) = lefts, rights
    counts = group_list.tolist()
    if group_type == 2:
        return [torch.stack([one @ other for one, other in zip(left.split(counts, 1), right.split(counts))])]
    return [torch.cat([rows @ matrix for rows, matrix in zip(left.split(counts), right)])]
