"""`fleetcheck submit`."""

from __future__ import annotations

from typing import Annotated

import typer

from fleetcheck.coordinator.cli import options
from fleetcheck.coordinator.commands.planning import load_plan
from fleetcheck.coordinator.commands.submit.submission import submit_audit
from fleetcheck.coordinator.outputs.delivery import Delivery
from fleetcheck.coordinator.spec.default_plan import Served

Url = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="URL",
        help="The cluster's dashboard. Default: RAY_API_SERVER_ADDRESS, else RAY_ADDRESS.",
    ),
]
Python = Annotated[str, typer.Option(metavar="PATH", help="The Python that runs Ray on the head.")]


@options.with_outputs
def submit(
    spec: options.OptionalSpecFile = None,
    address: Url = None,
    python: Python = "python",
    model: options.Model = None,
    launch: options.Launch = None,
    endpoint: options.Endpoint = None,
    level: options.LevelCap = None,
    only: options.Only = None,
    nodes: options.Nodes = None,
    max_parallel: options.MaxParallel = None,
    baseline: options.Baseline = None,
    **outputs: str | None,
) -> None:
    """Run the audit as a Ray job, write its outputs here, and exit with the audit's code."""
    served = Served(model=model, launch=launch, endpoint=endpoint)
    plan = load_plan(spec, served, level, only, nodes, max_parallel, baseline)
    raise typer.Exit(submit_audit(plan, address, python, Delivery(outputs, [spec, baseline])))
