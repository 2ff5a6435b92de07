"""The formats that a conversion can write, and the options that each takes. The readers are in formats/registry.py."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from layerzero_ckpt.errors import UsageError
from layerzero_ckpt.formats import discovery
from layerzero_ckpt.formats.checkpoint import WEIGHT_PARTS, Checkpoint
from layerzero_ckpt.formats.dcp.writer import export_dcp
from layerzero_ckpt.formats.export_plan import Export, ExportOptions
from layerzero_ckpt.formats.full.writer import ENDINGS, export_full
from layerzero_ckpt.formats.hf.adapter_writer import export_adapter
from layerzero_ckpt.formats.hf.writer import export_hf
from layerzero_ckpt.formats.megatron.writer import export_megatron
from layerzero_ckpt.formats.native.writer import export_native
from layerzero_ckpt.formats.torch_dist.writer import export_torch_dist
from layerzero_ckpt.io.locations import Location


@dataclass(frozen=True, kw_only=True)
class Target:
    """One value of --to.

    Attributes:
        name: The format's name in `discovery`.
        export: Plans the output. The planner of a single file also takes the file's name.
        options: The fields of `ExportOptions` that it takes, besides `part`.
        is_file: Whether the output is one file, and no folder.
        is_save_root: Whether the output is an iteration's folder and a tracker, as a training run writes them.
        is_tensor_set: Whether a part of the output is of use too. Otherwise it is loaded as a whole model.
        is_adapter: Whether the output is LoRA's adapters alone, to be loaded on top of their base.
        has_all_parts: Whether the output has the EMA and the optimizer too, unless --part chooses one.
    """

    name: str
    export: Callable[..., Export]
    options: tuple[str, ...] = ()
    is_file: bool = False
    is_save_root: bool = False
    is_tensor_set: bool = False
    is_adapter: bool = False
    has_all_parts: bool = False

    def check_request(self, destination: Location, options: ExportOptions) -> None:
        """Raise `UsageError` if an option, or the destination's name, does not suit this target."""
        for field in dataclasses.fields(options):
            is_given = getattr(options, field.name) != field.default
            if is_given and field.name not in ("part", *self.options):
                flag = "--" + field.name.replace("_", "-")
                takers = " or ".join(target.name for target in TARGETS.values() if field.name in target.options)
                raise UsageError(f"{flag} has no meaning for --to {self.name}, only for {takers}.")
        if self.is_file and not destination.name.endswith(ENDINGS):
            raise UsageError(
                f"{destination}: a full checkpoint's name must end in .safetensors or .pt.",
                remedy="For a folder, choose its format with --to.",
            )
        if not self.is_file and options.part not in (None, *WEIGHT_PARTS):
            raise UsageError(
                f"--to {self.name} takes --part model or ema. Only --to full writes {options.part!r} alone."
            )

    def plan(self, checkpoint: Checkpoint, options: ExportOptions, destination: Location) -> Export:
        """Check that a checkpoint can be written in this format, and list the files. Nothing is written yet."""
        if self.is_file:
            return self.export(checkpoint, options, destination.name)
        return self.export(checkpoint, options)


_TENSOR_OPTIONS = ("prefix", "dtype")
_SET_OPTIONS = (*_TENSOR_OPTIONS, "experts")
_MEGATRON_OPTIONS = (*_TENSOR_OPTIONS, "release", "transformer_impl", "like", "vocab_size", "keep_adapters")
_HF_OPTIONS = (*_TENSOR_OPTIONS, "like", "max_shard_size", "vocab_size", "ignore_argument")
_ALL = (
    Target(name=discovery.FULL, export=export_full, options=_SET_OPTIONS, is_file=True, is_tensor_set=True),
    Target(
        name=discovery.MEGATRON,
        export=export_megatron,
        options=(*_MEGATRON_OPTIONS, "tp", "pp", "ep", "experts", "expert_tp"),
        is_save_root=True,
    ),
    Target(
        name=discovery.TORCH_DIST,
        export=export_torch_dist,
        options=(*_MEGATRON_OPTIONS, "tp", "pp", "ep", "megatron_core", "ignore_argument"),
        is_save_root=True,
        has_all_parts=True,
    ),
    Target(
        name=discovery.DCP,
        export=export_dcp,
        options=(*_SET_OPTIONS, "trainer", "release"),
        is_tensor_set=True,
        has_all_parts=True,
    ),
    Target(name=discovery.HF, export=export_hf, options=_HF_OPTIONS),
    Target(
        name=discovery.PEFT,
        export=export_adapter,
        options=(*_TENSOR_OPTIONS, "like", "vocab_size", "ignore_argument"),
        is_adapter=True,
    ),
    Target(name=discovery.OURS, export=export_native, is_save_root=True, has_all_parts=True),
)
TARGETS = {target.name: target for target in _ALL}
