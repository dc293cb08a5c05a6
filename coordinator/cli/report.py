"""`fleetcheck report`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Exit

from fleetcheck.coordinator.cli import options
from fleetcheck.coordinator.outputs.delivery import Delivery
from fleetcheck.coordinator.report.loading import load_report


@options.with_outputs
def report(
    file: Annotated[str, Argument(metavar="FILE", help="A saved report, or - for stdin.")],
    **outputs: str | None,
) -> None:
    """Write a saved report in any format. Exits with its run's code, or 2 if it is unreadable."""
    saved = load_report(file)
    raise Exit(Delivery(outputs, [file]).deliver(saved))
