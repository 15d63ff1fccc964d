"""`polykern conform`."""

from __future__ import annotations

import faulthandler
import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from polykern.cli.output import console
from polykern.runtime.devices import Device, device, devices

if TYPE_CHECKING:
    from polykern.conformance import Case


def command(
    selector: Annotated[str | None, typer.Argument(help="Such as gpu or cuda:0; by default, all.")] = None,
    match: Annotated[str, typer.Option("--match", "-k", help="Only cases with this in their names.")] = "",
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Name each case as it starts.")] = False,
) -> None:
    """Check that devices do all that polykern promises. The exit status is 1 if any case fails."""
    from polykern import conformance

    cases = [case for case in conformance.cases() if match in case.name]
    if not cases:
        raise typer.BadParameter(f"no case has {match!r} in its name", param_hint="--match")
    if sys.__stderr__:
        faulthandler.enable(sys.__stderr__)  # An adapter may crash the process.
    passed = [_check(found, cases, verbose) for found in devices(selector) or [device(selector)]]
    if not all(passed):
        raise typer.Exit(1)


def _check(found: Device, cases: list[Case], verbose: bool) -> bool:
    from polykern.conformance import Outcome, run

    console.print(f"{found} ({found.name})", soft_wrap=True)
    outcomes, reasons = Counter[Outcome](), Counter[str]()
    for case in cases:
        if verbose:
            console.print(f"  {case.name}", soft_wrap=True)
        outcome, detail = run(case, found)
        outcomes[outcome] += 1
        if outcome is Outcome.FAILED:
            console.print(f"  FAILED {case.name}\n{detail}", soft_wrap=True)
        elif detail:
            reasons[f"{outcome.value}: {detail}"] += 1
    for reason, count in reasons.items():
        console.print(f"  {count} {reason}", soft_wrap=True)
    console.print(
        f"{found}: " + ", ".join(f"{outcomes[each]} {each.value}" for each in Outcome), soft_wrap=True
    )
    return not outcomes[Outcome.FAILED]
