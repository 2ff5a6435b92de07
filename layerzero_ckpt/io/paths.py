"""From the text of a local path to the place that it means, or to an error if it may mean another."""

from __future__ import annotations

import os
import re

from layerzero_ckpt.errors import CorruptCheckpoint, UsageError

_URL_WITHOUT_A_SLASH = re.compile(r"[A-Za-z][\w+.-]+:/")  # what pathlib makes of a URL


def absolute_path(text: str) -> str:
    """Return the absolute path that the system takes this text for. Links stay in it, unless a ".." follows them.

    Raises:
        UsageError: The text is a damaged URL, or ".." after a link leaves in doubt which folder is meant.
        CorruptCheckpoint: A ".." follows a link to something that is gone.
    """
    path = os.path.expanduser(text.removeprefix("file://"))
    _refuse_damaged_url(path)
    as_text = os.path.abspath(path)
    if not os.path.isabs(path):
        path = os.path.join(os.getcwd(), path)
    resolved = "/"
    for component in path.split("/"):
        if component == os.pardir and os.path.islink(resolved):
            refuse_dead_link(resolved)
            resolved = os.path.realpath(resolved)
        resolved = os.path.normpath(os.path.join(resolved, component))
    if os.path.lexists(as_text) and not os.path.lexists(resolved):
        raise UsageError(
            f'{text} has ".." after a link, so it leads to {resolved}, which does not exist. {as_text} does.',
            remedy='Name the one that you mean, without "..".',
        )
    return resolved


def refuse_dead_link(path: str) -> None:
    """Raise CorruptCheckpoint if an absolute path is, or goes through, a link to something that is gone."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    if not os.path.exists(path):
        raise CorruptCheckpoint(f"{path} is a link to something that is gone. Is its disk mounted?")


def _refuse_damaged_url(path: str) -> None:
    """Raise `UsageError` for a mangled URL. Checkpoints in a local folder named "s3:" would vanish with the node."""
    remedy = 'Pass a URL as a str, such as "s3://bucket/run": pathlib and os.path drop a slash from it.'
    if "://" in path:
        raise UsageError("The path has :// in it, but does not begin with a URL's scheme.", remedy=remedy)
    if _URL_WITHOUT_A_SLASH.match(path):
        scheme = path.partition(":")[0]
        raise UsageError(
            f"The path begins with {scheme}:/, like a URL that has lost a slash.",
            remedy=f"{remedy} For a local folder of that name, create it and put ./ before the path.",
        )
    for match in re.finditer(r"/([\w+.-]+):(?=/)", path):  # the same, made absolute afterwards
        import fsspec

        if match[1] in fsspec.available_protocols() and not os.path.isdir(path[: match.end()]):
            raise UsageError(f"The path has {match[1]}:/ in it, like a URL that was made a local path.", remedy=remedy)
