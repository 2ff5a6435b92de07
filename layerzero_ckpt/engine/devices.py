"""NPU, CUDA and CPU behind one face, chosen by `tensor.device.type`.

Under torch_npu's transfer_to_npu, `is_cuda` is true for NPU tensors; the device type still tells the truth.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..layout.boxes import Box, flat_range
from ..storage.reader import as_bytes
from ..storage.sink import page_aligned

_CHUNK = 32 << 20
# Still in the processor's cache when it is read again for its checksum. A background save takes large pieces instead:
# each call waits for the GIL.
_PIECE = 512 << 10
_NPU_PLAIN_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW: memory in row-major order
_NPU_ND = 2


def api(kind: str) -> Any:
    return getattr(torch, kind)


def in_use() -> str:
    """The kind of accelerator that this process has started, or "cpu". Asking starts none."""
    for kind in ("npu", "cuda"):
        if (kind != "npu" or "torch_npu" in sys.modules) and hasattr(torch, kind):
            try:
                if api(kind).is_initialized():
                    return kind
            except NotImplementedError:
                continue
    return "cpu"


def current() -> list[torch.device]:
    """The accelerator that this process has chosen, if it has started any."""
    return [] if (kind := in_use()) == "cpu" else [torch.device(kind, api(kind).current_device())]


def working_on(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    """The accelerators that hold these tensors. For offloaded ones the current, which may be copying into them."""
    found = dict.fromkeys(tensor.device for tensor in tensors)
    return [device for device in found if device.type != "cpu"] or current()


def get_rng_states(devices: Iterable[torch.device]) -> list[torch.Tensor]:
    return [api(device.type).get_rng_state(device) for device in devices]


def set_rng_states(devices: Iterable[torch.device], states: Iterable[torch.Tensor]) -> None:
    for device, state in zip(devices, states):
        api(device.type).set_rng_state(state, device)


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for all streams: ZeRO wrappers and optimizers write on streams of their own."""
    for device in devices:
        api(device.type).synchronize(device)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether memory is in row-major order. An NPU may keep a tensor in a private, tiled format."""
    if tensor.device.type == "npu" and sys.modules["torch_npu"].get_npu_format(tensor) not in _NPU_PLAIN_FORMATS:
        return False
    return tensor.is_contiguous() and not tensor.is_conj()


def parts(tensor: torch.Tensor, elements: int) -> Iterator[torch.Tensor]:
    """Views of at most this many elements each, in row-major order."""
    tensor = tensor.detach().resolve_conj()
    if tensor.device.type == "npu" and tensor.is_contiguous() and not is_plain(tensor):
        tensor = sys.modules["torch_npu"].npu_format_cast(tensor, _NPU_ND)
    if tensor.numel() <= elements:
        yield tensor
        return
    for start in range(0, tensor.numel(), elements):
        if tensor.is_contiguous():
            yield tensor.view(-1)[start : start + elements]
        else:
            for box in flat_range(Box.whole(tensor.shape), start, min(start + elements, tensor.numel())):
                yield tensor[tuple(slice(low, low + size) for low, size in zip(*box))]


def host_buffer(size: int, *, pinned: bool) -> torch.Tensor:
    if pinned:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.frombuffer(page_aligned(size), dtype=torch.uint8)


class HostReader:
    """Gives any tensor's bytes in bounded pieces, each valid until the next is taken."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None

    def chunks(self, tensor: torch.Tensor) -> Iterator[memoryview]:
        for part in parts(tensor, _CHUNK // tensor.dtype.itemsize) if tensor.numel() else ():
            data = as_bytes(self._on_host(part))
            yield from (data[at : at + _PIECE] for at in range(0, len(data), _PIECE))

    def _on_host(self, part: torch.Tensor) -> torch.Tensor:
        if part.device.type == "cpu" and part.is_contiguous() and not part.is_neg():
            return part
        if self._buffer is None:
            self._buffer = host_buffer(_CHUNK, pinned=part.device.type != "cpu")
        return self._buffer[: part.nbytes].view(part.dtype).view(part.shape).copy_(part)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Always the same: the allocator keeps memory for each stream that has needed a temporary copy."""
    return api(device.type).Stream(device)


class SideStreams:
    """Copies to pinned memory that run beside the caller, after all earlier work of their devices."""

    def __init__(self) -> None:
        self._busy: list[torch.device] = []

    @contextmanager
    def issuing(self, devices: Iterable[torch.device]) -> Iterator[None]:
        with ExitStack() as stack:
            for device in devices:
                if device not in self._busy:  # a second time, this would wait for our own copies
                    synchronize([device])
                    self._busy.append(device)
                _side_stream(device).wait_stream(api(device.type).current_stream(device))
                stack.enter_context(api(device.type).stream(_side_stream(device)))
            yield

    def wait(self) -> None:
        while self._busy:
            _side_stream(self._busy.pop()).synchronize()
