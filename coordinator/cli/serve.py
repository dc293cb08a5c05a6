"""`fleetcheck serve`."""

from __future__ import annotations

import signal
from typing import Annotated

from typer import Option

from fleetcheck.checks.units import parse_seconds
from fleetcheck.coordinator.audit.run import Target
from fleetcheck.coordinator.cli import options
from fleetcheck.coordinator.commands.serve.loop import Monitor
from fleetcheck.coordinator.commands.serve.server import serving
from fleetcheck.coordinator.commands.signals import stop_on
from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.fleet.cluster.address import choose_address
from fleetcheck.coordinator.log import log
from fleetcheck.coordinator.plan import Plan

Listen = Annotated[str, Option(metavar="HOST:PORT", help="Where to serve; 0.0.0.0 for everyone.")]
Every = Annotated[str, Option(metavar="TIME", help="From the start of one round to the next.")]
Remember = Annotated[
    str, Option(metavar="TIME", help="How long a node that vanished undrained shows as missing.")
]
LevelCap = Annotated[
    str, Option("--level", metavar="quick|standard|deep", help="Skip checks above this level.")
]


def _seconds(flag: str, written: str) -> float:
    try:
        return parse_seconds(written)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def serve(
    spec: options.OptionalSpecFile = None,
    listen: Listen = "127.0.0.1:9844",
    every: Every = "5m",
    remember: Remember = "1h",
    model: options.Model = None,
    address: options.Address = None,
    local: options.Local = False,
    level: LevelCap = "quick",
    only: options.Only = None,
    nodes: options.Nodes = None,
    max_parallel: options.MaxParallel = None,
    baseline: options.Baseline = None,
) -> None:
    """Repeat the audit; serve /metrics, /report.json, /healthz and /. SIGHUP reloads the spec."""

    def load() -> Plan:
        return options.plan_from(spec, model, level, only, nodes, max_parallel, baseline=baseline)

    if not (interval := _seconds("--every", every)):
        raise UsageError("--every must be above zero")
    target = Target(address, local)
    if not local:
        # Chosen once: if that cluster stops, later rounds must not fall back to this machine.
        target = Target(choose_address(address))
    monitor = Monitor(load, target, interval, _seconds("--remember", remember))
    signal.signal(signal.SIGHUP, lambda *_: setattr(monitor, "reload_wanted", True))
    with stop_on(signal.SIGINT, signal.SIGTERM) as stop, serving(listen, monitor.pages) as url:
        log(f"serving on {url}")
        monitor.run(stop)
