"""`polykern build`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import polykern as pk
from polykern.cli.modules import Names, Source, kernels_of

_TARGETS = (
    "sse2, avx2, avx512, neon, cpu (this one), cuda, sm_NN, sm_90a (Hopper's own instructions), gfxNNN, "
    "spirv, opencl or opencl_cpu. May be given several times."
)


def command(
    source: Source,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The file to write.")],
    targets: Annotated[list[str] | None, typer.Option("--target", "-t", help=_TARGETS)] = None,
    names: Names = None,
    ir_only: Annotated[bool, typer.Option("--ir-only", help="Store no machine code.")] = False,
) -> None:
    """Compile a module's kernels into a bundle, by default for all common CPUs and GPUs."""
    from polykern.runtime.bundles.building import DEFAULT_TARGETS

    if ir_only and targets:
        raise typer.BadParameter("--ir-only takes no --target")
    if output.suffix == ".py":
        raise typer.BadParameter("the output would replace Python source: give it a name such as kernels.pkb")
    given = [name for listed in targets or DEFAULT_TARGETS for name in listed.split(",")]
    pk.build_bundle(kernels_of(source, names), output, [] if ir_only else given)
    if output.is_file():
        print(pk.load_bundle(output))
