"""The pickle of a torch.save archive, made from tensors that need not be in memory."""

from __future__ import annotations

import functools
import io
import math
import pickle
import secrets
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from layerzero_ckpt.errors import Unsupported
from layerzero_ckpt.serialization import limits
from layerzero_ckpt.serialization.builders import STORAGES
from layerzero_ckpt.sharding.boxes import dense_strides
from layerzero_ckpt.tensors import reader
from layerzero_ckpt.tensors.lazy import LazyTensor
from layerzero_ckpt.tensors.memory import as_bytes
from optim_state import torch_private

_STORAGE_CLASSES = {dtype: getattr(torch, name) for name, dtype in STORAGES.items()}
_NO_HOOKS: OrderedDict[int, Any] = OrderedDict()
_PROTOCOL = 2  # the one that torch.load(weights_only=True) reads
_BODY = slice(2, -1)  # a pickle without its PROTO and STOP
# No document has these bytes. It is a number because a string would be memoized.
_PLACEHOLDER_ID = (1 << 128) + secrets.randbits(128)
_PLACEHOLDER_BYTES = pickle.dumps(_PLACEHOLDER_ID, _PROTOCOL)[_BODY] + pickle.BINPERSID
# A file must pass the reader's limits, and holds an index and a few other records beside the pickle and the tensors.
_MAX_PICKLE_BYTES = limits.METADATA_BYTES // 2
_MAX_TENSORS = limits.RECORDS - 10
# Below these, the document and its values together are far from the reader's limits on objects.
_LARGE_VALUES_BYTES = limits.RECORDS // 2
_MANY_TENSORS = limits.RECORDS // 20


class TensorStream:
    """A tensor to write, as a leaf of a document. One that appears twice is stored once.

    Attributes:
        chunks: Returns the tensor's bytes in row-major order, in chunks. Each may be overwritten by the next.
        preamble: What the file is to have right before those bytes.
    """

    __slots__ = ("chunks", "dtype", "preamble", "shape")

    def __init__(self, dtype: torch.dtype, shape: Sequence[int], chunks: Callable[[], Iterable[memoryview]]) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)
        self.chunks = chunks
        self.preamble = b""

    @classmethod
    def of_stored(
        cls, label: str, stored: LazyTensor, on_progress: Callable[[int], None] | None = None
    ) -> TensorStream:
        """Return the stream of a tensor in another file, which is read and verified in bounded memory as it is written.

        Args:
            label: The tensor's name in error messages.
            stored: The tensor.
            on_progress: Called with the size of each chunk, once it is written.
        """
        return cls.of_slabs(stored, lambda: reader.slabs(label, stored), on_progress)

    @classmethod
    def of_slabs(
        cls, stored: LazyTensor, slabs: Callable[[], Iterable[torch.Tensor]], on_progress: Callable[[int], None] | None
    ) -> TensorStream:
        """Return a stream as `of_stored` does, for a tensor whose elements come from this function."""

        def chunks() -> Iterator[memoryview]:
            for slab in slabs():
                yield as_bytes(slab)
                if on_progress:
                    on_progress(slab.nbytes)

        return cls(stored.dtype, stored.shape, chunks)

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor) -> TensorStream:
        """Return the stream of a contiguous CPU tensor, which must not change until it is written."""
        return cls(tensor.dtype, tensor.shape, lambda: [as_bytes(tensor)])

    @property
    def nbytes(self) -> int:
        """Return the size of the tensor."""
        return math.prod(self.shape) * self.dtype.itemsize


Trial = Callable[[bytes, Sequence[TensorStream]], None]  # reads a pickle, given the tensors by record number


@dataclass(frozen=True, slots=True)
class Placeholder:
    """Stands in a document for a value that differs from one write to the next. See `Pickled.fill`."""

    key: Hashable


class Filled(NamedTuple):
    """The pickles of one file.

    Attributes:
        data: That of the document.
        streams: The tensors in the placeholders' values. Their records follow those of the document's own.
        abridged: That of the abridged document, if there is one.
    """

    data: bytes
    streams: list[TensorStream]
    abridged: bytes | None


class Pickled:
    """A document that is pickled once for any number of files, since pickling many tensors is slow.

    Args:
        document: What is pickled.
        abridged: The document without some of its entries, for a second pickle. It has all the placeholders.

    Attributes:
        streams: The document's tensors, by record number.
    """

    def __init__(self, document: object, abridged: object = None) -> None:
        pickler = _DocumentPickler()
        self._pieces = pickler.dumps(document).split(_PLACEHOLDER_BYTES)
        self._placeholders = pickler.placeholders
        self.streams = pickler.streams
        self._memo_size = pickler.next_memo_number()
        self._abridged_pieces = None
        if abridged is not None:
            second = _DocumentPickler(numbered=self.streams)
            self._abridged_pieces = second.dumps(abridged).split(_PLACEHOLDER_BYTES)
            self._memo_size = max(self._memo_size, second.next_memo_number())
            assert second.placeholders == self._placeholders and not second.streams

    def fill(self, values: Mapping[Any, object], trial: Trial | None = None) -> Filled:
        """Complete the pickle for one file.

        Args:
            values: The value for each `Placeholder`'s key.
            trial: Is given a pickle of the values, or of the whole document if that may be near a limit.

        Raises:
            Unsupported: The file would be over the reader's limits.
        """
        pickler = _ValuePickler(len(self.streams), self._memo_size)
        pickled_values = [pickler.dumps(values[placeholder.key])[_BODY] for placeholder in self._placeholders]
        data = _interleaved(self._pieces, pickled_values)
        tensors = len(self.streams) + len(pickler.streams)
        if len(data) > _MAX_PICKLE_BYTES or tensors > _MAX_TENSORS:
            raise Unsupported(
                f"{tensors} tensors and {len(data)} bytes of other values are over the limit for one file, and "
                "could not be read back.",
                remedy="Keep large values in tensors or NumPy arrays.",
            )
        if trial:
            of_values = b"".join([data[: _BODY.start], pickle.MARK, *pickled_values, pickle.TUPLE, pickle.STOP])
            is_large = len(of_values) > _LARGE_VALUES_BYTES or tensors > _MANY_TENSORS
            trial(data if is_large else of_values, [*self.streams, *pickler.streams])
        abridged = _interleaved(self._abridged_pieces, pickled_values) if self._abridged_pieces else None
        return Filled(data, pickler.streams, abridged)


def _interleaved(pieces: Sequence[bytes], values: Sequence[bytes]) -> bytes:
    """Return the pieces, with a value between each two."""
    joined = [pieces[0]]
    for value, next_piece in zip(values, pieces[1:], strict=True):
        joined += (value, next_piece)
    return b"".join(joined)


class _StorageOf(NamedTuple):
    number: int  # of its record
    stream: TensorStream


class _TensorPickling:
    """A mixin that makes a pickler refer to tensors as torch.save does.

    Args:
        first_record: The record number of the first new tensor.
        numbered: Tensors that have their records already, by number.
    """

    dump: Callable[[Any], None]

    def __init__(self, first_record: int = 0, numbered: Sequence[TensorStream] = ()) -> None:
        self._numbers = {stream: number for number, stream in enumerate(numbered)}
        self._file = io.BytesIO()
        self._first_record = first_record
        super().__init__(self._file, _PROTOCOL)  # type: ignore[call-arg]
        self.streams: list[TensorStream] = []
        self.placeholders: list[Placeholder] = []

    def dumps(self, value: object) -> bytes:
        """Return the pickle of a value, which may refer back to the objects of earlier calls."""
        self._file.seek(0)
        self.dump(value)
        self._file.truncate()
        return self._file.getvalue()

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            value = TensorStream.of_tensor(value.detach().cpu().contiguous())
        if not isinstance(value, TensorStream):
            return NotImplemented
        number = self._numbers.get(value)
        if number is None:
            number = self._first_record + len(self.streams)
            self.streams.append(value)
        storage = _StorageOf(number, value)
        offset = 0
        requires_grad = False
        fields = (storage, offset, value.shape, dense_strides(value.shape), requires_grad, _NO_HOOKS)
        if value.dtype in _STORAGE_CLASSES:
            return torch_private.tensor_rebuilder(takes_dtype=False), fields
        return torch_private.tensor_rebuilder(takes_dtype=True), (*fields, value.dtype)

    def persistent_id(self, value: object) -> object:
        if type(value) is Placeholder:
            self.placeholders.append(value)
            return _PLACEHOLDER_ID
        if type(value) is not _StorageOf:
            return None
        number, stream = value
        if stream.dtype in _STORAGE_CLASSES:
            return "storage", _STORAGE_CLASSES[stream.dtype], str(number), "cpu", math.prod(stream.shape)
        return "storage", torch.UntypedStorage, str(number), "cpu", stream.nbytes


class _DocumentPickler(_TensorPickling, pickle.Pickler):
    def next_memo_number(self) -> int:
        """Return the first number that no pickled object has yet. The C pickler tells it only by using it."""
        new_list = self.dumps([])[_BODY]  # EMPTY_LIST, a PUT, and the number
        return int.from_bytes(new_list[2:], "little")


class _ValuePickler(_TensorPickling, pickle._Pickler):
    """Pickles the values of placeholders, so that they fit into their document's pickle.

    A pickle refers back to its objects by number, and only the pickler written in Python can go on from another's.
    """

    def __init__(self, first_record: int, first_memo_number: int) -> None:
        super().__init__(first_record)
        self._first_memo_number = first_memo_number

    def memoize(self: Any, value: object) -> None:
        number = self._first_memo_number + len(self.memo)
        self.write(self.put(number))
        self.memo[id(value)] = (number, value)


class _LegacyPickler(_TensorPickling, pickle.Pickler):
    def persistent_id(self, value: object) -> object:
        stored = super().persistent_id(value)
        return (*stored, None) if isinstance(stored, tuple) else stored  # the storage is no view of another


@functools.cache
def legacy_preamble(dtype: torch.dtype, shape: tuple[int, ...]) -> bytes | None:
    """Return the bytes that, followed by a tensor's own, make a file in torch.save's older format.

    That format has no zip around the tensor, and nothing after it. It has no form for some dtypes, which give None.
    """
    if dtype not in _STORAGE_CLASSES:
        return None
    sizes = {"short": 2, "int": 4, "long": 4}
    version = torch.serialization.PROTOCOL_VERSION
    system = {"protocol_version": version, "little_endian": sys.byteorder == "little", "type_sizes": sizes}
    head = [pickle.dumps(value, _PROTOCOL) for value in (torch.serialization.MAGIC_NUMBER, version, system)]
    tensor = _LegacyPickler().dumps(TensorStream(dtype, shape, list))
    storage_keys = pickle.dumps(["0"], _PROTOCOL)
    return b"".join([*head, tensor, storage_keys, math.prod(shape).to_bytes(8, "little")])
