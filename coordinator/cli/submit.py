"""`fleetcheck submit`."""

from __future__ import annotations

import os
import signal
from typing import Annotated

import typer

from fleetcheck.checks.lib.text import printable
from fleetcheck.coordinator.cli import options
from fleetcheck.coordinator.commands.signals import stop_on
from fleetcheck.coordinator.commands.submit.submission import audit_as_job
from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.log import log
from fleetcheck.coordinator.outputs.delivery import Delivery

Url = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="URL",
        help="The cluster's dashboard. Default: RAY_API_SERVER_ADDRESS, else RAY_ADDRESS.",
    ),
]
Python = Annotated[str, typer.Option(metavar="PATH", help="The interpreter of Ray on the head.")]


def _dashboard(given: str | None) -> str:
    inherited = os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS", "")
    url = inherited if given is None else given
    if not url.startswith(("http://", "https://")):
        found = f", not {url}" if url else ""
        raise UsageError(f"--address takes the dashboard's URL, such as http://HEAD:8265{found}")
    return url.rstrip("/")


def _say(line: str) -> None:
    log(printable(line))


@options.with_outputs
def submit(
    spec: options.OptionalSpecFile = None,
    address: Url = None,
    python: Python = "python",
    model: options.Model = None,
    level: options.LevelCap = None,
    only: options.Only = None,
    nodes: options.Nodes = None,
    max_parallel: options.MaxParallel = None,
    baseline: options.Baseline = None,
    **outputs: str | None,
) -> None:
    """Run the audit as a Ray job, write its outputs here, and exit with its own code."""
    plan = options.plan_from(spec, model, level, only, nodes, max_parallel, baseline=baseline)
    url = _dashboard(address)
    delivery = Delivery(outputs, [options.as_input(spec), options.as_input(baseline)])
    with stop_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as stop:
        raise typer.Exit(delivery.deliver(audit_as_job(plan, url, python, _say, stop)))
