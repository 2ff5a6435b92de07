"""A model of the Hugging Face hub in place of a folder, for --like."""

from __future__ import annotations

import importlib.util
import os
import re

from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.model_files import HUB_NAME, is_model_file, local_folder
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.io.stores import locate

_SNAPSHOT = re.compile(r".*/models--(?P<owner>[^/]+?)--(?P<model>[^/]+)/snapshots/[0-9a-f]+")


def locate_model(place: str) -> Location:
    """Locate a model's folder. For a hub name, its small files are downloaded to the hub's cache, and no weights.

    Raises:
        Mismatch: It is neither a folder nor a model that the hub gives.
    """
    if not HUB_NAME.fullmatch(place) or os.path.exists(place) or os.path.isdir(os.path.dirname(place)):
        return locate(place)
    if importlib.util.find_spec("huggingface_hub") is None:
        raise Mismatch(f"{place} is no folder.", remedy="For a hub name, install the `hf` extra.")
    import huggingface_hub

    try:
        names = [name for name in huggingface_hub.list_repo_files(place) if is_model_file(name)]
        return locate(str(huggingface_hub.snapshot_download(place, allow_patterns=names or ["config.json"])))
    except Exception as error:  # the kinds depend on the release, and on its client for HTTP
        cached = local_folder(place)
        if cached:
            return cached
        raise Mismatch(
            f"{place} is no folder, and the hub does not give a model of that name ({type(error).__name__}).",
            remedy="Check the name, or download the model and name its folder.",
        ) from None


def portable_name(folder: Location) -> str:
    """Return the hub's name for a folder in its cache, which may lack the weights, and else the folder's path."""
    snapshot = _SNAPSHOT.fullmatch(str(folder))
    return f"{snapshot['owner']}/{snapshot['model']}" if snapshot else str(folder)
