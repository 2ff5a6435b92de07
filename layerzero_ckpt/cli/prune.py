"""layerzero-ckpt prune: apply retention policies to a save root."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from layerzero_ckpt.cli.listing import Root, size_of
from layerzero_ckpt.cli.output import Json, say, say_json
from layerzero_ckpt.errors import CorruptCheckpoint, Mismatch, StorageError, UsageError
from layerzero_ckpt.messages import human_size, log

if TYPE_CHECKING:
    from layerzero_ckpt.io.locations import Location
    from layerzero_ckpt.run.history import History, Save
    from layerzero_ckpt.run.retention import Policy


def run(
    root: Root,
    keep_last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep the last N saves.")] = None,
    keep_every: Annotated[
        list[str] | None,
        typer.Option(metavar="K[:N]", help="Keep the multiples of K, or the last N of those. May be repeated."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    as_json: Json = False,
) -> None:
    """Delete the checkpoints that no policy keeps. The newest good one is verified first, and always stays."""
    from layerzero_ckpt.formats import save_roots
    from layerzero_ckpt.formats.native import commit
    from layerzero_ckpt.io.stores import locate
    from layerzero_ckpt.run.history import History

    policies = _parse_policies(keep_last, keep_every or [])
    location = locate(root)
    _require_save_root(location)
    history = History(location)
    expendable = _expendable(history, policies)
    expendable_paths = {str(save.folder) for save in expendable}
    kept = [tag for tag, folder in save_roots.folders(location).items() if str(folder) not in expendable_paths]
    verb = "Would delete" if dry_run else "Deleted"
    deleted = []
    failed = []
    for save in expendable:
        try:
            size = size_of(save.folder)
            if not dry_run and not commit.delete_checkpoint(save.folder, save.identity):
                continue
        except StorageError as error:
            log.error("%s stays: %s", save.folder, error)
            failed.append({"iteration": save.identity.iteration, "path": str(save.folder), "error": str(error)})
            continue
        deleted.append({"iteration": save.identity.iteration, "path": str(save.folder), "size": size})
        if not as_json:
            say(f"{verb} {save.folder} ({human_size(size)})")
    if as_json:
        say_json({"dry_run": dry_run, "deleted": deleted, "kept": kept, "failed": failed})
    else:
        kept_list = ", ".join(map(str, kept)) or "nothing"
        say(f"Kept: {kept_list}. Bases, and the checkpoints of other runs and tools, are never deleted.")
    if failed:
        raise SystemExit(1)


def _expendable(history: History, policies: list[Policy]) -> list[Save]:
    """Find the checkpoints that may be deleted.

    Verifying takes long, and a live job may rewind meanwhile. So the policies are asked before and after it.
    """
    before = {save.identity for save in history.prunable(policies)}
    if not before:
        return []
    before.discard(_newest_good_save(history).identity)
    return [save for save in history.prunable(policies) if save.identity in before]


def _parse_policies(keep_last: int | None, keep_every: list[str]) -> list[Policy]:
    from layerzero_ckpt.run.retention import KeepEvery, KeepLast

    policies: list[Policy] = []
    if keep_last:
        policies.append(KeepLast(keep_last))
    for text in keep_every:
        numbers = text.split(":", 1)
        if not all(number.isdecimal() for number in numbers):
            raise UsageError(f"--keep-every takes K or K:N, such as 1000 or 1000:5, not {text!r}.")
        policies.append(KeepEvery(*map(int, numbers)))
    if not policies:
        raise UsageError("Say what to keep: --keep-last N, --keep-every K, or both.")
    return policies


def _require_save_root(location: Location) -> None:
    from layerzero_ckpt.formats import discovery

    entry = location.stat()
    if not entry:
        location.refuse_dead_link()
        raise Mismatch(f"{location} does not exist.")
    if not entry.is_folder or discovery.format_of(location) not in (discovery.UNKNOWN, discovery.UNFINISHED):
        raise UsageError(f"{location} is one checkpoint, not a save root.", remedy="Pass the folder that holds iter_*.")


def _newest_good_save(history: History) -> Save:
    """Verify the run's saves from the newest back, and return the first that has no problem."""
    from layerzero_ckpt.formats import discovery, verification

    for save in reversed(history.lineage()):
        ref = discovery.CheckpointRef(save.folder, discovery.OURS, save_id=save.identity.save_id)
        problems = verification.all_problems(ref)
        if not problems:
            return save
        log.warning("%s is damaged, so an earlier checkpoint stays: %s", save.folder, problems[0])
    raise CorruptCheckpoint(f"No checkpoint in {history.root} passes verification, so nothing was deleted.")
