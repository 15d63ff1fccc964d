"""`polykern trace`."""

from __future__ import annotations

import atexit
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

SETTINGS = {"allow_interspersed_args": False}


def command(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python program.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Passed to it.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The timeline.")] = Path(
        "polykern-trace.json"
    ),
) -> None:
    """Run a program, write a timeline that Perfetto opens, and print the times of its kernels.

    Options come before SCRIPT; all that follows it is the program's. The exit status is the program's.
    """
    from polykern.runtime.layers.environment import SummarizedTrace

    if output.exists() and output.samefile(script):
        raise typer.BadParameter("the timeline would replace the program", param_hint="--output")
    atexit.register(SummarizedTrace(output).start().stop)  # The program's threads may outlast its last line.
    sys.argv[:] = [str(script), *(arguments or ())]
    sys.path[0] = str(script.resolve().parent)
    try:
        runpy.run_path(path := os.path.abspath(script), run_name="__main__")
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.last_value = error  # as Python does; the trace then does not wait for interrupted work
        raise typer.Exit(130 if isinstance(error, KeyboardInterrupt) else 1) from None
