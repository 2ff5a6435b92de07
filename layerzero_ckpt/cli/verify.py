"""layerzero-ckpt verify: check every byte of a checkpoint."""

from typing import Annotated

import typer

from layerzero_ckpt.cli.output import ITERATION_FLAG, Iteration, Json, Source, say, say_json
from layerzero_ckpt.errors import UsageError

All = Annotated[bool, typer.Option("--all", help="Check every iteration of a root.")]


def run(source: Source, iteration: Iteration = None, every: All = False, as_json: Json = False) -> None:
    """Check every byte of a checkpoint, and list every problem."""
    if every and iteration is not None:
        raise UsageError("--all and --iteration contradict each other.", remedy="Drop one.")
    if every:
        _verify_all(source, as_json)
    else:
        _verify_one(source, iteration, as_json)


def _verify_all(source: str, as_json: bool) -> None:
    from layerzero_ckpt.formats import verification
    from layerzero_ckpt.io.stores import locate

    checked = []
    for location, problems in verification.problems_in_root(locate(source), ITERATION_FLAG):
        checked.append({"path": str(location), "ok": not problems, "problems": problems})
        if not as_json:
            say("\n".join([f"{location}: {'BAD' if problems else 'OK'}", *problems]))
    is_ok = all(result["ok"] for result in checked)
    if as_json:
        say_json({"ok": is_ok, "checkpoints": checked})
    if not is_ok:
        raise SystemExit(1)


def _verify_one(source: str, iteration: int | None, as_json: bool) -> None:
    from layerzero_ckpt.formats import discovery, registry, verification
    from layerzero_ckpt.io.stores import locate

    ref = registry.require(locate(source), iteration, ITERATION_FLAG)
    problems = verification.all_problems(ref)
    if not problems and ref.root is None and iteration is not None:
        registry.check_iteration(registry.open_ref(ref), ref, iteration)
    advice = registry.recovery_hint(ref, ITERATION_FLAG) if problems else None
    if as_json:
        path = str(ref.location)
        say_json({"path": path, "format": ref.format, "ok": not problems, "problems": problems, "advice": advice})
    elif problems:
        say("\n".join([*problems, str(advice)]))
    elif ref.format in (discovery.HF, discovery.PEFT) or ref.location.name.endswith(".safetensors"):
        say(f"{ref.location}: complete and well-formed. Safetensors files have no checksums to verify.")
    elif ref.format in (discovery.TRAINER, discovery.SWIFT, discovery.VERL):
        say(f"{ref.location}: OK, every checksum holds. Any safetensors files in it have none.")
    else:
        say(f"{ref.location}: OK, every checksum holds.")
    if problems:
        raise SystemExit(1)
