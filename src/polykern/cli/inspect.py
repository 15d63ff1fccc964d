"""`polykern inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import polykern as pk


def command(bundle: Annotated[Path, typer.Argument(help="A file that `polykern build` wrote.")]) -> None:
    """Verify a bundle's checksum, and list its kernels, signatures and targets."""
    print(pk.load_bundle(bundle))
