"""The `polykern` command. Each subcommand is the function `command` of the module that has its name."""

from __future__ import annotations

import importlib

import typer

from polykern.cli.output import errors
from polykern.errors import Error, InternalError

COMMANDS = (
    "devices",
    "conform",
    "trace",
    "explain",
    "build",
    "inspect",
    "cache",
)


def application() -> typer.Typer:
    """A module may also have `SETTINGS`, which are its command's context settings."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Write a kernel once in Python; run it on the CPU or a GPU.")(lambda: None)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        app.command(name, context_settings=getattr(module, "SETTINGS", None))(module.command)
    return app


def main() -> None:
    """Exit with 0 on success, 1 on a failure and 2 on wrong usage."""
    try:
        application()(prog_name="polykern")
    except InternalError:
        raise
    except (Error, OSError) as error:
        errors.print(f"error: {error}", soft_wrap=True)
        raise SystemExit(1) from None
