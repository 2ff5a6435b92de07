"""layerzero-ckpt verify: check every byte of a checkpoint."""

from layerzero_ckpt.cli.output import ITERATION_FLAG, Iteration, Json, Source, say, say_json


def run(source: Source, iteration: Iteration = None, as_json: Json = False) -> None:
    """Check every byte of a checkpoint, and list every problem."""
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
