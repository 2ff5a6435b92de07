"""From a user's path or URL to a location in the store that it names."""

from __future__ import annotations

import os
from collections.abc import Mapping

from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.io.local import LocalPath
from layerzero_ckpt.io.locations import Location, PathLike, is_url
from layerzero_ckpt.io.paths import absolute_path
from layerzero_ckpt.io.remote import RemotePath


def locate(path: PathLike | Location, storage_options: Mapping[str, object] | None = None) -> Location:
    """Return the location that a user's path or URL names.

    Args:
        path: A local path, which is made absolute; a URL that fsspec knows; or a location, which is returned as it is.
        storage_options: For a URL, the arguments of its fsspec file system.

    Raises:
        UsageError: The path is empty or may mean another place, or an S3 URL has credentials in it.
        CorruptCheckpoint: It has ".." after a link to something that is gone.
        StorageError: The package for the URL's scheme is missing, or refuses the URL or the options.
    """
    if isinstance(path, Location):
        return path
    text = os.fspath(path)
    if not text:
        raise UsageError("The path is empty: name a folder or a URL.")
    if is_url(text):
        return RemotePath.connect(text, storage_options or {})
    return LocalPath(absolute_path(text))
