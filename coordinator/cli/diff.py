"""`fleetcheck diff`."""

from __future__ import annotations

import contextlib
from typing import Annotated

from typer import Argument, Exit, Option

from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.outputs.difference import Difference
from fleetcheck.coordinator.report.loading import load_report
from fleetcheck.coordinator.spec.policy import TOLERANCE, parse_tolerance


def diff(
    old: Annotated[str, Argument(metavar="OLD", help="A saved report, or - for stdin.")],
    new: Annotated[str, Argument(metavar="NEW", help="A later report.")],
    tolerance: Annotated[
        str, Option("--tolerance", metavar="SHARE", help="Hide smaller changes in measurements.")
    ] = f"{TOLERANCE:.0%}",
    everything: Annotated[bool, Option("--all", help="Show long lists in full.")] = False,
    exit_code: Annotated[bool, Option("--exit-code", help="Exit 1 if anything changed.")] = False,
) -> None:
    """Show what changed between two saved reports: nodes, statuses, facts, measurements."""
    try:
        share = parse_tolerance(tolerance)
    except ValueError as error:
        raise UsageError(f"--tolerance: {error}") from None
    difference = Difference(load_report(old), load_report(new), share)
    with contextlib.suppress(BrokenPipeError):
        print(difference.text(everything), end="", flush=True)
    raise Exit(int(exit_code and bool(difference)))
