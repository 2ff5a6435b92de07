"""A pickle reader that imports nothing and calls nothing that a file names.

A global becomes a `GlobalRef`. Calling one builds plain data if it is in `builders.BUILDERS`, and an `OpaqueObject`
otherwise. Python's own unpickler will not do, since it cannot bound its memory or the nesting of its result.
"""

from __future__ import annotations

import argparse
import pickle
import struct
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint
from layerzero_ckpt.serialization import limits
from layerzero_ckpt.serialization.builders import GlobalRef, OpaqueObject, PendingArray, call, hashable, resolve

_MAX_INSTRUCTIONS = 4 * limits.PICKLE_OBJECTS
_MAX_MARKS = 4 * limits.NESTING
_MAX_LINE = 1000  # of a global's module or name
_MAX_INTEGER_BYTES = 1024
_TOO_MANY_OBJECTS = "the number of objects is over the limit"
_CUT_SHORT = "it is cut short"

_UINT8 = struct.Struct("<B")
_UINT16 = struct.Struct("<H")
_INT32 = struct.Struct("<i")
_UINT32 = struct.Struct("<I")
_UINT64 = struct.Struct("<Q")
_FLOAT64 = struct.Struct(">d")


def unpickle(data: bytes, source: object, persistent: Callable[[Any], object] | None = None) -> Any:
    """Read a pickle that may be hostile.

    Args:
        data: The pickle, in protocol 2 to 5.
        source: The file that it came from, for error messages.
        persistent: Turns a persistent id into its object. Without it, such an id is an error.

    Returns:
        Plain data, lazy tensors and `OpaqueObject`s, without cycles and within `limits`, so code may recurse into it.

    Raises:
        CorruptCheckpoint: The pickle is malformed, or over a limit.
    """
    try:
        if len(data) > limits.METADATA_BYTES:
            raise ValueError(f"{len(data)} bytes are over the limit of {limits.METADATA_BYTES}")
        value = _Machine(data, persistent).run()
        return _finish(value, 0, {}).value
    except CheckpointError:
        raise
    except Exception as error:
        raise CorruptCheckpoint(f"{source}: the pickled metadata cannot be read: {error}.") from None


class _Machine:
    """Pickle's stack machine. The module `pickletools` describes each instruction."""

    def __init__(self, data: bytes, persistent: Callable[[Any], object] | None) -> None:
        self._data = data
        self._persistent = persistent
        self._position = 0
        self._stack: list[Any] = []  # what lies above the last mark
        self._stacks_below: list[list[Any]] = []  # what lies below each mark
        self._memo: dict[int, Any] = {}
        # A byte of pickle can ask for a 200-byte container, so real files' density is a limit too.
        self._containers_left = min(limits.PICKLE_OBJECTS, 2_000_000 + len(data) // 32)

    def run(self) -> Any:
        """Run the pickle up to its STOP, and return the value that it has built."""
        data = self._data
        with_argument = self._instructions_with_argument()
        without_argument = self._instructions_without_argument()
        for _ in range(_MAX_INSTRUCTIONS):
            start = self._position
            opcode = data[start : start + 1]
            if opcode in with_argument:
                layout, instruction = with_argument[opcode]
                self._position = start + 1 + layout.size
                instruction(layout.unpack_from(data, start + 1)[0])
            elif opcode in without_argument:
                self._position = start + 1
                without_argument[opcode]()
            elif opcode == pickle.STOP:
                return self._stack.pop()
            else:
                if not opcode:
                    raise ValueError(_CUT_SHORT)
                raise ValueError(f"unexpected instruction {opcode!r} at byte {start}")
            if len(self._stack) > limits.RECORDS or len(self._memo) > limits.PICKLE_OBJECTS:
                break
        raise ValueError(_TOO_MANY_OBJECTS)

    def _instructions_with_argument(self) -> dict[bytes, tuple[struct.Struct, Callable[[Any], object]]]:
        """Map each opcode that a number follows to the layout of the number, and to its handler."""
        push_text = partial(self._push_bytes, _text)
        push_bytes = partial(self._push_bytes, bytes)
        push_integer = partial(self._push_bytes, _integer)
        return {
            pickle.BINPUT: (_UINT8, self._remember),
            pickle.LONG_BINPUT: (_UINT32, self._remember),
            pickle.BINGET: (_UINT8, self._recall),
            pickle.LONG_BINGET: (_UINT32, self._recall),
            pickle.BININT1: (_UINT8, self._push),
            pickle.BININT2: (_UINT16, self._push),
            pickle.BININT: (_INT32, self._push),
            pickle.BINFLOAT: (_FLOAT64, self._push),
            pickle.SHORT_BINUNICODE: (_UINT8, push_text),
            pickle.BINUNICODE: (_UINT32, push_text),
            pickle.BINUNICODE8: (_UINT64, push_text),
            pickle.SHORT_BINSTRING: (_UINT8, push_text),
            pickle.SHORT_BINBYTES: (_UINT8, push_bytes),
            pickle.BINBYTES: (_UINT32, push_bytes),
            pickle.BINBYTES8: (_UINT64, push_bytes),
            pickle.BYTEARRAY8: (_UINT64, partial(self._push_bytes, bytearray)),
            pickle.LONG1: (_UINT8, push_integer),
            pickle.LONG4: (_UINT32, push_integer),
            pickle.PROTO: (_UINT8, _ignore),
            pickle.FRAME: (_UINT64, _ignore),
        }

    def _instructions_without_argument(self) -> dict[bytes, Callable[[], object]]:
        instructions: dict[bytes, Callable[[], object]] = {
            pickle.MARK: self._mark,
            pickle.POP: self._pop,
            pickle.POP_MARK: self._pop_to_mark,
            pickle.MEMOIZE: lambda: self._remember(len(self._memo)),
            pickle.NONE: partial(self._push, None),
            pickle.NEWTRUE: partial(self._push, True),
            pickle.NEWFALSE: partial(self._push, False),
            pickle.EMPTY_TUPLE: partial(self._push, ()),
            pickle.EMPTY_DICT: partial(self._push_container, dict),
            pickle.EMPTY_LIST: partial(self._push_container, list),
            pickle.EMPTY_SET: partial(self._push_container, set),
            pickle.TUPLE: lambda: self._push(tuple(self._pop_to_mark())),
            pickle.TUPLE1: lambda: self._push(tuple(self._pop_items(1))),
            pickle.TUPLE2: lambda: self._push(tuple(self._pop_items(2))),
            pickle.TUPLE3: lambda: self._push(tuple(self._pop_items(3))),
            pickle.FROZENSET: lambda: self._push(frozenset(map(hashable, self._pop_to_mark()))),
            pickle.APPEND: lambda: self._add_items(self._pop_items(1)),
            pickle.APPENDS: lambda: self._add_items(self._pop_to_mark()),
            pickle.ADDITEMS: lambda: self._add_items(self._pop_to_mark()),
            pickle.SETITEM: lambda: self._set_items(self._pop_items(2)),
            pickle.SETITEMS: lambda: self._set_items(self._pop_to_mark()),
            pickle.GLOBAL: lambda: self._push(resolve(self._read_line(), self._read_line())),
            pickle.STACK_GLOBAL: lambda: self._push(resolve(*self._pop_items(2))),
            pickle.REDUCE: self._call,
            pickle.NEWOBJ: self._call,
            pickle.NEWOBJ_EX: self._call_without_keywords,
            pickle.BUILD: self._set_state,
        }
        if self._persistent:
            instructions[pickle.BINPERSID] = partial(self._replace_top, self._persistent)
        return instructions

    def _push(self, value: object) -> None:
        self._stack.append(value)

    def _push_bytes(self, convert: Callable[[bytes], object], size: int) -> None:
        stop = self._position + size
        if stop > len(self._data):
            raise ValueError(_CUT_SHORT)
        self._stack.append(convert(self._data[self._position : stop]))
        self._position = stop

    def _push_container(self, kind: type) -> None:
        self._containers_left -= 1
        if self._containers_left < 0:
            raise ValueError(_TOO_MANY_OBJECTS)
        self._stack.append(kind())

    def _read_line(self) -> str:
        start = self._position
        stop = self._data.index(b"\n", start, start + _MAX_LINE)
        self._position = stop + 1
        return _text(self._data[start:stop])

    def _remember(self, number: int) -> None:
        self._memo[number] = self._stack[-1]

    def _recall(self, number: int) -> None:
        self._stack.append(self._memo[number])

    def _mark(self) -> None:
        if len(self._stacks_below) > _MAX_MARKS:
            raise ValueError(f"it is nested over the limit of {limits.NESTING} levels")
        self._stacks_below.append(self._stack)
        self._stack = []

    def _pop(self) -> None:
        self._stack.pop()

    def _pop_to_mark(self) -> list[Any]:
        items = self._stack
        self._stack = self._stacks_below.pop()
        return items

    def _pop_items(self, count: int) -> list[Any]:
        items = self._stack[-count:]
        if len(items) < count:
            raise ValueError("an instruction lacks its operands")
        del self._stack[-count:]
        return items

    def _replace_top(self, convert: Callable[[Any], object]) -> None:
        self._stack[-1] = convert(self._stack[-1])

    def _call(self) -> None:
        arguments = self._stack.pop()
        self._stack[-1] = call(self._stack[-1], arguments)

    def _call_without_keywords(self) -> None:
        self._pop()
        self._call()

    def _add_items(self, items: list[Any]) -> None:
        container = self._stack[-1]
        if isinstance(container, list):
            container.extend(items)
        elif isinstance(container, set):
            container.update(map(hashable, items))
        elif isinstance(container, OpaqueObject):
            container.items.extend(items)
        else:
            raise ValueError(f"items are added to a {type(container).__name__}")

    def _set_items(self, keys_and_values: list[Any]) -> None:
        container = self._stack[-1]
        keys = keys_and_values[::2]
        values = keys_and_values[1::2]
        if isinstance(container, dict):
            for key, value in zip(keys, values, strict=True):
                container[hashable(key)] = value
        elif isinstance(container, OpaqueObject):
            container.items.extend(zip(keys, values))
        else:
            raise ValueError(f"items are added to a {type(container).__name__}")

    def _set_state(self) -> None:
        state = self._stack.pop()
        target = self._stack[-1]
        if isinstance(target, OpaqueObject | PendingArray):
            target.state = state
        elif isinstance(target, argparse.Namespace):
            vars(target).update((key, value) for key, value in state.items() if isinstance(key, str))
        elif not isinstance(target, dict):  # whose only attribute is state_dict()'s unused _metadata
            raise ValueError(f"state is set on a {type(target).__name__}")


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _integer(raw: bytes) -> int:
    if len(raw) > _MAX_INTEGER_BYTES:
        raise ValueError("an integer is over the size limit")
    return int.from_bytes(raw, "little", signed=True)


def _ignore(argument: int) -> None:
    pass


class _Finished(NamedTuple):
    """A value as `unpickle` returns it, with its measures."""

    value: Any
    size: int  # the number of objects in it, where one that is shared counts each time
    height: int  # the depth of its nesting
    original: object  # what the machine built, kept so that no other object gets its id


_NOT_LEAVES = (dict, list, tuple, argparse.Namespace, OpaqueObject, PendingArray, GlobalRef)


def _finish(value: Any, depth: int, seen: dict[int, _Finished]) -> _Finished:
    """Replace the machine's stand-ins in a value, and check its size and nesting. `seen` is keyed by `id`."""
    finished = seen.get(id(value))
    if finished is None:
        if depth > limits.NESTING:
            raise ValueError(f"it is nested over the limit of {limits.NESTING} levels, or contains itself")
        finished = _finish_unseen(value, depth, seen)
        seen[id(value)] = finished
    if finished.size > limits.PICKLE_OBJECTS or finished.height > limits.NESTING:
        raise ValueError("the number or nesting of objects is over the limit")
    return finished


def _finish_unseen(value: Any, depth: int, seen: dict[int, _Finished]) -> _Finished:
    result = value
    size = 1
    height = 1
    if isinstance(value, GlobalRef):
        result = OpaqueObject(value.name)
    elif isinstance(value, PendingArray):
        result = value.finish()
    elif isinstance(value, OpaqueObject):
        seen[id(value)] = _Finished(OpaqueObject(value.name), 1, 1, value)  # for references back to the object
        items, size, height = _finish_items((value.args, value.state, value.items), depth, seen)
        value.args, value.state, value.items = items
    elif isinstance(value, tuple):
        items, size, height = _finish_items(value, depth, seen)
        result = type(value)(items)
    elif isinstance(value, list):
        items, size, height = _finish_items(value, depth, seen)
        value[:] = items
    elif isinstance(value, dict | argparse.Namespace):
        mapping = value if isinstance(value, dict) else vars(value)
        items, size, height = _finish_items(mapping.values(), depth, seen)
        for key, item in zip(mapping, items):
            mapping[key] = item
    return _Finished(result, size, height, value)


def _finish_items(items: Iterable[object], depth: int, seen: dict[int, _Finished]) -> tuple[list[Any], int, int]:
    """Finish a container's items. Return the finished items, and the container's size and height."""
    finished = []
    size = 1
    height = 1
    for item in items:
        if isinstance(item, _NOT_LEAVES):
            child = _finish(item, depth + 1, seen)
            size += child.size
            height = max(height, child.height + 1)
            finished.append(child.value)
        else:
            size += 1
            finished.append(item)
    return finished, size, height
