"""layerzero-ckpt verify"""

from .output import ITERATION_FLAG, Iteration, Json, Source, say, say_json


def run(source: Source, iteration: Iteration = None, as_json: Json = False) -> None:
    """Check every byte of a checkpoint, and list every problem."""
    from ..formats import discovery, opening, verifying
    from ..storage.locations import locate

    found = opening.require(locate(source), iteration, ITERATION_FLAG)
    problems = verifying.all_problems(found)
    if not problems and found.root is None and iteration is not None:
        opening.check_iteration(opening.open_found(found), found, iteration)
    advice = opening.advice(found, ITERATION_FLAG) if problems else None
    if as_json:
        say_json(
            {
                "path": str(found.location),
                "format": found.format,
                "ok": not problems,
                "problems": problems,
                "advice": advice,
            }
        )
    elif problems:
        say("\n".join([*problems, str(advice)]))
    elif found.format == discovery.HF or found.location.name.endswith(".safetensors"):
        say(f"{found.location}: complete and well-formed. Safetensors files have no checksums to verify.")
    else:
        say(f"{found.location}: OK, every checksum holds.")
    if problems:
        raise SystemExit(1)
