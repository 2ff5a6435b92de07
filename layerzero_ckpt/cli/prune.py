"""layerzero-ckpt prune"""

from typing import Annotated, Any

import typer

from ..errors import CorruptCheckpoint, Mismatch, UsageError, human_size, log
from .listing import Root, size_of
from .output import Json, say, say_json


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
    from ..engine.retention import History, KeepEvery, KeepLast, Policy
    from ..formats import discovery, verifying
    from ..storage import commit
    from ..storage.locations import locate

    keep: list[Policy] = [KeepLast(keep_last)] if keep_last else []
    for text in keep_every or ():
        if not all(number.isdecimal() for number in text.split(":", 1)):
            raise UsageError(f"--keep-every takes K or K:N, such as 1000 or 1000:5, not {text!r}.")
        keep.append(KeepEvery(*map(int, text.split(":"))))
    if not keep:
        raise UsageError("Say what to keep: --keep-last N, --keep-every K, or both.")
    history = History(locate(root))
    if not (entry := history.root.stat()):
        raise Mismatch(f"{history.root} does not exist.")
    if not entry.is_folder or discovery.format_of(history.root) not in (discovery.UNKNOWN, discovery.UNFINISHED):
        raise UsageError(f"{history.root} is one checkpoint, not a save root. Pass the folder that holds iter_*.")

    if doomed := history.expendable(keep):
        for save in reversed(history.line()):
            if not (problems := verifying.all_problems(discovery.Found(save.folder, discovery.OURS))):
                doomed = [other for other in doomed if other.identity != save.identity]
                break
            log.warning("%s is damaged, so an earlier checkpoint stays: %s", save.folder, problems[0])
        else:
            raise CorruptCheckpoint(f"No checkpoint in {history.root} passes verification, so nothing was deleted.")
    gone: list[dict[str, Any]] = [
        {"iteration": s.identity.iteration, "path": str(s.folder), "size": size_of(s.folder)} for s in doomed
    ]
    paths = {str(save.folder) for save in doomed}
    kept = [tag for tag, folder in discovery.folders(history.root).items() if str(folder) not in paths]
    for save, row in zip(doomed, gone):
        if not dry_run:
            commit.delete_checkpoint(save.folder)
        if not as_json:
            say(f"{'Would delete' if dry_run else 'Deleted'} {save.folder} ({human_size(row['size'])})")
    if as_json:
        say_json({"dry_run": dry_run, "deleted": gone, "kept": kept})
    else:
        say(f"Kept: {', '.join(map(str, kept)) or 'nothing'}. Checkpoints of other tools are never deleted.")
