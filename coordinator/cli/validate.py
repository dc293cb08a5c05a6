"""`fleetcheck validate`."""

from __future__ import annotations

from fleetcheck.coordinator.cli import options
from fleetcheck.coordinator.commands.planning import load_plan
from fleetcheck.coordinator.commands.validate import print_plan
from fleetcheck.coordinator.spec.default_plan import Served


def validate(
    spec: options.SpecFile, level: options.LevelCap = None, only: options.Only = None
) -> None:
    """Check a spec and print its plan. Runs nothing."""
    print_plan(load_plan(spec, Served(), level=level, only=only))
