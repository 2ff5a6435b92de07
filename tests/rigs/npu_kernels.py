"""The NPU kernels that the stand-in offers, in plain torch. Any other kernel raises an error."""

import ctypes
import functools
import sys
import types

import cpu_stand_in
import torch
import wrapt
from torch.nn import functional


def install(torch_npu):
    torch_npu.npu_rms_norm = _rms_norm
    torch_npu.npu_swiglu = _swiglu
    torch_npu.npu_apply_adam_w = _adamw
    torch_npu.empty_with_swapped_memory = _mapped_memory
    torch_npu.npu_rotary_mul = lambda x, cos, sin, rotary_mode="half": _rotary(x, cos, sin, rotary_mode)
    torch_npu.npu_fusion_attention = cpu_stand_in.drawing_on_device(_attention)
    torch_npu.npu_sparse_flash_attention = _sparse_attention
    # These would be compiled against CANN.
    _add_module("mindspeed.ops.npu_rotary_position_embedding", npu_rotary_position_embedding=_rotary)
    _add_module("mindspeed.ops.npu_apply_fused_ema_adamw", npu_apply_fused_ema_adamw=_ema_adamw)
    builder = types.SimpleNamespace(load=lambda: types.SimpleNamespace(npu_gmm=_grouped_matmul_of_lists))
    function = types.SimpleNamespace(builder=builder)
    _add_module("mindspeed.ops.gmm", npu_gmm=_grouped_matmul, GMMFunction=function, npu_gmm_v2=None)
    _add_module("mindspeed.ops.npu_apply_fused_adamw_v2", npu_apply_fused_adamw_v2=_adamw_v2)
    wrapt.register_post_import_hook(_offer_reuse_data_ptr, "mindspeed.op_builder")
    _accept_npu_dtypes()


def _add_module(name, **contents):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(contents)


def _accept_npu_dtypes():
    """The NPU's kernels take dtypes that the CPU's refuse."""
    fused_adamw, histc, linear = torch._fused_adamw_, torch.histc, functional.linear

    def with_integer_steps(weights, grads, means, squares, peaks, steps, **options):
        return fused_adamw(weights, grads, means, squares, peaks, [step.float() for step in steps], **options)

    torch._fused_adamw_ = with_integer_steps
    torch.histc = lambda x, *args, **kwargs: histc(x.float(), *args, **kwargs).to(x.dtype)
    layer_norm, scatter, matmul = functional.layer_norm, torch.Tensor.scatter_, torch.matmul
    gather = torch.gather
    torch.gather = lambda input, dim, index, **options: gather(input, dim, index.long(), **options)
    torch.matmul = lambda left, right, **options: matmul(left, right.to(left.dtype), **options)
    # The sparse attention's indexer marks "no token" with -1, and then masks the last column again.
    torch.Tensor.scatter_ = lambda x, dim, index, *args, **kwargs: scatter(
        x, dim, index.long() % x.shape[dim], *args, **kwargs
    )

    def in_the_inputs_dtype(input, shape, weight=None, bias=None, eps=1e-5):
        return layer_norm(
            input, shape, *(None if each is None else each.to(input.dtype) for each in (weight, bias)), eps
        )

    functional.layer_norm = in_the_inputs_dtype
    # Wan's time embedding gives fp32 to a bf16 layer.
    functional.linear = lambda input, weight, bias=None: linear(input.to(weight.dtype), weight, bias)


def _rms_norm(x, gamma, epsilon=1e-6):
    scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + epsilon)
    return ((x.float() * scale).to(x.dtype) * gamma).to(x.dtype), scale


def _swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return functional.silu(gate) * up


def _rotary(x, cos, sin, mode=0):
    if mode in (0, "half"):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def _attention(q, k, v, heads, layout, *, atten_mask=None, scale=None, keep_prob=1.0, pre_tockens=1 << 30, **unused):
    """A mask is taken to be causal, with a window of `pre_tockens`. One for just this length may hide more."""
    if layout not in ("BNSD", "SBH"):
        raise NotImplementedError(f"no stand-in for attention in the layout {layout}")
    if layout == "SBH":
        groups = k.shape[-1] * heads // q.shape[-1]
        q = q.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3)
        k = k.unflatten(-1, (groups, -1)).permute(1, 2, 0, 3)
        v = v.unflatten(-1, (groups, -1)).permute(1, 2, 0, 3)
    attend = functools.partial(functional.scaled_dot_product_attention, scale=scale, dropout_p=1 - keep_prob)
    visible = None
    if atten_mask is not None:
        positions = torch.arange(q.shape[2])
        distance = positions[:, None] - positions
        visible = (distance >= 0) & (distance <= pre_tockens)
        if atten_mask.shape[-2:] == visible.shape:
            visible = visible & ~atten_mask.bool()
    result = attend(q.float(), k.float(), v.float(), attn_mask=visible, enable_gqa=True).to(q.dtype)
    if layout == "SBH":
        result = result.permute(2, 0, 1, 3).flatten(2)
    return result, None, None


def _sparse_attention(q, k, v, *, sparse_indices, query_rope, key_rope, scale_value, **unused):
    """Each query attends to the tokens that it lists, in the layout BSND. An index of -1 lists none."""
    visible = (sparse_indices.unsqueeze(-1) == torch.arange(k.shape[1])).any(-2)
    q, k = torch.cat([q, query_rope], -1), torch.cat([k, key_rope], -1)
    q, k, v, visible = (each.transpose(1, 2) for each in (q, k, v, visible))
    result = functional.scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale_value, enable_gqa=True)
    return result.transpose(1, 2).contiguous(), None, None


def _grouped_matmul(x, weight, *, group_list, **unused):
    groups = x.tensor_split(group_list[:-1].tolist())
    return torch.cat([rows @ matrix for rows, matrix in zip(groups, weight)])


def _grouped_matmul_of_lists(xs, weights, biases, group_list, group_type, list_type):
    """With `group_type` 2 the groups cut the dimension that is summed over, as for the weights' gradient."""
    (x,), (weight,) = xs, weights
    ends = torch.as_tensor(group_list)
    if group_type == 0:
        return [_grouped_matmul(x, weight, group_list=ends)]
    cuts = ends[:-1].tolist()
    return [torch.stack([left @ right for left, right in zip(x.tensor_split(cuts, 1), weight.tensor_split(cuts))])]


def _adamw(power1, power2, lr, decay, beta1, beta2, eps, grad, peak, amsgrad, maximize, *, out):
    weight, mean, square = out
    mean.copy_(mean.float() * beta1 + grad * (1 - beta1))
    square.copy_(square.float() * beta2 + grad * grad * (1 - beta2))
    scale = (square.float() / (1 - power2 * beta2)).sqrt() + eps
    weight.mul_(1 - lr * decay).sub_(lr * mean.float() / (1 - power1 * beta1) / scale)
    return out


def _adamw_v2(weight, grad, mean, square, peak, step, lr, beta1, beta2, weight_decay, eps, amsgrad, maximize):
    options = {"lr": lr, "beta1": beta1, "beta2": beta2, "weight_decay": weight_decay, "eps": eps, "maximize": maximize}
    peaks = [peak] if amsgrad else []
    torch._fused_adamw_([weight], [grad], [mean], [square], peaks, [step], amsgrad=amsgrad, **options)


MAPPED = {}  # by address, the storages that stand for host memory which is mapped to the device


def _mapped_memory(size, device):
    tensor = torch.full(size, torch.nan)
    MAPPED[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
    return tensor


def _offer_reuse_data_ptr(builders):
    builders.AlgorithmOpBuilder.load = lambda self: types.SimpleNamespace(reuse_data_ptr=_reuse_data_ptr)


_LENDERS = []


def _reuse_data_ptr(target, source, offset):
    """Points the target's storage into the source's, so that its existing views follow. Python has no call for it."""
    assert (offset + target.numel()) * target.element_size() <= source.nbytes
    storage = target.untyped_storage()
    address = ctypes.c_size_t.from_address(storage._cdata + 16)  # in StorageImpl, after the vtable and the counts
    assert address.value == storage.data_ptr()
    address.value = source.untyped_storage().data_ptr() + offset * target.element_size()
    _LENDERS.append(source.untyped_storage())


def _ema_adamw(grad, weight, mean, square, ema, step, lr, ema_decay, beta1, beta2, eps, mode, correct, weight_decay):
    mean.lerp_(grad, 1 - beta1)
    square.lerp_(grad * grad, 1 - beta2)
    update = (mean / (1 - beta1 ** int(step))) / ((square / (1 - beta2 ** int(step))).sqrt() + eps)
    weight.sub_(update + weight_decay * weight, alpha=lr)
    ema.lerp_(weight, 1 - ema_decay)
    return weight, mean, square, ema
