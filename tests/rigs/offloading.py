"""Lets Megatron's offloading optimizer divide its parameters where there is no device."""

import sys

import torch


def pretend_to_have_a_device(_=None):
    """Megatron offloads only what is on a device. It keeps a tensor there unless that says it is on the host."""

    def is_cuda(tensor):
        caller = sys._getframe(1)
        if caller.f_code.co_filename.endswith("hybrid_optimizer.py"):
            return not caller.f_locals.get("cpu_copy")
        return False

    torch.Tensor.is_cuda = property(is_cuda)
