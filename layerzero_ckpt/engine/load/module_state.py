"""The load of what modules keep besides parameters and buffers: `_extra_state`, and their own state dicts' entries."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from layerzero_ckpt.engine.load.options import LoadOptions
from layerzero_ckpt.engine.load.report import LoadReport
from layerzero_ckpt.errors import Mismatch
from layerzero_ckpt.formats.checkpoint import Checkpoint
from layerzero_ckpt.messages import format_list
from layerzero_ckpt.models.extra_state import EXTRA_STATE, is_empty
from layerzero_ckpt.serialization.values import content_checksum, encode
from layerzero_ckpt.sharding.index import MODEL
from layerzero_ckpt.state import module_state
from layerzero_ckpt.state.local_tensor import LocalModelState
from layerzero_ckpt.state.module_state import CustomModule


def read_module_state(model: LocalModelState, checkpoints: Sequence[Checkpoint]) -> dict[str, object]:
    """Return the stored values for this model's modules, by name, each from the first checkpoint that has it."""
    stored: dict[str, object] = {}
    for checkpoint in checkpoints:
        wanted = set(model.extra_state)
        for custom in model.custom_modules:
            wanted.update(_names_within(custom, checkpoint.extra_state_names))
            # A state dict that was saved whole has such an entry among its tensors.
            for key in custom.entries:
                name = custom.prefix + key
                if name in checkpoint.tensors[MODEL] and name not in stored:
                    stored[name] = checkpoint.read(name)
        stored.update(checkpoint.extra_state(wanted - stored.keys()))
    return stored


@dataclass(frozen=True, eq=False)
class ModuleStateLoad:
    """The stored values, by name, for one model's modules."""

    model: LocalModelState
    stored: Mapping[str, object]

    def check(self, options: LoadOptions, report: LoadReport, *, strict: bool) -> None:
        """Report what does not fit. With `strict`, a module's `_extra_state` that is not stored is a problem."""
        for name, (_, module) in self.model.extra_state.items():
            if name in self.stored:
                if type(module).set_extra_state is nn.Module.set_extra_state:
                    report.problem("extra state of a module that has no set_extra_state (give it one)", name)
            elif strict and not options.excuses(name) and not is_empty(module.get_extra_state()):
                remedy = f"to go on without them: {options.flags.allow_missing}"
                report.problem(f"missing from the checkpoint ({remedy})", name)
        for custom in self.model.custom_modules:
            for key, value in custom.entries.items():
                name = custom.prefix + key
                if name not in self.stored and not options.excuses(name) and not is_empty(value):
                    report.warning("These entries of a module's state dict are not stored, and stay as they are", name)

    def before_weights(self) -> None:
        """Restore the custom entries. load_state_dict() also writes the weights, so it must not come after ours.

        Raises:
            Mismatch: A module's load_state_dict() refuses them.
        """
        for custom in self.model.custom_modules:
            differing = self._differing(custom, custom.entries)
            if not differing:
                continue
            try:
                module_state.load_entries(custom.module, differing)
            except RuntimeError as error:
                owner = type(custom.module).__name__
                raise Mismatch(
                    f"{owner}.load_state_dict() does not take its stored {format_list(differing)}: {error}"
                ) from error

    def after_weights(self, options: LoadOptions) -> None:
        """Restore the extra state. Raise `Mismatch` if a module has passed over one of its custom entries."""
        for name, (_, module) in self.model.extra_state.items():
            if name in self.stored:
                module.set_extra_state(self.stored[name])
        for custom in self.model.custom_modules:
            if not _names_within(custom, self.stored):
                continue
            lost = self._differing(custom, module_state.added_entries(custom.module))
            lost = {key: value for key, value in lost.items() if not options.excuses(custom.prefix + key)}
            if lost:
                owner = type(custom.module).__name__
                raise Mismatch(
                    f"{owner}.load_state_dict() has not restored its stored {format_list(lost)}.",
                    remedy=f"Have it take them, or to give them up: {options.flags.allow_missing}.",
                )

    def _differing(self, custom: CustomModule, present: Mapping[str, object]) -> dict[str, object]:
        differing = {}
        for name in _names_within(custom, self.stored):
            key = name.removeprefix(custom.prefix)
            if content_checksum(encode(present.get(key), name)) != content_checksum(encode(self.stored[name], name)):
                differing[key] = self.stored[name]
        return differing


def _names_within(custom: CustomModule, names: Collection[str]) -> list[str]:
    return [name for name in names if name.startswith(custom.prefix) and not name.endswith(EXTRA_STATE)]
