"""The layerzero-ckpt command. Modules here import torch only inside commands, so that --help is instant."""

from collections.abc import Callable

import typer

from . import convert, diff, doctor, inspect, listing, prune, verify
from .output import guarded, show_warnings


def build() -> typer.Typer:
    app = typer.Typer(
        name="layerzero-ckpt",
        help="Convert, check and look at training checkpoints. Exit status: 0 fine, 1 a bad checkpoint or a "
        "difference, 2 bad usage.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(show_warnings)
    commands: dict[str, Callable[..., None]] = {
        "convert": convert.run,
        "list": listing.run,
        "inspect": inspect.run,
        "verify": verify.run,
        "diff": diff.run,
        "prune": prune.run,
        "doctor": doctor.run,
    }
    for name, command in commands.items():
        app.command(name)(guarded(command))
    return app


def main() -> None:
    build()(prog_name="layerzero-ckpt")
