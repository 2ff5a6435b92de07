"""The commands of a script that start training, and the files that they name."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from layerzero_ckpt.recipes import limits
from layerzero_ckpt.recipes.limits import Unreadable, unknown_line
from layerzero_ckpt.recipes.other_trainers import FSDP2_TRAINERS, OtherTrainer, other_trainer, saves_by_itself
from layerzero_ckpt.recipes.shell import Command, read_script, read_text
from layerzero_ckpt.serialization.values import count_objects

# The names of Megatron's and MindSpeed's training programs.
_PROGRAM = re.compile(r"\b(pre|post)train_\w+\.py\b")
_PYTHON = re.compile(r"python[0-9.]*")
_DISTRIBUTED = re.compile(r"torchrun|msrun|deepspeed|accelerate|torch\.distributed\.(launch|run)")
_PYTHON_FILE_OR_MODULE = re.compile(r"(?<![\w./-])[\w./-]+\.py\b|(?<=-m )[\w.]+")
_ONLY_MENTIONS = ("echo", "printf", "cp", "mv", "cat", "sed", "grep", "pkill", "pgrep", "ls")


class Launch(NamedTuple):
    """One start of a training program.

    Attributes:
        script: The shell script that has it.
        program: The name of the Python file.
        words: The program's arguments.
        unset: The variables that were read as empty, since neither the script nor the environment sets them.
        other: What the program is, if it is none of Megatron's.
    """

    script: Path
    program: str
    words: tuple[str, ...]
    unset: tuple[str, ...] = ()
    other: OtherTrainer | None = None


class _Program(NamedTuple):
    """Where a command has the Python file or module that it runs, and whether it runs that on several ranks."""

    position: int
    is_distributed: bool


def launches_in(script: Path, environment: Mapping[str, str]) -> list[Launch]:
    """Return each different way in which a script may start training. Raises `Unreadable` if there may be others."""
    commands, unparsed, unparsed_line = read_script(script, environment, functools.partial(find, script))
    if _names_trainer(unparsed) or "--train-iters" in unparsed:
        raise Unreadable(f"the statement at line {unparsed_line} cannot be parsed")
    launches = {}
    for command in commands:
        launch = _launch_of(script, command)
        if launch:
            launches[launch.program, launch.words] = launch
        if len(launches) > limits.LAUNCHES:
            raise Unreadable(f"it starts training in more than {limits.LAUNCHES} ways")
    if not launches and _names_trainer(read_text(script)):
        raise Unreadable("it names a training program, but is not seen to start it when run without arguments")
    return [_with_flags_from_yaml(launch) for launch in launches.values()]


def _names_trainer(text: str) -> bool:
    """Tell whether a piece of a script names a training program outside its comments."""
    code = "\n".join(line for line in text.split("\n") if not line.lstrip().startswith("#"))
    if _PROGRAM.search(code):
        return True
    is_distributed = bool(_DISTRIBUTED.search(code))
    for program in _PYTHON_FILE_OR_MODULE.findall(code):
        if saves_by_itself(program) or (is_distributed and other_trainer(program, is_distributed=False)):
            return True
    return False


def find(script: Path, path: str) -> Path | None:
    """Find the file that a path in a script means.

    A recipe is started from its checkout's root, which is above it or here.
    """
    for folder in (*script.absolute().parents, Path()):
        if os.path.exists(folder / path):
            return folder / path
    return None


def read_settings(launch: Launch, path: str) -> dict[str, Any]:
    """Read a JSON or YAML file that a launch names. Raises `Unreadable`."""
    file = None if unknown_line(path) else find(launch.script, path)
    if file is None:
        raise Unreadable(f"it names a file that is not found{'' if unknown_line(path) else f': {path}'}")
    parse = json.loads if file.suffix == ".json" else yaml.safe_load
    try:
        settings = parse(read_text(file))
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise Unreadable(f"{file} cannot be parsed: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise Unreadable(f"{file} holds no settings")
    if count_objects(settings, limits.SETTINGS) > limits.SETTINGS:
        raise Unreadable(f"{file} has more than {limits.SETTINGS:,} values")
    return settings


def _launch_of(script: Path, command: Command) -> Launch | None:
    words = command.words
    found = _find_program(words)
    if found is None:
        if words[0] not in _ONLY_MENTIONS and (_PROGRAM.search(" ".join(words)) or "--train-iters" in words):
            raise Unreadable("it starts training in a way that is not understood, such as through `bash -c`")
        return None
    path = words[found.position]
    program = path.rpartition("/")[2]
    arguments = words[found.position + 1 :]
    has_megatron_flags = "--save" in arguments and ("--num-layers" in arguments or "--mm-model" in arguments)
    if saves_by_itself(path) or not (_PROGRAM.search(program) or has_megatron_flags):
        other = other_trainer(path, is_distributed=found.is_distributed)
        if other is None:
            return None
        if other.name not in FSDP2_TRAINERS:
            return Launch(script, other.program, (), other=other)
        return Launch(script, other.program, arguments, command.unset, other)
    if command.doubt or "eval" in words[: found.position]:
        raise Unreadable(command.doubt or "it starts training through `eval`")
    return Launch(script, program, arguments, command.unset)


def _find_program(words: Sequence[str]) -> _Program | None:
    """Find the Python file or module in a command that runs one."""
    if words[0] in _ONLY_MENTIONS:
        return None
    has_launcher = False
    is_distributed = False
    for position, word in enumerate(words):
        name = word.rpartition("/")[2]
        if _DISTRIBUTED.fullmatch(name):
            has_launcher = is_distributed = True
        elif has_launcher and (word.endswith(".py") or (words[position - 1] == "-m" and word != "patches")):
            return _Program(position, is_distributed)
        elif _PYTHON.fullmatch(name):
            has_launcher = True
    return None


def _with_flags_from_yaml(launch: Launch) -> Launch:
    """Return the launch with the flags of its YAML file.

    Given a YAML file first, MindSpeed-MM takes all flags from it, and none from the command line.
    """
    if launch.other or not launch.words or not launch.words[0].endswith(".yaml"):
        return launch
    path = launch.words[0]
    settings = read_settings(launch, path)
    if "gpt_args" not in settings:
        raise Unreadable(f"{path} has no gpt_args")
    words = [*_flags_in(settings["gpt_args"]), *_flags_in(settings.get("lora_args")), "--mm-model", path]
    return launch._replace(words=tuple(words))


def _flags_in(section: object) -> Iterator[str]:
    if not isinstance(section, dict):
        return
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flags_in(value)
            continue
        yield "--" + str(key).replace("_", "-")
        if value is not True:
            yield from map(str, value if isinstance(value, list) else [value])
