"""Recipes pass --finetune or --no-load-optim for a first start. At a restart, those throw the progress away."""

from __future__ import annotations

from contextlib import suppress

from layerzero_ckpt.errors import CheckpointError, treat_as_corrupt
from layerzero_ckpt.formats import discovery
from layerzero_ckpt.formats.discovery import CheckpointRef
from layerzero_ckpt.formats.local_record import Sighting, judge
from layerzero_ckpt.formats.metadata import CheckpointMetadata
from layerzero_ckpt.formats.native.manifest import Manifest
from layerzero_ckpt.io.locations import Location, locate
from layerzero_ckpt.megatron import versions
from layerzero_ckpt.megatron.flags import STEP_FLAG
from layerzero_ckpt.megatron.request import LoadRequest
from layerzero_ckpt.messages import log


def warn_of_lost_progress(save: str | None, request: LoadRequest | None) -> None:
    """Warn if --save holds more progress than the run takes. `request` is its resume, if that has found anything."""
    if not save:
        return
    root = locate(save)
    saved = _latest_local_save(root, request) or _latest_save(root)
    if saved is None or not saved.iteration:
        return
    keeps_optimizer = saved.has_optimizer
    if request is None or request.is_fresh or _is_behind(request.ref, root, saved.iteration):
        log.warning(
            "THIS RUN STARTS OVER. --save %s already holds iteration %d, and new saves will replace the old ones. "
            "To go on from there, stop now, and pass --load %s without %s. "
            "A base model belongs in --pretrained-checkpoint.",
            root,
            saved.iteration,
            root,
            _blockers(keeps_optimizer=keeps_optimizer),
        )
    elif keeps_optimizer and not request.flags.load_optim and str(request.ref.root) == str(root):
        log.warning(
            "THE OPTIMIZER STARTS OVER. %s holds its state and the learning-rate schedule, and --no-load-optim drops "
            "them. To go on exactly, stop now, and leave out --no-load-optim and --no-load-rng.",
            request.ref.location,
        )


def _is_behind(ref: CheckpointRef, root: Location, iteration: int) -> bool:
    """Whether it is an earlier checkpoint from elsewhere. MindSpeed-LLM's converter calls its output iteration 1."""
    if ref.format in (discovery.HF, discovery.FULL):  # an exported model has no run to resume
        return True
    is_own = str(ref.location).startswith(f"{root}/") or str(ref.root) == str(root)
    return not is_own and isinstance(ref.tag, int) and ref.tag < iteration


def _blockers(*, keeps_optimizer: bool) -> str:
    """The flags that a resume must do without."""
    flags = ["--enable-hf2mg-convert"] if getattr(versions.get_args(), "enable_hf2mg_convert", False) else []
    flags.append("--finetune")
    if keeps_optimizer:
        flags += ["--no-load-optim", "--no-load-rng"]
    *others, last = flags
    return f"{', '.join(others)} and {last}" if others else last


def _latest_local_save(root: Location, request: LoadRequest | None) -> CheckpointMetadata | None:
    """None also if the resume has looked for it on the nodes, and has said that it is lost."""
    flags = versions.checkpoint_flags()
    was_sought = flags.load and str(locate(flags.load)) == str(root)
    was_found = request and str(request.ref.root) == str(root)
    if not flags.local_folder or (was_sought and not was_found):
        return None
    with suppress(CheckpointError):
        if record := judge(root, [Sighting.of(root)]).record:
            return CheckpointMetadata(iteration=record.save.iteration, has_optimizer=flags.save_optim)
    return None


def _latest_save(root: Location) -> CheckpointMetadata | None:
    try:
        ref = discovery.find(root, None, STEP_FLAG, warn=False)
        if ref is None or ref.format != discovery.OURS:
            return None
        manifest = Manifest.read(ref.location)
        with treat_as_corrupt(ref.location):
            return CheckpointMetadata.from_about(manifest.about, manifest.identity)
    except CheckpointError:  # nothing there that a resume could take
        return None
