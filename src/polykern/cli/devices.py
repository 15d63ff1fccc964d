"""`polykern devices`."""

from __future__ import annotations

import json
from enum import Enum, Flag
from typing import Annotated, Any

import typer

from polykern.cli.output import console, print_table
from polykern.runtime.devices import _search as search
from polykern.runtime.display import DEVICE_COLUMNS, device_row


def command(
    selector: Annotated[str | None, typer.Argument(help="Such as gpu or cuda:0.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every field, as JSON.")] = False,
) -> None:
    """List the devices, best first, and say why each other backend has none."""
    found, reasons = search(selector)
    absent = {name: why for name, why in reasons.items() if all(d.backend != name for d in found)}
    if as_json:
        listed = [{"device": str(d), "backend": d.backend, **_plain(d.info)} for d in found]
        print(json.dumps({"devices": listed, "absent": absent}, indent=2, default=str))
    else:
        if found:
            print_table(DEVICE_COLUMNS, map(device_row, found))
        for name, why in absent.items():
            console.print(f"{name}: {why}", soft_wrap=True)
    if not found:
        raise typer.Exit(1)


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _plain(field) for name, field in value._asdict().items()}
    if isinstance(value, Flag):
        return [member.name for member in value]
    return value.name if isinstance(value, Enum) else value
