"""layerzero-ckpt copy: copy a checkpoint or a root to another disk or store."""

from typing import Annotated

import typer

from layerzero_ckpt.cli.listing import size_of
from layerzero_ckpt.cli.output import ITERATION_FLAG, Json, Source, progress, say, say_json
from layerzero_ckpt.messages import human_size


def run(
    source: Source,
    destination: Annotated[
        str, typer.Argument(metavar="DESTINATION", help="The root to copy iterations into, or else the copy's path.")
    ],
    iteration: Annotated[int | None, typer.Option(min=0, metavar="N", help="Of a root, only this iteration.")] = None,
    as_json: Json = False,
) -> None:
    """Copy a checkpoint or a root byte for byte, and verify it. After a break, the same command goes on."""
    from layerzero_ckpt.formats import registry
    from layerzero_ckpt.io.stores import locate
    from layerzero_ckpt.run import root_copy

    chosen = registry.require(locate(source), iteration, ITERATION_FLAG)
    if chosen.root is None and iteration is not None:
        registry.check_iteration(registry.open_ref(chosen), chosen, iteration)
    refs = root_copy.choose_checkpoints(chosen, whole_root=iteration is None)
    with progress("Copying", sum(size_of(ref.location) for ref in refs)) as advance:
        outcomes = root_copy.copy(refs, chosen, locate(destination), advance, whole_root=iteration is None)

    is_ok = not any(outcome.problem for outcome in outcomes)
    if as_json:
        say_json({"ok": is_ok, "copies": [outcome._asdict() for outcome in outcomes]})
    else:
        for outcome in outcomes:
            if outcome.problem:
                say(f"{outcome.source} is NOT copied: {outcome.problem}")
            else:
                say(f"{outcome.path}: verified, {human_size(outcome.written)} written.")
    if not is_ok:
        raise SystemExit(1)
