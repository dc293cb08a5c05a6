"""The names of the nodes that passed, one per line."""

from fleetcheck.checks.lib.text import printable
from fleetcheck.coordinator.report.model import Report


def render(report: Report) -> str:
    return "".join(f"{printable(name)}\n" for name in report.passing_nodes)
