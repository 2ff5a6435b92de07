"""The settings that a trainer has no option for. They are environment variables, so its recipe needs no edit."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from layerzero_ckpt import KeepEvery, KeepLast
from layerzero_ckpt.errors import CheckpointError, UsageError

PREFIX = "LAYERZERO_"
_OF_LOADS = ("allow_missing", "allow_change", "take_first_copy")
_SWITCHES = {"": False, "0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


@dataclass(frozen=True)
class Settings:
    """The variables `LAYERZERO_<FIELD>`. docs/reference.md describes each."""

    keep_last: int | None
    keep_every: int | None
    async_save: bool
    overlap: bool
    overwrite: bool
    no_load_optim: bool
    local_dir: str | None
    local_every: int | None
    timeout: int | None
    allow_missing: list[str]
    allow_change: list[str]
    take_first_copy: list[str]

    @classmethod
    def from_environment(cls) -> Settings:
        """Read the variables. Raise `UsageError` for one that cannot work."""
        settings = cls(
            keep_last=_number("KEEP_LAST"),
            keep_every=_number("KEEP_EVERY"),
            async_save=_switch("ASYNC_SAVE"),
            overlap=_switch("OVERLAP"),
            overwrite=_switch("OVERWRITE"),
            no_load_optim=_switch("NO_LOAD_OPTIM"),
            local_dir=_text("LOCAL_DIR") or None,
            local_every=_number("LOCAL_EVERY"),
            timeout=_number("TIMEOUT"),
            allow_missing=_words("ALLOW_MISSING"),
            allow_change=_words("ALLOW_CHANGE"),
            take_first_copy=_words("TAKE_FIRST_COPY"),
        )
        if settings.local_every and not settings.local_dir:
            raise UsageError(f"{PREFIX}LOCAL_EVERY needs a folder on each node, in {PREFIX}LOCAL_DIR.")
        return settings

    def retention(self, trainers_limit: int | None = None) -> list[KeepLast | KeepEvery]:
        """Return the policies of retention. The trainer's own limit holds unless `keep_last` is set."""
        policies: list[KeepLast | KeepEvery] = []
        last = self.keep_last or trainers_limit
        if last and last > 0:
            policies.append(KeepLast(last))
        if self.keep_every:
            policies.append(KeepEvery(self.keep_every))
        return policies

    def for_loads(self, also_missing: Sequence[str] = ()) -> dict[str, Any]:
        """Return the settings that are arguments of a load. `also_missing` adds to the user's globs."""
        options = {name: getattr(self, name) for name in _OF_LOADS}
        options["allow_missing"] = [*self.allow_missing, *also_missing]
        return options

    def save_interval(self, durable_interval: int) -> int:
        """Return the interval at which the trainer is to call its save, so that local saves come in between."""
        if self.local_every and durable_interval > 0 and durable_interval % self.local_every:
            raise UsageError(f"{PREFIX}LOCAL_EVERY must divide the trainer's save interval, {durable_interval}.")
        return self.local_every or durable_interval


@contextmanager
def naming_variables() -> Iterator[None]:
    """Where an error's remedy names an argument of a load, add the variable that stands for it."""
    try:
        yield
    except CheckpointError as error:
        named = [name for name in _OF_LOADS if f"{name}=" in str(error)]
        if not named:
            raise
        hints = [f"For {name}, set the environment variable {PREFIX}{name.upper()}." for name in named]
        raise error.with_remedy(" ".join(hints)) from error


def _text(name: str) -> str:
    return os.environ.get(PREFIX + name, "").strip()


def _words(name: str) -> list[str]:
    return _text(name).replace(",", " ").split()


def _number(name: str) -> int | None:
    text = _text(name)
    if text and not (text.isdecimal() and int(text) > 0):
        raise UsageError(f"{PREFIX}{name} must be a whole number of at least 1, not {text!r}.")
    return int(text) if text else None


def _switch(name: str) -> bool:
    text = _text(name)
    if text.lower() not in _SWITCHES:
        raise UsageError(f"{PREFIX}{name} must be 1 or 0, not {text!r}.")
    return _SWITCHES[text.lower()]
