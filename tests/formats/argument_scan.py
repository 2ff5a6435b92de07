"""The names that a program's sources give to training arguments, found without running them."""

import ast
import re
import warnings

_HOLDERS = ("args", "_args", "global_args", "megatron_args")
# Programs of their own, whose arguments never reach a Megatron checkpoint.
_TOOLS = re.compile(r"/(tools|checkpoint|fsdp2?|scripts|run)/|/convert_ckpt|gpu_sniff")


def names_in(paths):
    """Every `add_argument`, and everything that is assigned to `args`. Name -> where it was first seen."""
    found = {}
    for path in paths:
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            text = file.read_text(errors="replace")
            if "args" not in text or _TOOLS.search(f"/{file.relative_to(path)}"):
                continue
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    tree = ast.parse(text)
                except SyntaxError:  # for a newer Python
                    continue
            for node in ast.walk(tree):
                name = _flag_name(node) or _assigned_name(node)
                if name:
                    found.setdefault(name, f"{file}:{node.lineno}")
    return found


def _is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _flag_name(node):
    if not (isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument"):
        return None
    for keyword in node.keywords:
        if keyword.arg == "dest" and _is_text(keyword.value):
            return keyword.value.value
    flags = [each.value for each in node.args if _is_text(each) and each.value.startswith("--")]
    return flags[0][2:].replace("-", "_") if flags else None


def _is_args(node):
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", "") == "get_args"
    return getattr(node, "id", None) in _HOLDERS or getattr(node, "attr", None) == "args"


def _assigned_name(node):
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_args(node.value):
        return node.attr
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setattr" and len(node.args) == 3:
        holder, name, _ = node.args
        if _is_args(holder) and _is_text(name):
            return name.value
    return None
