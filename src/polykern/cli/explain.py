"""`polykern explain`."""

from __future__ import annotations

from typing import Annotated

import typer

from polykern.cli.modules import Names, Source, kernels_of


def command(
    source: Source,
    names: Names = None,
    target: Annotated[str, typer.Option("--target", "-t", help="As for `polykern build`.")] = "cpu",
) -> None:
    """Show what the compiler makes of a module's kernels, for their examples or annotations."""
    from polykern.compiler import build
    from polykern.runtime.bundles.examples import examples_of

    machine = build.named_target(target)
    for kernel in dict.fromkeys(kernels_of(source, names).values()):
        for example in examples_of(kernel):
            print(build.explain(example.trace, machine, example.words))
