"""Hooks that break the product in a rank, to show that the tests' shared checks can fail."""

import functools

import torch


def _after_each_read(part, change, _):
    from layerzero_ckpt.engine.load import loader

    fill = loader.fill_on_all_ranks

    def fill_and_change(coordinator, make_requests):
        requests = make_requests()
        size = fill(coordinator, lambda: requests)
        with torch.no_grad():
            for request in requests:
                if request.label.endswith(f"({part})"):
                    request.target.copy_(change(request.target))
        return size

    loader.fill_on_all_ranks = fill_and_change


def _reversed(tensor):
    return tensor.flatten().flip(0).view(tensor.shape)


# Every value still occurs, under its name.
load_moments_reversed = functools.partial(_after_each_read, "exp_avg", _reversed)
# The model then outputs zeros, whose loss is close to that of any tiny model after a few steps.
load_weights_as_zeros = functools.partial(_after_each_read, "model", torch.zeros_like)


def save_tensors_reversed(_):
    from layerzero_ckpt.tensors.devices import HostReader

    make = HostReader.__init__
    HostReader.__init__ = lambda reader, tensors: make(reader, {n: _reversed(t.detach()) for n, t in tensors.items()})
