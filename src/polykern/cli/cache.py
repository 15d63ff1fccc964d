"""`polykern cache`."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

import typer
from rich.filesize import decimal

from polykern import store


class Action(StrEnum):
    WHERE = "where"
    SIZE = "size"
    CLEAR = "clear"


def command(
    action: Annotated[Action | None, typer.Argument(help="By default, where and size.")] = None,
) -> None:
    """Show where compiled code is kept and how much there is, or remove it."""
    if action in (None, Action.WHERE):
        print(store.location())
    if action is not Action.WHERE:
        count, size = store.usage()
        if action is Action.CLEAR:
            store.clear()
            print("removed", end=" ")
        print(f"{count} {'entry' if count == 1 else 'entries'}, {decimal(size)}")
