"""`fleetcheck run`: one audit."""

from __future__ import annotations

from fleetcheck.coordinator.audit.run import Target, audit
from fleetcheck.coordinator.commands.signals import STOP_SIGNALS, stop_on
from fleetcheck.coordinator.outputs.delivery import Delivery
from fleetcheck.coordinator.outputs.progress import progress
from fleetcheck.coordinator.plan import Plan


def run_audit(plan: Plan, target: Target, delivery: Delivery) -> int:
    """Returns the exit code."""
    with stop_on(*STOP_SIGNALS) as stop:
        with progress() as watcher:
            report = audit(plan, target, watcher, stop)
        return delivery.deliver(report)
