"""What must hold of a tensor's memory before its address is read or written."""

from __future__ import annotations

import ctypes
import os

import numpy as np
import torch

from layerzero_ckpt.sharding.boxes import span


def has_memory(tensor: torch.Tensor) -> bool:
    """Return whether there is memory behind every element of the tensor.

    There is none after `untyped_storage().resize_(0)`, with which offloading optimizers free a tensor but not its
    shape.
    """
    size = tensor.nbytes
    if not size:
        return True
    if not tensor.is_contiguous():
        size = span(tuple(tensor.shape), tensor.stride()) * tensor.element_size()
    offset = int(tensor.storage_offset())
    if offset:
        size += offset * tensor.element_size()
    # A subclass that only wraps other tensors has a storage with a size, and no address.
    return size <= tensor.untyped_storage().nbytes() and tensor.data_ptr() != 0


def why_unwritable(tensor: torch.Tensor) -> str | None:
    """Return why a load could not fill this tensor, or None if it can."""
    if not tensor.numel():
        return None
    if not has_memory(tensor):
        return "its storage has been freed"
    if not tensor.is_contiguous() and _is_expanded(tensor):
        return "it is an expanded view, whose elements share memory"
    if tensor.is_cpu and not tensor.untyped_storage().resizable() and _is_read_only(tensor.data_ptr()):
        return "its memory is mapped read-only"
    return None


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride()))


def _is_read_only(address: int) -> bool:
    """Return whether an address is mapped read-only. The kernel tries the write, since our own would crash."""
    byte = (ctypes.c_char * 1).from_address(address)
    read_end, write_end = os.pipe()
    try:
        os.write(write_end, byte)
        os.readv(read_end, [byte])
    except OSError:
        return True
    finally:
        os.close(read_end)
        os.close(write_end)
    return False


def memory_order(tensor: torch.Tensor) -> list[int] | None:
    """Return a tensor's dimensions from outermost to innermost in memory, or None if it is row-major or has gaps."""
    if tensor.is_contiguous():
        return None
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return order if tensor.permute(order).is_contiguous() else None


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor, without a copy. Any other tensor is a ValueError."""
    if not tensor.is_contiguous() or not tensor.is_cpu or not has_memory(tensor):
        raise ValueError("the tensor is not one stretch of the host's memory")
    if not tensor.numel():
        return memoryview(b"")
    return np.asarray(_TensorMemory(tensor)).data


class _TensorMemory:
    """Keeps a tensor alive for NumPy's view of it. Tensor.numpy() would fix the size of its storage for good."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        read_only = False
        data = (tensor.data_ptr(), read_only)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (tensor.nbytes,), "data": data}
