"""NPU, CUDA and CPU behind one interface, chosen by `tensor.device.type`.

Under torch_npu's transfer_to_npu, `is_cuda` is true for NPU tensors; the device type still tells the truth.
"""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch

from layerzero_ckpt import threads
from layerzero_ckpt.io.sink import page_aligned
from layerzero_ckpt.sharding.boxes import Box, flat_range
from layerzero_ckpt.tensors.memory import as_bytes
from optim_state import torch_private
from optim_state.mode import DerivedTensor, SavedTensor

_BUFFER_BYTES = 32 << 20
# Still in the processor's cache when it is read again for its checksum. A background save takes large slices instead:
# each call waits for the GIL.
_YIELD_BYTES = 512 << 10
SMALL_BYTES = 256 << 10  # below this size, a copy between host and device costs more to start than to make
_BATCH_BYTES = 8 << 20
_BATCHES_KEPT = 4
_NPU_PLAIN_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW: memory in row-major order
_NPU_ND = 2


def api(kind: str) -> Any:
    """Return torch's module for a kind of accelerator, such as `torch.npu`."""
    return getattr(torch, kind)


def in_use() -> str:
    """Return the kind of accelerator that this process has started, or "cpu"."""
    return threads.device_in_use()


def current() -> list[torch.device]:
    """Return the accelerator that this process has chosen, if it has started any."""
    kind = in_use()
    if kind == "cpu":
        return []
    return [torch.device(kind, api(kind).current_device())]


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


def is_tiled(tensor: torch.Tensor) -> bool:
    """Return whether an NPU keeps a tensor in a private format. The host cannot reach a part of such a tensor."""
    if "torch_npu" not in sys.modules or tensor.device.type != "npu":
        return False
    return sys.modules["torch_npu"].get_npu_format(tensor) not in _NPU_PLAIN_FORMATS


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's memory is in row-major order."""
    if is_tiled(tensor):
        return False
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def is_small(tensor: SavedTensor) -> bool:
    """Return whether a tensor is on an accelerator, and should travel to the host in a batch with others."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_cpu:
        return False
    return 0 < tensor.nbytes <= SMALL_BYTES and is_plain(tensor)


def small_batches(tensors: Mapping[int, SavedTensor]) -> list[list[int]]:
    """Group the numbers of the small tensors, in their order. A batch has one device and one dtype."""
    batches: list[list[int]] = []
    last: dict[Hashable, tuple[list[int], int]] = {}  # by device and dtype: the open batch, and its bytes
    for number, tensor in tensors.items():
        if not is_small(tensor):
            continue
        kind = (tensor.device, tensor.dtype)
        batch, size = last.get(kind, ([], 0))
        if not batch or size + tensor.nbytes > _BATCH_BYTES:
            batch = []
            size = 0
            batches.append(batch)
        batch.append(number)
        last[kind] = (batch, size + tensor.nbytes)
    return batches


def joined(tensors: Iterable[SavedTensor]) -> torch.Tensor:
    """Return the elements of a batch of small tensors as one flat tensor on their device."""
    with torch.no_grad():
        return torch_private.flatten_tensors(cast(list[torch.Tensor], list(tensors))).detach()


def slices_of(tensor: SavedTensor, elements: int) -> Iterator[torch.Tensor]:
    """Yield a tensor's views of at most `elements` elements, in row-major order. A derived tensor computes each."""
    if isinstance(tensor, DerivedTensor):
        for start in range(0, tensor.numel(), elements):
            yield tensor.flat_slice(slice(start, start + elements))
        return
    tensor = tensor.detach().resolve_conj()
    if tensor.is_contiguous() and is_tiled(tensor):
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
            yield tensor[box.slices()]


def host_buffer(size: int, *, pinned: bool) -> torch.Tensor:
    """Return a new byte tensor on the host. An accelerator can copy into a pinned one without the processor."""
    if pinned:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.frombuffer(page_aligned(size), dtype=torch.uint8)


class HostReader:
    """A reader of live tensors on any device, in bounded memory. Their own order is the fastest.

    Args:
        tensors: The tensors, by their numbers.
    """

    def __init__(self, tensors: Mapping[int, SavedTensor]) -> None:
        self._tensors = tensors
        self._buffer: torch.Tensor | None = None
        self._batch_of: dict[int, list[int]] = {}
        for batch in small_batches(tensors):
            self._batch_of.update(dict.fromkeys(batch, batch))
        self._fetched: deque[dict[int, memoryview]] = deque(maxlen=_BATCHES_KEPT)

    def chunks(self, number: int) -> Iterator[memoryview]:
        """Yield a tensor's bytes in row-major order. Each view is valid until the next is taken."""
        if number in self._batch_of:
            yield self._from_batch(number)
            return
        tensor = self._tensors[number]
        if not tensor.numel():
            return
        if isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.nbytes <= _YIELD_BYTES and is_plain(tensor):
            yield as_bytes(tensor)  # the same as below, for a model of very many tensors
            return
        for values in slices_of(tensor, _BUFFER_BYTES // tensor.dtype.itemsize):
            data = as_bytes(self._on_host(values))
            for start in range(0, len(data), _YIELD_BYTES):
                yield data[start : start + _YIELD_BYTES]

    def _from_batch(self, number: int) -> memoryview:
        for fetched in self._fetched:
            if number in fetched:
                return fetched[number]
        batch = {member: self._tensors[member] for member in self._batch_of[number]}
        data = memoryview(bytearray(as_bytes(self._on_host(joined(batch.values())))))
        fetched = {}
        start = 0
        for member, tensor in batch.items():
            fetched[member] = data[start : start + tensor.nbytes]
            start += tensor.nbytes
        self._fetched.append(fetched)
        return fetched[number]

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
