"""The words that bash makes of a piece of a script."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping

from tree_sitter import Node

from layerzero_ckpt.recipes.limits import Budget, mark, unknown_line

Value = tuple[str, ...]  # the items of an array; any other variable has one

_UNITS_PER_WORD = 20
_BREAK = "\1"  # between two words
_QUOTED = "\2"  # keeps a word even if it is empty
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_ESCAPE_IN_QUOTES = re.compile(r'\\([$`"\\\n])')
_SUBSTITUTIONS = ("simple_expansion", "expansion", "arithmetic_expansion", "command_substitution")
_PARAMETER = re.compile(r"(?P<name>\w+|[@*])(?:\[(?P<index>[@*]|[0-9]+)\])?(?P<rest>.*)", re.DOTALL)
_DEFAULT = re.compile(r"(?P<colon>:?)(?P<kind>[-=+?])(?P<word>.*)", re.DOTALL)
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
}


def text_of(node: Node) -> str:
    """Return the source of a node."""
    return (node.text or b"").decode()


def line_of(node: Node) -> int:
    """Return the number of a node's first line."""
    return node.start_point[0] + 1


def unknown(node: Node) -> str:
    """Return the mark for a value that this node gives only when it is run."""
    blank_lines = text_of(node).removesuffix(_own_text(node)).count("\n")
    return mark(line_of(node) + blank_lines)


class Expander:
    """A script's variables, and the expansions that read them.

    Attributes:
        variables: By name. `@` has the arguments of the function that is running.
        unset: The variables that were read and that nothing has set, in their order.
    """

    def __init__(self, environment: Mapping[str, str], budget: Budget) -> None:
        self._budget = budget
        self.variables: dict[str, Value] = {name: (value,) for name, value in environment.items()}
        self.unset: dict[str, None] = {}

    def words(self, node: Node) -> list[str]:
        """Return the words that one argument of a command becomes."""
        words = self._expand(node, splits=True).split(_BREAK)
        self._budget.spend(_UNITS_PER_WORD * len(words))
        return [word.replace(_QUOTED, "") for word in words if word]

    def text(self, node: Node) -> str:
        """Return the value of a word that is not split, such as the right side of an assignment."""
        return self._expand(node, splits=False).replace(_BREAK, " ").replace(_QUOTED, "")

    def forget(self, node: Node) -> None:
        """Make unknown each variable that is named in a piece of code which is not understood."""
        self._budget.spend(_UNITS_PER_WORD)
        if node.type == "variable_name" and node.parent and node.parent.type not in _SUBSTITUTIONS:
            self.variables[text_of(node)] = (unknown(node),)
        for child in node.named_children:
            self.forget(child)

    def _expand(self, node: Node, *, splits: bool) -> str:
        self._budget.spend(_UNITS_PER_WORD + node.end_byte - node.start_byte)
        if node.type in ("word", "number", "variable_name"):
            return _ESCAPE.sub(_unescape, text_of(node))
        if node.type == "raw_string":
            return _QUOTED + text_of(node)[1:-1]
        if node.type == "string":
            return self._in_quotes(node)
        if node.type in ("concatenation", "command_name"):
            return "".join(self._expand(child, splits=splits) for child in node.children)
        if node.type in _SUBSTITUTIONS:
            value = self._substitute(node)
            return re.sub("[ \t\n]+", _BREAK, value) if splits else value
        return unknown(node)

    def _in_quotes(self, node: Node) -> str:
        """Expand a string in double quotes.

        The grammar has no node for some of a string's white space, so the text is taken from the source.
        """
        source = node.text or b""
        pieces = []
        done = 1
        for child in node.named_children:
            if child.type in _SUBSTITUTIONS:
                stop = child.end_byte - node.start_byte
                start = stop - len(_own_text(child).encode())
                pieces.append(_ESCAPE_IN_QUOTES.sub(_unescape, source[done:start].decode()))
                pieces.append(self._substitute(child))
                done = stop
        pieces.append(_ESCAPE_IN_QUOTES.sub(_unescape, source[done:-1].decode()))
        is_whole_array = re.fullmatch(r'"\$(@|\{@\}|\{\w+\[@\]\})"', text_of(node))
        return ("" if is_whole_array else _QUOTED) + "".join(pieces)

    def _substitute(self, node: Node) -> str:
        if node.type == "arithmetic_expansion":
            number = self._evaluate(node.named_children[0]) if node.named_child_count == 1 else None
            if re.search(r"=|\+\+|--", text_of(node)):
                self.forget(node)
            return unknown(node) if number is None else str(number)
        inner = _own_text(node).removeprefix("$")
        if node.type == "expansion":
            inner = inner[1:-1]
        parameter = _PARAMETER.fullmatch(inner)
        if node.type == "command_substitution" or parameter is None:
            return unknown(node)
        value = self._look_up(parameter["name"], parameter["index"])
        if parameter["rest"]:
            return self._with_default(node, parameter["name"], value, parameter["rest"])
        return value or ""

    def _look_up(self, name: str, index: str | None) -> str | None:
        """Look up a variable, or return None if it is not set. The items of a whole array are separate words."""
        if name in ("@", "*") or (name.isdigit() and name != "0"):
            items = self.variables.get("@")
            index = str(int(name) - 1) if name.isdigit() else name
        else:
            items = self.variables.get(name)
        if items is None:
            self.unset[name] = None
            return None
        self._budget.spend(_UNITS_PER_WORD + len(items) + sum(map(len, items)))
        if index in ("@", "*"):
            return (_BREAK if index == "@" else " ").join(items)
        position = int(index or 0)
        if position < len(items):
            return items[position]
        return next((item for item in items if unknown_line(item)), None)  # it may stand for several

    def _with_default(self, node: Node, name: str, value: str | None, rest: str) -> str:
        """Expand `${name:-word}` and its like."""
        default = _DEFAULT.fullmatch(rest)
        if default is None or (value and unknown_line(value)):
            return unknown(node)
        is_set = bool(value) if default["colon"] else value is not None
        takes_word = is_set if default["kind"] == "+" else not is_set
        if not takes_word:
            return value or ""
        word = default["word"]
        if re.search(r"""[$`"'\\]""", word):
            word = self._word_of_default(node, word)
        if default["kind"] == "=":
            self.variables[name] = (word,)
        return unknown(node) if default["kind"] == "?" else word

    def _word_of_default(self, node: Node, source: str) -> str:
        last = node.named_children[-1]
        return self.text(last) if text_of(last) == source else unknown(node)

    def _evaluate(self, node: Node) -> int | None:
        """Return the value of an arithmetic expression, or None.

        Only for numbers from 0 up does `//` round as bash does.
        """
        if node.type == "parenthesized_expression" and node.named_child_count == 1:
            return self._evaluate(node.named_children[0])
        if node.type == "binary_expression" and node.child_count == 3:
            left, symbol, right = node.children
            first = self._evaluate(left)
            second = self._evaluate(right)
            if first is None or second is None or min(first, second) < 0 or symbol.type not in _ARITHMETIC:
                return None
            if second == 0 and symbol.type in "/%":
                return None
            number = _ARITHMETIC[symbol.type](first, second)
            return number if number < 1 << 63 else None  # bash would wrap round
        text = self._look_up(text_of(node), None) if node.type == "variable_name" else self.text(node)
        return int(text) if text and re.fullmatch("0|[1-9][0-9]{0,17}", text) else None


def _own_text(substitution: Node) -> str:
    """Return a node's source without leading white space.

    Inside a string, the grammar counts the white space before a substitution as a part of it.
    """
    return text_of(substitution).lstrip(" \t\n\\")


def _unescape(escape: re.Match[str]) -> str:
    return "" if escape[1] == "\n" else escape[1]
