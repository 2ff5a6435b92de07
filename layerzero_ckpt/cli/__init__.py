"""The layerzero-ckpt command. Modules here import torch only inside commands, so that --help is instant."""

from collections.abc import Callable
from typing import Annotated

import typer

from layerzero_ckpt.cli import convert, copy, diff, doctor, examples, inspect, listing, prune, recipes, verify
from layerzero_ckpt.cli.output import guarded, say, show_warnings

_PROGRAM = "layerzero-ckpt"
_COMMANDS: dict[str, Callable[..., None]] = {
    "convert": convert.run,
    "copy": copy.run,
    "list": listing.run,
    "inspect": inspect.run,
    "verify": verify.run,
    "diff": diff.run,
    "prune": prune.run,
    "doctor": doctor.run,
    "recipes": recipes.run,
}


def build() -> typer.Typer:
    """Build the command-line application, with all of its commands."""
    app = typer.Typer(
        name=_PROGRAM,
        help="Convert, check and look at training checkpoints. Exit status: 0 fine, 1 a bad checkpoint or a "
        "difference, 2 bad usage.",
        epilog=examples.OF_PROGRAM,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Typer's rich help shows each switch as if it took a value of the type <bool>
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_before_any_command)
    for name, command in _COMMANDS.items():
        summary = (command.__doc__ or "").partition(". ")[0].rstrip(".")
        app.command(name, short_help=f"{summary}.", epilog=examples.OF_COMMAND[name])(guarded(command))
    return app


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    build()(prog_name=_PROGRAM)


def _print_version(requested: bool) -> None:
    if requested:
        version = doctor.installed_version(_PROGRAM) or "(not installed)"
        say(f"{_PROGRAM} {version}")
        raise typer.Exit


def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    show_warnings()
