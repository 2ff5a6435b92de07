"""What the FSDP2 trainers of MindSpeed-MM and MindSpeed-LLM put around a DCP checkpoint, and do to its tensors."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from layerzero_ckpt.errors import CheckpointError, CorruptCheckpoint, treat_as_corrupt
from layerzero_ckpt.formats import tracker
from layerzero_ckpt.formats.discovery import ADAPTER_CONFIG
from layerzero_ckpt.formats.foreign import archive_problems
from layerzero_ckpt.formats.model_config import MOST_JSON_BYTES
from layerzero_ckpt.io.locations import Location
from layerzero_ckpt.models import lora
from layerzero_ckpt.serialization.archives import Archive
from layerzero_ckpt.serialization.json_files import read_json
from layerzero_ckpt.sharding.boxes import Box, Shape
from layerzero_ckpt.tensors.lazy import LazyTensor

EXTRA_STATE = "extra_state"  # the folder with each rank's step, scheduler, data loader and RNG state
LLM_WRAPPER = "model."  # MindSpeed-LLM's parallel engine holds the model under this name
MINDSPEED_MM = "mindspeed-mm"  # the values of --trainer
MINDSPEED_LLM = "mindspeed-llm"  # also the key that marks a conversion for that trainer
_ADAPTED = re.compile(r"(?P<layer>.*)\.lora_A\.[^.]+\.weight")
_DATA_FILE = re.compile(r"__(?P<rank>[0-9]{1,9})_[0-9]+\.distcp")


def extra_state_path(rank: int) -> str:
    """Return the path of a rank's file in a checkpoint's folder."""
    return f"{EXTRA_STATE}/extra_state_rank_{rank}.pt"


def writer_of(file_name: str) -> int | None:
    """Return the rank that wrote one of DCP's data files."""
    match = _DATA_FILE.fullmatch(file_name)
    return int(match["rank"]) if match else None


def is_of_mindspeed_llm(folder: Location, keys: Collection[str]) -> bool:
    """Tell whether MindSpeed-LLM's trainer wrote a folder, by the wrapper around all of a transformers model."""
    if MINDSPEED_LLM in keys:
        return True
    of_model = [key for key in keys if key.startswith("model.")]
    is_wrapped = all(key.startswith(f"model.{LLM_WRAPPER}") for key in of_model)
    if not is_wrapped or not any(
        key.startswith((f"model.{LLM_WRAPPER}model.", "model.model.lm_head.")) for key in keys
    ):
        return False
    return folder.name.startswith(tracker.STEP_PREFIX) or (folder / EXTRA_STATE).stat() is not None


def adapter_configs(folder: Location, weights: Collection[str]) -> str | None:
    """Return, as a save of ours records it, the config that MindSpeed-MM writes beside a LoRA run's checkpoints."""
    file = folder.parent / ADAPTER_CONFIG
    layers = _adapted_layers(weights)
    if not layers or file.stat() is None:
        return None
    with treat_as_corrupt(file):
        config = {**read_json(file, MOST_JSON_BYTES)}
    config["target_modules"] = sorted(layers)  # the file has MindSpeed-MM's own patterns, which peft does not know
    return lora.as_recorded(config)


def with_base_layers(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Give the adapted weights peft's `base_layer` back, which MindSpeed-MM drops from their names."""
    adapted = _adapted_layers(weights)
    renamed = {}
    for name, tensor in weights.items():
        layer, _, attribute = name.rpartition(".")
        renamed[f"{layer}.base_layer.{attribute}" if layer in adapted else name] = tensor
    return renamed


def _adapted_layers(weights: Collection[str]) -> set[str]:
    return {match["layer"] for match in map(_ADAPTED.fullmatch, weights) if match}


def true_expert_box(listed: Box, shape: Shape, writer: int) -> Box:
    """Return where a chunk that MindSpeed-LLM's trainer has cut along two dimensions belongs.

    Its ranks hold experts with the EP rank innermost, but it lists their chunks as if that were outermost. So with both
    EP and expert FSDP, `.metadata` has the chunks at each other's places. The rank that wrote one tells the true place.
    """
    is_cut_twice = len(shape) > 1 and 0 < listed.shape[0] < shape[0] and 0 < listed.shape[1] < shape[1]
    if not is_cut_twice:
        return listed
    fsdp_rank, ep_rank = divmod(writer, shape[0] // listed.shape[0])
    return Box((ep_rank * listed.shape[0], fsdp_rank * listed.shape[1], *listed.offset[2:]), listed.shape)


class ExtraStates:
    """The files in a checkpoint's `extra_state` folder.

    Attributes:
        count: The number of ranks that saved the checkpoint, or 0 if it has no such folder.
    """

    def __init__(self, folder: Location, writers: int) -> None:
        self._folder = folder
        names = (folder / EXTRA_STATE).names()
        self.count = 0
        if (folder / EXTRA_STATE).stat():
            self.count = max(writers, sum(name.startswith("extra_state_rank_") for name in names))

    def of_rank(self, rank: int) -> dict[str, Any]:
        """Read one rank's state. Tensors in it are still unread."""
        file = self._folder / extra_state_path(rank)
        state = Archive(file).document
        if not isinstance(state, dict):
            raise CorruptCheckpoint(f"{file} holds no state.")
        return state

    def iteration(self) -> int | None:
        """Return the step of the save. If the files cannot tell, the load that needs them says why."""
        try:
            state = self.of_rank(0) if self.count else {}
        except CheckpointError:
            state = {}
        iteration = state.get("iteration", state.get("global_step", tracker.tag_of(self._folder.name)))
        return iteration if type(iteration) is int else None

    def problems(self) -> Iterator[str]:
        """Verify every rank's file, and list the damage."""
        for rank in range(self.count):
            try:
                yield from archive_problems(Archive(self._folder / extra_state_path(rank)))
            except CheckpointError as error:
                yield str(error)
