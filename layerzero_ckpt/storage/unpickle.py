"""A pickle reader that imports nothing and calls nothing that a file names.

Globals become Symbols. Calling one builds plain data if it is in `builders.BUILDERS`, and an Inert value otherwise.
"""

from __future__ import annotations

import argparse
import pickle as op
import struct
from collections.abc import Callable
from typing import Any

from ..errors import CheckpointError, CorruptCheckpoint
from . import limits
from .builders import Inert, PendingArray, Symbol, call, hashable, resolve

_NUMBERS = {op.BININT1: "<B", op.BININT2: "<H", op.BININT: "<i", op.BINFLOAT: ">d"}
_CONSTANTS = {op.NONE: None, op.NEWTRUE: True, op.NEWFALSE: False, op.EMPTY_TUPLE: ()}
_EMPTY = {op.EMPTY_DICT: dict, op.EMPTY_LIST: list, op.EMPTY_SET: set}


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _long(raw: bytes) -> int:
    if len(raw) > 1024:
        raise ValueError("an integer is over the size limit")
    return int.from_bytes(raw, "little", signed=True)


_COUNTED: dict[bytes, tuple[str, Callable[[bytes], Any]]] = {
    op.SHORT_BINUNICODE: ("<B", _text),
    op.BINUNICODE: ("<I", _text),
    op.BINUNICODE8: ("<Q", _text),
    op.SHORT_BINSTRING: ("<B", _text),
    op.SHORT_BINBYTES: ("<B", bytes),
    op.BINBYTES: ("<I", bytes),
    op.BINBYTES8: ("<Q", bytes),
    op.BYTEARRAY8: ("<Q", bytearray),
    op.LONG1: ("<B", _long),
    op.LONG4: ("<I", _long),
}
_ARGUMENTS = {
    **_NUMBERS,
    **{code: layout for code, (layout, _) in _COUNTED.items()},
    op.BINPUT: "<B",
    op.LONG_BINPUT: "<I",
    op.BINGET: "<B",
    op.LONG_BINGET: "<I",
    op.PROTO: "<B",
    op.FRAME: "<Q",
}
_LAYOUTS = {code: struct.Struct(layout) for code, layout in _ARGUMENTS.items()}


def unpickle(data: bytes, source: object, persistent: Callable[[Any], Any] | None = None) -> Any:
    """`persistent` turns a persistent id into its object. Anything malformed is a CorruptCheckpoint."""
    try:
        if len(data) > limits.METADATA_BYTES:
            raise ValueError(f"{len(data)} bytes are over the limit of {limits.METADATA_BYTES}")
        return _settle(_run(data, persistent), 0, {})[0]
    except CheckpointError:
        raise
    except Exception as error:
        raise CorruptCheckpoint(f"{source}: the pickled metadata cannot be read: {error}.") from None


def _run(data: bytes, persistent: Callable[[Any], Any] | None) -> Any:
    stack: list[Any] = []
    marked: list[list[Any]] = []
    memo: dict[int, Any] = {}
    at = number = 0
    # A byte of pickle can ask for a 200-byte container, so real files' density is a limit too.
    containers = min(limits.PICKLE_OBJECTS, 2_000_000 + len(data) // 32)
    for _ in range(4 * limits.PICKLE_OBJECTS):
        code = data[at : at + 1]
        at += 1
        if layout := _LAYOUTS.get(code):
            number = layout.unpack_from(data, at)[0]
            at += layout.size
            if code in (op.LONG_BINPUT, op.BINPUT):
                memo[number] = stack[-1]
            elif code in (op.BINGET, op.LONG_BINGET):
                stack.append(memo[number])
            elif code in _NUMBERS:
                stack.append(number)
            elif code in _COUNTED:
                if at + number > len(data):
                    raise ValueError("it is cut short")
                stack.append(_COUNTED[code][1](data[at : at + number]))
                at += number
        elif code == op.MARK:
            if len(marked) > 4 * limits.NESTING:
                raise ValueError(f"it is nested over the limit of {limits.NESTING} levels")
            marked.append(stack)
            stack = []
        elif code == op.TUPLE:
            items, stack = stack, marked.pop()
            stack.append(tuple(items))
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif op.TUPLE1 <= code <= op.TUPLE3:
            items = [stack.pop() for _ in range(code[0] - op.TUPLE1[0] + 1)]
            stack.append(tuple(reversed(items)))
        elif code in (op.REDUCE, op.NEWOBJ):
            arguments = stack.pop()
            stack[-1] = call(stack[-1], arguments)
        elif code == op.BINPERSID and persistent:
            stack[-1] = persistent(stack[-1])
        elif code == op.MEMOIZE:
            memo[len(memo)] = stack[-1]
        elif code in _EMPTY:
            if (containers := containers - 1) < 0:
                break
            stack.append(_EMPTY[code]())
        elif code in (op.SETITEMS, op.APPENDS, op.ADDITEMS):
            items, stack = stack, marked.pop()
            _extend(stack[-1], items, pairs=code == op.SETITEMS)
        elif code == op.SETITEM:
            items = [stack.pop(-2), stack.pop()]
            _extend(stack[-1], items, pairs=True)
        elif code == op.APPEND:
            items = [stack.pop()]
            _extend(stack[-1], items, pairs=False)
        elif code == op.BUILD:
            state = stack.pop()
            _build(stack[-1], state)
        elif code == op.GLOBAL:
            middle = data.index(b"\n", at, at + 1000)
            end = data.index(b"\n", middle + 1, middle + 1000)
            stack.append(resolve(_text(data[at:middle]), _text(data[middle + 1 : end])))
            at = end + 1
        elif code == op.STACK_GLOBAL:
            name = stack.pop()
            stack[-1] = resolve(stack[-1], name)
        elif code == op.NEWOBJ_EX:
            stack.pop()
            arguments = stack.pop()
            stack[-1] = call(stack[-1], arguments)
        elif code == op.FROZENSET:
            items, stack = stack, marked.pop()
            stack.append(frozenset(map(hashable, items)))
        elif code == op.POP:
            stack.pop()
        elif code == op.POP_MARK:
            stack = marked.pop()
        elif code == op.STOP:
            return stack.pop()
        else:
            raise ValueError(f"unexpected instruction {code!r} at byte {at - 1}" if code else "it is cut short")
        if len(stack) > limits.RECORDS or len(memo) > limits.PICKLE_OBJECTS:
            break
    raise ValueError("the number of objects is over the limit")


def _extend(container: Any, items: list[Any], *, pairs: bool) -> None:
    if isinstance(container, Inert):
        container.items.extend(zip(items[::2], items[1::2]) if pairs else items)
    elif pairs and isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[hashable(key)] = value
    elif not pairs and isinstance(container, set):
        container.update(map(hashable, items))
    elif not pairs and isinstance(container, list):
        container.extend(items)
    else:
        raise ValueError(f"items are added to a {type(container).__name__}")


def _build(target: Any, state: Any) -> None:
    if isinstance(target, Inert | PendingArray):
        target.state = state
    elif isinstance(target, argparse.Namespace):
        vars(target).update((key, value) for key, value in state.items() if isinstance(key, str))
    elif not isinstance(target, dict):  # whose only attribute is state_dict()'s unused _metadata
        raise ValueError(f"state is set on a {type(target).__name__}")


def _settle(value: Any, depth: int, seen: dict[int, tuple[Any, int, int, Any]]) -> tuple[Any, int, int]:
    """The finished value, its expanded size and its height. Bounds them, so later code may recurse freely."""
    if not isinstance(value, dict | list | tuple | argparse.Namespace | Inert | PendingArray | Symbol):
        return value, 1, 0
    if (known := seen.get(id(value))) is None:
        if depth > limits.NESTING:
            raise ValueError(f"it is nested over the limit of {limits.NESTING} levels, or contains itself")
        size = height = 1

        def child(item: Any) -> Any:
            nonlocal size, height
            item, item_size, item_height = _settle(item, depth + 1, seen)
            size, height = size + item_size, max(height, item_height + 1)
            return item

        result = value
        if isinstance(value, Symbol):
            result = Inert(value.name)
        elif isinstance(value, PendingArray):
            result = value.finish()
        elif isinstance(value, Inert):
            seen[id(value)] = (Inert(value.name), 1, 1, value)  # objects may refer back to themselves
            value.args, value.state, value.items = child(value.args), child(value.state), child(value.items)
        elif isinstance(value, tuple):
            result = type(value)(map(child, value))
        elif isinstance(value, list):
            value[:] = map(child, value)
        else:
            mapping = value if isinstance(value, dict) else vars(value)
            for key, item in mapping.items():
                mapping[key] = child(item)
        known = seen[id(value)] = (result, size, height, value)
    if known[1] > limits.PICKLE_OBJECTS or known[2] > limits.NESTING:
        raise ValueError("the number or nesting of objects is over the limit")
    return known[:3]
