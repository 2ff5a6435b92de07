"""The commands that a shell script would run. Nothing is run: a variable that depends on a run becomes unknown."""

from __future__ import annotations

import functools
import operator
import re
import stat
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from layerzero_ckpt.recipes import limits
from layerzero_ckpt.recipes.expansion import Expander, line_of, text_of, unknown
from layerzero_ckpt.recipes.limits import Unreadable, unknown_line

Outcome = bool | None  # whether a statement succeeds; None if only a run can tell

# CANN's, conda's and the like. They set up the environment, and no flags.
_ENVIRONMENT_FILES = re.compile(r"(set_?env|conda)\.(sh|bash)|activate|\.?bashrc|\.?(bash_)?profile")
_PLACEHOLDER = re.compile(r"^(\w+=)<[\w -]+>", re.MULTILINE)  # as in ADDRESS=<fill this in>
_UNITS_PER_NODE = 8
_UNITS_PER_VARIABLE = 2
_CLAUSES = ("elif_clause", "else_clause")
_SETS_VARIABLES = ("read", "mapfile", "readarray", "getopts", "let")
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Command(NamedTuple):
    """One command of a script.

    Attributes:
        words: After expansion. Some may hold marks: see `uncertainty`.
        unset: The variables that the script had read by then, and that neither it nor the environment sets.
        doubt: Why any variable may have another value by then, or None.
    """

    words: tuple[str, ...]
    unset: tuple[str, ...]
    doubt: str | None


class Script(NamedTuple):
    """The commands of a script. Those in a branch that may or may not be taken are among them.

    Attributes:
        unparsed: The text from the first statement that could not be parsed, or an empty one.
        unparsed_line: Where that starts.
    """

    commands: list[Command]
    unparsed: str
    unparsed_line: int


def read_text(file: Path) -> str:
    """Read a file's text, without a byte order mark and with Unix line ends. Raises `Unreadable`."""
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device may never end
            raise Unreadable(f"{file} is no ordinary file")
        if status.st_size > limits.FILE_BYTES:
            raise Unreadable(f"{file} is over the limit of {limits.FILE_BYTES >> 20} MiB")
        text = file.read_text(encoding="utf-8-sig", errors="replace")  # comments may be in any encoding
    except OSError as error:
        raise Unreadable(f"{file} cannot be read: {error.strerror}") from error
    if "\0" in text:
        raise Unreadable(f"{file} is not text in UTF-8")
    return text


def read_script(file: Path, environment: Mapping[str, str], find: Callable[[str], Path | None]) -> Script:
    """Follow a script that is started without arguments. `find` gives the file that a path in it means."""
    text = read_text(file)
    shell = _Shell(environment, find)
    for statement in _parse(text):
        if statement.has_error:
            return Script(shell.commands, "\n".join(text.split("\n")[line_of(statement) - 1 :]), line_of(statement))
        try:
            shell.run(statement)
        except RecursionError:
            raise Unreadable(f"line {line_of(statement)} calls or sources itself without end") from None
    return Script(shell.commands, "", 0)


def _parse(text: str) -> list[Node]:
    text = text.rstrip().removesuffix("\\")  # bash lets the last line be continued, and the grammar does not
    text = _PLACEHOLDER.sub(r"\1$(unknown)", text)
    root = Parser(Language(tree_sitter_bash.language())).parse(f"{text}\n".encode()).root_node
    return [root] if root.is_error else root.named_children


class _Shell:
    def __init__(self, environment: Mapping[str, str], find: Callable[[str], Path | None]) -> None:
        self.commands: list[Command] = []
        self._budget = limits.Budget()
        self._expander = Expander(environment, self._budget)
        self._find = find
        self._functions: dict[str, Node] = {}
        self._doubt: str | None = None
        self._is_certain = True  # that the statement at hand is run
        self._has_exited = False

    def run(self, node: Node) -> Outcome:
        if self._has_exited:
            return None
        self._budget.spend()
        children = node.named_children
        self._budget.spend(len(children) + (node.end_byte - node.start_byte) // 16)
        match node.type:
            case "variable_assignment":
                self._assign(node)
            case "variable_assignments" | "declaration_command":
                self._declare(node)
            case "unset_command":
                for child in children:
                    self._expander.variables.pop(self._expander.text(child), None)
            case "command":
                return self._command(node, [])
            case "redirected_statement":
                return self._redirected(node)
            case "test_command":
                return self._test(children[0]) if children else False
            case "list":
                return self._list(node)
            case "if_statement":
                self._if(node, [child for child in children if child.type in _CLAUSES])
            case "function_definition":
                self._functions[text_of(children[0])] = children[1]
            case "pipeline" | "subshell":
                self._in_subshell(children)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(node)
            case "case_statement":
                self._perhaps(node, *(child.named_children for child in children if child.type == "case_item"))
            case "compound_statement" | "do_group" | "negated_command" if not text_of(node).startswith("(("):
                self._run_all(children)
            case _:
                self._expander.forget(node)
        return None

    def _run_all(self, nodes: Sequence[Node]) -> Outcome:
        outcomes = [self.run(node) for node in nodes if node.is_named and node.type != "comment"]
        return outcomes[-1] if outcomes else None

    def _assign(self, node: Node) -> None:
        target, symbol, *values = node.children
        variables = self._expander.variables
        name = text_of(target)
        before = variables.get(name, ()) if symbol.type == "+=" else ()
        self._budget.spend(len(before) + sum(map(len, before[:1])))
        if target.type != "variable_name" or name == "IFS":
            self._doubt = f"line {line_of(node)} sets {name}"
        elif values and values[0].type == "array":
            items = [item for item in values[0].named_children if item.type != "comment"]
            variables[name] = (*before, *self._words(items))
        else:
            text = "".join(map(self._expander.text, values))
            variables[name] = ("".join(before[:1]) + text, *before[1:])

    def _declare(self, node: Node) -> None:
        if any(re.fullmatch(r"-\w*[inlu]\w*", text_of(child)) for child in node.named_children):
            self._expander.forget(node)  # these options change the value
            return
        for child in node.named_children:
            if child.type == "variable_assignment":
                self._assign(child)

    def _words(self, nodes: Sequence[Node]) -> list[str]:
        return [word for node in nodes for word in self._expander.words(node)]

    def _redirected(self, node: Node) -> Outcome:
        body = node.child_by_field_name("body")
        if body is None:
            return None
        # The grammar takes the arguments after a redirection for more of its targets.
        later_arguments = []
        for redirect in node.children_by_field_name("redirect"):
            later_arguments += redirect.children_by_field_name("destination")[1:]
        if body.type == "command":
            return self._command(body, later_arguments)
        if later_arguments:
            self._doubt = f"line {line_of(later_arguments[0])} has arguments after a redirection"
        return self.run(body)

    def _command(self, node: Node, later_arguments: Sequence[Node]) -> Outcome:
        own = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        words = self._words([*own, *later_arguments])
        if not words:
            return True
        self._budget.spend(8 * len(self._expander.unset))
        self.commands.append(Command(tuple(words), tuple(self._expander.unset), self._doubt))
        name, *arguments = words
        if name in self._functions:
            self._call(self._functions[name], arguments)
        elif name in ("source", ".") and arguments:
            self._source(node, arguments[0])
        elif name == "exit":
            self._has_exited = self._is_certain
        elif name in ("return", "break", "continue") or (name == "eval" and not _sets_up_conda(node)):
            self._doubt = f"line {line_of(node)} has `{name}`"
        elif name == "shift" or (name == "set" and "--" in arguments):
            self._expander.variables["@"] = (unknown(node),)
        elif name in _SETS_VARIABLES or (name == "printf" and "-v" in arguments):
            for variable in re.findall(r"[A-Za-z_]\w*", " ".join([*arguments, "OPTARG REPLY"])):
                self._expander.variables[variable] = (unknown(node),)
        return {"true": True, "false": False}.get(name)

    def _call(self, body: Node, arguments: Sequence[str]) -> None:
        expander = self._expander
        self._spend_on_variables()
        self._budget.spend(_UNITS_PER_NODE * body.descendant_count)
        own_names = ["@", *_local_names(body)]
        outer = {name: expander.variables[name] for name in own_names if name in expander.variables}
        expander.variables["@"] = tuple(arguments)
        self.run(body)
        expander.variables = {name: value for name, value in expander.variables.items() if name not in own_names}
        expander.variables.update(outer)

    def _source(self, node: Node, path: str) -> None:
        if _ENVIRONMENT_FILES.fullmatch(path.rpartition("/")[2]):
            return
        file = None if unknown_line(path) else self._find(path)
        text = read_text(file) if file else ""
        self._budget.spend(_UNITS_PER_NODE * len(text))
        statements = _parse(text)
        if file is None or any(statement.has_error for statement in statements):
            self._doubt = f"line {line_of(node)} sources a file that cannot be found or parsed"
        else:
            self._run_all(statements)

    def _in_subshell(self, nodes: Sequence[Node]) -> None:
        self._spend_on_variables()
        before = dict(self._expander.variables)
        self._run_all(nodes)
        self._expander.variables = before
        self._has_exited = False

    def _list(self, node: Node) -> Outcome:
        """Follow `left && right`, or `left || right`."""
        left, symbol, right = [child for child in node.children if child.type != "comment"]
        goes_on_after = symbol.type == "&&"
        outcome = self.run(left)
        if outcome is None:
            self._perhaps(node, [right])
            return None
        return self.run(right) if outcome == goes_on_after else outcome

    def _if(self, clause: Node, later_clauses: Sequence[Node]) -> None:
        """Follow an `if` statement from `clause`, which is the `if` itself, an `elif` or the `else`."""
        nodes = [node for node in clause.children if node.type not in _CLAUSES]
        if clause.type == "else_clause":
            self._run_all(nodes)
            return
        then = [node.type for node in nodes].index("then")

        def take() -> None:
            self._run_all(nodes[then:])

        def skip() -> None:
            if later_clauses:
                self._if(later_clauses[0], later_clauses[1:])

        outcome = self._run_all(nodes[:then])
        if outcome is None:
            self._one_of(clause, take, skip)
        elif outcome:
            take()
        else:
            skip()

    def _loop(self, node: Node) -> None:
        """Follow a loop until no further variable becomes unknown. Only the last round's commands count."""
        *head, body = node.named_children
        earlier_commands = len(self.commands)
        self._run_all(head)
        before = None
        while before != self._expander.variables:
            before = dict(self._expander.variables)
            del self.commands[earlier_commands:]
            self._perhaps(node, [body, *head])  # the condition may count the rounds too

    def _perhaps(self, place: Node, *blocks: Sequence[Node]) -> None:
        """Follow blocks of statements of which one is run, or none."""
        self._one_of(place, *(functools.partial(self._run_all, block) for block in (*blocks, [])))

    def _one_of(self, place: Node, *branches: Callable[[], object]) -> None:
        """Follow each branch. A variable that they leave with different values is unknown."""
        expander = self._expander
        before = expander.variables
        was_certain = self._is_certain
        self._is_certain = False
        results = []
        for branch in branches:
            self._spend_on_variables()
            expander.variables = dict(before)
            branch()
            results.append(expander.variables)
        self._is_certain = was_certain
        expander.variables = {}
        for name in set().union(*results):
            values = {result.get(name, ()) for result in results}
            expander.variables[name] = values.pop() if len(values) == 1 else (unknown(place),)

    def _spend_on_variables(self) -> None:
        self._budget.spend(_UNITS_PER_VARIABLE * len(self._expander.variables))

    def _test(self, node: Node) -> Outcome:
        """Evaluate a comparison of known strings or numbers."""
        symbol = node.child_by_field_name("operator")
        operands = [self._expander.text(child) for child in node.named_children if child != symbol]
        if symbol is None or any(map(unknown_line, operands)):
            return None
        match text_of(symbol), operands:
            case "-z" | "-n" as kind, [value]:
                return bool(value) == (kind == "-n")
            case "=" | "==" | "!=" as kind, [left, right] if not re.search(r"[*?\[]", right):
                return (left == right) != (kind == "!=")
            case kind, [left, right] if kind in _COMPARISONS and left.isdecimal() and right.isdecimal():
                return bool(_COMPARISONS[kind](int(left), int(right)))
        return None


def _sets_up_conda(command: Node) -> bool:
    return "shell.bash hook" in text_of(command)


def _local_names(node: Node) -> list[str]:
    """Return the variables that a function's body declares as its own."""
    if node.type == "declaration_command" and node.children[0].type in ("local", "declare"):
        return [text_of(child).partition("=")[0] for child in node.named_children]
    return [name for child in node.named_children for name in _local_names(child)]
