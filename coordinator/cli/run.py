"""`fleetcheck run`."""

from __future__ import annotations

import signal
import sys

import typer

from fleetcheck.coordinator.audit.run import Target, audit
from fleetcheck.coordinator.cli import options
from fleetcheck.coordinator.commands.signals import stop_on
from fleetcheck.coordinator.outputs.delivery import Delivery
from fleetcheck.coordinator.outputs.progress import progress


@options.with_outputs
def run(
    spec: options.OptionalSpecFile = None,
    model: options.Model = None,
    address: options.Address = None,
    local: options.Local = False,
    level: options.LevelCap = None,
    only: options.Only = None,
    nodes: options.Nodes = None,
    max_parallel: options.MaxParallel = None,
    baseline: options.Baseline = None,
    **outputs: str | None,
) -> None:
    """Run one audit. Exits 0 on pass, 1 on fail, 2 on bad input, 3 if it could not check."""
    plan = options.plan_from(spec, model, level, only, nodes, max_parallel, baseline)
    target = Target(address, local)
    delivery = Delivery(outputs, map(options.as_input, (spec, model, baseline)))
    with stop_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as stop:
        with progress(sys.stderr) as watcher:
            report = audit(plan, target, watcher, stop)
        raise typer.Exit(delivery.deliver(report))
