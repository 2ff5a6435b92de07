"""NPU, CUDA and CPU behind one interface, chosen by `tensor.device.type`.

Under torch_npu's transfer_to_npu, `is_cuda` is true for NPU tensors; the device type still tells the truth.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from layerzero_ckpt.io.sink import page_aligned
from layerzero_ckpt.sharding.boxes import Box, flat_range
from layerzero_ckpt.tensors.reader import as_bytes
from optim_state.mode import DerivedTensor, SavedTensor

_BUFFER_BYTES = 32 << 20
# Still in the processor's cache when it is read again for its checksum. A background save takes large slices instead:
# each call waits for the GIL.
_YIELD_BYTES = 512 << 10
_NPU_PLAIN_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW: memory in row-major order
_NPU_ND = 2


def api(kind: str) -> Any:
    """Return torch's module for a kind of accelerator, such as `torch.npu`."""
    return getattr(torch, kind)


def in_use() -> str:
    """Return the kind of accelerator that this process has started, or "cpu". Asking starts none."""
    kinds = ("npu", "cuda") if "torch_npu" in sys.modules else ("cuda",)
    for kind in kinds:
        with suppress(NotImplementedError):
            if hasattr(torch, kind) and api(kind).is_initialized():
                return kind
    return "cpu"


def current() -> list[torch.device]:
    """Return the accelerator that this process has chosen, if it has started any."""
    kind = in_use()
    if kind == "cpu":
        return []
    return [torch.device(kind, api(kind).current_device())]


def choose(devices: Iterable[torch.device]) -> None:
    """Make these accelerators the current ones of this thread."""
    for device in devices:
        api(device.type).set_device(device)


def working_on(tensors: Iterable[SavedTensor]) -> list[torch.device]:
    """Return the accelerators that hold these tensors.

    If all are on the host, return the current one, which may be copying.
    """
    distinct = dict.fromkeys(tensor.device for tensor in tensors)
    accelerators = [device for device in distinct if device.type != "cpu"]
    return accelerators or current()


def get_rng_states(devices: Iterable[torch.device]) -> list[torch.Tensor]:
    """Return the state of each accelerator's default generator."""
    return [api(device.type).get_rng_state(device) for device in devices]


def set_rng_states(devices: Iterable[torch.device], states: Iterable[torch.Tensor]) -> None:
    """Set the state of each accelerator's default generator."""
    for device, state in zip(devices, states):
        api(device.type).set_rng_state(state, device)


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for all streams: ZeRO wrappers and optimizers write on streams of their own."""
    for device in devices:
        api(device.type).synchronize(device)


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's memory is in row-major order. An NPU may keep it in a private, tiled format."""
    if tensor.device.type == "npu" and sys.modules["torch_npu"].get_npu_format(tensor) not in _NPU_PLAIN_FORMATS:
        return False
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def slices_of(tensor: SavedTensor, elements: int) -> Iterator[torch.Tensor]:
    """Yield a tensor's views of at most `elements` elements, in row-major order. A derived tensor computes each."""
    if isinstance(tensor, DerivedTensor):
        for start in range(0, tensor.numel(), elements):
            yield tensor.flat_slice(slice(start, start + elements))
        return
    tensor = tensor.detach().resolve_conj()
    if tensor.device.type == "npu" and tensor.is_contiguous() and not is_plain(tensor):
        tensor = sys.modules["torch_npu"].npu_format_cast(tensor, _NPU_ND)
    if tensor.numel() <= elements:
        yield tensor
        return
    for start in range(0, tensor.numel(), elements):
        stop = min(start + elements, tensor.numel())
        if tensor.is_contiguous():
            yield tensor.view(-1)[start:stop]
            continue
        for box in flat_range(Box.whole(tensor.shape), start, stop):
            slices = tuple(slice(low, low + size) for low, size in zip(box.offset, box.shape))
            yield tensor[slices]


def host_buffer(size: int, *, pinned: bool) -> torch.Tensor:
    """Return a new byte tensor on the host. An accelerator can copy into a pinned one without the processor."""
    if pinned:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.frombuffer(page_aligned(size), dtype=torch.uint8)


class HostReader:
    """A reader of live tensors on any device, through one bounded buffer."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None

    def chunks(self, tensor: SavedTensor) -> Iterator[memoryview]:
        """Yield the tensor's bytes in row-major order. Each view is valid until the next is taken."""
        if not tensor.numel():
            return
        for values in slices_of(tensor, _BUFFER_BYTES // tensor.dtype.itemsize):
            data = as_bytes(self._on_host(values))
            for start in range(0, len(data), _YIELD_BYTES):
                yield data[start : start + _YIELD_BYTES]

    def _on_host(self, values: torch.Tensor) -> torch.Tensor:
        if values.device.type == "cpu" and values.is_contiguous() and not values.is_neg():
            return values
        if self._buffer is None:
            self._buffer = host_buffer(_BUFFER_BYTES, pinned=values.device.type != "cpu")
        copy = self._buffer[: values.nbytes].view(values.dtype).view(values.shape)
        copy.copy_(values)  # --virtual-optimizer replaces copy_ by one that returns nothing
        return copy


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Return a device's one side stream. The allocator keeps memory for each stream that has needed a temporary."""
    return api(device.type).Stream(device)


class SideStreams:
    """Copies to pinned memory that run beside the caller, after all earlier work of their devices."""

    def __init__(self) -> None:
        self._busy: list[torch.device] = []

    @contextmanager
    def issuing(self, devices: Iterable[torch.device]) -> Iterator[None]:
        """Send the copies that are started inside to these devices' side streams."""
        with ExitStack() as stack:
            for device in devices:
                if device not in self._busy:  # a second time, this would wait for our own copies
                    synchronize([device])
                    self._busy.append(device)
                _side_stream(device).wait_stream(api(device.type).current_stream(device))
                stack.enter_context(api(device.type).stream(_side_stream(device)))
            yield

    def wait(self) -> None:
        """Wait for all copies that were started."""
        while self._busy:
            _side_stream(self._busy.pop()).synchronize()
