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

from layerzero_ckpt.recipes.shell import Command, read_script, read_text
from layerzero_ckpt.recipes.uncertainty import Unreadable, unknown_line

# The names of Megatron's and MindSpeed's training programs.
_PROGRAM = re.compile(r"\b(pre|post)train_\w+\.py\b")
_LAUNCHER = re.compile(r"python[0-9.]*|torchrun|msrun|deepspeed")
_ONLY_MENTIONS = ("echo", "printf", "cp", "mv", "cat", "sed", "grep", "pkill", "pgrep", "ls")


class Launch(NamedTuple):
    """One start of a training program.

    Attributes:
        script: The shell script that has it.
        program: The name of the Python file.
        words: The program's arguments.
        unset: The variables that were read as empty, since neither the script nor the environment sets them.
    """

    script: Path
    program: str
    words: tuple[str, ...]
    unset: tuple[str, ...] = ()


def launches_in(script: Path, environment: Mapping[str, str]) -> list[Launch]:
    """Each different way in which a script may start training. Raises `Unreadable` if there may be others."""
    commands, unparsed, unparsed_line = read_script(script, environment, functools.partial(find, script))
    if _PROGRAM.search(unparsed) or "--train-iters" in unparsed:
        raise Unreadable(f"the statement at line {unparsed_line} cannot be parsed")
    found = filter(None, (_launch_of(script, command) for command in commands))
    launches = {(launch.program, launch.words): launch for launch in found}
    if not launches and _PROGRAM.search(re.sub(r"(?m)^\s*#.*", "", read_text(script))):
        raise Unreadable("it names a training program, but is not seen to start it when run without arguments")
    return list(launches.values())


def find(script: Path, path: str) -> Path | None:
    """What a path in a script means. A recipe is started from its checkout's root, which is above it or here."""
    for folder in (*script.absolute().parents, Path()):
        if os.path.exists(folder / path):
            return folder / path
    return None


def read_settings(launch: Launch, path: str) -> dict[str, Any]:
    """The content of a JSON or YAML file that a launch names. Raises `Unreadable`."""
    file = None if unknown_line(path) else find(launch.script, path)
    if file is None:
        raise Unreadable(f"it names a file that is not found{'' if unknown_line(path) else f': {path}'}")
    parse = json.loads if file.suffix == ".json" else yaml.safe_load
    try:
        settings = parse(read_text(file))
    except (ValueError, yaml.YAMLError) as error:
        raise Unreadable(f"{file} cannot be parsed: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise Unreadable(f"{file} holds no settings")
    return settings


def _launch_of(script: Path, command: Command) -> Launch | None:
    words = command.words
    position = _position_of_program(words)
    if position is None:
        if words[0] not in _ONLY_MENTIONS and (_PROGRAM.search(" ".join(words)) or "--train-iters" in words):
            raise Unreadable("it starts training in a way that is not understood, such as through `bash -c`")
        return None
    program = words[position].rpartition("/")[2]
    arguments = words[position + 1 :]
    has_megatron_flags = "--save" in arguments and ("--num-layers" in arguments or "--mm-model" in arguments)
    if not _PROGRAM.search(program) and not has_megatron_flags:
        return None
    if command.doubt or "eval" in words[:position]:
        raise Unreadable(command.doubt or "it starts training through `eval`")
    launch = Launch(script, program, arguments, command.unset)
    return _with_flags_from_yaml(launch) if arguments and arguments[0].endswith(".yaml") else launch


def _position_of_program(words: Sequence[str]) -> int | None:
    """Where the Python file is in a command that runs one."""
    has_launcher = False
    for position, word in enumerate(words):
        if has_launcher and word.endswith(".py") and words[0] not in _ONLY_MENTIONS:
            return position
        has_launcher = has_launcher or bool(_LAUNCHER.fullmatch(word.rpartition("/")[2]))
    return None


def _with_flags_from_yaml(launch: Launch) -> Launch:
    """Given a YAML file first, MindSpeed-MM takes all flags from it, and none from the command line."""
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
